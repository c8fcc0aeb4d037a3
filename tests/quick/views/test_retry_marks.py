"""A retry on the chart, and in the output."""

from ddp_notebook.coordinator.output.metric_store import MetricStore
from ddp_notebook.records.messages import Text
from ddp_notebook.records.series import Scalars
from ddp_notebook.reports.metrics import Metrics
from ddp_notebook.views.output.screen import Screen


def log(store, steps, value):
    for rank in range(2):
        store.add(rank, Scalars({"loss": (list(steps), [value] * len(steps))}, "run"))


def test_repeated_steps_replace_the_lost_ones_and_leave_a_mark():
    store = MetricStore()
    log(store, range(5), 9.0)
    store.mark_retry()
    log(store, range(2, 4), 1.0)
    points = Metrics(store.read()).to_dict()["loss"]
    assert (points["mean"], points["retries"]) == ([9, 9, 1, 1], [4])
    [axes] = Metrics(store.read()).plot().axes
    assert [4, 4] in [list(line.get_xdata()) for line in axes.lines]

    store.begin_cell()
    log(store, range(2), 1.0)
    assert store.read()[0].retries == ()


def test_the_line_stands_alone_after_an_unfinished_one():
    screen = Screen()
    screen.write(Text("\r40%"))
    screen.add_line("retry")
    screen.write(Text("\r0%"))
    assert screen.excerpt(100, 100) == ["40%", "retry", "0%"]
