"""The operations that a rank reports from its own calls, while the driver is blocked."""

from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

from hypothesis import given
from hypothesis import strategies as st

from ddp_notebook.diagnosis import deadlock
from ddp_notebook.engine.distributed import stream_operations
from ddp_notebook.engine.distributed.call_log import BACKWARD, CallLog
from ddp_notebook.records.snapshots import Comm, Snapshot, Wait

COMMS = [Comm("0", (0, 1)), Comm("1", (0, 1))]
WAYS = st.sampled_from(["python", "native", "backward"])
PROGRAMS = st.lists(st.tuples(WAYS, st.lists(st.sampled_from(COMMS), min_size=1)), max_size=6)


def snapshot(program, local_backwards=()):
    """A rank that has queued this program, and waits. Its device has passed no mark."""
    issued, device = Counter(), Mock()
    device.progress.reached.return_value = 0
    log = CallLog(device, lambda: dict(issued), lambda: None)
    for position, (way, comms) in enumerate(program):
        if position in local_backwards:
            with log.during(log.begin(BACKWARD)):
                pass
        if way == "native":
            issued.update(comms)
            continue
        with log.during(log.begin(BACKWARD if way == "backward" else None)) as call:
            if way == "python":
                call.kind, call.comm, comms = "all_reduce", comms[0], comms[:1]
            issued.update(comms)
    return Snapshot(
        dict(issued), operations=tuple(stream_operations.unread(log, issued, {})), wait=Wait(())
    )


@given(PROGRAMS.filter(bool), st.sets(st.integers(0, 5)))
def test_ranks_that_issue_the_same_are_never_in_a_deadlock(program, local_backwards):
    snapshots = {0: snapshot(program), 1: snapshot(program, local_backwards)}
    assert deadlock.blockages(snapshots) == []
    assert deadlock.in_flight(snapshots)


@given(PROGRAMS, WAYS, st.sampled_from(COMMS))
def test_a_rank_that_has_ended_without_a_collective_is_named(program, way, comm):
    ended = replace(snapshot(program), operations=(), wait=None)
    snapshots = {0: ended, 1: snapshot([*program, (way, [comm])])}
    assert not deadlock.in_flight(snapshots)
    assert deadlock.culprits(deadlock.blockages(snapshots)) == [0]


def test_only_the_latest_of_many_are_listed():
    operations = snapshot([("python", COMMS), ("native", COMMS[:1] * 20_000)]).operations
    assert [each.number for each in operations] == list(range(19_490, 20_002))
