"""Notices threads of the user's that train, whose steps belong to no cell."""

import threading
import weakref

from ddp_notebook.training import watching


class TrainingThreads:
    """The threads other than the main one that have run a DDP or FSDP model."""

    def __init__(self) -> None:
        self._threads = weakref.WeakSet[threading.Thread]()
        self._outlasted_a_job = False
        watching.before_forward.append(self.before_forward)

    @property
    def alive(self) -> bool:
        return any(thread.is_alive() for thread in self._threads.copy())

    @property
    def overlap_the_job(self) -> bool:
        """Whether one was training as the job began, or is now."""
        return self._outlasted_a_job or self.alive

    def begin_job(self) -> None:
        self._outlasted_a_job = self.alive

    def before_forward(self, _: object) -> None:
        thread = threading.current_thread()
        # Autograd's own threads, which may run a checkpointed forward, look like dummies.
        if not (thread is threading.main_thread() or isinstance(thread, threading._DummyThread)):
            self._threads.add(thread)
