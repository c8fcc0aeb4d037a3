"""Dynamo's cache of one code object."""

import gc

import torch
from torch._dynamo.eval_frame import _debug_get_cache_entry_list

from ddp_notebook._compat import code_cache


def test_a_dead_functions_compiled_code_lasts_until_it_is_forgotten():
    names = {}
    exec("def double(x): return 2 * x", names)
    code = names["double"].__code__
    torch.compile(names.pop("double"), backend="eager")(torch.ones(2))
    gc.collect()
    assert len(_debug_get_cache_entry_list(code)) == 1
    code_cache.forget(code)
    assert len(_debug_get_cache_entry_list(code)) == 0
