"""Decides whether a cell is run again after a fault. It reads no clock and asks no rank."""

import errno
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ddp_notebook.records.jobs import Failure
from ddp_notebook.records.retries import Progress, RaisedError
from ddp_notebook.records.verdicts import Evidence, Verdict
from ddp_notebook.views.words import alike, ending, ranks_text

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 60.0
_MESSAGE_CHARS = 100

# By name, since the libraries that define most of them may not be installed here.
_TRANSIENT_TYPES = frozenset(
    [
        *("ConnectionError", "BrokenPipeError", "ConnectionAbortedError", "ConnectionResetError"),
        *("ConnectionRefusedError", "TimeoutError", "gaierror", "SSLEOFError"),
        *("IncompleteRead", "RemoteDisconnected", "ContentTooShortError"),  # http, urllib
        *("Timeout", "ReadTimeout", "ConnectTimeout", "ChunkedEncodingError"),  # requests
        *("ProtocolError", "MaxRetryError", "NewConnectionError"),  # urllib3
        *("EndpointConnectionError", "ConnectionClosedError", "ReadTimeoutError"),  # botocore
        *("ConnectTimeoutError", "IncompleteReadError", "ResponseStreamingError"),
        *("NetworkError", "TimeoutException", "RemoteProtocolError"),  # httpx
        *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
        *("DistNetworkError", "DistStoreError"),  # torch
    ]
)
_ERRNOS = (
    *("EIO", "ESTALE", "ENOSPC", "EDQUOT", "EAGAIN", "EBUSY", "ETIMEDOUT", "EREMOTEIO", "ENOTCONN"),
    *("ENETDOWN", "ENETUNREACH", "ENETRESET", "EHOSTDOWN", "EHOSTUNREACH", "ECONNRESET"),
    *("ECONNREFUSED", "ECONNABORTED", "EPIPE"),
)
_NUMBERS = [getattr(errno, name) for name in _ERRNOS if hasattr(errno, name)]
# The system's own words count too, since `save` and DataLoader pass on only an error's text.
_SYSTEM_TEXT = re.compile(
    "|".join(
        [*(rf"\[Errno {n}\]|{re.escape(os.strerror(n))}" for n in _NUMBERS), "name resolution"]
    )
)
_HTTP_TYPES = frozenset(["HTTPError", "HTTPStatusError", "ClientError", "ClientResponseError"])
_HTTP_TEXT = re.compile(
    r"(^|HTTP Error |error '|\()(408|429|500|502|503|504)\b"
    r"|\((SlowDown|Throttling\w*|RequestTimeout|InternalError|ServiceUnavailable)\)"
)
_TORCH_TEXT = re.compile(
    r"DataLoader worker \(pid.*(is killed by signal|exited unexpectedly)"
    r"|PytorchStream(Writer|Reader) failed.*file (write|read) failed|unexpected pos \d+ vs \d+"
)
_BACKEND_TEXT = re.compile(
    r"by peer|Connection (closed|reset|refused|timed out)|Broken pipe|(Read|Write|Socket) error"
    r"|network error|remote process exit|unhandled system error|ncclRemoteError|ncclSystemError",
    re.IGNORECASE,
)
_FROM_WORKER = re.compile(r"Caught \w+ in (DataLoader worker process|pin memory thread)")
_ERROR_LINE = re.compile(r"^(?:\w+\.)*([A-Za-z]\w*)(?:: (.*))?$", re.MULTILINE)
# These are mistakes in the code even if they were raised while another error was handled.
_MISTAKES = frozenset(["NameError", "AttributeError", "TypeError", "ZeroDivisionError"])
_NOT_RETRIED = {
    "deadlock": "a deadlock comes from the code, and would come again",
    "nonfinite": "the same step would give the same NaN or infinity",
}
INTERRUPTED = "the cell was interrupted"
TIMED_OUT = "--timeout has passed, and it covers all attempts"


@dataclass(frozen=True)
class Fault:
    """A fault after which a cell may be run again."""

    text: str  # which ranks, and what happened to them
    identity: object  # equal for the same error
    transient: bool  # an error that may pass with time, and not a death
    progress: Progress | None = None  # None if no rank could say

    @property
    def where(self) -> str:
        """The step, as the end of a sentence."""
        if self.progress is None:
            return ""
        if self.progress.step:
            return f" at {self.progress.step}"
        updates = self.progress.updates
        return f" after step {updates:,} of the attempt" if updates else " before any step"


def classify(verdict: Verdict, evidence: Evidence, lost: Sequence[int] = ()) -> Fault | str:
    """The fault if a retry may get past it, or else why not. `lost` ranks have no GPU context."""
    if evidence.interrupted:
        return INTERRUPTED
    if evidence.timeout is not None:
        return TIMED_OUT
    if verdict.kind == "died":
        by_code = alike(dict(sorted(evidence.deaths.items())))
        text = " and ".join(f"{ranks_text(r)} died ({ending(code)})" for code, r in by_code.items())
        return Fault(text, sorted(evidence.deaths.items()), transient=False)
    if verdict.kind == "raised":
        return _raised(evidence.failures, lost)
    # An operation that every rank has issued alike, and that NCCL could not complete.
    reported = (each.operation.error for each in evidence.blockages if not each.absent)
    error = next(filter(None, reported), "")
    if verdict.kind == "deadlock" and error and not any(b.clashing for b in evidence.blockages):
        text = f"NCCL reported {error} on {ranks_text(verdict.culprits)}"
        return Fault(text, error, transient=True)
    return _NOT_RETRIED.get(verdict.kind, verdict.headline)


def refusal(fault: Fault, earlier: Sequence[Fault], retries: int) -> str:
    """Why a fault is not retried after the `earlier` ones, which were. Empty if it is."""
    if earlier and fault.identity == earlier[-1].identity and _same_step(fault, earlier[-1]):
        return f"the same error came twice in a row{fault.where}"
    if len(earlier) >= retries:
        return (
            "the one retry is used up" if retries == 1 else f"all {retries:,} retries are used up"
        )
    return ""


def pause_seconds(fault: Fault, earlier: Sequence[Fault], seconds_run: float) -> float:
    """The wait before a retry: a hundredth of the time so far, doubled while the run is stalled."""
    if not fault.transient:
        return 0.0
    stalled = 0
    for each in reversed(earlier):
        if not each.transient or _order(each) < _order(fault):
            break
        stalled += 1
    first = max(_SHORTEST_PAUSE, seconds_run / 100)
    return min(first * 2.0 ** min(stalled, 20), _LONGEST_PAUSE)


def is_transient(failure: Failure) -> bool:
    """Whether an error, or one that led to it, came from a network, a disk or a killed worker."""
    if failure.transport and _BACKEND_TEXT.search(failure.message):
        return True
    for error in failure.chain or [RaisedError((failure.type,), failure.message)]:
        for each in _in_worker(error) or [error]:
            if _MISTAKES.intersection(each.types):
                return False
            if _is_transient(each):
                return True
    return False


def _raised(failures: Mapping[int, Failure], lost: Sequence[int]) -> Fault | str:
    def passes(rank: int) -> bool:
        if rank in lost:
            return "device-side assert" not in failures[rank].message
        return is_transient(failures[rank])

    causes = [rank for rank in sorted(failures) if passes(rank)]
    # `save` and `load` raise one rank's error on all, and only that rank has its cause.
    messages = {failures[rank].message for rank in causes}
    for rank, failure in sorted(failures.items()):
        if not (causes and (failure.message in messages or failure.transport)):
            return f"the {failure.type} on rank {rank} is no transient error of a network or a disk"
    causes = [rank for rank in causes if not failures[rank].transport] or causes
    first = failures[causes[0]]
    who = ranks_text(rank for rank in causes if failures[rank].type == first.type)
    text = f"{who} raised {first.type}{_summary(first.message)}"
    return Fault(text, (first.type, first.place), transient=True)


def _summary(message: str) -> str:
    """One line of a message, in brackets. A worker's own error is at the end of its traceback."""
    if not (lines := message.strip().splitlines()):
        return ""
    line = lines[-1 if _FROM_WORKER.search(lines[0]) else 0]
    return f" ({line if len(line) <= _MESSAGE_CHARS else line[:_MESSAGE_CHARS] + '…'})"


def _in_worker(error: RaisedError) -> list[RaisedError]:
    """The chain, outermost first, in the traceback that a DataLoader's worker has sent as text."""
    if not _FROM_WORKER.search(error.message):
        return []
    text = error.message.replace("\\n", "\n")  # a KeyError shows its message's repr
    text = text.replace("Original ", "\n", 1)
    (name, message), *inner = reversed([("", ""), *_ERROR_LINE.findall(text)])
    return [RaisedError((name, *error.types), message), *(RaisedError((n,), m) for n, m in inner)]


def _is_transient(error: RaisedError) -> bool:
    if _TRANSIENT_TYPES.intersection(error.types):
        return True
    if _HTTP_TYPES.intersection(error.types):
        return bool(_HTTP_TEXT.search(error.message))
    if "RuntimeError" in error.types and _TORCH_TEXT.search(error.message):
        return True
    from_system = {"OSError", "RuntimeError", "URLError"}.intersection(error.types)
    return bool(from_system and _SYSTEM_TEXT.search(error.message))


def _same_step(one: Fault, other: Fault) -> bool:
    if one.progress is None or other.progress is None:
        return False
    if one.progress.step or other.progress.step:
        return one.progress.step == other.progress.step
    # Attempts that began at different checkpoints have made different numbers of updates.
    if one.progress.weights is not None:
        return one.progress.weights == other.progress.weights
    return one.progress.updates == other.progress.updates


def _order(fault: Fault) -> tuple[int, int]:
    if fault.progress is None:
        return 0, 0
    return fault.progress.step.order if fault.progress.step else (0, fault.progress.updates)
