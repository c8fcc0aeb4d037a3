"""Mistakes in what was asked for, as opposed to failures on the ranks."""

from dataclasses import dataclass

NOT_RUNNING = "No ranks are running. Start them with %ddp start, or run a %%ddp cell."


class Refusal(Exception):
    """An error whose message says everything, so that IPython shows it with no traceback."""

    def _render_traceback_(self) -> list[str]:
        return [f"\x1b[31m{type(self).__name__}\x1b[0m: {self}"]


class ArgumentError(Refusal, ValueError):
    """The error for a bad argument. Nothing was changed."""


class ClusterError(Refusal, RuntimeError):
    """The error when the ranks cannot start, or cannot do something now."""


@dataclass(eq=False)
class InterruptCount:
    """The number of Interrupts received so far."""

    count: int = 0


def interruption(text: str) -> KeyboardInterrupt:
    """A KeyboardInterrupt that IPython shows as this text, with no frames of ours."""
    error = KeyboardInterrupt(text)
    vars(error)["_render_traceback_"] = lambda: [f"\x1b[31mKeyboardInterrupt\x1b[0m: {text}"]
    return error
