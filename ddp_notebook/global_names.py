"""Finds the global names that a piece of code needs from outside, from its bytecode."""

import ast
import dis
from collections.abc import Iterator
from types import CodeType


def needed(code: CodeType) -> list[str]:
    """The globals that code reads before it assigns them, and those its functions need too."""
    assigned, found = set[str](), list[str]()
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("STORE_NAME", "STORE_GLOBAL"):
            assigned.add(instruction.argval)
        elif instruction.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
            found += [instruction.argval] * (instruction.argval not in assigned)
    # A function runs later. It sees a module's names, but not a class's.
    later = (name for inner in _inner(code) for name in needed(inner))
    found += [name for name in later if name not in assigned or code.co_name != "<module>"]
    return [name for name in dict.fromkeys(found) if not name.startswith("__")]


def _inner(code: CodeType) -> Iterator[CodeType]:
    return (each for each in code.co_consts if isinstance(each, CodeType))


def last_word(node: ast.AST | None) -> str:
    """The `a` of `a`, `b.a`, `b["a"]` or `"a"`, or nothing for any other expression."""
    if isinstance(node, ast.Subscript):
        node = node.slice if isinstance(node.slice, ast.Constant) else None
    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, str) else ""
    return getattr(node, "id", getattr(node, "attr", ""))
