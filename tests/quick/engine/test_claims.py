"""Claims behave alike in a file, for one host, and in the store, for several."""

import contextlib
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from ddp_notebook.engine.distributed.claims import BACKWARD, Claim, Claims, FileTable, StoreTable


def on_store(store):
    tracker = SimpleNamespace(waiting_for=contextlib.nullcontext)
    return Claims(StoreTable(store, [], tracker))


@pytest.fixture
def on_file(tmp_path):
    made = [Claims(FileTable(tmp_path / "claims")) for _ in range(3)]
    yield made
    for each in made:
        each.close()


@pytest.fixture(params=["file", "store"])
def claims(request, on_file):
    store = dist.HashStore()
    return on_file if request.param == "file" else [on_store(store) for _ in range(3)]


def total(rank, number=1):
    return Claim("0/all_reduce", number, [rank], "all_reduce", [["float32", [rank]]], True)


def backward(rank, *models):
    return Claim("0/all_reduce", 1, [rank], BACKWARD, [[name, []] for name in models])


def test_later_ranks_get_the_first_claim_until_it_is_withdrawn(claims):
    assert claims[1].make(total(1)) is None
    assert claims[0].make(total(0)) == claims[2].make(total(2)) == total(1)
    claims[0].withdraw(total(0))
    assert claims[0].make(total(0)) == total(1)
    claims[1].withdraw(total(1))
    assert claims[0].make(total(0)) is None
    assert claims[1].make(total(1)) == total(0)


def test_backwards_agree_if_they_share_a_model(claims):
    assert claims[0].make(backward(0, "a", "b")) is None
    assert claims[1].make(backward(1, "b")) is None
    assert claims[2].make(backward(2, "c")).kind == claims[2].make(total(2)).kind == BACKWARD


def test_a_backwards_claim_stands_until_all_its_ranks_withdraw(on_file):
    for rank in (0, 1):
        on_file[rank].make(backward(rank, "a"))
    on_file[0].withdraw(backward(0, "a"))
    assert on_file[0].make(total(0)) == backward(1, "a")
    on_file[1].withdraw(backward(1, "a"))
    assert on_file[0].make(total(0)) is None


def test_the_store_does_not_grow_and_a_rank_far_behind_is_not_misled():
    store, sizes = dist.HashStore(), []
    ahead, behind = on_store(store), on_store(store)
    for turn in range(2):
        for number in range(1024):
            ahead.make(total(0, 1024 * turn + number))
        sizes.append(store.num_keys())
    assert sizes[0] == sizes[1]
    assert behind.make(total(1, 5)) is None
    assert behind.make(total(1, 2047)) == total(0, 2047)


def test_a_claim_too_long_for_its_slot_spoils_no_other(on_file):
    assert on_file[0].make(total(0)._replace(shapes=[["float32", [1]]] * 500)) is None
    assert on_file[1].make(total(1)) is None


@pytest.mark.parametrize("in_store", [False, True])
def test_finding_a_claim_changes_nothing(in_store, tmp_path):
    store = dist.HashStore()
    ranks = [on_store(store) if in_store else Claims(FileTable(tmp_path / "found")) for _ in "ab"]
    own = total(0, 7)
    assert ranks[1].find(own.sequence, 7) is None
    assert ranks[0].make(own) is None
    assert [ranks[1].find(own.sequence, n) for n in (7, 7 + 1024, 7)] == [own, None, own]
    for each in ranks:
        each.close()
