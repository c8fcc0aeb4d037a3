"""Rules of the layout and the docstrings that the linters cannot hold."""

import inspect
import re
from pathlib import Path

import pytest

import ddp_notebook as dn
from ddp_notebook.protocol import calls
from ddp_notebook.records import requests

PACKAGE = Path(dn.__file__).parent
SOURCES = {path: path.read_text() for path in PACKAGE.rglob("*.py")}
FUNCTIONS = [getattr(dn, name) for name in dn.__all__ if inspect.isfunction(getattr(dn, name))]
METHODS = [f for name, f in inspect.getmembers(dn.Cluster, inspect.isfunction) if name[0] != "_"]


@pytest.mark.parametrize(
    ("module", "callers", "handlers"),
    [(requests, {"coordinator"}, {"engine", "agent"}), (calls, {"cluster"}, {"coordinator"})],
)
def test_every_request_has_a_handler_and_a_caller(module, callers, handlers):
    def found(pattern, folders):
        texts = (text for path, text in SOURCES.items() if folders & set(path.parts))
        return set(re.findall(pattern, "".join(texts)))

    declared = {k for k, each in vars(module).items() if isinstance(each, requests.Method)}
    called = found(rf"{module.__name__.rpartition('.')[2]}\.(\w+)", callers)
    assert declared == found(r"(\w+)\.handled_by\(", handlers) == declared & called


def unexplained(function):
    """The parameters that its docstring lacks, and the entries of `Args:` that name no parameter.

    A parameter needs an entry of `Args:`, or its name in backquotes outside the example.
    """
    text, parameters = inspect.getdoc(function), set(inspect.signature(function).parameters)
    section = re.search(r"^Args:\n((?: .*\n?)+)", text, re.MULTILINE)
    entries = set(re.findall(r"^    \**(\w+): \S", section[1] if section else "", re.MULTILINE))
    spans = re.findall(r"`([^`]+)`", text)
    quoted = {word for span in spans if "(" not in span for word in re.findall(r"\w+", span)}
    return (parameters - {"self"} - entries - quoted) | (entries - parameters)


def test_a_parameter_is_not_explained_by_a_word_that_contains_it():
    def function(n, rank, name, now):
        """Run on any rank, with this `name`.

        Args:
            now: At once.
            gone: No longer a parameter.
        """

    assert unexplained(function) == {"n", "rank", "gone"}


@pytest.mark.parametrize("function", FUNCTIONS + METHODS, ids=lambda each: each.__qualname__)
def test_a_public_function_explains_its_parameters_and_has_an_example(function):
    assert unexplained(function) == set()
    example = rf"(`|>>> )[^`\n]*\b{function.__name__}\("
    assert re.search(example, inspect.getdoc(function))


@pytest.mark.parametrize("page", ["docs/how-it-works.md", "CONTRIBUTING.md"])
def test_the_files_that_a_page_names_exist(page):
    root = Path(__file__).parents[3]
    named = re.findall(r"`([\w./]+(?:\.py|/))`", (root / page).read_text())
    assert named
    assert [
        each for each in named if not ((PACKAGE / each).exists() or (root / each).exists())
    ] == []
