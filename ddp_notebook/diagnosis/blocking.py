"""Proving from snapshots that operations can never complete.

If no thread that could communicate is running, and no operation has all the participants that it
needs, nothing will ever happen again. The caller must have seen the same snapshots twice.
"""

from collections.abc import Collection, Iterator, Mapping

from ddp_notebook.records.snapshots import Lane, Operation, Route, Snapshot, Wait
from ddp_notebook.records.verdicts import Blockage

Snapshots = Mapping[int, Snapshot]  # of the living ranks


def blockages(snapshots: Snapshots) -> list[Blockage]:
    """Every outstanding operation that lacks a participant."""
    found = (_judge(rank, op, wait, snapshots) for rank, op, wait in _outstanding(snapshots))
    return [blockage for blockage in found if blockage.absent or blockage.clashing]


def in_flight(snapshots: Snapshots) -> bool:
    """Whether anything may still complete by itself."""
    for rank, operation, wait in _outstanding(snapshots):
        blockage = _judge(rank, operation, wait, snapshots)
        # A send that was matched may be long done: only waiting for it would tell.
        if not (blockage.absent or blockage.clashing) and (wait or not operation.route):
            return True
    # A wait for something that we have no record of proves nothing.
    return any(
        not wait.operation and not _oldest_pending(snapshot)
        for snapshot in snapshots.values()
        for wait in (snapshot.wait, *snapshot.background_waits)
        if wait
    )


def level(snapshots: Snapshots) -> bool:
    """Whether all ranks have issued the same, so that the next operations will pair up."""
    return not blockages(snapshots) and all(
        snapshots[member].issued.get(lane, count) == count
        for snapshot in snapshots.values()
        for lane, count in snapshot.issued.items()
        for member in lane.members
        if member in snapshots
    )


def culprits(found: Collection[Blockage]) -> list[int]:
    """Those who never came and wait for nobody, and all who are in a mismatch or a cycle."""
    awaits: dict[int, set[int]] = {}
    guilty: set[int] = set()
    for blockage in found:
        awaits.setdefault(blockage.rank, set()).update(blockage.absent)
        if blockage.clashing:
            guilty |= {blockage.rank, *blockage.clashing}
    for rank, direct in awaits.items():
        reached, frontier = set(direct), list(direct)
        while frontier:
            further = awaits.get(frontier.pop(), set()) - reached
            reached |= further
            frontier += further
        guilty |= {other for other in reached if other == rank or other not in awaits}
    return sorted(guilty)


def _oldest_pending(snapshot: Snapshot) -> list[Operation]:
    """For each lane, the collective that the later ones queue behind."""
    oldest: dict[Lane, Operation] = {}
    for operation in snapshot.operations:
        if not operation.done and not operation.route:
            oldest.setdefault(operation.lane, operation)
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
                yield rank, operation, None


def _judge(rank: int, operation: Operation, wait: Wait | None, snapshots: Snapshots) -> Blockage:
    if operation.route:
        return Blockage(rank, operation, _absent_peers(operation, snapshots), (), wait)
    absent, clashing = [], []
    for member in operation.lane.members:
        peer = snapshots.get(member)
        if peer is None or peer.issued.get(operation.lane, 0) < operation.number:
            absent.append(member)
        elif member != rank and _clashes(operation, snapshots[rank], peer):
            clashing.append(member)
    return Blockage(rank, operation, tuple(absent), tuple(clashing), wait)


def _clashes(ours: Operation, snapshot: Snapshot, peer: Snapshot) -> bool:
    for theirs in peer.operations:
        if not theirs.route and (theirs.lane, theirs.number) == (ours.lane, ours.number):
            roots = {_root(ours, snapshot), _root(theirs, peer)} - {None}
            return (theirs.kind, theirs.elements) != (ours.kind, ours.elements) or len(roots) > 1
    return False


def _root(operation: Operation, snapshot: Snapshot) -> int | None:
    """The operation's src or dst, known only while its rank waits in that very call."""
    latest = [each for each in snapshot.operations if not each.route][-1:]
    ours = snapshot.wait and snapshot.wait.call == operation.kind and latest == [operation]
    return snapshot.wait.root if snapshot.wait and ours else None


def _absent_peers(operation: Operation, snapshots: Snapshots) -> tuple[int, ...]:
    assert operation.route is not None
    lane, source, target, tag = route = operation.route
    if operation.kind == "send":
        taken = snapshots[target].received if target in snapshots else {}
        room = taken.get(route, 0) + taken.get(Route(lane, None, target, tag), 0)
        return () if room >= operation.number else (target,)

    def sent_by(peer: int) -> int:
        return (
            snapshots[peer].sent.get(Route(lane, peer, target, tag), 0) if peer in snapshots else 0
        )

    if source is not None:
        return () if sent_by(source) >= operation.number else (source,)
    peers = tuple(member for member in lane.members if member != target)
    claimed = snapshots[target].received
    spare = any(sent_by(peer) > claimed.get(Route(lane, peer, target, tag), 0) for peer in peers)
    return () if spare else peers
