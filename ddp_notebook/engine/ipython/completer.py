"""Tab completion and Shift+Tab's help, from a rank's live objects."""

import contextlib
import functools
import inspect
import re
import types
from typing import Any

import torch
from IPython.core.completer import provisionalcompleter, rectify_completions
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.tokenutil import token_at_cursor

from ddp_notebook._compat import ipython
from ddp_notebook.records.jobs import Completions

_DOTTED = re.compile(r"(?<![\w.)\]'\"])([^\W\d]\w*(?:\.\w+)*)\.(\w*)$")


def complete(shell: InteractiveShell, code: str, cursor: int) -> Completions:
    """What may be typed at the cursor. Nothing in the code is called."""
    # IPython will not look through `__getattr__`, which is how a module holds its layers.
    line = code[:cursor].rpartition("\n")[2]
    if dotted := _DOTTED.search(line):
        with contextlib.suppress(Exception):
            return _attributes(_resolve(shell, dotted[1]), dotted[2])
    with provisionalcompleter(), ipython.harmless_completer(shell) as completer:
        found = list(rectify_completions(code, completer.completions(code, cursor)))
    if keys := list(filter(ipython.is_dict_key, found)):
        found = keys  # IPython 7 would offer every name and magic beside them
    typed = code[found[0].start : cursor] if found else ""
    kinds = {each.text: each.type or "" for each in found}
    return Completions(typed, {text: "" if "<" in k else k for text, k in kinds.items()})


def _resolve(shell: InteractiveShell, path: str) -> Any:
    first, *rest = path.split(".")
    return functools.reduce(_look_up, rest, shell.user_ns[first])


def describe(shell: InteractiveShell, code: str, cursor: int, detail: int) -> dict[str, str]:
    """The help on the name at the cursor, by MIME type, or nothing. No property is run."""
    name = token_at_cursor(code, cursor)
    with contextlib.suppress(Exception):
        if name.partition(".")[0] in shell.user_ns:
            _resolve(shell, name)
        return {"text/plain": str(shell.object_inspect_text(name, detail))}
    return {}


def _look_up(owner: Any, name: str) -> Any:
    """An attribute, but never a property's value: Lightning's `log_dir`, for one, broadcasts."""
    if isinstance(owner, types.ModuleType):
        return getattr(owner, name)
    try:
        found = inspect.getattr_static(owner, name)
    except AttributeError:
        return torch.nn.Module.__getattr__(owner, name)
    native = types.GetSetDescriptorType | types.MemberDescriptorType
    if isinstance(found, native):
        return getattr(owner, name)
    if hasattr(type(found), "__get__") and not inspect.isroutine(found):
        raise AttributeError(name)
    return found


def _attributes(owner: Any, typed: str) -> Completions:
    names = (name for name in map(str, dir(owner)) if name.startswith(typed))
    return Completions(typed, {name: "attribute" for name in names if typed or name[:1] != "_"})
