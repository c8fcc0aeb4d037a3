"""Values between the notebook and the ranks, a few MiB at a time over the side channel."""

import contextlib
import keyword
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from ddp_notebook.cargo import definitions
from ddp_notebook.cargo.packing import CargoError, pack
from ddp_notebook.cargo.unpacking import Arrival
from ddp_notebook.cluster.fleet import Fleet
from ddp_notebook.cluster.keyboard import held_interrupts, interruption
from ddp_notebook.records.cargo import Manifest
from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.records.messages import Reply
from ddp_notebook.views.live import presenter_for
from ddp_notebook.views.words import bar, size

_CHUNK_BYTES = 2 << 20
_CHUNKS_UNDER_WAY = 4
_QUIET_SECONDS = 0.5  # a transfer that takes longer shows its progress


def push(fleet: Fleet, values: Mapping[str, Any], ranks: Sequence[int]) -> None:
    """Assign all the values on all these ranks, or nothing anywhere."""
    if not isinstance(values, Mapping):
        raise ArgumentError(f"push takes a mapping such as {{'x': x}}, not {values!r:.60}.")
    for name in values:
        if not (isinstance(name, str) and name.isidentifier()) or keyword.iskeyword(name):
            raise ArgumentError(f"{name!r} is not a variable name. Nothing was pushed.")
    with _undone_on_error(fleet, ranks, "pushed"):
        common = set.intersection(*fleet.call(ranks, "classes").values())
        try:
            manifest, tape = pack(values, common)
        except CargoError as error:
            raise ArgumentError(
                f"{error.name} cannot be pickled ({error}). Nothing was pushed. "
                "Make it in a %%ddp cell."
            ) from None

        def send(start: int, stop: int) -> dict[int, Future[Reply]]:
            data = pickle.PickleBuffer(tape.read(start, stop))
            return {rank: fleet.ask(rank, "write", start=start, data=data) for rank in ranks}

        fleet.call(ranks, "expect", manifest=manifest)
        _move(fleet, manifest, "Push", send, lambda start, answers: None)
        fleet.call(ranks, "stage")
    with held_interrupts():
        fleet.call(ranks, "finish_transfer", keep=True)


def pull(fleet: Fleet, names: Sequence[str], rank: int) -> dict[str, Any]:
    """Copies of one rank's variables, on the CPU."""
    with _undone_on_error(fleet, [rank], "pulled"):
        ours = set(definitions.own_classes())
        manifest = fleet.call([rank], "offer", names=list(names), their_classes=ours)[rank]
        arrival = Arrival(manifest)
        _move(
            fleet,
            manifest,
            "Pull",
            lambda start, stop: {rank: fleet.ask(rank, "read", start=start, stop=stop)},
            lambda start, answers: arrival.tape.write(start, answers[rank]),
        )
        fleet.call([rank], "finish_transfer", keep=False)
    try:
        return arrival.load("cpu", {})
    except CargoError as error:
        raise ArgumentError(
            f"{error.name} from rank {rank} could not be loaded in the notebook ({error}). "
            "Nothing was pulled. Pull the part of it that you need."
        ) from None


@contextlib.contextmanager
def _undone_on_error(fleet: Fleet, ranks: Sequence[int], done: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        for rank in ranks:
            fleet.submit(rank, "finish_transfer", keep=False)
        if isinstance(error, KeyboardInterrupt):
            raise interruption(f"Nothing was {done}.") from None
        raise


def _move(
    fleet: Fleet,
    manifest: Manifest,
    verb: str,
    ask: Callable[[int, int], Mapping[int, Future[Reply]]],
    take: Callable[[int, Mapping[int, Any]], None],
) -> None:
    """Go through the bytes with a few chunks under way at a time."""
    total, names = manifest.size, ", ".join(manifest.names)
    presenter, began = presenter_for({}), time.monotonic()
    starts = deque(range(0, total, _CHUNK_BYTES))
    under_way: deque[tuple[int, Mapping[int, Future[Reply]]]] = deque()
    try:
        while starts or under_way:
            while starts and len(under_way) < _CHUNKS_UNDER_WAY:
                start = starts.popleft()
                under_way.append((start, ask(start, start + _CHUNK_BYTES)))
            start, answers = under_way.popleft()
            take(start, fleet.collect(answers))
            if time.monotonic() - began > _QUIET_SECONDS:
                presenter.refresh(
                    f"{verb}ing {names} {bar(start / total)} {size(start)} of {size(total)}"
                )
        if (seconds := time.monotonic() - began) > _QUIET_SECONDS:
            presenter.finish(f"{verb}ed {names}: {size(total)} in {seconds:.1f} s.")
    finally:
        presenter.finish()
