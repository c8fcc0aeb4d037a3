"""Has the ranks wait for each other before `mean` or `all_gather` sends anything on a device.

NCCL pairs collectives by their order alone. If a rank that has stopped early called `mean`, a
peer's backward could take that data for gradients, and step on them. On Gloo, `shapes.py` holds
such a call back.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from ddp_notebook._compat import c10d
from ddp_notebook.engine.distributed.collectives import OperationTracker
from ddp_notebook.engine.distributed.shapes import ShapeCheck

_LONGEST_POLL_SECONDS = 0.002


@dataclass(eq=False, kw_only=True)
class Meetings:
    """This rank's meetings with all others. `guard` raises once the job is aborted."""

    rank: int
    world_size: int
    device: torch.device
    tracker: OperationTracker
    shapes: ShapeCheck
    guard: Callable[[], None]

    def meet(self) -> None:
        """Return once every rank has called this, and has finished its earlier collectives."""
        if c10d.is_alone(dist.group.WORLD.group_name):  # type: ignore[union-attr]
            return  # its peers are fake
        torch.zeros(1, device=self.device).cpu()
        self.guard()
        seconds = 0.00002
        try:
            with self.tracker.blocking_call("meeting", "", tuple(range(self.world_size))):
                all_have_come = self.shapes.claims.arrive(self.rank, self.world_size)
                while not all_have_come():
                    self.guard()
                    time.sleep(seconds := min(1.5 * seconds, _LONGEST_POLL_SECONDS))
        except BaseException:
            self.tracker.failed = True  # the ranks' counts may differ, so the group is replaced
            raise
