import contextlib
import functools
import linecache
import os
import re
import tempfile

import ledger
import leftovers
import pytest
import simulator
from faults import Ranks, gpus
from harness import Kernel
from hypothesis import settings

from ddp_notebook.logs import PACKAGE

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# These files run first, so that no worker begins a long one while the other has nothing left.
LONGEST = [
    *("examples", "multihost", "soak", "keeping", "splits", "cuts", "browser", "explorer"),
    *("tuning", "real_code", "reuse", "control", "transfer", "nccl_weights", "nccl_verdicts"),
    *("nccl_modes", "steering", "checkpoints", "loaders", "background", "deaths", "verdicts"),
    *("training_state", "nccl_driver", "shared_splits", "pip_install", "retries", "coordinator"),
    *("manual", "functions", "like_one_process"),
]


def pytest_addoption(parser):
    parser.addoption(
        "--cpu-for-gpu", action="store_true", help="run the one-GPU tests on the CPU, to check them"
    )
    parser.addoption(
        "--simulated-gpus", type=int, help="run on a simulated machine with this many GPUs"
    )
    parser.addoption("--pins", choices=["colab", "kaggle"], help="whose packages these are")
    parser.addoption("--require-gpu", action="store_true", help="fail if torch finds no GPU")
    parser.addoption("--ledger", help="record the cases that ran in this folder, for ledger.py")


def pytest_configure(config):
    config.pluginmanager.register(leftovers.Check(config))
    if (folder := config.getoption("--ledger")) and not hasattr(config, "workerinput"):
        config.pluginmanager.register(ledger.Recorder(folder))
    if count := config.getoption("--simulated-gpus"):
        folder = tempfile.TemporaryDirectory(prefix="simulated-")
        config.add_cleanup(folder.cleanup)
        os.environ.update(simulator.environment(folder.name, count))
    if config.getoption("--require-gpu") and not config.getoption("--cpu-for-gpu") and not gpus():
        raise pytest.UsageError("torch finds no GPU here. To test without one, run make test-nccl.")


def pytest_collection_modifyitems(config, items):
    needs = {
        "simulated": config.getoption("--simulated-gpus"),
        "needs_driver": os.environ.get("SIMULATED_BLOCKING") != "1",
        "pinned": config.getoption("--pins"),
        "sandboxed": os.environ.get("SANDBOXED"),
    }
    for marker in (name for name, given in needs.items() if not given):
        unfit = [item for item in items if item.get_closest_marker(marker)]
        config.hook.pytest_deselected(items=unfit)
        items[:] = [item for item in items if item not in unfit]
    places = {f"test_{name}": place for place, name in enumerate(LONGEST)}
    places["test_boundary"] = len(LONGEST) + 1  # it looks at what the other contract tests ran
    items.sort(key=lambda item: places.get(item.path.stem, len(LONGEST)))


@pytest.fixture(scope="session", autouse=True)
def _own_ipython_folder(tmp_path_factory):
    os.environ["IPYTHONDIR"] = str(tmp_path_factory.mktemp("ipython"))
    os.environ["JUPYTER_RUNTIME_DIR"] = str(tmp_path_factory.mktemp("runtime"))  # for kept ranks


@pytest.fixture(autouse=True)
def _no_cuda_call_with_the_gil(request):
    """On simulated GPUs, fails a test in which our code held the GIL in a call that can block."""
    if not request.config.getoption("--simulated-gpus"):
        yield
        return
    machine = os.environ["SIMULATED_MACHINE"]
    before = len(simulator.calls_with_the_gil(machine))
    yield
    calls = simulator.calls_with_the_gil(machine)[before:]
    assert set(filter(_is_our_call, calls)) == set()


def _is_our_call(call):
    name, file, line = re.fullmatch(r"(\w+) (.*?):?(\d*)", call).groups()
    text = linecache.getline(file, int(line)) if file.startswith(PACKAGE) else ""
    # Freeing an object, which any line may do, makes torch create, record or destroy events.
    if not text or (re.match("cudaEvent[CRD]", name) and "record" not in text):
        return False
    # A wrapper passes the user's call on. The others have no form that releases the GIL, so we
    # first check that the driver answers, or have waited for the device.
    excused = ("original(", "_rng_state(", "work.is_completed()")
    return not any(each in text for each in excused)


@pytest.fixture(scope="module")
def own_group():
    """Ends the group of one that `save`, `load` or `loader` has formed in this process."""
    import torch.distributed as dist

    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture
def kernel(tmp_path):
    """A kernel of the test's own, with no ranks yet."""
    with Kernel(tmp_path) as started:
        yield started


@pytest.fixture(scope="module")
def pair(request, tmp_path_factory):
    """A kernel with two ranks, shared by a module's tests: on the CPU, unless `--require-gpu`."""
    option = request.config.getoption
    device = "cuda" if option("--require-gpu") and not option("--cpu-for-gpu") else "cpu"
    with Kernel(tmp_path_factory.mktemp("pair")) as started:
        started.run(f"%ddp start -n 2 --device {device}")
        started.ddp("import os, sys, time\nimport ddp_notebook as dn\nfrom torch import nn")
        yield started


@pytest.fixture(
    scope="module",
    params=[
        "gloo",
        pytest.param("shared", marks=pytest.mark.gpu),
        pytest.param("nccl", marks=[pytest.mark.gpu, pytest.mark.nccl]),
    ],
)
def _shared_ranks(request, tmp_path_factory):
    with contextlib.ExitStack() as stack:

        @functools.cache
        def get():
            stack.close()
            folder, stand_in = (
                tmp_path_factory.mktemp("ranks"),
                request.config.getoption("--cpu-for-gpu"),
            )
            return stack.enter_context(Ranks(folder, request.param, stand_in))

        yield get


@pytest.fixture
def ranks(_shared_ranks, request):
    """Ranks with a compiled model in training, shared by a module's tests."""
    started, failures = _shared_ranks(), request.session.testsfailed
    yield started
    if started.busy or request.session.testsfailed > failures:  # do not fail the others too
        _shared_ranks.cache_clear()


@pytest.fixture
def run_ahead(ranks):
    """Lets the ranks queue steps behind a collective on NCCL, so that a fault has to undo them."""
    ranks.ddp("import os; os.environ['DDP_NOTEBOOK_RUN_AHEAD'] = '1'")
    yield
    if not ranks.busy:
        ranks.ddp("import os; os.environ.pop('DDP_NOTEBOOK_RUN_AHEAD', None);")
