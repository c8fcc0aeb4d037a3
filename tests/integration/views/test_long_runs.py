"""A cell in the background, in JupyterLab: other cells, a fault, a reload and a kernel restart."""

import pytest
from browser import jupyter
from harness import until
from playwright.sync_api import expect

TRAIN = """%%ddp --background
import os, time
print('begun')
for step in range(10**6):
    opt.zero_grad(); loss = model(torch.randn(8, 4)).square().mean(); loss.backward(); opt.step()
    ddp_notebook.log(loss=loss); time.sleep(0.02)
    if rank == 1 and os.path.exists('fault'): raise ValueError('a bad batch')
"""
CELLS = [
    "%load_ext ddp_notebook\n%ddp start -n 2 --device cpu --keep 2m",
    "%%ddp\nmodel = ddp_notebook.wrap(torch.nn.Linear(4, 4), compile=False)\n"
    "opt = torch.optim.SGD(model.parameters(), 0.01)",
    TRAIN,
    "print('local')",
    "%%ddp --now\nopt.param_groups[0]['lr'] = 0.001",
    "%load_ext ddp_notebook\n%ddp attach",
    "%ddp wait",
    "%ddp stop",
]


@pytest.fixture
def notebook(tmp_path):
    with jupyter(tmp_path) as open_notebook, open_notebook("long", CELLS) as opened:
        yield opened


@pytest.mark.slow
def test_the_pace_the_memory_report_and_a_nan_are_drawn(tmp_path):
    build = "%%ddp\nmodel = ddp_notebook.wrap(torch.nn.Linear(3000, 3000), compile=False)\n"
    build += "opt = torch.optim.Adam(model.parameters()); x = torch.randn(2000 + 4000 * rank, 3000)"
    train = "%%ddp --background --finite\nwhile True:\n"
    train += "    opt.zero_grad(); model(x[:4]).sum().backward(); opt.step()"
    spoil = "%%ddp --now\nif rank: x[0] = float('nan')"
    cells = ["%load_ext ddp_notebook", build, train, "%ddp memory", spoil]
    with jupyter(tmp_path) as open_notebook, open_notebook("memory", cells) as notebook:
        notebook.run(0), notebook.run(1)
        expect(run := notebook.run(2)).to_contain_text("steps/s")
        report = notebook.run(3)
        expect(report.locator("svg rect")).not_to_have_count(0)
        expect(report.locator("tr", has_text="optimizer").first).to_contain_text("68.69 MiB")
        notebook.photograph("memory")
        notebook.run(4)
        expect(run).to_contain_text("rank 1 had a NaN or an infinity in forward")
        notebook.photograph("nonfinite", run)


def test_a_run_shows_under_its_cell_and_comes_back_after_a_restart(notebook, tmp_path):
    notebook.run(0), notebook.run(1)
    run = notebook.run(2)
    expect(run).to_contain_text("begun")
    expect(run).to_contain_text("%ddp wait follows it")
    chart = run.locator("img, svg").first
    first = chart.evaluate("each => each.outerHTML")
    expect(notebook.run(3)).to_have_text("local\n")
    until(lambda: chart.evaluate("each => each.outerHTML") != first, "the chart to move")
    expect(notebook.run(4)).to_contain_text("After step")
    expect(notebook.output(3)).to_have_text("local\n")
    notebook.photograph("background")

    notebook.save()
    notebook.reopen()
    attached = notebook.run(5)
    expect(attached).to_contain_text("begun")
    (tmp_path / "fault").touch()
    expect(attached).to_contain_text("RankError: rank 1 raised ValueError")
    notebook.photograph("attached", attached)
    expect(notebook.run(6)).to_contain_text("RankError: rank 1 raised ValueError")
    expect(notebook.run(7)).to_contain_text("Stopped the ranks")

    def saved(index):
        outputs = notebook.save().cells[index].outputs
        shown = (o for o in outputs if o.get("data") != {"text/plain": ""})  # a status leaves those
        return [(o.output_type, sorted(o.get("data", ()))) for o in shown]

    assert saved(5)[-4:] == saved(6)
    assert ("display_data", ["image/png", "text/html", "text/plain"]) in saved(6)
