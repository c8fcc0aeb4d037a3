"""Tells what a node of Dynamo's graph does apart from returning a value."""

import functools
import inspect
import operator
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from ddp_notebook._compat import fx_values

_TRANSPARENT = ("torch", "_operator", "builtins", "math", "einops", "None", "")
_AUGMENTED = "add and floordiv lshift mod mul or pow rshift sub truediv xor".split()  # noqa: SIM905
_WRITING_OPERATORS = {operator.setitem, *(getattr(operator, f"i{name}") for name in _AUGMENTED)}
_WRITING_METHODS = {"__setitem__", *(f"__i{name}__" for name in _AUGMENTED)}
_HARMLESS = ("_backend_from_string", "_log_api_usage_once", "lazy_load_decompositions")
# These depend on more of their argument than its values and strides.
_NEED_THE_ORIGINAL = ("as_strided", "as_strided_scatter", "storage_offset", "wait_tensor")


def name_of(node: fx.Node) -> str:
    """The called function's or method's name, without an operator's overload."""
    if node.op not in ("call_function", "call_method"):
        return ""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def first_argument(node: fx.Node) -> Any:
    return node.args[0] if node.args else node.kwargs.get("input")


def works_in_place(node: fx.Node) -> bool:
    """Whether it changes its first argument, as `x.add_(y)`, `x += y` and `x[0] = y` do."""
    name, target = name_of(node), node.target
    if not name or is_opaque(node):
        return False
    if target in _WRITING_OPERATORS or name in _WRITING_METHODS:
        return True
    if isinstance(target, types.FunctionType) and (place := _inplace_position(target)):
        return bool(node.args[place] if place < len(node.args) else node.kwargs.get("inplace"))
    is_operator = getattr(target, "__module__", None) == "_operator"  # such as `and_`
    return name.endswith("_") and not name.endswith("__") and not is_operator


def written_by(node: fx.Node) -> list[torch.Tensor]:
    """The example tensors whose memory it may write to."""
    if works_in_place(node):
        return _tensors_of(first_argument(node))
    arguments = (node.args, tuple(node.kwargs.values()))
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        if "mutation" in name_of(node):  # a Triton kernel
            return _tensors_of(arguments)
        inside = (each for body in _bodies(node) for each in body.graph.nodes)
        return [tensor for each in inside for tensor in written_by(each)]
    if is_opaque(node):
        mutable = any(each._schema.is_mutable for each in _overloads(node.target))
        return [t for t in _tensors_of(arguments) if mutable or t.is_inference() or t._version]
    name, values = name_of(node), (*node.args, *node.kwargs.values())
    if name.endswith(("batch_norm", "instance_norm")) and any(each is True for each in values):
        return [t for t in _tensors_of(values[1:]) if not t.requires_grad]  # running statistics
    if name in ("embedding", "embedding_bag") and isinstance(node.target, types.FunctionType):
        given = inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments
        return _tensors_of(given["weight"]) if given.get("max_norm") is not None else []
    return _tensors_of(node.kwargs.get("out"))


def changes_metadata(node: fx.Node) -> bool:
    """Whether it changes a tensor's shape or gradient history in place, as `x.squeeze_()` does."""
    return works_in_place(node) and _is_inplace_view(name_of(node))


def needs_the_original(node: fx.Node) -> bool:
    """Whether a copy of its first argument would not do."""
    return name_of(node) in _NEED_THE_ORIGINAL or changes_metadata(node)


def changes_history(node: fx.Node) -> bool:
    """Whether it changes if a tensor needs a gradient. Example values show only the end state."""
    return name_of(node) in ("detach_", "requires_grad_")


def runs_backward(node: fx.Node) -> bool:
    """Whether it differentiates through the operations before it."""
    return node.target is torch.autograd.grad


def changes_global_state(node: fx.Node) -> bool:
    """Whether it is a call that begins or ends a context, such as `no_grad`, autocast or `vmap`."""
    if node.op != "call_function" or name_of(node) in _HARMLESS:
        return False
    value = fx_values.value_of(node)
    if fx_values.tensors_in(value) or isinstance(value, fx_values.SCALARS):
        return False
    is_check = name_of(node).startswith(("_check", "_assert", "sym_constrain"))
    return not is_check and not _tensors_of((node.args, tuple(node.kwargs.values())))


def exit_of_autocast(node: fx.Node) -> fx.Node | None:
    """If it enters autocast, the node that leaves it."""
    if node.target is not torch.amp._enter_autocast:
        return None
    return next((user for user in node.users if user.target is torch.amp._exit_autocast), None)


def change_of_nesting(node: fx.Node) -> int:
    """1 if it enters a transform such as `vmap`, -1 if it leaves one, and otherwise 0."""
    name = name_of(node)
    return name.endswith("_increment_nesting") - name.endswith("_decrement_nesting")


def setting_of(node: fx.Node) -> str | None:
    """If it sets grad mode or the attention backends, its arguments as text."""
    if name_of(node) not in ("_set_grad_enabled", "_sdpa_kernel"):
        return None
    return repr(fx.map_arg(node.args, lambda each: each.args))


def sets_grad_mode(node: fx.Node) -> bool:
    return node.target is torch._C._set_grad_enabled


def is_opaque(node: fx.Node) -> bool:
    """Whether it calls a custom operator, or a user's function that Dynamo has not looked into."""
    if node.op != "call_function":
        return False
    if _overloads(node.target):
        return not str(node.target).startswith(("aten.", "prims.", "_c10d_functional."))
    return str(getattr(node.target, "__module__", "")).partition(".")[0] not in _TRANSPARENT


def may_have_own_backward(node: fx.Node) -> bool:
    """Whether it may hide an `autograd.Function`."""
    return isinstance(node.target, torch._ops.HigherOrderOperator) or is_opaque(node)


def opaque_calls(gm: fx.GraphModule) -> list[Any]:
    """What the opaque nodes call, in the graph and in its subgraphs."""
    graphs = (each.graph for each in gm.modules() if isinstance(each, fx.GraphModule))
    return [node.target for graph in graphs for node in graph.nodes if is_opaque(node)]


def is_operator(target: Any) -> bool:
    """Whether it is registered with torch, so that compiled code calls it each time it runs."""
    return bool(_overloads(target))


def _overloads(target: Any) -> list[Any]:
    if isinstance(target, torch._ops.OpOverloadPacket):
        return [getattr(target, name) for name in target.overloads()]
    return [target] if isinstance(target, torch._ops.OpOverload) else []


def _bodies(node: fx.Node) -> Iterator[fx.GraphModule]:
    for each in node.all_input_nodes:
        if each.op == "get_attr":
            body = operator.attrgetter(str(each.target))(each.graph.owning_module)
            if isinstance(body, fx.GraphModule):
                yield body


def _tensors_of(argument: Any) -> list[torch.Tensor]:
    values: list[Any] = []
    fx.map_arg(argument, lambda node: values.append(fx_values.value_of(node)))
    return fx_values.tensors_in(values)


@functools.lru_cache(maxsize=1024)
def _inplace_position(function: types.FunctionType) -> int | None:
    names = list(inspect.signature(function).parameters)
    return names.index("inplace") if "inplace" in names else None


@functools.cache
def _is_inplace_view(name: str) -> bool:
    overloads = _overloads(getattr(torch.ops.aten, name, None))
    return name == "requires_grad_" or any(torch.Tag.inplace_view in o.tags for o in overloads)
