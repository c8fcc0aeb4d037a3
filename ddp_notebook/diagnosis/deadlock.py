"""Proves from the ranks' snapshots that operations can never complete.

If no thread that could communicate is running, and no operation has all the participants that it
needs, nothing will ever happen again. The caller must have seen the same snapshots twice.

An operation on a device's stream may finish though it had no match, as a small broadcast does on
its root. `stream_order` has the other ways in which those differ.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

from ddp_notebook.diagnosis import stream_order
from ddp_notebook.diagnosis.stream_order import Snapshots
from ddp_notebook.records.snapshots import Comm, Operation, Route, Snapshot, Wait
from ddp_notebook.records.verdicts import Blockage


def blockages(snapshots: Snapshots) -> list[Blockage]:
    """Every outstanding operation that cannot complete, and every finished one without a match."""
    begun = stream_order.as_if_blocking(stream_order.run_ahead(snapshots))
    found = (_judge(rank, op, wait, begun) for rank, op, wait in _outstanding(begun))
    return [*filter(_is_blocked, found), *_unmatched(snapshots)]


def in_flight(snapshots: Snapshots) -> bool:
    """Whether anything may still complete by itself."""
    snapshots = stream_order.run_ahead(snapshots)
    if any(map(stream_order.will_go_on, snapshots.values())):
        return True
    snapshots = stream_order.as_if_blocking(snapshots)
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
        not wait.operation
        and not _oldest_pending(snapshot)
        and not stream_order.on_stream(snapshot)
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
            return stream_order.disagree(ours, theirs, {_root(ours, snapshot), _root(theirs, peer)})
    return False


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
