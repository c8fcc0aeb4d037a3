"""The pure logic of verdicts, against a simulation that knows the truth."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddp_notebook.diagnosis import blocking
from ddp_notebook.diagnosis.replicas import mending
from ddp_notebook.records.snapshots import Lane, Operation, Replica, Snapshot, Wait
from ddp_notebook.records.verdicts import Blockage

LANES = [Lane("0", (0, 1, 2)), Lane("1", (0, 1)), Lane("2", (1, 2))]
STEPS = st.tuples(st.sampled_from(LANES), st.sampled_from(["all_reduce", "barrier"]))


def states(programs):
    """Run blocking programs one operation at a time. Yields snapshots, and whether one can move."""
    positions, history = [0, 0, 0], [[], [], []]

    def current(rank):
        if positions[rank] == len(programs[rank]):
            return None
        lane, kind = programs[rank][positions[rank]]
        return Operation(kind, lane, 1 + sum(op.lane == lane for op in history[rank]))

    while True:
        now = [current(rank) for rank in range(3)]
        ready = [op for op in now if op and all(now[member] == op for member in op.lane.members)]
        snapshots = {}
        for rank, op in enumerate(now):
            operations = (*history[rank], *([op] if op else []))
            issued = dict(Counter(each.lane for each in operations))
            snapshots[rank] = Snapshot(issued, operations=operations, wait=op and Wait((rank,)))
        yield snapshots, bool(ready), any(now)
        if not ready:
            return
        op = ready[0]
        for member in op.lane.members:
            history[member].append(Operation(op.kind, op.lane, op.number, done=True))
            positions[member] += 1


@given(
    st.lists(STEPS, max_size=6),
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 5), STEPS), max_size=2),
)
def test_a_verdict_comes_exactly_when_nothing_can_move(script, mistakes):
    programs = [[step for step in script if rank in step[0].members] for rank in range(3)]
    for rank, position, step in mistakes:
        programs[rank][position : position + 1] = [step] if rank in step[0].members else []
    for snapshots, can_move, anyone_waits in states(programs):
        assert blocking.in_flight(snapshots) == can_move
        if not can_move:
            assert bool(blocking.culprits(blocking.blockages(snapshots))) == anyone_waits
            assert blocking.level(snapshots) != anyone_waits


@pytest.mark.parametrize(
    ("awaits", "culprits"),
    [({0: (1,), 1: (2,)}, [2]), ({0: (1,), 1: (0,), 2: (0,)}, [0, 1]), ({0: (1, 2)}, [1, 2])],
)
def test_bystanders_are_not_culprits(awaits, culprits):
    op = Operation("barrier", LANES[0], 1)
    assert (
        blocking.culprits([Blockage(rank, op, absent) for rank, absent in awaits.items()])
        == culprits
    )


def replica(**fields):
    return Replica((0, 1), {"w": hash(str(fields))}, {"w": 0}, **{"forwards": 1, **fields})


@pytest.mark.parametrize(
    ("first", "second", "source"),
    [
        ({"steps": 3}, {"steps": 4}, 1),
        ({"steps": 3}, {"steps": 3}, None),
        ({"steps": 3}, {"steps": 3, "schedule": 1}, 1),
        ({"steps": 4, "mid_step": True}, {"steps": 3}, 1),
        ({"steps": 4, "aborted": True}, {"steps": 3}, 1),  # NCCL: its last step used garbage
        ({"forwards": 2}, {"forwards": 3}, 1),
        ({"writes": 6}, {"writes": 4}, 0),
    ],
)
def test_whose_weights_are_right(first, second, source):
    assert (
        mending("m", {0: replica(**first), 1: replica(**second)}, cut_short=True).source == source
    )


def test_with_no_sound_rank_nothing_is_copied():
    plan = mending("m", {r: replica(steps=2, aborted=True) for r in (0, 1)}, cut_short=True)
    assert plan.source is None
    assert "aborted all-reduce" in plan.warning
