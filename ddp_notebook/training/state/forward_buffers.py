"""Puts back the buffers that forwards have changed, and leaves those that were set on purpose."""

import contextlib
import os
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ddp_notebook._compat import patches, torch_nn
from ddp_notebook.training.state.checksums import Checksum

_SAMPLED = 4096  # elements of a buffer


@dataclass
class _Buffer:
    """A buffer as it was before the first of the forwards that have used it since."""

    module: torch.nn.Module
    name: str
    tensor: torch.Tensor
    values: torch.Tensor  # in host memory
    writes: dict[torch.Tensor, int]  # of the parameters of the module that was called
    attributes: dict[str, Any]  # the module's, which may describe it, as a cache's length does

    def note_forward(self) -> None:
        self._left, self._left_attributes = self._fingerprint(), dict(vars(self.module))

    def is_as_left(self) -> bool:
        """Whether nothing has changed it since the last forward."""
        return int(self._fingerprint()) == int(self._left)

    def put_back(self) -> None:
        trained = any(torch_nn.write_count(p) != count for p, count in self.writes.items())
        if trained or not self.is_as_left():
            return
        if self.tensor.shape != self.values.shape:
            self.tensor.data = torch.empty_like(self.values, device=self.tensor.device)
        if not torch.equal(self.tensor.cpu(), self.values):  # an expanded mask cannot be written
            with torch.inference_mode(self.tensor.is_inference()):
                self.tensor.data.copy_(self.values)
        setattr(self.module, self.name, self.tensor)
        own = vars(self.module)
        for key, left in self._left_attributes.items():
            if key in self.attributes and key != "training" and own.get(key) is left:
                own[key] = self.attributes[key]

    def _fingerprint(self) -> Checksum:
        """A write through `.data` is not counted, so some of the values are taken too."""
        now = getattr(self.module, self.name, None)
        if not isinstance(now, torch.Tensor):
            return Checksum(None)
        sample = now.detach().flatten()[:: now.numel() // _SAMPLED + 1]
        return Checksum((id(now), torch_nn.write_count(now), sample))


_followed: dict[tuple[int, str], _Buffer] = {}  # within `undone`, by a module's id and a name


def to_put_back(*, exact: bool) -> dict[int, torch.Tensor]:
    """The values that `undone` will give buffers, by their ids. `exact` waits for the device."""
    return {id(b.tensor): b.values for b in _followed.values() if not exact or b.is_as_left()}


@contextlib.contextmanager
def undone(modules: Collection[int]) -> Iterator[None]:
    """After the block, undo what calls of modules did to the buffers of those with these ids.

    A buffer stays if other code has changed it since, or if the called module's weights were.
    """
    buffers = _followed
    caller = os.getpid(), threading.get_ident()

    def before(root: torch.nn.Module) -> list[_Buffer]:
        found, writes = [], dict[torch.Tensor, int]()
        for module in (each for each in torch_nn.submodules([root]) if id(each) in modules):
            for name, tensor in module.named_buffers(recurse=False):
                if type(tensor) is not torch.Tensor or tensor.is_meta or tensor.is_sparse:
                    continue
                known = buffers.get((id(module), name))
                if known is None or not known.is_as_left():
                    writes = writes or {
                        p: torch_nn.write_count(p) for p in torch_nn.parameters_in(root)
                    }
                    values = tensor.detach().to("cpu", copy=True)
                    known = _Buffer(module, name, tensor, values, writes, dict(vars(module)))
                    known.note_forward()
                    buffers[id(module), name] = known
                found.append(known)
        return found

    def watching(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or (os.getpid(), threading.get_ident()) != caller:
                return original(module, *args, **kwargs)
            watched = before(module)
            try:
                # Inner calls need no watching, and compiled code must find torch's own function.
                with patches.module_call.replaced(lambda _: original):
                    return original(module, *args, **kwargs)
            finally:
                for each in watched:
                    each.note_forward()

        return call

    try:
        with patches.module_call.replaced(watching):
            yield
    finally:
        followed = list(buffers.values())
        buffers.clear()
        for each in followed:
            each.put_back()
