"""A pass over a loader: the record of the samples that it has given this rank, and its iterator."""

import itertools
import operator
import pickle
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch.distributed as dist

from ddp_notebook.training import generators
from ddp_notebook.training.data import agreement
from ddp_notebook.training.data.own_generators import OwnGenerators, States

MOST_SAMPLES = 1 << 22  # that are recorded of a pass with no known end
_PACKED_TOGETHER = 4096  # samples

shares_read: dict[str, bool] = {}  # by `share_of`, whether a pass has reached its end
whole_passes = Counter[object]()  # that have ended in this cell, by their `outer_loop`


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
        self.seed = 0
        self.name = ""  # the same as that of the other ranks' pass
        self.occasion = ""  # the same on ranks that begin it at one point of the program
        self.outer_loop: object = None  # the loop or the line of the cell or script that began it
        self.length: int | None = None  # in draws, if a rank's own data is padded to the others'
        self.order = ""  # equal on ranks whose shares are of one order
        self.offset = 0  # the draws at the start of the share that come last, since peeks had them
        self.share_of = ""  # the line that made its loader, if other ranks have the other samples
        self.loaded: Any = None  # the checkpoint's position that it began with
        self.undone = False  # steps of this pass were undone, perhaps after the loop had left it
        self.make_last: Callable[[Pass], None] = lambda _: None  # of its loader
        self.iterator: Callable[[], object] = lambda: None  # while the caller still holds it
        # What a resumed pass leaves out, as its sampler's draws and as batches.
        self.skipped_draws = self.skipped_batches = 0
        self.base_seed: int | None = None  # of its workers
        self.worker_states: dict[int, bytes] = {}  # their generators, after the batches taken
        self.first_worker_states: dict[int, bytes] = {}  # those that the pass began with
        self.generators = OwnGenerators({})  # of its dataset, its sampler and its `collate_fn`
        self.first_states: States = {}  # theirs, as the pass began
        self.remade: set[str] = set()  # those that `set_epoch` has made for it
        self.chunks = 0  # that its sampler has been asked for
        self.interleaved: set[str] = set()  # generators that others used between those chunks
        self.around_peek: list[generators.States] = []  # the global ones, in a resumed pass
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
        return self._stepped if self.is_cut_short else (self.batches, self.worker_states)

    @property
    def is_cut_short(self) -> bool:
        """Whether a fault or an Interrupt has stopped its loop."""
        return self._cut_short_at == self.batches

    @property
    def has_stepped(self) -> bool:
        """Whether an optimizer's step is known to have come in it. A script never knows."""
        return self._stepped[0] > 0

    @property
    def may_be_trained_on(self) -> bool:
        """Whether a step has come in this pass, or none could have yet."""
        return self.has_stepped or self.batches <= 1

    @property
    def is_peek(self) -> bool:
        """Whether it has stopped after one batch, or was dropped before any."""
        if self.epoch is None or self.finished:
            return False
        return self.batches == 1 or (self.batches == 0 and self.iterator() is None)

    def note_seek(self) -> None:
        """Its iterator has been moved, so exactly the batches before that place count as used."""
        self._stepped, self.finished = (self.batches, dict(self.worker_states)), False

    def unpacked(self, batch: Any) -> Any:
        """The batch itself. The state that a worker has sent with it is kept."""
        if type(batch) is FromWorker:
            batch, worker, self.worker_states[worker] = batch
        return batch

    def forget_draws(self) -> None:
        self._packed, self._latest, self._noted, self._noted_when_packed = [], [], 0, 0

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


_iterators: "weakref.WeakSet[PassIterator]" = weakref.WeakSet()


def live_iterators() -> list["PassIterator"]:
    """This process's iterators over our loaders that have not ended, in the order of their keys."""
    return sorted((each for each in _iterators if not each.finished), key=lambda each: each.key)


class PassIterator:
    """A DataLoader's iterator that counts its batches, and can be moved to another.

    `reopen(n)` gives the pass's batches from number `n` on, or raises ValueError. `compare(name)`
    is called once the loop has had a collective, with a name that the ranks in that loop share,
    and with None at growing intervals and at the end. It returns True if it has changed the length.
    `loader` is given if the seed and the epoch alone decide the order of its passes.
    """

    def __init__(
        self,
        batches: Iterator[Any],
        record: Pass,
        *,
        reopen: Callable[[int], Iterator[Any]],
        compare: Callable[[str | None], bool | None],
        loader: Any = None,
    ) -> None:
        self._loader = loader
        self._batches, self._record, self._reopen = batches, record, reopen
        self._compare, self._first_collective = compare, agreement.FirstCollective()
        self._reading = False  # stays set if a read raises, which may have lost a batch
        self._lost_place = False
        record.iterator = weakref.ref(self)
        _iterators.add(self)

    @property
    def key(self) -> str:
        """A name that the corresponding iterator has on every rank."""
        return self._record.name

    @property
    def taken(self) -> int:
        """How many batches it has handed out. A resumed pass counts from where it went on."""
        return self._record.batches

    @property
    def finished(self) -> bool:
        return self._record.finished

    @property
    def repeatable_epoch(self) -> int | None:
        """Its epoch, if that is all that another rank needs to begin the same pass."""
        whole = not (self._record.offset or self._record.skipped_draws)
        return self._record.epoch if whole and self._loader is not None else None

    def go_back_to_pass(self, key: str, epoch: int, n: int) -> None:
        """Leave this pass for an earlier one, which other ranks are still in, at its batch `n`."""
        with generators.preserved():
            self._loader.set_epoch(epoch)
            vars(self).update(vars(iter(self._loader)))
            self._record.name, self._record.iterator = key, weakref.ref(self)
            self._go_back(n)
        self._record.note_seek()

    def seek(self, n: int) -> None:
        """Have batch number `n` come next. It uses no collective, and draws no random numbers.

        Raises:
            ValueError: The pass has no such batch, or its data cannot be read again.
        """
        if n < 0:
            raise ValueError(f"a pass has no batch {n}")
        try:
            with generators.preserved():
                if n < self.taken or self._reading or self._lost_place:
                    self._go_back(n)
                while self.taken < n:
                    self._take(seeking=True)
        except StopIteration:
            raise ValueError(f"its pass has only {self.taken} batches") from None
        except ValueError:
            raise
        except Exception as error:
            raise ValueError(f"reading it raised {error!r}") from error
        self._record.note_seek()

    def __iter__(self) -> "PassIterator":
        return self

    def __next__(self) -> Any:
        for listener in before_batch:
            listener(self._record)
        loop = self._first_collective.name()
        if (loop or self.taken.bit_count() == 1) and self._compare(loop):
            self._take_new_length()
        try:
            batch = self._take(seeking=False)
        except StopIteration:
            whole_passes[self._record.outer_loop] += not self._record.finished
            self._record.finished = True
        else:
            if len(self._record.around_peek) == 1:
                self._record.around_peek.append(generators.states())
            return batch
        if self._record.share_of:
            shares_read[self._record.share_of] = True
        self._compare(None)
        raise StopIteration

    def _take_new_length(self) -> None:
        try:
            with generators.preserved():
                self._go_back(self.taken)
        except ValueError as error:
            raise ValueError(
                f"loader: rank {dist.get_rank()} learned the other ranks' lengths too late to end "
                f"with them: {error}. Make the loader on the same line on all ranks, and call "
                "dist.barrier() before that line."
            ) from None

    def _go_back(self, n: int) -> None:
        self._batches = self._reopen(n)
        self._record.batches, self._reading, self._lost_place = n, False, False

    def _take(self, *, seeking: bool) -> Any:
        batch = self._record.unpacked(self._read(self._batches))
        self._record.batches += 1
        return batch

    def _read(self, batches: Iterator[Any]) -> Any:
        self._lost_place, self._reading = self._lost_place or self._reading, True
        try:
            batch = next(batches)
        except StopIteration:
            self._reading = False
            raise
        self._reading = False
        return batch

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name == "_batches":  # while it is unpickled
            raise AttributeError(name)
        return getattr(self._batches, name)
