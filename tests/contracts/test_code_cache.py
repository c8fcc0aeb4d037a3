"""Dynamo's cache of one code object."""

import gc
import weakref

import torch

from ddp_notebook._compat import code_cache


def test_a_dead_functions_graph_lasts_until_its_code_is_forgotten():
    graphs, names = [], {}

    def backend(gm, inputs):
        graphs.append(weakref.ref(gm))
        return gm.forward

    exec("def double(x): return 2 * x", names)
    code = names["double"].__code__
    torch.compile(names.pop("double"), backend=backend)(torch.ones(2))
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))  # Dynamo keeps its latest
    gc.collect()
    assert graphs[0]() is not None
    code_cache.forget(code)
    gc.collect()
    assert graphs[0]() is None
