"""Keeps an object's state while its own code loads another, with large tensors in a file."""

import contextlib
import io
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ddp_notebook._compat import torch_nn
from ddp_notebook.training.checkpoints import archives
from ddp_notebook.training.state import nested, placeholders
from ddp_notebook.training.state.handler import StateHandler, backup

IN_MEMORY_BYTES = 24 << 20


@dataclass
class _InFile:
    """A tensor whose values wait in the file, from this position on."""

    tensor: torch.Tensor
    start: int
    in_place: bool  # whether they go back into it, or into a new one for the object to load


class Backups(contextlib.ExitStack):
    """The backups of one load, until it is closed."""

    def __init__(self) -> None:
        super().__init__()
        self._room = IN_MEMORY_BYTES
        self._file: Any = None

    def of(self, handler: StateHandler, places: Iterable[torch.Tensor]) -> Callable[[], None]:
        """A function that puts an object back. `places` are the tensors that will be read into."""
        overwritten = set(map(_memory, places))

        def keep(value: Any) -> Any:
            if torch_nn.is_overwritten(value):
                return value
            if not placeholders.is_stored_apart(value):
                return nested.on_host(value)
            local, in_place = torch_nn.local_part(value.detach()), _memory(value) in overwritten
            if not in_place and local.nbytes <= self._room:
                self._room -= local.nbytes
                return nested.on_host(value)
            try:
                return _InFile(value.detach(), self._write(local), in_place)
            except OSError as error:
                raise OSError(
                    f"{handler.name} runs code of its own to load, so a copy of it has to wait in "
                    f"{tempfile.gettempdir()}, which failed: {error.strerror}. Free some room "
                    "there, or set tempfile.tempdir to another folder."
                ) from None

        def assign(saved: Any) -> None:
            handler.assign(nested.rebuilt(saved, self._read))

        return backup(handler, handler.saved({}), assign, keep)

    def _write(self, tensor: torch.Tensor) -> int:
        if self._file is None:
            self._file = self.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        with open(self._file.fileno(), "wb", closefd=False) as file:
            start = file.seek(0, io.SEEK_END)
            file.writelines(archives.value_bytes(tensor))
        return start

    def _read(self, kept: Any) -> Any:
        if not (isinstance(kept, _InFile) and self._file):
            return kept
        tensor = kept.tensor if kept.in_place else torch.empty_like(kept.tensor)
        local = torch_nn.local_part(tensor)
        rows = archives.rows_in_a_piece(local.shape, local.dtype)
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(kept.start)
            for part in local.split(rows) if local.ndim else (local,):
                piece = torch.empty(part.shape, dtype=part.dtype, device="cpu")
                file.readinto(archives.memory_of(piece))
                nested.copy_into(part, piece)
        return tensor


def _memory(tensor: torch.Tensor) -> tuple[int, torch.Size]:
    local = torch_nn.local_part(tensor.detach())
    return local.data_ptr(), local.shape
