"""`mean`, `all_gather` and the integrations in one process."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ddp_notebook as dn
from ddp_notebook.integrations.forwarding import MetricForwarder
from ddp_notebook.training import metrics


@given(st.floats(allow_nan=False), st.floats(0, exclude_min=True, allow_infinity=False))
def test_the_mean_of_one_value_is_that_value_at_any_weight(value, weight):
    assert dn.mean(value, weight=weight) == value


@pytest.mark.parametrize(
    "one", [True, np.float16(1), np.ones((1, 1)), torch.ones(1, requires_grad=True).bfloat16()]
)
def test_any_kind_of_number_gives_a_float(one):
    assert repr(dn.mean({0: one}, weight=one)) == "{0: 1.0}"


@pytest.mark.parametrize("bad", ["1", [1], {"a": {}}, 1j, torch.ones(1, device="meta"), 10**400])
def test_what_is_not_a_number_is_refused(bad):
    with pytest.raises(TypeError, match="not a real number"):
        dn.mean(bad)


@pytest.mark.parametrize("weight", [-1, math.nan, math.inf])
def test_a_weight_that_is_no_count_is_refused(weight):
    with pytest.raises(ValueError, match="the weight is"):
        dn.mean(1, weight=weight)


def test_a_compiled_function_gathers_a_copy_with_gradients():
    rows = torch.ones(2, requires_grad=True)
    assert dn.all_gather(rows).data_ptr() != rows.data_ptr()
    torch.compile(lambda x: dn.all_gather(x * 3).sum(), backend="eager")(rows).backward()
    assert rows.grad.tolist() == [3, 3]


def test_no_group_is_formed_and_no_framework_is_imported():
    code = """
import sys, torch, ddp_notebook as dn, ddp_notebook.integrations
assert dn.mean(2) == dn.all_gather(torch.tensor(2)) == 2 and not torch.distributed.is_initialized()
assert not {'transformers', 'lightning', 'pytorch_lightning'} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_metrics_that_do_not_fit_the_chart_stop_no_training(monkeypatch):
    sent, recorder = [], metrics.Recorder()
    recorder.sink = sent.append
    monkeypatch.setattr(metrics, "recorder", recorder)
    forwarder = MetricForwarder(None)
    with pytest.warns(UserWarning, match="chart is full") as warned:
        forwarder.send({"text": "a", **{f"f1/{n}": n for n in range(99)}, "loss": 0.5}, 7)
    recorder.flush()
    charted = {name: points for each in sent for name, points in each.series.items()}
    assert (charted["loss"], charted["f1/3"]) == (([7], [0.5]), ([7], [3]))
    assert "text" not in charted
    assert len(warned) == 1
