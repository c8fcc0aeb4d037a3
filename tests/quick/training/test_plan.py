"""The plan of cuts, on made-up graphs."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from ddp_notebook.records.graphs import Input, Node
from ddp_notebook.training.compile import plan
from ddp_notebook.training.compile.repeats import find_repeats

# An operation's kind, the bytes of its parameter, and whether a cut before it is legal.
OPERATIONS = st.tuples(st.integers(0, 5), st.integers(0, 9), st.sampled_from([True] * 4 + [False]))
CAPS = st.lists(st.integers(1, 60), min_size=1, max_size=3)


def graph(operations):
    nodes = [
        Node("", "", "", "", "", (n - 1,)[:n], (n,), (n,), 0, False, kind, 1, "no" * (not legal))
        for n, (kind, _, legal) in enumerate(operations)
    ]
    return nodes, [Input("", "", size) for _, size, _ in operations]


def planned(operations, caps):
    return plan.Planner(*graph(operations), range(len(operations))).plan(caps)


@given(st.lists(OPERATIONS, min_size=1, max_size=12), st.integers(1, 8), CAPS)
def test_splits_cover_the_graph_in_order_and_every_cut_is_legal(block, times, caps):
    operations = block * times
    spans = planned(operations, caps)
    assert [n for span in spans for n in range(span.start, span.stop)] == [*range(len(operations))]
    assert all(span.start < span.stop for span in spans)
    assert all(operations[span.start][2] for span in spans[1:])


@given(st.lists(st.integers(0, 9), min_size=1, max_size=30), CAPS)
def test_with_no_repeats_each_split_closes_as_it_reaches_its_cap(sizes, caps):
    spans = planned([(kind, size, True) for kind, size in enumerate(sizes)], caps)
    for number, span in enumerate(reversed(spans[1:])):
        cap = caps[min(number, len(caps) - 1)]
        assert sum(sizes[span.start + 1 : span.stop]) < cap <= sum(sizes[span.start : span.stop])
    assert len(spans) == 1 or sum(sizes[: spans[0].stop]) > 0


@given(st.lists(st.integers(1, 9), min_size=1, max_size=30), st.integers(1, 200))
def test_more_repeats_add_no_new_kind_of_split(sizes, cap):
    def kinds(times):
        block = [(kind, size, True) for kind, size in enumerate(sizes)]
        operations = [(100, 200, True), *block * times, (101, 3, True)]
        splits = {tuple(operations[s.start : s.stop]) for s in planned(operations, [cap])}
        return sum(map(len, splits))

    assert max(kinds(60), kinds(97)) <= 2 + 2 * (20 + len(sizes))


def test_a_block_over_the_cap_is_cut_alike_each_time():
    block = [(kind, 4, True) for kind in range(11)]
    assert [s.stop - s.start for s in planned(block * 3, [16])] == [3, 4, 4] * 3
    assert [s.stop - s.start for s in planned(block * 3, [20])] == [6, 5] * 3


def test_a_graph_under_the_cap_stays_whole():
    assert len(planned([(kind, 1, True) for kind in range(30)] * 4, [121])) == 1


def test_repeats_on_both_sides_of_an_odd_block_are_found():
    nodes, _ = graph([(kind, 1, True) for kind in [0, 1, 2] * 3 + [0, 7, 8, 2] + [0, 1, 2] * 2])
    found = find_repeats(nodes, [node.kind for node in nodes])
    assert [(each.length, each.times) for each in found] == [(3, 3), (3, 2)]


@given(st.lists(st.lists(st.integers(0, 20), max_size=3), min_size=1, max_size=20), CAPS)
def test_buckets_end_at_cuts(reads, caps):
    gradients = {key: key + 1 for split in reads for key in split}
    first_uses = [set(own).difference(*reads[:n]) for n, own in enumerate(reads)]
    cuts = set(itertools.accumulate(sum(map(gradients.get, each)) for each in first_uses[::-1]))
    buckets = plan.bucket_sizes(reads, gradients, caps)
    assert set(itertools.accumulate(buckets)) <= cuts
    assert sum(buckets) == sum(gradients.values())
    assert plan.bucket_sizes(reads, gradients | {"in no split": 1}, caps) is None


def test_small_splits_fill_a_bucket_together():
    assert plan.bucket_sizes([[n] for n in range(7)], dict.fromkeys(range(7), 3), [10]) == [9, 9, 3]
