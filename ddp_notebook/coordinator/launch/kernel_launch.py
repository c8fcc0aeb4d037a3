"""Has the kernel start an agent over SSH, since only the user's machine has the keys."""

from typing import Any

from ddp_notebook.coordinator import callers
from ddp_notebook.coordinator.launch.launchers import Launch
from ddp_notebook.protocol import events
from ddp_notebook.records.errors import ClusterError

_STOP_SECONDS = 15.0


class KernelLaunch(Launch):
    """An `ssh` that the attached kernel runs, for a coordinator on another host."""

    def __init__(self, boot: dict[str, Any], host: str) -> None:
        if not ((client := callers.attached) and client.present):
            raise ClusterError(f"Only an attached kernel can reach {host} again.")
        self._client = client
        self._ending = client.ask(lambda number: events.Launch(number, host, boot))

    def failure(self) -> str:
        has_ended = self._ending.settled.is_set()
        return (self._ending.value or "The kernel has gone.") if has_ended else ""

    def terminate(self) -> None:
        self._client.send(events.EndLaunch(self._ending.number))

    def stop(self) -> None:
        self._ending.settled.wait(_STOP_SECONDS)
