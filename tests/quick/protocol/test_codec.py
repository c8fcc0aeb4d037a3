"""Records as JSON."""

import datetime
import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddp_notebook.protocol import codec, events
from ddp_notebook.records.effects import RunId
from ddp_notebook.records.jobs import Cell

KEYS = st.none() | st.integers() | st.text() | st.just("$") | st.binary()
KEYS |= st.builds(RunId, st.integers(), st.text()) | st.tuples(st.integers(), st.text())
VALUES = st.recursive(
    KEYS | st.floats(allow_nan=False) | st.booleans() | st.builds(range, st.integers(0, 9)),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(KEYS, inner)
        | st.frozensets(KEYS)
        | st.builds(events.Result, st.integers(), inner)
    ),
    max_leaves=12,
)


def round_trip(value):
    return codec.decode([bytes(part) for part in codec.encode(value)])


@settings(derandomize=True, max_examples=150, deadline=None)
@given(VALUES)
def test_a_value_comes_back_equal_and_of_its_type(value):
    assert (back := round_trip(value)) == value
    assert type(back) is type(value)
    assert codec.loads(codec.dumps(value)) == value


def test_what_a_display_may_hold():
    day, text = datetime.date(2020, 1, 2), "lone \ud800"
    assert round_trip([np.float32(0.5), np.int64(3), np.str_("a"), day, text, math.inf]) == [
        *(0.5, 3, "a"),
        *("2020-01-02", text, math.inf),
    ]


def test_a_field_that_is_new_or_missing_does_no_harm():
    found = json.loads(codec.dumps(Cell("1", "In[1]", finite=True)))
    del found["first_line"]
    assert codec.loads(json.dumps(found | {"later": 1})) == Cell("1", "In[1]", finite=True)


@pytest.mark.parametrize("name", ["protocol.home.Home", "protocol.home.subprocess", "os.system"])
def test_reading_makes_nothing_but_records(name):
    with pytest.raises(ValueError, match="not a record"):
        codec.loads(json.dumps({"$": name, "path": "."}))
