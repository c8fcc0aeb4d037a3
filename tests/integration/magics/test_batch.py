"""A cell in the background, under a runner that shuts the kernel down after the last cell."""

import subprocess
import sys

import nbformat
from harness import DEADLINE

STEERED = """%%ddp --background
w = torch.zeros(1); opt = torch.optim.SGD([w], 0.1)
while not enough: opt.step()
open('finished', 'w').close()
raise ValueError('in the ' + 'background')"""


def write(path, *sources):
    cells = list(map(nbformat.v4.new_code_cell, sources))
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)


def test_a_steered_run_is_finished_and_its_error_fails_jupyter_execute(tmp_path):
    start = "%load_ext ddp_notebook\n%ddp start -n 1 --device cpu"
    cells = [start, "%%ddp\nenough = False", STEERED, "%%ddp --now\nenough = True"]
    write(tmp_path / "run.ipynb", *cells)
    write(tmp_path / "draft.ipynb", *cells[:3])  # the command line tells which is running
    command = [sys.executable, "-c", "from nbclient.cli import main; main()", "run.ipynb"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=DEADLINE)
    assert (ended.returncode, (tmp_path / "finished").exists()) == (1, True)
    assert "ValueError: in the background" in ended.stderr


def test_only_an_error_that_no_cell_has_raised_fails_the_last_cell(pair):
    def run(code):
        return pair.begin(code, allow_stdin=False).finish()

    failing = "%%ddp --background\nwhile not os.path.exists('go'): time.sleep(0.01)\n1 / 0"
    cell = run(failing)
    assert "Its file was not found" in cell.text
    (pair.cwd / "go").touch()
    assert run("%ddp wait").error["ename"] == "RankError"
    for between, raises in ([], True), (["%ddp wait"], False):
        ran = pair.value("get_ipython().history_manager.input_hist_raw")
        write(pair.cwd / "run.ipynb", *ran, failing, *between, "last = 1")
        run(failing).later(lambda cell: cell.error)
        for code in between:
            run(code)
        assert bool(run("last = 1").error) == raises


def test_a_last_cell_with_the_flag_fails_and_is_shown_once(pair):
    last = "%%ddp --background\nprint('trained'); 1 / 0"
    ran = pair.value("get_ipython().history_manager.input_hist_raw")
    write(pair.cwd / "run.ipynb", *ran, last)
    cell = pair.begin(last, allow_stdin=False).finish()
    assert (cell.error["ename"], cell.text.count("trained")) == ("RankError", 1)
