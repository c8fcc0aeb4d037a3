"""Adapters for the private parts of `DistributedDataParallel` and of its reducer."""

import contextlib
import functools
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.utils import _to_kwargs
from torch.nn.parallel import DistributedDataParallel

from ddp_notebook._compat import patches
from ddp_notebook._compat.patching import attributes_kept, graph_break

_SWITCHES = ["find_unused_parameters", "static_graph", "gradient_as_bucket_view"]
_SWITCHES += ["skip_all_reduce_unused_params", "batched_grad_copy", "lazy_bucket_allocation"]
# Either turns off the sync of buffers in forward. Only the first, which torch 2.13 deprecates, also
# leaves each rank its own buffers as the wrapper is made.
BUFFER_KEYWORDS = ("broadcast_buffers", "forward_sync_buffers")
# Where the reducer takes its first buckets, their caps, and the caps for its rebuild.
_FIRST_BUCKETS, _FIRST_CAPS, _REBUILD_CAPS = 1, 2, 12
_CAP, _FIRST_CAP = 5, 9  # the only two that torch 2.10 rebuilds with
_AWAITED = re.compile(r"indices which did not receive grad for rank \d+: ([\d ]+)")


class CompilingDDP(DistributedDataParallel):
    """DDP that calls `_compiled(module, ...)` where it would call its module."""

    _compiled: Callable[..., Any]

    def _after_forward(self) -> None:
        """Called after each such call, unless the Python reducer is in use."""

    def _run_ddp_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if uses_python_reducer(self):
            return self._compiled(self.module, *inputs, **kwargs)
        with self._inside_ddp_forward():
            output = self._compiled(self.module, *inputs, **kwargs)
        self._after_forward()
        return output


def before_each_forward(callback: Callable[[DistributedDataParallel], None]) -> None:
    """Have every DDP model call this just before it runs its module. It imports Dynamo."""

    def calling_first(original: Any) -> Any:
        # Dynamo already stops tracing at this method, so replacing it adds no graph break.
        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def inside_forward(ddp: DistributedDataParallel) -> Any:
            callback(ddp)
            return original(ddp)

        return inside_forward

    patches.ddp_forward.replace(calling_first)


def prevents_bypass(ddp: Any) -> str:
    """The keyword, if any, with which a wrapper also works outside its forward and its reducer."""
    if ddp._delay_all_reduce_params:
        return "delay_all_reduce_named_params"
    return "mixed_precision" if ddp.mixed_precision else ""


@contextlib.contextmanager
def bypassed(ddp: Any) -> Iterator[None]:
    """Within the block a wrapper only moves its inputs and runs its module, compiled or not."""

    @graph_break
    def pre_forward(*inputs: Any, **kwargs: Any) -> Any:
        if not ddp.device_ids:
            return inputs, kwargs
        device = torch.device(ddp.device_type, ddp.device_ids[0])
        moved = _to_kwargs(inputs, kwargs, device, False)
        return (moved[0][0], moved[1][0]) if moved[0] else (inputs, kwargs)

    @graph_break
    def post_forward(output: Any = None) -> Any:
        return output

    replaced: dict[str, Any] = {"_pre_forward": pre_forward}
    replaced |= dict.fromkeys(["_post_forward", "_after_forward"], post_forward)
    with attributes_kept(ddp, "require_backward_grad_sync"):
        try:
            vars(ddp).update(replaced, require_backward_grad_sync=False)
            yield
        finally:
            for name in replaced:
                vars(ddp).pop(name, None)


def is_bypassed(ddp: Any) -> bool:
    return "_pre_forward" in vars(ddp)


def uses_python_reducer(ddp: Any) -> bool:
    return bool(getattr(ddp, "_use_python_reducer", False))


def takes_uneven_inputs(ddp: Any) -> bool:
    """Whether `join` is on, under which a rank that has finished runs the hook outside backward."""
    return bool(ddp._join_config.enable)


def active_ddp() -> DistributedDataParallel | None:
    ddp: DistributedDataParallel | None = DistributedDataParallel._active_ddp_module
    return ddp


def note_buffer_keyword(ddp: Any) -> None:
    """From within a wrapper's constructor, note whether it was given `forward_sync_buffers`.

    DDP keeps one attribute for both of the `BUFFER_KEYWORDS`.
    """
    home = DistributedDataParallel.__module__
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "__init__" and frame.f_globals.get("__name__") == home:
            if frame.f_locals.get("forward_sync_buffers") is not None:
                ddp._given_forward_sync_buffers = True
            return


def changed_keywords(ddp: Any) -> dict[str, Any]:
    """The keywords that a wrapper was given, apart from its devices, its caps and its group."""
    found: dict[str, Any] = {name: True for name in _SWITCHES if getattr(ddp, name, False)}
    if not ddp.broadcast_buffers:
        is_new = vars(ddp).get("_given_forward_sync_buffers")
        found["forward_sync_buffers" if is_new else "broadcast_buffers"] = False
    found |= {"dim": ddp.dim} if ddp.dim else {}
    return found | ({"mixed_precision": ddp.mixed_precision} if ddp.mixed_precision else {})


def unportable_settings(ddp: Any) -> list[str]:
    """What a wrapper was given, and does not remember well enough to hand on."""
    lost = ["delay_all_reduce_named_params"] * bool(ddp._delay_all_reduce_params)
    return lost + ["a load_state_dict pre-hook"] * bool(ddp._load_state_dict_pre_hooks)


def comm_hooks(ddp: Any) -> list[tuple[Any, Any]]:
    """The user's communication hook with its state. Mixed precision registers one of its own."""
    return [] if ddp.mixed_precision else list(ddp._comm_hooks)


def steps_an_optimizer(hook: Any) -> bool:
    """Whether this is one of torch's hooks that run an optimizer after the all-reduce."""
    module = getattr(hook, "__module__", None) or ""
    return module.endswith(("optimizer_overlap_hooks", "ddp_zero_hook"))


def has_hooks(ddp: Any) -> bool:
    plain = any(_module_hooks(ddp).values()) or hasattr(ddp, "buffer_hook")
    return bool(plain or comm_hooks(ddp) or _builtin_hook(ddp) is not None)


def _module_hooks(ddp: Any) -> dict[str, dict[int, Any]]:
    kinds = ("_forward_", "_backward_", "_state_dict_", "_load_state_dict_post_")
    return {name: v for name, v in vars(ddp).items() if name.startswith(kinds) and "hooks" in name}


def note_hooks(ddp: Any) -> tuple[list[dict[int, Any]], Callable[[], None]]:
    """A wrapper's dicts of module hooks, and a function that takes back any other later hook.

    A communication hook can be taken back only while the reducer is released.
    """
    count, builtin, full = len(ddp._comm_hooks), _builtin_hook(ddp), ddp._is_full_backward_hook
    buffer_hook = {name: v for name, v in vars(ddp).items() if name == "buffer_hook"}

    def undo() -> None:
        ddp._is_full_backward_hook = full
        vars(ddp).pop("buffer_hook", None)
        vars(ddp).update(buffer_hook)
        if not has_reducer(ddp):
            ddp._comm_hooks = ddp._comm_hooks[:count]
            ddp._comm_hook_name = None if builtin is None else str(builtin)

    return [*_module_hooks(ddp).values(), ddp._load_state_dict_pre_hooks], undo


def copy_plain_hooks(old: Any, new: Any) -> None:
    """Give a new wrapper the hooks that need no copy of a state: module, buffer and built-in."""
    for name, hooks in _module_hooks(old).items():
        vars(new)[name].update(hooks)
    new._is_full_backward_hook = old._is_full_backward_hook
    if hasattr(old, "buffer_hook"):
        new.buffer_hook = old.buffer_hook
    if (builtin := _builtin_hook(old)) is not None:
        new._register_builtin_comm_hook(builtin)


def _builtin_hook(ddp: Any) -> Any:
    logged = ddp._get_ddp_logging_data().get("comm_hook") if has_reducer(ddp) else None
    name = logged or vars(ddp).get("_comm_hook_name")
    kinds = torch.distributed.BuiltinCommHookType.__members__.values()
    return next((kind for kind in kinds if str(kind) == name), None)


def bucket_caps(ddp: Any) -> tuple[int, ...]:
    """The caps that the user asked for, in bytes, from the bucket sent first. The last repeats."""
    if caps := getattr(ddp, "bucket_bytes_cap_list", None):
        return tuple(caps)
    first = (torch.distributed._DEFAULT_FIRST_BUCKET_BYTES,) if ddp.bucket_bytes_cap_default else ()
    return (*first, ddp.bucket_bytes_cap)


def takes_cap_list() -> bool:
    """Whether each bucket can have a cap of its own, as from torch 2.11."""
    return torch.__version__ >= "2.11.0a0"


@contextlib.contextmanager
def bucketed(caps: Sequence[int] | None, layout: Sequence[Sequence[int]] | None) -> Iterator[None]:
    """Have a reducer made in the block start with this layout, and rebuild with these caps.

    A layout lists the positions of each bucket's parameters, and must be the same on every rank.
    """

    def make(reducer: Any, *arguments: Any, **keywords: Any) -> Any:
        changed = list(arguments)
        if caps and not takes_cap_list():
            # The last bucket is whatever is left, so it needs no cap of its own.
            changed[_FIRST_CAP] = caps[0]
            changed[_CAP] = max(changed[_CAP], min(caps[1:-1], default=caps[-1]))
        elif caps and len(changed) > _REBUILD_CAPS and type(changed[_REBUILD_CAPS]) is list:
            changed[_REBUILD_CAPS] = list(caps)
        if layout:
            changed[_FIRST_BUCKETS] = list(map(list, layout))
            if type(changed[_FIRST_CAPS]) is list:
                changed[_FIRST_CAPS] = changed[_FIRST_CAPS][:1] * len(layout)
        return reducer(*changed, **keywords)

    with patches.reducer.replaced(
        lambda reducer: functools.partial(make, reducer) if caps or layout else reducer
    ):
        yield


def reducer_buckets(ddp: Any, parameters: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    """The reducer's buckets, in the order they are reduced. `parameters` are the reducer's."""
    if layout := ddp._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices"):
        return [[parameters[int(i)] for i in bucket.split()] for bucket in layout.split(",")]
    # The log has the layout only from the third step. This way costs a copy of the gradients.
    return [list(bucket.parameters()) for bucket in ddp.reducer._get_zeros_like_grad_buckets()]


def reducer_arguments(ddp: Any) -> tuple[Any, ...]:
    """What a wrapper makes its reducer from, for one whose constructor we did not see."""
    parameters, sparse = ddp._build_params_for_reducer()
    return parameters, sparse, ddp._build_debug_param_to_name_mapping(parameters), ddp.static_graph


def rebuild_buckets(ddp: Any) -> None:
    """Make the reducer's one rebuild now, if its next forward would. That is a collective."""
    if has_reducer(ddp) and awaited_gradients(ddp) is None and ddp.reducer._rebuild_buckets():
        ddp._has_rebuilt_buckets = True


def has_rebuilt_buckets(ddp: Any) -> bool:
    """Whether the reducer has put its buckets in the order in which gradients arrive."""
    return bool(ddp._has_rebuilt_buckets)


def buckets_are_final(ddp: Any) -> bool:
    """Whether the reducer has made its one rebuild, or will make none."""
    return bool(ddp._has_rebuilt_buckets or (ddp.find_unused_parameters and not ddp.static_graph))


class _Unbuilt:
    """A placeholder for a wrapper's reducer or logger. Its first use builds both."""

    def __init__(self, build: Callable[[], Any], name: str) -> None:
        self._build, self._name = build, name

    @graph_break
    def __getattr__(self, attribute: str) -> Any:
        return getattr(getattr(self._build(), self._name), attribute)


def has_reducer(ddp: Any) -> bool:
    return not isinstance(ddp.reducer, _Unbuilt)


def detach_reducer(ddp: Any) -> None:
    """Stop a wrapper from reducing its parameters' gradients."""
    if has_reducer(ddp):
        ddp.reducer._remove_autograd_hooks()
    for handle in getattr(ddp, "_accum_grad_hooks", ()):
        handle.remove()


def awaited_gradients(ddp: Any) -> list[int] | None:
    """The positions of the gradients that a half-done backward lacks, or None if there is none."""
    try:
        if has_reducer(ddp):
            ddp._check_reducer_finalized()
    except RuntimeError as error:
        return list(map(int, match[1].split())) if (match := _AWAITED.search(str(error))) else []
    return None


def finalizes_by_hand(ddp: Any) -> bool:
    """Whether a backward stays half done until the user calls `finalize_backward`."""
    return bool(getattr(ddp, "require_manual_backward_finalization", False))


def release_reducer(ddp: Any, build: Callable[[], Any]) -> None:
    """Free a wrapper's reducer and its buckets. Its next use calls `build`, which returns it."""
    if has_reducer(ddp):
        # Only the logger knows of a built-in hook. As an attribute, its name survives pickling too.
        logged = ddp._get_ddp_logging_data().get("comm_hook")
        ddp._comm_hook_name = logged or vars(ddp).get("_comm_hook_name")
        ddp.reducer._remove_autograd_hooks()
        defer_reducer(ddp, build)


def defer_reducer(ddp: Any, build: Callable[[], Any]) -> None:
    """Leave a wrapper without a reducer. Its next use calls `build`, which returns the wrapper."""
    ddp.reducer, ddp.logger = _Unbuilt(build, "reducer"), _Unbuilt(build, "logger")
    ddp._has_rebuilt_buckets = False


def wrapper_attributes(ddp: Any) -> dict[str, Any]:
    """A wrapper's attributes, without those that each process must make for itself."""
    own = ("reducer", "logger", "_compiled", "_compiled_call_impl")
    return {name: value for name, value in vars(ddp).items() if name not in own}


def hook_state(ddp: Any) -> Any:
    hooks = vars(ddp).get("_comm_hooks")
    return hooks[0][1] if hooks else None


def hook_module(ddp: Any) -> str | None:
    """The name of the module of torch that has the communication hook, or "" for the user's own."""
    if not (hooks := vars(ddp).get("_comm_hooks")):
        return None
    package, _, name = str(getattr(hooks[0][0], "__module__", "")).rpartition(".")
    return name if package.startswith("torch.") else ""


def build_reducer(ddp: Any, arguments: tuple[Any, ...]) -> None:
    """Give a wrapper a reducer as new, on its present group, with the hooks that it had.

    `_update_process_group` is not enough. It keeps the rebuilt buckets, which a replacement
    rank does not have, and hooks that hold the old group.
    """
    ddp._ddp_init_helper(*arguments[:-1], ddp.static_graph)
    if finalizes_by_hand(ddp):
        ddp.require_manual_backward_finalization = True  # the setter tells the reducer
    if ddp.static_graph:
        ddp.static_graph = False
        ddp._set_static_graph()
    if ddp.mixed_precision is not None:
        ddp.reducer._set_mixed_precision_param_dtype(ddp.mixed_precision.param_dtype)
    hooks, ddp._comm_hooks = ddp._comm_hooks, []
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)
    if (builtin := _builtin_hook(ddp)) is not None and not hooks:
        ddp._register_builtin_comm_hook(builtin)


def swap_hook_states(ddp: Any, swaps: Mapping[int, Any]) -> None:
    """Replace, by id, the groups that communication hooks were given as their state."""
    ddp._comm_hooks = [(hook, swaps.get(id(state), state)) for hook, state in ddp._comm_hooks]


def move_wrapper(ddp: Any, device: torch.device) -> None:
    """Tell a wrapper that was made on another rank which device its module is on now."""
    if ddp.device_ids:
        ddp.device_ids, ddp.output_device = [device.index], device.index


def begin_forward(ddp: Any) -> None:
    """Tell a reducer that was made during a forward what DDP had told the old one."""
    if ddp.require_backward_grad_sync:
        ddp.reducer.prepare_for_forward()


def leave_forward() -> None:
    """Undo what an exception in a compiled DDP forward can leave switched on."""
    DistributedDataParallel._active_ddp_module = None
    with contextlib.suppress(AttributeError):
        torch._C._dynamo.eval_frame.set_eval_frame(None)
