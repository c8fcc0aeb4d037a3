"""Two CPU ranks beside torchrun, ipyparallel and jupyter-distributed: python peers.py [NAME...]"""

import contextlib
import functools
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from real_kernel import START, TORCHRUN, Kernel, choose, compare, duration

MODELS = """
import time, torch, torch.distributed as dist
from torch import nn

class Tiny(nn.Module):
    shape = (8, 32)
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)
    def forward(self, x):
        return self.second(self.first(x).relu())

class Transformer(nn.Module):
    shape = (8, 32, 192)
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(192, 4, 768, 0.0, batch_first=True) for _ in range(2)
        )
    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x

def prepare(kind, compiled):
    global model, opt, x
    model = nn.parallel.DistributedDataParallel(kind())
    model = torch.compile(model) if compiled else model
    opt, x = torch.optim.SGD(model.parameters(), 1e-4), torch.randn(kind.shape)
    steps(5)

def steps(n):
    dist.barrier()
    began = time.perf_counter()
    for _ in range(n):
        opt.zero_grad()
        model(x).square().mean().backward()
        opt.step()
    return (time.perf_counter() - began) / n
"""

# Under torchrun, each rank evaluates the lines that come down its pipe, and rank 0 answers.
SERVE = """
import sys
dist.init_process_group('gloo')
for line in open(f'{sys.argv[1]}/{dist.get_rank()}'):
    result = eval(line)
    if dist.get_rank() == 0: print(result, flush=True)
dist.destroy_process_group()
"""

# Adds up the time that the capture takes, apart from the backend that it calls.
TIMED_CAPTURE = """
from ddp_notebook.training.compile import capture, splitter
spent = [0.0]
def timed(function, sign):
    def call(*args):
        spent[0] -= sign * time.perf_counter()
        try: return function(*args)
        finally: spent[0] += sign * time.perf_counter()
    return call
split, compile_graph = capture._through_ddp_optimizer, splitter.compile_graph
capture._through_ddp_optimizer = timed(split, 1)
splitter.compile_graph = lambda *args: compile_graph(*args[:-1], timed(args[-1], -1))
"""

VARIABLES = """
for i in range(2000):
    globals()[f'v{i}'] = [i, str(i), {'a': [i]}, torch.ones(2)][i % 4]
"""

LOOPBACK = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@contextlib.contextmanager
def ours() -> Iterator[Kernel]:
    with Kernel(OMP_NUM_THREADS="1") as kernel:
        kernel.time(START.format(2))
        kernel.time(f"%%ddp\n{MODELS}")
        yield kernel


@contextlib.contextmanager
def ipyparallel() -> Iterator[Kernel]:
    with Kernel() as kernel:
        kernel.time(
            "import ipyparallel\nview = ipyparallel.Cluster(n=2).start_and_connect_sync()[:]"
        )
        kernel.time("%%px\nimport torch")
        yield kernel


def start() -> None:
    def notebook() -> float:
        with Kernel() as kernel:
            return kernel.time(START.format(2)) + kernel.time("%%ddp\ndist.barrier()")

    def torchrun() -> float:
        with tempfile.NamedTemporaryFile("w", suffix=".py") as script:
            script.write("import torch.distributed as d\nd.init_process_group('gloo')\n")
            script.write("d.barrier()\nd.destroy_process_group()\n")
            script.flush()
            began = time.perf_counter()
            subprocess.run([*TORCHRUN, script.name], env=LOOPBACK, check=True, capture_output=True)
            return time.perf_counter() - began

    compare("Start and a barrier", {"ddp_notebook": notebook, "torchrun": torchrun}, 11)


def cell() -> None:
    proxy = Kernel("jupyter_distributed.kernel", JUPYTER_DISTRIBUTED_WORLD_SIZE="2")
    with proxy, ours() as kernel, ipyparallel() as px:
        kernel.time("%%ddp\nprepare(Tiny, False)")
        proxy.time("import os; assert os.environ['WORLD_SIZE'] == '2'")
        contenders = {
            "%%ddp": lambda: kernel.time("%%ddp\npass"),
            "%%px": lambda: px.time("%%px\npass"),
            "jupyter-distributed": lambda: proxy.time("pass"),
        }
        compare("An empty cell", contenders, 300)
        kernel.time(f"%%ddp\n{VARIABLES}")
        px.time(f"%%px\n{VARIABLES}")
        proxy.time(f"import torch\n{VARIABLES}")
        compare("The same, with 2,000 variables", contenders, 300)


def step() -> None:
    with ours() as kernel, tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "serve.py")).write_text(MODELS + SERVE)
        for rank in "01":
            os.mkfifo(Path(folder, rank))
        with (
            subprocess.Popen(
                [*TORCHRUN, script, folder], env=LOOPBACK, stdout=subprocess.PIPE
            ) as job,
            open(Path(folder, "0"), "w") as first,
            open(Path(folder, "1"), "w") as second,
        ):

            def under_torchrun(expression: str) -> float:
                for pipe in (first, second):
                    print(expression, file=pipe, flush=True)
                return float(job.stdout.readline().replace(b"None", b"0"))

            def in_a_cell(expression: str) -> float:
                kernel.time(f"%%ddp\nresult = {expression}")
                return kernel.value("dn.current().pull('result')")

            both = {"%%ddp": in_a_cell, "torchrun": under_torchrun}
            for kind in ("Tiny", "Transformer"):
                for compiled in (False, True):
                    for run in both.values():
                        run(f"prepare({kind}, {compiled})")
                    loop = f"steps({round(1 / under_torchrun('steps(20)'))})"  # about a second
                    compare(
                        f"A step of {kind}, {'compiled' if compiled else 'eager'}",
                        {name: functools.partial(run, loop) for name, run in both.items()},
                        int(os.environ.get("ROUNDS", 20)),
                    )


def transfer() -> None:
    with ours() as kernel, ipyparallel() as px:
        for each in (kernel, px):
            each.time("import torch; big = torch.ones(2**26)")
        for title, magic, own in (
            ("Push", "%ddp push big", "view.push({'big': big}, block=True)"),
            ("Pull", "%ddp pull big", "big = view.pull('big', targets=0, block=True)"),
        ):
            contenders = {
                "ddp_notebook": functools.partial(kernel.time, magic),
                "ipyparallel": functools.partial(px.time, own),
            }
            compare(f"{title} of 256 MiB", contenders, 5)


def recovery() -> None:
    with ours() as kernel:
        kernel.time("%%ddp\nprepare(Transformer, False)")
        fault = "%%ddp\nif rank: raise ValueError\nmodel(x).sum().backward()"
        times = [
            kernel.time(fault, fails=True) + kernel.time("%%ddp\ndist.barrier()") for _ in range(20)
        ]
        median, worst = duration(statistics.median(times)), duration(max(times))
        print(f"From a raise to the next collective (20 rounds): {median}, at worst {worst}")


def capture() -> None:
    with ours() as kernel:
        kernel.time(f"%%ddp\nprepare(Tiny, True)\n{TIMED_CAPTURE}")
        shares = []
        for _ in range(3):  # all but a first run on this machine find Inductor's cache warm
            kernel.time(
                "%%ddp\ntorch._dynamo.reset(); spent[0] = 0; began = time.perf_counter()\n"
                "prepare(Transformer, True); share = spent[0] / (time.perf_counter() - began)"
            )
            shares.append(kernel.value("dn.current().pull('share')"))
        print(f"Recording splits: at most {max(shares):.2%} of the compile time (3 rounds)")


def idle() -> None:
    with ours() as kernel:
        kernel.time("%%ddp\nprepare(Tiny, False)")
        processes = [kernel.process, *kernel.descendants()]
        time.sleep(2)
        before = sum(sum(p.cpu_times()[:2]) for p in processes)
        time.sleep(30)
        used = sum(sum(p.cpu_times()[:2]) for p in processes) - before
        print(f"Idle for 30 s: {used / 30:.2%} of a core, over {len(processes)} processes")


if __name__ == "__main__":
    choose({f.__name__: f for f in (start, cell, step, transfer, recovery, capture, idle)})
