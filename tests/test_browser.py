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
