"""What runs when a module loads a state dict."""

import pytest
from torch import nn

from ddp_notebook._compat import torch_nn


@pytest.mark.parametrize("when", ["pre", "post"])
def test_a_hook_on_loading_is_the_users_code(when):
    layer = nn.BatchNorm1d(2)
    assert not torch_nn.has_own_loading(layer)
    getattr(layer, f"register_load_state_dict_{when}_hook")(lambda *_: None)
    assert torch_nn.has_own_loading(layer)


@pytest.mark.parametrize("name", ["load_state_dict", "set_extra_state", "_load_from_state_dict"])
def test_a_method_that_loads_is_the_users_code(name):
    assert torch_nn.has_own_loading(type("Own", (nn.Module,), {name: lambda *_: None})())
