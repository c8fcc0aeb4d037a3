"""Reads the example values of Dynamo's nodes: fake tensors and symbolic numbers.

Nothing here adds a guard to the graph.
"""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import fx

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
SCALARS = (*SYMBOLIC, int, float, torch.Size)


def value_of(node: fx.Node) -> Any:
    """A node's example value, or None if it has none. A tensor is as the graph's end leaves it."""
    return node.meta.get("example_value", node.meta.get("val"))


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def is_plain(value: Any) -> bool:
    """Whether it is an ordinary dense tensor, which its sizes, strides and dtype describe."""
    return (
        isinstance(value, torch.Tensor)
        and type(value) in (torch._subclasses.FakeTensor, torch.Tensor)
        and value.layout == torch.strided
        and not torch._C._functorch.is_functorch_wrapped_tensor(value)
        and not (value.is_nested or value.is_conj() or value.is_neg() or value.is_quantized)
    )


def may_carry_gradient(value: Any) -> bool:
    """Inside torch.func a tensor may carry one, and not say so."""
    return any(tensor.requires_grad or not is_plain(tensor) for tensor in tensors_in(value))


def storage_of(tensor: torch.Tensor) -> int:
    """A number that tensors have in common if they share memory."""
    return int(tensor.untyped_storage()._cdata) if is_plain(tensor) else id(tensor)


def fills_storage(tensor: torch.Tensor) -> bool:
    """Whether it has all of its memory, and no element twice, so that a clone is laid out alike."""
    if not is_plain(tensor):
        return False
    sizes, held = [*map(_hint, tensor.shape)], _hint(tensor.untyped_storage().nbytes())
    return None not in sizes and math.prod(sizes) * tensor.element_size() == held


def symbols_in(value: Any) -> list[Any]:
    """The sympy symbols in a number, a size, or a plain tensor's sizes and strides."""
    if is_plain(value):
        value = (*value.shape, *value.stride())
    numbers = value if isinstance(value, tuple) else (value,)
    found = (each.node.expr.free_symbols for each in numbers if isinstance(each, SYMBOLIC))
    return sorted(set().union(*found), key=str)


def symbol_of(value: Any) -> Any:
    """The symbol that this number is, if it is one whose value is known while compiling."""
    if isinstance(value, SYMBOLIC) and value.node.expr.is_Symbol and _hint(value) is not None:
        return value.node.expr
    return None


def signature(value: Any) -> Hashable:
    """All that compiled code assumes of an input, apart from whether it needs a gradient."""
    if isinstance(value, SYMBOLIC):
        return type(value).__name__, value.node.expr
    if isinstance(value, tuple | list):
        return tuple(map(signature, value))
    if is_plain(value):
        layout = signature((value.shape, value.stride()))
        return value.dtype, value.device, layout, isinstance(value, torch.nn.Parameter)
    return repr(value) if isinstance(value, int | float | None) else id(value)


def computed(graph: fx.Graph, number: Any, nodes: Mapping[Any, fx.Node]) -> Any:
    """Add nodes that compute a number or a size from its symbols' `nodes`, and return the last."""
    if isinstance(number, torch.Size):
        return graph.call_function(torch.Size, ([computed(graph, n, nodes) for n in number],))
    if not isinstance(number, SYMBOLIC):
        return number
    if not number.node.expr.free_symbols:
        return number.node.pytype(number.node.expr)
    tracer = fx.proxy.GraphAppendingTracer(graph)
    proxies = {symbol: fx.Proxy(node, tracer) for symbol, node in nodes.items()}
    analysis = import_module("torch.utils._sympy.reference").PythonReferenceAnalysis
    interpret = import_module("torch.utils._sympy.interp").sympy_interp
    return interpret(analysis, proxies, number.node.expr).node


def strides_of(
    tensor: torch.Tensor, inputs: Sequence[Any]
) -> Callable[[Sequence[Any]], tuple[int, ...]]:
    """A function from real arguments like `inputs` to the strides that this example stands for."""
    strides: list[Any] = [
        each.node.expr if isinstance(each, SYMBOLIC) else each for each in tensor.stride()
    ]
    symbols = symbols_in(tuple(tensor.stride()))
    if not symbols:
        fixed = tuple(map(int, strides))
        return lambda _: fixed
    positions = [[*map(symbol_of, inputs)].index(symbol) for symbol in symbols]

    @functools.lru_cache(maxsize=1024)
    def evaluate(*numbers: int) -> tuple[int, ...]:
        values = dict(zip(symbols, numbers, strict=True))
        return tuple(each if type(each) is int else int(each.subs(values)) for each in strides)

    return lambda arguments: evaluate(*[arguments[position] for position in positions])


def _hint(number: Any) -> Any:
    return number.node.hint if isinstance(number, SYMBOLIC) else number
