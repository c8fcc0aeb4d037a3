"""Turns an exception in the coordinator into a message, and that into the kernel's exception."""

from ddp_notebook import logs
from ddp_notebook.protocol.events import Raised
from ddp_notebook.records.errors import ArgumentError, ClusterError, interruption
from ddp_notebook.reports.rank_error import RankError


def as_message(error: BaseException) -> Raised:
    """An error that we did not raise on purpose is logged, and travels with its traceback."""
    if isinstance(error, RankError):
        return Raised("rank", verdict=error._verdict)  # noqa: SLF001
    kinds: dict[str, type[BaseException]] = {"argument": ArgumentError, "cluster": ClusterError}
    kinds |= {"interrupt": KeyboardInterrupt, "timeout": TimeoutError}
    for name, kind in kinds.items():
        if isinstance(error, kind):
            return Raised(name, str(error))
    return Raised("cluster", logs.describe(error))


def as_exception(message: Raised) -> BaseException:
    if message.verdict:
        return RankError(message.verdict)
    if message.kind == "interrupt":
        return interruption(message.text) if message.text else KeyboardInterrupt()
    kinds: dict[str, type[Exception]] = {"argument": ArgumentError, "timeout": TimeoutError}
    return kinds.get(message.kind, ClusterError)(message.text)
