"""Decides when an Interrupt or a timeout ends a wait, in code where Interrupts are held."""

import math
import time

from ddp_notebook.records.errors import ClusterError, InterruptCount

QUIET_SECONDS = 3.0  # a shorter wait shows no status, and cannot be interrupted
GIVE_UP_SECONDS = 15.0  # after which a job that will not stop gives control back


class GaveUp(ClusterError):
    """The error when an Interrupt or a timeout ends a wait. The request may still run."""


class WaitLimit:
    """A limit on the waits in work that must not be left half done, such as a repair.

    A wait shorter than `grace` always completes. A longer one ends on a new Interrupt, or at
    `deadline`. If either came before this limit was made, it was for the cell, and waits get
    `GIVE_UP_SECONDS`.
    """

    def __init__(
        self, interrupts: InterruptCount, deadline: float = math.inf, grace: float = QUIET_SECONDS
    ) -> None:
        self._interrupts, self._deadline, self._grace = interrupts, deadline, grace
        self._earlier = interrupts.count
        self._stopped = interrupts.count > 0 or time.monotonic() > deadline
        if time.monotonic() > deadline:
            self._deadline = math.inf

    def is_refused(self, waited: float) -> bool:
        """Whether a new Interrupt or the deadline ends a wait that has lasted this long."""
        asked = self._interrupts.count > self._earlier or time.monotonic() > self._deadline
        return asked and waited >= self._grace

    def is_over(self, waited: float) -> bool:
        return self.is_refused(waited) or (self._stopped and waited > GIVE_UP_SECONDS)
