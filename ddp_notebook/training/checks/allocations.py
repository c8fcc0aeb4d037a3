"""Counts the bytes of the tensors that a step makes, and stops it at a limit."""

import math
import weakref
from typing import Any

import torch

from ddp_notebook._compat import dispatch, torch_nn
from ddp_notebook.training.checks import isolation
from ddp_notebook.views.words import size


class Allocations:
    """The counts for operators that go through `run`, which also refuses to wait for a peer.

    The limit is for a CPU, where the system would end the process and not raise an error.
    """

    def __init__(self, limit: float = math.inf) -> None:
        self.limit = limit
        self.held = self.peak = self.total = 0

    def restart(self) -> None:
        self.peak, self.total = self.held, 0

    def run(self, operation: dispatch.Operation) -> Any:
        isolation.refuse_peers(operation)
        result = operation.run()
        earlier = _storages(operation.arguments)
        for key, storage in _storages(result).items():
            if key not in earlier:
                weakref.finalize(storage, self._add, -storage.nbytes())
                self._add(storage.nbytes())
                self.total += storage.nbytes()
        if self.held > self.limit:
            raise torch.OutOfMemoryError(f"out of memory: this rank may use {size(self.limit)}")
        return result

    def _add(self, nbytes: int) -> None:
        self.held += nbytes
        self.peak = max(self.peak, self.held)


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    tensors = (each for each in torch_nn.tree_leaves(values) if isinstance(each, torch.Tensor))
    storages = (p.untyped_storage() for each in tensors for p in torch_nn.plain_parts(each) or ())
    return {id(each): each for each in storages}
