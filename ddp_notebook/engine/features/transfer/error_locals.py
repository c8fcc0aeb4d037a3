"""Finds training state in the local variables of the last error's frames, and keeps it."""

import re
import traceback
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from ddp_notebook._compat import torch_nn
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.engine.runtime.tracebacks import is_users
from ddp_notebook.records.replicas import ErrorLocal
from ddp_notebook.training import search
from ddp_notebook.training.state.objects import TrainingObjects


@dataclass(eq=False)
class ErrorLocals:
    """The way to a model that a function such as `main` had made when it failed."""

    _variables: Variables
    _objects: TrainingObjects
    _last_error: Callable[[], BaseException | None]

    def find(self) -> dict[str, ErrorLocal]:
        """By its key, the outermost local variable that leads to each unnamed training object."""
        return {key: place for key, place, _ in self._unnamed()}

    def keep(self, variables: Collection[str]) -> None:
        """Define those of these variables that `find` has proposed."""
        found = {place.variable: value for _, place, value in self._unnamed()}
        self._variables.namespace.update({n: found[n] for n in variables if n in found})

    def _unnamed(self) -> Iterator[tuple[str, ErrorLocal, Any]]:
        local = list(self._locals())
        everything = self._objects.everything() if local else {}
        keys = {id(each.value): key for key, each in everything.items() if not each.name}
        taken = set(self._variables.namespace) | {"self"}
        # A model's own variable comes before a list or a closure that happens to hold it.
        local.sort(key=lambda each: (each[0], id(torch_nn.uncompiled(each[3])) not in keys))
        for _, function, name, value in local:
            inside = (id(torch_nn.uncompiled(each)) for _, each in search.walk({name: value}))
            held = [keys.pop(each) for each in inside if each in keys]
            variable = name
            while variable in taken:
                variable = re.sub(r"\W", "", f"{function}_{variable}")
            if held:
                taken.add(variable)
            yield from ((key, ErrorLocal(function, name, variable), value) for key in held)

    def _locals(self) -> Iterator[tuple[int, str, str, Any]]:
        """The depth, function, name and value of each, in the user's own functions."""
        error = self._last_error()
        frames = traceback.walk_tb(error.__traceback__ if error else None)
        for depth, (frame, _) in enumerate(frames):
            code = frame.f_code
            if code.co_name != "<module>" and is_users(code.co_filename):
                for name, value in list(frame.f_locals.items()):
                    if name.isidentifier():
                        yield depth, code.co_name, name, value
