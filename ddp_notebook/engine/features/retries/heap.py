"""Notes what every object under the variables holds, and later puts that back in place.

The objects keep their identity, so compiled code, hooks and outside references stay valid.
"""

import argparse
import array as arrays
import contextlib
import copy
import functools
import io
import logging
import random
import sys
import types
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, Sampler

from ddp_notebook._compat import torch_ddp, torch_nn
from ddp_notebook.engine.features.retries import memory
from ddp_notebook.engine.features.retries.blobs import Blob, Blobs
from ddp_notebook.engine.runtime.device import bytes_of
from ddp_notebook.serialization import definitions
from ddp_notebook.serialization.pickling import Pickler
from ddp_notebook.training import search, user_code
from ddp_notebook.training.data.loaders import ShardedLoader

_ATOMS = frozenset([int, float, complex, bool, str, bytes, type(None)])
_TRAINING = (torch.nn.Module, torch.optim.Optimizer, DataLoader, Dataset, Sampler)
_WRAPPERS_OWN = ("training", "require_forward_param_sync", "require_backward_grad_sync")
_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks"
_OURS = "ddp_notebook."
_LOADERS_PARTS = ShardedLoader.__module__.rpartition(".")[0]


class Heap:
    """The state of these variables as they are now. It keeps all that they hold alive.

    The bytes of tensors and arrays go to `blobs`. A library's object that cannot be pickled, such
    as a file, a lock or a logger's connection, is left as it is, apart from the models, optimizers
    and loaders in it. What several variables hold is listed under one: a `needed` one, if any is.
    """

    def __init__(
        self,
        variables: Mapping[str, Any],
        namespace: object,
        blobs: Blobs,
        needed: Collection[str] = (),
    ) -> None:
        self.variables = dict(variables)
        self.stuck: dict[str, str] = {}  # by variable: what it holds that cannot be put back
        self.opaque: set[str] = set()  # the variables with a library's object that is left as it is
        self.arrays: list[tuple[str, Any]] = []  # NumPy's, each with its variable
        self.buffers: list[tuple[str, torch.Tensor]] = []  # the bytes of bytearrays and the like
        self.storages: list[torch.Tensor] = []  # the bytes of tensors
        self.hooked: dict[str, list[torch.Tensor]] = {}  # by variable: tensors with hooks
        self.gradients: list[tuple[torch.Tensor, torch.Tensor]] = []  # until `let_go`
        self.blobs: list[Blob] = []
        self._writer: Blobs | None = blobs
        self._undo: list[Callable[[Blobs], object]] = []
        self._seen: dict[int, Any] = {id(namespace): None}
        self._plain: dict[type, bool] = {}
        for name in sorted(self.variables, key=lambda name: name not in needed):
            self._name, waiting = name, [self.variables[name]]
            while waiting:
                if type(item := waiting.pop()) not in _ATOMS and id(item) not in self._seen:
                    self._seen[id(item)] = item
                    waiting += self._note(item)

    def let_go(self) -> None:
        """Release what was held only for the file, so that training can free its gradients."""
        self.arrays, self.gradients, self._seen, self._writer = [], [], {}, None
        self.buffers, self.storages, self.hooked = [], [], {}

    def put_back(self, blobs: Blobs) -> None:
        with torch.no_grad():
            for undo in self._undo:
                undo(blobs)

    def _note(self, item: Any) -> Iterable[Any]:
        """Record how to put one object back. Returns what it holds."""
        kind = type(item)
        if issubclass(kind, torch.Tensor):
            return [*self._tensor(item), *self._tensors_attributes(item)]
        if (numpy := sys.modules.get("numpy")) and issubclass(kind, numpy.ndarray):
            return self._array(item)
        if issubclass(kind, bytearray | arrays.array):
            self._buffer(item)
            return self._attributes(item)
        if kind is memoryview:
            with contextlib.suppress(ValueError):  # it has been released
                return [item.obj]
        if issubclass(kind, DistributedDataParallel):  # the rest belongs to its reducer and group
            own = {name: vars(item)[name] for name in _WRAPPERS_OWN}
            self._undo.append(lambda _: vars(item).update(own))
            hooks, take_back = torch_ddp.note_hooks(item)
            self._undo.append(lambda _: take_back())
            return [item.module, *hooks, *torch_ddp.comm_hooks(item)]
        if issubclass(kind, type):
            return self._class(item) if definitions.from_cell(item) else ()
        if kind is types.FunctionType:
            ours = definitions.from_cell(item)
            return [item.__closure__, item.__defaults__, vars(item)] if ours else ()
        if kind is types.CellType:
            return self._cell(item)
        if kind in (types.MethodType, functools.partial):
            return [member for _, member in search.members(item)]
        if self._generator(item) or issubclass(kind, types.ModuleType | logging.Logger):
            return ()
        held = self._members(item)
        if kind in (dict, list, set, deque, tuple, frozenset):
            return held
        if issubclass(kind, Iterator) and not user_code.is_users_class(kind):
            if not issubclass(kind, io.IOBase):
                self.stuck.setdefault(self._name, "an iterator")
            return ()
        if kind.__module__.startswith(("torch.distributed", "torch._C")) and not (
            issubclass(kind, _TRAINING) or kind.__module__.startswith(_HOOKS)
        ):
            return held  # a group, a mesh or FSDP's state, which the recovery owns
        if self._is_plain(item):
            return [*held, *self._attributes(item)]
        if search.attributes(item):
            self.opaque.add(self._name)
        inside = (value for _, value in search.walk({self._name: item}))
        return [*held, *(each for each in inside if _is_training_state(each))]

    def _members(self, item: Any) -> list[Any]:
        """Of a container, or of an instance of a container's subclass."""
        kind = type(item)
        if issubclass(kind, dict):
            base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
            pairs = dict(base.items(item))
            self._undo.append(lambda _: _refill(base, item, pairs))
            return [*pairs, *pairs.values()]
        if base := next((each for each in (list, deque, set) if issubclass(kind, each)), None):
            members = list(base.__iter__(item))
            self._undo.append(lambda _: _replace_members(base, item, members))
            return members
        return list(item) if issubclass(kind, tuple | frozenset) else []

    def _attributes(self, item: Any) -> list[Any]:
        slots = list(search.slots(item))
        if slots:
            self._undo.append(lambda _: [slot.__set__(item, value) for _, slot, value in slots])
        held = [value for _, _, value in slots]
        with contextlib.suppress(AttributeError, TypeError):
            own = object.__getattribute__(item, "__dict__")
            self._seen[id(own)] = own
            members = self._members(own)
            # A loader's own iterators belong to its workers and to its last pass.
            if issubclass(type(item), DataLoader) or type(item).__module__.startswith(
                _LOADERS_PARTS
            ):
                members = [each for each in members if not isinstance(each, Iterator)]
            held += members
        return [*held, type(item)]

    def _is_plain(self, item: Any) -> bool:
        """Whether an object's attributes are state of the run, and not of something outside it."""
        kind = type(item)
        if kind not in self._plain:
            self._plain[kind] = (
                user_code.is_users_class(kind)
                or issubclass(kind, (*_TRAINING, types.SimpleNamespace, argparse.Namespace))
                or kind.__module__.startswith((_LOADERS_PARTS, _HOOKS))
                or hasattr(kind, "state_dict")
                or _can_be_pickled(item)
            )
        return self._plain[kind]

    def _class(self, kind: type) -> list[Any]:
        own = {name: value for name, value in vars(kind).items() if not name.startswith("_")}

        def put_back(_: Blobs) -> None:
            for name, value in own.items():
                if vars(kind).get(name) is not value:
                    setattr(kind, name, value)

        self._undo.append(put_back)
        return list(own.values())

    def _cell(self, cell: types.CellType) -> list[Any]:
        try:
            held = [cell.cell_contents]  # in a list, where a recovery can swap a group
        except ValueError:  # it is empty
            return []
        self._undo.append(lambda _: setattr(cell, "cell_contents", held[0]))
        return held

    def _generator(self, item: Any) -> bool:
        """Record a random generator's state. Returns whether it is one."""
        kind, numpy = type(item), sys.modules.get("numpy.random")
        if issubclass(kind, random.SystemRandom):
            return True
        if issubclass(kind, random.Random):
            put_back = functools.partial(item.setstate, item.getstate())
        elif issubclass(kind, torch.Generator) or (numpy and issubclass(kind, numpy.RandomState)):
            state = item.get_state() if issubclass(kind, torch.Generator) else item.get_state(False)
            put_back = functools.partial(item.set_state, state)
        elif numpy and issubclass(kind, numpy.Generator | numpy.BitGenerator):
            bits = getattr(item, "bit_generator", item)
            put_back = functools.partial(setattr, bits, "state", copy.deepcopy(bits.state))
        else:
            return False
        self._undo.append(lambda _: put_back())
        return True

    def _tensor(self, tensor: torch.Tensor) -> list[Any]:
        if torch.nn.parameter.is_lazy(tensor):
            self.stuck.setdefault(self._name, "a lazy parameter")
            return []
        parts = [] if tensor.is_meta else torch_nn.plain_parts(tensor)
        if parts is None:
            parts = self._sparse(tensor)
        for part in parts:
            self._storage(part.untyped_storage())
        if not tensor.is_leaf or tensor.is_inference():
            return []
        is_dense = len(parts) == 1 and parts[0] is tensor
        alias, wanted, gradient = tensor.detach(), tensor.requires_grad, tensor.grad
        remake: Callable[[Blobs], Any] = functools.partial(_given, gradient)
        if gradient is not None:
            self.gradients.append((tensor, gradient))
            if is_dense and gradient.layout == torch.strided:
                remake, gradient = self._gradient(gradient), None

        def put_back(blobs: Blobs) -> None:
            if is_dense and not (tensor.dtype == alias.dtype and _same_place(tensor, alias)):
                tensor.grad, tensor.data = None, alias
            if tensor.is_leaf:
                tensor.requires_grad_(wanted)
                tensor.grad = remake(blobs)

        self._undo.append(put_back)
        return [gradient, *self._hooks(tensor)]

    def _sparse(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """The parts of a tensor that is not dense. If it is not sparse either, it is named."""
        if torch_nn.is_overwritten(tensor):
            return []
        if (found := torch_nn.sparse_parts(tensor)) is None:
            self.opaque.add(self._name)
            return []
        parts, remake = found
        mode = functools.partial(torch.inference_mode, tensor.is_inference())

        def put_back(_: Blobs) -> None:  # an operation in place may have given it other parts
            now = torch_nn.sparse_parts(tensor)
            if now and tensor.shape == shape and all(map(_same_place, now[0], parts)):
                return
            with mode(), torch.no_grad():
                if tensor.is_sparse:
                    tensor.data = remake()
                else:
                    tensor.resize_as_sparse_(before := remake().clone()).copy_(before)

        shape = tensor.shape
        for part in parts:  # their values go back first
            self._storage(part.untyped_storage())
        self._undo.append(put_back)
        return parts

    def _hooks(self, tensor: torch.Tensor) -> list[Any]:
        """The user's hooks on a tensor. Our own come and go by themselves."""
        before = {
            kind: {key: hook for key, hook in hooks.items() if not _is_ours(hook)}
            for kind, hooks in torch_nn.tensor_hooks(tensor).items()
        }

        def put_back(_: Blobs) -> None:
            for kind, hooks in torch_nn.tensor_hooks(tensor).items():
                ours = {key: hook for key, hook in hooks.items() if _is_ours(hook)}
                _refill(OrderedDict, hooks, dict(sorted((before.get(kind, {}) | ours).items())))

        self._undo.append(put_back)
        for hooks in torch_nn.tensor_hooks(tensor).values():
            self._seen[id(hooks)] = hooks
        if held := [hook for hooks in before.values() for hook in hooks.values()]:
            self.hooked.setdefault(self._name, []).append(tensor)
        return held

    def _tensors_attributes(self, tensor: torch.Tensor) -> list[Any]:
        def own() -> dict[str, Any]:
            return {k: v for k, v in vars(tensor).items() if not torch_nn.is_torchs(tensor, k)}

        def put_back(_: Blobs) -> None:
            for name in own().keys() - before.keys():
                del vars(tensor)[name]
            vars(tensor).update(before)

        before = own()
        self._undo.append(put_back)
        return list(before.values())

    def _buffer(self, item: Any) -> None:
        data = torch.frombuffer(item, dtype=torch.uint8) if len(item) else None
        blob = None if data is None else self._put(data)
        self.buffers += [] if data is None else [(self._name, data)]

        def put_back(blobs: Blobs) -> None:
            before = bytearray(blob.length if blob else 0)
            if blob:
                blobs.fill(torch.frombuffer(before, dtype=torch.uint8), blob)
            if before or len(item):
                is_array = isinstance(item, arrays.array)
                item[:] = arrays.array(item.typecode, before) if is_array else before

        self._undo.append(put_back)

    def _gradient(self, gradient: torch.Tensor) -> Callable[[Blobs], torch.Tensor]:
        """A function that makes the gradient anew. Holding it would cost the device its memory."""
        blob = self._put(bytes_of(gradient.untyped_storage()))
        view = gradient.shape, gradient.stride(), gradient.storage_offset()
        device, dtype = gradient.device, gradient.dtype
        return lambda blobs: blobs.read(blob, device).view(dtype).as_strided(*view).clone()

    def _storage(self, storage: Any) -> None:
        if id(storage) not in self._seen and len(storage):
            self._seen[id(storage)] = storage
            self.storages.append(bytes_of(storage))
            blob = self._put(self.storages[-1])
            self._undo.append(lambda blobs: blobs.fill(bytes_of(storage)[: blob.length], blob))

    def _array(self, array: Any) -> list[Any]:
        self.arrays.append((self._name, array))
        if memory.mapping_of(array) is not None or not (array.size and array.flags.writeable):
            return []
        assert self._writer
        self._writer.check_room(array.nbytes, at=array.ctypes.data)  # before any copy is made
        if array.dtype.hasobject:
            before = array.copy()
            self._undo.append(lambda _: array.__setitem__(..., before))
            return list(before.flat)
        array = array.T if array.flags.f_contiguous else array
        blob = self._put(_array_bytes(array))

        def put_back(blobs: Blobs) -> None:
            blobs.fill(data := _array_bytes(array), blob)
            if not array.flags.c_contiguous:  # then that was a copy
                array[...] = data.numpy().view(array.dtype).reshape(array.shape)

        self._undo.append(put_back)
        return []

    def _put(self, data: torch.Tensor) -> Blob:
        assert self._writer
        self.blobs.append(self._writer.put(data))
        return self.blobs[-1]


@contextlib.contextmanager
def without_our_hooks(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Within the block these tensors have only the user's hooks."""
    before = [(own, dict(own)) for each in tensors for own in torch_nn.tensor_hooks(each).values()]
    for hooks, pairs in before:
        _refill(OrderedDict, hooks, {key: v for key, v in pairs.items() if not _is_ours(v)})
    try:
        yield
    finally:
        for hooks, pairs in before:
            _refill(OrderedDict, hooks, pairs)


def _is_ours(hook: Any) -> bool:
    function = hook.func if type(hook) is functools.partial else hook
    return type(function) is types.FunctionType and str(function.__module__).startswith(_OURS)


def _array_bytes(array: Any) -> torch.Tensor:
    """An array's bytes: the same memory, if it is contiguous."""
    numpy = sys.modules["numpy"]
    with warnings.catch_warnings(action="ignore"):  # of an array that is read-only
        return torch.from_numpy(numpy.ascontiguousarray(array).reshape(-1).view(numpy.uint8))


def _refill(base: Any, item: Any, pairs: dict[Any, Any]) -> None:
    now = base.items(item)
    same = (a is c and b is d for (a, b), (c, d) in zip(now, pairs.items(), strict=False))
    if len(now) != len(pairs) or not all(same):
        base.clear(item)
        for key, value in pairs.items():
            base.__setitem__(item, key, value)


def _replace_members(base: Any, item: Any, members: list[Any]) -> None:
    base.clear(item)
    (base.update if base is set else base.extend)(item, members)


def _is_training_state(value: Any) -> bool:
    return issubclass(type(value), _TRAINING) or hasattr(type(value), "state_dict")


def _same_place(tensor: torch.Tensor, alias: torch.Tensor) -> bool:
    return (tensor.data_ptr(), tensor.shape) == (alias.data_ptr(), alias.shape)


def _given(value: Any, _: Blobs) -> Any:
    return value


def _can_be_pickled(item: Any) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            Pickler(buffer_callback=lambda _: None).dump(item)
    except Exception:  # pickling runs the object's own code, which may raise anything
        return False
    return True
