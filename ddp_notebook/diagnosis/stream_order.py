"""Works out which of the operations on the ranks' streams have begun, and which have ended.

One that is queued behind another has not begun, and counts as not issued. A rank whose driver is
blocked cannot tell which have ended, so those that nothing keeps from ending count as ended.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from ddp_notebook.records.snapshots import HELD, Comm, Operation, Route, Snapshot

Snapshots = Mapping[int, Snapshot]  # of the living ranks


def on_stream(snapshot: Snapshot) -> list[Operation]:
    return [op for op in snapshot.operations if op.issued_at and not op.done]


def run_ahead(snapshots: Snapshots) -> Snapshots:
    """The snapshots as they will be once every unread operation that can end has ended."""
    if not any(op.unread for each in snapshots.values() for op in each.operations):
        return snapshots
    pending = {rank: on_stream(each) for rank, each in snapshots.items()}
    listed = {r: {_key(op): op for op in each.operations} for r, each in snapshots.items()}
    ended: set[int] = set()  # the operations' ids

    def is_met(rank: int, op: Operation, queued: Collection[int]) -> bool:
        """Whether each peer has issued its part, has come to it, and agrees."""
        peers = op.route[1:3] if op.route else op.comm.members
        for peer in (each for each in peers if each is not None and each != rank):
            if peer not in snapshots or _matching_count(op, snapshots[peer]) < op.number:
                return False
            if id(theirs := listed[peer].get(_key(op))) in queued:
                return False
            if theirs and (theirs.error or disagree(op, theirs, {op.root, theirs.root})):
                return False
        return not op.error

    while True:
        queued = {id(op) for own in pending.values() for op in _queued(own)}
        begun = ((rank, op) for rank, own in pending.items() for op in own if id(op) not in queued)
        if not (met := {id(op) for rank, op in begun if op.unread and is_met(rank, op, queued)}):
            break
        ended |= met
        pending = {rank: [op for op in own if id(op) not in met] for rank, own in pending.items()}
    return {
        rank: replace(
            each,
            operations=tuple(
                replace(op, done=True) if id(op) in ended else op for op in each.operations
            ),
        )
        for rank, each in snapshots.items()
    }


def _matching_count(operation: Operation, peer: Snapshot) -> int:
    """How many operations a peer has issued that pair up with this one and those before it."""
    if operation.route is None:
        return peer.issued.get(operation.comm, 0)
    return (peer.received if operation.kind == "send" else peer.sent).get(operation.route, 0)


def _key(operation: Operation) -> tuple[Comm | Route, int]:
    return operation.route or operation.comm, operation.number


def will_go_on(snapshot: Snapshot) -> bool:
    """Whether a rank with a blocked driver waits only for what can end."""
    wait, operations = snapshot.wait, snapshot.operations
    if not wait or wait.operation or wait.whole_device or not any(op.unread for op in operations):
        return False
    return all(op.done or op.holds_from == math.inf for op in operations)


def as_if_blocking(snapshots: Snapshots) -> Snapshots:
    """The snapshots with only those pending operations that a device has come to."""
    # A rank may be slow to report an end. But if an all-reduce has ended anywhere, all have run it.
    everything = [op for each in snapshots.values() for op in each.operations if not op.route]
    signatures: dict[tuple[Comm, int], set[tuple[str, str]]] = {}
    for op in (each for each in everything if not each.unread):
        signatures.setdefault((op.comm, op.number), set()).add((op.kind, op.elements))
    reduced = {
        (op.comm, op.number)
        for op in everything
        if op.issued_at and op.done and op.kind == "all_reduce" and not op.unread
        if len(signatures[op.comm, op.number]) == 1  # a mismatch may end on some ranks alone
    }

    def updated(snapshot: Snapshot) -> Snapshot:
        sound = (op for op in on_stream(snapshot) if not (op.route or op.error or op.unread))
        ended_at = {op.comm: op.issued_at for op in sound if (op.comm, op.number) in reduced}
        operations = tuple(
            replace(op, done=True) if op.issued_at <= ended_at.get(op.comm, -1) else op
            for op in snapshot.operations
        )
        return replace(snapshot, operations=operations)

    return {rank: _begun(updated(snapshot)) for rank, snapshot in snapshots.items()}


def _begun(snapshot: Snapshot) -> Snapshot:
    """The snapshot without the operations that are queued behind others."""
    queued = set(_queued(on_stream(snapshot)))
    if not queued:
        return snapshot
    issued, sent, received = dict(snapshot.issued), dict(snapshot.sent), dict(snapshot.received)
    for op in sorted(queued, key=lambda op: -op.number):
        if op.route:
            (sent if op.kind == "send" else received)[op.route] = op.number - 1
        else:
            issued[op.comm] = op.number - 1
    operations = tuple(op for op in snapshot.operations if op not in queued)
    return replace(snapshot, issued=issued, sent=sent, received=received, operations=operations)


def _queued(pending: list[Operation]) -> Iterator[Operation]:
    """Those that are behind others.

    A group runs its operations in order, and each waits for the stream that it was issued on.
    """
    first: dict[Comm, int] = {}
    held_from = math.inf
    for op in pending:
        first[op.comm] = min(op.issued_at, first.get(op.comm, op.issued_at))
        if not op.background:
            held_from = min(held_from, max(op.holds_from, op.issued_at))
    for op in pending:
        if first[op.comm] < op.issued_at or (not op.background and held_from < op.issued_at):
            yield op


def disagree(ours: Operation, theirs: Operation, roots: set[int | None]) -> bool:
    """Whether two ranks' operations with the same number, and these roots, do not match."""
    if ours.route:
        return False
    if ours.unread or theirs.unread:
        asked = {ours.asked, theirs.asked} - {""}
        return HELD in asked or len(asked) > 1 or len(roots - {None}) > 1
    return (theirs.kind, theirs.elements) != (ours.kind, ours.elements) or len(roots - {None}) > 1
