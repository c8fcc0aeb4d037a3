"""Only `_compat` uses private parts of other packages, and each adapter there has a contract test.

ruff's SLF rule finds private attributes. This finds private imports, and names given as text.
"""

import ast
import re
from pathlib import Path

import adapter_calls
import pytest

import ddp_notebook

PACKAGE = Path(ddp_notebook.__file__).parent
ADAPTERS = sorted((PACKAGE / "_compat").glob("[a-z]*.py"))
UPSTREAM = ("torch", "ipyparallel", "IPython", "ipykernel", "ipywidgets", "psutil")
BY_NAME = {"getattr", "setattr", "hasattr", "around", "import_module"}
FUNCTION = ast.FunctionDef | ast.AsyncFunctionDef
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


def used(adapter, nodes):
    """The names of this adapter's that the code uses. Comments do not count."""
    code = "\n".join(map(ast.unparse, nodes)).replace("\\n", "\n")  # also that for other processes
    return set(re.findall(rf"\b{adapter.stem}\.(\w+)", code))


def has_code(node):
    return any(isinstance(each, FUNCTION) for each in ast.walk(node))


def needs_nccl(node):
    return "pytest.mark.nccl" in map(ast.unparse, getattr(node, "decorator_list", ()))


@pytest.fixture(scope="module")
def contracts(finished_files, request):
    """The top-level statements of the other files here, whose tests have run by now."""
    files = set(Path(__file__).parent.glob("test_*.py")) - {Path(__file__)}
    if request.config.option.keyword or not files <= finished_files:
        pytest.skip("needs every contract test in one process, as in make test-quick")
    return [node for path in files for node in ast.parse(path.read_text()).body]


@pytest.mark.parametrize("adapter", ADAPTERS, ids=lambda path: path.stem)
def test_every_adapter_has_a_contract_test(adapter, contracts):
    """For each public function or class in `_compat/x.py`, write a test here that calls `x.name`.

    It must really run, on the test's own thread or in a fork. In a kernel or another process, run
    `adapter_calls.IN_ANOTHER_PROCESS` first. Two kinds only have to be used: a class without
    methods, and what a test marked `nccl` calls, since that runs on another build of torch.
    """
    kinds = FUNCTION | ast.ClassDef
    public = [n for n in ast.parse(adapter.read_text()).body if isinstance(n, kinds)]
    public = [node for node in public if not node.name.startswith("_")]
    assert {node.name for node in public} - used(adapter, contracts) == set(), "no test uses these"
    must_run = {node.name for node in public if has_code(node)}
    must_run -= used(adapter, filter(needs_nccl, contracts))
    assert must_run - adapter_calls.ran(adapter) == set(), "these never ran"
