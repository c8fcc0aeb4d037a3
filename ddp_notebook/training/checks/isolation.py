"""Contexts in which a user's step runs on one rank, and needs no other."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ddp_notebook._compat import c10d, dispatch, torch_ddp, torch_nn
from ddp_notebook.training import model_records
from ddp_notebook.training.alone import world_of_one


@contextlib.contextmanager
def without_ddp(ddp: DistributedDataParallel | None) -> Iterator[None]:
    """Within the block no wrapper communicates, and no forward counts as training.

    The reducer of `ddp` is released, since it would count the gradients. Its next use builds one.
    """
    if ddp is not None:
        model_records.of_any(ddp).release_reducer()
    wrappers = {ddp, *(each.reference() for each in model_records.live())}
    with contextlib.ExitStack() as stack:
        for each in wrappers:
            if each is not None:
                stack.enter_context(torch_ddp.bypassed(each))
        yield


Place = tuple[dict[str, Any], str]  # a namespace, and a name in it


def numbered_places(
    namespaces: Sequence[dict[str, Any]], gathered: Callable[[Any], list[Any]]
) -> list[Place]:
    """Where `rank` or `world_size` has that value on every rank. A LoRA layer's `rank` has not."""
    real = {"rank": dist.get_rank(), "world_size": dist.get_world_size()}
    own = {
        (position, name)
        for position, variables in enumerate(namespaces)
        for name in (*real, *map(str.upper, real))
        if type(variables.get(name)) is int and variables[name] == real[name.lower()]
    }
    return [(namespaces[position], name) for position, name in own.intersection(*gathered(own))]


@contextlib.contextmanager
def as_one_process(places: Iterable[Place]) -> Iterator[None]:
    """A world of one, in which the `numbered_places` are 0 and 1 too."""
    with contextlib.ExitStack() as stack:
        for variables, name in places:
            stack.callback(variables.__setitem__, name, variables[name])
            variables[name] = 0 if name.lower() == "rank" else 1
        stack.enter_context(world_of_one())
        yield


class WeightKeeper(contextlib.ExitStack):
    """A context that puts back the parameters which a forward changes, as it may a teacher's.

    Only those are copied, so `before` must see each operator of the first step.
    """

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._unsaved: dict[int, list[torch.Tensor]] = {}  # by the address of their storage
        for each in parameters:
            self.callback(setattr, each, "data", each.data)
            self._unsaved.setdefault(_address(each), []).append(each)

    def before(self, operation: dispatch.Operation) -> None:
        for tensor in operation.written:
            if found := self._unsaved.pop(_address(tensor), None):
                self.enter_context(_values_kept(found))


def _address(tensor: torch.Tensor) -> int:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else id(tensor)


def refuse_peers(operation: dispatch.Operation) -> None:
    """Raise if this is a collective that would wait for another process."""
    if not operation.is_collective:
        return
    name = operation.group_name()
    if any(name == own and len(ranks) > 1 for own, ranks in c10d.live_groups().values()):
        raise RuntimeError(
            "step communicates over a process group that was made earlier, so one rank cannot run "
            "it alone. Have it use the default group."
        )


@contextlib.contextmanager
def modules_kept(model: torch.nn.Module) -> Iterator[None]:
    """After the block, the modules have the buffers and plain attributes that they had before.

    One whose parameters were made or renamed meanwhile, as by pruning, needs its new attributes.
    """
    modules = torch_nn.submodules([model])
    layouts = list(map(_layout, modules))
    tables = [[(t, dict(t)) for t in (vars(each), torch_nn.own_buffers(each))] for each in modules]
    # A scripted module's mode is in no table, and a frozen one has none.
    modes = [(each, each.training) for each in modules if hasattr(each, "training")]
    try:
        with _values_kept(model.buffers()):
            yield
    finally:
        for each, layout, own in zip(modules, layouts, tables, strict=True):
            for table, items in own if _layout(each) == layout else ():
                for name in table.keys() - items.keys():
                    del table[name]
                table.update(items)
        for each, mode in modes:
            each.training = mode


def _layout(module: torch.nn.Module) -> list[tuple[str, type]]:
    return [(name, type(each)) for name, each in module.named_parameters(recurse=False)]


@contextlib.contextmanager
def _values_kept(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """After the block, these tensors have their values back. The copies wait on the host."""
    kept = [(each, each.data, each.detach().to("cpu", copy=True)) for each in tensors]
    try:
        yield
    finally:
        for tensor, data, values in kept:
            if _address(tensor) not in (_address(data), id(tensor)):  # its `data` was assigned
                tensor.data = data
            # An expanded one can have been written by nobody.
            if 0 not in (data.stride() if data.layout == torch.strided else ()):
                with torch.inference_mode():  # in which tensors of either kind can be written
                    data.copy_(values)
