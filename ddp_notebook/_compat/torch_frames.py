"""Recognises from a stack where in torch a thread is. Stacks are given innermost first."""

import os
import threading
from collections.abc import Sequence
from types import CodeType, FrameType

import torch
import torch.distributed as dist

from ddp_notebook.logs import PACKAGE

TORCH = os.path.dirname(torch.__file__) + os.sep
_DISTRIBUTED = f"{TORCH}distributed{os.sep}"
_C10D = f"{_DISTRIBUTED}distributed_c10d.py"
_ON_THE_USERS_BEHALF = (
    _C10D,
    f"{_DISTRIBUTED}c10d_logger.py",
    os.path.join(_DISTRIBUTED, "nn", "functional.py"),
    os.path.join(TORCH, "autograd", "function.py"),
)
_DDP = os.path.join(TORCH, "nn", "parallel", "distributed.py")
_DDP_STAGES = {"__init__": "constructor", "_sync_buffers": "buffers", "_pre_forward": "buckets"}
_LOADER_STAGES = {
    os.path.join(PACKAGE, "training", "data", "streams.py"): "stream",
    os.path.join(PACKAGE, "training", "data", "gathering.py"): "gather",
    os.path.join(PACKAGE, "training", "checkpoints", "all_or_none.py"): "checkpoint",
}
_COLLECTIVES = os.path.join(PACKAGE, "training", "collectives.py")
_JOIN = os.path.join(_DISTRIBUTED, "algorithms", "join.py")
_OPTIMIZER = os.path.join(TORCH, "optim", "optimizer.py")
_EVAL_FRAME = os.path.join(TORCH, "_dynamo", "eval_frame.py")
ROOTED_CALLS = ("broadcast", "reduce", "gather", "scatter")  # each has a `src` or a `dst`
ACTIVITIES = {  # what a thread is doing, by a file that is then on its stack
    "compiling": os.path.join(TORCH, "_dynamo", "convert_frame.py"),
    "compiling backward": os.path.join(TORCH, "_inductor", "compile_fx.py"),
    "loading data": os.path.join(TORCH, "utils", "data", "dataloader.py"),
}


def is_backward(code: CodeType) -> bool:
    return code.co_name == "_engine_run_backward"


def ddp_starting_forward(frame: FrameType) -> object:
    """The DDP model, if this frame is the part of its forward that checks the last backward."""
    return frame.f_locals.get("self") if frame.f_code.co_name == "_pre_forward" else None


def ddp_inputs(frame: FrameType | None) -> object:
    """The arguments of the DDP forward that this frame is inside, or None."""
    while frame and frame.f_code.co_name != "_run_ddp_forward":
        frame = frame.f_back
    own = frame.f_locals if frame else {}
    return (own["inputs"], own["kwargs"]) if "inputs" in own and "kwargs" in own else None


def is_unsafe_to_interrupt(stack: Sequence[CodeType]) -> bool:
    """Whether an exception now would leave an optimizer, a group or Dynamo half updated."""
    # Dynamo's frame switches global state, but stays on the stack while the user's code runs.
    return any(code.co_filename == _EVAL_FRAME for code in stack[:1]) or any(
        code.co_filename == _OPTIMIZER or code.co_name == "_new_process_group_helper"
        for code in stack
    )


def is_in_a_step(code: CodeType) -> bool:
    """Whether the code is part of a model's forward or backward, or of a collective."""
    return is_backward(code) or code.co_filename.startswith((_DDP, _DISTRIBUTED, _EVAL_FRAME))


def is_distributed(code: CodeType) -> bool:
    return code.co_filename.startswith(_DISTRIBUTED)


def is_c10d_call(code: CodeType) -> bool:
    """Whether the code is one of torch.distributed's functions, such as `all_reduce`."""
    return code.co_filename == _C10D and code.co_name in vars(dist)


def c10d_call(stack: Sequence[CodeType]) -> str:
    """The function of torch.distributed that the user called, if any."""
    return next((code.co_name for code in reversed(stack) if is_c10d_call(code)), "")


def users_collective(frame: FrameType | None) -> str | None:
    """As `c10d_call`, for the frame that calls a group's method, or None if it is not the user's.

    That is so in torch's own code, such as FSDP, in ours, and in backward, where DDP's hooks run.
    """
    call = ""
    while frame and frame.f_code.co_filename.startswith(_ON_THE_USERS_BEHALF):
        if frame.f_code.co_filename == _C10D:
            call = frame.f_code.co_name
        frame = frame.f_back
    if frame is None or frame.f_code.co_filename.startswith((TORCH, PACKAGE)):
        return None
    while frame.f_back:
        frame = frame.f_back
        if frame.f_code.co_name == "_engine_run_backward":
            return None
    # Autograd's and Gloo's threads run hooks too.
    return None if isinstance(threading.current_thread(), threading._DummyThread) else call


def is_called_by_name(operator: str, frame: FrameType | None) -> bool:
    """Whether the user's code calls this operator itself, and not a layer that is made of it."""
    while frame and frame.f_code.co_filename.startswith((TORCH, PACKAGE)):
        if frame.f_code.co_filename.startswith(f"{TORCH}nn{os.sep}"):
            return False
        frame = frame.f_back
    return frame is not None and operator in frame.f_code.co_names


def autograd_is_calling() -> bool:
    """Whether autograd is running a backward's work on this thread."""
    return torch._C._current_autograd_node() is not None


def ddp_stage(stack: Sequence[CodeType]) -> str:
    """The part of DDP that is running: "backward", "buffers", "buckets", "constructor" or "".

    In our own helpers it is "stream", "gather", "checkpoint", "mean" or "all_gather".
    """
    for code in stack:
        if is_backward(code):
            return "backward"
        if code.co_filename == _DDP and code.co_name in _DDP_STAGES:
            return _DDP_STAGES[code.co_name]
        if code.co_filename in _LOADER_STAGES:
            return _LOADER_STAGES[code.co_filename]
        if code.co_filename == _COLLECTIVES and code.co_name in ("mean", "all_gather"):
            return code.co_name
    return ""


def may_stand_in(stack: Sequence[CodeType]) -> bool:
    """Whether a collective here may be meant to meet one that a peer's backward issues natively."""
    return any(is_backward(code) or code.co_filename == _JOIN for code in stack)


def waits_natively(top: CodeType) -> bool:
    """Whether the function calls C++ code that can wait for a collective."""
    # A functional collective's wait is an operator, and so shows as _ops.py.
    places = (_DDP, _DISTRIBUTED, f"{TORCH}_ops.py")
    return is_backward(top) or top.co_filename.startswith(places)


def synchronizes_device(top: CodeType) -> bool:
    """Whether the function is one of torch's that wait for all of a device's streams."""
    of_device = top.co_qualname == "synchronize"  # and not a method of a stream or an event
    return of_device and top.co_filename.startswith(TORCH)
