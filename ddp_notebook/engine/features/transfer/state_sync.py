"""A rank's end of `sync` and of a repair: copies training state and variables between ranks."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ddp_notebook._compat import torch_ddp, torch_nn
from ddp_notebook.engine.distributed.group import Group
from ddp_notebook.engine.features.transfer import payloads, torch_settings
from ddp_notebook.engine.features.transfer.payloads import Context, Reference
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.records.replicas import WIDGET, Delivery, NotSent, Variable
from ddp_notebook.serialization import definitions
from ddp_notebook.serialization.pickling import SerializationError
from ddp_notebook.training import model_records, search
from ddp_notebook.training.model_records import optimized
from ddp_notebook.training.state import declarations, nested
from ddp_notebook.training.state.handler import StateHandler, restore
from ddp_notebook.training.state.modules import ModuleHandler, live_models
from ddp_notebook.training.state.objects import TrainingObjects
from ddp_notebook.training.state.tracking import kind_of
from ddp_notebook.training.wrapping import unwrap

_STATE = "the training state"  # travels beside the variables, and is no variable's name


@dataclass(eq=False)
class StateSync:
    """One rank's end of a copy between ranks: as the source, or as a target.

    A target changes nothing until all has arrived and `guard` has not raised.
    """

    _rank: int
    _group: Group
    _variables: Variables
    _objects: TrainingObjects
    _guard: Callable[[], None]
    _packed: dict[int, payloads.Payload] = field(default_factory=dict)

    def inventory(self) -> dict[str, Variable]:
        own, everything = self._variables.own(), self._objects.everything()
        keys = {id(handler.value): key for key, handler in everything.items()}
        kinds = {name: kind_of(value) for name, value in own.items()}
        owners = {
            id(parameter): name
            for kind in ("module", "model")  # a wrapper comes last, and so wins
            for name, value in own.items()
            if kinds[name] == kind
            for parameter in torch_nn.parameters_in(value)
        }
        owners |= {id(value): name for name, value in own.items() if kinds[name] == "optimizer"}

        def describe(name: str, value: Any) -> Variable:
            kind, needs = kinds[name], None
            held = ((p, id(torch_nn.uncompiled(v))) for p, v in search.walk({name: value}))
            parts = {path: keys[identity] for path, identity in held if identity in keys}
            if kind == "optimizer":
                needs = next((owners[id(p)] for p in optimized(value) if id(p) in owners), None)
            elif kind == "scheduler":
                needs = owners.get(id(value.optimizer))
            elif definitions.from_cell(value) or definitions.is_imported(value):
                kind = "definition"
            elif issubclass(type(value), torch.utils.data.DataLoader):
                kind = "loader"
            elif kind != "model" and any(everything[k].kind == "model" for k in parts.values()):
                kind = "holder"
            return Variable(kind, needs, parts, name in self._variables.dependence.names)

        return {name: describe(name, value) for name, value in own.items()}

    def renew_reducers(self) -> None:
        for record, ddp in live_models().items():
            record.note_layout()
            record.renew_reducer_if_possible()
            ddp.require_forward_param_sync = True

    def prepare(self, deliveries: Mapping[int, Delivery]) -> dict[int, NotSent]:
        everything, not_sent = self._objects.everything(), {}
        self._packed = {}
        for target, delivery in deliveries.items():
            refused: dict[str, str] = {}
            payload = self._packed[target] = self._pack(target, delivery, everything, refused)
            holders = {name: self._variables.namespace.get(name) for name, _ in payload.replaced}
            paths = {id(value): path for path, value in search.walk(holders)}
            parts = [paths.get(id(v), f"a {type(v).__name__} in {n}") for n, v in payload.replaced]
            not_sent[target] = NotSent(refused, parts, payload.with_rank)
        return not_sent

    def sync(self, source: int, deliveries: Mapping[int, Delivery]) -> dict[str, str]:
        """Update in place what a target has, and send whole what it lacks.

        A target that cannot load an optional variable takes nothing, and returns the reason.
        """
        packed, self._packed = self._packed, {}
        if self._group.on_device:  # NCCL connects two ranks at their first send
            self._group.accelerator.release_cache()
        for target, payload in packed.items() if self._rank == source else ():
            payloads.send(payload, target, self._group.carrier)
        try:
            if self._rank in deliveries:
                self._take(source)
        except SerializationError as error:
            if error.name in deliveries[self._rank].optional:
                return {error.name: str(error)}
            raise ArgumentError(
                f"{error.name} could not be loaded ({error}). Leave it out, and make it again "
                "there with %%ddp --ranks."
            ) from None
        return {}

    def _take(self, source: int) -> None:
        everything, registry = self._objects.everything(), self._objects.registry
        payload = payloads.receive(source, self._group.carrier, self._group.device)
        self._guard()

        def resolve(reference: Reference) -> Any:
            value = everything[reference[1]].value
            if reference[0] == "object":
                return value
            inner = unwrap(value)
            return inner if reference[0] == "inner" else inner.get_parameter(reference[2])

        arrival = payloads.unpack(payload, self._variables.namespace, self._group.device, resolve)
        whole = arrival.values
        in_place, from_rank, settings = whole.pop(_STATE)
        in_place = [(everything[key], *rest) for key, *rest in in_place if key in everything]
        restore((handler, state) for handler, state, _ in in_place)
        for ddp, record in arrival.wrappers:
            torch_ddp.move_wrapper(ddp, self._group.device)
            model_records.adopt(ddp, record)
        for value, _ in arrival.tracked:
            declarations.declare(value, per_rank=False)
        updated = [(handler.value, key) for handler, _, key in in_place]
        for value, key in (*updated, *arrival.keys, *arrival.tracked):
            if key:
                registry.take_key(value, key)
        self._variables.namespace.update(whole)
        torch_settings.write(settings)
        self._variables.dependence.names.update(from_rank)

    def _pack(
        self,
        target: int,
        delivery: Delivery,
        everything: dict[str, StateHandler],
        refused: dict[str, str],
    ) -> payloads.Payload:
        whole = {name: self._variables.get(name) for name in delivery.whole}
        references, registry = _references(delivery, whole, everything), self._objects.registry

        def pack(values: Mapping[str, Any], in_place: Any = None) -> payloads.Payload:
            # When all variables travel, a function need not bring those that it uses.
            needs = not delivery.optional, delivery.essential
            context = Context(self._variables.namespace, references, registry.key, target, *needs)
            return payloads.pack(values, context, in_place)

        in_place = []
        for copy in delivery.in_place:
            if handler := everything.get(copy.source_key):  # or it was garbage, and is gone
                state = handler.read(shared_only=False)
                sent = handler.read(shared_only=True) if copy.replicated_only else state
                sent = {k: v for k, v in sent.items() if copy.fields is None or k in copy.fields}
                state = dict.fromkeys(state, nested.LEFT) | sent
                if copy.buffers and isinstance(handler, ModuleHandler):
                    state |= handler.read_buffers()
                in_place.append((copy.target_key, state, registry.key(handler.value)))

        def pack_all() -> payloads.Payload:
            from_rank = self._variables.dependence.names & whole.keys()
            settings = torch_settings.read() if delivery.optional else {}  # to a new rank
            return pack({**whole, _STATE: (in_place, from_rank, settings)}, in_place)

        with contextlib.suppress(Exception):
            return pack_all()
        for name, value in list(whole.items()):  # find what is at fault
            try:
                pack({name: value})
            except Exception as error:
                if name not in delivery.optional and str(error) == WIDGET:
                    raise ArgumentError(
                        f"{name} is or holds a widget, which works only on the rank that made it. "
                        "Assign the widget's value to a variable there, and sync that."
                    ) from None
                if name not in delivery.optional:
                    raise ArgumentError(
                        f"{name} cannot be pickled ({error}). Leave it out, and make it again on "
                        "the other ranks with %%ddp --ranks."
                    ) from None
                refused[name] = str(error)
                del whole[name]
        return pack_all()


def _references(
    delivery: Delivery, whole: Mapping[str, Any], everything: Mapping[str, StateHandler]
) -> dict[int, Reference]:
    """References for the objects that the target has, so a new optimizer points into its model."""
    held = {key: theirs for key, theirs in delivery.held if key in everything}
    sent = {id(torch_nn.uncompiled(value)) for _, value in search.walk(whole)}
    travelling = {
        id(parameter)
        for key, handler in everything.items()
        if isinstance(handler, ModuleHandler) and id(handler.value) in sent and key not in held
        for parameter in torch_nn.parameters_in(handler.value)
    }
    references: dict[int, Reference] = {}
    for key, theirs in held.items():
        handler, value = everything[key], everything[key].value
        if isinstance(handler, ModuleHandler):
            own = dict(unwrap(value).named_parameters())
            # A plain module of that name may be untrained, so a new wrapper brings its own.
            if not handler.is_ddp and not travelling.isdisjoint(map(id, own.values())):
                continue
            references |= {id(p): ("parameter", theirs, name) for name, p in own.items()}
            references[id(unwrap(value))] = ("inner", theirs)
        references[id(value)] = ("object", theirs)
    return references
