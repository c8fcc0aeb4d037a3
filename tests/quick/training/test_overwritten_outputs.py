"""A kept alias of a CUDA graph's output, which torch refuses to read after the graph's next run."""

import pytest
import torch
from torch import nn

import ddp_notebook as dn
from ddp_notebook.engine.features.memory.storages import Search
from ddp_notebook.engine.features.transfer import payloads
from ddp_notebook.engine.features.transfer.process_bound import NotCopied
from ddp_notebook.records.transfers import Holdings
from ddp_notebook.serialization.packing import pack
from ddp_notebook.serialization.pickling import SerializationError
from ddp_notebook.training.state import declarations
from ddp_notebook.training.state.checksums import Checksum
from ddp_notebook.training.state.tracking import handler_for

pytestmark = pytest.mark.usefixtures("own_group")
CPU = torch.device("cpu")


def overwritten(value=1.0):
    """Only a CUDA build has the mark that Inductor uses. The other refuses the address alone."""
    tensor = torch.full((4,), value)
    if mark := getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None):
        mark(tensor.untyped_storage()._cdata, "overwritten")
    else:
        torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def test_it_holds_no_memory():
    assert list(Search(CPU).under([overwritten(), torch.ones(3)]).values()) == [12]


def test_a_checksum_does_not_read_it():
    assert int(Checksum([overwritten(1.0)])) == int(Checksum([overwritten(2.0)]))


def test_a_pull_names_the_variable():
    with pytest.raises(SerializationError, match=r"CUDA graph.*clone\(\)") as caught:
        pack({"fine": torch.ones(1), "kept": [overwritten()]}, Holdings(frozenset(), None))
    assert caught.value.name == "kept"


def sent(values, essential=(), in_place=None):
    context = payloads.Context({}, {}, lambda _: None, 1, False, essential)
    return payloads.unpack(payloads.pack(values, context, in_place), {}, CPU, None).values


@pytest.mark.parametrize("in_place", [False, True])
def test_a_sync_refuses_it_before_anything_is_sent(in_place):
    kept = [overwritten()]
    with pytest.raises(TypeError, match="CUDA graph"):
        sent({"kept": kept}, in_place=kept * in_place)


def test_a_model_that_keeps_one_still_reaches_a_new_rank():
    net = nn.Linear(2, 2)
    net.last = overwritten()
    arrived = sent({"net": net}, essential={"net"})["net"]
    assert torch.equal(arrived.weight, net.weight)
    assert type(arrived.last) is NotCopied


def test_the_rest_of_a_tracked_dict_is_repaired(monkeypatch):
    monkeypatch.setattr(declarations, "_declared", {})
    monkeypatch.setattr(declarations, "on_new", [lambda *_: None])
    own = dn.track(torch.ones(1), per_rank=True)
    source = {"step": 2, "loss": overwritten(), "best": torch.zeros(4)}
    target = {"step": 1, "loss": torch.ones(4), "best": overwritten(), "own": own}
    handler_for(target).write(sent({"state": handler_for(source).read(shared_only=True)})["state"])
    assert (target["step"], target["loss"].tolist()) == (2, [1] * 4)
    assert target["best"].numpy().tolist() == [0] * 4


def test_a_save_names_it(tmp_path):
    with pytest.raises(TypeError, match=r"state\.loss .*CUDA graph.*clone\(\)"):
        dn.save(tmp_path / "ckpt", state={"loss": overwritten()})


class Cache:
    def __getstate__(self):
        return {"size": 3}


def test_a_save_passes_over_one_that_is_not_pickled(tmp_path):
    cache = Cache()
    cache.last = overwritten()
    dn.save(tmp_path / "ckpt", cache=cache)
    assert (tmp_path / "ckpt" / "checkpoint.json").exists()


class Meter:
    def __init__(self, last):
        self.last = last

    def state_dict(self):
        return {"last": self.last}

    def load_state_dict(self, state):
        self.last = state["last"]


def test_a_load_replaces_it(tmp_path):
    dn.save(tmp_path / "ckpt", state={"loss": torch.zeros(4)}, meter=Meter(torch.zeros(4)))
    state, meter = {"loss": overwritten()}, Meter(overwritten())
    dn.load(tmp_path / "ckpt", state=state, meter=meter)
    assert state["loss"].numpy().tolist() == meter.last.numpy().tolist() == [0] * 4
