"""One rank on one GPU: python gpu.py [steps] [waits] [launches] [module_loading]

It needs no package beyond ddp_notebook's own. On the CPU or the simulator it uses a small model,
and only shows that the script works.
"""

import contextlib
import functools
import os
import statistics
import tempfile

from real_kernel import Kernel, choose, compare, duration

SIMULATED = "SIMULATED_MACHINE" in os.environ
BACKEND = "aot_eager" if SIMULATED else "inductor"
ROUNDS = int(os.environ.get("ROUNDS", 0))

MODEL = f"""
import time, psutil
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

on_cuda = device.type == 'cuda'
layers, width, cap = (12, 512, 25) if on_cuda and not {SIMULATED} else (2, 128, 1)
x = torch.randn(8, width // 4, width, device=device)
if {SIMULATED}:  # it has no fused attention
    torch.backends.cuda.enable_mem_efficient_sdp(False)

def transformer():
    blocks = (nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True)
        for _ in range(layers))
    return nn.Sequential(*blocks).to(device)

def now():
    if on_cuda: torch.cuda.synchronize()
    return time.perf_counter()

def steps(n):
    began = now()
    for _ in range(n):
        opt.zero_grad()
        model(x).square().mean().backward()
        opt.step()
    return (now() - began) / n

def launch():  # the CPU's time for one, with too few to fill the launch queue
    one, began = torch.ones(1, device=device), now()
    for _ in range(500): one.add_(1)
    return (time.perf_counter() - began) / 500
"""
EAGER = "model = DDP(transformer()); opt = torch.optim.SGD(model.parameters(), 1e-4); steps(1)"

# A group of one in a kernel that never loads the extension, with none of its settings or hooks.
PLAIN = """
import os, torch, torch.distributed as dist
os.environ.update(NCCL_SOCKET_IFNAME='lo', GLOO_SOCKET_IFNAME='lo')
device = torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')
backend = 'nccl' if device.type == 'cuda' else 'gloo'
dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.ones(1, device=device))
"""
# Inductor's first compile also starts its workers and checks the toolchain, for either contender.
WARM_UP = f"""
warm = torch.compile(lambda x: (x @ x).sin().sum(), backend={BACKEND!r})
warm(torch.ones(4, 4, device=device, requires_grad=True)).backward()
net = transformer()
opt = torch.optim.SGD(net.parameters(), 1e-4)
"""


class Contender(Kernel):
    """A kernel that runs code on its one rank, or with `plain` in itself."""

    plain = False

    def start(self, flags: str = "") -> float:
        return self.time(
            PLAIN if self.plain else f"%load_ext ddp_notebook\n%ddp start -n 1 {flags}"
        )

    def run(self, code: str, flags: str = "") -> float:
        return self.time(code if self.plain else f"%%ddp {flags}\n{code}")

    def measure(self, expression: str) -> float:
        self.run(f"result = {expression}")
        return self.value("result" if self.plain else "dn.current().pull('result')")


def steps() -> None:
    ways = {
        "wrap": f"ddp_notebook.wrap(net, compile={{'backend': {BACKEND!r}}}, bucket_cap_mb=cap)",
        "torch.compile(DDP(m))": f"torch.compile(DDP(net, bucket_cap_mb=cap), backend={BACKEND!r})",
    }
    with contextlib.ExitStack() as stack:
        kernels, first = {}, []
        for name, wrapping in ways.items():
            cache = stack.enter_context(tempfile.TemporaryDirectory())
            kernel = kernels[name] = stack.enter_context(Contender(TORCHINDUCTOR_CACHE_DIR=cache))
            kernel.plain = name != "wrap"
            kernel.start()
            kernel.run(MODEL + WARM_UP)
            first.append(kernel.run(f"model = {wrapping}\nsteps(1)"))
            kernel.run("steps(5)")
        shape = f"{kernel.measure('layers')} layers of width {kernel.measure('width')}"
        print(f"A float32 transformer with {shape}, and {BACKEND}. The peer is in a plain kernel.")
        times = "; ".join(f"{name} {duration(s)}" for name, s in zip(ways, first, strict=True))
        print(f"First step, empty cache (1 round): {times}, ratio {first[0] / first[1]:.3f}")
        loop = f"steps({max(1, round(0.3 / kernel.measure('steps(5)')))})"
        contenders = {name: functools.partial(k.measure, loop) for name, k in kernels.items()}
        compare("A step", contenders, ROUNDS or 10)


def waits() -> None:
    """What a step loses because `backward` waits for the device."""
    with Contender() as kernel:
        kernel.start()
        kernel.run(f"import os\n{MODEL}{EAGER}; steps(10)")  # DDP waits in its first ten steps

        def step(ahead: int) -> float:
            kernel.run(f"os.environ['DDP_NOTEBOOK_RUN_AHEAD'] = '{ahead}'")
            return kernel.measure("steps(10)")

        contenders = {"waiting": lambda: step(0), "running ahead": lambda: step(1)}
        compare("An eager step", contenders, ROUNDS or 10)


def launches() -> None:
    """What a `--profile` cell costs the cells after it."""
    if SIMULATED:
        print("Not measured: the simulator has no CUPTI.")
        return
    with Contender() as kernel:
        kernel.start()
        kernel.run(MODEL + EAGER)

        def medians() -> list[float]:
            rounds = range(ROUNDS or 10)
            each = ("launch()", "steps(5)")
            return [statistics.median(kernel.measure(e) for _ in rounds) for e in each]

        before = medians()
        kernel.run("steps(5)", "--profile")
        for title, old, new in zip(("A launch", "An eager step"), before, medians(), strict=True):
            print(f"{title}: {duration(old)} before a --profile cell, ", end="")
            print(f"{duration(new)} after it, ratio {new / old:.3f}")


def module_loading() -> None:
    """Memory is read after a step, since cuBLAS loads only then. The GPU's includes others' use."""

    def figures(mode: str) -> list[float]:
        with Contender() as kernel:
            start = kernel.start(f"--env CUDA_MODULE_LOADING={mode}")
            step = kernel.run(MODEL + EAGER)
            kernel.run("free, total = torch.cuda.mem_get_info() if on_cuda else (0, 0)")
            gpu = kernel.measure("total - free - torch.cuda.memory_reserved()")
            return [start, step, gpu / 2**20, kernel.measure("psutil.Process().memory_info().rss")]

    modes = ("LAZY", "EAGER")
    rounds = [{mode: figures(mode) for mode in modes} for _ in range(ROUNDS or 2)]
    for mode in modes:
        # The least, since the first round may read the libraries from disk.
        start, step, gpu, host = map(min, zip(*(each[mode] for each in rounds), strict=True))
        print(
            f"CUDA_MODULE_LOADING={mode} (best of {len(rounds)}): start {duration(start)}, "
            f"a first eager step {duration(step)}, {gpu:.0f} MiB of device memory outside torch's "
            f"cache, {host / 2**20:.0f} MiB of resident memory"
        )


if __name__ == "__main__":
    choose({f.__name__: f for f in (steps, waits, launches, module_loading)})
