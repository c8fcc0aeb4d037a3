"""The entry point of a rank: an ipyparallel engine whose kernel also takes our requests."""

import os
import sys
from collections.abc import Callable

# Imported before ipykernel, this settles on text bars. Unlike widgets they merge across ranks,
# and are still there when the notebook is reopened.
import tqdm.auto  # noqa: F401

# isort: split
import threadpoolctl
import torch

from ddp_notebook._compat import ipp_engine
from ddp_notebook.engine import rank
from ddp_notebook.engine.ipython.shell import RankShell
from ddp_notebook.engine.runtime.nanny_link import nanny
from ddp_notebook.engine.server import Server
from ddp_notebook.records.launch import RankSpec


def _reset_after_fork() -> None:
    """Reset what a fork has from the agent: the random state, and a guessed number of threads."""
    torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if threads.isdecimal() and 0 < int(threads) != torch.get_num_threads():
        torch.set_num_threads(int(threads))
        if not os.environ.keys() & {"OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"}:
            threadpoolctl.threadpool_limits(int(threads), "blas")  # NumPy's


def main(spec: RankSpec) -> None:
    nanny.open()
    _reset_after_fork()
    sys.argv = [""]
    server = Server(spec)

    def attach(shell: RankShell, schedule: Callable[[bytes], object]) -> None:
        server.handlers.update(rank.assemble(spec, shell, server))
        server.schedule.set_result(schedule)

    info = server.connection_info.result()
    ipp_engine.run(info, spec.name, spec.folder, RankShell, attach, server.answer_on_main_thread)
