"""Putting the variables back in place, as a retry does on a rank that has survived."""

import collections
import copy
import random
import threading
import types

import numpy as np
import pytest
import torch

from ddp_notebook.engine.features.retries.blobs import Blobs
from ddp_notebook.engine.features.retries.heap import Heap
from ddp_notebook.records.errors import ClusterError


def kept(folder, **variables):
    heap = Heap(variables, None, Blobs(folder))
    heap.let_go()
    return lambda: heap.put_back(Blobs(folder))


def test_training_repeats_itself_with_the_same_objects(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64))
    opt, noise = torch.optim.Adam(model.parameters()), torch.Generator()
    schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
    model(torch.randn(4, 64)).square().sum().backward()  # a gradient that the first step uses

    def train():
        for _ in range(3):
            model(torch.randn(4, 64, generator=noise)).abs().sum().backward()
            opt.step()
            opt.zero_grad()
            schedule.step()
        state = copy.deepcopy(model.state_dict())
        model.eval().double().requires_grad_(False)
        return state

    weight, put_back = model[0].weight, kept(tmp_path, schedule=schedule, all=[model, noise])
    first = train()
    put_back()
    assert model[0].weight is weight
    torch.testing.assert_close(train(), first, rtol=0, atol=0)


def test_containers_arrays_closures_and_generators(tmp_path):
    class Slotted:
        __slots__ = ("n",)

    def count():
        nonlocal calls
        calls += 1
        return calls

    calls, slotted, grid = 0, Slotted(), np.zeros((50, 50))
    slotted.n, draws = 0, (random.Random(0), np.random.default_rng(0), np.random.RandomState(0))
    box = types.SimpleNamespace(
        order=collections.OrderedDict(a=1, b=2), seen={1}, column=grid[:, 0]
    )
    box.last, box.counts = collections.deque([1], 2), collections.Counter()

    def change():
        box.order.move_to_end(next(iter(box.order)))
        box.seen.add(len(box.seen) + 1)
        box.last.append(box.last[-1] + 1)
        box.counts["a"] += 1
        box.column += 1
        box.new = getattr(box, "new", 0) + 1
        slotted.n += 1
        return repr(box), slotted.n, count(), [each.random() for each in draws]

    count.__module__ = "__main__"  # as a cell's function has
    put_back = kept(tmp_path, box=box, slotted=slotted, count=count, draws=draws)
    first = change()
    put_back()
    assert change() == first


def test_what_cannot_be_put_back_is_named(tmp_path):
    variables = {"it": {"batches": iter([1])}, "event": threading.Event(), "plain": [1]}
    variables["event"].model = model = torch.nn.Linear(1, 1)
    heap = Heap(variables, None, Blobs(tmp_path))
    variables["event"].set()
    model.eval()
    heap.put_back(Blobs(tmp_path))
    assert (heap.stuck, heap.opaque) == ({"it": "an iterator"}, {"event"})
    assert variables["event"].is_set()
    assert model.training


def test_equal_tensors_share_a_file_and_damage_is_noticed(tmp_path):
    one, other = torch.ones(5000), torch.ones(5000)
    put_back = kept(tmp_path, one=one, other=other)
    [file] = tmp_path.iterdir()
    file.write_bytes(bytes(20_000))
    one += 1
    with pytest.raises(ClusterError, match="damaged"):
        put_back()
