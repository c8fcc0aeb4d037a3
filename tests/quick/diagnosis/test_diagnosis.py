"""The pure logic of verdicts, against a simulation that knows the truth."""

import math
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddp_notebook.diagnosis import deadlock
from ddp_notebook.diagnosis.divergence import plan_repair
from ddp_notebook.records.replicas import Replica
from ddp_notebook.records.snapshots import Comm, Operation, Route, Snapshot, Wait
from ddp_notebook.records.verdicts import Blockage

COMMS = [Comm("0", (0, 1, 2)), Comm("1", (0, 1)), Comm("2", (1, 2))]
STEPS = st.tuples(st.sampled_from(COMMS), st.sampled_from(["all_reduce", "barrier"]))


def states(programs):
    """Run blocking programs one operation at a time. Yields snapshots, and whether one can move."""
    positions, history = [0, 0, 0], [[], [], []]

    def current(rank):
        if positions[rank] == len(programs[rank]):
            return None
        comm, kind = programs[rank][positions[rank]]
        return Operation(kind, comm, 1 + sum(op.comm == comm for op in history[rank]))

    while True:
        now = [current(rank) for rank in range(3)]
        ready = [op for op in now if op and all(now[member] == op for member in op.comm.members)]
        snapshots = {}
        for rank, op in enumerate(now):
            operations = (*history[rank], *([op] if op else []))
            issued = dict(Counter(each.comm for each in operations))
            snapshots[rank] = Snapshot(issued, operations=operations, wait=op and Wait((rank,)))
        yield snapshots, bool(ready), any(now)
        if not ready:
            return
        op = ready[0]
        for member in op.comm.members:
            history[member].append(Operation(op.kind, op.comm, op.number, done=True))
            positions[member] += 1


@st.composite
def programs_with_mistakes(draw):
    script = draw(st.lists(STEPS, max_size=6))
    programs = [[step for step in script if rank in step[0].members] for rank in range(3)]
    mistakes = st.tuples(st.integers(0, 2), st.integers(0, 5), STEPS)
    for rank, position, step in draw(st.lists(mistakes, max_size=2)):
        programs[rank][position : position + 1] = [step] if rank in step[0].members else []
    return programs


@given(programs_with_mistakes())
def test_a_verdict_comes_exactly_when_nothing_can_move(programs):
    for snapshots, can_move, anyone_waits in states(programs):
        assert deadlock.in_flight(snapshots) == can_move
        if not can_move:
            assert bool(deadlock.culprits(deadlock.blockages(snapshots))) == anyone_waits
            assert deadlock.level(snapshots) != anyone_waits


def run_ahead(snapshot, program):
    """The same moment on a GPU, where the CPU has already issued the whole program."""
    finished, counts, operations = sum(op.done for op in snapshot.operations), Counter(), []
    for time, (comm, kind) in enumerate(program, 1):
        counts[comm] += 1
        operations.append(
            Operation(kind, comm, counts[comm], done=time <= finished, issued_at=time)
        )
    return replace(snapshot, issued=dict(counts), operations=tuple(operations))


@given(programs_with_mistakes())
def test_running_ahead_changes_no_verdict(programs):
    for snapshots, can_move, _ in states(programs):
        ahead = {rank: run_ahead(each, programs[rank]) for rank, each in snapshots.items()}
        assert deadlock.in_flight(ahead) == can_move
        if not can_move:
            expected = deadlock.culprits(deadlock.blockages(snapshots))
            assert deadlock.culprits(deadlock.blockages(ahead)) == expected


def unread(snapshot, known):
    """The same, with a blocked driver: of the operations that are done, `known` are seen to be."""
    operations = tuple(
        op if op.done and op.issued_at <= known else replace(op, done=False, unread=True, kind="?")
        for op in snapshot.operations
    )
    return replace(snapshot, operations=operations)


@given(programs_with_mistakes(), st.dictionaries(st.integers(0, 2), st.integers(0, 6)))
def test_a_blocked_driver_gives_the_verdict_that_will_come(programs, blocked):
    *_, (last, _, _) = moments = list(states(programs))
    expected = deadlock.culprits(deadlock.blockages(last))
    for snapshots, can_move, _ in moments:
        seen = {}
        for rank, each in snapshots.items():
            ahead = run_ahead(each, programs[rank])
            asked = tuple(replace(op, asked=op.kind) for op in ahead.operations)
            ahead = replace(ahead, operations=asked)
            seen[rank] = unread(ahead, blocked[rank]) if rank in blocked else ahead
        if deadlock.in_flight(seen):
            assert can_move
        else:  # every rank that waits will do so for good, so none can issue anything more
            assert all(bool(each.wait) == bool(last[rank].wait) for rank, each in seen.items())
            assert deadlock.culprits(deadlock.blockages(seen)) == expected


@pytest.mark.parametrize(("waited_at", "can_move"), [(math.inf, True), (3, True), (1.5, False)])
def test_an_asynchronous_operation_holds_up_only_what_follows_its_wait(waited_at, can_move):
    early = Operation("all_reduce", COMMS[0], 1, issued_at=1, holds_from=waited_at)
    shared = Operation("all_reduce", COMMS[1], 1, issued_at=2)
    snapshots = {
        0: Snapshot({COMMS[0]: 1, COMMS[1]: 1}, operations=(early, shared), wait=Wait((0,))),
        1: Snapshot({COMMS[1]: 1}, operations=(shared,), wait=Wait((1,))),
        2: Snapshot(),
    }
    assert deadlock.in_flight(snapshots) == can_move


def test_a_mismatch_that_ends_on_one_rank_still_blocks_the_others():
    def snapshot(elements, done):
        op = Operation("all_reduce", COMMS[0], 1, elements=elements, done=done, issued_at=1)
        return Snapshot({COMMS[0]: 1}, operations=(op,), wait=None if done else Wait((0,)))

    snapshots = {0: snapshot("3", False), 1: snapshot("2", False), 2: snapshot("2", True)}
    assert not deadlock.in_flight(snapshots)
    assert deadlock.culprits(deadlock.blockages(snapshots)) == [0, 1, 2]


@pytest.mark.parametrize(("second_issued_at", "can_move"), [(1, True), (2, False)])
def test_receives_before_sends_complete_only_in_a_batch(second_issued_at, can_move):
    def snapshot(rank):
        there, back = Route(COMMS[1], rank, 1 - rank, 0), Route(COMMS[1], 1 - rank, rank, 0)
        receive = Operation("recv", COMMS[1], 1, back, issued_at=1, holds_from=math.inf)
        send = replace(receive, kind="send", route=there, issued_at=second_issued_at)
        return Snapshot({}, {there: 1}, {back: 1}, (receive, send), Wait((rank,)))

    assert deadlock.in_flight({0: snapshot(0), 1: snapshot(1)}) == can_move


@pytest.mark.parametrize(
    ("awaits", "culprits"),
    [({0: (1,), 1: (2,)}, [2]), ({0: (1,), 1: (0,), 2: (0,)}, [0, 1]), ({0: (1, 2)}, [1, 2])],
)
def test_bystanders_are_not_culprits(awaits, culprits):
    op = Operation("barrier", COMMS[0], 1)
    assert (
        deadlock.culprits([Blockage(rank, op, absent) for rank, absent in awaits.items()])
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
        plan_repair("m", {0: replica(**first), 1: replica(**second)}, cut_short=True).source
        == source
    )


def test_with_no_sound_rank_nothing_is_copied():
    plan = plan_repair("m", {r: replica(steps=2, aborted=True) for r in (0, 1)}, cut_short=True)
    assert plan.source is None
    assert "aborted all-reduce" in plan.warning
