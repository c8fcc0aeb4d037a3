"""Makes a GPU's stream stuck for a few seconds, and sees what another thread can do meanwhile."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
import torch.distributed as dist

from ddp_notebook._compat import cuda_calls, torch_nn
from ddp_notebook.engine.distributed.collectives import OperationTracker
from ddp_notebook.engine.runtime.device import Accelerator

Launch = Callable[[torch.Tensor], object]
_SPIN_SECONDS = 3.0
_FILL_SECONDS = 1.0  # in which far more calls are made than the driver's queue holds
_STILL_SECONDS = 0.2


@dataclass
class Observation:
    """What the other thread could do before the stream moved again."""

    launched: int = 0  # how many calls had returned
    answered: bool = False  # it had the operations for a verdict
    saved: bool = False  # it copied memory to the host
    free_streams: int = 0  # on how many of the spare streams a copy ended


def observe(
    accelerator: Accelerator, tracker: OperationTracker, launch: Launch, *, fill: bool
) -> Observation:
    """Call `launch` behind a spinning kernel and a collective: with `fill`, until it blocks."""
    values, total = (torch.ones(8, device=accelerator.device) for _ in range(2))
    copy, seen = torch.zeros(8, device="cpu"), Observation()
    cycles, progress = _cycles_for(accelerator, _SPIN_SECONDS), accelerator.progress
    launched = 0

    def has_spun() -> bool:
        progress.update()
        return progress.has_passed(spun)

    def look() -> float:
        time.sleep(2 * _STILL_SECONDS)
        while seen.launched != launched:
            seen.launched = launched
            time.sleep(_STILL_SECONDS)
        tracker.operations(places=False)
        answered_at = time.monotonic()
        with accelerator.free_stream():
            copy.copy_(values)
        seen.saved = not has_spun()
        for stream in accelerator.spare_streams:
            accelerator.probe(stream)
        time.sleep(_STILL_SECONDS)
        seen.free_streams = sum(map(cuda_calls.stream_is_done, accelerator.spare_streams))
        return answered_at

    torch_nn.spin_gpu(cycles)
    spun = progress.mark(accelerator.note_stream())
    dist.all_reduce(total)
    with ThreadPoolExecutor(1, "ddp_notebook-drill", accelerator.use) as pool:
        pool.submit(int).result()  # so that it is on the device before a launch can block
        looking = pool.submit(look)
        until = time.monotonic() + _FILL_SECONDS * fill
        while not launched or time.monotonic() < until:
            launch(values)
            launched += 1
        while not has_spun():
            time.sleep(0.01)
        spun_at = time.monotonic()
        seen.answered = looking.result() < spun_at - _STILL_SECONDS or seen.saved
    accelerator.synchronize()
    if seen.saved and not copy.eq(1).all():
        raise RuntimeError(f"The stuck stream's memory read {copy.tolist()}, and not ones.")
    return seen


def _cycles_for(accelerator: Accelerator, seconds: float) -> int:
    for _ in range(2):  # the first may load the kernel
        accelerator.synchronize()
        began = time.perf_counter()
        torch_nn.spin_gpu(10**8)
        accelerator.synchronize()
    return int(10**8 * seconds / (time.perf_counter() - began))
