"""Adapters for `.metadata`, the index of a checkpoint of torch.distributed.checkpoint."""

import functools
import io
import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

Shape = tuple[int, ...]
_RECORDS = ("torch.distributed.checkpoint.", "pathlib")  # the modules of its classes


class Chunk(NamedTuple):
    """A block of a tensor, and where its `torch.save` archive lies."""

    offsets: Shape
    sizes: Shape
    file: str
    start: int
    length: int


class StoredTensor(NamedTuple):
    """A tensor in a checkpoint. It has one chunk, or one for each shard."""

    shape: Shape
    dtype: torch.dtype
    chunks: list[Chunk]


def shard_offsets(tensor: Any) -> Shape:
    """Where this rank's part of a DTensor begins in the whole."""
    return tuple(tensor.__create_chunk_list__()[0].offsets)


def index_bytes(tensors: Mapping[str, StoredTensor]) -> bytes:
    from torch.distributed.checkpoint import filesystem, metadata  # which takes a second

    size = functools.cache(torch.Size)

    @functools.cache  # a record that many tensors share is pickled once
    def record(shape: Shape, dtype: torch.dtype, *blocks: tuple[Shape, Shape]) -> Any:
        chunks = [metadata.ChunkStorageMetadata(*map(size, block)) for block in blocks]
        return metadata.TensorStorageMetadata(metadata.TensorProperties(dtype), size(shape), chunks)

    records, places = {}, {}
    for key, (shape, dtype, chunks) in tensors.items():
        records[key] = record(shape, dtype, *(chunk[:2] for chunk in chunks))
        for chunk in chunks:
            place = filesystem._StorageInfo(chunk.file, chunk.start, chunk.length)
            places[metadata.MetadataIndex(key, chunk.offsets)] = place
    paths = {key: tuple(key.split(".", 1)) for key in tensors}
    return pickle.dumps(metadata.Metadata(records, paths, places, version="1.0.0"), 4)


class _Record:
    """Takes the place of each of the index's classes, so that none of their code runs."""

    state: Any

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name == "Size":
            return tuple
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if module.startswith(_RECORDS) or (module, name) == ("torch.serialization", "_get_layout"):
            return type(name, (_Record,), {})
        raise pickle.UnpicklingError(f"it names {module}.{name}, which no index holds")


def parsed_index(data: bytes) -> dict[str, StoredTensor]:
    """The tensors by their keys. This runs no code, and may raise anything if `data` is damaged."""
    index = _IndexUnpickler(io.BytesIO(data)).load().state
    places = {
        (at.state["fqn"], at.state["offset"]): place.state
        for at, place in index["storage_data"].items()
    }

    def chunk(key: str, offsets: Shape, sizes: Shape) -> Chunk:
        place = places[key, offsets]
        return Chunk(offsets, sizes, place["relative_path"], place["offset"], place["length"])

    return {
        key: StoredTensor(
            record.state["size"],
            record.state["properties"].state[0],
            [chunk(key, **each.state) for each in record.state["chunks"]],
        )
        for key, record in index["state_dict_metadata"].items()
    }
