"""The views where there is no widget manager, no kernel, no other output, or no script."""

import json
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import nbformat
import pytest
from browser import chromium, jupyter
from playwright.sync_api import expect

START = "%load_ext ddp_notebook\n%ddp start -n 2 --device cpu"
TRAIN = """%%ddp --profile
import os, time, ddp_notebook as dn
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(512, 512) for _ in range(3))
    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x
model = dn.wrap(Net(), compile={'backend': 'aot_eager'}, bucket_cap_mb=1)
opt = torch.optim.SGD(model.parameters(), lr=1)
for step in range(12):
    loss = model(torch.randn(8, 512)).square().mean()
    opt.zero_grad(); loss.backward(); opt.step()
    dn.log(loss=loss)"""
CHART = """%%ddp
dn.log(accuracy=0.5)
while not os.path.exists('gate'): time.sleep(0.01)
dist.barrier()
if rank == 0: os.remove('gate')"""
FAULT = "%%ddp\nif rank: raise ValueError('</script><i>bad</i> batch')\ndist.barrier()"
CELLS = [START, TRAIN, CHART, "%ddp splits model", FAULT]
COMPLAINTS = ("model not found", "Error displaying widget", "Javascript error", "Loading widget")


def use_the_explorer(area):
    area.locator(".ddpx-split[data-number='2']").click()
    expect(area.locator(".ddpx-facts")).to_contain_text("Split 2")
    expect(area.locator(".ddpx")).to_have_css("border-top-style", "solid")
    expect(area.locator(".ddpn-fallback")).to_be_hidden()
    # Typed key by key, since a notebook has shortcuts for "a", "y", "r", "s" and "0".
    area.get_by_role("searchbox").press_sequentially("layers.0.weight\n")
    expect(area.locator(".ddpx-split.ddpx-chosen")).to_have_attribute("data-number", "0")


def use_the_grid(area):
    expect(area.locator(".ddpn-errors")).to_contain_text("ValueError: </script><i>bad</i> batch")
    area.get_by_text("Details").click()
    area.get_by_role("button", name="Rank 0: waiting").click()
    expect(area.locator(".ddpn-errors")).to_contain_text("Rank 0 waited for rank 1 in barrier")


def see_the_timeline(area):
    expect(area.locator(".ddpn-panel")).to_be_visible()
    expect(area.locator(".ddpn-panel rect").first).to_have_css("stroke-opacity", "0.35")


def use_every_view(page, output):
    see_the_timeline(output(1))
    expect(output(2).get_by_role("img", name="accuracy")).to_be_visible()
    use_the_explorer(output(3))
    use_the_grid(output(4))
    for complaint in COMPLAINTS:
        expect(page.get_by_text(complaint).locator("visible=true")).to_have_count(0)


def use_the_debugger(area):
    area.get_by_role("button", name="Debug this rank").click()
    area.locator("input[type=text]").fill("p rank + 41")
    area.locator("input[type=text]").press("Enter")
    expect(area).to_contain_text(re.compile(r"\n42\n"))


def keep(target, name):
    if folder := os.environ.get("SCREENSHOTS"):
        target.screenshot(path=Path(folder) / f"{name}.png")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The notebook as this environment's front end saved it, after every view was used there.

    That is classic Notebook 6 beside ipywidgets 7, and otherwise JupyterLab with no widget manager.
    """
    folder = tmp_path_factory.mktemp("hosted")
    app = "classic" if metadata.version("ipywidgets").startswith("7.") else "lab"
    with jupyter(folder, app, widgets=False) as opener, opener("views", CELLS, app) as nb:
        nb.run(0)
        nb.run(1)
        expect(nb.run(2, wait=False).locator(".ddpn-chart")).to_contain_text("accuracy")
        (folder / "gate").touch()
        nb.run(3)
        nb.run(4)
        use_every_view(nb.page, nb.output)
        if app == "classic":
            use_the_debugger(nb.output(4))
        for index in (1, 3, 4):
            nb.photograph(f"{app}-{index}", nb.output(index))
        assert [cell.source for cell in nb.save().cells] == CELLS
        nb.reopen()
        use_every_view(nb.page, nb.output)
        expect(nb.page.get_by_role("button", name="Debug this rank")).to_have_count(0)

        # A colleague's copy, which the server has not signed.
        copy = nbformat.read(nb.path, 4)
        copy.cells[0].source += " "
        with opener("untrusted", copy, app) as other:
            expect(other.output(2).get_by_alt_text("A chart")).to_be_visible()
            expect(other.output(3).get_by_alt_text("Splits above")).to_be_visible()
            expect(other.output(3).locator("table").first).to_contain_text("layers.2.weight")
            expect(other.output(3)).not_to_contain_text("customElements")
            for part in ("<i>bad</i> batch", "waited for rank 1", "kept all variables"):
                expect(other.output(4).locator("pre", has_text=part)).to_be_visible()
            expect(other.page.locator(".ddpx")).to_have_count(0)
            for index in (1, 3, 4):
                other.photograph(f"{app}-untrusted-{index}", other.output(index))
        return nb.path


@pytest.fixture
def page():
    with chromium() as browser:
        opened, problems = browser.new_context(offline=True).new_page(), []
        opened.on("pageerror", lambda error: problems.append(error))
        yield opened
        assert problems == []


def test_the_saved_notebook_is_valid_and_has_no_widget_without_a_manager(saved):
    document = json.loads(saved.read_text())
    nbformat.validate(document)
    assert "widgets" not in document["metadata"]  # GitHub refuses it unless it has a state
    outputs = [output for cell in document["cells"] for output in cell["outputs"]]
    kinds = {kind for output in outputs for kind in output.get("data", ())}
    if metadata.version("ipywidgets").startswith("7."):  # Notebook 6 had one
        kinds.remove("application/vnd.jupyter.widget-view+json")
    assert kinds == {"text/plain", "text/html", "image/png"}


@pytest.mark.parametrize("template", ["lab", "classic"])
def test_nbconverts_page(saved, page, template):
    convert = [sys.executable, "-m", "nbconvert", "--to=html", f"--template={template}", saved]
    subprocess.run(convert, check=True)
    page.goto(saved.with_suffix(".html").as_uri())
    use_every_view(page, page.locator(".jp-CodeCell, .code_cell").nth)


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_each_output_in_a_frame_of_its_own(saved, page, theme):
    text, paper = ("#212121", "#ffffff") if theme == "light" else ("#d5d5d5", "#383838")
    style = f"--colab-primary-text-color:{text};--colab-primary-surface-color:{paper};"
    style += f"color:{text};background:{paper};font-family:sans-serif"
    cells = nbformat.read(saved, 4).cells
    for index, check in [(1, see_the_timeline), (3, use_the_explorer), (4, use_the_grid)]:
        pieces = [each.get("data", {}).get("text/html", "") for each in cells[index].outputs]
        html = next(
            piece for piece in pieces if "data-packed" in piece and "frame-of=" not in piece
        )
        page.set_content('<iframe sandbox="allow-scripts" width=1000 height=690></iframe>')
        document = f'<!doctype html><body style="{style}">{html}'
        page.locator("iframe").evaluate("(frame, text) => { frame.srcdoc = text }", document)
        check(frame := page.frame_locator("iframe"))
        keep(page.locator("iframe"), f"frame-{index}-{theme}")
    shade = "rgb(255, 255, 255)" if theme == "light" else "rgb(56, 56, 56)"
    expect(frame.locator(".ddpn-errors")).to_have_css("background-color", shade)
