"""What a user sees in JupyterLab and Notebook 7."""

import re
from importlib import metadata
from pathlib import Path

import nbformat
import pytest
from browser import jupyter
from playwright.sync_api import expect


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    with jupyter(tmp_path_factory.mktemp("jupyter")) as opener:
        yield opener


OUTPUT = """%%ddp
import os, time, matplotlib.pyplot as plt
from tqdm.auto import tqdm
print('<img src=x> stays text')
print('rank', rank)
for step in tqdm(range(20), bar_format='{bar:20} {n}/{total}', mininterval=0):
    while step == 10 and not os.path.exists(gate): time.sleep(0.01)
plt.figure(figsize=(3, 1)); plt.plot([1, 3, 2]);"""


@pytest.mark.parametrize(
    ("app", "ranks"), [("lab", 16), pytest.param("notebook", 2, marks=pytest.mark.slow)]
)
def test_output(notebook, app, ranks):
    if app == "notebook" and metadata.version("notebook").startswith("6."):
        pytest.skip("this environment has Notebook 6")
    start = f"%load_ext ddp_notebook\n%ddp start -n {ranks} --device cpu"
    cells = [start, f"%%ddp\ngate = 'gate-{app}'", OUTPUT, "%ddp status", "%%ddp\n1 / rank"]
    with notebook(f"output-{app}", cells, app) as nb:
        expect(nb.run(0)).to_contain_text(f"Started {ranks} ranks")
        nb.run(1)
        output = nb.run(2, wait=False)
        expect(output).to_contain_text("10/20")
        (nb.path.parent / f"gate-{app}").touch()
        expect(nb.run(3).locator("tbody tr")).to_have_count(ranks)
        expect(output).to_contain_text("20/20")
        expect(output).not_to_contain_text("10/20")  # the page draws later than it receives
        text = output.inner_text()
        assert (text.count("<img src=x> stays text"), text.count("/20")) == (1, 1), text
        assert f"[rank {ranks - 1}] rank {ranks - 1}" in text
        expect(output.locator("img")).to_have_count(1)
        expect(nb.run(4)).to_contain_text("ZeroDivisionError")
        nb.photograph(f"output-{app}")
        assert "20/20" in nb.save().cells[2].outputs[0].data["text/plain"]


FAULT = """%%ddp
x = torch.ones(3)
dist.all_reduce(x)
print('<b>last words</b> of', rank)
if rank in (1, 2): raise ValueError('<i>bad</i> batch')
dist.all_reduce(x)"""

CROWD = """
from ddp_notebook.records.verdicts import RankVerdict, Verdict
from ddp_notebook.views.verdict import card
states = ['absent' if r == 41 else 'finished' if r % 9 == 0 else 'waiting' for r in range(64)]
parts = [RankVerdict(r, s, s, 'a stack', '', '', ()) for r, s in enumerate(states)]
verdict = Verdict('deadlock', (41,), 'deadlock: rank 41 never joined barrier', parts)
display(card.bundle(verdict), raw=True)"""


@pytest.mark.slow
def test_the_grid_of_ranks(notebook):
    mismatch = "%%ddp\ndist.barrier() if rank else dist.all_reduce(x)"
    cells = ["%load_ext ddp_notebook\n%ddp start -n 4 --device cpu", FAULT, mismatch, CROWD]
    with notebook("errors", cells) as nb:
        nb.run(0)
        widget = nb.run(1).locator(".ddpn-errors")
        expect(widget.locator("dt")).to_have_text(["Ranks 1-2", "Ranks 0,3", "Kept", "Next"])
        widget.get_by_text("Details").click()
        buttons = widget.locator("button")
        states = ["waiting", "raised", "raised", "waiting"]
        expect(buttons).to_have_text([f"Rank {r}: {state}" for r, state in enumerate(states)])
        expect(widget.locator("button[aria-pressed=true]")).to_have_text("Rank 1: raised")
        expect(widget).to_contain_text("the same on ranks 1-2")
        expect(widget.get_by_text("ValueError: <i>bad</i> batch").last).to_be_visible()
        colours = buttons.evaluate_all("all => all.map(b => getComputedStyle(b).borderLeftColor)")
        assert colours[0] == colours[3] != colours[1]

        buttons.nth(2).focus()
        nb.page.keyboard.press("Tab")
        nb.page.keyboard.press("Enter")
        expect(widget).to_contain_text("Rank 3 waited for ranks 1-2 in all_reduce")
        widget.get_by_text("Last output", exact=True).press("Enter")
        expect(widget.get_by_text("<b>last words</b> of 3")).to_be_visible()
        expect(widget.locator("details details", has_text="a consequence")).not_to_have_attribute(
            "open", ""
        )
        buttons.nth(1).click()

        expect(nb.run(2).locator(".ddpn-errors table")).to_contain_text("barrier (pending)")
        nb.run(3).get_by_text("Details").click()
        crowd = nb.output(3).locator("button")
        expect(crowd).to_have_count(64)
        assert crowd.evaluate_all("all => all.every(b => b.scrollWidth <= b.clientWidth)")
        for index in (1, 2, 3):
            nb.photograph(f"errors-{index}", nb.output(index))

        nb.save()
        nb.reopen()
        widget.get_by_text("Details").click()
        buttons.nth(0).click()
        expect(widget).to_contain_text("Rank 0 waited for ranks 1-2 in all_reduce")
        nb.photograph("errors-reopened", nb.output(1))


MODEL = """%%ddp
import os, time, ddp_notebook as dn
net = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4)))
model = dn.wrap(net, compile={'backend': 'eager'}, bucket_cap_mb=1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
def step(x):
    opt.zero_grad(); model(x).square().mean().backward(); opt.step()
step(torch.ones(2, 512))"""
BAD_BATCH = """%%ddp
for number in range(20):
    if rank == 1 and number == 10:
        raise ValueError("a bad batch")
    step(torch.ones(2, 512))"""
LAYOUT = """import ipywidgets as w, ddp_notebook as dn
try: dn.current().run('1 / rank')
except dn.RankError as error: failed = error.widget()
w.Tab([w.HBox([dn.current().status().widget(), failed]), dn.current().splits().widget()])"""
ON_A_RANK = """%%ddp
import ipywidgets as w
small = dn.wrap(torch.nn.Linear(2, 2), compile=False)
report = dn.check(small, lambda m: m(torch.ones(1, 2)).sum())
w.HBox([report.widget()]) if rank == 0 else None"""


def test_controls(notebook):
    def button(area, name):
        return area.get_by_role("button", name=name, exact=True)

    def type_in(area, command):
        box = area.locator(".ddpn-controls input[type=text]")
        expect(box).to_have_value("")
        box.fill(command)
        box.press("Enter")

    cells = ["%load_ext ddp_notebook\n%ddp start -n 2 --device cpu", MODEL, BAD_BATCH]
    cells += ["%%ddp --background\nwhile True: time.sleep(0.01)", "%ddp splits", LAYOUT]
    cells += ["%%ddp\nprint('cap', model.bucket_bytes_cap >> 20)", "%ddp export train.py"]
    cells += ["%%ddp\nif rank: os._exit(3)", "%%ddp\nprint('has', number)", ON_A_RANK]
    with notebook("controls", cells) as nb:
        nb.run(0), nb.run(1)
        failed = nb.run(2)
        expect(failed.locator(".ddpn-next")).to_contain_text("%ddp debug --rank 1")
        expect(failed.get_by_text("ValueError: a bad batch").locator("visible=true")).to_have_count(
            1
        )
        expect(button(failed, "Debug this rank")).to_be_visible()
        nb.photograph("error", failed)
        button(failed, "Debug this rank").click()
        for times in (1, 2):
            type_in(failed, "p number + 32")
            expect(failed).to_contain_text(re.compile(r"\n42\n.*" * times, re.DOTALL))
        nb.photograph("debug", failed)

        running = nb.run(3)  # with the debugger left open
        expect(button(failed, "Debug this rank")).to_have_count(0)
        expect(button(running, "Stop")).to_be_visible()
        nb.photograph("stop", running)
        button(running, "Stop").click()
        expect(running).to_contain_text("KeyboardInterrupt")
        expect(button(running, "Stop")).to_have_count(0)

        explorer = nb.run(4)
        expect(button(explorer, "Apply")).to_be_visible()
        explorer.get_by_role("slider").press("End")
        line = explorer.locator(".ddpx-preview code").inner_text()
        expect(explorer.locator(".ddpn-controls pre").first).to_contain_text(line)
        button(explorer, "Apply").click()
        expect(explorer).to_contain_text("Applied ")
        nb.photograph("apply", explorer)
        expect(nb.run(6)).to_contain_text(f"cap {re.search(r'_mb=([0-9]+)', line)[1]}")
        nb.save()
        expect(nb.run(7)).to_contain_text("are from controls.ipynb")
        script = (nb.path.parent / "train.py").read_text()
        assert script.index("def step") < script.index(line) < script.index("print('cap'")

        layout = nb.run(5)
        expect(nb.output(5).locator(".ddpn-errors")).to_have_count(1)  # the caught one shows none
        layout.get_by_text("Details").click()
        button(layout, "Rank 1: finished").click()
        expect(layout.locator(".ddpn-details")).to_contain_text("Rank 1 finished the cell")
        nb.photograph("layout-0", layout)
        layout.get_by_role("tab").last.click()
        expect(layout.locator(".ddpx")).to_be_visible()
        nb.photograph("layout-1", layout)
        expect(nb.run(10).locator(".widget-output")).to_contain_text("OK")

        died = nb.run(8)
        expect(button(died, "Sync")).to_be_visible()
        nb.photograph("died", died)
        button(died, "Sync").click()
        expect(button(died, "Sync")).to_have_count(0)
        expect(nb.run(9)).to_have_text("has 10")

        expect(button(nb.run(2), "Debug this rank")).to_be_visible()
        nb.save()
        nb.reopen()
        expect(failed.locator(".ddpn-next")).to_be_visible()
        expect(failed.locator(".jupyter-widgets")).to_contain_text("model not found")
        expect(failed.locator(".jupyter-widgets")).to_be_hidden()
        nb.photograph("reopened", failed)


WIDGETS = """%%ddp
import ipywidgets as w
box, echo = w.IntText(rank), w.Label('nothing yet')
box.observe(lambda change: setattr(echo, 'value', f'rank {rank} got {change.new}'), 'value')
display(w.HBox([box, echo]))
if rank == 0:
    @w.interact(word='abc')
    def shout(word):
        print(word.upper() + '!')"""

CHART = """%%ddp
import os, time, ddp_notebook as dn
for step in range(300):
    dn.log(loss=2 * 0.99**step + 0.3 * torch.rand(()) + 0.1 * rank, lr=min(step, 30) * 1e-4)
    while step == 200 and not os.path.exists('gate-chart'): time.sleep(0.01)"""


def test_comforts(notebook):
    cells = [
        "%load_ext ddp_notebook\n%ddp start -n 2 --device cpu",
        *(WIDGETS, "%%ddp\nbox.value += 100", CHART, "%ddp status"),
        *("%%ddp\ndef work(n):\n    return 1 / n\nwork(1 - rank)", "%ddp debug", "%%ddp\nworld_s"),
    ]
    with notebook("comforts", cells) as nb:
        nb.run(0)
        widgets = nb.run(1)
        boxes = widgets.locator("input[type=number]")
        boxes.nth(1).fill("7")
        boxes.nth(1).press("Enter")
        expect(widgets).to_contain_text("rank 1 got 7")
        expect(widgets).to_contain_text("ABC!")
        widgets.locator("input[type=text]").fill("new")
        expect(widgets).to_contain_text("NEW!")
        expect(widgets).not_to_contain_text("ABC!")
        nb.run(2)
        expect(boxes.nth(0)).to_have_value("100")
        expect(boxes.nth(1)).to_have_value("107")

        chart = nb.run(3, wait=False)
        expect(chart.locator(".ddpn-pane")).to_have_count(2)
        expect(chart).to_contain_text("200")
        (log_scale := chart.get_by_role("button", name="Log").first).click()
        nb.photograph("chart-live", chart)
        (nb.path.parent / "gate-chart").touch()
        nb.run(4)
        expect(chart.locator("img[src^='data:image/png']")).to_be_hidden()
        expect(chart.locator(".ddpn-x").last).to_have_text("300")
        expect(log_scale).to_have_attribute("aria-pressed", "true")

        nb.run(5)
        debugger = nb.run(6, wait=False)
        for command, shown in (("p n + 41", "[rank 1] (Pdb)"), ("q", "\n41")):
            expect(debugger).to_contain_text(re.compile(re.escape(shown)))
            debugger.locator("input").last.fill(command)
            debugger.locator("input").last.press("Enter")
        nb.wait_until_idle()

        editor = nb.page.locator(".jp-CodeCell .cm-content").nth(7)
        editor.click()
        editor.press("Control+End")
        editor.press("Tab")
        expect(nb.page.locator(".jp-Completer-item, .jp-mod-active .cm-line").last).to_contain_text(
            "world_size"
        )

        assert "image/png" in nb.save().cells[3].outputs[-1].data
        nb.page.reload()
        nb.wait_until_idle()
        expect(boxes.nth(1)).to_have_value("107")
        boxes.nth(0).fill("5")
        boxes.nth(0).press("Enter")
        expect(widgets).to_contain_text("rank 0 got 5")
        for index in (1, 3, 4, 6):
            nb.photograph(f"comforts-{index}", nb.output(index))


@pytest.mark.slow
def test_the_timeline_follows_the_explorer(notebook):
    example = nbformat.read(Path(__file__).parents[3] / "examples" / "tuning.ipynb", 4)
    cells = [cell.source for cell in example.cells if cell.cell_type == "code"]
    with notebook("tuning", cells) as nb:
        profile = [nb.run(index) for index in range(3)][-1]
        profile.locator(".ddpx > details > summary").click()
        profile.locator(".ddpx-box[role=button][data-kind=bucket][data-number='1']").click()
        chosen = profile.locator(".ddpn-panel .ddpx-chosen[data-link^=bucket]")
        expect(chosen).to_have_count(2)
        expect(chosen.first).to_have_attribute("data-link", "bucket 1")
        expect(nb.run(3)).to_contain_text("The others wait for rank 1")
        expect(nb.run(4)).to_contain_text("OK: compiled and eager")
        expect(nb.run(5).locator("svg circle")).to_have_count(4 * 12)
        for index in range(2, 6):
            nb.photograph(f"tuning-{index}", nb.output(index))


@pytest.mark.slow
def test_export_follows_the_page(notebook):
    def act(index, *commands):
        nb.page.evaluate("i => {jupyterapp.shell.currentWidget.content.activeCellIndex = i}", index)
        for command in commands:
            nb.page.evaluate("name => jupyterapp.commands.execute(`notebook:${name}`)", command)

    start = "%load_ext ddp_notebook\n%ddp start -n 1 --device cpu"
    cells = [start, *(f"%%ddp\nword = '{word}'" for word in ("a", "b", "raw", "gone", "c"))]
    with notebook("export", [*cells, "%ddp export moved.py"]) as nb:
        for index in range(len(cells)):
            nb.run(index)
        act(4, "delete-cell")
        act(3, "change-cell-to-raw")
        act(1, "move-cell-down")
        nb.save()
        nb.page.reload()
        nb.wait_until_idle()
        act(5, "run-cell")
        expect(nb.output(4)).to_contain_text("are from export.ipynb")
        assert re.findall(r"word = '(\w+)'", (nb.path.parent / "moved.py").read_text()) == [*"bac"]

        # Only the server can tell it from a copy that has taken its old name.
        (moved := nb.path.with_name("elsewhere")).mkdir()
        rename = "jupyterapp.serviceManager.contents.rename('export.ipynb', 'elsewhere/new.ipynb')"
        nb.page.evaluate(rename)
        nb.page.wait_for_function(
            "jupyterapp.shell.currentWidget.sessionContext.session.path == 'elsewhere/new.ipynb'"
        )
        nb.path.write_text((moved / "new.ipynb").read_text().replace("word = 'a'", "word = 'z'"))
        nb.path.with_name("moved.py").unlink()
        act(5, "run-cell")
        expect(nb.output(4)).to_contain_text("are from new.ipynb")
        assert re.findall(r"word = '(\w+)'", (nb.path.parent / "moved.py").read_text()) == [*"bac"]


SWEEP = """%%ddp
import os, time, ddp_notebook as dn
for lr in {}:
    for step in range(100):
        loss = 2 * (1 - lr) ** step + 0.2 * torch.rand(()) + 0.1 * rank
        dn.log({{'train/loss': loss}}, run=f'lr={{lr}} <b>')
        if step % 10 == 9: dn.log({{'val/loss': loss + 0.1}}, run=f'lr={{lr}} <b>', step=step)
while {} and not os.path.exists('gate-runs'): time.sleep(0.01)"""
SHARDED = """%%ddp --profile
from torch.distributed.fsdp import fully_shard
big = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(3)))
for part in (*big, big): fully_shard(part)
opt = torch.optim.SGD(big.parameters())
for _ in range(8):
    opt.zero_grad(); big(torch.rand(256, 1024)).sum().backward(); opt.step()"""


@pytest.mark.slow
def test_named_runs_and_an_fsdp_profile(notebook):
    cells = ["%load_ext ddp_notebook\n%ddp start -n 2 --device cpu"]
    cells += [SWEEP.format([0.003], False), SWEEP.format([0.01, 0.1], True), SHARDED]
    with notebook("runs", cells) as nb:
        nb.run(0)
        nb.run(1)
        chart = nb.run(2, wait=False)
        for run in ("lr=0.003 <b>", "lr=0.01 <b>", "lr=0.1 <b>"):
            expect(chart).to_contain_text(run)
        expect(chart.locator(".ddpn-line")).to_have_count(6)
        nb.photograph("runs-live", chart)
        (nb.path.parent / "gate-runs").touch()
        timeline = nb.run(3)
        expect(chart.locator("img[src^='data:image/png']")).to_have_count(1)
        expect(chart.locator(".ddpn-line")).to_have_count(6)
        expect(timeline.locator(".ddpn-panel svg").first).to_contain_text("reduce-scatter")
        nb.photograph("runs-saved", chart)
        nb.photograph("fsdp-profile", timeline)
