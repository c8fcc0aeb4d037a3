"""The journal that one kernel hands on to the next."""

import random

import pytest

from ddp_notebook.cluster.journal_parts import JournalParts
from ddp_notebook.records.journal import Journal, LocalCell, Step


def contents(journal):
    return [vars(each) for each in journal.entries()], journal.runs, journal.pushed


@pytest.mark.parametrize("seed", range(5))
def test_the_parts_that_were_sent_make_an_equal_journal(seed):
    rng, journal, parts, stored = random.Random(seed), Journal(), JournalParts(), {}
    for number in range(60):
        journal.begin_cell(rng.choice([None, "a", "b", "c"]), rng.sample("abc", 1), f"{number}")
        journal.history.append(LocalCell(f"In[{number}]", f"x = {number}"))
        step = Step("", rng.choice(["", "train()"]), pushed=rng.choice([{}, {"x": None}]))
        journal.record(step)
        step.end(rng.choice(["raised", "finished"]))
        changes = parts.changes(journal)
        stored = {key: text for key, text in (stored | changes).items() if text is not None}
        assert sum(text is not None for text in changes.values()) < 8 or number < 20
    assert parts.changes(journal) == {}
    restored = JournalParts().restore(stored)
    assert contents(restored) == contents(journal)
    assert len({id(step.history) for step in restored.runs if step.history}) == 1
