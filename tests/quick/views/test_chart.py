"""The chart of logged values."""

import math
import re

from hypothesis import given
from hypothesis import strategies as st

from ddp_notebook.coordinator.output.metric_store import MetricStore
from ddp_notebook.records.series import Scalars
from ddp_notebook.views.chart import panels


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
    for points in re.findall(r'points="(.*?)"', panels.html([series])):
        assert all(0 <= int(number) <= 340 for number in points.split())
