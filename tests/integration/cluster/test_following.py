"""The ranks follow the notebook's edited modules and its environment."""

import re

import pytest
from faults import SETUP

MODULE = """
import torch
def shift():
    return {shift}
class Net(torch.nn.Module):
    def __init__(self):
        super(Net, self).__init__()
        self.w = torch.nn.Parameter(torch.ones(()))
    def forward(self, x):
        return self.w * x * {scale} + shift()
"""


def edit(kernel, scale, shift=5):
    (kernel.cwd / "project.py").write_text(MODULE.format(scale=scale, shift=shift))


def test_autoreload(kernel):
    def outputs(model="model"):
        return kernel.values(f"{model}(torch.ones(())).item()")

    edit(kernel, 100)
    kernel.run("%ddp start -n 2 --device cpu")
    kernel.ddp("""from project import Net
import ddp_notebook as dn
def make(): return dn.wrap(Net(), compile={'backend': 'aot_eager'})
model = make()""")
    assert outputs() == [105, 105]

    edit(kernel, 100)
    assert kernel.ddp("pass").lines == []
    edit(kernel, 200)
    [line] = kernel.ddp("pass").lines
    assert line.startswith("project changed on disk")
    assert kernel.ddp("pass").lines == []
    assert outputs() == [105, 105]
    kernel.run("\n".join(re.findall(r"%\w+ \w+", line)))
    assert outputs() == outputs("make()") == [205, 205]

    for shift in range(10, 20):  # more than Dynamo would recompile
        edit(kernel, 200, shift)
        assert outputs() == [200 + shift] * 2
    assert len(kernel.value("_dn.current().splits('model').to_dict()['graphs']")) == 1

    (kernel.cwd / "project.py").write_text("def broken(:")
    assert "SyntaxError" in kernel.ddp("pass").text
    assert kernel.ddp("pass").lines == []
    assert outputs() == [219, 219]

    (kernel.cwd / "project.py").write_text("class Added:\n    value = 7")
    kernel.run("import project\nadded = project.Added()\n%ddp push added")
    assert kernel.values("added.value") == [7, 7]

    kernel.run("%aimport -project")
    (kernel.cwd / "project.py").write_text("class Added:\n    value = 8")
    assert kernel.ddp("added.value").lines == ["7"]


@pytest.mark.slow
def test_environment(kernel):
    def values(*names):
        return kernel.values(f"[os.environ.get(name) for name in {names}]")

    kernel.run("%env GONE=1\n%env EARLY=1\n%ddp start -n 2 --device cpu --env GIVEN=a --env KEPT=a")
    kernel.ddp(SETUP)
    kernel.run("import os\n%env NEW=1\nos.environ['GIVEN'] = 'b'\ndel os.environ['GONE']")
    assert kernel.ddp("os.environ['OWN'] = str(rank)").lines == []
    assert values("NEW", "GIVEN", "KEPT", "GONE") == [["1", "b", "a", None]] * 2
    assert values("OWN") == [["0"], ["1"]]

    kernel.run("%env RANK=7\n%env CUDA_VISIBLE_DEVICES=3\n%env OMP_NUM_THREADS=3")
    kernel.run("%env GLOO_SOCKET_IFNAME=nowhere")
    lines = kernel.ddp("pass").lines
    assert len(lines) == 3
    assert "GLOO_SOCKET_IFNAME, OMP_NUM_THREADS changed in the notebook. The ranks read" in lines[1]
    assert kernel.ddp("pass").lines == []

    kernel.run("%ddp restart --ranks 1\n%ddp sync --from 0")
    assert values("RANK", "NEW", "GIVEN", "GONE")[1] == ["1", "1", "b", None]
    assert ["3"] not in values("CUDA_VISIBLE_DEVICES")
    assert "Set GIVEN, KEPT, NEW, OMP_NUM_THREADS, EARLY for" in kernel.run("%ddp export t.py").text

    kernel.run("del os.environ['CUDA_VISIBLE_DEVICES']\n%ddp restart")
    assert kernel.values("(rank, torch.get_num_threads())") == [(0, 3), (1, 3)]
