"""A job's state machine, against pretended ranks and a pretended clock."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddp_notebook.coordinator.jobs.job import STALL_SECONDS, Job, Poll, State
from ddp_notebook.coordinator.rpc.waiting import GIVE_UP_SECONDS, QUIET_SECONDS
from ddp_notebook.diagnosis import deadlock
from ddp_notebook.records.jobs import Failure, Outcome
from ddp_notebook.records.snapshots import Comm, Operation, Snapshot, Wait
from ddp_notebook.records.verdicts import Evidence

TICK = 0.25
ERROR = Failure("ValueError", "bad", "", "")
STOPPED = Failure("KeyboardInterrupt", "", "", "")
CUT = Failure("RuntimeError", "Connection closed by peer", "", "", transport=True)


class World:
    """Ranks that each run a program, and the driver of their job.

    A program's steps are "work", "reduce", "raise", "die", and "ignore": work that no Interrupt
    ends. A rank in "reduce" ends only when all have come or the group is aborted, as on Gloo.
    """

    def __init__(self, *programs, timeout=None):
        self.programs = [list(each) for each in programs]
        self.ranks = list(range(len(programs)))
        self.comm = Comm("0", tuple(self.ranks))
        self.now, self.reduced, self.extras = 0.0, 0, {}
        self.outcomes, self.deaths, self.told_to_stop = {}, {}, set()
        self.interrupts, self.aborts, self.states = [], [], [State.RUNNING]
        self._last_poll = (None, 0.0)
        self.job = Job(Evidence(self.ranks, self.ranks), self, {}, self.now, timeout)

    def interrupt(self, ranks, times):
        self.interrupts.append((list(ranks), times))
        self.told_to_stop |= set(ranks)

    def full_snapshots(self):
        return {rank: self.snapshot(rank) for rank in self.ranks if rank not in self.deaths}

    def abort(self, snapshots, working):
        self.aborts.append({rank: self.doing(rank) for rank in self.ranks})

    def doing(self, rank):
        if rank in self.outcomes or rank in self.deaths:
            return "nothing"
        return self.programs[rank][0] if self.programs[rank] else "end"

    def snapshot(self, rank):
        if rank in self.outcomes:
            return replace(self.outcomes[rank].snapshot, **self.extras.get(rank, {}))
        waits = self.doing(rank) == "reduce"
        issued = self.reduced + waits
        last = (Operation("all_reduce", self.comm, issued, done=not waits),) if issued else ()
        found = Snapshot({self.comm: issued}, operations=last, wait=Wait((0,)) if waits else None)
        return replace(found, **self.extras.get(rank, {}))

    def advance(self):
        """Let each rank take one step, with nobody watching."""
        self.now += TICK
        if not self.aborts and all(self.doing(rank) == "reduce" for rank in self.ranks):
            self.reduced += 1
            self.programs = [each[1:] for each in self.programs]
            return
        for rank in self.ranks:
            step = self.doing(rank)
            if step == "work" and rank in self.told_to_stop:
                self._end(rank, STOPPED, stopped=True)
            elif step in ("work", "ignore"):
                del self.programs[rank][0]
            elif step == "reduce" and self.aborts:
                self._end(rank, CUT)
            elif step in ("end", "raise"):
                self._end(rank, ERROR if step == "raise" else None)
            elif step == "die":
                self.deaths[rank] = -9

    def report(self, interrupt=False, suspended=()):
        """What `Supervisor.step` does."""
        job = self.job
        job.note_endings(self.outcomes, dict(self.deaths))
        if job.active and interrupt:
            job.interrupt()
        if job.active:
            job.latest = snapshots = self.full_snapshots()
            if snapshots != self._last_poll[0]:
                self._last_poll = snapshots, self.now
            job.note_poll(Poll(snapshots, self.now - self._last_poll[1]), self.now)
        if job.active:
            job.tick(self.now, suspended)
        if job.state is not self.states[-1]:
            self.states.append(job.state)

    def run(self, seconds=60.0, **how):
        until = self.now + seconds
        while self.job.active and self.now < until:
            self.advance()
            self.report(**how)
        return self.job

    def _end(self, rank, failure, stopped=False):
        snapshot = replace(self.snapshot(rank), wait=None)
        self.outcomes[rank] = Outcome(snapshot, failure=failure, stopped=stopped)


def test_a_healthy_job_needs_no_recovery():
    world = World(["work", "reduce"], ["reduce", "work"])
    job = world.run()
    assert world.states == [State.RUNNING, State.RECOVERING]
    assert (job.evidence.finished, job.evidence.troubled, job.regroup_reason) == ({0, 1}, False, "")
    assert not world.aborts
    assert not world.interrupts


def test_the_same_error_everywhere_leaves_the_group_alone():
    world = World(["reduce", "raise"], ["reduce", "raise"])
    job = world.run()
    assert job.evidence.failures == {0: ERROR, 1: ERROR}
    assert (job.state, job.regroup_reason, world.aborts) == (State.RECOVERING, "", [])


def test_a_waiter_is_freed_and_not_blamed():
    world = World(["reduce"], ["raise"])
    job = world.run()
    assert world.states == [State.RUNNING, State.STOPPING, State.RECOVERING]
    assert (job.evidence.failures, job.evidence.consequences) == ({1: ERROR}, {0: CUT})
    assert deadlock.culprits(job.evidence.blockages) == [1]
    assert job.regroup_reason == "collectives were left that could never complete"


def test_one_poll_is_no_proof():
    world = World(["reduce"], [])
    world.advance()
    world.report()
    assert not world.aborts
    world.advance()
    world.report()
    assert world.aborts == [{0: "reduce", 1: "nothing"}]


def test_a_slow_rank_is_never_aborted():
    world = World(["reduce"], ["work"] * 4000 + ["reduce"])
    assert not world.run(seconds=2000).evidence.troubled
    assert world.reduced == 1


def test_an_error_that_a_death_caused_is_not_blamed_though_it_came_first():
    job = World(["work"], ["work"]).job
    job.note_endings({0: Outcome(Snapshot(), failure=CUT)}, {})
    assert job.evidence.failures == {0: CUT}
    job.note_endings({0: Outcome(Snapshot(), failure=CUT)}, {1: -9})
    assert (job.evidence.failures, job.evidence.consequences) == ({}, {0: CUT})
    assert job.regroup_reason == "rank 1 died"


def test_a_timeout_records_where_the_ranks_were_and_then_stops_them():
    world = World(["reduce"], ["work"] * 100, timeout=2)
    job = world.run()
    assert (job.evidence.timeout, job.evidence.interrupted) == (2, False)
    assert world.interrupts == [([0, 1], 1)]
    assert job.evidence.snapshots[0].wait
    assert deadlock.culprits(job.evidence.blockages) == [1]
    assert job.state is State.RECOVERING


def test_a_rank_that_will_not_stop_gives_control_back_and_can_be_resumed():
    world = World(["work"] * 9, ["ignore"] * 100)
    world.report(interrupt=True)
    job = world.run()
    assert (job.state, job.holdouts, job.evidence.unstopped) == (State.STUCK, [1], [1])
    assert world.now == GIVE_UP_SECONDS
    job.resume(world.now, 1)
    assert world.run().state is State.STUCK
    assert world.now == GIVE_UP_SECONDS + 1
    job.resume(world.now, 60)
    assert (world.run().state, job.evidence.unstopped) == (State.RECOVERING, [])


def test_a_waiter_that_the_abort_does_not_unblock_gives_control_back():
    world = World(["reduce"], [])
    world.advance = lambda: setattr(world, "now", world.now + TICK)
    world.outcomes[1] = Outcome(Snapshot({world.comm: 0}))
    assert world.run().state is State.STUCK
    assert world.aborts
    assert GIVE_UP_SECONDS < world.now < GIVE_UP_SECONDS + 2


def test_a_suspended_rank_gives_control_back_sooner():
    world = World([], ["ignore"] * 100)
    world.report(interrupt=True, suspended=[1])
    assert world.run(suspended=[1]).state is State.STUCK
    assert world.now == QUIET_SECONDS


def test_a_rank_that_may_be_blocked_unseen_is_aborted_only_after_a_stop():
    world = World([], ["ignore"] * 1000)
    world.extras[1] = {"may_be_stuck": True}
    world.run(seconds=100)
    assert not world.aborts
    world.report(interrupt=True)
    world.run(seconds=STALL_SECONDS)
    assert not world.aborts
    world.run(seconds=TICK)
    assert len(world.aborts) == 1


def test_a_background_save_outlasts_one_interrupt_and_not_two():
    world = World(["reduce"], [])
    world.extras[1] = {"background_busy": True, "background_inside": True}
    world.run(seconds=30)
    world.report(interrupt=True)
    world.run(seconds=2 * STALL_SECONDS)
    assert not world.aborts
    world.report(interrupt=True)
    assert world.run().state is State.RECOVERING
    assert world.aborts


def test_a_finished_job_cannot_run_again():
    job = World([]).run()
    job.enter(State.DONE)
    with pytest.raises(AssertionError, match="cannot become"):
        job.resume(0, 1)


@st.composite
def programs(draw, endings=("raise", "die", "skip")):
    """Programs that agree on their collectives, apart from some ranks that end early."""
    reductions, found, faulty = draw(st.integers(0, 3)), [], {}
    for rank in range(draw(st.integers(2, 4))):
        program = []
        for _ in range(reductions):
            program += ["work"] * draw(st.integers(0, 4)) + ["reduce"]
        if endings and reductions and draw(st.booleans()):
            faulty[rank] = draw(st.sampled_from(endings))
            program = program[: draw(st.integers(0, len(program) - 1))]
            program += [faulty[rank]] * (faulty[rank] != "skip")
        found.append(program)
    return found, faulty


# For how many steps of the ranks the driver is away, before each of its first reports.
ABSENCES = st.lists(st.sampled_from([0, 1, 2, 5, 400]), max_size=8)


def drive(world, absences):
    for steps in absences:
        for _ in range(steps):
            world.advance()
        world.report()
    return world.run()


@given(programs(endings=()), ABSENCES)
def test_a_healthy_job_is_left_alone_however_seldom_it_is_looked_at(case, absences):
    world = World(*case[0])
    job = drive(world, absences)
    assert (job.state, job.evidence.troubled, job.regroup_reason) == (State.RECOVERING, False, "")
    assert job.evidence.finished == set(world.ranks)
    assert not world.aborts


@given(programs(), ABSENCES)
def test_every_fault_ends_and_only_faulty_ranks_are_blamed(case, absences):
    world, faulty = World(*case[0]), case[1]
    job = drive(world, absences)
    evidence = job.evidence
    assert (job.state, job.busy) == (State.RECOVERING, [])
    assert all(faulty.get(rank) == "raise" for rank in evidence.failures)
    assert evidence.deaths == world.deaths
    assert set(deadlock.culprits(evidence.blockages)) <= set(faulty)
    assert all("work" not in doing.values() for doing in world.aborts)
    if world.aborts or world.deaths:
        assert evidence.troubled
        assert job.regroup_reason


@given(programs(), ABSENCES)
def test_the_verdict_does_not_depend_on_when_the_driver_looks(case, absences):
    def verdict(job):
        evidence = job.evidence
        return evidence.failures, evidence.deaths, deadlock.culprits(evidence.blockages)

    assert verdict(drive(World(*case[0]), absences)) == verdict(World(*case[0]).run())


@given(programs(), st.integers(0, 12), st.sets(st.integers(0, 3)), st.booleans())
def test_control_comes_back_after_an_interrupt_or_a_timeout(case, steps, deaf, by_timeout):
    scripts = [["ignore"] * 200 * (r in deaf) + each for r, each in enumerate(case[0])]
    world = World(*scripts, timeout=steps * TICK if by_timeout else None)
    world.run(seconds=steps * TICK)
    world.report(interrupt=not by_timeout)
    job = world.run(seconds=GIVE_UP_SECONDS + 2 * TICK)
    assert job.state is (State.STUCK if deaf & set(world.ranks) else State.RECOVERING)
    assert job.evidence.unstopped == job.busy
    assert all(failure == ERROR for failure in job.evidence.failures.values())
    for _ in range(20):  # as each later cell does
        if job.state is State.STUCK:
            job.resume(world.now, 5)
            world.run()
    assert job.state is State.RECOVERING
