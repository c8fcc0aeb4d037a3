"""Adapters for handing a part of Dynamo's graph to a backend, and for what AOTAutograd makes of it.

Most of them work only while Dynamo is calling a backend.
"""

import contextlib
import copy
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from importlib import import_module
from typing import Any, NoReturn

import torch
from torch import fx

from ddp_notebook._compat import patches


def next_node_number() -> int:
    """The number that autograd will give to this thread's next node."""
    return torch.autograd._get_sequence_nr()


def edge_of(output: Any, since: int) -> tuple[Any, int] | None:
    """The compiled backward that an output's gradient goes to, and which of its inputs that is.

    Only an autograd node counts whose number is `since` or higher.
    """
    for tensor in (output, output._base):  # AOTAutograd makes some outputs as views of its own
        node: Any = None if tensor is None else tensor.grad_fn
        if type(node).__name__ == "CompiledFunctionBackward" and node._sequence_nr() >= since:
            return node, tensor.output_nr
    return None


def as_dynamo_graph(
    whole: fx.GraphModule, graph: fx.Graph, inputs: Sequence[fx.Node]
) -> fx.GraphModule:
    """A module for a part of `whole`, with the attributes that backends expect of Dynamo's."""
    gm: Any = fx.GraphModule(whole, graph)
    gm.meta = dict(whole.meta)
    gm._param_name_to_source = whole._param_name_to_source
    gm.compile_subgraph_reason = whole.compile_subgraph_reason
    for placeholder, node in zip(graph.find_nodes(op="placeholder"), inputs, strict=True):
        placeholder._dynamo_source = getattr(node, "_dynamo_source", None)
    return gm  # type: ignore[no-any-return]


def fake_input(example: Any) -> Any:
    """One of the graph's example inputs as a backend sees it, with its dynamic sizes."""
    if not isinstance(example, torch.Tensor):
        return example
    fake_mode = torch._guards.TracingContext.get().fake_mode
    return import_module("torch._dynamo.utils").to_fake_tensor(example, fake_mode)


def fake_like(value: torch.Tensor) -> torch.Tensor:
    """An example input for a backend that has the sizes and strides of a node's example value."""
    fake_mode: Any = torch._guards.TracingContext.get().fake_mode
    with fake_mode:
        fake = torch.empty_strided(
            value.shape, value.stride(), dtype=value.dtype, device=value.device
        )
    return fake.requires_grad_(value.requires_grad)


@contextlib.contextmanager
def compiling_a_split() -> Iterator[None]:
    """Give one call of a backend a tracing context of its own.

    A backward is compiled when it first runs, and then looks in its context for the buffers that it
    may overwrite. With one context, all splits would find those of the last.
    """
    utils = import_module("torch._dynamo.utils")
    context = copy.copy(torch._guards.TracingContext.get())
    with torch._guards.tracing(context), utils._disable_saved_tensors_hooks_during_tracing():
        yield


@contextlib.contextmanager
def configured(*, cache: bool, donate: bool) -> Iterator[None]:
    """A context in which AOTAutograd's cache on disk, or its donated buffers, are off if not true.

    The cache's key has only the name of a custom operator, whose backward may have been changed.
    """
    off = () if cache else ("enable_autograd_cache", "enable_remote_autograd_cache")
    with (
        import_module("torch._functorch.config").patch(dict.fromkeys(off, False)),
        # torch's own switch would have to stay off while the code runs, too.
        patches.donated_buffers.replaced(lambda collect: collect if donate else lambda *_: []),
        _cached_by_donation(donate),
    ):
        yield


def _cached_by_donation(donates: bool) -> Any:
    """A context in which code that must not overwrite saved tensors has cache keys of its own.

    Inductor's key is the same with and without donated buffers. A backward under retain_graph
    would be given code that overwrites them, and its second run would be silently wrong.
    """
    config: Any = torch.compiler.config
    return config.patch(cache_key_tag=config.cache_key_tag + ("" if donates else " keeps saved"))


def around_backward_compile(done: Callable[[float], None]) -> None:
    """Report the seconds of each backward that is compiled as it first runs. Cache it safely."""

    @patches.compile_backward.wrap
    @contextlib.contextmanager
    def compiling(original: Any, handler: Any, trigger: Any, *args: Any) -> Iterator[None]:
        with original(handler, trigger, *args):
            if trigger.name != "LAZY_BACKWARD":
                yield
                return
            metadata = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
            began = time.perf_counter()
            with _cached_by_donation(bool(getattr(metadata, "bw_donated_idxs", None))):
                yield
            done(time.perf_counter() - began)


def signals() -> tuple[type[Exception], ...]:
    """The exceptions with which a backend asks Dynamo to trace again, or to skip the frame."""
    errors = import_module("torch._dynamo.exc")
    return errors.RestartAnalysis, errors.SkipFrame


def _specialized() -> set[str]:
    state = import_module("torch._dynamo.symbolic_convert").TensorifyState
    return state.force_specializations  # type: ignore[no-any-return]


def symbolic_floats() -> dict[Any, tuple[str, float]]:
    """The Python floats that Dynamo has not made constants: each symbol's source and value."""
    shapes = torch._guards.TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]
    values = vars(shapes).get("backed_var_to_val") or vars(shapes).get("var_to_val", {})
    return {
        symbol: (repr(shapes.var_to_sources.get(symbol, ())[:1]), float(value))  # type: ignore[union-attr]
        for symbol, value in values.items()
        if value.is_Float and str(symbol) not in _specialized()
    }


@contextlib.contextmanager
def using_only_floats(symbols: Collection[Any]) -> Iterator[None]:
    """Keep a backend from making the other floats constants, just because its split lacks them.

    If it has Dynamo trace again for one of these, the others do become constants.
    """
    others = {str(symbol) for symbol in symbolic_floats() if symbol not in symbols}
    _specialized().update(others)
    try:
        yield
    except signals():
        others.clear()
        raise
    finally:
        _specialized().difference_update(others)


@contextlib.contextmanager
def constants_for_one_frame() -> Iterator[None]:
    """Forget which floats were made constants in the block. Dynamo would keep them so for good."""
    before = set(_specialized())
    try:
        yield
    finally:
        _specialized().intersection_update(before)


def all_floats_are_inputs() -> bool:
    """Whether Dynamo makes even those floats inputs that have not changed, as for dynamic=True."""
    return not import_module("torch._dynamo.config").assume_static_by_default


def trace_again_with_constants(symbols: Iterable[Any]) -> NoReturn:
    """Have Dynamo trace the frame again, with these floats as constants."""
    _specialized().update(map(str, symbols))
    raise import_module("torch._dynamo.exc").TensorifyScalarRestartAnalysis
