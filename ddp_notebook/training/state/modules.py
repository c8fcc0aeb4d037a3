"""The handler of modules: plain, compiled, sharded, or wrapped in DDP."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ddp_notebook._compat import torch_ddp, torch_nn
from ddp_notebook.training import model_records
from ddp_notebook.training.model_records import DDPRecord, managed
from ddp_notebook.training.state import declarations, nested, placeholders
from ddp_notebook.training.state.handler import Saved, State, StateHandler
from ddp_notebook.training.state.hooks import HookHandler
from ddp_notebook.training.wrapped_parameters import parameters_of
from ddp_notebook.training.wrapping import unwrap
from ddp_notebook.views.words import listed

_BUFFERS = ".buffers"  # no tensor has this name


class NamedTensorsHandler(StateHandler):
    """An object whose fields are tensors with fixed names and shapes."""

    def read(self, *, shared_only: bool) -> State:
        return {name: each.detach() for name, each in self._named(shared_only).items()}

    def check(self, state: State) -> None:
        own = self._named(shared_only=False)
        sent = ((name, nested.contents(t)) for name, t in state.items() if t is not nested.LEFT)
        fits = all(name in own and own[name].shape == tensor.shape for name, tensor in sent)
        if len(own) != len(state) or not fits:
            raise self._misfit()

    def write(self, state: State) -> None:
        own = self._named(shared_only=False)
        for name, tensor in state.items():
            if tensor is not nested.LEFT:
                nested.copy_into(own[name], tensor)

    def _named(self, shared_only: bool) -> Mapping[Any, torch.Tensor]:
        raise NotImplementedError


class ModuleHandler(NamedTensorsHandler):
    """A module. Its fields are its tensors, under the names that they have without wrappers."""

    stored_as = "model"

    @classmethod
    def accepts(cls, value: Any) -> bool:
        return issubclass(type(value), torch.nn.Module) and torch_nn.children(value) is not None

    @functools.cached_property
    def kind(self) -> str:
        if self.is_ddp:
            return "model"
        return "sharded" if any(map(torch_nn.is_shard, self.tensors())) else "module"

    @property
    def is_ddp(self) -> bool:
        return isinstance(torch_nn.uncompiled(self.value), DistributedDataParallel)

    @functools.cached_property
    def record(self) -> DDPRecord | None:
        """The record of the DDP wrapper that it is, or is directly inside."""
        outer = torch_nn.uncompiled(self.value)
        return model_records.of_any(outer) if self.is_ddp else model_records.find(outer)

    @property
    def description(self) -> str:
        inner = type(unwrap(self.value)).__name__
        return f"a {inner} model" if self.is_ddp else super().description

    @functools.cached_property
    def may_refuse(self) -> bool:
        own_code = any(map(torch_nn.has_own_loading, torch_nn.submodules([unwrap(self.value)])))
        return own_code or not all(map(_is_writable, self.tensors()))

    def tensors(self) -> Iterable[Any]:
        return torch_nn.tensors_of([self.value])

    def read_buffers(self) -> State:
        """One more field for `write`, for a rank whose buffers may hold garbage."""
        return {_BUFFERS: {name: each.detach() for name, each in self._buffers().items()}}

    def check(self, state: State) -> None:
        super().check({name: each for name, each in state.items() if name != _BUFFERS})

    def write(self, state: State) -> None:
        """Of the buffers, take those that DDP keeps equal, and any that are not finite here."""
        super().write({name: each for name, each in state.items() if name != _BUFFERS})
        sent = state.get(_BUFFERS, {})
        ddp = self.record.ddp if self.record else None
        shared = set(map(id, ddp.modules_buffers)) if ddp and ddp.broadcast_buffers else set()
        for name, own in self._buffers().items() if sent else ():
            if name not in sent or (theirs := nested.contents(sent[name])).shape != own.shape:
                continue
            if id(own) in shared or (theirs.isfinite().all() and not own.isfinite().all()):
                nested.copy_into(own, sent[name])

    def _buffers(self) -> dict[str, torch.Tensor]:
        named, shared = unwrap(self.value).named_buffers(), not_private()
        dense = ((name, each) for name, each in named if nested.storage_of(each) and shared(each))
        return {torch_nn.plain_name(name): each for name, each in dense if _is_writable(each)}

    @contextlib.contextmanager
    def kept(self, seen: set[int]) -> Iterator[None]:
        """Keep train modes and cleared gradients, and what torch's layers update in forward.

        Those buffers stay changed if the weights are changed too, as by a load.
        """
        modules = [each for each in torch_nn.submodules([self.value]) if id(each) not in seen]
        seen.update(map(id, modules))
        modes = [(module, module.training) for module in modules]
        parameters = [t for t in torch_nn.tensors_of(modules) if isinstance(t, torch.nn.Parameter)]
        without_gradient = [each for each in parameters if each.grad is None]
        writes = list(map(torch_nn.write_count, parameters))
        local = [torch_nn.local_part(p.grad) for p in parameters if p.grad is not None]
        zeroed = [grad for grad in local if not grad.is_sparse and not grad.any()]
        buffers = (b for m in modules if is_torchs(m) for b in m.buffers(recurse=False))
        statistics = [(b, b.clone()) for b in buffers if not torch.nn.parameter.is_lazy(b)]
        try:
            yield
        finally:
            for module, training in modes:
                module.training = training
            for parameter in without_gradient:
                parameter.grad = None
            for grad in zeroed:
                grad.detach().zero_()
            if writes == list(map(torch_nn.write_count, parameters)):
                for buffer, before in statistics:
                    buffer.data.copy_(before)

    def parameter_names(self) -> dict[int, str]:
        """Its parameters' names in a checkpoint, by id."""
        named = unwrap(self.value).named_parameters(self.name)
        return {id(parameter): torch_nn.plain_name(key) for key, parameter in named}

    def averaged(self) -> set[int]:
        """The addresses of the parameters that DDP keeps equal on all ranks."""
        ddp = self.record.ddp if self.record else None
        if ddp is None or dist.get_world_size(ddp.process_group) < dist.get_world_size():
            return set()
        stored = filter(placeholders.is_stored_apart, parameters_of(ddp).values())
        return {parameter.data_ptr() for parameter in stored}

    def settle_buckets(self) -> None:
        """Have DDP choose its final buckets now. This is a collective."""
        if self.record and self.buckets_matter:
            torch_ddp.rebuild_buckets(self.record.ddp)

    def saved(self, names: Mapping[int, str]) -> Saved:
        record = self.record if self.buckets_matter else None
        buckets = record and (record.rebuilt_layout() or record.layout)
        saved = {"state": self._plain_state, "buckets": buckets}
        return saved | ({"hook": self._hook.saved(names)} if self._hook else {})

    def places(self, saved: Saved) -> dict[str, torch.Tensor]:
        """Not those under a module whose own code gets them: it may change one before it reads."""
        named = unwrap(self.value).named_modules(prefix=self.name, remove_duplicate=False)
        own = tuple(
            f"{torch_nn.plain_name(path)}."
            for path, module in (named if self.may_refuse else ())
            if torch_nn.has_own_loading(module, with_tensors=True)
        )
        return {
            path: tensor
            for path, tensor in self._fixed_tensors.items()
            if placeholders.is_stored_apart(tensor)
            and _is_writable(tensor)
            and not path.startswith(own)
        }

    def templates(self, saved: Saved) -> Mapping[str, torch.Tensor]:
        return self._fixed_tensors

    @functools.cached_property
    def _fixed_tensors(self) -> dict[str, torch.Tensor]:
        found = placeholders.leaves(self._plain_state, self.name, torch.is_tensor)
        lazy, inner = torch.nn.parameter.is_lazy, unwrap(self.value)
        # Extra state, and the buffers of a module that loads in its own way, may change shape.
        fixed = {name for name, _ in inner.named_parameters(remove_duplicate=False)}
        if len(fixed) < len(found) or self.may_refuse:
            for prefix, module in inner.named_modules(remove_duplicate=False):
                if torch_nn.loads_as_usual(module):
                    fixed.update(name for name, _ in module.named_buffers(prefix, recurse=False))
        keys = (f"{self.name}.{torch_nn.plain_name(name)}" for name in fixed)
        sharded = {key: each for key, each in found.items() if torch_nn.is_dtensor(each)}
        return sharded | {key: found[key] for key in keys if key in found and not lazy(found[key])}

    def choose(
        self, own: Saved, everyones: Callable[[], list[Saved]], names: Mapping[int, str]
    ) -> Saved:
        ours, theirs = self._plain_state, own["state"]
        problems = []
        if lacking := [key for key in ours if key not in theirs]:
            problems.append(f"it lacks {listed(lacking)}")
        if extra := [key for key in theirs if key not in ours]:
            problems.append(f"it has {listed(extra)}, and the model does not")
        if problems:
            raise ValueError(
                f"The checkpoint does not fit {self.name}: {'; '.join(problems)}. Build the model "
                "as it was when it was saved."
            )
        return own

    def assign(self, saved: Saved) -> None:
        state = copy.copy(self._state_dict)  # which has the modules' versions
        state.update({key: saved["state"][torch_nn.plain_name(key)] for key in state})
        unwrap(self.value).load_state_dict(state)
        record, layout = self.record, saved["buckets"] or [[]]
        positions = sorted(position for bucket in layout for position in bucket)
        if record and positions == list(range(len(record.parameters))):
            record.layout = layout
            record.renew_reducer()
        if record and self._hook and self._hook.fits(saved.get("hook")):
            self._hook.assign(saved["hook"], record.parameters[0].device)

    def inexact(self, saved: Saved) -> str:
        if "hook" not in saved or not self.record:
            return ""
        if not (self._hook and self._hook.fits(saved["hook"])):
            return (
                f"{self.name} had a communication hook with a {saved['hook']['class']}, whose "
                "state is not restored. To have it, register that hook and load again."
            )
        return self._hook.inexact(saved["hook"])

    @functools.cached_property
    def _hook(self) -> HookHandler | None:
        return HookHandler.of(self.record.ddp) if self.record else None

    @property
    def buckets_matter(self) -> bool:
        """Whether results depend on where a gradient lies in its bucket.

        That decides the order in which three or more are summed, and a hook may keep state for it.
        """
        return dist.get_world_size() > 2 or self._hook is not None

    @functools.cached_property
    def _state_dict(self) -> Any:
        return unwrap(self.value).state_dict()

    @functools.cached_property
    def _plain_state(self) -> dict[str, Any]:
        return {torch_nn.plain_name(key): each for key, each in self._state_dict.items()}

    def _named(self, shared_only: bool) -> Mapping[Any, torch.Tensor]:
        if self.kind == "sharded":
            return {}
        if self.record:
            return managed(self.record)
        tensors: dict[str, torch.Tensor] = dict(self.value.named_parameters())
        if shared_only and not self.tracked:  # an average's count of updates goes with its weights
            own = self.value.named_buffers(recurse=False)
            tensors |= {name: t for name, t in own if not t.ndim and not t.is_floating_point()}
        else:
            tensors |= self.value.state_dict(keep_vars=True)
            tensors |= (
                self.value.named_buffers() if self.tracked else ()
            )  # those that are not saved
        shared = not_private()
        return {torch_nn.plain_name(name): t for name, t in tensors.items() if shared(t)}


def _is_writable(tensor: Any) -> bool:
    """False for what `load_state_dict` cannot copy into: an inference tensor or an expanded one."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return True
    if 0 in (strides := tensor.stride()):
        return all(stride or n < 2 for n, stride in zip(tensor.shape, strides, strict=True))
    return not tensor.is_inference()


def live_models() -> dict[DDPRecord, DistributedDataParallel]:
    """The DDP models in use, by their records. None is collected while the result is held."""
    return {each: ddp for each in model_records.live() if (ddp := each.reference()) is not None}


def not_private() -> Callable[[torch.Tensor], bool]:
    """A test for the tensors that are neither shards, nor ignored by DDP, nor a rank's own."""
    private = set(declarations.per_rank_objects())
    for ddp in live_models().values():
        named = ddp.module.named_parameters() if ddp.parameters_to_ignore else ()
        private.update(id(p) for name, p in named if name in ddp.parameters_to_ignore)
    return lambda t: type(t) in (torch.Tensor, torch.nn.Parameter) and id(t) not in private


def is_torchs(module: torch.nn.Module) -> bool:
    """Whether it is a layer of torch's, whose buffers nothing but its forward updates."""
    return isinstance(module, torch_nn.NORM_LAYERS) or type(module).__module__.startswith("torch.")
