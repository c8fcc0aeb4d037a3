"""Gets each object's saved state ready to be assigned, with little memory.

A tensor that an object lacks, such as a new optimizer's state, is read at once into new memory. So
are small ones. The large tensors of models and optimizers are only checked, and are read again,
straight into their places, when the object is assigned.
"""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ddp_notebook._compat import torch_nn
from ddp_notebook.training import process
from ddp_notebook.training.checkpoints.objects import handler_of
from ddp_notebook.training.checkpoints.reader import Reader
from ddp_notebook.training.state import placeholders
from ddp_notebook.training.state.containers import ContainerHandler
from ddp_notebook.training.state.handler import Saved, StateHandler

STAGED_BYTES = 24 << 20  # of second copies, in all


@dataclass
class Assignment:
    """One object, and the checked state that it is to get."""

    handler: StateHandler
    saved: Saved
    reader: Reader
    unread: list[tuple[str, torch.Tensor]] = field(default_factory=list)  # keys, and their places

    def assign(self) -> None:
        for key, tensor in self.unread:
            self.reader.fill(key, tensor)
        self.handler.assign(self.saved)

    def parts(self) -> Iterator["Assignment"]:
        """Itself, after an assignment for each object inside it that is to keep its identity."""
        if not isinstance(self.handler, ContainerHandler):
            yield self
            return
        inner: list[Assignment] = []

        def fill_in_place(path: str, own: Any, loaded: Any) -> bool:
            if fills := type(handler := handler_of(own, path)) is not StateHandler:
                saved = handler.choose(handler_of(loaded).saved({}), list, {})
                inner.append(Assignment(handler, saved, self.reader))
            return fills

        around = self.handler.without(self.saved, fill_in_place)
        yield from (part for each in inner for part in each.parts())
        yield Assignment(self.handler, around, self.reader)


def require_shapes(handler: StateHandler, saved: Saved) -> None:
    """Raise ValueError unless each of an object's tensors can take the saved one."""
    stored = placeholders.leaves(saved["state"], handler.name, placeholders.is_placeholder)
    templates = handler.templates(saved)
    for path in filter(templates.__contains__, stored):
        if tuple((like := templates[path]).shape) != (shape := stored[path]["shape"]):
            raise ValueError(
                f"{path} has the shape {list(like.shape)}, and was saved with {list(shape)}. "
                "Build it as it was when it was saved."
            )
        if like.is_meta:
            raise ValueError(
                f"{path} is on the meta device, and can hold no values. Call "
                "to_empty(device=device) on its model first."
            )


def prepared(chosen: list[tuple[StateHandler, Saved]], reader: Reader) -> list[Assignment]:
    """Read or check every tensor of these states. Raises ValueError, and changes no object."""
    templates = [handler.templates(saved) for handler, saved in chosen]
    places = [handler.places(saved) for handler, saved in chosen]
    sizes = [
        (torch_nn.local_part(tensor).nbytes, n, path)
        for n, own in enumerate(places)
        for path, tensor in own.items()
    ]
    room = STAGED_BYTES
    for nbytes, n, path in sorted(sizes):
        if (room := room - nbytes) >= 0:
            del places[n][path]
    assignments = []
    for (handler, saved), like, own in zip(chosen, templates, places, strict=True):
        assignment = Assignment(handler, saved, reader)
        tensor_for = functools.partial(_tensor_for, assignment, like, own)
        assignment.saved = placeholders.mapped_saved(saved, handler.name, tensor_for)
        assignments.append(assignment)
    return assignments


def _tensor_for(
    assignment: Assignment,
    templates: Mapping[str, torch.Tensor],
    places: Mapping[str, torch.Tensor],
    path: str,
    leaf: Any,
) -> Any:
    """In a placeholder's place, the tensor that has its values or will get them."""
    if not placeholders.is_placeholder(leaf):
        return leaf
    key, like = leaf[placeholders.KEY] or path, templates.get(path)
    kind = assignment.handler.stored_as
    if (place := places.get(path)) is not None:
        assignment.reader.fill(key, place, check_only=True)
        assignment.unread.append((key, place))
        return place
    if like is not None and torch_nn.is_dtensor(like):
        made = torch.empty_like(like.detach(), dtype=leaf["dtype"])
    elif kind == "optimizer" and like is not None and placeholders.is_stored_apart(like):
        # It keeps this tensor, and its fused kernels need the parameter's strides.
        made = torch.empty_like(
            like, dtype=leaf["dtype"], device=like.device if like.ndim else "cpu"
        )
    else:
        # A model or an optimizer copies to its device by itself. Others may keep what they get.
        keeps = leaf["on_device"] and kind not in ("model", "optimizer")
        device = process.local_device() if keeps else "cpu"
        made = torch.empty(leaf["shape"], dtype=leaf["dtype"], device=device)
    assignment.reader.fill(key, made)
    return made
