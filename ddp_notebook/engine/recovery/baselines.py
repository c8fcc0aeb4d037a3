"""Records what a model's optimizers, hook and copies were like earlier in the job.

After a fault, the ranks compare these. State that was equal until then differs because of the
fault, and may be copied. State that was not differs on purpose.
"""

import weakref
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ddp_notebook._compat import torch_ddp, torch_nn
from ddp_notebook.logs import observing
from ddp_notebook.training.model_records import DDPRecord
from ddp_notebook.training.state.checksums import Checksum
from ddp_notebook.training.state.handler import StateHandler
from ddp_notebook.training.state.hooks import HookHandler
from ddp_notebook.training.state.modules import ModuleHandler
from ddp_notebook.training.state.optimizers import OptimizerHandler

_FOLLOWED_COPIES = 4  # of one model's weights. Further ones are named, and never repaired.
_SAMPLE_ELEMENTS = 32
_KEPT_SAMPLES = 256  # more forwards than a device's queue holds
_COMPARED_SAMPLES = 8


class _Sample(NamedTuple):
    forward: int
    hook_numbers: dict[Any, Any]
    copies: list[torch.Tensor | None]


@dataclass
class _History:
    copies: list[weakref.ref[Any]] = field(default_factory=list)
    sampled: list[weakref.ref[Any]] = field(default_factory=list)  # one parameter of each copy
    samples: deque[_Sample] = field(default_factory=lambda: deque(maxlen=_KEPT_SAMPLES))


class Baselines:
    """Checksums from when the job began to train a model, and small samples from each forward."""

    def __init__(self) -> None:
        self._by_object: Any = WeakIdKeyDictionary()
        self._unfollowed: Any = WeakIdKeyDictionary()  # each such module's `_trace`
        self._histories: weakref.WeakKeyDictionary[DDPRecord, _History] = (
            weakref.WeakKeyDictionary()
        )

    def begin(
        self,
        record: DDPRecord,
        companions: dict[str, StateHandler],
        trained: Collection[DDPRecord],
    ) -> None:
        """Take the checksums of what goes with a model. A `trained` model is nobody's copy."""
        guessed = {key: each for key, each in companions.items() if not each.tracked}
        modules = (each for each in guessed.values() if isinstance(each, ModuleHandler))
        whole = [each for each in modules if each.kind != "sharded"]
        copies = [each for each in whole if each.record not in trained][-_FOLLOWED_COPIES:]
        for handler in guessed.values():
            with observing(handler.name):
                wanted = handler.optimizer is not None or handler in copies
                if wanted and handler.value not in self._by_object:
                    self._by_object[handler.value] = _checksums(handler)
                elif not wanted and handler in whole and handler.value not in self._unfollowed:
                    self._unfollowed[handler.value] = _trace(handler.value)
        history = self._histories[record] = _History()
        last_trained = [p.shape for p in record.parameters if p.requires_grad][-1:]
        for handler in copies:
            own = torch_nn.parameters_in(handler.value)
            sampled = next((p for p in reversed(own) if [p.shape] == last_trained), own[-1])
            history.copies.append(weakref.ref(handler.value))
            history.sampled.append(weakref.ref(sampled))

    def note_forward(self, record: DDPRecord, number: int, hook: HookHandler | None) -> None:
        """Take a sample, if the model has copies or a hook with state. It waits for nothing."""
        history = self._histories.get(record)
        if history and (history.copies or hook):
            copies = [_sample(parameter()) for parameter in history.sampled]
            history.samples.append(_Sample(number, hook.read() if hook else {}, copies))

    def before(self, handler: StateHandler) -> dict[Any, Checksum]:
        """An object's checksums by field, if they were taken."""
        if not type(handler.value).__weakrefoffset__:
            return {}
        return dict(self._by_object.get(handler.value, {}))

    def is_unchanged(self, handler: StateHandler) -> bool:
        """Whether a module with no checksums, such as an earlier model, shows no write."""
        if not isinstance(handler, ModuleHandler) or handler.value not in self._unfollowed:
            return False
        (writes, sample), now = self._unfollowed[handler.value], _trace(handler.value)
        return writes == now[0] and int(Checksum(sample)) == int(Checksum(now[1]))

    def samples(
        self, handler: StateHandler, forwards: dict[DDPRecord, int]
    ) -> dict[int, dict[Any, Any]]:
        """An object's last few samples, by forward. Those past `forwards` have been undone."""
        is_hook = isinstance(handler, HookHandler)
        for record, history in list(self._histories.items()):
            last = [each for each in history.samples if each.forward <= forwards.get(record, 0)]
            last = last[-_COMPARED_SAMPLES:]
            if is_hook and torch_ddp.hook_state(record.ddp) is handler.value:
                return {each.forward: each.hook_numbers for each in last}
            for position, copy in enumerate(history.copies):
                if copy() is handler.value:
                    return {each.forward: {"sample": each.copies[position]} for each in last}
        return {}


def _sample(parameter: torch.Tensor | None) -> torch.Tensor | None:
    return None if parameter is None else parameter.detach().reshape(-1)[:_SAMPLE_ELEMENTS].clone()


def _trace(module: torch.nn.Module) -> tuple[int, torch.Tensor | None]:
    """A count of the writes to a module's parameters, and a sample for those through `.data`."""
    own = torch_nn.parameters_in(module)
    return sum(map(torch_nn.write_count, own)), _sample(own[-1] if own else None)


def _checksums(handler: StateHandler) -> dict[Any, Checksum]:
    """An object's checksums, without an optimizer's moments, which always go with the weights."""
    state = handler.read(shared_only=True)
    if isinstance(handler, OptimizerHandler):
        state.pop("state", None)
    return {name: Checksum(value) for name, value in state.items()}
