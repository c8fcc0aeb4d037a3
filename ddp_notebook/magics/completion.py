"""Tab completion for the magics' lines, and inside cells that run on the ranks."""

import contextlib
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from IPython.core.completer import (
    CompletionContext,
    SimpleCompletion,
    SimpleMatcherResult,
    context_matcher,
)
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from ddp_notebook.cluster.settings import LAUNCHERS, NCCL_MODES, numbers
from ddp_notebook.magics import arguments
from ddp_notebook.magics.auto import Auto, is_plain
from ddp_notebook.records.errors import Refusal
from ddp_notebook.records.jobs import Completions

if TYPE_CHECKING:
    from ddp_notebook.cluster.api import Cluster

_MAGIC = re.compile(r"\s*(%%?)ddp\s")
_VALUES = {
    "auto": ("on", "off"),
    "--device": ("cpu", "cuda", "xpu"),
    "--backend": ("gloo", "nccl", "xccl"),
    "--nccl-errors": NCCL_MODES,
    "--launcher": LAUNCHERS,
}
_RANKS_NAMES = ("pull", "sync", "splits", "--wrap", "--pull")


def _cluster() -> "Cluster":
    from ddp_notebook.cluster.api import current  # only now, so that loading is instant

    return current()


def register(shell: InteractiveShell, auto: Auto) -> None:
    """Add our matcher to the shell's."""

    @context_matcher(identifier="ddp_notebook", priority=10)  # type: ignore[untyped-decorator]
    def match(context: CompletionContext) -> SimpleMatcherResult:
        found = None
        with contextlib.suppress(Refusal, UsageError):
            found = _complete(shell, auto, context)
        if found is None:
            return {"completions": [], "suppress": False}
        return {
            "completions": [SimpleCompletion(text, type=k) for text, k in found.kinds.items()],
            "matched_fragment": found.typed,
            "suppress": True,
        }

    matchers = shell.Completer.custom_matchers
    matchers[:] = [m for m in matchers if getattr(m, "__module__", "") != __name__] + [match]


def _complete(
    shell: InteractiveShell, auto: Auto, context: CompletionContext
) -> Completions | None:
    before, lines = context.text_until_cursor, context.full_text.split("\n")
    if magic := _MAGIC.match(before):
        return _on_magics_line(shell, before[magic.end() :], is_cell=magic[1] == "%%")
    first = next((number for number, line in enumerate(lines) if line.strip()), 0)
    head, rank = lines[first].split(), 0
    if head[:1] == ["%%ddp"] and context.cursor_line > first:
        if ranks := arguments.CELL.parse(arguments.split(lines[first])[1:])["ranks"]:
            rank = min(numbers(ranks, "--ranks"))
        lines[first] = ""
    elif not (auto.on and is_plain(context.full_text)):
        return None
    cursor = sum(len(line) + 1 for line in lines[: context.cursor_line]) + len(before)
    return _cluster()._complete("\n".join(lines), cursor, rank)


def _on_magics_line(shell: InteractiveShell, text: str, *, is_cell: bool) -> Completions | None:
    *words, last = re.split(r"\s+", text.lstrip())
    typed = last.rpartition(",")[2]

    def among(choices: Iterable[str], kind: str) -> Completions:
        return Completions(typed, {each: kind for each in choices if each.startswith(typed)})

    if not (words or is_cell):
        return among(arguments.COMMANDS, "keyword")
    parser = arguments.CELL if is_cell else arguments.COMMANDS.get(words[0])
    if parser is None:
        return None
    flags = parser.flags()
    valued = words and flags.get(words[-1])
    subject = words[-1] if valued else "" if is_cell or typed.startswith("-") else words[0]
    if subject in _VALUES:
        return among(_VALUES[subject], "keyword")
    if subject in ("push", "--push"):
        own = (n for n in shell.user_ns if n not in shell.user_ns_hidden and n[:1] != "_")
        return among(own, "instance")
    if subject in _RANKS_NAMES:
        return among(_cluster()._names(), "instance")
    return None if valued or subject == "export" else among(flags, "param")
