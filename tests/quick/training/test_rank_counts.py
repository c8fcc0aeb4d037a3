"""Which numbers that a step reads came from the number of ranks."""

import cProfile
import linecache
import os
import sys
from types import SimpleNamespace

import pytest
import torch

from ddp_notebook.training.checks.rank_counts import Reads

RANKS = 3


def stale_names(monkeypatch, *cells):
    """Run the cells on three ranks, and then their `step` as one process."""
    size = [RANKS]
    world = SimpleNamespace(size=lambda: size[0])
    dist = SimpleNamespace(get_world_size=world.size, group=SimpleNamespace(WORLD=world))
    variables = {"dist": dist, "world_size": RANKS, "os": os, "torch": torch}
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(RANKS))
    monkeypatch.setattr(linecache, "cache", {})
    for number, cell in enumerate(cells):
        file = f"/cells/{number}.py"
        linecache.cache[file] = len(cell), None, cell.splitlines(keepends=True), file
        exec(compile(cell, file, "exec"), variables)
    variables["step"]()
    size[0] = variables["world_size"] = 1
    with (reads := Reads()).watched():
        variables["step"]()
    return reads.taken_from(RANKS, None)


@pytest.mark.parametrize(
    "earlier",
    [
        "W = dist.get_world_size()",
        "W = dist.get_world_size() or 1",
        "W = dist.group.WORLD.size()",
        "W = int(os.environ.get('LOCAL_WORLD_SIZE', 1))",
        "W = torch.tensor(float(world_size))",
        "W = 0.5\nW *= world_size",
        "n = world_size\nW = 1 / n\nn = 5",
        "if world_size > 1: W = world_size\nelse: W = 1",
        "if world_size > 1: W = 0.5\nelse: W = 1",
        "W = 0.5 if world_size > 1 else 1",
        "devices = list(range(world_size))\nW = len(devices)",
        "def setup(): return 0, dist.get_world_size()\nrank, W = setup()",
        "def count(): return dist.get_world_size()\nW = count()",
        "def setup():\n  global n\n  n = dist.get_world_size()\nsetup()\nW = 2 * n",
        "import math\nW = -math.log2(world_size)",
        "W = pow(world_size, 0.5)",
        "W = torch.tensor(float(world_size)).to('cpu')",
        "W = 1.0\nif world_size > 1: W *= 0.5",
        "W = 1 / world_size\nfor _ in []: W = 1",
        "class C:\n  @staticmethod\n  def share(k): return 1 / k\nW = C.share(world_size)",
    ],
)
def test_a_global(monkeypatch, earlier):
    assert stale_names(monkeypatch, earlier, "def step(): return 2.0 * W") == ["W"]


CLASS = "class C:\n  n = None\n  def setup(self, k): self.n = k\nc = C()\n"
BASE = "class B:\n  def __init__(s, k): s.n = k\n"
STEP, SHARE = "def step():\n  ", "1 / dist.get_world_size()"
READ = "\ndef step(): return c.n"


@pytest.mark.parametrize(
    "code",
    [
        "def make(n): return lambda: n\nstep = make(world_size)",
        "def step(n=world_size): return n",
        "from functools import partial\ndef f(n): return n\nstep = partial(f, n=world_size)",
        "c = {'n': world_size}\ndef step(): return c['n']",
        "c = {}\nc.update(n=world_size)\ndef step(): return c['n']",
        "c = dict(n=8 // world_size)\ndef step(): return c['n']",
        f"{CLASS}c.setup(world_size)\ndef step(): return c.n",
        f"{CLASS}def step():\n  if c.n is None: c.n = dist.get_world_size()\n  return c.n",
        "class C: n = world_size\nc = C()\ndef step(): return c.n",
        "class C:\n  def __init__(s, k): s.n = k\nc = C(k=world_size)\ndef step(): return c.n",
        f"{BASE}class C(B): pass\nclass D(C): pass\nc = D(1 / world_size){READ}",
        f"{BASE}class C(B):\n  def __init__(s, j): super().__init__(j)\nc = C(world_size){READ}",
        f"c = torch.nn.Module()\nc.register_buffer('n', torch.tensor(1 / world_size)){READ}",
        f"{CLASS}def step():\n  if not c.n: c.n = 1 / dist.get_world_size()\n  return c.n",
        f"{CLASS}{STEP}if not hasattr(c, 'on'): c.on = 1; c.n = {SHARE}\n  return c.n",
        f"{CLASS}c.k = 0\n{STEP}if c.k == 0: c.n = {SHARE}\n  c.k += 1; return c.n",
        f"{CLASS}{STEP}try: c.n + 1\n  except TypeError: c.n = {SHARE}\n  return c.n",
        "def share(): return 1 / dist.get_world_size()\nn = share()\nstep = lambda: n * share()",
    ],
)
def test_a_closure_an_argument_or_an_attribute(monkeypatch, code):
    assert stale_names(monkeypatch, code) == ["n"]


@pytest.mark.parametrize(
    "code",
    [
        "n = 3\ndef step(): return n * world_size",
        "n = world_size\nn = 3\ndef step(): return n",
        "lr = 0.1 * world_size\ndef step(): return 1",
        "def by(x, n): return x / n\ndef step(): return by(1, 2 * dist.get_world_size())",
        f"{CLASS}def step():\n  c.n = dist.get_world_size()\n  return c.n",
        f"{CLASS}n = 0.1 * world_size\nc.setup(0.5)\ndef step(): return c.n",
        "def shard(n): pass\nshard(world_size)\ndef step(n=3): return n",
        f"{BASE}class A:\n  def __init__(s, k): s.a = k\nA(6 // world_size); c = B(5){READ}",
        "def share(): return 1 / dist.get_world_size()\ndef step(): n = share(); return n",
        f"{CLASS}{STEP}if dist.get_world_size(): c.n = {SHARE}\n  return c.n",
        f"{CLASS}c.n = 0\n{STEP}if dist.get_world_size() > 1: c.n += 1\n  return c.n",
        f"{CLASS}c.n = 0\n{STEP}for b in [1]: c.n += b * dist.get_world_size()\n  return c.n",
    ],
)
def test_constants_and_what_the_step_asks_for_itself_are_left(monkeypatch, code):
    assert stale_names(monkeypatch, code) == []


def test_a_profiler_goes_on_afterwards():
    def afterwards():
        pass

    with cProfile.Profile() as profile:
        before = sys.getprofile()
        with Reads().watched():
            pass
        assert sys.getprofile() is before
        afterwards()
    assert afterwards.__code__ in [each.code for each in profile.getstats()]
