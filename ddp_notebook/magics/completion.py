"""Tab completion for the magics' lines. Tab and Shift+Tab in cells that run on the ranks."""

import contextlib
import re
from collections.abc import Iterable

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

import ddp_notebook as dn
from ddp_notebook._compat import ipython
from ddp_notebook.cluster import magic_api
from ddp_notebook.config.settings import numbers
from ddp_notebook.magics import flags
from ddp_notebook.magics.auto import AutoMode, is_plain
from ddp_notebook.records.errors import Refusal
from ddp_notebook.records.jobs import Completions

_MAGIC = re.compile(r"\s*(%%?)ddp\s")


def register(shell: InteractiveShell, auto: AutoMode) -> None:
    def complete(code: str, cursor: int) -> Completions | None:
        with contextlib.suppress(Refusal, UsageError):
            return _complete(shell, auto, code, cursor)
        return None

    def describe(code: str, cursor: int, detail: int) -> dict[str, str] | None:
        with contextlib.suppress(Refusal, UsageError):
            if not _MAGIC.match(code[:cursor].rpartition("\n")[2]) and (
                place := _on_rank(auto, code, cursor)
            ):
                return magic_api.describe(*place, detail)
        return None

    ipython.add_completer(shell, complete)
    ipython.add_inspector(shell, describe)


def _complete(
    shell: InteractiveShell, auto: AutoMode, code: str, cursor: int
) -> Completions | None:
    before = code[:cursor].rpartition("\n")[2]
    if magic := _MAGIC.match(before):
        return _on_magics_line(shell, before[magic.end() :], is_cell=magic[1] == "%%")
    place = _on_rank(auto, code, cursor)
    return dn.current().complete(*place[:2], rank=place[2]) if place else None


def _on_rank(auto: AutoMode, code: str, cursor: int) -> tuple[str, int, int] | None:
    """For a cell that runs on the ranks: its code there, the cursor in that, and its first rank."""
    head, rank = next(filter(str.strip, code[:cursor].split("\n")[:-1]), ""), 0
    if head.split()[:1] != ["%%ddp"]:
        return (code, cursor, rank) if auto.on and is_plain(code) else None
    if ranks := flags.COMMANDS["%%ddp"].parse(flags.split(head)[1:])["ranks"]:
        rank = min(numbers(ranks, "--ranks"))
    return code.replace(head, "", 1), cursor - len(head), rank


def _on_magics_line(shell: InteractiveShell, text: str, *, is_cell: bool) -> Completions | None:
    *words, last = re.split(r"\s+", text.lstrip())
    if last.startswith("--") and "=" in last:
        words.append(last.partition("=")[0])
        last = last.partition("=")[2]
    typed = last.rpartition(",")[2]

    def among(choices: Iterable[str], kind: str) -> Completions:
        return Completions(typed, {each: kind for each in choices if each.startswith(typed)})

    if not (words or is_cell):
        return among(flags.subcommands(), "keyword")
    if (command := flags.COMMANDS.get("%%ddp" if is_cell else f"%ddp {words[0]}")) is None:
        return None
    flag = command.flags.get(words[-1]) if words else None
    if not (flag and flag.takes_value):  # so this word is a flag, or the positional argument
        flag = None if typed.startswith("-") else command.flags.get("")
    if flag is None:
        return among(filter(None, command.flags), "param")
    if flag.offer == "notebook":
        own = (n for n in shell.user_ns if n not in shell.user_ns_hidden and n[:1] != "_")
        return among(own, "instance")
    if flag.offer == "commands":
        return among(flags.subcommands(), "keyword")
    if flag.offer == "ranks":
        return among(dn.current().names(), "instance")
    return among(flag.offer, "keyword") if flag.offer else None
