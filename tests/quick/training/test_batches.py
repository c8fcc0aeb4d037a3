"""Joining the ranks' batches, and telling the cause of a difference from measurements."""

from collections import namedtuple
from dataclasses import dataclass

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import BatchEncoding

from ddp_notebook.training.checks import batches, causes
from ddp_notebook.training.checks.batches import Batches, NotComparable

Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Fields:
    x: torch.Tensor
    names: list


FORMS = [
    lambda x, names: x,
    lambda x, names: [x, x + 1, names],
    lambda x, names: Pair(x.numpy(), tuple(names)),
    lambda x, names: Fields(x, names),
    lambda x, names: {"views": [x, -x], "names": names, "mode": "train", "none": None},
    lambda x, names: BatchEncoding({"x": x, "y": x, "weights": torch.ones(11)}),
    lambda x, names: (x, [{"boxes": row} for row in x]),
]


def joining(everyones, **keywords):
    return Batches(list(map(batches.entries_of, everyones)), **keywords)


@given(st.sampled_from(FORMS), st.lists(st.integers(1, 5), min_size=2, max_size=4))
def test_the_joined_batch_is_the_one_that_was_split(form, rows):
    whole = torch.arange(sum(rows) * 2).view(-1, 2)

    def batch_of(x):
        return form(x, [str(row) for row in x.tolist()])

    everyones = list(map(batch_of, whole.split(rows)))
    first = repr(everyones[0])
    found = joining(everyones)
    joined = batches.rebuilt(everyones[0], found.joined())
    assert (found.rows, type(joined)) == (tuple(rows), type(everyones[0]))
    assert (repr(joined), repr(everyones[0])) == (repr(batch_of(whole)), first)
    assert found.halved().rows == tuple(-(-n // 2) for n in rows)


def test_padding_follows_what_the_batches_have():
    short = {"ids": [[4, 7]], "mask": [[1, 1]], "labels": [[4, 7]]}
    long = {"ids": [[4, 9, 9]], "mask": [[1, 1, 1]], "labels": [[4, 9, 9]]}
    everyones = [{k: numpy.array(v) for k, v in each.items()} for each in (short, long)]
    assert list(joining(everyones).fills.values()) == [9, 0, 9]
    joined = joining(everyones, from_transformers=True).joined()
    assert joined["batch['labels']"].tolist() == [[4, 7, -100], [4, 9, 9]]


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"x": torch.ones(2)}, r"only one of ranks 0 and 1 has batch\['edges'\]"),
        ({"x": torch.ones(2), "edges": torch.zeros(5)}, "is not the batch's 2 rows"),
        ({"x": torch.ones(2, 1), "edges": torch.ones(3)}, "one number of dimensions"),
    ],
)
def test_batches_that_cannot_be_joined_say_why(other, words):
    with pytest.raises(NotComparable, match=words):
        joining([{"x": torch.ones(2), "edges": torch.ones(3)}, other])


@given(st.lists(st.integers(1, 50), min_size=2, max_size=8, unique=True))
def test_the_ranks_shares_of_the_tokens_are_recovered(tokens):
    own = torch.randn(99, len(tokens), generator=torch.Generator().manual_seed(0)).double()
    shares = torch.tensor(tokens).double() / sum(tokens)
    one, *ranks = (causes.Measured(1.0, each, (), False) for each in (own @ shares, *own.T))
    found = causes.find(one, ranks, own.mean(1), [4] * len(tokens), 1e-3)
    assert (found.kind, found.shares) == ("unequal_tokens", pytest.approx(shares.tolist()))
    assert causes.find(one, ranks, own.mean(1), tokens, 1e-3).kind == "unequal_rows"
