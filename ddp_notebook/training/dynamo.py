"""Adapters round Dynamo's private state. Import this only once there is a model."""

import inspect
from typing import Any

import torch
from torch._dynamo import eval_frame, utils
from torch._dynamo.backends.distributed import DDPOptimizer
from torch._dynamo.exc import Unsupported
from torch._dynamo.output_graph import OutputGraph
from torch._guards import CompileContext

__all__ = ["DDPOptimizer", "OutputGraph", "Unsupported"]


def optimize_ddp_mode() -> str:
    """`torch._dynamo.config.optimize_ddp`, by name."""
    return str(utils.get_optimize_ddp_mode())


def present_compile() -> tuple[int, int, str]:
    """The frame being compiled, how often it was before, and why it is again."""
    identity = CompileContext.current_compile_id()
    reason = getattr(utils.get_metrics_context(), "_metrics", {}).get("recompile_reason")
    if identity is None:
        return 0, 0, ""
    return identity.frame_id or 0, identity.frame_compile_id or 0, str(reason or "")


def has_compiled_code(function: Any) -> bool:
    """Whether Dynamo's cache holds anything for a function."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return bool(code and eval_frame._debug_get_cache_entry_list(code))


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether a module came from `torch.compile`, or had `.compile()` called."""
    return isinstance(module, eval_frame.OptimizedModule) or module._compiled_call_impl is not None
