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

from ddp_notebook._compat import torch_nn
from ddp_notebook.engine.recovery import hook_states, states
from ddp_notebook.engine.recovery.objects import TrackedObject
from ddp_notebook.logs import observing
from ddp_notebook.training import model_records
from ddp_notebook.training.model_records import DDPRecord
from ddp_notebook.training.state.checksums import Checksum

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
        self._by_key: dict[str, dict[Any, Checksum]] = {}
        self._histories: weakref.WeakKeyDictionary[DDPRecord, _History] = (
            weakref.WeakKeyDictionary()
        )

    def begin(
        self,
        watched: DDPRecord,
        companions: dict[str, TrackedObject],
        trained: Collection[DDPRecord],
    ) -> None:
        """Take the checksums of what goes with a model. A `trained` model is nobody's copy."""
        modules = (found for found in companions.values() if found.kind in ("model", "module"))
        copies = [m for m in modules if model_records.find(m.value) not in trained][
            -_FOLLOWED_COPIES:
        ]
        for key, found in companions.items():
            with observing(found.path):
                if found.kind == "counter":
                    self._by_key.setdefault(key, _checksums(found))
                wanted = found.kind in ("optimizer", "scheduler") or any(found is c for c in copies)
                if wanted and found.value not in self._by_object:
                    self._by_object[found.value] = _checksums(found)
        history = self._histories[watched] = _History()
        last_trained = [p.shape for p in watched.parameters if p.requires_grad][-1:]
        for found in copies:
            own = torch_nn.parameters_in(found.value)
            sampled = next((p for p in reversed(own) if [p.shape] == last_trained), own[-1])
            history.copies.append(weakref.ref(found.value))
            history.sampled.append(weakref.ref(sampled))

    def note_forward(self, watched: DDPRecord, number: int, hook_state: Any) -> None:
        """Take a sample, if the model has copies or a hook with state. It waits for nothing."""
        history = self._histories.get(watched)
        if history and (history.copies or hook_state is not None):
            copies = [_sample(parameter()) for parameter in history.sampled]
            history.samples.append(_Sample(number, hook_states.numbers(hook_state), copies))

    def before(self, key: str, found: TrackedObject) -> dict[Any, Checksum]:
        """An object's checksums by field, if they were taken."""
        if found.kind in ("model", "module", "optimizer", "scheduler"):
            return dict(self._by_object.get(found.value, {}))
        return self._by_key.get(key, {})

    def samples(
        self, found: TrackedObject, forwards: dict[DDPRecord, int]
    ) -> dict[int, dict[Any, Any]]:
        """An object's last few samples, by forward. Those past `forwards` have been undone."""
        for watched, history in list(self._histories.items()):
            last = [each for each in history.samples if each.forward <= forwards.get(watched, 0)]
            last = last[-_COMPARED_SAMPLES:]
            if found.kind == "hook" and hook_states.state_of(watched.ddp) is found.value:
                return {each.forward: each.hook_numbers for each in last}
            for position, copy in enumerate(history.copies):
                if copy() is found.value:
                    return {each.forward: {"sample": each.copies[position]} for each in last}
        return {}


def _sample(parameter: torch.Tensor | None) -> torch.Tensor | None:
    return None if parameter is None else parameter.detach().reshape(-1)[:_SAMPLE_ELEMENTS].clone()


def _checksums(found: TrackedObject) -> dict[Any, Checksum]:
    """An object's checksums, without an optimizer's moments, which always go with the weights."""
    state = states.read(found, replicated_only=True)
    if found.kind == "optimizer":
        del state["state"]
    return {name: Checksum(value) for name, value in state.items()}
