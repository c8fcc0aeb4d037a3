"""Converts Dynamo's FX graphs into plain records."""

import functools
import os
import re
import traceback
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import fx
from torch.fx.graph import magic_methods

from ddp_notebook import source_files
from ddp_notebook.records.graphs import Break, Input, Node
from ddp_notebook.records.jobs import CELL_FILE

_NOT_THE_USERS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)
_LONGEST_CONSTANT = 80
_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n(?: {4}(.*))?')
_LIBRARY = re.compile(r"(?:site|dist)-packages/(\w+)")
_PATH_STEP = re.compile(r"\['?([^]']+)'?\]|\.(\w+)")
_GUARD_PLACE = re.compile(r"# (?:(.*?)  # )?([^#]+):(\d+) in \S+")


def value_text(value: Any) -> str:
    """A value's dtype and shape, as in `float32[4, 512]`."""
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}[{', '.join(map(str, value.shape))}]"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(value_text, value[:4]))}{', …' * (len(value) > 4)})"
    return "" if value is None else type(value).__name__.removeprefix("Sym").lower()


def inputs_of(gm: fx.GraphModule) -> tuple[Input, ...]:
    """The graph's arguments, under Dynamo's names."""

    def read(node: fx.Node) -> Input:
        value = node.meta.get("example_value")
        size = value.untyped_storage().nbytes() if isinstance(value, torch.nn.Parameter) else 0
        name = node.name.removeprefix("l_").strip("_")
        return Input(name, value_text(value), size if isinstance(size, int) else 0)

    return tuple(map(read, gm.graph.find_nodes(op="placeholder")))


def nodes_of(gm: fx.GraphModule) -> dict[fx.Node, Node]:
    """The graph's operations in order, all in split 0."""
    inputs = {node: i for i, node in enumerate(gm.graph.find_nodes(op="placeholder"))}
    operations = [node for node in gm.graph.nodes if node.op not in ("placeholder", "output")]
    positions = {node: i for i, node in enumerate(operations)}
    outer = _calling_line()

    def read(node: fx.Node) -> Node:
        stack = node.meta.get("nn_module_stack")
        source, caller = _lines(node.meta.get("stack_trace") or "", outer)
        plain = [arg for arg in node.args if isinstance(arg, fx.Node)]
        return Node(
            name=node.name,
            op=getattr(node.target, "__name__", None) or str(node.target),
            module=_module_path(next(reversed(stack.values()))[0]) if stack else "",
            value=value_text(node.meta.get("example_value")),
            source=source,
            args=tuple(positions[arg] for arg in node.all_input_nodes if arg in positions),
            reads=tuple(inputs[arg] for arg in node.all_input_nodes if arg in inputs),
            counted=tuple(inputs[arg] for arg in plain if arg in inputs),
            split=0,
            output=any(user.op == "output" for user in node.users),
            weight=_weight(node, gm),
            call=_call(node, inputs),
            caller=caller,
        )

    return {node: read(node) for node in operations}


def _call(node: fx.Node, inputs: Mapping[fx.Node, int]) -> str:
    def text(value: Any) -> str:
        if isinstance(value, fx.Node):
            return f"⟨{inputs[value]}⟩" if value in inputs else value.name
        if isinstance(value, slice):
            ends = ("" if x is None else text(x) for x in (value.start, value.stop, value.step))
            return ":".join(ends).removesuffix(":")
        if isinstance(value, list):
            return f"[{', '.join(map(text, value))}]"
        if isinstance(value, tuple):
            return f"({', '.join(map(text, value))}{',' * (len(value) == 1)})"
        shown = "..." if value is ... else getattr(value, "__name__", None) or repr(value)
        return shown[:_LONGEST_CONSTANT] + "…" * (len(shown) > _LONGEST_CONSTANT)

    name, arguments = getattr(node.target, "__name__", str(node.target)), [*map(text, node.args)]
    is_operator = getattr(node.target, "__module__", "") == "_operator"
    if is_operator and (form := magic_methods.get(name)):
        if name == "getitem" and isinstance(node.args[1], tuple) and node.args[1]:
            arguments[1] = arguments[1][1:-1]
        return form.format(*arguments)
    arguments += [f"{key}={text(value)}" for key, value in node.kwargs.items()]
    if node.op == "call_method":
        return f"{arguments[0]}.{name}({', '.join(arguments[1:])})"
    return f"self.{name}" if node.op == "get_attr" else f"{name}({', '.join(arguments)})"


def _weight(node: fx.Node, gm: fx.GraphModule) -> int:
    body = getattr(gm, str(node.target), None) if node.op == "get_attr" else None
    if not isinstance(body, fx.GraphModule):
        return 1
    return 1 + sum(
        _weight(n, body) for n in body.graph.nodes if n.op not in ("placeholder", "output")
    )


def break_at(reason: str, stack: Iterable[Any]) -> Break | None:
    """A graph break, unless it lies wholly in torch's own code, as DDP's do."""
    frames = [f for f in stack if not f.filename.startswith(_NOT_THE_USERS)]
    if not frames:
        return None
    last = frames[-1]
    place, library = _place(last.filename, last.lineno, last.line), _LIBRARY.search(last.filename)
    return Break(reason.strip().partition("\n")[0], place, library[1] if library else "")


def guard_of(reason: str) -> tuple[str, str]:
    """From Dynamo's reason for a recompile: what has changed, and the line that depends on it."""
    first = reason.partition("\n")[0]
    guard = re.sub(r"^[\d/]+: |\s+#.*|\s+$", "", first)
    guard = re.sub(r"^([^ ]+) == (.+)", r"\1 changed from \2", guard)
    guard = re.sub(r"(?<![\w.])model\.", "self.", guard)  # `wrap` calls the module by that name
    guard = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", guard)
    if not (place := _GUARD_PLACE.search(first)):
        return guard, ""
    # Dynamo writes torch's own files relative to its folder, or to the folder above.
    paths = (os.path.join(_NOT_THE_USERS[0], up, place[2]) for up in ("", os.pardir))
    if any(os.path.isfile(p) and os.path.normpath(p).startswith(_NOT_THE_USERS) for p in paths):
        return guard, _lines(reason, _calling_line())[0]
    return guard, _place(place[2], place[3], place[1])


@functools.lru_cache(maxsize=4096)
def _module_path(source: str) -> str:
    """``L['self']._modules['layers'][0]`` is ``layers.0``."""
    steps = [key or attribute for key, attribute in _PATH_STEP.findall(source)][1:]
    return ".".join(step for step in steps if step not in ("_modules", "_orig_mod"))


@functools.lru_cache(maxsize=4096)
def _lines(stack_trace: str, outer: str) -> tuple[str, str]:
    """The innermost line outside torch, and the user's line that led there if it is a library's.

    `outer` is the user's line that called the model. The trace begins below it.
    """
    frames = [f for f in _FRAME.findall(stack_trace) if not f[0].startswith(_NOT_THE_USERS)]
    if not frames:
        return outer, ""
    own = next((_place(*frame) for frame in reversed(frames) if _is_the_users(frame[0])), outer)
    return _place(*frames[-1]), "" if _is_the_users(frames[-1][0]) else own


def _calling_line() -> str:
    """The innermost line of the user's that this thread is running."""
    own = [frame for frame in traceback.extract_stack() if _is_the_users(frame.filename)]
    return _place(own[-1].filename, own[-1].lineno, own[-1].line) if own else ""


def _is_the_users(filename: str) -> bool:
    return not (
        source_files.is_library(filename) or filename.startswith((*_NOT_THE_USERS, "<string"))
    )


def _place(filename: str, line: object, text: str | None) -> str:
    cell = CELL_FILE.fullmatch(filename)
    where = f"Cell {cell[1]}" if cell else os.path.basename(filename)
    return f"{where}, line {line}: {(text or '').strip()}"
