"""Tests on a real GPU what recovery assumes of CUDA's driver. `%ddp doctor` runs these."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from ddp_notebook._compat import torch_nn
from ddp_notebook.engine.distributed.collectives import OperationTracker
from ddp_notebook.engine.runtime.device import Accelerator, download
from ddp_notebook.records.checkup import Check
from ddp_notebook.views.words import ending

_SPIN_SECONDS = 3.0
_LAUNCHES = 20_000  # far more than the driver's queue holds
_STILL_SECONDS = 0.3
_SPARE_BYTES = 64 << 20


class Drills:
    """Tests of a GPU's driver. All ranks must run the same one, and none changes a variable."""

    def __init__(self, accelerator: Accelerator, tracker: OperationTracker) -> None:
        self._accelerator, self._device, self._tracker = accelerator, accelerator.device, tracker
        self._ballast: list[torch.Tensor] = []
        self._fraction: float | None = None

    def run(self, name: str) -> Check:
        """Run the drill of this name. An error becomes a failed `Check`."""
        drills = {
            "stuck stream": self._stuck_stream,
            "Inductor": self._inductor,
            "profiler": self._profiler,
        }
        try:
            return Check(name, True, drills[name]())
        except Exception as error:
            return Check(name, False, f"{type(error).__name__}: {error}".partition("\n")[0][:300])

    def fill_memory(self) -> None:
        """Run out of memory, under a limit that leaves the GPU to others, and stay full."""
        self._tracker.failed = True  # so that the group is formed again
        self._fraction = torch.cuda.get_per_process_memory_fraction(self._device)
        total = torch.cuda.get_device_properties(self._device).total_memory
        limit = (torch.cuda.memory_reserved(self._device) + _SPARE_BYTES) / total
        torch.cuda.set_per_process_memory_fraction(min(limit, self._fraction), self._device)
        while True:
            self._ballast.append(torch.empty(1 << 20, dtype=torch.uint8, device=self._device))

    def free_memory(self) -> None:
        self._ballast = []
        if self._fraction is not None:
            torch.cuda.set_per_process_memory_fraction(self._fraction, self._device)
            self._fraction = None

    def _stuck_stream(self) -> str:
        """Try both places where a rank can block: a copy, and a launch on a full queue."""
        self._behind_a_spinning_kernel(lambda x: x.cpu())
        return self._behind_a_spinning_kernel(lambda x: x.add_(1))

    def _inductor(self) -> str:
        compiled = torch.compile(lambda x: x.mul_(2).add_(1))
        if (found := compiled(torch.ones(8, device=self._device)).tolist()) != [3] * 8:
            raise RuntimeError(f"A compiled 2 * 1 + 1 gave {found}.")
        return f"a kernel compiled, and {self._behind_a_spinning_kernel(compiled)}"

    def _profiler(self) -> str:
        command = [sys.executable, "-m", f"{__package__}.profiler_drill", str(self._device)]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        if code := subprocess.run(command, env=env, capture_output=True, check=False).returncode:
            raise RuntimeError(
                f"It saw no kernel, and ended with {ending(code)}. CUPTI may be missing, or not "
                "allowed for this user."
            )
        return "it sees kernels and their launches"

    def _behind_a_spinning_kernel(self, launch: Callable[[torch.Tensor], object]) -> str:
        """Fill the launch queue behind a collective, and save state from another thread."""
        values, total = torch.zeros(8, device=self._device), torch.zeros(1, device=self._device)
        launch(values)  # a kernel's first launch may wait for the device
        expected, copy = values.cpu(), torch.empty(8)
        cycles, spun = self._cycles_for(_SPIN_SECONDS), torch.Event(self._device)
        launched, done = 0, list[str]()

        def look() -> None:
            seen = -1
            while seen != (seen := launched):
                time.sleep(_STILL_SECONDS)
            steps: dict[str, Callable[[], object]] = {
                "run": lambda: None,
                "read the flight recorder": lambda: self._tracker.operations(places=False),
                "copy memory to the host": lambda: download(values, copy),
            }
            with contextlib.suppress(RuntimeError):
                for name, step in steps.items():
                    done.append(name)
                    step()
                    if spun.query():
                        return
                done.clear()

        torch_nn.spin_gpu(cycles)
        spun.record()
        dist.all_reduce(total)
        thread = threading.Thread(target=self._accelerator.bound(look), name="ddp_notebook-drill")
        thread.start()
        while launched < _LAUNCHES and not spun.query():
            launch(values)
            launched += 1
        thread.join()
        self._accelerator.synchronize()
        if done:
            raise RuntimeError(f"While the stream was stuck, another thread could not {done[-1]}.")
        if not copy.equal(expected):
            raise RuntimeError(f"The stuck stream's memory read {copy}, and not {expected}.")
        return f"with {launched} launches queued, another thread could still save the state"

    def _cycles_for(self, seconds: float) -> int:
        for _ in range(2):  # the first loads the kernel
            self._accelerator.synchronize()
            began = time.perf_counter()
            torch_nn.spin_gpu(10**8)
            self._accelerator.synchronize()
        return int(10**8 * seconds / (time.perf_counter() - began))
