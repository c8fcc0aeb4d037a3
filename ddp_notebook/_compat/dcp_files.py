"""Adapters for the record of where a tensor lies in the files of torch.distributed.checkpoint."""

from typing import Any

from torch.distributed.checkpoint import filesystem


def storage_info(file: str, offset: int, length: int) -> Any:
    """A value for a checkpoint's `Metadata.storage_data`."""
    return filesystem._StorageInfo(file, offset, length)


def location(info: Any) -> tuple[str, int, int]:
    """The file, the offset and the length in such a value."""
    return info.relative_path, info.offset, info.length
