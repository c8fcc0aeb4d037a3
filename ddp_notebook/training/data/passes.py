"""Records which samples a pass over a loader has given this rank, for `gather`."""

import itertools
import operator
import pickle
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

MOST_SAMPLES = 1 << 22  # that are recorded of a pass with no known end
_PACKED_TOGETHER = 4096  # samples


def sortable(key: Any) -> int | None:
    """The index. Samples whose keys are not numbers keep the order in which they were drawn."""
    if key is None or type(key) is int:
        return key
    try:
        return operator.index(key) if hasattr(key, "__index__") else 0
    except TypeError:  # a tensor of floats
        return 0


class Pass:
    """A record of one pass over a loader: its samples' keys, and how many batches were taken.

    A key is the sample's index, or its position in a stream. Padding has None. A sampler either
    calls `note` for each draw, or sets `redraw` to a function that gives the same keys again.
    """

    def __init__(self, *, bounded: bool = False) -> None:
        self.redraw: Callable[[], Iterator[int | None]] | None = None
        self._packed: list[bytes] = []  # a pickled index takes 5 bytes, and one in a list 40
        self._latest: list[Any] = []
        self._noted = self._noted_when_packed = 0
        self.batches = 0
        self.finished = False
        self.epoch: int | None = None  # until its loader has begun it
        self.undone = False  # steps of this pass were undone, perhaps after the loop had left it
        self.make_last: Callable[[Pass], None] = lambda _: None  # of its loader
        self.iterator: Callable[[], object] = lambda: None  # while the caller still holds it
        # What a resumed pass leaves out, as its sampler's draws and as batches.
        self.skipped_draws = self.skipped_batches = 0
        self.base_seed: int | None = None  # of its workers
        self.worker_states: dict[int, bytes] = {}  # their generators, after the batches taken
        self._stepped: tuple[int, dict[int, bytes]] = 0, {}
        self._cut_short_at = -1
        self._most = MOST_SAMPLES if bounded else float("inf")

    def __reduce__(self) -> Any:
        return Pass, ()  # a copy of a loader may be another rank's

    @property
    def too_long(self) -> bool:
        return self._noted > self._most

    @property
    def used(self) -> tuple[int, dict[int, bytes]]:
        """How many batches the loop has used, and the workers' states after those."""
        cut_short = self._cut_short_at == self.batches
        return self._stepped if cut_short else (self.batches, self.worker_states)

    @property
    def may_be_trained_on(self) -> bool:
        """Whether a step has come in this pass, or none could have yet."""
        return self._stepped[0] > 0 or self.batches <= 1

    def note_step(self) -> Callable[[], None]:
        """Note an optimizer step. Returns the function to call if that step is undone."""
        before, self._stepped = self._stepped, (self.batches, dict(self.worker_states))

        def undo() -> None:
            self._stepped, self.undone = before, True
            self.note_cut_short()
            self.make_last(self)

        return undo

    def note_cut_short(self) -> None:
        """The loop has been stopped, so the batches since its last step were not trained on."""
        self._cut_short_at = self.batches

    def note(self, key: Any) -> None:
        """Record one key, or a list with a whole batch's."""
        self._noted += len(key) if type(key) is list else 1
        if self.too_long:
            return
        self._latest.append(list(map(sortable, key)) if type(key) is list else sortable(key))
        if self._noted - self._noted_when_packed >= _PACKED_TOGETHER:
            self._packed += [pickle.dumps(self._latest)]
            self._latest, self._noted_when_packed = [], self._noted

    def draws(self) -> Iterator[Any]:
        """The keys in the order in which they were drawn, each alone or in its batch's list."""
        if self.redraw:
            return self.redraw()
        return itertools.chain(*map(pickle.loads, self._packed), self._latest)


class FromWorker(NamedTuple):
    """A batch, with the pickled state in which it left its worker's random generators."""

    batch: Any
    worker: int
    states: bytes


before_batch: list[Callable[[Pass], None]] = []  # called as the user asks for a pass's next batch


def announce_batch(record: Pass) -> None:
    for listener in before_batch:
        listener(record)


class PassIterator:
    """A DataLoader's iterator that counts its batches."""

    def __init__(self, batches: Iterator[Any], record: Pass) -> None:
        self._batches, self._record = batches, record
        record.iterator = weakref.ref(self)

    def __iter__(self) -> "PassIterator":
        return self

    def __next__(self) -> Any:
        announce_batch(self._record)
        try:
            batch = next(self._batches)
        except StopIteration:
            self._record.finished = True
            raise
        if type(batch) is FromWorker:
            batch, worker, self._record.worker_states[worker] = batch
        self._record.batches += 1
        return batch

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name == "_batches":  # while it is unpickled
            raise AttributeError(name)
        return getattr(self._batches, name)
