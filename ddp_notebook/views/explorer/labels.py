"""Names the modules that hold some parameters. No name implies a module that is not among them."""

import re
from collections.abc import Iterable, Sequence

from ddp_notebook.views.words import spans

_BLOCK = re.compile(r"(?:[^.]+\.)?(?<![^.])\d+(?![^.])")
_MOST_MODULES = 3


def module_labels(parameters: Sequence[str]) -> list[str]:
    """Ways to name the modules that hold these parameters, from the longest to the shortest."""
    modules = list(dict.fromkeys(name.rpartition(".")[0] or name for name in parameters))
    blocks = _numbered(map(block_of, modules))
    found = [", ".join(modules)] * (0 < len(modules) <= _MOST_MODULES)
    for shown in range(min(len(blocks), 2 * _MOST_MODULES), 0, -1):
        rest = f" +{len(blocks) - shown}" * (shown < len(blocks))
        found.append(", ".join(blocks[:shown]) + rest)
    return list(dict.fromkeys(found))


def block_of(module: str) -> str:
    """The repeated block that a module is in: ``h.7`` for ``transformer.h.7.mlp.c_fc``."""
    indexed = _BLOCK.search(module)
    return indexed[0] if indexed else module.rpartition(".")[2]


def _numbered(blocks: Iterable[str]) -> list[str]:
    """The blocks, with those of one list as one entry, such as ``h.0,2-4``."""
    lists: dict[str, list[int]] = {}
    for block in blocks:
        head, dot, last = block.rpartition(".")
        if last.isdecimal():
            lists.setdefault(head + dot, []).append(int(last))
        else:
            lists.setdefault(block, [])
    return [name + spans(numbers) for name, numbers in lists.items()]
