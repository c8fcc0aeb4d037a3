"""Takes a few checksums while a cell trains, from which the notebook finds two silent mistakes.

A model's batches are sampled after optimizer steps 1, 2, 4, 8 and so on. Nothing waits for the
device until the cell has ended.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from ddp_notebook._compat import c10d, patches, torch_frames, torch_nn
from ddp_notebook._compat.patching import attributes_kept, never_compile
from ddp_notebook.engine.ipython.variables import Variables, kind_of
from ddp_notebook.engine.recovery.objects import TrainingObjects, optimized
from ddp_notebook.engine.recovery.progress import ProgressTracker
from ddp_notebook.logs import observing
from ddp_notebook.records.replicas import Batches, Samples, Unwrapped
from ddp_notebook.training import cuda_graphs, model_records
from ddp_notebook.training.model_records import DDPRecord
from ddp_notebook.training.state.checksums import Checksum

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
    steps: int = 0


@dataclass(eq=False)
class MistakeDetector:
    """Hooks on DDP's forward, on backward and on optimizers. `issued` counts all collectives."""

    _variables: Variables
    _objects: TrainingObjects
    _tracker: ProgressTracker
    _issued: Callable[[], int]
    _keys: Any = field(default_factory=WeakIdKeyDictionary)  # by witness, the same in every job

    def __post_init__(self) -> None:
        self.begin_job()
        model_records.before_forward.append(self._before_forward)
        patches.backward.wrap(self._backward)
        register_optimizer_step_post_hook(self._after_step)

    def begin_job(self) -> None:
        self._batches: WeakKeyDictionary[DDPRecord, dict[int, _Sample]] = WeakKeyDictionary()
        self._awaiting_loss: list[_Sample] = []
        self._by_optimizer: WeakKeyDictionary[Optimizer, UnwrappedOptimizer | None] = (
            WeakKeyDictionary()
        )
        self._lone: list[UnwrappedOptimizer] = []

    def job_kept(self) -> AbstractContextManager[None]:
        """Other jobs may run within the block, and then this one goes on."""
        return attributes_kept(self, "_batches", "_awaiting_loss", "_by_optimizer", "_lone")

    def take(self) -> Samples:
        """What the job has sampled. This waits for the device."""
        found = Samples()
        with observing("the batches"):
            for watched, samples in self._batches.items():
                steps = self._tracker.progress[watched].steps
                if stepped := [each for before, each in samples.items() if before < steps]:
                    found.batches[self._objects.key(watched)] = self._summary(watched, stepped)
            wrapped = _in_ddp_models() if self._lone else set()
            for lone in self._lone:
                if lone.steps < _FEWEST_STEPS or id(lone.witness) in wrapped:
                    continue
                if (name := self._name_of_owner(lone.witness)) or len(lone.shapes) > 1:
                    found.unwrapped[lone.key] = Unwrapped(
                        name,
                        lone.shapes,
                        int(Checksum(lone.witness)),
                        communicated=self._issued() != lone.collectives,
                    )
        self.begin_job()
        return found

    def _summary(self, watched: DDPRecord, samples: list[_Sample]) -> Batches:
        layers = [m for m in torch_nn.submodules([watched.ddp]) if "Dropout" in type(m).__name__]
        return Batches(
            self._variables.name_of(watched) or f"a {type(watched.ddp.module).__name__} model",
            c10d.members(watched.ddp.process_group),
            tuple(int(each.inputs) for each in samples),
            tuple(None if each.loss is None else int(each.loss) for each in samples),
            has_dropout=any(vars(layer).get("p") for layer in layers),
        )

    def _name_of_owner(self, parameter: torch.Tensor) -> str:
        modules = {p: m for p, m in self._variables.trainers().items() if kind_of(m) == "module"}
        own = {path: torch_nn.parameters_in(module) for path, module in modules.items()}
        owners = [path for path in own if any(p is parameter for p in own[path])]
        return max(owners, key=lambda path: len(own[path]), default="")

    def _before_forward(self, watched: DDPRecord) -> None:
        progress = self._tracker.progress.get(watched)
        steps = progress.steps if progress else 0
        if steps.bit_count() != 1 or not torch.is_grad_enabled() or cuda_graphs.capturing():
            return
        with observing("a model's inputs"):
            if steps not in (samples := self._batches.setdefault(watched, {})):
                inputs = torch_frames.ddp_inputs(sys._getframe())
                if inputs is not None:
                    samples[steps] = _Sample(Checksum(inputs))
                    self._awaiting_loss.append(samples[steps])

    def _backward(self, original: Any, roots: Any, *args: Any, **kwargs: Any) -> Any:
        if self._awaiting_loss and kwargs.get("accumulate_grad"):  # and not `autograd.grad`
            with observing("a loss"):
                loss = Checksum(roots)
                while self._awaiting_loss:
                    self._awaiting_loss.pop().loss = loss
        return original(roots, *args, **kwargs)

    @never_compile
    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling() or optimizer in self._tracker.of_ddp:
            return
        if optimizer not in self._by_optimizer:
            self._by_optimizer[optimizer] = None
            with observing("an optimizer's parameters"):
                self._by_optimizer[optimizer] = self._as_lone(optimizer)
        if lone := self._by_optimizer[optimizer]:
            lone.steps += 1

    def _as_lone(self, optimizer: Optimizer) -> UnwrappedOptimizer | None:
        parameters = optimized(optimizer)
        trained = [p for p in parameters if p.grad is not None]
        if not trained or not all(map(torch_nn.is_whole_parameter, parameters)):
            return None
        # A loop may make an optimizer for each batch, as to perturb its input.
        if len(self._lone) >= (_MOST_MODELS if len(parameters) > 1 else 2):
            return None
        if not _in_ddp_models().isdisjoint(map(id, parameters)):
            return None
        witness = min(reversed(trained), key=torch.numel)
        key = self._keys.setdefault(witness, self._objects.registry.key(optimizer))
        shapes = tuple(tuple(p.shape) for p in parameters)
        self._lone.append(UnwrappedOptimizer(key, shapes, witness, self._issued()))
        return self._lone[-1]


def _in_ddp_models() -> set[int]:
    return {id(p) for watched in model_records.live() for p in torch_nn.parameters_in(watched.ddp)}
