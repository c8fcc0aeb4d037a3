"""The globals that a cell reads through code from other cells."""

import pytest

from ddp_notebook.engine.ipython.missing_names import needed_names

EARLIER = """
class Box: pass
class Source:
    def take(self): return next(it)
def take(): return next(it)
trainer = Box()
"""


@pytest.mark.parametrize(
    ("holding", "is_needed"),
    [
        ("trainer.fn = take", True),
        ("trainer.hooks = {'step': [take]}", True),
        ("trainer.source = Source()", True),
        ("trainer.fn = len", False),
    ],
)
def test_code_that_an_object_holds_counts(holding, is_needed):
    exec(EARLIER + holding, namespace := {"__name__": "__main__"})
    assert (
        "it" in needed_names(compile("trainer.fit()", "<cell>", "exec"), namespace)
    ) == is_needed
