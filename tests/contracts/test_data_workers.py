"""What the adapters assume of DataLoader's workers, and of Hugging Face's streams."""

import random

import numpy
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ddp_notebook._compat import data_workers, patches


class Posing(IterableDataset):
    def __iter__(self):
        data_workers.pose_as_only_worker("theirs", 7)
        info = get_worker_info()
        yield info and f"{info.id} {info.num_workers} {info.seed} {info.dataset}"


def test_a_worker_can_pose_as_the_only_one():
    assert list(Posing()) == [None]
    batches = DataLoader(Posing(), batch_size=None, num_workers=2, multiprocessing_context="fork")
    assert list(batches) == ["0 1 7 theirs"] * 2


def test_a_hub_stream_tells_how_it_was_made():
    datasets = pytest.importorskip("datasets")
    split = pytest.importorskip("datasets.distributed").split_dataset_by_node
    table = datasets.Dataset.from_dict({"i": range(4)})
    stream = table.to_iterable_dataset(2)
    assert [data_workers.is_hub_stream(each) for each in (stream, table)] == [True, False]
    assert [data_workers.is_split_by_node(s) for s in (stream, split(stream, 0, 2))] == [
        False,
        True,
    ]
    assert not data_workers.is_shuffled(stream.map(dict))
    assert data_workers.is_shuffled(datasets.interleave_datasets([stream.shuffle(0)] * 2).map(dict))
    assert [data_workers.is_cut(s.map(dict)) for s in (stream, stream.take(1), stream.skip(1))] == [
        False,
        True,
        True,
    ]
    first, same, other = (data_workers.random_state(stream.shuffle(seed)) for seed in (0, 0, 1))
    assert first == same != other


def test_a_hub_dataset_has_its_rows_and_its_indices_in_tables():
    whole = pytest.importorskip("datasets").Dataset.from_dict({"i": [5, 6, 7]})
    rows, indices = data_workers.hub_tables(whole.select([2, 0]))
    assert rows.to_pydict() == {"i": [5, 6, 7]}
    assert indices.column(0).to_pylist() == [2, 0]
    assert data_workers.hub_tables(whole)[1] is None
    assert data_workers.hub_tables([5]) is None


def test_a_pass_with_its_own_workers_leaves_that_of_persistent_ones_whole():
    loader = DataLoader(
        range(4), num_workers=1, persistent_workers=True, multiprocessing_context="fork"
    )
    under_way = iter(loader)
    first = next(under_way)
    with data_workers.own_workers(loader):
        assert list(map(int, loader)) == [0, 1, 2, 3]
    assert list(map(int, [first, *under_way])) == [0, 1, 2, 3]


class Draws:
    def __len__(self):
        return 2

    def __getitem__(self, _):
        info, numpy_draw = get_worker_info(), numpy.random.rand()
        return repr((info.id, info.seed, random.random(), torch.rand(1).item(), numpy_draw))


def test_a_worker_can_become_one_of_an_earlier_iterator():
    def draws(**more):
        options = {"batch_size": None, "num_workers": 2, "multiprocessing_context": "fork"}
        return iter(DataLoader(Draws(), **options, **more))

    base = data_workers.base_seed(first := draws())
    swapped = draws(worker_init_fn=lambda number: data_workers.become_worker(1 - number, base))
    assert list(swapped) == list(first)[::-1]


def test_persistent_workers_can_be_forgotten():
    loader = DataLoader(
        range(2), num_workers=1, persistent_workers=True, multiprocessing_context="fork"
    )
    first = iter(loader)
    assert iter(loader) is first
    data_workers.forget_workers(loader)
    assert iter(loader) is not first


def test_each_batch_comes_through_one_method(calls_through):
    calls = calls_through(patches.next_batch.wrap, _BaseDataLoaderIter, "__next__")
    assert (len(list(DataLoader(range(2)))), len(calls)) == (2, 3)


def test_the_global_generators_are_those_behind_the_functions():
    behind = [random.random.__self__, torch.manual_seed(0), numpy.random.get_state.__self__]
    assert list(map(id, data_workers.global_generators())) == list(map(id, behind))
