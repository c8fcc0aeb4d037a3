"""The syntax of a path into a variable, such as `runs[0].opt` or `scores['val loss']`."""

import re

_KEY = r"""\[(?:'[^']*'|"[^"]*")\]"""
_PART = re.compile(rf"\.(?!\d)\w+|\[-?\d+\]|{_KEY}")
PATH = re.compile(rf"\w+(?:{_PART.pattern})*")  # that is valid Python


def split(text: str) -> list[str]:
    """The names and paths in a text, between commas or spaces. Keys are quoted as `repr` does."""
    text = re.sub(_KEY, lambda key: f"[{key[0][2:-2]!r}]".replace("\\\\", "\\"), text)
    return re.findall(rf"(?:{_KEY}|[^\s,])+", text)


def parts(path: str) -> list[str]:
    """The variable's name, then each attribute or key as written. It is empty for other text."""
    if not PATH.fullmatch(path):
        return []
    name = re.split(r"[.\[]", path)[0]
    return [name, *_PART.findall(path, len(name))]


def assignment(text: str) -> tuple[str, str]:
    """The variable that `%ddp pull` assigns for `NAME=PATH` or `PATH`, and the path.

    A path alone goes under its last attribute or key, with any indexes that follow it.
    """
    if named := re.fullmatch(r"(\w+)=(.+)", text):
        return named[1], named[2]
    name = ""
    for part in parts(text) or [text]:
        word = "_".join(re.findall(r"\w+", part.replace("[-1]", "last")))
        is_index = name and (part == "[-1]" or not word.isidentifier())
        name = f"{name}_{word}" if is_index else word
    return name, text
