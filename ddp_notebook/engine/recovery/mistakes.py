"""Takes a few checksums while a cell trains, from which the notebook finds two silent mistakes.

A model's batches are sampled after optimizer steps 1, 2, 4, 8 and so on. Nothing waits for the
device until the cell has ended.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from ddp_notebook._compat import c10d, torch_frames, torch_nn, trainers
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.engine.recovery.progress import OptimizerHistory
from ddp_notebook.logs import observing
from ddp_notebook.records.messages import ReplicaSample
from ddp_notebook.records.replicas import Batches, Samples, Unwrapped
from ddp_notebook.training import cuda_graphs, model_records
from ddp_notebook.training.data import passes
from ddp_notebook.training.model_records import DDPRecord, Model, optimized
from ddp_notebook.training.state.checksums import Checksum
from ddp_notebook.training.state.objects import TrainingObjects
from ddp_notebook.training.state.tracking import kind_of
from ddp_notebook.training.steps.clock import OptimizerCounts, StepClock
from ddp_notebook.training.steps.listener import StepListener

_FEWEST_STEPS = 2
_MOST_MODELS = 32


@dataclass
class _Sample:
    inputs: Checksum
    loss: Checksum | None = None


@dataclass
class UnwrappedOptimizer:
    """An optimizer of parameters that no DDP model has."""

    key: str
    shapes: tuple[tuple[int, ...], ...]
    witness: torch.Tensor  # one of them, which outlives a model that a function has made
    collectives: int  # issued before its first step
    counts: OptimizerCounts


@dataclass(eq=False)
class MistakeDetector(StepListener):
    """A listener that samples one job's batches and losses, and its optimizers outside DDP.

    `issued` counts all collectives. `send` reports at once a Trainer that uses no DDP.
    """

    _clock: StepClock
    _history: OptimizerHistory
    _variables: Variables
    _objects: TrainingObjects
    _issued: Callable[[], int]
    _send: Callable[[ReplicaSample], None]

    def __post_init__(self) -> None:
        self._clear()

    def _clear(self) -> None:
        passes.shares_read.clear()
        self._batches = WeakKeyDictionary[DDPRecord, dict[int, _Sample]]()
        self._awaiting_loss: list[_Sample] = []
        self._seen = WeakSet[Optimizer]()
        self._unwrapped: list[UnwrappedOptimizer] = []

    def take(self) -> Samples:
        """What the job has sampled. This waits for the device."""
        found = Samples(shares=dict(passes.shares_read))
        with observing("the batches"):
            for model, samples in self._batches.items():
                steps = self._clock.of(model).steps
                if stepped := [each for before, each in samples.items() if before < steps]:
                    found.batches[self._objects.key(model)] = self._summary(model, stepped)
            wrapped = _in_ddp_models() if self._unwrapped else set()
            for each in self._unwrapped:
                if each.counts.steps < _FEWEST_STEPS or id(each.witness) in wrapped:
                    continue
                if (name := self._name_of_owner(each.witness)) or len(each.shapes) > 1:
                    found.unwrapped[each.key] = Unwrapped(
                        name,
                        each.shapes,
                        int(Checksum(each.witness)),
                        communicated=self._issued() != each.collectives,
                    )
        self._clear()  # the witnesses must not outlive their models
        return found

    def _summary(self, model: DDPRecord, samples: list[_Sample]) -> Batches:
        layers = [m for m in torch_nn.submodules([model.ddp]) if "Dropout" in type(m).__name__]
        return Batches(
            self._variables.name_of(model) or f"a {type(model.ddp.module).__name__} model",
            c10d.members(model.ddp.process_group),
            tuple(int(each.inputs) for each in samples),
            tuple(None if each.loss is None else int(each.loss) for each in samples),
            has_dropout=any(vars(layer).get("p") for layer in layers),
        )

    def _name_of_owner(self, parameter: torch.Tensor) -> str:
        modules = {p: m for p, m in self._variables.trainers().items() if kind_of(m) == "module"}
        own = {path: torch_nn.parameters_in(module) for path, module in modules.items()}
        owners = [path for path in own if any(p is parameter for p in own[path])]
        return max(owners, key=lambda path: len(own[path]), default="")

    def on_forward(self, model: Model) -> None:
        if not (torch.is_grad_enabled() and isinstance(model, DDPRecord)):
            return
        steps = self._clock.of(model).steps
        if steps.bit_count() != 1 or cuda_graphs.capturing():
            return
        with observing("a model's inputs"):
            if steps not in (samples := self._batches.setdefault(model, {})):
                inputs = torch_frames.ddp_inputs(sys._getframe())
                if inputs is not None:
                    samples[steps] = _Sample(Checksum(inputs))
                    self._awaiting_loss.append(samples[steps])

    def around_backward(self, backward: Any, *args: Any, **kwargs: Any) -> Any:
        if self._awaiting_loss and kwargs.get("accumulate_grad"):  # and not `autograd.grad`
            with observing("a loss"):
                loss = Checksum(args[0])
                while self._awaiting_loss:
                    self._awaiting_loss.pop().loss = loss
        return backward(*args, **kwargs)

    def after_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer in self._history.of_ddp:
            return
        # Another thread's step may have begun in the last job.
        if optimizer not in self._seen and optimizer in self._clock.optimizers:
            self._seen.add(optimizer)
            with observing("an optimizer's parameters"):
                self._note_if_unwrapped(optimizer)

    def _note_if_unwrapped(self, optimizer: Optimizer) -> None:
        parameters = optimized(optimizer)
        trained = [p for p in parameters if p.grad is not None]
        if not trained or not all(map(torch_nn.is_whole_parameter, parameters)):
            return
        # A loop may make an optimizer for each batch, as to perturb its input.
        if len(self._unwrapped) >= (_MOST_MODELS if len(parameters) > 1 else 2):
            return
        if not _in_ddp_models().isdisjoint(map(id, parameters)):
            return
        if framework := trainers.training_alone(sys._getframe()):
            if dist.get_world_size() > 1:
                self._send(ReplicaSample(framework, "", (), without_ddp=True))
            return
        witness = min(reversed(trained), key=torch.numel)
        key = self._history.keys.setdefault(witness, self._objects.registry.key(optimizer))
        shapes = tuple(tuple(p.shape) for p in parameters)
        counts = self._clock.optimizers[optimizer]
        self._unwrapped.append(UnwrappedOptimizer(key, shapes, witness, self._issued(), counts))


def _in_ddp_models() -> set[int]:
    return {id(p) for model in model_records.live() for p in torch_nn.parameters_in(model.ddp)}
