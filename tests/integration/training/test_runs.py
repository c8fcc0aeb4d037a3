"""Named runs of `log`, across cells."""


def metrics(pair, run=None):
    return pair.value(f"_dn.current().metrics({run!r}).to_dict()")


def test_runs_share_a_chart_and_go_on_across_cells(pair):
    pair.ddp("for i in range(3): dn.log({'val/loss': i + rank}, run='a<b>', lr=1)")
    cell = pair.ddp("for i in range(2): dn.log({'val/loss': 9}, run='b'); dn.log({'run': 4})")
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


TRAINING = """
def build():
    global net, sgd
    net = dn.wrap(torch.nn.Linear(2, 1), compile=False)
    sgd = torch.optim.SGD(net.parameters(), 0.1)
def train(steps, value):
    for _ in range(steps):
        dn.log(cost=value, run=0.01)
        sgd.zero_grad(); net(torch.ones(2, device=device)).sum().backward(); sgd.step()
"""


def curves(pair, name):
    runs = metrics(pair)[name]["runs"]
    assert all(each["steps"] == [*range(len(each["steps"]))] for each in runs.values())
    assert all(each["min"] == each["max"] for each in runs.values())
    return {run: each["mean"] for run, each in runs.items()}


def marks(pair, run):
    found = f"_dn.current().metrics({run!r})._series[0].events"
    return pair.value(f"[f'{{each.kind}} {{each.step}}' for each in {found}]")


def test_a_now_cell_is_marked(pair):
    loop = f"""{TRAINING}build()
while True:
    sgd.zero_grad(); net(torch.ones(2, device=device)).sum().backward(); sgd.step()
    dn.log(pace=1, run='paused'); time.sleep(0.01)"""
    pair.ddp(loop, "--background").later(lambda cell: cell.bundles("text/html"))
    pair.ddp("pass", "--now")
    pair.run("%ddp interrupt")
    assert [each.split()[0] for each in marks(pair, "paused")] == ["now"]


def test_a_value_needs_a_name(pair):
    assert "log(loss=loss)" in pair.fail("%%ddp\ndn.log(0.5)").traceback


def test_a_sweep_in_one_cell_leaves_one_chart_with_every_run(pair):
    cell = pair.run("""
def trial(size, lr=0):
    import os, ddp_notebook
    ddp_notebook.log(score=size)
    if size == 21: os._exit(1)
    if size == 22: 1 / 0
for size in range(10): _dn.current().call(trial, size, lr=0.5)
for size in (10, 11): _dn.current().run(f'dn.log(score={size})')
_dn.current().map(trial, range(20, 40), return_exceptions=True);""")
    assert len(cell.bundles("text/html")) == 1
    found = curves(pair, "score")
    assert found["trial(3, lr=0.5)"] == [3]
    assert {value for [value] in found.values()} >= {*range(12), 20, *range(22, 40)}
    assert all(run in cell.text for run in found)
    assert (marks(pair, "trial(20)"), marks(pair, "trial(22)")) == ([], ["fault 0"])


def test_waiting_before_the_first_value_leaves_a_chart_under_both_cells(pair):
    code = "while not os.path.exists('log'): time.sleep(0.01)\ndn.log(late=1)"
    first = pair.ddp(code, "--background")
    second = pair.begin("%ddp wait").wait_for("Following")
    (pair.cwd / "log").touch()
    second.finish()
    assert [len(cell.bundles("image/png")) for cell in (first, second)] == [1, 1]


def test_a_new_model_begins_its_run_again_and_the_same_one_goes_on(ranks):
    ranks.ddp(f"{TRAINING}build(); train(2, 1)")
    ranks.ddp("sgd = torch.optim.Adam(net.parameters()); train(1, 2)")
    assert curves(ranks, "cost") == {"0.01": [1, 1, 2]}
    ranks.ddp("build(); train(2, 3); dn.save('again', net=net, sgd=sgd); train(1, 9)")
    # On NCCL a fault drops the values that have not been sent, and a save sends them.
    resume = "build(); dn.load('again', net=net, sgd=sgd); train(2, 4); dn.save('last', net=net)"
    ranks.fail(f"%%ddp\n{resume}; 1 / 0")
    assert curves(ranks, "cost") == {"0.01 (earlier 1)": [1, 1, 2], "0.01": [3, 3, 4, 4]}
    assert marks(ranks, 0.01) == ["save 1", "load 1", "save 3", "fault 3"]

    ranks.run("%ddp restart --ranks 1")
    ranks.run("%ddp sync --from 0")
    ranks.ddp("sgd = torch.optim.SGD(net.parameters(), 0.1); train(1, 5)")
    assert curves(ranks, "cost")["0.01"] == [3, 3, 4, 4, 5]
    ranks.ddp("del net, sgd, build, train")
