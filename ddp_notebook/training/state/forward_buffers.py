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


@dataclass
class _Buffer:
    """A buffer as it was before the first of the forwards that have changed it since."""

    module: torch.nn.Module
    name: str
    tensor: torch.Tensor
    values: torch.Tensor  # in host memory
    writes: dict[torch.Tensor, int]  # of the parameters of the module that was called
    after: Checksum  # the last forward

    def is_as_left(self) -> bool:
        """Whether nothing has changed it since the last forward."""
        return int(Checksum(getattr(self.module, self.name, None))) == int(self.after)

    def put_back(self) -> None:
        trained = any(torch_nn.write_count(p) != count for p, count in self.writes.items())
        if not trained and self.is_as_left() and int(self.after) != int(Checksum(self.values)):
            if self.tensor.shape != self.values.shape:
                self.tensor.data = torch.empty_like(self.values, device=self.tensor.device)
            with torch.inference_mode(self.tensor.is_inference()):
                self.tensor.data.copy_(self.values)
            setattr(self.module, self.name, self.tensor)


@contextlib.contextmanager
def undone(modules: Collection[int]) -> Iterator[None]:
    """After the block, undo what calls of modules did to the buffers of those with these ids.

    A buffer stays if other code has changed it since, or if the called module's weights were.
    """
    buffers: dict[tuple[int, str], _Buffer] = {}
    caller = os.getpid(), threading.get_ident()

    def before(root: torch.nn.Module) -> list[_Buffer]:
        found = []
        for module in (each for each in torch_nn.submodules([root]) if id(each) in modules):
            for name, tensor in module.named_buffers(recurse=False):
                if type(tensor) is not torch.Tensor or tensor.is_meta:
                    continue
                known = buffers.get((id(module), name))
                if known is None or not known.is_as_left():
                    writes = {p: torch_nn.write_count(p) for p in torch_nn.parameters_in(root)}
                    values = tensor.detach().to("cpu", copy=True)
                    known = _Buffer(module, name, tensor, values, writes, Checksum(tensor))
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
                    each.after = Checksum(getattr(each.module, each.name, None))

        return call

    try:
        with patches.module_call.replaced(watching):
            yield
    finally:
        for each in buffers.values():
            each.put_back()
