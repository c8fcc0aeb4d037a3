"""Adapters for the private parts of modules, tensors, schedulers and gradient scalers."""

import contextlib
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, cast

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ddp_notebook._compat import torch_storage

__all__ = ["tree_leaves", "tree_map_only"]

LazyClass = Literal[
    "DeviceMesh",
    "FullyShardedDataParallel",
    "PowerSGDState",
    "ZeroRedundancyOptimizer",
    "_BaseDataLoaderIter",
]
CUDNN_LAYERS = (torch.nn.modules.conv._ConvNd, torch.nn.RNNBase)

NORM_LAYERS = torch.nn.modules.batchnorm._NormBase  # which keep running statistics
BATCH_NORMS = torch.nn.modules.batchnorm._BatchNorm
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def uncompiled(module: Any) -> Any:
    while issubclass(type(module), torch.nn.Module) and "_orig_mod" in (children(module) or ()):
        module = module._modules["_orig_mod"]
    return module


def uncompiled_function(function: Any) -> Any:
    while type(function) is types.FunctionType and "get_compiler_config" in vars(function):
        function = vars(function)["_torchdynamo_orig_callable"]
    return function


def plain_name(name: str) -> str:
    """A parameter's name without the levels that `torch.compile` adds."""
    if "_orig_mod" not in name:
        return name
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def is_instance(value: Any, name: LazyClass) -> bool:
    """`isinstance`, for a class of torch's that is private or slow to import."""
    return any(kind.__name__ == name for kind in type(value).__mro__)


def is_shard(parameter: torch.Tensor) -> bool:
    return type(parameter).__name__ in ("DTensor", "FlatParameter", "ShardedTensor")


def is_dtensor(value: Any) -> bool:
    return type(value).__name__ == "DTensor"


def is_whole_parameter(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary parameter, and no shard of one, as the first FSDP's are."""
    return type(tensor) is torch.nn.Parameter and not hasattr(tensor, "_fsdp_flattened")


def global_hook_count() -> int:
    """How many forward hooks are registered for all modules."""
    module = torch.nn.modules.module
    return len(module._global_forward_hooks) + len(module._global_forward_pre_hooks)


def local_part(tensor: Any) -> Any:
    """This rank's part of a DTensor, which can be read with no collective; else the tensor."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


def plain_parts(tensor: Any) -> list[torch.Tensor] | None:
    """The ordinary tensors that hold a tensor's values, as a DTensor's shard does, if any do."""
    if hasattr(type(tensor), "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        parts = [plain_parts(each) for each in inner if isinstance(each, torch.Tensor)]
        return None if None in parts else [each for part in parts for each in part or ()]
    if torch.nn.parameter.is_lazy(tensor):
        return []
    own_dispatch = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    plain = not own_dispatch and tensor.layout == torch.strided and torch._C._has_storage(tensor)
    return [tensor] if plain and torch_storage.is_readable(tensor) else None


def sparse_parts(tensor: Any) -> tuple[list[torch.Tensor], Callable[[], torch.Tensor]] | None:
    """A sparse tensor's present indices and values, and a function that makes one of them."""
    tensor, keywords = tensor.detach(), {"size": tensor.shape, "check_invariants": False}
    make: Callable[..., torch.Tensor] = torch.sparse_compressed_tensor
    if tensor.layout == torch.sparse_coo:
        make, parts = torch.sparse_coo_tensor, [tensor._indices(), tensor._values()]
        keywords["is_coalesced"] = tensor.is_coalesced()
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    else:
        return None
    keywords |= {"device": tensor.device} | ({} if tensor.is_sparse else {"layout": tensor.layout})
    parts = [each.detach() for each in parts]  # an operation in place may resize the originals
    return parts, lambda: make(*(each.detach() for each in parts), **keywords)


def tensor_hooks(tensor: torch.Tensor) -> dict[str, dict[int, Any]]:
    """The dicts, by kind, from which autograd reads a tensor's hooks. Handles refer to them."""
    return {kind: hooks for kind in _TENSOR_HOOKS if (hooks := getattr(tensor, kind)) is not None}


def set_tensor_hooks(tensor: torch.Tensor, hooks: Mapping[str, dict[int, Any]]) -> None:
    """Give a tensor that has no hooks those that `tensor_hooks` gave."""
    for kind, own in hooks.items():
        setattr(tensor, kind, own)


def is_torchs(tensor: torch.Tensor, attribute: str) -> bool:
    """Whether an attribute of a tensor is a note of Dynamo's or FSDP's."""
    return attribute.startswith(("_dynamo", "_fsdp")) or type(tensor).__name__ == "FlatParameter"


def is_overwritten(value: Any) -> bool:
    """Whether it is an ordinary tensor whose values are gone, as a CUDA graph's old output is."""
    dense = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return dense and not torch_storage.is_readable(value)


def allow_on_lazy_parameters(method: Any) -> None:
    """Let a wrapper of a tensor's method be called on a lazy parameter, as the original may be."""
    vars(torch.nn.parameter)["UninitializedTensorMixin"]._allowed_methods.append(method)


def submodules(roots: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
    """These modules and all that are inside them. It runs none of their code."""
    modules = list(roots)
    seen = set(map(id, modules))
    for each in modules:  # it grows
        inner = [m for m in (children(each) or {}).values() if m is not None]
        modules += [child for child in inner if id(child) not in seen]
        seen.update(map(id, inner))
    return modules


def loads_as_usual(module: torch.nn.Module) -> bool:
    """Whether `load_state_dict` only copies into a module's buffers. Some resize them."""
    usual = (kind._load_from_state_dict for kind in (torch.nn.Module, NORM_LAYERS))
    return type(module)._load_from_state_dict in usual


def has_own_loading(module: torch.nn.Module, *, with_tensors: bool = False) -> bool:
    """Whether loading a module's own state runs code that is not torch's.

    `with_tensors` counts only code that is given the loaded tensors, and those of its submodules.
    """
    kind, hooks = type(module), ["_load_state_dict_pre_hooks"]
    methods: list[Any] = [kind.load_state_dict, kind._load_from_state_dict]
    if not with_tensors:
        hooks.append("_load_state_dict_post_hooks")
        methods.append(kind.set_extra_state)
    hooked = [getattr(h, "hook", h) for name in hooks for h in vars(module).get(name, {}).values()]
    homes = (getattr(each, "__module__", None) or "" for each in (*methods, *hooked))
    return not all(home.startswith("torch.") for home in homes)


def is_state_dict(value: dict[Any, Any]) -> bool:
    """Whether a module's `state_dict` has returned this."""
    return "_metadata" in getattr(value, "__dict__", ())


def optimizer_has_own_loading(optimizer: torch.optim.Optimizer) -> bool:
    """Whether loading an optimizer's state runs code that is not torch's."""
    hooks = (f"_optimizer_load_state_dict_{when}_hooks" for when in ("pre", "post"))
    methods = (type(optimizer).load_state_dict, type(optimizer).__setstate__)
    torchs = all(each.__module__.startswith("torch.") for each in methods)
    return not torchs or any(map(vars(optimizer).get, hooks))


def own_parameters(module: torch.nn.Module) -> list[torch.Tensor]:
    """A module's parameters, without its submodules'. It runs none of the module's code."""
    return [p for p in vars(module).get("_parameters", {}).values() if p is not None]


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    """The dict in which a module keeps its buffers. A scripted module has none."""
    found = vars(module).get("_buffers")
    return found if isinstance(found, dict) else {}


def parameters_in(module: torch.nn.Module) -> list[torch.Tensor]:
    """A module's parameters, each once. It runs none of the module's code."""
    return list({id(p): p for each in submodules([module]) for p in own_parameters(each)}.values())


def tensors_of(roots: Iterable[torch.nn.Module]) -> list[Any]:
    """The parameters and buffers of modules and their submodules. It runs none of their code."""
    held = (
        vars(m).get(kind, {}) for m in submodules(roots) for kind in ("_parameters", "_buffers")
    )
    return [tensor for each in held for tensor in each.values()]


def step_without_hooks(optimizer: torch.optim.Optimizer) -> None:
    """Take an optimizer's step, and call neither its own hooks nor the global ones."""
    module = sys.modules["torch.optim.optimizer"]
    places = [(vars(module), f"_global_optimizer_{when}_hooks") for when in ("pre", "post")]
    places += [(vars(optimizer), f"_optimizer_step_{when}_hooks") for when in ("pre", "post")]
    with contextlib.ExitStack() as stack:
        for table, name in places:
            stack.callback(table.__setitem__, name, table[name])
            table[name] = {}
        optimizer.step()


def unscaled(scaler: Any, optimizer: Any) -> bool:
    """Whether a GradScaler is in the middle of a step of this optimizer."""
    return id(optimizer) in getattr(scaler, "_per_optimizer_states", ())


def reset_scaler(scaler: Any) -> None:
    """Make a GradScaler forget a step that was unscaled but never updated."""
    getattr(scaler, "_per_optimizer_states", {}).clear()


def children(module: Any) -> dict[str, Any] | None:
    """A module's direct submodules by name, or None if its constructor has not run."""
    return cast("dict[str, Any] | None", vars(module).get("_modules"))


def write_count(tensor: torch.Tensor) -> int:
    """How often a tensor has been changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def inner_objects(value: Any) -> Any:
    """ZeRO's optimizer for its own shard, or the schedulers in a sequential or chained one."""
    if issubclass(type(value), torch.optim.Optimizer):
        return [vars(value).get("optim")]
    is_scheduler = issubclass(type(value), torch.optim.lr_scheduler.LRScheduler)
    return vars(value).get("_schedulers", ()) if is_scheduler else ()


def spin_gpu(cycles: int) -> None:
    """Queue a kernel that keeps the current CUDA stream busy for this many clock cycles."""
    torch.cuda._sleep(cycles)


def is_forked_after_cuda() -> bool:
    """Whether this process cannot use CUDA, because it was forked from one that had."""
    return bool(torch.cuda._is_in_bad_fork())


class RefusingCollectives(TorchDispatchMode):
    """Within it a collective raises, instead of waiting for ranks that will not make it."""

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError(f"{func} is a collective")
        return func(*args, **(kwargs or {}))
