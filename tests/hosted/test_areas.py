"""A short test of each area, on one set of ranks. CI runs them on Colab's and Kaggle's packages."""

import ast
import re

import pytest
from faults import Ranks

pytestmark = pytest.mark.pinned


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with Ranks(tmp_path_factory.mktemp("areas"), "gloo") as started:
        yield started


def test_output_and_charts(ranks):
    cell = ranks.ddp(
        "word = !echo shared # 2024_data\nprint(word[0])\nprint('own', rank)\n'hidden';"
    )
    assert cell.lines == ["shared", *(f"[rank {rank}] own {rank}" for rank in ranks.all)]
    assert len(ranks.ddp("for i in range(5): dn.log(loss=i)").bundles("image/png")) == 1


def test_an_error_is_judged_repaired_and_debugged(ranks):
    code = (
        "def work(n):\n    if rank == 1: raise ValueError('bad')\n    train(model, opt)\nwork(41)"
    )
    cell = ranks.fail(f"%%ddp\n{code}")
    assert re.search(r"Cell In\[\d+\], line 5\n +work\(41\)", cell.traceback)
    assert "ranks 0,2  waited for rank 1" in cell.traceback
    assert "Gloo]" not in cell.text
    debugger = ranks.begin("%ddp debug")
    ranks.answer("p n + 1", "q")
    assert "42" in debugger.finish().lines
    ranks.assert_trains_on()


def test_a_deadlock_and_an_interrupt(ranks):
    assert "barrier" in ranks.fault("if rank: dist.barrier()", "deadlock", [0])
    ranks.interrupted("print('ready')\nwhile True: train(model, opt)")
    ranks.assert_trains_on()


def test_push_and_pull(ranks):
    ranks.run("def double(v): return 2 * v\n%ddp push double")
    ranks.ddp("own = double(torch.tensor([rank]))")
    ranks.run("%ddp pull own model --rank 2")
    assert ranks.value("(own.tolist(), type(model).__name__)") == ([4], "Net")


def test_completion(ranks):
    assert ranks.completions("%%ddp\nmodel.module.lay") == ["model.module.layers"]
    assert ranks.completions("%ddp spl") == ["%ddp splits"]


def test_a_widget_on_a_rank_works_both_ways(ranks):
    cell = ranks.ddp("import ipywidgets\nslider = ipywidgets.IntSlider(3)\nslider", "--ranks 1")
    [view] = cell.bundles("application/vnd.jupyter.widget-view+json")
    change = {"comm_id": view["model_id"], "data": {"method": "update", "state": {"value": 7}}}
    ranks.client.shell_channel.send(ranks.client.session.msg("comm_msg", change))
    assert "7" in ranks.ddp("print(slider.value)", "--ranks 1").text


def test_the_explorer(ranks):
    cell = ranks.run("%ddp splits model")
    assert cell.lines[0] == "model: 3 splits, 3 buckets"
    assert "data-packed" in cell.bundles("text/html")[0]


def test_auto_and_export_with_colabs_cell_ids(ranks):
    ranks.run("%ddp auto on")
    for value in ("'first version'", "rank + 100"):
        assert not ranks.begin(f"edited = {value}", {"colab": {"cell_id": "a"}}).finish().error
    ranks.run("%ddp auto off\n%ddp export train.py")
    assert ranks.values("edited") == [100, 101, 102]
    script = ast.unparse(ast.parse((ranks.cwd / "train.py").read_text()))
    assert re.findall(r"edited = (.*)", script) == ["rank + 100"]
