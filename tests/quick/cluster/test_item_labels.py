"""The names of a map's items."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from ddp_notebook.cluster.item_labels import labels


@pytest.mark.parametrize(
    ("items", "texts"),
    [
        ([0.1, np.float64(1 / 3), np.int64(2), None], ["0.1", "0.3333", "2", "None"]),
        ([{"a": 1, "b": [0] * 9, "lr": lr} for lr in (1, 2)], ["lr=1", "lr=2"]),
        ([(1, "a b"), (2, np.ones(3)), object()], ["1, a b", "item 1", "item 2"]),
        ([Path("x" * 50, "fold1")], [f"…{'x' * 33}/fold1"]),
    ],
)
def test_a_label_shows_what_tells_an_item_apart(items, texts):
    assert labels("fit", items, Counter()) == [f"fit({text})" for text in texts]


def test_no_label_is_used_twice_even_by_a_later_map():
    used = Counter()
    found = labels("fit", [1, 1], used) + labels("fit", [1, 2], used)
    assert found == ["fit(1)", "fit(1) #2", "fit(1) #3", "fit(2)"]
