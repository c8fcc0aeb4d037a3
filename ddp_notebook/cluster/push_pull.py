"""Copies values between the notebook and the ranks, in chunks through the coordinator."""

import contextlib
import keyword
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ddp_notebook.cluster import keyboard
from ddp_notebook.cluster.session import Session
from ddp_notebook.cluster.waiting import PendingCall
from ddp_notebook.config.settings import without_own_names
from ddp_notebook.protocol import calls
from ddp_notebook.records.errors import ArgumentError, interruption
from ddp_notebook.records.requests import T
from ddp_notebook.records.transfers import Holdings, Manifest
from ddp_notebook.serialization import fingerprints
from ddp_notebook.serialization.packing import pack
from ddp_notebook.serialization.pickling import SerializationError
from ddp_notebook.serialization.scattered import ScatteredBytes
from ddp_notebook.serialization.unpacking import Arrival
from ddp_notebook.views.output.areas import RunningArea
from ddp_notebook.views.output.presenters import presenter_for
from ddp_notebook.views.words import listed, ranks_text, size

_CHUNK_BYTES = 8 << 20
_CHUNKS_IN_FLIGHT = 3
_MOST_NAMES = 20
_QUIET_SECONDS = 0.5  # a transfer that takes longer shows its progress


def push(
    session: Session, values: Mapping[str, Any], ranks: Sequence[int], *, say: bool = False
) -> None:
    """Assign all the values on all these ranks, or nothing anywhere. `say` lists what was sent."""
    if not isinstance(values, Mapping):
        raise ArgumentError(f"push takes a mapping such as {{'x': x}}, not {values!r:.60}.")
    for name in values:
        if not (isinstance(name, str) and name.isidentifier()) or keyword.iskeyword(name):
            raise ArgumentError(f"{name!r} is not a variable name. Nothing was pushed.")
    values, kept = without_own_names(values, len(session.plan.placement.devices)), set(values)
    if kept := kept - set(values):
        print(f"Each rank keeps its own {' and '.join(sorted(kept))}.")

    def packed(theirs: Holdings) -> tuple[Manifest, ScatteredBytes]:
        try:
            return pack(values, theirs)
        except SerializationError as error:
            raise ArgumentError(
                f"{error.name} cannot be pickled ({error}). Nothing was pushed. "
                "Make it in a %%ddp cell."
            ) from None

    manifest = transfer(session, ranks, packed, done="pushed", summary=not say)
    if say and values:
        sent = listed((f"{name} ({_kind(value)})" for name, value in values.items()), _MOST_NAMES)
        print(f"Pushed {sent} to {ranks_text(ranks)}: {size(manifest.size)}.")
        if manifest.needed:
            print(f"Its code uses {listed(manifest.needed, _MOST_NAMES)}, which went with it.")
    if manifest.borrowed:
        print(f"The pushed code uses the ranks' own {', '.join(manifest.borrowed)}.")
    for name in _lone_optimizers(values):
        print(
            f"{name} went without its model, and so holds copies of the parameters. "
            "Push the two together, or make it in a %%ddp cell.",
            file=sys.stderr,
        )


def transfer(
    session: Session,
    ranks: Sequence[int],
    packed: Callable[[Holdings], tuple[Manifest, ScatteredBytes]],
    *,
    done: str,
    summary: bool = True,
) -> Manifest:
    """Send what `packed` gives for the ranks' holdings. After an Interrupt, nothing was `done`."""
    with _undone_on_error(session, done):
        manifest, data = packed(session.call_after_changes(calls.begin_push(ranks)))

        def send(start: int, stop: int) -> PendingCall[None]:
            return session.client.begin(calls.write(start, data.read(start, stop)))

        session.call(calls.expect(manifest))
        _transfer_chunks(manifest, "Push", send, lambda start, answer: None, summary=summary)
        session.call(calls.stage())
    session.call(calls.end_push())
    return manifest


def _kind(value: object) -> str:
    torch = sys.modules.get("torch")
    if torch and type(value) in (torch.Tensor, torch.nn.Parameter):
        tensor: Any = value
        shape = "nested" if tensor.is_nested else list(tensor.shape)
        return f"{str(tensor.dtype).removeprefix('torch.')}{shape}"
    return "class" if isinstance(value, type) else type(value).__name__


def _lone_optimizers(values: Mapping[str, Any]) -> list[str]:
    torch = sys.modules.get("torch")
    if torch is None or any(isinstance(v, torch.nn.Module | torch.Tensor) for v in values.values()):
        return []
    return [name for name, value in values.items() if isinstance(value, torch.optim.Optimizer)]


def pull(session: Session, names: Sequence[str], rank: int) -> dict[str, Any]:
    """CPU copies of one rank's variables."""
    with _undone_on_error(session, "pulled"):
        ours = Holdings(frozenset(fingerprints.own_classes()))
        manifest, running = session.call(calls.begin_pull(list(names), rank, ours))
        arrival = Arrival(manifest)
        _transfer_chunks(
            manifest,
            "Pull",
            lambda start, stop: session.client.begin(calls.read(start, stop)),
            arrival.data.write,
        )
        session.call(calls.end_pull())
        try:
            values = arrival.load("cpu")
        except SerializationError as error:
            raise ArgumentError(
                f"{error.name} from rank {rank} could not be loaded in the notebook ({error}). "
                "Nothing was pulled. Pull the part of it that you need."
            ) from None
    if running:
        print(
            f"Rank {rank} is still running, so {', '.join(names)} may have changed while it was "
            "read. The copy may not be consistent: it can mix values from several steps.",
            file=sys.stderr,
        )
    return values


@contextlib.contextmanager
def _undone_on_error(session: Session, done: str) -> Iterator[None]:
    try:
        with keyboard.interrupts_after_imports():
            yield
    except BaseException as error:
        session.connection.notify(calls.drop_transfer())
        if isinstance(error, KeyboardInterrupt) and not error.args:
            raise interruption(f"Nothing was {done}.") from None
        raise


def _transfer_chunks(
    manifest: Manifest,
    verb: str,
    ask: Callable[[int, int], PendingCall[T]],
    take: Callable[[int, T], None],
    *,
    summary: bool = True,
) -> None:
    """Transfer the bytes with a few chunks in flight at a time, and show the progress."""
    total, names = manifest.size, ", ".join(n for n in manifest.names if n not in manifest.needed)
    presenter, began = presenter_for({}, RunningArea()), time.monotonic()
    starts = deque(range(0, total, _CHUNK_BYTES))
    in_flight: deque[tuple[int, PendingCall[T]]] = deque()
    try:
        while starts or in_flight:
            while starts and len(in_flight) < _CHUNKS_IN_FLIGHT:
                start = starts.popleft()
                in_flight.append((start, ask(start, start + _CHUNK_BYTES).send()))
            start, answer = in_flight.popleft()
            take(start, answer.result())
            if time.monotonic() - began > _QUIET_SECONDS:
                bar = f"|{'█' * round(20 * start / total):20}|"
                presenter.refresh(f"{verb}ing {names} {bar} {size(start)} of {size(total)}")
        if summary and (seconds := time.monotonic() - began) > _QUIET_SECONDS:
            presenter.finish(f"{verb}ed {names}: {size(total)} in {seconds:.1f} s.")
    finally:
        presenter.finish()
