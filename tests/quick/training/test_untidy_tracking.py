"""`track` with untidy objects: own members, slices, helpers, arrays and late additions."""

import collections
import copy
import types
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import ddp_notebook as dn
from ddp_notebook.training import search
from ddp_notebook.training.state import declarations
from ddp_notebook.training.state.checksums import Checksum
from ddp_notebook.training.state.handler import restore
from ddp_notebook.training.state.objects import TrainingObjects
from ddp_notebook.training.state.tracking import handler_for


@pytest.fixture(autouse=True)
def origins(monkeypatch):
    monkeypatch.setattr(declarations, "_declared", {})
    monkeypatch.setattr(declarations, "on_new", [lambda _, origin: seen.append(origin)])
    yield (seen := [])
    if dist.is_initialized():
        dist.destroy_process_group()


class Holder:
    def __init__(self, **members):
        vars(self).update(members)

    def state_dict(self):
        own = vars(self).items()
        return {k: v.state_dict() if isinstance(v, nn.Module) else v for k, v in own}

    def load_state_dict(self, state):
        for key, value in state.items():
            if isinstance(old := getattr(self, key), nn.Module):
                old.load_state_dict(value)
            else:
                setattr(self, key, value)


def repair(source, target):
    restore([(handler_for(target), handler_for(source).read(shared_only=True))])


def test_a_ranks_own_members_stay_inside_a_tracked_state_dict():
    def trainer(step):
        losses, head = dn.track([step], per_rank=True), dn.track(nn.Linear(1, 1), per_rank=True)
        return dn.track(Holder(step=step, losses=losses, head=head))

    source, target = trainer(1), trainer(9)
    losses, weight = target.losses, target.head.weight.item()
    repair(source, target)
    assert (target.step, target.losses, target.head.weight.item()) == (1, [9], weight)
    handler_for(target).host_state()()
    assert target.losses is losses


def test_members_that_only_the_receiver_has_stay_if_they_are_its_own():
    source, target = dn.track({"step": 3}), dn.track({"step": 2, "stale": 1})
    target |= (own := {"log": dn.track([1], per_rank=True), "writer": object()})
    repair(source, target)
    assert target == {"step": 3, **own}


def test_a_slice_is_replaced_and_the_views_of_a_whole_buffer_are_written():
    data, flat = torch.arange(6.0), torch.zeros(4)
    target = dn.track({"last": data[:2], "parts": list(flat.split(2))})
    repair({"last": data[4:].clone(), "parts": [torch.ones(2)] * 2}, target)
    assert (data.tolist(), target["last"].tolist()) == ([0, 1, 2, 3, 4, 5], [4, 5])
    assert flat.tolist() == [1] * 4


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: np.zeros(2), lambda each: each.fill(1)),
        (collections.deque, lambda each: each.append(1)),
        (set, lambda each: each.add(1)),
    ],
)
def test_other_mutable_members_are_compared_and_rolled_back(make, change):
    handler = handler_for(dn.track(Holder(member=make())))

    def checksum():
        return int(Checksum(handler.read(shared_only=True)))

    before, undo = checksum(), handler.host_state()
    change(handler.value.member)
    assert checksum() != before
    undo()
    assert checksum() == before


def test_a_tensor_that_is_expanded_or_also_a_ranks_own_is_replaced():
    loss = torch.tensor(1.0)
    losses = dn.track([loss.detach()], per_rank=True)
    target = dn.track({"last": loss.detach(), "wide": torch.ones(1).expand(2)})
    repair({"last": torch.tensor(5.0), "wide": torch.arange(2.0)}, target)
    assert (losses[0].item(), target["last"].item(), target["wide"].tolist()) == (1, 5, [0, 1])


def test_a_class_a_flag_that_is_text_and_a_ddp_models_optimizer_are_refused():
    optimizer = torch.optim.SGD((model := dn.wrap(nn.Linear(1, 1), compile=False)).parameters())
    with pytest.raises(TypeError, match="the class Linear"):
        dn.track(type(model.module))
    with pytest.raises(TypeError, match="per_rank='no'"):
        dn.track({}, per_rank="no")
    for each in (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)):
        with pytest.raises(ValueError, match="leave per_rank out"):
            dn.track(each, per_rank=True)
        assert dn.track(each) is each


def test_a_buffer_that_is_not_saved_is_repaired():
    source, target = (dn.track(nn.Module()) for _ in range(2))
    for count, each in enumerate((target, source)):
        each.register_buffer("updates", torch.tensor(count), persistent=False)
    repair(source, target)
    assert target.updates == 1


def test_two_calls_of_one_helper_have_different_origins(origins):
    def meter():
        return dn.track({"sum": 0})

    first = meter()
    assert meter() is not first
    assert len(set(origins)) == 2


def test_a_module_in_a_tracked_object_is_found_unless_that_object_reads_it():
    state, trainer = dn.track({"step": 0}), dn.track(Holder(ema=nn.Linear(1, 1)))
    state["ema"] = copy.deepcopy(trainer.ema)
    registry = types.SimpleNamespace(with_keys=list, key=lambda _: None)
    objects = TrainingObjects(lambda: {"state": state, "trainer": trainer}, registry)
    names = {each.name for each in objects.everything().values()} - {""}
    assert names == {"state", "trainer", "state['ema']"}


def test_a_dict_that_holds_itself_is_refused():
    state = {}
    state["all"] = state
    with pytest.raises(TypeError, match="holds itself"):
        dn.track(state)


def test_outside_the_ranks_nothing_is_kept(monkeypatch):
    monkeypatch.setattr(declarations, "on_new", [])
    tensor = weakref.ref(dn.track({"mean": torch.ones(1)})["mean"])
    assert tensor() is None


@pytest.mark.parametrize("make", [dict, types.SimpleNamespace])
def test_load_fills_a_container_in_place(tmp_path, make):
    dn.save(tmp_path / "run", counts=make(step=3, total=torch.ones(2)))
    counts = dn.track(make(step=0, total=(total := torch.zeros(2))))
    dn.load(tmp_path / "run", counts=counts)
    assert (counts if make is dict else vars(counts))["step"] == 3
    assert total.tolist() == [1, 1]
    with pytest.raises(ValueError, match="counts is a list, and was saved as a"):
        dn.load(tmp_path / "run", counts=[])
    with pytest.raises(TypeError, match="cannot be filled"):
        dn.load(tmp_path / "run", counts=make(model=nn.Linear(1, 1)))


def lookahead(shadows):
    optimizer = torch.optim.SGD([torch.ones(1)])
    optimizer.slow = shadows
    return optimizer


@pytest.mark.parametrize(
    "hold",
    [
        lambda shadows: list(enumerate(shadows)),
        lambda shadows: {n: {"average": each} for n, each in enumerate(shadows)},
        lambda shadows: lambda kept=shadows[:]: None,
        lookahead,
    ],
)
def test_the_rollback_finds_a_copy_of_many_weights(hold):
    shadows = list(map(torch.ones, [1] * 300))
    reached = search.walk({"ema": hold(shadows)}, for_tensors=True)
    found = {id(tensor) for _, each in reached for tensor in search.tensors_held(each)}
    assert found >= set(map(id, shadows))
