"""Observes what the notebook's own cells do, and what a push sends, for the journal."""

import contextlib
import os
import random
import re
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

from ddp_notebook._compat import environ
from ddp_notebook.export.runtime import sampled_checksum
from ddp_notebook.records.journal import (
    PROCESS_STATES,
    Checksum,
    Effects,
    LocalCell,
    PushedDefinition,
    Step,
    literals,
)
from ddp_notebook.serialization import definitions

_LONGEST_CONSTANT = 100  # of the tuples that are searched for a mutable member


class CellObserver:
    """A comparison of the notebook's process before and after one cell.

    It holds no variable's value, so a cell that deletes one frees it. `hidden` are IPython's own.
    """

    def __init__(self, variables: Mapping[str, Any], hidden: Mapping[str, Any]) -> None:
        self._variables, self._hidden = variables, hidden
        self._ids, self._states = self._read_ids(), _process_states()

    def effects(self, source: str) -> Effects:
        """What the cell with this text has done since this object was made."""
        ids, states = self._read_ids(), _process_states()
        rebound = frozenset(name for name, _ in ids.items() - self._ids.items())
        named = rebound | (ids.keys() & re.findall(r"\w+", source))
        return Effects(
            rebound=rebound,
            constants=frozenset(n for n in named if _never_changes(self._variables.get(n))),
            moved=frozenset(k for k, state in states.items() if state != self._states.get(k)),
            seeds=tuple(_seeds()),
        )

    def failed_line(self, error: BaseException | None) -> int:
        """The line of the cell's own code at which it raised, or 1 if that is not known."""
        frames = traceback.walk_tb(error.__traceback__ if error else None)
        return next((line for frame, line in frames if frame.f_globals is self._variables), 1) or 1

    def _read_ids(self) -> dict[str, int]:
        variables = dict(self._variables)  # another thread may add one
        return {name: id(variables[name]) for name in variables.keys() - self._hidden.keys()}


def earlier_cells(sources: Sequence[str]) -> list[LocalCell]:
    """The cells that ran before any could be observed. The last one is still running."""
    loaded = frozenset(_process_states())
    return [
        LocalCell(f"In[{n}]", source, may_move=loaded if n < len(sources) - 1 else PROCESS_STATES)
        for n, source in enumerate(sources)
    ]


def _never_changes(value: Any) -> bool:
    """Whether it is a constant, and not a cell's class that holds data, as a config does."""
    if not (definitions.from_cell(value) and isinstance(value, type)):
        return _is_constant(value)
    are_methods = [
        hasattr(type(member), "__get__")
        for base in filter(definitions.from_cell, value.__mro__)
        for name, member in vars(base).items()
        if name == "__init__" or not (name.endswith("_") or name == "_abc_impl")
    ]
    return bool(are_methods) and all(are_methods)


def _is_constant(value: Any) -> bool:
    if issubclass(type(value), tuple | frozenset):
        return len(value) <= _LONGEST_CONSTANT and all(map(_is_constant, value))
    if type(value) is FunctionType and definitions.from_cell(value):
        return not value.__closure__ and _is_constant(value.__defaults__)
    with contextlib.suppress(Exception):  # an object's own code may raise anything
        return not definitions.is_state(value)
    return False


def _process_states() -> dict[str, object]:
    """The global generators of the libraries that are loaded, and the process's settings."""
    folder, modes = None, None
    states: dict[str, object] = {"random": random.getstate()}
    with contextlib.suppress(OSError):
        folder = os.getcwd()
    with contextlib.suppress(Exception):  # it is not loaded, or only in part
        state = sys.modules["numpy.random"].get_state()
        states["numpy"] = state[1].tobytes(), state[2:]
    with contextlib.suppress(Exception):
        torch = sys.modules["torch"]
        if (torch.get_default_dtype(), torch.is_grad_enabled()) != (torch.float32, True):
            modes = torch.get_default_dtype(), torch.is_grad_enabled()
        states["torch"] = torch.get_rng_state().numpy().tobytes()
    return states | {"settings": (folder, tuple(sys.path), environ.snapshot(), modes)}


def _seeds() -> Iterator[tuple[str, int]]:
    """The seeds that the global generators tell of, even if the system chose them."""
    with contextlib.suppress(Exception):
        yield "torch_seed", sys.modules["torch"].initial_seed()
    with contextlib.suppress(Exception):  # after `seed` it has none
        yield "numpy_seed", int(sys.modules["numpy.random"].get_bit_generator().seed_seq.entropy)


def with_push(step: Step, values: Mapping[str, Any]) -> Step:
    """The step with a push of these values: their literals, or else their checksums."""
    step.pushed = literals(values)
    for name in (name for name, literal in step.pushed.items() if literal is None):
        found: list[Any] = []
        step.unread[name] = set()
        step.checksums[name] = sampled_checksum(values[name], found, step.unread[name])
        step.definitions[name] = tuple(_definitions(found))
    return step


def _definitions(found: list[Any]) -> Iterator[PushedDefinition]:
    """What these functions and classes read, and those that they call, unless they assign it."""
    seen, checksums = set[int](), dict[int, Checksum]()
    for definition in found:  # it grows
        if id(definition) in seen:
            continue
        seen.add(id(definition))
        members = [definition]
        if isinstance(definition, type):
            members = list(vars(definition).values())
            found += filter(definitions.from_cell, definition.__bases__)
        for function in (each for each in members if type(each) is FunctionType):
            code, scope = function.__code__, function.__globals__
            names = set(definitions.globals_used(code)) - {"device"}
            lacking = names - scope.keys() - vars(sys.modules["builtins"]).keys()
            if lacking or any(definitions.globals_used(code, "STORE_GLOBAL")):
                continue
            read = {n: scope[n] for n in sorted(names & scope.keys())}
            read = {n: value for n, value in read.items() if not definitions.is_imported(value)}
            for value in read.values():
                if id(value) not in checksums:
                    checksums[id(value)] = sampled_checksum(value, found)
            if read and definitions.from_cell(function):
                yield PushedDefinition(
                    definition.__name__,
                    {name: checksums[id(value)] for name, value in read.items()},
                    frozenset(name for name, value in read.items() if not _is_constant(value)),
                )
