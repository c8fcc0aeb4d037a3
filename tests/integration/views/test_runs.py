"""Named runs of `log`, across cells."""


def metrics(pair, run=None):
    return pair.value(f"_dn.current().metrics({run!r}).to_dict()")


def test_runs_share_a_chart_and_go_on_across_cells(pair):
    pair.ddp("for i in range(3): dn.log({'val/loss': i + rank}, run='a<b>', lr=1)")
    cell = pair.ddp("for i in range(2): dn.log({'val/loss': 9}, run='b'); dn.log(run=4)")
    assert [line.split()[0] for line in cell.lines[1:]] == ["run", "a<b>", "b"]
    assert len(cell.bundles("image/png")) == 1
    found = metrics(pair)
    assert {run: each["mean"] for run, each in found["val/loss"]["runs"].items()} == {
        "a<b>": [0.5, 1.5, 2.5],
        "b": [9, 9],
    }
    assert found["run"]["mean"] == [4, 4]
    assert "a<b>" not in pair.value("_dn.current().metrics()._repr_html_()")

    pair.ddp("dn.log(run='a<b>', lr=2)", "--ranks 1")
    pair.ddp("dn.log(run='a<b>', lr=3)")
    lr = metrics(pair, "a<b>")["lr"]
    assert (lr["steps"], lr["ranks"]["0"]) == ([0, 1, 2, 3, 4], [1, 1, 1, None, 3])
    assert "run" not in metrics(pair)

    pair.ddp("dn.log(run='a<b>', lr=7, step=1)")
    assert metrics(pair, "a<b>")["lr"]["mean"] == [1, 7]
    assert "Choose from 'b', 'a<b>'" in pair.begin("_dn.current().metrics('c')").finish().traceback


def test_a_run_goes_on_after_an_interrupt(pair):
    code = "for i in range(5): dn.log(run='long', loss=i)\nprint('ready')\ntime.sleep(600)"
    cell = pair.begin(f"%%ddp\n{code}").wait_for("ready")
    pair.interrupt()
    cell.finish()
    pair.ddp("dn.log(run='long', loss=5)")
    found = metrics(pair, "long")["loss"]
    assert found["steps"] == found["mean"] == list(range(6))


def test_a_value_needs_a_name(pair):
    assert "log(loss=loss)" in pair.fail("%%ddp\ndn.log(0.5)").traceback
