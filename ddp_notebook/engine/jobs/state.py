"""The state of a job on this rank, and the stack of jobs that a pause makes."""

import contextlib
import gc
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from ddp_notebook import limits
from ddp_notebook.engine.features.throughput import ThroughputMeter
from ddp_notebook.engine.jobs import failures
from ddp_notebook.engine.recovery.mistakes import MistakeDetector
from ddp_notebook.engine.recovery.progress import ProgressTracker
from ddp_notebook.engine.recovery.replica_samples import ReplicaSampler
from ddp_notebook.engine.recovery.rollback import Rollback
from ddp_notebook.engine.runtime.training_threads import TrainingThreads
from ddp_notebook.training.state.registry import ObjectRegistry
from ddp_notebook.training.steps.batches import BatchTracker
from ddp_notebook.training.steps.clock import StepClock
from ddp_notebook.training.steps.hooks import StepHooks
from ddp_notebook.training.steps.listener import StepListener


@dataclass(eq=False)
class StepRecords:
    """What a job has recorded of its steps of training."""

    clock: StepClock
    progress: ProgressTracker
    mistakes: MistakeDetector
    replicas: ReplicaSampler
    throughput: ThroughputMeter


@dataclass(eq=False)
class JobState:
    """Everything that belongs to one job, such as a cell or a copy between ranks."""

    number: int
    steps: StepRecords
    in_pause: bool = False  # of another job
    alone: bool = False  # it runs a map's items, which have no replicas to look after
    began_with_a_thread: bool = False  # of the user's, which was training
    unfinished_backward: bool = False  # of DDP's. It passes on to the next job, until a repair.
    failed_backward: str = ""  # the class of the last error that ended one, unless we stopped it
    running: bool = False
    between_steps: bool = False  # an iteration has ended, and the next has not begun
    error: BaseException | None = None
    began_ns: int = field(default_factory=time.time_ns)
    extra: list[StepListener] = field(default_factory=list)  # for this job alone

    def __post_init__(self) -> None:
        self.batches = BatchTracker(self.steps.clock)


@dataclass(eq=False, kw_only=True)
class JobStack:
    """The owner of job states. `current` is the running job's, or else the last one's.

    Only the main thread changes it. It keeps the hooks attached to ``listeners_of(current)``.
    `last_error` is the last cell's, whose frames the debugger needs.
    """

    hooks: StepHooks
    new_records: Callable[[StepClock], StepRecords]
    listeners_of: Callable[[JobState], Sequence[StepListener]]
    threads: TrainingThreads
    registry: ObjectRegistry
    rollback: Rollback | None
    last_error: BaseException | None = None

    def __post_init__(self) -> None:
        self.current = self.outermost = JobState(-1, self._new_records())

    def begin(self, number: int) -> JobState:
        """Replace the current state with that of a new job."""
        last, threaded = self.current, self.threads.alive
        # A thread that trains on must not find its records gone in the middle of a step.
        steps = last.steps if threaded else self._new_records()
        steps.clock.restart_iterations()
        if self.rollback and not threaded:
            self.rollback.reset()
        self.registry.begin_job(number)
        job = JobState(number, steps, last.in_pause, began_with_a_thread=threaded)
        job.unfinished_backward = last.unfinished_backward
        self._enter(job)
        return job

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Put the running job aside. Other jobs may run within the block, and then it goes on."""
        job = self.current
        with self.registry.job_kept():
            steps, unfinished = self._new_records(), job.unfinished_backward
            self._enter(JobState(job.number, steps, in_pause=True, unfinished_backward=unfinished))
            try:
                yield
            finally:
                self._enter(job)

    def listen(self, listener: StepListener) -> None:
        """Add a listener, after all others, for the rest of the current job."""
        self.current.extra.append(listener)
        self._enter(self.current)

    def go_alone(self, guard: StepListener) -> None:
        """Make the current job one that is `alone`, with one more listener."""
        # No step can be undone, and the rollback's log would keep each item's model alive.
        self.current.alone, self.current.steps = True, self.new_records(StepClock())
        self.listen(guard)

    def forget_last_error(self) -> None:
        """Drop the last error. Its frames hold activations, which may have filled the memory."""
        error, self.last_error = self.last_error, None
        if error is not None:
            exhausted = limits.is_out_of_memory(error)
            failures.clear_frames(error)
            del error
            if exhausted:
                gc.collect()  # slow, but those frames may have held cycles

    def _new_records(self) -> StepRecords:
        return self.new_records(StepClock(self.rollback))

    def _enter(self, job: JobState) -> None:
        self.current = job
        if not job.in_pause:
            self.outermost = job
        self.hooks.attach(job.steps.clock, [*self.listeners_of(job), *job.extra])
