"""The notebook's store of logged values."""

import tracemalloc
from collections import defaultdict
from statistics import fmean
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddp_notebook.coordinator.output import metric_store
from ddp_notebook.coordinator.output.metric_store import MetricStore
from ddp_notebook.records.series import Scalars

STEPS = st.integers(-20, 60) | st.integers(-(2**70), 2**70)


@given(st.lists(st.tuples(st.integers(0, 2), STEPS, st.integers(-9, 9)), min_size=1))
def test_a_point_is_each_ranks_mean_at_its_last_step(logged):
    store = MetricStore()
    with mock.patch.object(metric_store, "POINTS", 8):
        for rank, step, value in logged:
            store.add(rank, Scalars({"x": ([step], [float(value)])}))
    [series] = store.read()
    values, last = defaultdict(list), {}
    for rank, step, value in sorted(logged, key=lambda each: each[1]):
        values[rank, point := step // series.steps_per_point].append(value)
        last[point] = step
    assert series.steps == list(last.values())
    assert len(last) <= 8
    assert series.by_rank == {
        rank: [fmean(values[rank, point]) if values[rank, point] else None for point in last]
        for rank, _, _ in logged
    }


def test_a_run_that_goes_back_loses_its_later_points():
    store = MetricStore()
    store.add(0, Scalars({"x": ([0, 1, 2], [1.0, 2.0, 3.0])}, "run"))
    store.add(1, Scalars({"x": ([2], [4.0])}, "run"))
    store.begin_cell()
    store.add(0, Scalars({"x": ([1], [9.0])}, "run"))
    [series] = store.read()
    assert (series.steps, series.by_rank) == ([0, 1], {0: [1.0, 9.0]})
    assert store.next_steps() == {"run": {"x": 2}}


@pytest.mark.parametrize(("runs", "names", "steps"), [(2, 5, 500), (1, 1, 5000), (5, 10, 100)])
def test_a_logged_value_takes_few_bytes(runs, names, steps):
    store = MetricStore()
    tracemalloc.start()
    try:
        for run, rank in ((run, rank) for run in range(runs) for rank in range(2)):
            own = {f"m{n}": ([*range(steps)], [s / 7 for s in range(steps)]) for n in range(names)}
            store.add(rank, Scalars(own, f"r{run}"))
        del own
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert kept < 32 * 2 * runs * names * min(steps, metric_store.POINTS)


def test_a_sweeps_chart_leaves_out_named_runs_and_a_named_runs_has_them():
    store = MetricStore()
    for run, is_items, shown in (("a", False, "a"), ("b", False, "ab"), ("c", True, "c")):
        store.begin_cell()
        store.add(0, Scalars({"loss": ([0], [1.0])}, run, is_items=is_items))
        assert "".join(each.run for each in store.read_cell(with_others=True)) == shown
