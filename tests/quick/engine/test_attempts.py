"""What an attempt begins with, on a rank that has survived and on a new one."""

import array
import types
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from ddp_notebook.engine.features.retries.attempts import Attempts
from ddp_notebook.records.errors import ClusterError
from ddp_notebook.records.retries import LIMIT_VARIABLE, Attempt
from ddp_notebook.training import metrics
from ddp_notebook.training.state.registry import ObjectRegistry
from ddp_notebook.training.steps.clock import StepClock

GIVEN = {"__name__": "__main__", "torch": torch, "np": np, "array": array}


class Rank:
    def __init__(self, folder):
        self.folder, self.names = folder, {**GIVEN, "folder": folder}
        variables = types.SimpleNamespace(namespace=self.names, own=self.own)
        self.attempts = Attempts(
            spec=Mock(rank=0, device="cpu", folder=folder),
            variables=variables,
            registry=ObjectRegistry(modules=False),
            sharded=Mock(),
            transform=str,
            check=lambda: None,
        )

    def own(self):
        return {k: v for k, v in self.names.items() if k not in GIVEN and k != "__builtins__"}

    def run(self, code):
        exec(code, self.names)
        return self.names.get("result")

    def attempt(self, code):
        cell = Mock(code=code, filename="<cell>", attempt=Attempt(1, frozenset([0])))
        self.attempts.begin(cell, StepClock())
        return self.run(code)

    def replacement(self):
        new = Rank(self.folder)
        return new, new.attempts.prepare(1, [0])


@pytest.fixture
def rank(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr(metrics, "recorder", metrics.Recorder())
    return Rank(tmp_path)


@pytest.mark.parametrize(
    "use",
    [
        "class Trainer:\n def __call__(self): next(self.it)\nfit = Trainer(); fit.it = it",
        "@torch.no_grad()\ndef fit(): next(it)",
        "import functools\nfit = functools.partial(lambda n: next(it), 1)",
        "class Trainer:\n @torch.no_grad()\n def fit(self): next(it)\nfit = Trainer().fit",
        "class fit:\n @staticmethod\n def __new__(cls): next(it)",
        "def timed(f): return lambda: f()\n@timed\ndef fit(): next(it)",
    ],
)
def test_an_iterator_that_the_cell_reaches_stops_the_retry(rank, use):
    rank.run(f"it = iter(range(9))\n{use}")
    rank.attempt("fit()")
    assert "an iterator cannot be put back" in rank.attempts.prepare(1, []).problem


HOOKS = """
p = torch.nn.Parameter(torch.ones(2)); p.ema, calls = torch.zeros(2), []
first = p.register_hook(lambda g: g * 2)
p.register_hook(lambda g: g + 1)
p.register_post_accumulate_grad_hook(lambda p: calls.append(1))
"""
MORE_HOOKS = """
p.register_hook(lambda g: g * 5)
p.register_post_accumulate_grad_hook(lambda p: calls.append(2))
p.sum().backward(); first.remove(); p.sum().backward()
p.ema += 1; p.count = getattr(p, "count", 0) + 1
result = p.grad.tolist(), list(calls), p.ema.tolist(), p.count
"""
VIEWS = """
x = np.zeros((40, 50)); t, part, v = torch.from_numpy(x), torch.from_numpy(x[1:]), x[:2]
back, turned, fixed = x[::-1, 3], x.T, np.broadcast_to(x[0], (2, 50))
own = torch.zeros(9); seen = own.numpy()[2:]
"""
USE_VIEWS = """
x += 1; v[0] += 1; back[0] += 7; own += 1
result = [each.tolist() for each in (t, part, v, back, turned, fixed, seen)], fixed.flags.writeable
"""
SPARSE = (
    "coo, csr, other = (torch.eye(3).to_sparse(), *(torch.eye(3).to_sparse_csr() for _ in 'ab'))"
)
USE_SPARSE = """
coo.mul_(2); coo.add_(torch.ones(3, 3).to_sparse()); csr.values().mul_(2)
other.add_(torch.ones(3, 3).to_sparse_csr())
result = [each.to_dense().tolist() for each in (coo, csr, other)]
"""
BUFFERS = "b, a, empty = bytearray(5000), array.array('d', [1]), bytearray()"
USE_BUFFERS = "b[0] += 1; a[0] += 1; a.append(2); empty += b'x'; result = repr((b, a, empty))"


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    ("before", "cell"),
    [(HOOKS, MORE_HOOKS), (VIEWS, USE_VIEWS), (SPARSE, USE_SPARSE), (BUFFERS, USE_BUFFERS)],
    ids=["hooks", "views", "sparse", "buffers"],
)
def test_every_attempt_gives_the_same(rank, before, cell, monkeypatch):
    rank.run(before)
    first = rank.attempt(cell)
    assert rank.attempt(cell) == rank.attempt(cell) == first
    monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "next_id", 0)  # as in a new process
    new, readiness = rank.replacement()
    assert (readiness.problem, readiness.lacking) == ("", ())
    assert new.attempt(cell) == new.attempt(cell) == first


def test_shared_memory_that_a_new_rank_would_lose_is_named(rank):
    rank.run("raw = bytearray(8); numbers = np.frombuffer(raw)")
    rank.attempt("numbers += 1; raw[0]")
    assert "raw, which a new process cannot get (it shares memory" in rank.replacement()[1].problem


def test_a_part_of_a_mapped_file_is_mapped_again(rank, monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "0.0001")
    np.arange(100_000).tofile(rank.folder / "data")
    rank.run("train = np.memmap(folder / 'data', int, 'r', offset=80)[5:90_000]")
    rank.run("plain = np.asarray(train)[::-2]")
    cell = "result = train.tolist(), plain.tolist(), train.filename, type(plain)"
    assert rank.attempt(cell) == rank.replacement()[0].attempt(cell)


@pytest.mark.parametrize("kind", ["np.ndarray", "type('Own', (np.ndarray,), {})"])
def test_an_array_is_counted_before_it_is_copied(rank, kind):
    rank.run(f"huge = np.lib.stride_tricks.as_strided(np.zeros(1), [2**50], [0]).view({kind})")
    with pytest.raises(ClusterError, match="they have more than"):
        rank.attempt("pass")
