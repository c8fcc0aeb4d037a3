"""What `del` is said to free is what it frees."""

import gc
import sys
import traceback

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ddp_notebook.engine.features.memory.ownership import freed_by_deleting

FREED = [
    "x = new()",
    "x = new()[:2]",
    "x = new(); x = [x, x, x[:2], x.detach()]",
    "x = {'a': [new()]}; x['self'] = x",
    "x = (lambda t: lambda: t)(new())",
    "class A: pass\nx = A(); x.t = new()",
    "x = new().requires_grad_()",
    "x = new()\ndef f(a, *b): c = [a]; 1 / 0\nf(x, x)",
]
HELD = [
    "x = new(); y = x",
    "x = new(); y = x[:2]",
    "x = new(); y = x.numpy()",
    "x = new(); Out = {1: x}",
    "x = [new()]; y = x[0]",
    "x = new(); y = (lambda t: lambda: t)(x)",
    "x = new()\nclass A: t = x",
    "import functools; f = functools.cache(lambda: new()); x = f()",
    "x = new(); loss = (torch.ones(1, requires_grad=True) * x).sum()",
    "x = new()\ndef f(a): 1 / 0\ntry: f(x)\nexcept Exception as e: error = e",
    "x = new(); y = (each for each in [x])",
    "y = new(); x = torch.from_numpy(y.numpy())",
]


@pytest.fixture(autouse=True)
def _all_objects_stay_young():
    """A full collection would take most of the test's time."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("code", FREED + HELD)
def test_the_promise_is_kept(code):
    made, frames = [], []

    def new():
        tensor = torch.ones(1024)
        made.append(StorageWeakRef(tensor.untyped_storage()))
        return tensor

    namespace = {"torch": torch, "new": new}
    try:
        exec(code, namespace)
    except ZeroDivisionError:
        frames = [frame for frame, _ in traceback.walk_tb(sys.exc_info()[2])][2:]
    promised = freed_by_deleting("x", namespace, torch.device("cpu"), frames)
    del namespace["x"], frames
    gc.collect(0)
    assert (promised, made[0].expired()) == ((4096, True) if code in FREED else (0, False))
