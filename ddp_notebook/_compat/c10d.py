"""Adapters for the private parts of torch.distributed."""

import contextlib
import ctypes
import functools
import itertools
import os
import re
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.utils import _pytree

from ddp_notebook._compat import native as libraries
from ddp_notebook._compat import patches
from ddp_notebook._compat.patching import attributes_kept, never_compile

module: Any = distributed_c10d
native: Any = torch._C._distributed_c10d
_FUNCTIONAL = ("_c10d_functional", "_dtensor")  # the namespaces of those operators
_ERRORS = {"TIMEOUT": "a timeout", "COMM_ERROR": "an error", "REMOTE_ERROR": "a peer's error"}
# For each kind of collective, the position of the argument that is this rank's own part.
_OWN_PART = {"all_gather": 1, "gather": 1, "scatter": 0, "reduce_scatter": 0}
_OWN_PART |= {"all_reduce": 0, "reduce": 0, "broadcast": 0}
_FATAL = 3  # the highest level of torch's C++ log
_destroy = dist.destroy_process_group  # the one that cells see spares the default group
_ALONE = "alone-"  # begins the names of the groups that are made while the default one is set aside
_new_number = itertools.count().__next__


def source_of(work: Any) -> int:
    """The rank, within its group, that a finished receive from any source was sent by."""
    return int(work._source_rank())


def live_groups() -> dict[dist.ProcessGroup, tuple[str, tuple[int, ...]]]:
    """The groups that this rank is in, oldest first, each with its name and its ranks.

    These are the ranks of the first default group, even while that is set aside.
    """
    try:
        names, ranks = dict(module._world.pg_names), dict(module._world.pg_group_ranks)
    except AttributeError:
        return {}
    return {
        group: (name, (next(iter(names)).rank(),) if is_alone(name) else tuple(ranks[group]))
        for group, name in names.items()
        if group in ranks
    }


def is_alone(name: str) -> bool:
    """Whether the group of this name was made while the default group was set aside."""
    return name.startswith(_ALONE)


@contextlib.contextmanager
def default_group_set_aside() -> Iterator[None]:
    """Leave torch with no default group, so that one of this process alone can be formed.

    The groups made within the block have names of their own, and are destroyed at its end.
    """
    default, earlier, count = dist.group.WORLD, set(live_groups()), group_count()

    def new_name(*args: Any, **kwargs: Any) -> str:
        return f"{_ALONE}{_new_number()}"

    try:
        module._update_default_pg(None)
        with patches.group_name.replaced(lambda _: new_name):
            yield
    finally:
        module._update_default_pg(default)
        set_group_count(count)
        for group in reversed([each for each in live_groups() if each not in earlier]):
            _destroy(group)


@contextlib.contextmanager
def groups_hidden_from_lookups() -> Iterator[None]:
    """Within the block, functional collectives and DTensors cannot find today's groups by name."""
    names = {name: group for group, (name, _) in live_groups().items()}
    try:
        for name in names:
            native._unregister_process_group(name)
        yield
    finally:
        for name, group in names.items():
            native._register_process_group(name, group)


@contextlib.contextmanager
def fake_peers() -> Iterator[None]:
    """Within the block this process is rank 0 of as many as before, and waits for none of them.

    The default group's collectives give tensors of the right shapes, with this process's values.
    """
    import torch.testing._internal.distributed.fake_pg  # noqa: F401  (it registers the backend)

    size = dist.get_world_size()
    with default_group_set_aside():
        with attributes_kept(sys, "excepthook"):  # torch wraps it once more on each init
            dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=size)
        yield


def members(group: Any) -> tuple[int, ...]:
    return live_groups().get(group, ("", ()))[1]


def groups_shared_with(ranks: Collection[int]) -> int:
    """How many of this rank's groups have one of these ranks too."""
    return sum(not set(own).isdisjoint(ranks) for _, own in live_groups().values())


def sequence_number(group: Any) -> int:
    """How many operations were issued on a group. Gloo counts sends and receives too."""
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):  # a backend that does not count
        return 0


def _main_backend(group: Any) -> Any:
    devices = sorted(group._device_types, key=lambda device: device.type == "cpu")
    return group._get_backend(devices[0]) if devices else group


def backend_of(group: Any) -> str:
    """The backend that a group's sequence number counts for, by the name that it records under.

    The group's own name for it will not do: from torch 2.15, "nccl" is served by "nccl2".
    """
    return str(_main_backend(group).name())


def is_streamed(group: Any) -> bool:
    """Whether a group's operations are queued on a device's stream, and so return at once."""
    return backend_of(group).startswith(("nccl", "xccl"))


def takes_cpu(group: Any) -> bool:
    """Whether a group has a backend for tensors on the CPU, as "cpu:gloo,cuda:nccl" has."""
    return any(device.type == "cpu" for device in group._device_types)


def is_for_the_cpu(arguments: Any) -> bool:
    """Whether a collective's tensors, or else a barrier's options, name the CPU."""
    devices = (getattr(each, "device", None) for each in _pytree.tree_leaves(arguments))
    return next(filter(None, devices), torch.device("cpu")).type == "cpu"


def await_watchdog(group: Any) -> None:
    """Wait until NCCL's watchdog has let go of a group's finished operations and their tensors.

    It looks ten times a second. Call it only when none is running. Other backends have no watchdog.
    """
    with contextlib.suppress(RuntimeError):
        group._wait_for_pending_works()


def error_of(group: Any) -> str:
    """What NCCL's watchdog has reported for a group, in words."""
    with contextlib.suppress(AttributeError, RuntimeError):
        return _ERRORS.get(_main_backend(group).get_error().name, "")
    return ""


def fill_rank_list(group: Any) -> None:
    """Fill in the list of ranks of a default group's NCCL backend.

    torch 2.11 fills that in only for a process's first group. Splitting a later one, as a device
    mesh does, reads past the end of the empty list.
    """
    with contextlib.suppress(AttributeError):
        options = _main_backend(group).options
        options.global_ranks_in_group = options.global_ranks_in_group or list(range(group.size()))


def new_group_arguments(
    args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[int, int | None, tuple[int, ...], str, Any, str]:
    """Of a call to `_new_process_group_helper`: size, own rank, ranks, backend, store and name.

    The own rank is None outside the group, and the ranks are empty for the default group.
    """
    size, own_rank, ranks, backend, store = args[:5]
    name = args[5] if len(args) > 5 else kwargs["group_name"]
    return size, own_rank, tuple(ranks), str(backend), store, name


def wrap_functional_collectives(device_type: str, wrapper: Callable[..., Any]) -> list[Any]:
    """Have those on this type of device go to ``wrapper(issue, group, kind, inputs)``.

    Compiled or not, they never call a group's Python methods. This lasts for as long as the result
    is kept.
    """
    spaces = {each: torch.library.Library(each, "IMPL") for each in _FUNCTIONAL}

    def kernel_for(operator: Any, kind: str, position: int) -> Callable[..., Any]:
        own = torch._C.DispatchKey.CompositeExplicitAutograd

        @never_compile
        def kernel(*args: Any, **kwargs: Any) -> Any:
            issue = functools.partial(operator._op_dk, own, *args, **kwargs)
            if isinstance(group := args[position], str):
                group = native._resolve_process_group(group)
            elif isinstance(group, torch.ScriptObject):
                group = dist.ProcessGroup.unbox(group)
            return wrapper(issue, group, kind, args[0] if isinstance(args[0], list) else args[:1])

        return kernel

    for each in torch._C._dispatch_get_all_op_names():
        space, _, name = each.partition("::")
        if space not in spaces or "." in name:
            continue
        operator = getattr(getattr(torch.ops, space), name).default
        parameters = [parameter.name for parameter in operator._schema.arguments]
        kind = collective_kind(name.removeprefix("shard_dim_"))
        if kind in (*_OWN_PART, "all_to_all") and "group_name" in parameters:
            kernel = kernel_for(operator, kind, parameters.index("group_name"))
            spaces[space].impl(name, kernel, device_type.upper())
    return list(spaces.values())


@functools.cache
def collective_kind(method: str) -> str:
    """The kind of collective that a method of a group issues, as Python spells it."""
    name, kinds = method.replace("_", ""), (*_OWN_PART, "all_to_all")
    return next((each for each in kinds if name.startswith(each.replace("_", ""))), name)


def collective_tensors(method: str, args: Sequence[Any], size: int) -> tuple[str, list[Any]]:
    """The kind of a call to a group's method, and the tensors whose shapes all ranks must share.

    For an all-to-all they are the output from each of the `size` ranks, and then the input to each.
    """
    name, kind = method.replace("_", ""), collective_kind(method)
    if name == "alltoall":
        return "all_to_all", [*args[0], *args[1]]
    if name.startswith("alltoall"):
        pieces = (
            tensor.detach().split(list(sizes)) if sizes else tensor.detach().tensor_split(size)
            for tensor, sizes in zip(args[:2], args[2:4], strict=True)
        )
        return "all_to_all", [piece for each in pieces for piece in each]
    if kind not in _OWN_PART:
        return kind, []
    own = args[_OWN_PART[kind]]
    if name in ("allgather", "reducescatter"):  # on NCCL, each rank's part may have its own size
        parts = args[1 - _OWN_PART[kind]]
        parts = parts if isinstance(parts[0], torch.Tensor) else parts[0]
        own = parts if len({part.shape for part in parts}) > 1 else own
    return kind, [own] if isinstance(own, torch.Tensor) else list(own)


def has_hooked_recorders() -> bool:
    """Whether this torch can record a group's operations through a hook."""
    return hasattr(getattr(module, "_world", None), "pg_flight_recorder_hooks")


def is_hooked(group: Any) -> bool:
    """Whether a hook records this group's operations, and not the backend itself."""
    hooked = getattr(module._world, "pg_flight_recorder_hooks", ())
    return group in hooked and backend_of(group) not in ("nccl", "xccl")


def timeout_of(group: Any) -> float | None:
    """A group's timeout in seconds."""
    with contextlib.suppress(AttributeError, RuntimeError):
        return float(_main_backend(group).options._timeout.total_seconds())
    return None


def communicator_of(group: Any) -> int:
    """The address of a group's NCCL communicator on the calling thread's device, or 0.

    The older backend takes locks for this, with the GIL held. It also holds them while it splits
    the communicator, and while it aborts it.
    """
    with contextlib.suppress(AttributeError, RuntimeError):
        backend = _main_backend(group)
        return int(backend.comm_ptr if backend_of(group) == "nccl2" else backend._comm_ptr())
    return 0


def revoke(communicator: int) -> bool:
    """End a communicator's operations without freeing it. Returns whether NCCL can, from 2.28.7.

    NCCL tells its kernels to stop before it makes any CUDA call.
    """
    function = libraries.function("ncclCommRevoke") if communicator else None
    return function is not None and function(ctypes.c_void_p(communicator), 0) == 0


def discard_groups(untouched: Collection[Any]) -> None:
    """Drop every group. Abort those on a device first, or this waits for their kernels.

    The `untouched` ones are forgotten without being shut down.
    """
    with patches.group_shutdown.replaced(
        lambda shutdown: lambda group: None if group in untouched else shutdown(group)
    ):
        if dist.is_initialized():
            _destroy()
    set_group_count(0)  # a failed init has counted too


def group_count() -> int:
    """The counter from which the next group gets its name."""
    with contextlib.suppress(AttributeError):
        return int(module._world.group_count)
    return 0


def set_group_count(count: int) -> None:
    with contextlib.suppress(AttributeError):
        module._world.group_count = count


def naming_next_group(name: str) -> contextlib.AbstractContextManager[None]:
    """Give a new group an old one's name, by which meshes and compiled graphs look it up."""
    return patches.group_name.replaced(lambda _: lambda *args, **kwargs: name)


def mute_log(muted: bool) -> None:
    """Turn torch's C++ log off or on, unless the user has chosen its level.

    An abort makes torch log a page of C++ frames for the waits that it ends, and the watchdog
    may take it for a failure.
    """
    if "TORCH_CPP_LOG_LEVEL" not in os.environ:
        level, usual = _log_level()
        level.value = _FATAL if muted else usual


@functools.cache
def _log_level() -> tuple[ctypes.c_int, int]:
    level = libraries.integer("FLAGS_caffe2_log_level")
    return level, level.value


@contextlib.contextmanager
def without_gloos_greeting() -> Iterator[None]:
    """Drop the line that torch 2.10's Gloo prints for each new group. It has no switch for that.

    The rest of what is printed within the block comes out at its end.
    """
    if torch.__version__ >= "2.11.0a0":
        yield
        return
    with tempfile.TemporaryFile() as held, open(os.dup(1), "wb") as output:
        os.dup2(held.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(output.fileno(), 1)
            held.seek(0)
            output.write(re.sub(rb"\[Gloo\] Rank \d+ is connected to .*\n", b"", held.read()))
