"""Joins the ranks' batches into the one that a single process would have. Pure functions."""

import copy
import dataclasses
import pickle
from collections import Counter
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from numbers import Number
from typing import Any

import torch

from ddp_notebook._compat import torch_nn

Entries = dict[str, Any]  # a batch's tensors and other values, by paths such as batch['labels']
_IGNORED_LABEL = -100


class NotComparable(Exception):
    """The reason why the ranks cannot be compared with one process, with the next step."""


def entries_of(batch: Any) -> Entries:
    """A batch's entries, with its tensors and NumPy's arrays as new tensors on the CPU."""
    found: Entries = {}

    def note(path: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            found[path] = value.detach().to("cpu", copy=True)
        elif _is_array(value):
            found[path] = torch.from_numpy(value.copy())
        else:
            found[path] = value
        return value

    _mapped(batch, note)
    return found


def rebuilt(batch: Any, entries: Entries) -> Any:
    """A batch like this one, on its devices, with copies of these entries."""

    def replacement(path: str, own: Any) -> Any:
        if isinstance(own, torch.Tensor):
            return entries[path].to(own.device, copy=True).requires_grad_(own.requires_grad)
        return entries[path].numpy().copy() if _is_array(own) else _copied(entries[path])

    return _mapped(batch, replacement)


def copied(batch: Any) -> Any:
    """A copy for one run, since a step may pop from its batch, or change it in place."""
    return _mapped(batch, lambda _, value: _copied(value))


def _copied(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone().requires_grad_(value.requires_grad)
    return value.copy() if _is_array(value) or type(value) is list else value


def _is_array(value: Any) -> bool:
    return type(value).__name__ == "ndarray" and value.dtype.kind in "biufc"


def _mapped(value: Any, change: Callable[[str, Any], Any], path: str = "batch") -> Any:
    if isinstance(value, Mapping):
        made = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, each in value.items():
            made[key] = _mapped(each, change, f"{path}[{key!r}]")
        return made
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        new = copy.copy(value)
        for name in (field.name for field in dataclasses.fields(value)):
            object.__setattr__(new, name, _mapped(getattr(value, name), change, f"{path}.{name}"))
        return new
    if isinstance(value, list | tuple) and _has_fields(value, outermost=path == "batch"):
        items = [_mapped(each, change, f"{path}[{n}]") for n, each in enumerate(value)]
        kind: Any = type(value)
        return kind(*items) if hasattr(kind, "__match_args__") else kind(items)  # a named tuple
    return change(path, value)


def _has_fields(items: Sequence[Any], *, outermost: bool) -> bool:
    """Whether a sequence holds a batch's parts, as in [x, y], and not an item for each row."""
    if not any(isinstance(v, torch.Tensor) or _is_array(v) for v in torch_nn.tree_leaves(items)):
        return any(isinstance(each, Mapping) for each in items) and isinstance(items, tuple)
    if outermost or isinstance(items, tuple):
        return True
    lengths = {len(each) if getattr(each, "ndim", 0) else None for each in items}
    return len(lengths) == 1 and None not in lengths


class Batches:
    """Every rank's batch. An entry has a row for each sample, or is taken whole from rank 0.

    `fills` has the padding of the entries that differ in size, and `replaced` the entries without
    rows that differ. Whether either changes a step's result can only be measured.

    Raises NotComparable if the batches cannot be joined.
    """

    def __init__(self, everyones: Sequence[Entries], *, from_transformers: bool = False) -> None:
        self._everyones, self._from_transformers = everyones, from_transformers
        for rank, own in enumerate(everyones):
            if odd := sorted(own.keys() ^ everyones[0].keys()):
                raise NotComparable(
                    f"only one of ranks 0 and {rank} has {odd[0]}. Give all the same entries."
                )
        self._columns = {path: [own[path] for own in everyones] for path in everyones[0]}
        lengths = {path: tuple(map(_length, column)) for path, column in self._columns.items()}
        sized = [each for each in lengths.values() if all(each)]
        if not sized:
            raise NotComparable(
                "on some rank the batch has no rows. Give each a tensor, or a tuple or dict of "
                "tensors, with its rows along the first dimension."
            )
        self.rows = max(sized, key=lambda each: (sized.count(each), each != (1,) * len(each)))
        self.given_rows = self.rows
        self._with_rows = {path for path, each in lengths.items() if each == self.rows}
        self.whole = {p: own[0] for p, own in self._columns.items() if p not in self._with_rows}
        self.replaced = [path for path in self.whole if not _all_equal(self._columns[path])]
        for path in self.replaced:
            if getattr(self.whole[path], "ndim", 0):
                raise NotComparable(
                    f"{path} differs between the ranks, and its first dimension, "
                    f"{lengths[path][0]} on rank 0, is not the batch's {self.rows[0]} rows. Give "
                    "entries with a row for each sample, and make this one from them within step."
                )
        self.fills = {p: self._fill(p) for p in self._columns if self._needs_padding(p)}

    @property
    def are_equal(self) -> bool:
        return all(map(_all_equal, self._columns.values()))

    def numbers(self) -> dict[str, Any]:
        """The entries that are one number."""
        values = {p: v.item() if getattr(v, "ndim", 1) == 0 else v for p, v in self.whole.items()}
        return {p: v for p, v in values.items() if type(v) is not bool and isinstance(v, Number)}

    def halved(self) -> "Batches":
        """The first half of each rank's rows, rounded up."""
        cut = copy.copy(self)
        cut.rows = tuple((rows + 1) // 2 for rows in self.rows)
        return cut

    def given(self, rank: int) -> Entries:
        """A rank's entries as it gave them."""
        own, rows = self._everyones[rank], self.rows[rank]
        return {path: v[:rows] if path in self._with_rows else v for path, v in own.items()}

    def prepared(self, rank: int) -> Entries:
        """A rank's entries as they are within the joined batch."""
        own = self.given(rank) | self.whole
        for path, fill in self.fills.items():
            sizes = map(max, zip(*(each.shape[1:] for each in self._columns[path]), strict=True))
            padded = own[path].new_full((len(own[path]), *sizes), fill)
            padded[tuple(map(slice, own[path].shape))] = own[path]
            own[path] = padded
        return own

    def joined(self, *, reverse: bool = False) -> Entries:
        """The rows of all ranks, in the order of the ranks or in its reverse."""
        parts = [self.prepared(rank) for rank in range(len(self.rows))][:: -1 if reverse else 1]
        return self.whole | {p: _joined([own[p] for own in parts]) for p in self._with_rows}

    def _needs_padding(self, path: str) -> bool:
        column = self._columns[path]
        if path not in self._with_rows or not any(isinstance(v, torch.Tensor) for v in column):
            return False
        forms = {(v.ndim, v.dtype, v.layout) if torch.is_tensor(v) else None for v in column}
        if len(forms) > 1 or column[0].layout != torch.strided:
            raise NotComparable(
                f"{path} is not a dense tensor with one dtype and one number of dimensions on all "
                "ranks. Make it so, and convert it within step."
            )
        return len({each.shape[1:] for each in column}) > 1

    def _fill(self, path: str) -> Any:
        """The likeliest padding. It is never an index that the step could find out of range."""
        column = self._columns[path]
        if "mask" in path or column[0].is_floating_point() or not column[0].dtype.is_signed:
            return 0
        is_label = self._from_transformers and path.endswith("['labels']")
        if is_label or any((each == _IGNORED_LABEL).any() for each in column):
            return _IGNORED_LABEL
        ends = [each[..., -2:].reshape(-1, 2) for each in column if each.shape[-1] > 1]
        repeated = Counter(a for each in ends for a, b in each.tolist() if a == b)
        return max(repeated, key=repeated.__getitem__, default=0)


def _length(value: Any) -> int:
    if isinstance(value, list | tuple):
        return len(value)
    return len(value) if isinstance(value, torch.Tensor) and value.ndim else 0


def _joined(parts: list[Any]) -> Any:
    if isinstance(parts[0], torch.Tensor):
        return torch.cat(parts)
    return type(parts[0])(item for part in parts for item in part)


def _all_equal(values: Sequence[Any]) -> bool:
    if all(isinstance(each, torch.Tensor) for each in values):
        return all(torch.equal(values[0].to_dense(), each.to_dense()) for each in values)
    return len(set(map(pickle.dumps, values))) == 1
