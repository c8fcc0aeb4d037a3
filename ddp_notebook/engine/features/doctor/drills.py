"""Tests on a real GPU what recovery assumes of CUDA's driver. `%ddp doctor` runs these."""

import os
import subprocess
import sys

import torch

from ddp_notebook._compat import cuda_calls
from ddp_notebook.engine.distributed.collectives import OperationTracker
from ddp_notebook.engine.distributed.stream_hooks import RUN_AHEAD_VARIABLE
from ddp_notebook.engine.features.doctor.stuck_stream import Launch, Observation, observe
from ddp_notebook.engine.runtime.device import Accelerator
from ddp_notebook.records.checkup import Check
from ddp_notebook.views.words import ending, listed

_SPARE_BYTES = 64 << 20
_BATCH_BYTES = 16 << 20
_FULL_QUEUE = "a launch into a full queue"
_RISK = f"With {RUN_AHEAD_VARIABLE}=1, a rank that waits there may lose its weights in a fault."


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
            "driver's lock": self._drivers_lock,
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
        """Try where a rank mostly blocks: a copy, and the first launch of a kernel."""
        copy = self._must_save("waited in x.cpu()", lambda x: x.cpu())
        self._must_save("launched a new kernel", lambda x: x.copysign_(x))
        return (
            "during x.cpu() and a kernel's first launch, another thread could still save the "
            f"state; {copy.free_streams} of {len(self._accelerator.spare_streams)} streams moved"
        )

    def _drivers_lock(self) -> str:
        """Find which calls hold up other threads. A verdict must come whichever do."""
        batch = torch.empty(_BATCH_BYTES, dtype=torch.uint8, device="cpu")
        calls: dict[str, Launch] = {
            "batch.to(device)": lambda x: batch.to(x.device),
            'x.to("cpu")': lambda x: x.to("cpu"),
            _FULL_QUEUE: lambda x: x.add_(0),
        }
        if not torch.version.hip:
            calls["a library's load of a kernel"] = lambda _: cuda_calls.load_a_kernel()
        holding = [
            name
            for name, call in calls.items()
            if not self._observe(f"was in {name}", call, fill=name == _FULL_QUEUE).saved
        ]
        if not holding:
            return f"other threads go on during {listed(calls)}"
        return f"it is held during {listed(holding)}. {_RISK}"

    def _inductor(self) -> str:
        compiled = torch.compile(lambda x: x.mul_(2).add_(1))
        if (found := compiled(torch.ones(8, device=self._device)).tolist()) != [3] * 8:
            raise RuntimeError(f"A compiled 2 * 1 + 1 gave {found}.")
        launched = self._observe("launched a compiled kernel", compiled, fill=True).launched
        return f"a kernel compiled, and behind {launched} launches a verdict could still be given"

    def _profiler(self) -> str:
        command = [sys.executable, "-m", f"{__package__}.profiler_drill", str(self._device)]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        if code := subprocess.run(command, env=env, capture_output=True, check=False).returncode:
            raise RuntimeError(
                f"It saw no kernel, and ended with {ending(code)}. CUPTI may be missing, or not "
                "allowed for this user."
            )
        return "it sees kernels and their launches"

    def _observe(self, doing: str, launch: Launch, *, fill: bool = False) -> Observation:
        seen = observe(self._accelerator, self._tracker, launch, fill=fill)
        if not seen.answered:
            raise RuntimeError(f"While the rank {doing}, no other thread could give a verdict.")
        return seen

    def _must_save(self, doing: str, launch: Launch) -> Observation:
        if not (seen := self._observe(doing, launch)).saved:
            lazy = os.environ.get("CUDA_MODULE_LOADING") != "EAGER" and "new kernel" in doing
            advice = "Start with --env CUDA_MODULE_LOADING=EAGER." if lazy else _RISK
            raise RuntimeError(f"While the rank {doing}, its state could not be saved. {advice}")
        return seen
