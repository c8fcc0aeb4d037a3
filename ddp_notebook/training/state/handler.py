"""The interface that each type of training state has, and `restore`, which assigns through it."""

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.training.state import declarations, nested

State = dict[Any, Any]  # by field. The ranks compare and copy whole fields.
Saved = dict[str, Any]  # in a checkpoint: "state", with whatever else the type adds


class StateHandler:
    """One object that holds training state, with the operations on it that depend on its type.

    Repair and sync use `read`, `check` and `write`. The rollback uses `tensors` and `host_state`,
    a pause uses `kept`, and checkpoints use the methods from `saved` on. A handler keeps its object
    alive, and none of its methods communicates unless it says so.

    This base class handles a plain value. A new type is a subclass, listed in `tracking.HANDLERS`.
    """

    types: tuple[type, ...] = (object,)
    stored_as = "value"  # its kind in a checkpoint's manifest
    always_tracked = False  # whether it is repaired with the model even without `track`

    def __init__(self, value: Any, name: str = "") -> None:
        self.value = value
        self.name = name  # its path, as `runs[0].opt`, or its name in a checkpoint, or empty

    @classmethod
    def accepts(cls, value: Any) -> bool:
        """Whether this class handles the object. It must run none of the object's code."""
        return issubclass(type(value), cls.types)

    @property
    def kind(self) -> str:
        """What the notebook's plans know it as. `ObjectSummary` lists the kinds."""
        return "value"

    @property
    def tracked(self) -> bool:
        return self.always_tracked or declarations.of(self.value) is not None

    @property
    def per_rank(self) -> bool:
        return bool((declaration := declarations.of(self.value)) and declaration.per_rank)

    @property
    def description(self) -> str:
        """What a report calls it if it has no name."""
        return f"its {type(self.value).__name__}"

    @property
    def optimizer(self) -> Any:
        """The optimizer that it is or goes with, if any."""
        return None

    @property
    def may_refuse(self) -> bool:
        """Whether assigning runs code of the user's, which may raise though the checks passed."""
        return False

    def require_trackable(self) -> None:
        """Raise TypeError unless the object can be read, and written in place."""
        if type(self).write is StateHandler.write:
            raise TypeError(
                f"track cannot repair a value of type {type(self.value).__name__} in place. Give "
                "it a tensor, a module, an object with state_dict and load_state_dict, or a dict, "
                "list or namespace that holds the value, as in counts = track({'step': 0})."
            )

    def read(self, *, shared_only: bool) -> State:
        """The state, whose tensors are not copies. `shared_only` omits what differs on purpose."""
        return {}

    def check(self, state: State) -> None:
        """Raise ArgumentError unless `write` can take this state. It changes nothing."""

    def write(self, state: State) -> None:
        """Assign the fields that are not `LEFT`. Tensors keep their identity."""

    def has_own_tensors(self, state: State) -> bool:
        """Whether it has tensors that are each rank's own, apart from this shared state."""
        return False

    def tensors(self) -> Iterable[Any]:
        """Its tensors, which the rollback copies out before an abort."""
        return ()

    def host_state(self) -> Callable[[], None]:
        """A function that puts back what it now keeps on the CPU. It never waits for a device."""
        return lambda: None

    def kept(self, seen: set[int]) -> contextlib.AbstractContextManager[Any]:
        """A block after which whatever merely using the object changes is as it was.

        `seen` collects the ids of its parts, which other handlers then leave alone.
        """
        return contextlib.nullcontext()

    def saved(self, names: Mapping[int, str]) -> Saved:
        """What a checkpoint stores. `names` has the saved models' parameters' names, by id."""
        return {"state": self.value}

    def replicated(self, parameters: set[int]) -> Iterable[torch.Tensor]:
        """Its tensors that are equal on all ranks, if the parameters at these addresses are."""
        return ()

    def templates(self, saved: Saved) -> Mapping[str, torch.Tensor]:
        """By their paths, the tensors whose shapes and sharding the loaded ones must have."""
        return {}

    def places(self, saved: Saved) -> dict[str, torch.Tensor]:
        """By their paths, its own tensors that saved ones can be read into, before `assign`."""
        return {}

    def choose(
        self, own: Saved, everyones: Callable[[], list[Saved]], names: Mapping[int, str]
    ) -> Saved:
        """What this rank is to load. Raises ValueError or TypeError if that does not fit."""
        raise TypeError(
            f"{self.name} is a plain value, which cannot be filled. Leave it out, and take it "
            f"from the result, as load(...)[{self.name!r}]."
        )

    def assign(self, saved: Saved) -> None:
        """Assign what `choose` returned, once its tensors have been read."""

    def inexact(self, saved: Saved) -> str:
        """What keeps the run from going on exactly as it would have, if anything."""
        return ""

    def _misfit(self) -> ArgumentError:
        name = self.name or f"a {type(self.value).__name__}"
        return ArgumentError(
            f"{name} has other parameters here than on the source. To replace it whole, "
            f"run `del {name}` on this rank and sync again."
        )

    def _require_class(self, saved: Saved, value: Any) -> None:
        if saved["class"] != (kind := type(value).__name__):
            raise ValueError(
                f"{self.name}'s class is {kind}, and was {saved['class']} when it was saved. "
                "Leave it out."
            )


def restore(states: Iterable[tuple[StateHandler, State]]) -> None:
    """Check all the states, and then assign them. If an object raises, all are as they were.

    The objects that `may_refuse` go first, each with a backup in host memory. The others only copy
    checked tensors and have no backup, so a large model needs no third copy.
    """
    ordered = sorted(states, key=lambda pair: not pair[0].may_refuse)
    for handler, state in ordered:
        handler.check(state)
    with contextlib.ExitStack() as undo:
        for handler, state in ordered:
            if handler.may_refuse:
                undo.callback(backup(handler, handler.read(shared_only=False), handler.write))
            try:
                handler.write(state)
            except Exception as error:
                error.add_note(f"Raised while assigning {handler.name or handler.description}.")
                raise
        undo.pop_all()


def backup(
    handler: StateHandler,
    state: State,
    write: Callable[[State], None],
    keep: Callable[[Any], Any] = nested.on_host,
) -> Callable[[], None]:
    """A function that writes an object's present state back. `keep` copies its tensors."""

    def copied(member: Any) -> Any:
        if isinstance(member, deque | set) or type(member).__name__ == "ndarray":
            return copy.copy(member)
        return keep(member)

    before = nested.rebuilt(state, copied)
    # A `load_state_dict` may also have set attributes that `state_dict` leaves out.
    attributes = getattr(handler.value, "__dict__", {}) if handler.stored_as == "stateful" else {}
    members = dict(attributes)

    def put_back() -> None:
        with contextlib.suppress(Exception):  # the first error is the one to report
            write(nested.placed(before))
        nested.refill(attributes, members)

    return put_back
