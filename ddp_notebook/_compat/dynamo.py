"""Adapters for the private parts of Dynamo, DDPOptimizer and Inductor.

Importing Dynamo takes a second or two, so each function here imports what it needs when called.
"""

import contextlib
import functools
import inspect
import logging
import re
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import torch
from torch import fx

from ddp_notebook._compat.patching import around
from ddp_notebook.records.graphs import Split

_compiling = threading.local()


def _module(name: str) -> Any:
    return import_module(f"torch._dynamo.{name}")


@dataclass
class Splitting:
    """What DDPOptimizer did to one graph. It has no `optimizer` if DDPOptimizer did not run."""

    optimizer: Any = None
    code: list[str] = field(default_factory=list)  # of each split, in the order they run
    order: list[int] = field(default_factory=list)  # their places in the graph, if it was cut

    @property
    def caps(self) -> tuple[int, int]:
        return self.optimizer.first_bucket_cap, self.optimizer.bucket_bytes_cap

    def splits(self) -> Iterator[tuple[Split, list[fx.Node], list[str]]]:
        """Each split in the order they run, with its nodes and its parameter inputs' names.

        The names are in the order they were counted, from the end.
        """
        buckets = self.optimizer.buckets
        caps = vars(self.optimizer).get("caps_by_split") or (min(self.caps), self.caps[1])
        order = self.order if len(self.order) == len(buckets) else range(len(buckets))
        for place, code in zip(order, [*self.code, *[""] * len(buckets)], strict=False):
            each, cap = buckets[place], caps[min(len(buckets) - 1 - place, len(caps) - 1)]
            extended = each.opcount_increased_to_capture_external_output
            split = Split((), each.size, len(each.nodes), extended, code, cap)
            yield split, each.nodes, each.params


@contextlib.contextmanager
def recording_splits() -> Iterator[Splitting]:
    """Record what DDPOptimizer does within the block. It needs `around_compile` first."""
    _compiling.splitting = Splitting()
    try:
        yield _compiling.splitting
    finally:
        _compiling.splitting = None


def around_compile(wrapper: Callable[..., Any]) -> None:
    """Have Dynamo call `wrapper(compile, graph_module, example_inputs, ending)` for each graph.

    `compile()` runs the backend. `ending()` gives the reason and the user's stack of the graph
    break that ends the graph, or None.
    """

    @around(_module("output_graph").OutputGraph, "call_user_compiler")
    def call(original: Any, output: Any, gm: fx.GraphModule, inputs: list[Any]) -> Any:
        def ending() -> Any:
            why = output.compile_subgraph_reason
            return (why.reason, why.user_stack) if why.graph_break else None

        run = functools.partial(original, output, gm, inputs)
        return run() if getattr(output, "export", False) else wrapper(run, gm, inputs, ending)

    @around(_module("backends.distributed").DDPOptimizer, "compile_fn")
    def split(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not (splitting := getattr(_compiling, "splitting", None)):
            return original(optimizer, *args, **kwargs)
        splitting.optimizer, backend = optimizer, optimizer.backend_compile_fn

        def compile_split(gm: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
            splitting.code.append(gm.code.strip())
            return backend(gm, *args, **kwargs)

        optimizer.backend_compile_fn = compile_split
        try:
            whole = original(optimizer, *args, **kwargs)
        finally:
            optimizer.backend_compile_fn = backend
        # Splits that do not depend on each other may run in another order than the graph's.
        if len(optimizer.buckets) > 1 and isinstance(whole, fx.GraphModule):
            calls = (str(node.target) for node in whole.graph.nodes if node.op == "call_module")
            splitting.order = list(map(int, re.findall(r"submod_(\d+)", " ".join(calls))))
        return whole


def on_unsupported(callback: Callable[[str, Any, bool], None]) -> None:
    """Report code that Dynamo cannot trace: the reason, the stack, and whether the graph broke."""

    @around(_module("exc").Unsupported, "add_to_stats")
    def note(original: Any, error: Any, *category: str) -> None:
        original(error, *category)
        broke = category == ("graph_break",)
        callback(getattr(error, "msg", ""), getattr(error, "real_stack", []), broke)


def override_caps(choose: Callable[[], tuple[Sequence[int], Collection[int]] | None]) -> None:
    """Have each new DDPOptimizer ask `choose` how to split. None leaves it as it is.

    The answer is a cap in bytes for each split, from the last, and the ids of the parameters that
    count toward them. The last cap repeats.
    """

    @around(_module("backends.distributed").DDPOptimizer, "__init__")
    def configure(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        if (chosen := choose()) is None:
            original(optimizer, *args, **kwargs)
            return
        caps, counted = chosen
        original(optimizer, **{**kwargs, "bucket_bytes_cap": caps[0], "first_bucket_cap": caps[0]})
        optimizer.caps_by_split = caps
        add_param, seen = optimizer.add_param, list[Any]()

        def add(bucket: Any, *args: Any) -> None:
            # It has one cap for all buckets, which it reads again at each node.
            if not seen or seen[-1] is not bucket:
                optimizer.bucket_bytes_cap = caps[min(len(seen), len(caps) - 1)]
                seen.append(bucket)
            add_param(bucket, *args)

        def add_args(bucket: Any, node: fx.Node) -> None:
            # Its own version looks for the ignore mark on fake tensors, which do not carry it.
            for arg in (each for each in node.args if isinstance(each, fx.Node)):
                if (source := arg.meta.get("grapharg")) and id(source.example) in counted:
                    add(bucket, arg.meta["example_value"], str(arg.target))

        optimizer.add_param, optimizer.add_param_args = add, add_args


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
