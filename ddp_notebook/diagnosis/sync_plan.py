"""Plans what `sync` must send to each rank, given what the ranks have."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ddp_notebook.diagnosis import repair_plan
from ddp_notebook.diagnosis.matching import Counterparts, differing
from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.records.replicas import Copy, Delivery, ObjectSummary, StateSummary, Variable
from ddp_notebook.views.words import unknown_name

Inventory = Mapping[str, Variable]

_OWN = ("rank", "local_rank", "device")


@dataclass(frozen=True)
class Holdings:
    """One rank's variables and training objects."""

    variables: Inventory
    summary: StateSummary

    @property
    def paths(self) -> dict[str, str]:
        """Each training object's key, by every path that leads to it."""
        found = {p: key for each in self.variables.values() for p, key in each.parts.items()}
        return {path: key for path, key in found.items() if key in self.summary.parts}


@dataclass
class Planned:
    """What one rank will be sent, and the objects that have no counterpart there."""

    delivery: Delivery
    unmatched: list[ObjectSummary] = field(default_factory=list)


def refuse_unfit(names: Sequence[str], source: int, offered: Holdings) -> None:
    paths, parts = offered.paths, offered.summary.parts
    for name in names:
        if name in _OWN:
            raise ArgumentError(f"{name} is each rank's own, and cannot be synced.")
        if name not in offered.variables and name not in paths:
            raise ArgumentError(f"On rank {source}: {unknown_name(name, offered.variables)}")
        if name in paths and parts[paths[name]].kind == "sharded":
            raise ArgumentError(
                f"{name} is sharded: each rank holds a different part. Leave it out, and make it "
                "again or load it from a checkpoint."
            )


def refuse_per_rank(names: Sequence[str], holdings: Mapping[int, Holdings]) -> None:
    for rank, own in holdings.items():
        paths = own.paths
        for name in (n for n in names if n in paths and own.summary.parts[paths[n]].per_rank):
            raise ArgumentError(
                f"{name} is tracked with per_rank=True on rank {rank}, so it is never copied. "
                f"Leave it out, or first run ddp_notebook.track({name}) on the ranks."
            )


def training_parts(offered: Holdings) -> list[ObjectSummary]:
    """The DDP models with their optimizers, schedulers, scalers and hooks, and what is tracked.

    A plain module counts if the variable that holds it holds a DDP model too, as a trainer may.
    """
    beside = {
        key
        for variable in offered.variables.values()
        for path, key in variable.parts.items()
        if variable.kind == "holder" and path.count(".") + path.count("[") == 1
    }
    return [
        part
        for part in offered.summary.parts.values()
        if not part.per_rank
        and (
            part.kind == "model"
            or (part.tracked and part.kind != "sharded")
            or (part.kind in ("optimizer", "scheduler", "scaler", "hook") and part.serves)
            or (part.kind == "module" and part.key in beside)
        )
    ]


def _is_single(part: ObjectSummary) -> bool:
    """Whether it is one object, which a sync of its name updates in place."""
    return part.tracked or part.kind in ("model", "module", "optimizer", "scheduler", "scaler")


class Planner:
    """The planner for one target rank. `groups` are the counterparts among all ranks."""

    def __init__(
        self, source: int, target: int, holdings: Mapping[int, Holdings], groups: list[Counterparts]
    ) -> None:
        self._target = target
        self._offered, self._own = holdings[source], holdings[target]
        self._parts, self._own_parts = self._offered.summary.parts, self._own.summary.parts
        self._paths, self._own_paths = self._offered.paths, self._own.paths
        self._pairs = {g[source].key: g[target].key for g in groups if {source, target} <= set(g)}
        self._in_place: dict[str, None] = {}
        self._whole: dict[str, None] = {}
        self._unmatched: dict[str, ObjectSummary] = {}

    def named(self, names: Sequence[str]) -> Planned:
        """Plan a sync of these variables, or of these paths to training objects."""
        # What the target has deleted may live on as garbage, and must not stand in for the name.
        for key, own in list(self._pairs.items()):
            theirs = self._parts[key]
            if theirs.path and theirs.kind != "hook" and not self._own_parts[own].path:
                del self._pairs[key]
        for name in names:
            variable = self._offered.variables.get(name)
            if variable is None:
                self._update(name, self._paths[name])
            elif variable.kind == "holder" and self._kind(name) == "holder":
                for path, key in variable.parts.items():
                    part = self._parts.get(key)
                    if part and (_is_single(part) or (part.kind == "tensors" and part.serves)):
                        self._update(path, key)
            elif self._is_same(name) and _is_single(self._parts[variable.parts[name]]):
                self._update(name, variable.parts[name])
            else:
                self._send_whole(name)
        return self._planned((), replicated_only=False)

    def everything(self, *, fresh: bool) -> Planned:
        """Plan a sync of all training state. A `fresh` rank also gets each variable it lacks."""
        lacking = [name for name in self._offered.variables if name not in self._own.variables]
        optional = set(lacking if fresh else ())
        self._whole.update(dict.fromkeys(lacking if fresh else ()))
        for part in training_parts(self._offered):
            if not self._concerns_target(part):
                continue
            holders = (n for n in lacking if part.key in self._offered.variables[n].parts.values())
            if part.key in self._pairs:
                self._in_place[part.key] = None
            elif variable := next(holders, None):
                self._send_whole(variable)
            elif part.path and part.kind != "hook":
                self._update(part.path, part.key)
        return self._planned(optional, replicated_only=not fresh)

    def _concerns_target(self, part: ObjectSummary) -> bool:
        models = [part] if part.kind == "model" else [self._parts.get(key) for key in part.serves]
        return not models or any(model and self._target in model.members for model in models)

    def _kind(self, name: str) -> str | None:
        return self._own.variables[name].kind if name in self._own.variables else None

    def _is_same(self, name: str) -> bool:
        """Whether the target's variable holds the counterpart, or an object that can become it."""
        key, own = self._paths.get(name), self._own_paths.get(name)
        if key is None or own is None or self._parts[key].kind != self._own_parts[own].kind:
            return False
        return self._pairs[key] == own if key in self._pairs else own not in self._pairs.values()

    def _update(self, path: str, key: str) -> None:
        if key not in self._pairs and self._is_same(path):
            self._pairs[key] = self._own_paths[path]
        if key in self._pairs:
            self._in_place[key] = None
        elif self._concerns_target(self._parts[key]) and not self._parts[key].per_rank:
            self._unmatched[key] = self._parts[key]

    def _send_whole(self, name: str) -> None:
        """Send a variable whole, with the model or optimizer that it needs if that is missing."""
        variable = self._offered.variables[name]
        self._whole[name] = None
        self._in_place.update({k: None for k in variable.parts.values() if self._is_kept(k)})
        if (needed := variable.needs) and needed not in self._whole:
            if self._is_same(needed):
                self._pairs[self._paths[needed]] = self._own_paths[needed]
            elif self._paths.get(needed) not in self._pairs:
                self._send_whole(needed)

    def _is_kept(self, key: str) -> bool:
        """Whether a value that holds this object arrives holding the target's own."""
        if key not in self._pairs:
            return False
        part = self._parts[key]
        return not part.guessed or (part.kind == "module" and part.path.isidentifier())

    def _planned(self, optional: Collection[str], *, replicated_only: bool) -> Planned:
        hooks = [f"{key} hook" for key in self._in_place if f"{key} hook" in self._pairs]
        keys = list(filter(self._is_copied, dict.fromkeys([*self._in_place, *hooks])))
        held = tuple((key, own) for key, own in self._pairs.items() if self._is_kept(key))
        kinds = ("model", "optimizer", "scheduler")
        vital = {key for key, part in self._parts.items() if part.kind in kinds}
        whole = ((name, self._offered.variables[name]) for name in self._whole)
        essential = frozenset(
            n for n, v in whole if v.kind == "loader" or vital & {*v.parts.values()}
        )
        copies = tuple(self._copy(key, replicated_only) for key in keys)
        delivery = Delivery(copies, tuple(self._whole), held, frozenset(optional), essential)
        return Planned(delivery, list(self._unmatched.values()))

    def _is_copied(self, key: str) -> bool:
        theirs, own = self._parts[key], self._own_parts[self._pairs[key]]
        return not (theirs.kind == "sharded" or theirs.per_rank or own.per_rank)

    def _copy(self, key: str, replicated_only: bool) -> Copy:
        theirs, own = self._parts[key], self._own_parts[self._pairs[key]]
        fields = None
        if theirs.kind == "hook":
            fields = frozenset(repair_plan.shared_fields(theirs, own))
        elif replica := self._offered.summary.replicas.get(key):  # a frozen backbone may be huge
            unequal = set(differing(theirs.sums, own.sums))
            fields = frozenset(theirs.sums) - (replica.frozen - unequal)
        return Copy(key, own.key, fields, replicated_only)
