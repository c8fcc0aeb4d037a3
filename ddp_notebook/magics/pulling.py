"""Chooses the notebook's variables that `%ddp pull` assigns."""

import builtins
import keyword
from collections.abc import Mapping, Sequence
from typing import Any

from ddp_notebook import variable_paths
from ddp_notebook.records.errors import ArgumentError


class PullTargets:
    """The assigner of pulled values. A name that it derives from a path replaces nothing else."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self._variables = variables
        self._pulled: dict[str, tuple[str, int]] = {}  # by name, the last path and its value's id

    def choose(self, words: Sequence[str]) -> dict[str, str]:
        """The path to pull for each variable. Raises ArgumentError if one may not be assigned."""
        paths: dict[str, str] = {}
        for word in words:
            name, path = variable_paths.assignment(word)
            is_derived = word == path != name and bool(variable_paths.parts(path))
            is_taken = name in self._variables or name in vars(builtins)
            now = self._variables.get(name)
            if paths.setdefault(name, path) != path:
                why = f"as would {paths[name]}"
            elif (is_derived or word != path) and not _is_name(name):
                why = "which no variable can be called"
            elif is_derived and is_taken and self._pulled.get(name) != (path, id(now)):
                why = "a name that the notebook has already"
            else:
                continue
            raise ArgumentError(
                f"{path} would be assigned to {name}, {why}. Nothing was pulled. "
                f"Choose the name, as in: %ddp pull pulled_{name}={path}"
            )
        return paths

    def assign(self, paths: Mapping[str, str], values: Mapping[str, Any]) -> None:
        """Assign what `choose` has chosen, and say where each path's value is."""
        for name, path in paths.items():
            if name != path:
                replaces = ", in place of its earlier value" if name in self._variables else ""
                print(f"Pulled {path} as {name}{replaces}.")
            self._variables[name], self._pulled[name] = values[path], (path, id(values[path]))


def _is_name(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name)
