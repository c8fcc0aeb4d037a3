"""Which whole numbers are found, set and named after a fault."""

import dataclasses
import types

import pytest
import torch

from ddp_notebook.diagnosis import counters
from ddp_notebook.records.replicas import WholeNumbers
from ddp_notebook.training.state import whole_numbers


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    step: int


def test_every_number_that_is_found_can_be_set():
    def enclosed(count):
        return lambda: count

    layer = torch.nn.Linear(1, 1)
    variables = {
        "run": types.SimpleNamespace(state={"a": 1, 2: [3]}, inner=Slotted(4), done=True),
        "counter": enclosed(5),
        "ids": list(range(50)),
        "layer": layer,
        "pair": (6, 7),
    }
    found = whole_numbers.find(variables)
    assert found == {
        "run.state['a']": 1,
        "run.state[2][0]": 3,
        "run.inner.step": 4,
        "counter.count": 5,
    }
    whole_numbers.assign(variables, dict.fromkeys(found, 9))
    assert whole_numbers.find(variables) == dict.fromkeys(found, 9)


@pytest.mark.parametrize(
    ("earlier", "named"),
    [
        ([{"start": 0}, {"start": 0}], True),
        ([{"start": 0}, {"start": 1}], False),
        ([{"start": 3, "training": 0}, {"start": 4, "training": 0}], True),
        ([{"start": 0, "training": 1}, {"start": 0}], True),
        ([{"training": 0}, {}], True),
        ([{"training": 5}, {}], False),
        ([{}, {}], False),
    ],
)
def test_a_number_is_named_if_it_was_equal(earlier, named):
    histories = {
        rank: WholeNumbers({"n": 5 + rank, "same": 1}, {m: {"n": n} for m, n in own.items()})
        for rank, own in enumerate(earlier)
    }
    assert counters.parted(histories) == ["n"] * named
