"""Converts Dynamo's FX graphs into plain records."""

import functools
import os
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from ddp_notebook.records.graphs import Break, Input, Node
from ddp_notebook.records.jobs import CELL_FILE

_NOT_THE_USERS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)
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

    def read(node: fx.Node) -> Node:
        stack = node.meta.get("nn_module_stack")
        plain = [arg for arg in node.args if isinstance(arg, fx.Node)]
        return Node(
            name=node.name,
            op=getattr(node.target, "__name__", None) or str(node.target),
            module=_module_path(next(reversed(stack.values()))[0]) if stack else "",
            value=value_text(node.meta.get("example_value")),
            source=_source(node.meta.get("stack_trace") or ""),
            args=tuple(positions[arg] for arg in node.all_input_nodes if arg in positions),
            reads=tuple(inputs[arg] for arg in node.all_input_nodes if arg in inputs),
            counted=tuple(inputs[arg] for arg in plain if arg in inputs),
            split=0,
            output=any(user.op == "output" for user in node.users),
            weight=_weight(node, gm),
        )

    return {node: read(node) for node in operations}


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
    place = _GUARD_PLACE.search(first)
    return guard, _place(place[2], place[3], place[1]) if place else ""


@functools.lru_cache(maxsize=4096)
def _module_path(source: str) -> str:
    """``L['self']._modules['layers'][0]`` is ``layers.0``."""
    steps = [key or attribute for key, attribute in _PATH_STEP.findall(source)][1:]
    return ".".join(step for step in steps if step not in ("_modules", "_orig_mod"))


@functools.lru_cache(maxsize=4096)
def _source(stack_trace: str) -> str:
    frames = _FRAME.findall(stack_trace)
    own = [frame for frame in frames if not frame[0].startswith(_NOT_THE_USERS)]
    return _place(*own[-1]) if own else ""


def _place(filename: str, line: object, text: str | None) -> str:
    cell = CELL_FILE.fullmatch(filename)
    where = f"Cell {cell[1]}" if cell else os.path.basename(filename)
    return f"{where}, line {line}: {(text or '').strip()}"
