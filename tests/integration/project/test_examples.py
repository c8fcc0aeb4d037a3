import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import torch

EXAMPLES = Path(__file__).parents[3] / "examples"

SAVE = """%%ddp --ranks 0
import os
where = "script" if "TORCHELASTIC_USE_AGENT_STORE" in os.environ else "notebook"
weights = [p.detach().flatten()[:4096].cpu().clone() for p in model.parameters()]
torch.save(weights, f"{where}.pt")"""


def run(name, folder, edits=()):
    """Run an example with seeded ranks. Before its end it saves its weights, and is exported.

    Each of `edits` is a text in its cells, and what takes its place.
    """
    notebook = nbformat.read(EXAMPLES / name, 4)
    cells = [c for c in notebook.cells if c.cell_type == "code" and "%pip" not in c.source]
    for old, new in edits:
        [cell] = [cell for cell in cells if old in cell.source]
        cell.source = cell.source.replace(old, new)
    first = next(n for n, cell in enumerate(cells) if cell.source.startswith("%%ddp"))
    cells.insert(first, nbformat.v4.new_code_cell("%%ddp\ntorch.manual_seed(rank);"))
    end = next(n for n, cell in enumerate(cells) if re.search("%ddp (export|stop)", cell.source))
    cells[end:end] = map(nbformat.v4.new_code_cell, [SAVE, "%ddp export script.py"])
    notebook.cells = cells
    nbformat.write(notebook, folder / name)
    return subprocess.check_output([sys.executable, EXAMPLES / "run.py", folder / name], text=True)


def torchrun(folder, script="script.py", ranks=2):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", script]
    return subprocess.check_output(command, cwd=folder, text=True)


def stops(folder):
    """The messages of the lines that stop the script. It must end with the first."""
    script = folder / "script.py"
    found = re.findall(r"(?m)^raise SystemExit\(.In\[\d+\] (.*).\)$", script.read_text())
    ended = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (ended.returncode, found[0] in ended.stderr) == (1, True)
    return found


def assert_same_weights(folder):
    torch.testing.assert_close(*(torch.load(folder / f"{n}.pt") for n in ("script", "notebook")))


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_quickstart(tmp_path):
    text = run("quickstart.ipynb", tmp_path)
    losses = [float(loss) for loss in re.findall(r"^epoch \d: loss (\S+)$", text, re.MULTILINE)]
    assert len(losses) == 5
    assert losses[-1] < losses[0] / 10
    assert "[[8, 5, 3, 5, 6, 2, 9, 5, 1, 4, 1, 3]]" in text
    assert "3 splits, 3 buckets\n" in text
    torchrun(tmp_path)
    assert_same_weights(tmp_path)


@pytest.mark.slow
def test_debugging(tmp_path):
    text = run("debugging.ipynb", tmp_path)
    assert text.count("RankError") == 4
    assert "%ddp sync --from 1" in text
    assert "\nsteps so far: 15\n" in text
    assert "have diverged" in text
    # One of its cells that raised had trained, and no script repeats a fault.
    assert re.search(r"Left out, since they raised: (In\[\d+\][,.]\s){4}", text)
    [why] = stops(tmp_path)
    assert why.startswith("raised as it trained")


@pytest.mark.slow
def test_long_run(tmp_path):
    text = run("long_run.ipynb", tmp_path)
    assert text.count("After step") == 3
    assert re.search(r"accuracy [\d.]+\n.*Sequential.*\ntrained\n.*Stopped the ranks", text, re.S)
    causes = [why.partition(",")[0] for why in stops(tmp_path)]
    assert causes == ["changed opt with --now", "changed enough with --now"]


@pytest.mark.slow
def test_splits(tmp_path):
    text = run("splits.ipynb", tmp_path)
    assert re.search(r"^stock: .*\(misaligned\)$", text, re.MULTILINE)
    assert "\nmodel: 4 splits, 4 buckets\n" in text
    assert "(graph-break)" in text
    torchrun(tmp_path)
    assert_same_weights(tmp_path)


# Other tests run these two as they are, in a browser and on Kaggle's packages.
SHORTER = {
    "tuning.ipynb": [
        ("512, 512) for _ in range(6)", "64, 64) for _ in range(2)"),
        ("128, 512", "8, 64"),
        ("range(15)", "range(5)"),
        ("caps=[1, 3]", "caps=[1]"),
    ],
    "kaggle_colab.ipynb": [
        ("%ddp doctor", ""),
        ("range(4)", "range(2)"),
        ("bucket_cap_mb=1", "bucket_cap_mb=1, compile={'backend': 'aot_eager'}"),
    ],
}


def test_every_example_has_a_test_here():
    text = Path(__file__).read_text()
    assert [each.name for each in EXAMPLES.glob("*.ipynb") if f'"{each.name}"' not in text] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", SHORTER)
def test_the_other_examples_scripts(name, tmp_path):
    run(name, tmp_path, SHORTER[name])
    torchrun(tmp_path)
    assert_same_weights(tmp_path)


@pytest.mark.slow
def test_to_script(tmp_path):
    text = run("to_script.ipynb", tmp_path)
    alone, pulled, on_rank, under_torchrun = re.findall(r"accuracy (\S+), loss (\S+)", text)
    assert min(float(alone[0]), float(pulled[0])) > 0.9
    assert pulled == on_rank == under_torchrun
    assert_same_weights(tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.release)])
def test_finetune(backend, monkeypatch, tmp_path):
    monkeypatch.setenv("STEPS", "6")
    model = "Speller().train()"
    text = run(
        "finetune.ipynb", tmp_path, [(model, f"{model}, compile={{'backend': {backend!r}}}")]
    )
    [slow, fast] = re.findall(r"^lr=\S+ +loss +to 6 +(\S+) +(\S+)", text, re.MULTILINE)
    assert float(fast[1]) < min(float(fast[0]) * 0.75, float(slow[1]))
    days = re.findall(r"^2031-03-(\d\d) is \w+", text, re.MULTILINE)
    assert list(map(int, days)) == list(range(1, 12))
    assert "Define it here" not in text
    printed = torchrun(tmp_path, "finetune.py")
    assert printed.count("step 6: val/loss") + printed.count(", val/loss") == 2
    assert_same_weights(tmp_path)
