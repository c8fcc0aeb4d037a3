import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"


def run(name, folder=EXAMPLES):
    command = [sys.executable, EXAMPLES / "run.py", folder / name]
    return subprocess.check_output(command, text=True)


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_quickstart():
    text = run("quickstart.ipynb")
    losses = [float(loss) for loss in re.findall(r"^epoch \d: loss (\S+)$", text, re.MULTILINE)]
    assert len(losses) == 5
    assert losses[-1] < losses[0] / 10
    assert "[[8, 5, 3, 5, 6, 2, 9, 5, 1, 4, 1, 3]]" in text
    assert "3 splits, 3 buckets\n" in text


def test_the_readmes_first_example_runs_as_pasted(kernel):
    readme = (EXAMPLES.parent / "README.md").read_text()
    cells = [kernel.run(code, 300) for code in re.findall(r"```python\n(.*?)```", readme, re.S)[:2]]
    losses = kernel.value("_dn.current().metrics().to_dict()['loss']['mean']")
    assert losses[-1] < losses[0] / 2
    assert "model: 2 splits, 2 buckets" in cells[1].text


@pytest.mark.slow
def test_debugging():
    text = run("debugging.ipynb")
    assert text.count("RankError") == 4
    assert "%ddp sync --from 1" in text
    assert "\nsteps so far: 15\n" in text
    assert "have diverged" in text


@pytest.mark.slow
def test_long_run(tmp_path):
    shutil.copy(EXAMPLES / "long_run.ipynb", tmp_path)
    text = run("long_run.ipynb", tmp_path)
    assert text.count("After step") == 3
    assert re.search(r"accuracy [\d.]+\n.*Sequential.*\ntrained\n.*Stopped the ranks", text, re.S)


@pytest.mark.slow
def test_splits():
    text = run("splits.ipynb")
    assert re.search(r"^stock: .*\(misaligned\)$", text, re.MULTILINE)
    assert "\nmodel: 4 splits, 4 buckets\n" in text
    assert "(graph-break)" in text


@pytest.mark.slow
def test_to_script(tmp_path):
    shutil.copy(EXAMPLES / "to_script.ipynb", tmp_path)
    text = run("to_script.ipynb", tmp_path)
    alone, pulled, on_rank, under_torchrun = re.findall(r"accuracy (\S+), loss (\S+)", text)
    assert min(float(alone[0]), float(pulled[0])) > 0.9
    assert pulled == on_rank == under_torchrun


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_finetune(monkeypatch, tmp_path):
    monkeypatch.setenv("STEPS", "6")
    shutil.copy(EXAMPLES / "finetune.ipynb", tmp_path)
    text = run("finetune.ipynb", tmp_path)
    [slow, fast] = re.findall(r"^lr=\S+ +loss +to 6 +(\S+) +(\S+)", text, re.MULTILINE)
    assert float(fast[1]) < min(float(fast[0]) * 0.75, float(slow[1]))
    days = re.findall(r"^2031-03-(\d\d) is \w+", text, re.MULTILINE)
    assert list(map(int, days)) == list(range(1, 12))
    assert "Define it here" not in text
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    printed = subprocess.check_output([*torchrun, "finetune.py"], cwd=tmp_path, text=True)
    assert printed.count("step 6: val/loss") + printed.count(", val/loss") == 2
