"""One rank's training state, as it is compared and copied between ranks."""

from dataclasses import dataclass, field, replace
from typing import Any

Numbers = dict[str, int]  # by path, such as `state['step']`
Marks = tuple[tuple[int, int], ...]  # a step's number, and the batches that were taken until then
WIDGET = "a widget"  # the reason why a variable that is or holds one is not sent


@dataclass(frozen=True)
class Replica:
    """One rank's copy of a DDP model, and what the last job did to it."""

    members: tuple[int, ...]
    sums: dict[str, int]  # a checksum for each parameter that is neither ignored nor a shard
    sums_before: dict[str, int]  # the same, when the job began to train it
    name: str = ""
    steps: int = 0  # completed optimizer steps
    writes: int = 0  # in-place changes, which count updates made without an optimizer
    schedule: int = 0  # how far its schedulers have gone
    mid_step: bool = False
    aborted: bool = False  # a step may have used the result of an aborted collective
    forwards: int = 0
    unsynced_step: bool = False  # a step followed a forward under no_sync()
    rates: tuple[int, ...] = ()  # checksums of the learning rates that were used
    lifetime_steps: int = 0  # as the optimizers that were used count them, where they do
    frozen: frozenset[str] = frozenset()
    changes: dict[str, str] = field(default_factory=dict)  # to parameters, since it was wrapped

    @property
    def touched(self) -> bool:
        return bool(self.forwards or self.steps or self.mid_step)


@dataclass(frozen=True)
class Batches:
    """Checksums of a DDP model's inputs and loss in a few of a job's steps."""

    name: str
    members: tuple[int, ...]
    inputs: tuple[int, ...]
    losses: tuple[int | None, ...]
    has_dropout: bool


@dataclass(frozen=True)
class Unwrapped:
    """Parameters that a job has trained, and that no DDP model has."""

    name: str  # of their module, if a variable leads to it
    shapes: tuple[tuple[int, ...], ...]
    checksum: int  # of one of them, after the job
    communicated: bool  # the rank has issued a collective since their first step


@dataclass(frozen=True)
class Samples:
    """What one rank has noted of a job's training, by keys that are the same on all ranks."""

    batches: dict[str, Batches] = field(default_factory=dict)
    unwrapped: dict[str, Unwrapped] = field(default_factory=dict)
    # The loaders that it has read its share of, by the line that made them: whether to the end.
    # None if the job was cut short.
    shares: dict[str, bool] | None = field(default_factory=dict)


@dataclass(frozen=True)
class ObjectSummary:
    """One object that holds training state."""

    key: str  # when it was made, or else its path
    # model, module, optimizer, scheduler, scaler, hook, tensors, sharded, or else value
    kind: str
    path: str  # such as `runs[0].opt`; empty if no variable leads to it
    name: str  # its path, or a description
    signature: str  # equal for objects that can take each other's state
    members: tuple[int, ...] = ()  # of a DDP model's group
    serves: frozenset[str] = frozenset()  # the DDP models that it belongs to, or looks a copy of
    sums: dict[Any, int] = field(default_factory=dict)  # a checksum for each field of its state
    sums_before: dict[Any, int] = field(default_factory=dict)  # where those are known
    # Checksums at its model's last few forwards, by their numbers: of a hook, or a copy's sample.
    samples: dict[int, dict[Any, int]] = field(default_factory=dict)
    steps: int = 0  # an optimizer's, in the last job; for a module, 1 if one has stepped it
    orphaned: bool = False  # an optimizer whose DDP model has been deleted since it was stepped
    own_tensors: bool = False  # it also has state that is each rank's own
    tracked: bool = False  # the user has declared it, so nothing about it is guessed
    per_rank: bool = False  # it is declared to be each rank's own, and is never copied

    @property
    def guessed(self) -> bool:
        """Whether only a guess ties it to a model: it has the shapes of the weights."""
        return self.kind in ("module", "tensors") and not self.tracked


@dataclass(frozen=True)
class StateSummary:
    """All of one rank's training state, by key."""

    replicas: dict[str, Replica]
    parts: dict[str, ObjectSummary]

    def untouched(self) -> "StateSummary":
        """The same state, on a rank that took no part in the job."""
        replicas = {
            key: Replica(r.members, r.sums, r.sums, r.name, frozen=r.frozen, changes=r.changes)
            for key, r in self.replicas.items()
        }
        idle: dict[str, Any] = {"steps": 0, "samples": {}}
        parts = {key: replace(p, sums_before=p.sums, **idle) for key, p in self.parts.items()}
        return StateSummary(replicas, parts)


@dataclass(frozen=True)
class WholeNumbers:
    """One rank's untracked whole numbers, such as counts of steps."""

    now: Numbers
    earlier: dict[str, Numbers]  # as the last cell began, and as it began to train
    named: frozenset[str] = frozenset()  # by the report of a fault, and not trained with since
    at_rollback: Numbers = field(default_factory=dict)  # as the first step that was undone began


@dataclass(frozen=True)
class HeldIterator:
    """One rank's iterator over a loader, after a job."""

    name: str  # its path; empty if no variable leads to it
    taken: int  # batches
    steps: int  # that the job has made, with whichever data
    marks: Marks  # empty unless the job has read it
    fed: bool = False  # its batches were the last to be trained on
    wrapper: str = ""  # what holds it and keeps a place of its own, such as `enumerate`
    epoch: int | None = None  # of its pass, if its loader can begin that pass again

    @property
    def was_read(self) -> bool:
        return bool(self.marks)

    def taken_at(self, step: int) -> int | None:
        """How many batches it had given at one of the job's last steps, if that is known."""
        marks = self.marks or ((0, self.taken),)
        return next((taken for number, taken in reversed(marks) if number <= step), None)


@dataclass(frozen=True)
class Variable:
    """What `sync` needs to know about one variable."""

    # One of `ObjectSummary`'s kinds, "holder" if it has a DDP model inside, "definition" for a
    # class, a function or an import, "loader" for a DataLoader, or else "value".
    kind: str
    needs: str | None = None  # the variable that it points into
    parts: dict[str, str] = field(default_factory=dict)  # keys by path, of itself or what it holds
    from_rank: bool = False  # it was computed from the rank's number


@dataclass(frozen=True)
class ErrorLocal:
    """A local variable in the last error's frames."""

    function: str
    name: str
    variable: str  # an unused global name for it: its own, if that is free


@dataclass(frozen=True)
class Copy:
    """An order to copy one object's state from the source into its counterpart on another rank."""

    source_key: str
    target_key: str
    fields: frozenset[Any] | None = None  # None means all
    replicated_only: bool = False  # what may differ on purpose stays as it is
    buffers: bool = False  # a module's go too, since the target's may hold an abort's garbage


@dataclass(frozen=True)
class Delivery:
    """What one rank is sent."""

    in_place: tuple[Copy, ...] = ()
    whole: tuple[str, ...] = ()  # variables
    held: tuple[tuple[str, str], ...] = ()  # the source's keys, each with its counterpart's there
    optional: frozenset[str] = frozenset()  # those of `whole` that stay behind if they cannot go
    essential: frozenset[str] = frozenset()  # those that go even if some parts of them cannot


@dataclass
class NotSent:
    """What the variables that were sent whole lack."""

    refused: dict[str, str] = field(default_factory=dict)  # the optional ones, with the reasons
    parts: list[str] = field(default_factory=list)  # of the essential ones, by path or type
    with_rank: set[str] = field(default_factory=set)  # variables that hold the source's number
