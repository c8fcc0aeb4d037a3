"""Proves from the ranks' snapshots that operations can never complete.

If no thread that could communicate is running, and no operation has all the participants that it
needs, nothing will ever happen again. The caller must have seen the same snapshots twice.

Operations on a device's stream differ in two ways. One that is queued behind another has not
begun, and counts as not issued. And one may finish though it had no match, as a small broadcast
does on its root.

A rank whose driver is blocked cannot tell which of its operations have ended. Those that nothing
keeps from ending count as ended. If its stream is then held up by no other, it will go on.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from ddp_notebook.records.snapshots import Comm, Operation, Route, Snapshot, Wait
from ddp_notebook.records.verdicts import Blockage

Snapshots = Mapping[int, Snapshot]  # of the living ranks


def blockages(snapshots: Snapshots) -> list[Blockage]:
    """Every outstanding operation that cannot complete, and every finished one without a match."""
    begun = _as_if_blocking(_run_ahead(snapshots))
    found = (_judge(rank, op, wait, begun) for rank, op, wait in _outstanding(begun))
    return [*filter(_is_blocked, found), *_unmatched(snapshots)]


def in_flight(snapshots: Snapshots) -> bool:
    """Whether anything may still complete by itself."""
    snapshots = _run_ahead(snapshots)
    if any(map(_will_go_on, snapshots.values())):
        return True
    snapshots = _as_if_blocking(snapshots)
    judged = [_judge(rank, op, wait, snapshots) for rank, op, wait in _outstanding(snapshots)]
    # The transfers of a batch are all pending for as long as one of them is.
    stuck = {(each.rank, each.operation.issued_at) for each in judged if _is_blocked(each)}
    for each in judged:
        operation = each.operation
        if operation.issued_at:
            if (each.rank, operation.issued_at) not in stuck:
                return True
        # On Gloo a send that was matched may be long done: only waiting for it would tell.
        elif not _is_blocked(each) and (each.wait or not operation.route):
            return True
    # A wait for something that we have no record of proves nothing.
    return any(
        not wait.operation and not _oldest_pending(snapshot) and not _on_stream(snapshot)
        for snapshot in snapshots.values()
        for wait in (snapshot.wait, *snapshot.background_waits)
        if wait
    )


def level(snapshots: Snapshots) -> bool:
    """Whether all ranks have issued as many operations, so that the next ones will pair up."""
    return not blockages(snapshots) and all(
        snapshots[member].issued.get(comm, count) == count
        for snapshot in snapshots.values()
        for comm, count in snapshot.issued.items()
        for member in comm.members
        if member in snapshots
    )


def culprits(found: Collection[Blockage]) -> list[int]:
    """The ranks at fault: absent ones that wait for nobody, and all in a mismatch or a cycle."""
    awaits: dict[int, set[int]] = {}
    guilty: set[int] = set()
    for blockage in found:
        awaits.setdefault(blockage.rank, set()).update(blockage.absent)
        if blockage.clashing or (blockage.operation.error and not blockage.absent):
            guilty |= {blockage.rank, *blockage.clashing}
    for rank, direct in awaits.items():
        reached, frontier = set(direct), list(direct)
        while frontier:
            further = awaits.get(frontier.pop(), set()) - reached
            reached |= further
            frontier += further
        guilty |= {other for other in reached if other == rank or other not in awaits}
    return sorted(guilty)


def _is_blocked(blockage: Blockage) -> bool:
    return bool(blockage.absent or blockage.clashing or blockage.operation.error)


def _on_stream(snapshot: Snapshot) -> list[Operation]:
    return [op for op in snapshot.operations if op.issued_at and not op.done]


def _run_ahead(snapshots: Snapshots) -> Snapshots:
    """The snapshots as they will be once every unread operation that can end has ended."""
    if not any(op.unread for each in snapshots.values() for op in each.operations):
        return snapshots
    pending = {rank: _on_stream(each) for rank, each in snapshots.items()}
    listed = {r: {_key(op): op for op in each.operations} for r, each in snapshots.items()}
    ended: set[int] = set()  # the operations' ids

    def is_met(rank: int, op: Operation, queued: Collection[int]) -> bool:
        """Whether each peer has issued its part, has come to it, and agrees."""
        peers = op.route[1:3] if op.route else op.comm.members
        for peer in (each for each in peers if each is not None and each != rank):
            if (other := snapshots.get(peer)) is None:
                return False
            counts = (other.received if op.kind == "send" else other.sent) if op.route else None
            count = counts.get(op.route, 0) if counts is not None else other.issued.get(op.comm, 0)
            theirs = listed[peer].get(_key(op))
            if count < op.number or id(theirs) in queued:
                return False
            if theirs and (theirs.error or _disagree(op, theirs, {op.root, theirs.root})):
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


def _key(operation: Operation) -> tuple[Comm | Route, int]:
    return operation.route or operation.comm, operation.number


def _will_go_on(snapshot: Snapshot) -> bool:
    """Whether a rank with a blocked driver waits only for what can end."""
    wait, operations = snapshot.wait, snapshot.operations
    if not wait or wait.operation or wait.whole_device or not any(op.unread for op in operations):
        return False
    return all(op.done or op.holds_from == math.inf for op in operations)


def _as_if_blocking(snapshots: Snapshots) -> Snapshots:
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
        sound = (op for op in _on_stream(snapshot) if not (op.route or op.error or op.unread))
        ended_at = {op.comm: op.issued_at for op in sound if (op.comm, op.number) in reduced}
        operations = tuple(
            replace(op, done=True) if op.issued_at <= ended_at.get(op.comm, -1) else op
            for op in snapshot.operations
        )
        return replace(snapshot, operations=operations)

    return {rank: _begun(updated(snapshot)) for rank, snapshot in snapshots.items()}


def _begun(snapshot: Snapshot) -> Snapshot:
    """The snapshot without the operations that are queued behind others."""
    queued = set(_queued(_on_stream(snapshot)))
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


def _unmatched(snapshots: Snapshots) -> Iterator[Blockage]:
    """Finished operations that clash with a peer's, or that a peer has ended the job without."""
    for rank, snapshot in snapshots.items():
        for operation in snapshot.operations:
            if operation.issued_at and operation.done:
                found = _judge(rank, operation, None, snapshots)
                peers = ((each, snapshots.get(each)) for each in found.absent)
                ended = tuple(r for r, peer in peers if peer and peer.issued and not peer.wait)
                if ended or found.clashing:
                    yield replace(found, absent=ended)


def _oldest_pending(snapshot: Snapshot) -> list[Operation]:
    """For each communicator, the pending collective that the later ones queue behind."""
    oldest: dict[Comm, Operation] = {}
    for operation in snapshot.operations:
        if not operation.done and not operation.route:
            oldest.setdefault(operation.comm, operation)
    return list(oldest.values())


def _outstanding(snapshots: Snapshots) -> Iterator[tuple[int, Operation, Wait | None]]:
    for rank, snapshot in snapshots.items():
        waits = [wait for wait in (snapshot.wait, *snapshot.background_waits) if wait]
        named = {wait.operation: wait for wait in waits if wait.operation}
        yield from ((rank, operation, wait) for operation, wait in named.items())
        unnamed = snapshot.wait if snapshot.wait and not snapshot.wait.operation else None
        for operation in _oldest_pending(snapshot):
            yield rank, operation, None if operation.background else unnamed
        for operation in snapshot.operations:
            if operation.route and not operation.done and operation not in named:
                on_stream = operation.issued_at and not operation.background
                yield rank, operation, unnamed if on_stream else None


def _judge(rank: int, operation: Operation, wait: Wait | None, snapshots: Snapshots) -> Blockage:
    if operation.issued_at and not operation.done and not operation.error:
        # NCCL reports an error only on the rank that has met it, and its peers wait for good.
        peers = operation.route[1:3] if operation.route else operation.comm.members
        failed = (r for r, peer in snapshots.items() if r in peers and _has_failed(peer, operation))
        if absent_for_good := tuple(failed):
            return Blockage(rank, operation, absent_for_good, (), wait)
    if operation.route:
        return Blockage(rank, operation, _absent_peers(operation, snapshots), (), wait)
    absent, clashing = [], []
    for member in operation.comm.members:
        peer = snapshots.get(member)
        if peer is None or peer.issued.get(operation.comm, 0) < operation.number:
            absent.append(member)
        elif member != rank and _clashes(operation, snapshots[rank], peer):
            clashing.append(member)
    return Blockage(rank, operation, tuple(absent), tuple(clashing), wait)


def _has_failed(peer: Snapshot, ours: Operation) -> bool:
    return any(theirs.error and theirs.comm == ours.comm for theirs in peer.operations)


def _clashes(ours: Operation, snapshot: Snapshot, peer: Snapshot) -> bool:
    for theirs in peer.operations:
        if not theirs.route and (theirs.comm, theirs.number) == (ours.comm, ours.number):
            return _disagree(ours, theirs, {_root(ours, snapshot), _root(theirs, peer)})
    return False


def _disagree(ours: Operation, theirs: Operation, roots: set[int | None]) -> bool:
    if ours.unread or theirs.unread:
        return len({ours.asked, theirs.asked} - {""}) > 1 or len(roots - {None}) > 1
    return (theirs.kind, theirs.elements) != (ours.kind, ours.elements) or len(roots - {None}) > 1


def _root(operation: Operation, snapshot: Snapshot) -> int | None:
    """The operation's src or dst. On Gloo it is known only while its rank waits in the call."""
    if operation.issued_at:
        return operation.root
    latest = [each for each in snapshot.operations if not each.route][-1:]
    ours = snapshot.wait and snapshot.wait.call == operation.kind and latest == [operation]
    return snapshot.wait.root if snapshot.wait and ours else None


def _absent_peers(operation: Operation, snapshots: Snapshots) -> tuple[int, ...]:
    assert operation.route is not None
    comm, source, target, tag = route = operation.route
    if operation.kind == "send":
        taken = snapshots[target].received if target in snapshots else {}
        room = taken.get(route, 0) + taken.get(Route(comm, None, target, tag), 0)
        return () if room >= operation.number else (target,)

    def sent_by(peer: int) -> int:
        return snapshots.get(peer, Snapshot()).sent.get(Route(comm, peer, target, tag), 0)

    if source is not None:
        return () if sent_by(source) >= operation.number else (source,)
    peers = tuple(member for member in comm.members if member != target)
    claimed = snapshots[target].received
    spare = any(sent_by(peer) > claimed.get(Route(comm, peer, target, tag), 0) for peer in peers)
    return () if spare else peers
