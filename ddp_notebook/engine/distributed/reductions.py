"""Keeps DDP's all-reduces from meeting another collective.

Gloo could end a process, and NCCL would take the other's data for gradients. The reducer issues
them from C++, so a backward makes one claim for them all as it begins. Only if a peer has claimed
something else are the gradients watched, to see whether DDP really issues any.
"""

import contextlib
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from ddp_notebook._compat import patches, torch_ddp
from ddp_notebook.engine.distributed.collectives import OperationTracker
from ddp_notebook.engine.distributed.shapes import ShapeCheck
from ddp_notebook.training.model_records import DDPRecord, Model
from ddp_notebook.training.steps.listener import StepListener

_signatures = weakref.WeakKeyDictionary[DDPRecord, str]()


class PreparedReducers(StepListener):
    """A listener that knows which reducers expect gradients. After a failed forward, none does."""

    def __init__(self) -> None:
        self._reducers = weakref.WeakSet[Any]()
        patches.backward_preparation.wrap(self._prepare)

    def __contains__(self, model: DDPRecord) -> bool:
        ddp = model.reference()
        return ddp is not None and not model.replaced and ddp.reducer in self._reducers

    def on_forward(self, model: Model) -> None:
        if isinstance(model, DDPRecord) and torch.is_grad_enabled():
            self._reducers.discard(model.ddp.reducer)

    def _prepare(self, original: Any, reducer: Any, *args: Any, **kwargs: Any) -> None:
        original(reducer, *args, **kwargs)
        self._reducers.add(reducer)


class RebuildCheck(StepListener):
    """A listener that claims the broadcast with which a reducer once puts its buckets in order.

    Every forward asks for that rebuild. It is sure to come only after the first backward, or for a
    static graph the second. Make this after the other wrappers.
    """

    def __init__(
        self, shapes: ShapeCheck, tracker: OperationTracker, prepared: PreparedReducers
    ) -> None:
        self._shapes, self._tracker, self._prepared = shapes, tracker, prepared
        self._early: set[weakref.ref[DDPRecord]] = set()  # have run a forward before their rebuild
        self._backwards = weakref.WeakKeyDictionary[Any, int]()  # of each reducer
        self._due = weakref.WeakKeyDictionary[Any, weakref.ref[Any]]()  # each with its group
        self._rebuilt = weakref.WeakSet[Any]()  # a rank that has joined does not tell its wrapper
        patches.bucket_rebuild.wrap(self._rebuild)

    def on_forward(self, model: Model) -> None:
        if isinstance(model, DDPRecord) and torch.is_grad_enabled():
            if torch_ddp.buckets_are_final(ddp := model.ddp) or ddp.reducer in self._rebuilt:
                self._early.discard(weakref.ref(model))
            else:
                self._early.add(weakref.ref(model, self._early.discard))

    def around_backward(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (self._early and kwargs.get("accumulate_grad")):
            return backward(*args, **kwargs)
        early, reached = (each() for each in self._early.copy()), set[DDPRecord]()
        with contextlib.ExitStack() as hooks:
            for model in (each for each in early if each and each in self._prepared):
                trained = [each for each in model.parameters if each.requires_grad]
                for each in (*trained[:1], *trained[-1:]):
                    hooks.enter_context(each.register_hook(lambda _, m=model: reached.add(m)))
            result = backward(*args, **kwargs)
        # A checkpoint's inner backward may have counted a model already.
        for model in (each for each in reached if weakref.ref(each) in self._early):
            self._early.discard(weakref.ref(model))
            ddp = model.ddp
            count = self._backwards[ddp.reducer] = self._backwards.get(ddp.reducer, 0) + 1
            if count > ddp.static_graph:
                self._due[ddp.reducer] = weakref.ref(ddp.process_group)
        return result

    def _rebuild(self, original: Any, reducer: Any) -> Any:
        if self._due and (group := self._due.pop(reducer, lambda: None)()) is not None:
            issue, shapes = functools.partial(original, reducer), [("bucket order", ())]
            rebuilt = self._shapes.native_call(issue, group, "broadcast", shapes)
        else:  # under this frame, the stack would not show the wait of an unforeseen one
            with self._tracker.waiting_for(None):
                rebuilt = original(reducer)
        if rebuilt:
            self._rebuilt.add(reducer)
        return rebuilt


class ReductionCheck(StepListener):
    """A listener that claims the first all-reduce of each backward, in one job."""

    def __init__(self, shapes: ShapeCheck, prepared: PreparedReducers) -> None:
        self._shapes, self._prepared = shapes, prepared
        # By thread, the models whose forward has made their reducers expect gradients.
        self._expected = defaultdict[int, set[weakref.ref[DDPRecord]]](set)
        shapes.hooked.clear()

    def on_forward(self, model: Model) -> None:
        if (thread := self._shapes.caller()) in self._shapes.backwards:  # a checkpoint's second one
            return
        if isinstance(model, DDPRecord) and torch.is_grad_enabled():
            ddp, expected = model.ddp, self._expected[thread]
            # A hook, or the Python reducer, calls the group's methods, where that is checked.
            in_python = torch_ddp.hook_module(ddp) is not None or torch_ddp.uses_python_reducer(ddp)
            if in_python and torch_ddp.takes_uneven_inputs(ddp):
                self._shapes.hooked.discard(ddp.process_group)
            elif in_python:
                self._shapes.hooked.add(ddp.process_group)
            if ddp.require_backward_grad_sync and not in_python:
                expected.add(weakref.ref(model))
            else:
                expected.discard(weakref.ref(model))

    def around_backward(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        shapes, thread = self._shapes, self._shapes.caller()
        if thread in shapes.backwards or not kwargs.get("accumulate_grad"):
            return backward(*args, **kwargs)
        expected = self._expected[thread]
        hooks, ended, unreached = [], False, set(expected) if len(expected) > 1 else set()
        groups = shapes.backwards[thread] = {}
        try:
            hooks += [hook for each in expected & unreached for hook in _drop(each, unreached)]
            self._claim(expected, hooks)
            result = shapes.compare_with_failed_peers(functools.partial(backward, *args, **kwargs))
            ended = True
            return result
        finally:
            del shapes.backwards[thread]
            for hook in hooks:
                hook.remove()
            # To forget a model costs only a check.
            if shapes.end_backward(groups) or not ended or not all(groups.values()):
                expected.intersection_update(unreached if ended else ())
            groups.clear()  # a traceback keeps this frame, and a recovery would search for them

    def _claim(self, expected: set[weakref.ref[DDPRecord]], hooks: list[Any]) -> None:
        """Claim each group's next collective. Where a peer issues another, add to `hooks`."""
        by_group: dict[Any, list[DDPRecord]] = {}
        for reference in expected:
            if (model := reference()) and model in self._prepared:
                by_group.setdefault(model.ddp.process_group, []).append(model)
        for group, models in by_group.items():
            if not self._shapes.claim_backward(group, [(_signature(each), ()) for each in models]):
                hooks += [hook for model in models for hook in self._watch(model)]

    def _watch(self, model: DDPRecord) -> list[Any]:
        """Claim again just before the gradient after which DDP is sure to issue an all-reduce."""
        ddp, parameters = model.ddp, model.parameters
        if ddp.find_unused_parameters or ddp.static_graph:
            missing = 1
        else:
            with contextlib.suppress(RuntimeError):  # a sparse gradient has no bucket at first
                parameters = torch_ddp.reducer_buckets(ddp, parameters)[0]
            missing = len(parameters)
        arrived = set[int]()

        def note(position: int, _: torch.Tensor) -> None:
            if len(arrived) < missing:
                arrived.add(position)
                if len(arrived) == missing:
                    models = [(_signature(model), ())]
                    self._shapes.claim_backward(ddp.process_group, models, certain=True)

        return [
            parameter.register_hook(functools.partial(note, position))
            for position, parameter in enumerate(parameters)
            if parameter.requires_grad
        ]


def _drop(reference: weakref.ref[DDPRecord], unreached: set[Any]) -> list[Any]:
    """A hook that takes a model out of the set once the backward has come to it."""
    trained = [p for p in model.parameters if p.requires_grad] if (model := reference()) else []
    return [p.register_hook(lambda _: unreached.discard(reference)) for p in trained[-1:]]


def _signature(model: DDPRecord) -> str:
    """A text that is the same on all ranks, and differs between models whose buckets must."""
    if (text := _signatures.get(model)) is None:
        sizes = [each.numel() * each.element_size() for each in model.parameters]
        text = _signatures[model] = f"{len(sizes)} {sum(sizes)} {torch_ddp.bucket_caps(model.ddp)}"
    return text
