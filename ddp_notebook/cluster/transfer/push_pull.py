"""Copies values between the notebook and the ranks, in chunks over the side channel."""

import contextlib
import keyword
import pickle
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

from ddp_notebook.config.settings import without_own_names
from ddp_notebook.coordinator.rpc import keyboard
from ddp_notebook.coordinator.rpc.client import Calls, RpcClient
from ddp_notebook.coordinator.rpc.keyboard import interruption
from ddp_notebook.coordinator.rpc.waiting import GaveUp, WaitLimit
from ddp_notebook.records import requests
from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.records.requests import JobRequest, Request, T
from ddp_notebook.records.transfers import Holdings, Manifest
from ddp_notebook.serialization import fingerprints
from ddp_notebook.serialization.packing import pack
from ddp_notebook.serialization.pickling import SerializationError
from ddp_notebook.serialization.unpacking import Arrival
from ddp_notebook.views.output.presenters import presenter_for
from ddp_notebook.views.words import listed, ranks_text, size

_CHUNK_BYTES = 8 << 20
_CHUNKS_IN_FLIGHT = 3
_MOST_NAMES = 20
_QUIET_SECONDS = 0.5  # a transfer that takes longer shows its progress

RunJob = Callable[[JobRequest[None], Sequence[int]], object]


def push(rpc: RpcClient, values: Mapping[str, Any], ranks: Sequence[int], *, say: bool) -> None:
    """Assign all the values on all these ranks, or nothing anywhere. `say` lists what was sent."""
    if not isinstance(values, Mapping):
        raise ArgumentError(f"push takes a mapping such as {{'x': x}}, not {values!r:.60}.")
    for name in values:
        if not (isinstance(name, str) and name.isidentifier()) or keyword.iskeyword(name):
            raise ArgumentError(f"{name!r} is not a variable name. Nothing was pushed.")
    values, kept = without_own_names(values, len(rpc.ranks)), set(values)
    if kept := kept - set(values):
        print(f"Each rank keeps its own {' and '.join(sorted(kept))}.")
    with _undone_on_error(rpc.call_main, ranks, "pushed"):
        held = list(rpc.call_main(ranks, requests.holdings()).results().values())
        classes = frozenset.intersection(*(each.classes for each in held))
        variables = frozenset.intersection(*(each.variables or frozenset() for each in held))
        try:
            manifest, data = pack(values, Holdings(classes, variables))
        except SerializationError as error:
            raise ArgumentError(
                f"{error.name} cannot be pickled ({error}). Nothing was pushed. "
                "Make it in a %%ddp cell."
            ) from None

        def send(start: int, stop: int) -> Calls[None]:
            chunk = pickle.PickleBuffer(data.read(start, stop))
            return rpc.call_side(ranks, requests.write(start, chunk))

        rpc.call_main(ranks, requests.expect(manifest)).results()
        _transfer_chunks(manifest, "Push", send, lambda start, answers: None, summary=not say)
        rpc.call_main(ranks, requests.stage()).results()
    try:
        with keyboard.held_interrupts(rpc.wake) as count, rpc.limited(WaitLimit(count)):
            rpc.call_main(ranks, requests.finish_transfer(keep=True)).results()
    except GaveUp as error:
        raise interruption(f"{error} The push takes effect there once it does answer.") from None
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


def pull(rpc: RpcClient, names: Sequence[str], rank: int, run_job: RunJob | None) -> dict[str, Any]:
    """CPU copies of one rank's variables. With no `run_job` it works while the rank is busy."""
    call = rpc.call_main if run_job else rpc.call_side
    with _undone_on_error(call, [rank], "pulled"):
        running = not run_job and rpc.workers[rank].busy
        ours = Holdings(frozenset(fingerprints.own_classes()))
        offer = requests.offer(list(names), ours)
        while (manifest := call([rank], offer).results()[rank]) is None:
            _gather_shards(rpc, list(names), rank, run_job)
        arrival = Arrival(manifest)
        _transfer_chunks(
            manifest,
            "Pull",
            lambda start, stop: rpc.call_side([rank], requests.read(start, stop)),
            lambda start, answers: arrival.data.write(start, answers[rank]),
        )
        call([rank], requests.finish_transfer(keep=False)).results()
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


def _gather_shards(rpc: RpcClient, names: list[str], target: int, run_job: RunJob | None) -> None:
    """Have the target put its sharded objects together, once the others are known to match."""
    what = ", ".join(names)
    if run_job is None:
        raise ArgumentError(
            f"{what} is sharded, and gathering it needs all its ranks, which are not free. "
            "Nothing was pulled. Try again once a %%ddp cell can run."
        )
    own = rpc.call_main([target], requests.find_shards(names)).results()[target]
    others = sorted({rank for _, members in own for rank in members} - {target})
    try:
        if any(target not in members for _, members in own):
            raise ArgumentError(f"Rank {target} has no part of {what}. Add --rank {others[0]}.")
        found = rpc.call_main(others, requests.find_shards(names)).results()
        if unlike := [rank for rank, theirs in found.items() if theirs != own]:
            raise ArgumentError(
                f"{what} is not sharded on {ranks_text(unlike)} as it is on rank {target}. Nothing "
                "was pulled. Pull by itself each part that all its ranks have."
            )
        run_job(requests.gather_shards(target), sorted([target, *others]))
    finally:
        rpc.call_main(set(others) & set(rpc.living), requests.finish_transfer(keep=False))


@contextlib.contextmanager
def _undone_on_error(
    call: Callable[[Sequence[int], Request[Literal["either"], None]], object],
    ranks: Sequence[int],
    done: str,
) -> Iterator[None]:
    try:
        with keyboard.interrupts_after_imports():
            yield
    except BaseException as error:
        call(ranks, requests.finish_transfer(keep=False))
        if isinstance(error, KeyboardInterrupt):
            raise interruption(f"Nothing was {done}.") from None
        raise


def _transfer_chunks(
    manifest: Manifest,
    verb: str,
    ask: Callable[[int, int], Calls[T]],
    take: Callable[[int, Mapping[int, T]], None],
    *,
    summary: bool = True,
) -> None:
    """Transfer the bytes with a few chunks in flight at a time, and show the progress."""
    total, names = manifest.size, ", ".join(n for n in manifest.names if n not in manifest.needed)
    presenter, began = presenter_for({}), time.monotonic()
    starts = deque(range(0, total, _CHUNK_BYTES))
    in_flight: deque[tuple[int, Calls[T]]] = deque()
    try:
        while starts or in_flight:
            while starts and len(in_flight) < _CHUNKS_IN_FLIGHT:
                start = starts.popleft()
                in_flight.append((start, ask(start, start + _CHUNK_BYTES)))
            start, answers = in_flight.popleft()
            answered = answers.results()
            with keyboard.delayed_interrupts():  # ZeroMQ prints one that lands as a chunk is freed
                take(start, answered)
                del answers, answered
            if time.monotonic() - began > _QUIET_SECONDS:
                bar = f"|{'█' * round(20 * start / total):20}|"
                presenter.refresh(f"{verb}ing {names} {bar} {size(start)} of {size(total)}")
        if summary and (seconds := time.monotonic() - began) > _QUIET_SECONDS:
            presenter.finish(f"{verb}ed {names}: {size(total)} in {seconds:.1f} s.")
    finally:
        presenter.finish()
