"""`mean` and `all_gather`: combine the ranks' metrics and tensors as one process would have them.

Each begins with one exchange of a fixed size, in which the ranks say what they were given. So all
of them find a mistake, and raise the same error before any tensor is sent.
"""

import contextlib
import math
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar, overload

import torch
import torch.distributed as dist

from ddp_notebook._compat import torch_nn
from ddp_notebook._compat.patching import graph_break, never_compile
from ddp_notebook.training import process
from ddp_notebook.views.words import alike, listed, ranks_text

T = TypeVar("T")
Key = TypeVar("Key")
_MARK = b"ddp_note"
_HEAD_BYTES = len(_MARK) + 8  # with the message's length
_MESSAGE_BYTES = 1000  # a longer message takes a second exchange


class _BadInput(Exception):
    """The error for one rank's argument. Its args are the class and the text to raise on all."""


class _Metrics(NamedTuple):
    values: float | dict[Any, float]
    weight: float


class _Rows(NamedTuple):
    rows: int
    row_shape: tuple[int, ...]
    dtype: torch.dtype
    needs_grad: bool
    on_cpu: bool


@overload
def mean(value: Mapping[Key, Any], /, *, weight: Any = 1.0) -> dict[Key, float]: ...
@overload
def mean(value: float | torch.Tensor, /, *, weight: Any = 1.0) -> float: ...
@graph_break
def mean(value: Any, /, *, weight: Any = 1.0) -> Any:
    """Average a metric over the ranks. All must call it, and all get exactly the same result.

    So it is safe for decisions, such as stopping early. It waits for the device, and has no
    gradient.

    Args:
        value: A number, a one-element tensor, or a dict of those with the same keys on every rank.
        weight: How much this rank's value counts, such as its number of samples or tokens. At 0
            the value is ignored, and may be NaN. If every weight is 0, the result is NaN.

    Raises:
        TypeError: On some rank, a value or the weight is not one real number.
        ValueError: A weight is negative or not finite, or the ranks' keys differ.

    Example:
        >>> val_loss = mean(total / count, weight=count)
    """
    given = _from_every_rank("mean", lambda: _metrics(value, weight))
    # A rank with no samples may have had nothing to put in its dict.
    kept = {rank: each for rank, each in enumerate(given) if each.weight or each.values != {}}
    values: dict[int, Any] = {rank: each.values for rank, each in kept.items()}
    weights = [each.weight for each in kept.values()]
    _require_same_keys(values)
    first: Any = next(iter(values.values()), {})
    if isinstance(first, dict):
        return {key: _average([each[key] for each in values.values()], weights) for key in first}
    return _average(list(values.values()), weights)


def _metrics(value: Any, weight: Any) -> _Metrics:
    weight = _number("the weight", weight)
    if not 0 <= weight < math.inf:
        raise _BadInput(ValueError, f"the weight is {weight}. Give a count, which is 0 or more.")
    if isinstance(value, Mapping):
        return _Metrics({k: _number(f"{k!r:.60}", v) for k, v in value.items()}, weight)
    return _Metrics(_number("the value", value), weight)


def _number(name: str, value: Any) -> float:
    if math.prod(shape := getattr(value, "shape", ())) != 1:
        raise _BadInput(
            TypeError,
            f"{name} has shape {list(shape)}, and is not one number. Reduce it first, as in "
            "mean(x.float().mean(), weight=x.numel()).",
        )
    if isinstance(value, torch.Tensor) and not value.is_meta:
        value = value.detach().cpu()
    if not getattr(value, "is_meta", False):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            plain = value.item() if hasattr(value, "item") else value
            if not isinstance(plain, str | bytes):
                return float(plain)
    raise _BadInput(
        TypeError,
        f"{name} is {value!r:.60}, and not a real number. Give a number, a one-element tensor or "
        "a dict of those. A rank with nothing to add gives 0, with weight=0.",
    )


def _require_same_keys(values: Mapping[int, Any]) -> None:
    keys = {rank: frozenset(v) if isinstance(v, dict) else None for rank, v in values.items()}
    if len(kinds := alike(keys)) < 2:
        return
    if None in kinds:
        raise ValueError(
            f"mean was given a number on {ranks_text(kinds[None])}, and a dict on the others. "
            "Give it the same kind of value on every rank."
        )
    everyones = frozenset().union(*filter(None, kinds))
    gaps = (
        f"{listed(sorted(map(repr, lacking)))} on {ranks_text(ranks)}"
        for own, ranks in kinds.items()
        if (lacking := everyones.difference(own or ()))
    )
    raise ValueError(
        f"mean was given no {', and no '.join(gaps)}. Give it the same keys on every rank."
    )


def _average(values: Sequence[float], weights: Sequence[float]) -> float:
    """The exact mean, rounded once. So the mean of equal values is that value."""
    pairs = [(value, Fraction(w)) for value, w in zip(values, weights, strict=True) if w]
    if not pairs:
        return math.nan
    if unbounded := [value for value, _ in pairs if not math.isfinite(value)]:
        return sum(unbounded)
    return float(sum(Fraction(value) * w for value, w in pairs) / sum(w for _, w in pairs))


@graph_break
def all_gather(tensor: torch.Tensor, /) -> torch.Tensor:
    """Join the ranks' tensors along their first dimension, in rank order. All must call it.

    Gradients flow back to each rank's rows. If every rank computes the loss of the joined batch,
    DDP's averaging gives the gradients of one process. If one rank runs backward through the
    result, all must. It waits for the device, and compiled code breaks its graph to call it.

    Args:
        tensor: This rank's rows. Their number may differ between ranks, and may be 0. A tensor
            with no dimensions is one row.

    Raises:
        TypeError: On some rank it is not an ordinary dense tensor.
        ValueError: The ranks' rows differ in shape or dtype, or only some require gradients.

    Example:
        >>> logits = all_gather(model(queries)) @ all_gather(model(keys)).T
    """
    given = _from_every_rank("all_gather", lambda: _rows(tensor))
    common, tensor = _common_form(given), torch.atleast_1d(tensor)
    if len(given) == 1:
        return tensor.clone()
    device = _device(on_cpu=all(each.on_cpu for each in given))
    if given[dist.get_rank()] != common._replace(rows=len(tensor)) and not len(tensor):
        # As torch.tensor([]), it may say nothing of what rows are like.
        home = "cpu" if common.on_cpu else device
        tensor = torch.empty(0, *common.row_shape, dtype=common.dtype, device=home)
        tensor.requires_grad_(common.needs_grad)
    # Moved first, so that backward's collective is issued by the thread that issues DDP's.
    joined = _join(tensor.to(device), [each.rows for each in given])
    return joined.to(tensor.device)


def _rows(tensor: Any) -> _Rows:
    if not isinstance(tensor, torch.Tensor):
        raise _BadInput(
            TypeError,
            f"it was given a {type(tensor).__name__}, and takes one tensor. Join a list of batches "
            "with torch.cat first. For other objects, use dist.all_gather_object.",
        )
    unusual = tensor.is_nested or tensor.is_meta or tensor.is_quantized
    if unusual or tensor.layout != torch.strided or torch_nn.is_dtensor(tensor):
        raise _BadInput(
            TypeError,
            "the tensor is sparse, nested, quantized, sharded or on the meta device. Give an "
            "ordinary dense tensor.",
        )
    rows, *row_shape = tensor.shape or (1,)
    needs_grad = tensor.requires_grad and torch.is_grad_enabled()
    return _Rows(rows, tuple(row_shape), tensor.dtype, needs_grad, tensor.is_cpu)


def _common_form(given: Sequence[_Rows]) -> _Rows:
    """What the rows are like. A rank that has none need not agree."""
    filled = {rank: each for rank, each in enumerate(given) if each.rows}
    for field, advice in {
        "row_shape": "Only the first dimension may differ, so pad the others to one size.",
        "dtype": "Convert them to one dtype first.",
        "needs_grad": "Compute them in the same way on every rank, or detach them all.",
    }.items():
        if len(kinds := alike({r: getattr(each, field) for r, each in filled.items()})) > 1:
            parts = (f"{_described(field, v)} on {ranks_text(r)}" for v, r in kinds.items())
            raise ValueError(f"all_gather was given {', and '.join(parts)}. {advice}")
    return max(given, key=lambda each: (each.rows, each.needs_grad, len(each.row_shape)))


def _described(field: str, value: Any) -> str:
    if field == "needs_grad":
        return "rows that require gradients" if value else "rows that require no gradients"
    return f"rows of shape {list(value)}" if field == "row_shape" else f"rows of {value}"


class _Join(torch.autograd.Function):
    """The ranks' rows, joined. A row's gradient is the sum of what every rank's loss gives it."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, counts: list[int]) -> torch.Tensor:
        ctx.start, ctx.rows = sum(counts[: dist.get_rank()]), len(tensor)
        padded = tensor.new_zeros(max(counts), *tensor.shape[1:])
        padded[: len(tensor)] = tensor
        parts = _gathered(padded)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    @staticmethod
    @never_compile
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _sum(gradient).narrow(0, ctx.start, ctx.rows), None


class _Sum(torch.autograd.Function):
    """The sum over the ranks. It has a gradient too, for penalties on gradients."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        if total.numel():
            dist.all_reduce(total)
        return total

    @staticmethod
    @never_compile
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _sum(gradient)


_join: Callable[..., torch.Tensor] = _Join.apply
_sum: Callable[..., torch.Tensor] = _Sum.apply


def _gathered(own: torch.Tensor) -> list[torch.Tensor]:
    """Every rank's contiguous tensor of one shape. It is sent as bytes, so any dtype will do."""
    parts = own.new_empty(dist.get_world_size(), *own.shape)
    if own.numel():
        received = parts.view(len(parts), -1).view(torch.uint8)
        dist.all_gather(list(received), own.view(-1).view(torch.uint8))
    return list(parts)


def _device(*, on_cpu: bool) -> torch.device:
    """Where the default group can send from."""
    if on_cpu and "cpu:" in dist.get_backend_config():
        return torch.device("cpu")
    return process.local_device()


def _from_every_rank(call: str, describe: Callable[[], T]) -> list[T]:
    """What `describe` returns on each rank. If it raises `_BadInput` on any, all raise."""
    try:
        own: tuple[str, Any, Any] = call, describe(), None
    except _BadInput as error:
        own = call, None, error.args
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        process.ensure_group()
    alone = not dist.is_initialized() or dist.get_world_size() == 1
    answers = [own] if alone else [pickle.loads(e) for e in _exchanged(call, pickle.dumps(own))]
    if len(calls := alike({rank: each[0] for rank, each in enumerate(answers)})) > 1:
        made = (f"{ranks_text(ranks)} called {name}" for name, ranks in calls.items())
        raise ValueError(f"{' while '.join(made)}. Make the same calls in the same order on all.")
    for (kind, text), ranks in alike({r: e[2] for r, e in enumerate(answers) if e[2]}).items():
        raise kind(f"{call}: {text}" if alone else f"{call}: on {ranks_text(ranks)}, {text}")
    return [each[1] for each in answers]


def _exchanged(call: str, message: bytes, room: int = _MESSAGE_BYTES) -> list[bytes]:
    packet = _MARK + len(message).to_bytes(8) + message[:room].ljust(room)
    own = torch.frombuffer(bytearray(packet), dtype=torch.uint8).to(_device(on_cpu=True))
    packets = [bytes(each) for each in torch.stack(_gathered(own)).cpu().tolist()]
    if others := [rank for rank, each in enumerate(packets) if not each.startswith(_MARK)]:
        raise RuntimeError(
            f"{call} got no answer from {ranks_text(others)}, which must have been in another "
            "collective. Make the same calls in the same order on every rank."
        )
    longest = max(int.from_bytes(each[len(_MARK) : _HEAD_BYTES]) for each in packets)
    if longest > room:
        return _exchanged(call, message, longest)
    return [each[_HEAD_BYTES:] for each in packets]  # pickle ignores the padding
