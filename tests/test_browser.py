"""What a user sees in JupyterLab and Notebook 7."""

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


@pytest.mark.parametrize(("app", "ranks"), [("lab", 8), ("notebook", 2)])
def test_output(notebook, app, ranks):
    start = f"%load_ext ddp_notebook\n%ddp start -n {ranks} --device cpu"
    cells = [start, f"%%ddp\ngate = 'gate-{app}'", OUTPUT, "%ddp status", "%%ddp\n1 / rank"]
    with notebook(f"output-{app}", cells, app) as nb:
        expect(nb.run(0)).to_contain_text(f"Started {ranks} ranks")
        nb.run(1)
        output = nb.run(2, wait=False)
        expect(output).to_contain_text("10/20")
        (nb.path.parent / f"gate-{app}").touch()
        expect(nb.run(3).locator("tbody tr")).to_have_count(ranks)
        text = output.inner_text()
        assert (text.count("<img src=x> stays text"), text.count("/20")) == (1, 1)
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
from ddp_notebook.views.live import show_verdict
states = ['absent' if r == 41 else 'finished' if r % 9 == 0 else 'waiting' for r in range(64)]
parts = [RankVerdict(r, s, s, 'a stack', '', '', ()) for r, s in enumerate(states)]
show_verdict(Verdict('deadlock', (41,), 'deadlock: rank 41 never joined barrier', parts))"""


def test_error_widget(notebook):
    mismatch = "%%ddp\ndist.barrier() if rank else dist.all_reduce(x)"
    cells = ["%load_ext ddp_notebook\n%ddp start -n 4 --device cpu", FAULT, mismatch, CROWD]
    with notebook("errors", cells) as nb:
        nb.run(0)
        widget = nb.run(1).locator(".ddpn-errors")
        buttons = widget.locator("button")
        expect(buttons).to_have_text(["0 waiting", "1 raised", "2 raised", "3 waiting"])
        expect(widget.locator("button.mod-active")).to_have_text("1 raised")
        expect(widget).to_contain_text("the same on ranks 1-2")
        expect(widget.get_by_text("ValueError: <i>bad</i> batch")).to_be_visible()
        colours = buttons.evaluate_all("all => all.map(b => getComputedStyle(b).borderLeftColor)")
        assert colours[0] == colours[3] != colours[1]

        buttons.nth(2).focus()
        nb.page.keyboard.press("Tab")
        nb.page.keyboard.press("Enter")
        expect(widget).to_contain_text("Rank 3 waited for ranks 1-2 in all_reduce")
        widget.get_by_text("Last output").press("Enter")
        expect(widget.get_by_text("<b>last words</b> of 3")).to_be_visible()
        expect(widget.locator("details", has_text="a consequence")).not_to_have_attribute(
            "open", ""
        )
        buttons.nth(1).click()

        expect(nb.run(2).locator(".ddpn-errors table")).to_contain_text("barrier (pending)")
        crowd = nb.run(3).locator("button")
        expect(crowd).to_have_count(64)
        assert crowd.evaluate_all("all => all.every(b => b.scrollWidth <= b.clientWidth)")
        for index in (1, 2, 3):
            nb.photograph(f"errors-{index}", nb.output(index))

        nb.save()
        nb.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        nb.page.reload()
        nb.wait_until_idle()
        expect(nb.output(1)).to_contain_text("waited for ranks 1-2 in all_reduce")
        nb.photograph("errors-reopened", nb.output(1))
