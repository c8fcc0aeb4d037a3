"""Dealing a sequence to the ranks, and drawing it with random numbers of its own."""

import random

import numpy
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from ddp_notebook.training.data import partition


@given(st.integers(1, 20), st.integers(1, 6))
def test_a_share_is_distributed_samplers(n, world_size):
    positions = []
    for rank in range(world_size):
        dealt = list(partition.share(iter(range(n)), rank, world_size, pad=True))
        assert [item for _, item in dealt] == [
            *DistributedSampler(range(n), world_size, rank, False)
        ]
        real = [pair for pair in dealt if pair[0] is not None]
        assert real == list(partition.share(range(n), rank, world_size, pad=False))
        for pad, expected in ((True, dealt), (False, real)):
            assert partition.share_length(n, rank, world_size, pad=pad) == len(expected)
        positions += [position for position, _ in real]
    assert sorted(positions) == list(range(n))


def draw():
    return random.random(), numpy.random.rand(), torch.rand(()).item()


def seed_all(seed):
    for reseed in (random.seed, numpy.random.seed, torch.manual_seed):
        reseed(seed)


@given(st.integers(0, 99), st.integers(1, 4))
def test_seeded_draws_and_the_callers_do_not_disturb_each_other(seed, chunk):
    seed_all(seed)
    theirs = [draw() for _ in range(6)]
    seed_all(1000)
    ours = [draw() for _ in range(6)]
    seed_all(1000)
    drawn, between = [], []
    for items in partition.seeded(lambda: (draw() for _ in range(6)), seed, chunk):
        drawn += items
        between.append(draw())
    assert (drawn, between) == (theirs, ours[: len(between)])
