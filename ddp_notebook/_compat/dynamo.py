"""Adapters for the private parts of Dynamo and Inductor.

Importing Dynamo takes a second or two, so each function here imports what it needs when called.
"""

import contextlib
import functools
import inspect
import logging
import sys
import traceback
import types
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

import torch
from torch import fx

from ddp_notebook._compat import patches


def _module(name: str) -> Any:
    return import_module(f"torch._dynamo.{name}")


def on_torch_compile(callback: Callable[[], None]) -> None:
    """Have each call of `torch.compile` call this. It does not import Dynamo."""

    def make(original: Any, *args: Any, **kwargs: Any) -> None:
        callback()
        original(*args, **kwargs)

    patches.torch_compile.wrap(make)


def around_compile(wrapper: Callable[..., Any]) -> None:
    """Have Dynamo call `wrapper(compile, graph_module, example_inputs, ending)` for each graph.

    `compile()` runs the backend. `ending()` gives the reason and the user's stack of the graph
    break that ends the graph, or None.
    """

    @patches.compile_graph.wrap
    def call(original: Any, output: Any, gm: fx.GraphModule, inputs: list[Any]) -> Any:
        def ending() -> Any:
            why = output.compile_subgraph_reason
            return (why.reason, why.user_stack) if why.graph_break else None

        run = functools.partial(original, output, gm, inputs)
        return run() if getattr(output, "export", False) else wrapper(run, gm, inputs, ending)


def on_unsupported(callback: Callable[[str, Any, bool], None]) -> None:
    """Report code that Dynamo cannot trace: the reason, the stack, and whether the graph broke."""

    @patches.graph_break.wrap
    def note(original: Any, error: Any, *category: str) -> None:
        original(error, *category)
        broke = category == ("graph_break",)
        callback(getattr(error, "msg", ""), getattr(error, "real_stack", []), broke)


def around_frame(wrapper: Callable[[Callable[[], Any], types.CodeType], Any]) -> None:
    """Have Dynamo call `wrapper(compile, code)` for each frame that it traces, or refuses to."""

    @patches.compile_frame.wrap
    def call(original: Any, code: types.CodeType, *args: Any, **kwargs: Any) -> Any:
        return wrapper(functools.partial(original, code, *args, **kwargs), code)


def has_code(result: Any) -> bool:
    """Whether what `around_frame`'s `compile` returned will run in place of the function."""
    return getattr(result, "guarded_code", None) is not None


def on_recompile_limit(callback: Callable[[str], None]) -> None:
    """Report a frame that Dynamo will compile no more, with why it would have had to."""

    @patches.recompile_limit.wrap
    def check(original: Any, *args: Any) -> Any:
        exceeded, limit = original(*args)
        if exceeded:
            callback(present_compile()[2])
        return exceeded, limit


def without_ddp_optimizer() -> Any:
    return _module("config").patch(optimize_ddp=False)


def with_eager_random() -> Any:
    """A context in which Inductor draws random numbers as eager mode does."""
    return import_module("torch._inductor.config").patch(fallback_random=True)


def find_backend(name_or_function: Any) -> Any:
    return _module("backends.registry").lookup_backend(name_or_function)


def compile_count() -> int:
    """How many frames Dynamo has been given. This does not import it."""
    utils = sys.modules.get("torch._dynamo.utils")
    return int(utils.counters["frames"]["total"]) if utils else 0


def cause_of(error: BaseException) -> tuple[BaseException, list[traceback.FrameSummary]] | None:
    """For an error that came of compiling: what was first raised, and the frames being traced."""
    errors = sys.modules.get("torch._dynamo.exc")
    if errors is None or not isinstance(error, errors.TorchDynamoException):
        return None
    traced, cause = list(getattr(error, "real_stack", None) or ()), error
    if isinstance(error, errors.TorchRuntimeError):  # an operation refused its arguments
        while "Dynamo failed to run FX node" in str(cause) and cause.__context__:
            cause = cause.__context__
    return getattr(cause, "inner_exception", cause), traced


def sizes_in(error: BaseException) -> dict[str, int]:
    """The value in this call of each symbol, such as "s27", in the error's fake tensors' shapes."""
    fake: Any = torch._subclasses.FakeTensor
    sizes: dict[str, int] = {}
    for frame, _ in traceback.walk_tb(error.__traceback__):
        for tensor in (value for value in list(frame.f_locals.values()) if type(value) is fake):
            symbols = (size.node for size in tensor.shape if isinstance(size, torch.SymInt))
            sizes |= {str(node.expr): node.hint for node in symbols if node.hint is not None}
    return sizes


def quieten_fake_tensor_errors() -> None:
    """Stop a traceback from being logged when an operation refuses fake tensors. It is raised."""
    logging.getLogger("torch._subclasses.fake_tensor").addFilter(
        lambda record: "failed while attempting to run meta" not in str(record.msg)
    )


def optimize_ddp_mode() -> str:
    return str(_module("utils").get_optimize_ddp_mode())


def present_compile() -> tuple[int, int, str]:
    """The id of the frame being compiled, its number of earlier compiles, and why it recompiles."""
    identity = torch._guards.CompileContext.current_compile_id()
    reason = getattr(_module("utils").get_metrics_context(), "_metrics", {}).get("recompile_reason")
    if identity is None:
        return 0, 0, ""
    return identity.frame_id or 0, identity.frame_compile_id or 0, str(reason or "")


def compiled_versions(function: Any) -> int:
    """How many compiled versions of a function Dynamo has."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return len(_module("eval_frame")._debug_get_cache_entry_list(code)) if code else 0


def forget_compiled_code() -> None:
    """Have everything compile again. This does not import Dynamo."""
    if "torch._dynamo.eval_frame" in sys.modules:
        torch.compiler.reset()


def config_hashes() -> tuple[object, ...]:
    """The settings of the compiler's stages and of attention, on most of which no guard depends."""
    configs = (import_module(f"torch.{n}.config") for n in ("_dynamo", "_functorch", "_inductor"))
    kinds = ("flash", "mem_efficient", "math", "cudnn")
    attention = (getattr(torch.backends.cuda, f"{kind}_sdp_enabled")() for kind in kinds)
    return (*(each.get_hash() for each in configs), *attention)


def as_a_first_compile(options: Mapping[str, Any]) -> Any:
    """A context in which a recompile does not make what has changed dynamic."""
    if options.get("dynamic") is not None:
        return contextlib.nullcontext()
    return _module("config").patch(automatic_dynamic_shapes=False)


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether a module came from `torch.compile`, or had `.compile()` called."""
    wrapper = _module("eval_frame").OptimizedModule
    return isinstance(module, wrapper) or module._compiled_call_impl is not None


def _context_of(compiled: Any) -> Any:
    if isinstance(compiled, _module("eval_frame").OptimizedModule):
        return compiled.dynamo_ctx
    return inspect.getclosurevars(compiled._compiled_call_impl).nonlocals["self"]


def backend_of(compiled: Any) -> Any:
    """The backend, with its options, of a module for which `is_compiled` is true."""
    frames, callback = _module("eval_frame"), _context_of(compiled).callback
    if hasattr(frames, "innermost_backend"):
        return frames.innermost_backend(callback)
    return frames.innermost_fn(callback, "_torchdynamo_orig_backend")  # torch 2.10


def options_of(compiled: Any) -> dict[str, Any]:
    """`torch.compile`'s keywords that would make this module again. The backend has the mode."""
    options = {"backend": backend_of(compiled)}
    context = _context_of(compiled)
    options |= (
        {"dynamic": context._dynamic} if getattr(context, "_dynamic", None) is not None else {}
    )
    return options | ({"fullgraph": True} if getattr(context, "fullgraph", False) else {})


def missing_cpp_compiler() -> bool:
    try:
        from torch._inductor.cpp_builder import get_cpp_compiler
        from torch._inductor.exc import InvalidCxxCompiler
    except ImportError:  # it will say so itself
        return False
    try:
        get_cpp_compiler()
    except InvalidCxxCompiler:
        return True
    return False
