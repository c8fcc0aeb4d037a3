"""The scripts of untidy notebooks train the same weights."""

import os
import subprocess
import sys

import nbformat
import pytest
import torch

TRAIN = """
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 8).to(device))
opt = torch.optim.SGD(model.parameters(), 0.1)
for rows, targets in zip(torch.as_tensor(x).float().chunk(4), torch.as_tensor(y).chunk(4)):
    rows, targets = rows[rank::2].to(device), targets[rank::2].to(device)
    loss = torch.nn.functional.cross_entropy(model(rows + torch.rand_like(rows)), targets)
    opt.zero_grad(); loss.backward(); opt.step()
results.append([p.detach().cpu() for p in model.parameters()])"""
SAVE = "%%ddp\ntorch.save([results, torch.rand(2, device=device).cpu()], f'weights{rank}.pt')"

# Each is a notebook's worth of cells, which ends by training. They share a kernel and a script.
UNSEEDED = [
    "import numpy as np\nunused = np.random.rand(7)",
    "import torch\nx = torch.randn(64, 4)",
    "y = np.random.randint(8, size=64)",
    f"%%ddp --push x,y\n{TRAIN}",
]
SHARED_GENERATOR = [
    "import numpy as np\nrng = np.random.default_rng(0)",
    "train = rng.normal(size=(64, 4))\ntrian.shape",
    "train = rng.normal(size=(64, 4))",
    "x, y = rng.normal(size=(64, 4)), rng.integers(8, size=64)",
    "import matplotlib.pyplot as plt\nplt.hist(y)\nplt.show()",
    "import os\nos.makedirs('plots')\ndisplay(x[:2])",
    "column = x[:, 0]",
    "column *= 3",
    f"%%ddp --push x,y\n{TRAIN}",
]
ORDER_OF_A_SET = [
    "%%ddp\nwords = 'cat dog bird fish cow hen pig fox'.split() * 8\nclasses = list(set(words))",
    "%%ddp\nspecial = dict(eos_token='end_of_sentence')\nx = torch.arange(256.0).view(64, 4).sin()",
    f"%%ddp\nx *= len(special['eos_token'])\ny = [classes.index(word) for word in words]{TRAIN}",
]
PUSHED_AGAIN = [
    "import torch\ntorch.manual_seed(1)\nx, y = torch.randn(64, 4), torch.randint(8, (64,))",
    "%ddp push x y\nx.mul_(2)",
    f"%%ddp\nx += 1{TRAIN}",
    "%ddp pull results\nprint(len(results))",
    "def scaled(rows):\n    return rows * scale\nscale = 0.5\ntorch.manual_seed(2)",
    f"%%ddp --push x,scaled\nx = scaled(x){TRAIN}",
    "noise = torch.rand(99)\n%ddp push noise",
]


def assert_same_weights(kernel, cells, flags=""):
    for number, cell in enumerate(cells):
        ran = kernel.begin(cell, {"cellId": f"id{number}"}).finish()
        assert bool(ran.error) == ("trian" in cell), ran.traceback
    files = [kernel.cwd / f"weights{rank}.pt" for rank in range(2)]
    in_notebook = [torch.load(file) for file in files]
    for file in files:
        file.unlink()
    saved = [nbformat.v4.new_code_cell(cell, id=f"id{n}") for n, cell in enumerate(cells)]
    nbformat.write(nbformat.v4.new_notebook(cells=saved), kernel.cwd / "saved.ipynb")
    kernel.run(f"%ddp export train.py {flags}\n%ddp stop")
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", "--nproc-per-node=2", "train.py"]
    subprocess.run(
        command, cwd=kernel.cwd, env=os.environ | {"PYTHONHASHSEED": "random"}, check=True
    )
    torch.testing.assert_close([torch.load(file) for file in files], in_notebook)


def test_on_cpu_ranks(kernel):
    start = ["%ddp start -n 2 --device cpu", "%%ddp\nresults = []"]
    cells = [*start, *UNSEEDED, *SHARED_GENERATOR, *ORDER_OF_A_SET, *PUSHED_AGAIN, SAVE]
    assert_same_weights(kernel, cells, "--notebook saved.ipynb")


@pytest.mark.nccl
@pytest.mark.simulated
def test_on_gpus_whose_generators_the_notebooks_seeds_do_not_reach(kernel):
    seeding = "torch.manual_seed(3)\nlate = torch.rand(99)\n%ddp push late"
    cells = ["%ddp start -n 2", "%%ddp\nresults = []", *PUSHED_AGAIN, seeding, SAVE]
    assert_same_weights(kernel, cells)
