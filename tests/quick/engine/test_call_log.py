"""The operations that a rank reports from its own calls, while the driver is blocked."""

from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddp_notebook._compat import c10d
from ddp_notebook.diagnosis import deadlock
from ddp_notebook.engine.distributed import stream_operations
from ddp_notebook.engine.distributed.call_log import BACKWARD, CallLog
from ddp_notebook.engine.distributed.stream_hooks import StreamedCalls
from ddp_notebook.records.snapshots import Comm, Operation, Snapshot, Wait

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


class Queue:
    """A rank whose own stream has passed every mark that a call began with."""

    def __init__(self):
        self.issued, device = Counter(), Mock()
        device.progress.reached.return_value = 0
        self.log = CallLog(device, lambda: dict(self.issued), lambda: None)

    def collective(self, comm, work=None):
        with self.log.during(self.log.begin()) as call:
            call.comm = comm
            self.issued[comm] += 1
        if work:
            self.log.note_asynchronous(call, work, None)
        return call


@pytest.fixture
def queue(monkeypatch):
    monkeypatch.setattr(c10d, "live_groups", lambda: {comm: tuple(comm) for comm in COMMS})
    monkeypatch.setattr(c10d, "is_streamed", lambda _: True)
    monkeypatch.setattr(c10d, "timeout_of", lambda _: 1.0)
    return Queue()


def test_no_call_is_sole_while_an_asynchronous_one_may_be_pending(queue):
    queue.collective(COMMS[0], Mock())
    with queue.log.awaited(queue.collective(COMMS[1])):
        assert queue.log.sole_call() is None
    queue.log.note_finished(queue.collective(COMMS[0]))  # and so the earlier one of its group
    with queue.log.awaited(queue.collective(COMMS[1])):
        assert queue.log.sole_call()


@pytest.mark.parametrize("then", ["nothing", "wait", "native"])
def test_a_backward_does_not_finish_what_nobody_has_waited_for(queue, then):
    with queue.log.during(queue.log.begin(BACKWARD)) as backward:
        queue.issued.update(COMMS)
        queue.collective(COMMS[1], work := Mock())
        if then == "wait":
            queue.log.note_wait(work)
        queue.issued[COMMS[1]] += then == "native"
    queue.log.note_finished(backward)
    assert queue.log.have_finished(dict.fromkeys(COMMS, 1))
    assert queue.log.have_finished(queue.issued) == (then != "nothing")


@pytest.mark.parametrize("kinds", [["send"], ["recv"], ["send", "recv"], []])
def test_the_cpu_does_not_wait_for_a_send(queue, kinds):
    call, hooks = queue.collective(COMMS[0], work := Mock()), Mock()
    call.transfers += [Operation(kind, COMMS[0], 1) for kind in kinds]
    hooks._tracker.calls = queue.log
    StreamedCalls._work_wait(hooks, Mock(), work)
    assert hooks._finish.called == (kinds != ["send"])
