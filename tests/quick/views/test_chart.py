"""The chart of logged values."""

import csv
import itertools
import math
import random
import re
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddp_notebook.coordinator.output.metric_store import MetricStore
from ddp_notebook.records.series import Event, Scalars
from ddp_notebook.reports.metrics import Metrics
from ddp_notebook.views.chart import interactive, panels, still
from ddp_notebook.views.chart.live_chart import LiveChart, Place, pause
from ddp_notebook.views.drawing.svg import svg


@given(st.lists(st.lists(st.floats(), min_size=1, max_size=5), min_size=1, max_size=3))
def test_any_values_can_be_drawn(by_rank):
    store = MetricStore()
    for rank, values in enumerate(by_rank):
        store.add(rank, Scalars({"x": ([*range(len(values))], values)}))
    [series] = store.read()
    firsts = [values[0] for values in by_rank]
    assert (
        math.isnan(series.low[0]) if any(map(math.isnan, firsts)) else series.low[0] == min(firsts)
    )
    whole = panels.of([series], points=100)
    assert "data-packed" in interactive.html(whole, "")
    [chart], _ = still.charts(whole)
    assert 2 <= len(chart.y_ticks) == len(set(chart.y_ticks.values())) <= 8
    for points in re.findall(r'points="(.*?)"', svg(chart, {})):
        assert all(0 <= int(number) <= chart.size[0] for number in points.split())


def stored(name, *runs):
    store = MetricStore()
    for number, values in enumerate(runs):
        store.add(0, Scalars({name: ([*range(len(values))], values)}, f"run {number}"))
    return store


FALLING = [0.1 + 2 * 0.95**n for n in range(100)]


@pytest.mark.parametrize("others", [0, 1, 30])
@pytest.mark.parametrize(
    ("diverged", "symbol"),
    [
        ([2 * 2.0**n for n in range(100)], "▲"),
        ([2 * (-2.0) ** n for n in range(100)], "▼"),
        ([*FALLING[:50], 500, *FALLING[51:]], "▲"),
        ([*FALLING[:50], *[-1e30] * 50], "▼"),
        ([*FALLING[:50], 1e308, math.inf], "✕"),
        ([*FALLING[:50], *[math.nan] * 50], "✕"),
    ],
)
def test_a_diverged_run_is_marked_and_flattens_nothing(others, diverged, symbol):
    metrics = stored("loss", *[FALLING] * others, diverged).read()
    [chart], caption = still.charts(panels.of(metrics, points=10_000))
    assert -10 < chart.y[1] < chart.y[0] < 10
    assert symbol in caption
    assert [mark.text for mark in chart.marks].count(symbol) == 1


def test_a_run_that_has_diverged_by_its_first_value_flattens_nothing():
    assert panels.of(stored("loss", [2, 1], [1e30] * 2).read(), points=99).panels[0].ordinary == (
        1,
        2,
    )


@pytest.mark.parametrize(
    ("name", "runs"),
    [
        ("loss", [[1e4 * 0.8**n for n in range(100)]]),
        ("accuracy", [[0.1] * 50, [0.1] * 50, [0.1, *[80] * 49]]),
        ("tokens", [[4096 * n for n in range(5000)], [4096 * n for n in range(100)]]),
        ("tokens per second", [[50, *[50_000] * 99]]),
        ("lr", [[1e-6] * 9, [1e-5] * 9, [1] * 9]),
    ],
)
def test_a_wide_range_is_no_divergence(name, runs):
    assert panels.of(stored(name, *runs).read(), points=500).panels[0].ordinary is None


@pytest.mark.parametrize(("runs", "names"), [(1, 1), (1, 20), (60, 2)])
def test_a_nights_frames_are_few_megabytes(runs, names):
    store, sizes, draws = MetricStore(), [], random.Random(0)
    for run, name, rank in itertools.product(range(runs), range(names), range(2)):
        values = [draws.random() for _ in range(1024)]
        store.add(rank, Scalars({f"m{name}": ([*range(1024)], values)}, f"run {run}"))
    area = SimpleNamespace(is_notebook=True, is_behind=False)
    area.publish = lambda data, *_, **__: sizes.append(sum(map(len, data.values())))
    chart = LiveChart(store.read, area, Place())
    chart.stale = True
    chart.refresh()
    assert sizes[0] < (60_000 if runs == names == 1 else 250_000)
    assert 8 * 3600 / pause(4 * 3600, sizes[0]) * sizes[0] < 80e6


def test_many_saves_are_thinned_and_a_fault_is_kept():
    store = stored("loss", [1])
    store.mark(Event("fault", "rank 0 died"))
    for step in range(1, 1000):
        store.add(0, Scalars({"loss": ([step], [1])}, "run 0"))
        store.add(0, Scalars({}, event=Event("save", "Saved")))
    events = store.read()[0].events
    assert (events[0].kind, events[-1].step, len(events) <= 100) == ("fault", 999, True)


def test_csv_has_every_point_and_names_stay_text(tmp_path):
    store = stored("long", [*range(4096)])
    for rank, value in enumerate([1, math.inf]):
        store.add(rank, Scalars({'a,"b"\n': ([7], [value])}, "=1+1"))
    Metrics(store.read()).save(path := tmp_path / "x.CSV")
    with path.open(newline="") as file:
        heading, first, *rest, last = csv.reader(file)
    assert ",".join(heading) == "run,name,step,mean,min,max,steps_per_point,rank_0,rank_1"
    assert first == ["run 0", "long", "1", "0.5", "0.5", "0.5", "2", "0.5", ""]
    assert last == ["'=1+1", 'a,"b"\n', "7", "inf", "1.0", "inf", "1", "1.0", "inf"]
    assert len(rest) == 2047
    with pytest.raises(ValueError, match=r"\.html or \.csv"):
        Metrics(store.read()).save(tmp_path / "x.png")
