"""What the receiver of a push or a pull is told before the bytes come."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Manifest:
    """The bytes are a pickle, then the buffers that it refers to, then the tensors' storages."""

    names: tuple[str, ...]
    pickled: int  # these three are sizes
    buffers: tuple[int, ...]
    storages: tuple[int, ...]
    incomplete: frozenset[int]  # scopes whose functions use variables that the sender lacks
    sources: dict[str, list[str]]  # the cells that its functions come from, by file name

    @property
    def size(self) -> int:
        """How many bytes will come."""
        return self.pickled + sum(self.buffers) + sum(self.storages)
