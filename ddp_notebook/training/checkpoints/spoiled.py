"""Tells the NaNs and infinities that training has caused from those that are there on purpose."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ddp_notebook._compat import torch_nn
from ddp_notebook.training import search
from ddp_notebook.training.checkpoints import folders
from ddp_notebook.training.checkpoints.contents import Contents, Entry
from ddp_notebook.training.checkpoints.reader import Reader
from ddp_notebook.training.state import nested, placeholders
from ddp_notebook.training.state.handler import StateHandler

_STATISTICS = ("running_mean", "running_var")
_EXTREMES = ("torch.ao.", "torchmetrics.")  # whose minima and maxima are infinite after a reset


def require_none(contents: Contents, paths: Iterable[str], folder: Path) -> str | None:
    """Raise ValueError if one of these tensors is spoiled, and would replace a checkpoint.

    If there is none to replace, return the path of a tensor with a NaN instead.
    """
    given, roles = contents.given, {}
    shapes = {e.tensor.shape for e in contents.entries.values() if e.owner.stored_as == "model"}
    for each in given.handlers:
        roles[each] = _Roles(each, contents.saved[each.name]["state"], shapes)
    entries = {path: contents.entries[path] for path in paths} | _pickled_tensors(contents)
    checked = {path: e.local for path, e in entries.items() if roles[e.owner].is_checked(e)}
    if not (suspects := _not_finite(checked)):
        return None
    if not (folder / folders.MANIFEST).exists():
        return next((path for path in suspects if _has_nan(checked[path])), None)
    with contextlib.ExitStack() as stack:
        reader = None
        with contextlib.suppress(OSError, ValueError):
            reader = stack.enter_context(Reader(folder, folders.checked_manifest(folder)))
        for path in suspects:
            entry, role = entries[path], roles[entries[path].owner]
            has_nan = _has_nan(entry.local)
            if not has_nan and role.may_be_infinite(entry.local):
                continue
            earlier = _earlier(reader, path, entry.tensor) if reader else None
            if _is_worse(path, entry.local, earlier, trained=role.is_trained(entry.local)):
                raise ValueError(
                    f"{path} has {'a NaN' if has_nan else 'an infinity'}, so it must not replace "
                    "the earlier checkpoint. Load that one, or save to a new path."
                )
    return None


class _Roles:
    """What each tensor of one object is to training."""

    def __init__(self, owner: StateHandler, state: Any, shapes: set[torch.Size]) -> None:
        self._owner, self._kind, self._shapes = owner, owner.stored_as, shapes
        self._in_state_dicts: set[int | None] = set()
        if self._kind in ("value", "stateful"):
            self._in_state_dicts = {_address(each) for each in _in_state_dicts(state)}

    def is_checked(self, entry: Entry) -> bool:
        """A loss or a score is not. A matrix with the shape of a model's may be its EMA."""
        if self._kind in ("model", "optimizer") or entry.local.data_ptr() in self._in_state_dicts:
            return True
        like_weights = entry.tensor.shape in self._shapes if self._shapes else self._kind != "value"
        return entry.tensor.ndim > 1 and like_weights

    def is_trained(self, tensor: torch.Tensor) -> bool:
        parameters = torch_nn.parameters_in(self._owner.value) if self._kind == "model" else []
        learnt = (_address(each) for each in parameters if each.requires_grad)
        return self._kind == "optimizer" or tensor.data_ptr() in learnt

    def may_be_infinite(self, tensor: torch.Tensor) -> bool:
        if self._kind in ("value", "stateful"):
            return tensor.data_ptr() not in self._in_state_dicts
        modules = torch_nn.submodules([self._owner.value]) if self._kind == "model" else ()
        resetting = (m for m in modules if type(m).__module__.startswith(_EXTREMES))
        held = (each for m in resetting for each in (*vars(m).values(), *m.buffers(recurse=False)))
        return tensor.data_ptr() in map(_address, filter(torch.is_tensor, held))


def _pickled_tensors(contents: Contents) -> dict[str, Entry]:
    """The dense tensors that plain objects hold. They are pickled with those, and not apart."""
    found, apart = {}, {each.local.data_ptr() for each in contents.entries.values()} | {None}
    for owner in (each for each in contents.given.handlers if each.stored_as == "value"):
        for path, holder in search.walk({owner.name: owner.value}, for_tensors=True):
            for n, tensor in enumerate(search.tensors_held(holder)):
                if _address(tensor) not in apart and not tensor.is_meta:
                    local = torch_nn.local_part(tensor.detach())
                    found[f"tensor {n} of {path}"] = Entry(tensor, local, owner)
    return found


def _in_state_dicts(state: Any) -> Iterator[torch.Tensor]:
    """The tensors of the modules' and optimizers' state dicts in nested containers."""
    if isinstance(state, dict) and (torch_nn.is_state_dict(state) or "param_groups" in state):
        yield from nested.tensors_in(state)
    elif nested.is_container(state):
        for _, member in nested.items(state):
            yield from () if type(member) in nested.ATOMS else _in_state_dicts(member)


def _address(tensor: torch.Tensor) -> int | None:
    dense = placeholders.is_stored_apart(tensor) and not torch_nn.is_overwritten(tensor)
    return int(torch_nn.local_part(tensor.detach()).data_ptr()) if dense else None


def _earlier(reader: Reader, path: str, like: torch.Tensor) -> torch.Tensor | None:
    """This rank's part of the tensor that the checkpoint has under a path, if it has its shape."""
    own = f"rank{dist.get_rank()}/{path}"
    try:
        reader.fill(own if own in reader.index else path, made := torch.empty_like(like))
    except ValueError:
        return None
    local: torch.Tensor = torch_nn.local_part(made)
    return local


def _not_finite(tensors: Mapping[str, torch.Tensor]) -> list[str]:
    """The paths of those with a NaN or an infinity. Sums are the quickest way to them."""
    sums = defaultdict[tuple[torch.device, torch.dtype], dict[str, torch.Tensor]](dict)
    for path, tensor in tensors.items():
        if tensor.is_floating_point() or tensor.is_complex():
            total = _computable(tensor).sum()
            sums[total.device, total.dtype][path] = total
    suspects = {
        path
        for alike in sums.values()
        for path, finite in zip(
            alike, torch.stack([*alike.values()]).isfinite().tolist(), strict=True
        )
        if not finite
    }
    # A sum of finite values can overflow.
    return [p for p, t in tensors.items() if p in suspects and not _computable(t).isfinite().all()]


def _is_worse(
    path: str, tensor: torch.Tensor, earlier: torch.Tensor | None, *, trained: bool
) -> bool:
    """Whether a tensor that is not finite is worse than the checkpoint's that it would replace.

    `earlier` is that one, if it has the same shape. An optimizer changes a `trained` tensor.
    """
    tensor = _computable(tensor)
    if not trained and (zero := tensor == 0).any() and (zero | (tensor == -torch.inf)).all():
        return False  # an additive mask
    if earlier is None:
        return trained or path.endswith(_STATISTICS) or bool(tensor.isnan().any())
    earlier = _computable(earlier)
    return not (tensor.isfinite() | (tensor == earlier) | (tensor.isnan() & earlier.isnan())).all()


def _has_nan(tensor: torch.Tensor) -> bool:
    return bool(_computable(tensor).isnan().any())


def _computable(tensor: torch.Tensor) -> torch.Tensor:
    """torch computes little in 8 bits, and nothing in 4, which have no NaN and no infinity."""
    if tensor.itemsize > 1:
        return tensor
    return tensor.bfloat16() if "float8" in str(tensor.dtype) else tensor.view(torch.uint8)
