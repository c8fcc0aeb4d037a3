"""What the two ends of a push or a pull tell each other before the bytes go."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Holdings:
    """A list of what the receiver of a transfer has already."""

    classes: frozenset[str]  # fingerprints
    variables: frozenset[str] | None = None  # None if functions must bring all their globals


@dataclass(frozen=True)
class Manifest:
    """The layout of a transfer: a pickle, the buffers that it refers to, then tensors' storages."""

    names: tuple[str, ...]
    pickled: int  # these three are sizes
    buffers: tuple[int, ...]
    storages: tuple[int, ...]
    sources: dict[str, list[str]]  # the cells that its functions come from, by file name
    needed: tuple[str, ...]  # those of the names that come only because a function uses them
    borrowed: tuple[str, ...]  # the receiver's variables that functions will use instead of ours
    unbound: tuple[str, ...] = ()  # the globals that its functions use, and that the sender lacks

    @property
    def size(self) -> int:
        return self.pickled + sum(self.buffers) + sum(self.storages)


@dataclass(frozen=True)
class Parcel:
    """A whole transfer in one message."""

    manifest: Manifest
    data: bytes
