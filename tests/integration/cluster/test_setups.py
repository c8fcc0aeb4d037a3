"""The doctor, many ranks, and a torch whose private parts have changed."""

import re

import pytest
from harness import Kernel

# Renames words throughout torch's Python source, as a later release might.
RENAMING = """
import os
from importlib.machinery import SourceFileLoader
words, get_code = os.environ['RENAMED'].encode().split(), SourceFileLoader.get_code

def renamed(loader, name):
    if name.startswith('torch.'):
        source = original = loader.get_data(loader.path)
        for word in words:
            source = source.replace(word, word[:-1] + b'X')
        if source != original:
            return loader.source_to_code(source, loader.path)
    return get_code(loader, name)

SourceFileLoader.get_code = renamed
"""

TRAIN = """
import ddp_notebook as dn
class Line(torch.nn.Linear):
    def forward(self, x): return x @ self.weight.T + self.bias
model = dn.wrap(Line(2, 1), compile={'backend': 'eager'})
opt = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(20):
    opt.zero_grad(); loss = model(torch.ones(2) + rank).square().sum(); loss.backward(); opt.step()
"""


def test_doctor(kernel):
    text = kernel.run("%ddp doctor").text
    assert re.search(r"^ok +all-reduce: 4 B in [\d.]+ ms, 16 MiB in", text, re.MULTILINE)
    assert re.search(r"^ok +recovery drill: rank \d raised", text, re.MULTILINE)
    for words in (
        "over ",
        "torch  ",
        "/dev/shm",
        "C++ compiler",
        "NCCL_SOCKET_IFNAME",
        "ipyparallel",
    ):
        assert words in text
    assert "unavailable" not in text
    assert kernel.descendants() == []

    kernel.run("%env TORCH_LOGS=no_such_log")
    text = kernel.run("%ddp doctor").text
    assert "FAILED  start: torch could not be loaded" in text
    assert "no_such_log" in text


def test_numpy_gets_the_ranks_share_of_the_cores(kernel):
    # The host imports NumPy before it knows how many ranks it will have, and guesses one thread.
    kernel.before_coordinator("from ddp_notebook.config import placement; placement.CPU_RANKS = 1")
    kernel.run("%ddp start --device cpu")
    kernel.ddp("import numpy, os, threadpoolctl; pools = threadpoolctl.threadpool_info()")
    blas = "{pool['num_threads'] for pool in pools if pool['user_api'] == 'blas'}"
    [(threads, wanted)] = kernel.values(f"({blas}, int(os.environ['OMP_NUM_THREADS']))")
    assert threads == {min(wanted, 64)}  # the most that NumPy's OpenBLAS takes


@pytest.mark.slow
def test_a_first_collective_that_hangs(kernel):
    (kernel.cwd / "sitecustomize.py").write_text(
        "import os, time\nif os.environ.get('RANK') == '1':\n    import torch.distributed as dist\n"
        "    dist.all_reduce = lambda *args, **kwargs: time.sleep(600)"
    )
    kernel.before_coordinator(
        "import ddp_notebook.coordinator.launch.startup as s; s._JOIN_SECONDS = 1"
    )
    flags = f"-n 2 --device cpu --env PYTHONPATH={kernel.cwd}"
    text = kernel.fail(f"%ddp start {flags}", "ClusterError").traceback
    assert "The first collective hangs" in text
    assert f"%ddp start {flags} --env TORCH_CPP_LOG_LEVEL=INFO" in text
    assert kernel.descendants() == []


@pytest.mark.slow
def test_sixteen_ranks(kernel):
    kernel.run("%ddp start -n 16 --device cpu")
    assert len(set(kernel.values("torch.rand(()).item()"))) == 16
    assert kernel.ddp("print('all'); print(rank // 8)").lines == [
        "all",
        "[ranks 0-7]  0",
        "[ranks 8-15] 1",
    ]
    text = kernel.fail("%%ddp\nif rank != 11: dist.barrier()").traceback
    assert "rank 11 never joined barrier" in text
    assert "ranks 0-10,12-15" in text
    assert kernel.ddp("t = torch.tensor(rank); dist.all_reduce(t); int(t)").lines == ["120"]


@pytest.mark.parametrize(
    ("renamed", "said_at_start", "said_by_splits"),
    [
        ("_inside_ddp_forward _new_process_group_helper pg_group_ranks", 3, "_inside_ddp_forward"),
        ("pretty_print_buckets add_param_args", 0, "AttributeError"),
    ],
)
def test_training_runs_without_private_hooks(tmp_path, renamed, said_at_start, said_by_splits):
    (tmp_path / "sitecustomize.py").write_text(RENAMING)
    with Kernel(tmp_path, {"PYTHONPATH": str(tmp_path), "RENAMED": renamed}) as kernel:
        started = kernel.run("%ddp start -n 2 --device cpu").text
        assert started.count("is unavailable with this torch") == said_at_start
        kernel.ddp(TRAIN)
        first, second = kernel.values(
            "(model.module.weight.tolist(), torch._dynamo.utils.counters['stats']['unique_graphs'])"
        )
        assert first == second
        assert first[1] == 1
        assert max(kernel.values("loss.item()")) < 0.2
        assert "rank 0 raised" in kernel.fail("%%ddp\n1 / rank").traceback
        text = kernel.refuse("%ddp splits")
        assert "The split explorer is unavailable" in text
        assert said_by_splits in text
