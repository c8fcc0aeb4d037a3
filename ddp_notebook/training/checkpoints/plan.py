"""Decides which rank writes which tensor, and where. Every rank computes the same plan."""

from collections.abc import Mapping, Sequence
from typing import Any

from ddp_notebook._compat.dcp_files import Chunk, Shape, StoredTensor
from ddp_notebook.training.checkpoints import archives

# What a rank says of one tensor: its shape and dtype, the offsets and the sizes of the rank's
# block of it, a checksum of that block, and the first of the rank's paths to the same memory.
Offer = tuple[Shape, Any, Shape, Shape, int, str]
_Block = tuple[str, Shape, Shape]  # a key, offsets and sizes


def file_of(rank: int) -> str:
    return f"__{rank}_0.distcp"


class Plan:
    """The layout of a save. What several ranks or several paths hold alike is written once.

    Attributes:
        keys: For each rank, the key in the checkpoint of each of its paths.
        writes: For each rank, the paths of the tensors in its file, in order.
        lengths: For each rank, the bytes that those take.
        index: Where each key's chunks will be.
    """

    def __init__(self, offers: Sequence[Mapping[str, Offer]]) -> None:
        self.keys: list[dict[str, str]] = [{} for _ in offers]
        self.writes: list[list[str]] = [[] for _ in offers]
        self.lengths = [0] * len(offers)
        self.index: dict[str, StoredTensor] = {}
        holders: dict[_Block, list[tuple[int, str]]] = {}
        checksums: dict[str, dict[tuple[Shape, Shape], int]] = {}  # by key and block
        for rank, own in enumerate(offers):
            for path, (shape, dtype, offsets, sizes, checksum, _) in own.items():
                key, block = path, (offsets, sizes)
                if (stored := self.index.get(path)) and not (
                    stored[:2] == (shape, dtype) and _joins(block, checksum, checksums[path])
                ):
                    key = f"rank{rank}/{path}"
                if key not in self.index:
                    self.index[key], checksums[key] = StoredTensor(shape, dtype, []), {}
                checksums[key][block], self.keys[rank][path] = checksum, key
                holders.setdefault((key, offsets, sizes), []).append((rank, path))
        placed: dict[_Block, Chunk] = {}
        for (key, offsets, sizes), ranks in holders.items():
            rank, path = ranks[0]
            if (first := offers[rank][path][-1]) != path:  # a tied weight
                chunk = placed[self.keys[rank][first], offsets, sizes]
            else:
                rank = min((each for each, _ in ranks), key=self.lengths.__getitem__)
                length = archives.frame(sizes, self.index[key].dtype).length
                chunk = Chunk(offsets, sizes, file_of(rank), self.lengths[rank], length)
                self.writes[rank].append(path)
                self.lengths[rank] += length
            placed[key, offsets, sizes] = chunk
            self.index[key].chunks.append(chunk)


def overlap(first: tuple[Shape, Shape], second: tuple[Shape, Shape]) -> list[range]:
    """The indices in each dimension that two blocks share. A block is offsets and sizes."""
    dimensions = zip(*first, *second, strict=True)
    return [range(max(a, b), min(a + m, b + n)) for a, m, b, n in dimensions]


def _joins(
    block: tuple[Shape, Shape], checksum: int, others: Mapping[tuple[Shape, Shape], int]
) -> bool:
    """Whether a block equals one of the others, or lies beside them all."""
    if block in others:
        return others[block] == checksum
    return not any(all(overlap(block, other)) for other in others)
