"""Short checksums of samples and of datasets, by which the ranks compare them."""

import contextlib
import dataclasses
import itertools
import numbers
import sys
import zlib
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset, Subset

from ddp_notebook._compat import data_workers

_ELEMENTS = 256  # that are looked at in an array
_ITEMS = 16  # in a list or a dict
_ROWS = 4  # in a table
_DEPTH = 5
_STRIDE = 2_654_435_761  # a prime, so that the places do not all fall in one column


class DatasetPrint(NamedTuple):
    """Checksums of what a dataset holds, and of the indices by which it picks its samples."""

    content: int
    indices: int


def of_value(value: Any) -> int:
    """The checksum of some of a value's numbers and texts. Devices and addresses have no part."""
    return _checksum(list(_parts(value, _DEPTH)))


def of_draws(draws: list[Any]) -> int:
    """The checksum of all of these keys, each of which is alone or in its batch's list."""
    keys = (key for draw in draws for key in (draw if type(draw) is list else [draw]))
    return _checksum([_as_key(key) for key in keys])


def _as_key(key: Any) -> Any:
    if type(key) is int or isinstance(key, numbers.Integral):
        return int(key)
    return key.tolist() if isinstance(key, torch.Tensor) else of_value(key)


def of_dataset(dataset: Any) -> DatasetPrint:
    """It looks at the arrays, lists and tables that a dataset holds, and asks for no sample."""
    content, indices = list[int](), list[int]()

    def visit(value: Any, depth: int) -> None:
        if isinstance(value, Subset):
            indices.append(of_value(value.indices))
            visit(value.dataset, depth)
        elif tables := data_workers.hub_tables(value):
            content.append(of_value(tables[0]))
            indices.append(of_value(tables[1]))
        elif type(value) in (list, tuple) and value and isinstance(value[0], Dataset):
            for each in value[:_ITEMS]:
                visit(each, depth)
        elif isinstance(value, list | tuple | range | Mapping) or hasattr(type(value), "shape"):
            content.append(of_value(value))
        elif depth and (value is dataset or isinstance(value, Dataset)):
            # Its single numbers and texts, such as a rank or a folder, may differ harmlessly.
            for name, each in list(getattr(value, "__dict__", {}).items()):
                if not _may_be_cache(name, each):
                    visit(each, depth - 1)

    visit(dataset, _DEPTH)
    return DatasetPrint(_checksum(content), _checksum(indices))


def _may_be_cache(name: str, value: Any) -> bool:
    """Whether an attribute may fill with the samples that this rank has read."""
    by_index = isinstance(value, dict) and not isinstance(next(iter(value), None), str)
    return by_index or ("cache" in name.lower() and isinstance(value, dict | list))


def _checksum(parts: list[Any]) -> int:
    return zlib.crc32(repr(parts).encode(errors="replace"))


def _places(length: int, most: int) -> list[int]:
    return [n if length <= most else n * _STRIDE % length for n in range(min(length, most))]


def _parts(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, str | bytes | numbers.Number):
        yield value
    elif isinstance(value, PurePath):
        yield value.name  # its folder may differ between hosts
    elif depth:
        with contextlib.suppress(Exception):  # as for a sparse tensor, whose shape then has to do
            for member in _members(value):
                yield from _parts(member, depth - 1)


def _members(value: Any) -> Iterator[Any]:
    library = type(value).__module__.partition(".")[0]
    if isinstance(value, torch.Tensor):
        yield str(tuple(value.shape))
        places = torch.tensor(_places(value.numel(), _ELEMENTS), device=value.device)
        yield str(value.detach().take(places).tolist())
    elif (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray):
        yield str(value.shape)
        chosen = value.flat[_places(value.size, _ELEMENTS)].tolist()
        yield from chosen if value.dtype.hasobject else [str(chosen)]
    elif isinstance(value, list | tuple | range):
        # A subclass's own methods might read samples.
        plain: Any = next(kind for kind in (list, tuple, range) if isinstance(value, kind))
        yield (length := plain.__len__(value))
        yield from (plain.__getitem__(value, n) for n in _places(length, _ITEMS))
    elif isinstance(value, Mapping):
        # The order of the keys may come from a set, and so differ between processes.
        items = getattr(value, "data", value)
        if isinstance(items, dict) and len(items) <= _ELEMENTS:
            yield from itertools.chain(*sorted(items.items(), key=lambda item: str(item[0])))
    elif library == "pandas":
        yield value.iloc[_places(len(value), _ITEMS)].to_numpy()
    elif library == "pyarrow":
        yield from (value.slice(n, 1).to_pylist() for n in _places(len(value), _ROWS))
    elif library == "PIL":
        yield zlib.crc32(value.tobytes())
    elif dataclasses.is_dataclass(value) or hasattr(value, "__dict__"):
        yield {k: v for k, v in vars(value).items() if not k.startswith("_")}
