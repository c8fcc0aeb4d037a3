"""What the fault tests share. They are one suite over backends."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import Kernel

ONE_GPU = Path(__file__).parent / "one_gpu"

SETUP = """
import os, signal, sys, threading, time
import ddp_notebook as dn
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
last = world_size - 1
x = torch.ones(3, device=device)

class Net(nn.Module):
    def __init__(self, width=512):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x

def batch(width=512):
    return torch.randn(4, width, device=device) + rank

def train(model, opt, steps=1, width=512):
    for _ in range(steps):
        opt.zero_grad()
        model(batch(width)).square().mean().backward()
        opt.step()

def digest(model, opt=None):
    import hashlib
    states = [t for state in (opt.state.values() if opt else ()) for t in state.values()]
    tensors = [t.detach().cpu().numpy().tobytes() for t in (*model.parameters(), *states)]
    return hashlib.md5(b''.join(tensors)).hexdigest()

def compiles():
    return torch._dynamo.utils.counters['stats']['unique_graphs']

def simulate(fault):
    import ctypes
    getattr(ctypes.CDLL(None), f'simulate_{fault}')()

def hold(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""

MODEL = """
model = dn.wrap(Net(), compile={'backend': 'aot_eager'}, bucket_cap_mb=1)
opt = torch.optim.Adam(model.parameters())
train(model, opt, 2)
"""

# For a module whose tests are about NCCL alone.
ON_NCCL = [
    pytest.mark.gpu,
    pytest.mark.nccl,
    pytest.mark.parametrize("_shared_ranks", ["nccl"], indirect=True, ids=[""]),
]


@functools.cache
def gpus():
    code = "import torch; print(torch.cuda.device_count())"
    return int(subprocess.check_output([sys.executable, "-c", code]))


class Ranks(Kernel):
    """Three CPU ranks on Gloo, two on Gloo that share the only GPU, or two to four on NCCL."""

    def __init__(self, cwd, kind, cpu_for_gpu=False, flags=""):
        if kind == "nccl" and not gpus():
            pytest.skip("NCCL needs a GPU, and there is none")
        if kind == "shared" and gpus() != 1 and not cpu_for_gpu:
            pytest.skip(f"ranks share a GPU only if there is exactly 1, and there are {gpus()}")
        path = os.pathsep.join([str(ONE_GPU), *filter(None, [os.environ.get("PYTHONPATH")])])
        super().__init__(cwd, {"PYTHONPATH": path} if kind == "nccl" and gpus() == 1 else None)
        self.backend = "nccl" if kind == "nccl" else "gloo"
        self.n = max(2, min(4, gpus())) if kind == "nccl" else {"gloo": 3, "shared": 2}[kind]
        self.last, self.all = self.n - 1, list(range(self.n))
        device = "cpu" if kind == "gloo" or cpu_for_gpu else "cuda"
        self.started = self.run(f"%ddp start -n {self.n} --device {device} {flags}").text
        self.ddp(SETUP + MODEL)

    def fault(self, code, kind, culprits, flags=""):
        """Run a cell that must get this verdict, and return the verdict's text."""
        return self.judged(self.begin(f"%%ddp {flags}\n{code}"), kind, culprits)

    def judged(self, cell, kind, culprits):
        assert cell.finish().error, cell.text
        assert cell.error["ename"] == "RankError", cell.traceback
        found = self.value("(sys.last_value.kind, sys.last_value.culprits)")
        assert found == (kind, culprits), cell.traceback
        self.assert_sums()
        return cell.traceback

    def assert_sums(self):
        self.ddp("_t = torch.tensor([rank + 1.0], device=device); dist.all_reduce(_t)")
        assert self.values("_t.item()") == [sum(self.all) + self.n] * self.n

    def assert_equal(self, expression="digest(model, opt)"):
        values = self.values(expression)
        assert values == [values[0]] * self.n
        return values[0]

    def assert_trains_on(self, model="model", opt="opt"):
        before, compiles = self.assert_equal(f"digest({model}, {opt})"), self.values("compiles()")
        said = self.ddp(f"train({model}, {opt}, 3)").lines
        assert said == [], said
        assert self.assert_equal(f"digest({model}, {opt})") != before
        assert self.values("compiles()") == compiles

    def interrupted(self, code, times=1):
        """Interrupt a cell once it has printed "ready", and return the report."""
        cell = self.begin(f"%%ddp\n{code}").wait_for("ready")
        for _ in range(times):
            self.interrupt()
        assert cell.finish().error["ename"] == "KeyboardInterrupt", cell.traceback
        assert "frame #" not in cell.text
        self.assert_sums()
        return cell.traceback

    def follow(self, text, command):
        """Run the line of a report that begins with this command."""
        return self.run(re.search(rf"^ +({command} .*)$", text, re.MULTILINE)[1]).text

    def open(self, name):
        (self.cwd / name).touch()
