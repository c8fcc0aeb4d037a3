"""Mistakes in what was asked for, as opposed to failures on the ranks."""

NOT_RUNNING = "No ranks are running. Start them with %ddp start, or run a %%ddp cell."


class Refusal(Exception):
    """An error whose message says everything, so that IPython shows it with no traceback."""

    def _render_traceback_(self) -> list[str]:
        return [f"\x1b[31m{type(self).__name__}\x1b[0m: {self}"]


class ArgumentError(Refusal, ValueError):
    """The error for a bad argument. Nothing was changed."""


class ClusterError(Refusal, RuntimeError):
    """The error when the ranks cannot start, or cannot do something now."""
