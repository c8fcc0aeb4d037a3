"""How time and memory grow with the work: python growth.py [NAME...]

Transfers are first ones, timed while memory is sampled. The cells all differ, and their text is
kept by IPython's history, for `export` and for tracebacks.
"""

import contextlib
import json
import os
import statistics
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
from real_kernel import START, Kernel, choose, duration


def roles(kernel: Kernel) -> dict[str, psutil.Process]:
    roster = json.loads(Path(kernel.value("str(dn.current()._session.home.roster)")).read_text())
    pids = {each["rank"]: each["pid"] for each in roster["workers"]["items"]}
    rank = psutil.Process(pids[0])
    controller = psutil.Process(pids[-1])
    return {
        "kernel": kernel.process,
        "coordinator": rank.parent().parent().parent(),
        "controller": controller,
        "rank": rank,
        "nanny": rank.parent(),
    }


def mebibytes(processes: dict[str, psutil.Process]) -> dict[str, float]:
    """Resident memory, without the pages of files, which the system takes back as it pleases."""
    found = {name: process.memory_info() for name, process in processes.items()}
    return {name: (each.rss - getattr(each, "shared", 0)) / 2**20 for name, each in found.items()}


def change(before: dict[str, float], after: dict[str, float]) -> str:
    return ", ".join(f"{name} {after[name] - before[name]:+.1f}" for name in before) + " MiB"


@contextlib.contextmanager
def peaks(processes: dict[str, psutil.Process]) -> Iterator[dict[str, float]]:
    """Each process's largest size within the block, sampled every 5 ms."""
    highest, done = mebibytes(processes), threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            highest.update({n: max(size, highest[n]) for n, size in mebibytes(processes).items()})

    (thread := threading.Thread(target=watch)).start()
    try:
        yield highest
    finally:
        done.set()
        thread.join()


def ranks() -> None:
    for n in (2, 4, 8, 16):
        with Kernel() as kernel:
            start = kernel.time(START.format(n))
            cell = statistics.median(kernel.time("%%ddp\npass") for _ in range(100))
            memory = sum(p.memory_full_info().pss for p in kernel.descendants()) / 2**20
            print(f"{n} ranks: start {duration(start)}, cell {duration(cell)}, {memory:.0f} MiB")


def transfers() -> None:
    with Kernel() as kernel:
        kernel.time(START.format(2))
        processes = roles(kernel)
        for size in (256, 2560):
            kernel.time(f"import torch; big = torch.ones({size} * 2**18)")
            for magic, tidy in (("push", "del big"), ("pull", "%%ddp --local\ndel big")):
                before = mebibytes(processes)
                with peaks(processes) as highest:
                    seconds = kernel.time(f"%ddp {magic} big")
                print(f"{magic} {size} MiB: {duration(seconds)}; peak {change(before, highest)}")
                kernel.time(tidy)


def cells() -> None:
    with Kernel() as kernel:
        kernel.time(START.format(2))
        processes = roles(kernel)
        for first in (0, 2500):
            before = mebibytes(processes)
            for number in range(first, first + 2500):
                kernel.time(f"%%ddp\nx = torch.ones(9) * {number}; dist.all_reduce(x); print(x)")
            print(f"Cells {first + 1}-{first + 2500}: {change(before, mebibytes(processes))}")


def wraps() -> None:
    cell = """%%ddp
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)
    def forward(self, x):
        return self.second(self.first(x).relu()) * {}
model = ddp_notebook.wrap(Net(), compile=dict(backend="aot_eager"))
model(torch.ones(4, 64)).sum().backward()
import gc; gc.collect()"""
    with Kernel() as kernel:
        kernel.time(START.format(2))
        rank = {"rank": roles(kernel)["rank"]}
        for first in (0, 30):
            before = mebibytes(rank)
            for number in range(first, first + 30):
                kernel.time(cell.format(number))
            grown = change(before, mebibytes(rank))
            print(f"Compiled wraps {first + 1}-{first + 30}, each of a redefined class: {grown}")


def printing() -> None:
    seconds = float(os.environ.get("SECONDS_OF_PRINTING", 600))
    loop = (
        f"import time\nend = time.time() + {seconds}\nwhile time.time() < end:\n"
        "    for _ in range(20): print(rank, time.time())\n    time.sleep(0.01)"
    )
    with Kernel() as kernel:
        kernel.time(START.format(2))
        processes = roles(kernel)
        (cell := threading.Thread(target=kernel.time, args=[f"%%ddp\n{loop}"])).start()
        time.sleep(seconds * 0.1)
        before = mebibytes(processes)
        time.sleep(seconds * 0.89)
        print(f"Printing 2,000 lines a second for {seconds:g} s, after the first tenth: ", end="")
        print(change(before, mebibytes(processes)))
        cell.join()


if __name__ == "__main__":
    choose({f.__name__: f for f in (ranks, transfers, cells, wraps, printing)})
