"""Keeps the last good step when a collective on a device is aborted.

An aborted collective writes garbage, perhaps into the model, and the work behind it then runs.
If the CPU runs ahead, that may be several optimizer steps. But until the abort, the device's memory
still holds the last good step. So it is copied to the host first, and copied back afterwards.

What the queued steps changed on the CPU, such as step counts and learning rates, is undone from a
log. Each record in it has a mark, which tells whether the device got that far. A healthy step
only adds records.
"""

import contextlib
import functools
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from ddp_notebook import limits
from ddp_notebook._compat import torch_storage
from ddp_notebook.engine.distributed.call_log import SoleCall
from ddp_notebook.engine.recovery.device_state import DeviceState
from ddp_notebook.engine.runtime.device import Accelerator, bytes_of
from ddp_notebook.engine.runtime.stream_progress import Mark
from ddp_notebook.training.model_records import DDPRecord, optimized

_CHUNK_BYTES = 64 << 20
_HOST_MEMORY_SHARE = 0.7  # of what is available, for all of a host's ranks together
_STILL_SECONDS = 0.05  # without progress, after which the device counts as stopped
_STILL_IN_STEP_SECONDS = 2.0
_COPY_SECONDS = 10.0  # for one chunk: the driver may hold the copy up behind the stuck stream
_DRIVER_SECONDS = 2.0  # without an answer, after which no copy can be made
_ATTEMPTS = 3
Trainer = Optimizer | DDPRecord


class _Record(NamedTuple):
    number: int
    mark: Mark
    undo: list[Callable[[], None]]
    begins_step: bool


class _Saved(NamedTuple):
    reached: int  # the number of the last record that the device had come to
    copies: list[tuple[Any, torch.Tensor]]  # each storage, and its bytes
    whole: bool  # everything that is being trained is among them
    unsaved: tuple[str, ...] = ()  # variables with other state that is not


class Rollback:
    """The undo log. `save` and `close` run on the side thread, and the rest on the cell's."""

    def __init__(self, accelerator: Accelerator, state: DeviceState) -> None:
        self._accelerator, self._state = accelerator, state
        self._log: deque[_Record] = deque()
        self._count = self._reached = 0
        self._in_step = False
        self.announcements = 0  # of aborts, in any job
        self._lock = threading.Lock()
        self.reset()

    def reset(self) -> None:
        """Forget the log and the last abort, as a job begins or goes on after a pause."""
        self.forget()
        self._opened = False
        self._saver: threading.Thread | None = None
        self._saved: _Saved | None = None
        self._closed = threading.Event()
        self._progress_at = 0.0
        self._distrusted = False
        self.lost = False  # weights may have been computed from garbage, and were not put back
        self.unsaved: tuple[str, ...] = ()  # variables that were not put back
        self.undone = False  # optimizer steps that the CPU had issued were undone
        self._state.begin_job(self._count)

    def forget(self) -> None:
        """Drop the log, once the device has done everything in it."""
        with self._lock:  # a thread of the user's may be training
            self._log.clear()
            self._reached, self._in_step = self._count, False

    def covers(self, optimizer: Optimizer) -> bool:
        """Whether an optimizer's steps are queued on the device."""
        return any(p.device == self._accelerator.device for p in optimized(optimizer))

    def note_new_objects(self) -> None:
        """Before a collective, log new objects: they have values if the device gets this far."""
        if self._state.registry.has_new:
            self.note(lambda: None)

    def note(
        self, undo: Callable[[], None], trainer: Trainer | None = None, *, begins_step: bool = False
    ) -> None:
        """Log a change on the CPU that goes with the work which is queued from here on."""
        if self._accelerator.is_capturing():
            return
        if trainer is not None:
            self._state.trains(trainer)
        self._state.refresh(self._count + 1)
        undos = [undo]
        if begins_step and isinstance(trainer, Optimizer):
            undos += self._state.host_state(trainer)
        else:
            self._state.note_tracked(self._count + 1)
        mark = self._accelerator.progress.mark(self._accelerator.note_stream())
        with self._lock:
            self._count += 1
            self._log.append(_Record(self._count, mark, undos, begins_step))
        if not self._opened:
            self._drop_passed()

    def open(self) -> None:
        """Announce an abort. From now on `restore` waits for it."""
        self._opened = True
        self.announcements += 1

    def save(self, has_pending: Callable[[], bool], patience: float) -> bool:
        """Begin to copy the state, if there is work to abort. Returns whether that is over."""
        if self._saver is None:
            self._progress_at = time.monotonic()
            copy = self._accelerator.bound(functools.partial(self._save, has_pending, self._closed))
            self._saver = threading.Thread(target=copy, name="ddp_notebook-save", daemon=True)
            self._saver.start()
        self._saver.join(patience)
        if not self._saver.is_alive() or time.monotonic() - self._progress_at > _COPY_SECONDS:
            return True
        return self._accelerator.is_blocked(_DRIVER_SECONDS)

    def close(self, *, trusted: bool, sole: SoleCall | None) -> None:
        """Stop saving, since the abort is next. Unless `trusted`, no copy is used.

        The weights need no copy if the abort can spoil a `sole` call, and that leaves them alone.
        """
        with self._lock:
            if self._opened and not self._closed.is_set():
                self._distrusted = not trusted or not self._saver or self._saver.is_alive()
                self.lost = self._distrusted or bool(self._saved and not self._saved.whole)
                if self.lost and trusted and sole:
                    self.lost = self._may_change_state(sole)
                self._closed.set()

    @property
    def aborted(self) -> bool:
        """Whether `restore` would not have to wait for the abort."""
        return self._closed.is_set()

    @property
    def at_risk(self) -> bool:
        """Whether work was queued behind the aborted collective, and has not been undone yet."""
        return self._saved is not None or self.lost

    def restore(self, patience: float | None = None) -> None:
        """Put the state back, once the abort has come and the queued work has run.

        With `patience`, do nothing if the device is still busy after that many seconds.
        """
        if not self._opened:
            return
        self._closed.wait()
        deadline = time.monotonic() + (patience or 0)
        while patience and self._accelerator.is_busy():
            if time.monotonic() > deadline:
                return
            time.sleep(0.005)
        with self._lock:
            saved, self._saved = self._saved, None
        if saved is None or self._distrusted:
            return
        lost, self.lost = self.lost, True  # until the very end
        with contextlib.suppress(RuntimeError, LookupError):
            self._accelerator.synchronize()
            for storage, copy in saved.copies:
                # FSDP frees storages in place, and so does a CUDA graph's next run.
                if len(storage) == len(copy) and torch_storage.is_readable(storage):
                    bytes_of(storage).copy_(copy)
            while saved.whole and self._log and self._log[-1].number > saved.reached:
                record = self._log.pop()
                for undo in record.undo:
                    undo()
                self.undone |= record.begins_step
            self.lost, self.unsaved = lost, saved.unsaved if saved.whole else ()

    def _may_change_state(self, call: SoleCall) -> bool:
        """Whether an optimizer has run within a call, or its operands are part of the state."""
        if any(each.begins_step and each.mark.time > call.began for each in self._log):
            return True
        with contextlib.suppress(Exception):  # the abort must come in any case
            return self._state.is_among(call.operands, self._count)
        return True

    def _position(self) -> int:
        """The number of the last record that the device has come to."""
        self._accelerator.progress.update()
        return self._drop_passed()

    def _drop_passed(self) -> int:
        with self._lock:
            while self._log and self._accelerator.progress.has_passed(self._log[0].mark):
                record = self._log.popleft()
                self._reached, self._in_step = record.number, record.begins_step
            return self._reached

    def _save(self, has_pending: Callable[[], bool], closed: threading.Event) -> None:
        """If the driver blocks, this may go on in a later job, so it is given `closed`."""
        saved: _Saved | None = _Saved(0, [], whole=False)
        with contextlib.suppress(Exception):  # the report then says that nothing was saved
            for _ in range(_ATTEMPTS):
                reached = self._await_stillness(closed)
                if closed.is_set() or not (
                    self._log or self._accelerator.is_busy() or has_pending()
                ):
                    saved = None
                    break
                copies, whole = self._copy(reached, closed)
                unsaved = tuple(self._state.unsaved_names(storage for storage, _ in copies))
                if self._position() == reached:
                    saved = _Saved(reached, copies, whole, unsaved)
                    break
        with self._lock:
            if not closed.is_set():
                self._saved = saved

    def _await_stillness(self, closed: threading.Event) -> int:
        """Wait until the device has done its work up to the stuck collective."""
        reached, since = self._position(), time.monotonic()
        while not closed.is_set() and (self._log or self._accelerator.is_busy()):
            now = self._progress_at = time.monotonic()
            if now - since > (_STILL_IN_STEP_SECONDS if self._in_step else _STILL_SECONDS):
                break
            time.sleep(0.005)
            if (position := self._position()) != reached:
                reached, since = position, now
        return reached

    def _copy(
        self, reached: int, closed: threading.Event
    ) -> tuple[list[tuple[Any, torch.Tensor]], bool]:
        trained, others, whole = self._state.storages(reached)
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        room = limits.free_memory() * _HOST_MEMORY_SHARE / ranks
        if sum(map(len, trained)) > room:
            return [], False
        copies = []
        with self._accelerator.free_stream():
            for storage in (*trained, *others):
                if len(storage) <= room and not closed.is_set():
                    room -= len(storage)
                    copies.append((storage, self._download(bytes_of(storage))))
        return copies, whole

    def _download(self, source: torch.Tensor) -> torch.Tensor:
        copy = torch.empty_like(source, device="cpu")
        for target, chunk in zip(copy.split(_CHUNK_BYTES), source.split(_CHUNK_BYTES), strict=True):
            target.copy_(chunk)
            self._progress_at = time.monotonic()
        return copy
