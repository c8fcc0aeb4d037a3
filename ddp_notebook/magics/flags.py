"""Declaring a magic's flags once, for argparse, for its help and for completion."""

import argparse
import inspect
import re
import shlex
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from typing import Any, Literal, NoReturn, TypeVar

from IPython.core.error import UsageError

from ddp_notebook import variable_paths
from ddp_notebook.views.words import table

F = TypeVar("F", bound=Callable[..., None])
# What Tab offers as a value: these words, the notebook's or the ranks' variables, or subcommands.
Offer = tuple[str, ...] | Literal["notebook", "ranks", "commands"] | None

COMMANDS: dict[str, "Command"] = {}  # by what is typed, such as "%ddp start"
_QUOTED = re.compile(r"""(?P<key>(?<=[\w\]])\[('[^']*'|"[^"]*")\])|\\.|'[^']*'|"(\\.|[^"])*\"""")


class Flag:
    """One argument of a magic, with a `usage` like "--rank R". `options` go to `add_argument`."""

    def __init__(self, usage: str, help: str, offer: Offer = None, **options: Any) -> None:
        name, _, value = usage.partition(" ")
        self.name, self.offer = name if name.startswith("-") else "", offer
        self.takes_value = bool(value or not self.name)
        shape = {"metavar": value or name} if self.takes_value else {"action": "store_true"}
        self.options = {"help": help.replace("%", "%%"), **shape, **options}


class Names(argparse.Action):
    """An action that collects variable names or paths, separated by commas or spaces."""

    def __call__(self, parser: object, namespace: object, words: Any, flag: object = None) -> None:
        names = variable_paths.split(words if isinstance(words, str) else " ".join(words))
        setattr(namespace, self.dest, [*getattr(namespace, self.dest), *names])


class Command(argparse.ArgumentParser):
    """The parser of one magic or subcommand. It raises short usage errors, and never exits."""

    def __init__(self, typed: str, method: Callable[..., None], flags: Sequence[Flag]) -> None:
        style, text = argparse.RawDescriptionHelpFormatter, inspect.getdoc(method)
        super().__init__(
            typed, None, text, formatter_class=style, add_help=False, allow_abbrev=False
        )
        self.method, self.flags = method, {flag.name: flag for flag in flags}  # "" is positional
        for flag in flags:
            self.add_argument(*filter(None, [flag.name]), **flag.options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\nUsage: {' '.join(self.format_usage().split()[1:])}")

    def parse(self, words: Sequence[str]) -> dict[str, Any]:
        """The arguments by keyword. A list may have spaces at its commas."""
        found, left = self.parse_known_args(words)
        for word in left:
            if word.startswith("-") and (close := get_close_matches(word, self.flags, n=1)):
                self.error(f"unrecognized arguments: {' '.join(left)}. Did you mean {close[0]}?")
        return vars(self.parse_args(_joined_at_commas(words)) if left else found)


def command(typed: str, *flags: Flag) -> Callable[[F], F]:
    """Declare a method of `Commands` as what `typed` runs. Its docstring is the help."""

    def declare(method: F) -> F:
        COMMANDS[typed] = Command(typed, method, flags)
        return method

    return declare


def overview() -> str:
    """A line for each magic and subcommand."""
    return table([(name, f"{each.description}".split("\n")[0]) for name, each in COMMANDS.items()])


def subcommands() -> dict[str, Command]:
    return {typed[5:]: each for typed, each in COMMANDS.items() if typed.startswith("%ddp ")}


def subcommand(name: str) -> Command:
    """A subcommand of `%ddp`, or a usage error that lists them."""
    if name not in (known := subcommands()):
        guess = "".join(f" Did you mean {each!r}?" for each in get_close_matches(name, known, n=1))
        raise UsageError(f"%ddp has no subcommand {name!r}.{guess} Choose from {', '.join(known)}.")
    return known[name]


def assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value


def split(line: str) -> list[str]:
    """Shell-like words. One that begins with ``#`` starts a comment. A key keeps its quotes."""
    typed, line = line, _QUOTED.sub(lambda m: shlex.quote(m[0]) if m["key"] else m[0], line)
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    words: list[str] = []
    try:
        while not line[lexer.instream.tell() :].lstrip().startswith("#"):  # type: ignore[attr-defined]
            if (word := lexer.get_token()) is None:
                break
            words.append(word)
    except ValueError as error:
        raise UsageError(f"Cannot read {typed!r}: {str(error).lower()}.") from None
    return words


def _joined_at_commas(words: Sequence[str]) -> list[str]:
    joined: list[str] = []
    for word in words:
        last = joined[-1] if joined else ""
        is_value = "=" in last or last[:1] not in ("", "-")
        continues = is_value and word[:1] != "-" and (last.endswith(",") or word[:1] == ",")
        joined.append(joined.pop() + word if continues else word)
    return joined
