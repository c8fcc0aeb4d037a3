"""Follows a path, such as `trainer.state.log_history`, from the variable that it begins with."""

import ast
import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.training import search
from ddp_notebook.training.wrapping import unwrap
from ddp_notebook.views.words import count, listed


def follow(variable: Any, parts: Sequence[str]) -> list[Any]:
    """The variable, and the object at each further part. Raises ArgumentError at a missing one."""
    found = [variable]
    for position, part in enumerate(parts[1:], 1):
        holder, path = found[-1], "".join(parts[:position])
        plain = unwrap(holder) if issubclass(type(holder), torch.nn.Module) else holder
        try:
            found.append(_member(holder, plain, part))
        except (AttributeError, LookupError) as error:
            raise ArgumentError(f"{path} {_lack(plain, part, error)}") from None
        except Exception as error:  # a property or a __getitem__ may raise anything
            raise ArgumentError(f"{path}{part} raised {type(error).__name__}: {error}") from None
    return found


def _member(holder: Any, plain: Any, part: str) -> Any:
    """What the model in the wrappers has, or else what Python or the search for `sync` gives."""
    try:
        if part.startswith("."):  # DDP has a `dim` and a `device` of its own
            is_inner = plain is not holder and part != ".module" and hasattr(plain, part[1:])
            return getattr(plain if is_inner else holder, part[1:])
        key = ast.literal_eval(part[1:-1])
        if isinstance(plain, Mapping) and key not in plain:  # a defaultdict would add it
            raise KeyError(key)
        return plain[key]
    except (AttributeError, LookupError, TypeError):
        if part in (members := dict(search.members(holder))):
            return members[part]
        if plain is holder:
            raise
    return _member(plain, plain, part)


def _lack(holder: Any, part: str, error: Exception) -> str:
    """The rest of the sentence that says what a holder lacks."""
    if part.startswith(".") and hasattr(type(holder), part[1:]):
        return f"has {part}, but that raised {type(error).__name__}: {error}"
    if part.startswith("."):
        close = difflib.get_close_matches(part[1:], dir(holder), n=1)
        guess = f" Did you mean {close[0]!r}?" if close else ""
        return f"is a {type(holder).__name__}, which has no attribute {part[1:]!r}.{guess}"
    if isinstance(holder, Mapping):
        return f"has no key {part[1:-1]}. Its keys are: {listed(map(repr, holder)) or 'none'}."
    length = f" It has {count(len(holder), 'item')}." if isinstance(holder, Sequence) else ""
    return f"has no item {part}.{length}"
