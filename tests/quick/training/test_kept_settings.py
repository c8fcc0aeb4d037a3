"""A new wrapper syncs buffers as the old one did, under either of DDP's keywords for that."""

import inspect

import pytest
import torch
from torch import nn
from torch.nn.parallel import distributed

import ddp_notebook as dn
from ddp_notebook.training import model_records, process

DDP = distributed.DistributedDataParallel
pytestmark = [
    pytest.mark.usefixtures("own_group"),
    pytest.mark.skipif(
        "forward_sync_buffers" not in inspect.signature(DDP).parameters,
        reason="this torch has only broadcast_buffers",
    ),
]


@pytest.fixture
def first_syncs(monkeypatch):
    """For each wrapper that is made, whether it begins by broadcasting rank 0's buffers."""
    seen = []
    model_records.install()
    process.ensure_group()
    monkeypatch.setattr(
        distributed, "_sync_module_states", lambda **given: seen.append(given["broadcast_buffers"])
    )
    return seen


@pytest.mark.filterwarnings("error:.*broadcast_buffers")
def test_the_new_keyword_is_kept_without_a_warning(first_syncs):
    model = DDP(nn.BatchNorm1d(2), forward_sync_buffers=False)
    model = dn.wrap(model, compile=False, keep_settings=True)
    assert (first_syncs, model.forward_sync_buffers) == ([True, True], False)


@pytest.mark.filterwarnings("error:.*broadcast_buffers")
def test_check_keeps_it_for_its_copies(first_syncs):
    def step(model):
        return model(torch.arange(8.0).view(4, 2)).square().sum()

    model = dn.wrap(nn.BatchNorm1d(2), compile={"backend": "eager"}, forward_sync_buffers=False)
    assert dn.check(model, step).to_dict()["ok"]
    assert len(first_syncs) > 1
    assert all(first_syncs)


@pytest.mark.filterwarnings("ignore:`broadcast_buffers` is deprecated")
def test_the_old_keyword_still_leaves_each_rank_its_own_buffers(first_syncs):
    model = dn.wrap(nn.BatchNorm1d(2), compile=False, broadcast_buffers=False)
    model = dn.wrap(model, compile=False, keep_settings=True)
    assert (first_syncs, model.forward_sync_buffers) == ([False, False], False)


@pytest.mark.filterwarnings("ignore:`broadcast_buffers` is deprecated")
@pytest.mark.parametrize("order", [1, -1])
def test_either_keyword_overrides_the_other(order):
    kept, given = ("broadcast_buffers", "forward_sync_buffers")[::order]
    model = dn.wrap(nn.BatchNorm1d(2), compile=False, **{kept: False})
    assert dn.wrap(model, compile=False, keep_settings=True, **{given: True}).forward_sync_buffers
