"""Rules of the layout and the docstrings that the linters cannot hold."""

import inspect
import re
from pathlib import Path

import pytest

import ddp_notebook as dn
from ddp_notebook.records import requests

PACKAGE = Path(dn.__file__).parent
SOURCES = {path: path.read_text() for path in PACKAGE.rglob("*.py")}
FUNCTIONS = [getattr(dn, name) for name in dn.__all__ if inspect.isfunction(getattr(dn, name))]
METHODS = [f for name, f in inspect.getmembers(dn.Cluster, inspect.isfunction) if name[0] != "_"]


def test_every_request_has_a_handler_and_a_caller():
    declared = {k for k, each in vars(requests).items() if isinstance(each, requests.Method)}
    handled = set(re.findall(r"(\w+)\.handled_by\(", "".join(SOURCES.values())))
    callers = "".join(text for path, text in SOURCES.items() if "cluster" in path.parts)
    assert declared == handled == declared & set(re.findall(r"requests\.(\w+)", callers))


@pytest.mark.parametrize("function", FUNCTIONS + METHODS, ids=lambda each: each.__qualname__)
def test_a_public_function_explains_its_parameters_and_has_an_example(function):
    text, parameters = inspect.getdoc(function), inspect.signature(function).parameters
    assert [each for each in parameters if each != "self" and each not in text] == []
    assert f"{function.__name__}(" in text


@pytest.mark.parametrize("page", ["docs/how-it-works.md", "CONTRIBUTING.md"])
def test_the_files_that_a_page_names_exist(page):
    root = Path(__file__).parents[3]
    named = re.findall(r"`([\w./]+(?:\.py|/))`", (root / page).read_text())
    assert named
    assert [
        each for each in named if not ((PACKAGE / each).exists() or (root / each).exists())
    ] == []
