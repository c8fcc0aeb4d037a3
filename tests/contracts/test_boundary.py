"""Only `_compat` uses private parts of other packages, and each adapter there has a contract test.

ruff's SLF rule finds private attributes. This finds private imports, and names given as text.
"""

import ast
import re
from pathlib import Path

import pytest

import ddp_notebook

PACKAGE = Path(ddp_notebook.__file__).parent
ADAPTERS = sorted((PACKAGE / "_compat").glob("[a-z]*.py"))
UPSTREAM = ("torch", "ipyparallel", "IPython", "ipykernel", "ipywidgets", "psutil")
BY_NAME = {"getattr", "setattr", "hasattr", "around", "import_module"}
PRIVATE = re.compile(r"(^|\.)_[A-Za-z]")


def private_uses(source):
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Import | ast.ImportFrom):
            full = (f"{getattr(node, 'module', '')}.{each.name}".strip(".") for each in node.names)
            names = [name for name in full if name.partition(".")[0] in UPSTREAM]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in BY_NAME:
            others = node.args[:2] if ast.unparse(node.args[0]) != "self" else []
            names = [each.value for each in others if isinstance(each, ast.Constant)]
        elif isinstance(node, ast.Compare) and "co_name" in ast.unparse(node.left):
            names = [each.value for each in node.comparators if isinstance(each, ast.Constant)]
        yield from filter(PRIVATE.search, names)


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils._pytree import tree_leaves",
        "from IPython.core.magic import _private",
        "getattr(ddp, '_comm_hooks')",
        "around(dist, '_broadcast_coalesced')",
        "frame.f_code.co_name == '_pre_forward'",
    ],
)
def test_the_search_finds_a_private_use(source):
    assert list(private_uses(source))


def test_nothing_private_is_used_outside_the_adapters():
    files = (path for path in PACKAGE.rglob("*.py") if path.parent.name != "_compat")
    assert [(path.name, use) for path in files for use in private_uses(path.read_text())] == []


@pytest.mark.parametrize("adapter", ADAPTERS, ids=lambda path: path.stem)
def test_every_adapter_has_a_contract_test(adapter):
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    names = re.findall(r"^(?:def |class )([A-Za-z]\w*)|^(around_\w+) =", adapter.read_text(), re.M)
    used = re.findall(rf"\b{adapter.stem}\.(\w+)", tests)
    assert [name for name in map("".join, names) if name not in used] == []
