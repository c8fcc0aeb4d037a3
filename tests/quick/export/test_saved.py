"""Export from a saved notebook, with a real IPython shell and no ranks."""

import os
import re
import shlex
import shutil
import time
from types import SimpleNamespace

import nbformat
import pytest
from IPython.core.interactiveshell import InteractiveShell

from ddp_notebook.magics import (
    commands,  # noqa: F401  (it declares the flags)
    own_notebook,
)
from ddp_notebook.magics.exporting import export
from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.records.journal import Journal, Step


class Notebook:
    def __init__(self, folder, capsys):
        self.folder, self.capsys, self.journal = folder, capsys, Journal()

    def run(self, cell_id, code, ranks=None, deleted=(), replaced=(), synced=False):
        unsynced = () if synced else replaced
        flag = f" --ranks {ranks[0]}" if ranks else ""
        self.journal.begin_cell(cell_id, deleted, f"%%ddp{flag}\n{code}")
        self.journal.record(Step(cell_id, code, ranks, ending="finished"), replaced, unsynced)

    def save(self, age=-1, **cells):
        """A cell's text gets a %%ddp line unless it has a magic. One named raw is a Raw cell."""
        made = []
        for name, code in cells.items():
            new = nbformat.v4.new_raw_cell if name == "raw" else nbformat.v4.new_code_cell
            made.append(new(code if code[0] in "%#" else f"%%ddp\n{code}", id=name))
        nbformat.write(nbformat.v4.new_notebook(cells=made), path := self.folder / "n.ipynb")
        os.utime(path, (time.time() - age,) * 2)

    def export(self, notebook=None):
        """The script's statements, and what was said."""
        path = self.folder / "t.py"
        export(InteractiveShell.instance(), self.journal, None, str(path), notebook, force=True)
        body = path.read_text().partition("# ---- ")[2].splitlines()[1:-2]
        return [
            line for line in body if line and not re.match("#|.*barrier", line)
        ], self.capsys.readouterr().out


@pytest.fixture
def nb(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("JPY_SESSION_NAME", str(tmp_path / "n.ipynb"))
    monkeypatch.chdir(tmp_path)
    notebook = Notebook(tmp_path, capsys)
    for cell_id, code in {"first": "lr = 0.1", "raw": "lr *= 2", "train": "w = lr"}.items():
        notebook.run(cell_id, code)
    yield notebook
    InteractiveShell.clear_instance()


def test_the_file_gives_the_cells_and_their_order(nb):
    nb.run("new", "lr = 0.2")
    nb.run("other", "z = 1", deleted=["first"])
    nb.save(pasted="lr = 0.1", new="lr = 0.2", raw="lr *= 2", train="w = lr", here="# local")
    statements, said = nb.export()
    assert statements == ["lr = 0.1", "lr = 0.2", "w = lr"]
    assert "order are from n.ipynb" in said
    assert "not code cells of the notebook: other, raw." in said
    assert "CHECK" not in said


def test_text_that_did_not_run_is_named(nb):
    nb.save(first="lr = 0.3", never="%%ddp --ranks 1\nq = 1", train="w = lr")
    statements, said = nb.export()
    assert statements == [
        "lr = 0.3",
        "if torch.distributed.get_rank() == 1:",
        "    q = 1",
        "w = lr",
    ]
    assert "cell 1: its text is not what ran as first" in said
    assert "cell 2: this text has not run" in said


def test_what_ran_after_the_save_is_newer_unless_the_user_names_the_file(nb):
    nb.save(age=60, first="lr = 0.3", train="w = lr")
    statements, said = nb.export()
    assert statements == ["lr = 0.1", "lr *= 2", "w = lr"]
    assert "first: its saved text is not what ran" in said
    assert "raw: it is not in the saved notebook" in said
    assert nb.export("n.ipynb")[0] == ["lr = 0.3", "w = lr"]


@pytest.mark.parametrize("saved", [True, False])
def test_the_repair_of_a_replaced_rank_is_not_the_program(nb, saved):
    nb.run("first", "lr = 0.1", ranks=(1,), replaced=[1])
    nb.run("copy", "w = 0.2", ranks=(1,), replaced=[1])
    nb.run("own", "mine = w", ranks=(1,), replaced=[1])
    if saved:
        one = {"first": "lr = 0.1", "train": "", "copy": "w = 0.2", "own": "mine = w"}
        nb.save(**{k: f"%%ddp --ranks 1\n{v}" if v else "w = lr" for k, v in one.items()})
    statements, said = nb.export()
    assert statements[0] == "lr = 0.1"
    assert statements[-3:] == ["w = lr", "if torch.distributed.get_rank() == 1:", "    mine = w"]
    assert "what other cells define: copy." in said
    assert "own: it ran on a replaced rank alone" in said


@pytest.mark.parametrize(
    ("code", "synced", "kept"),
    [
        ("from math import pi; w = pi", False, False),
        ("w = w * 2", False, True),
        ("w = 3", True, True),
        ("w = lr", True, False),
    ],
)
def test_work_on_a_replaced_rank_is_kept_and_marked(nb, code, synced, kept):
    nb.run("late", code, ranks=(0,), replaced=[0], synced=synced)
    statements, said = nb.export()
    assert (f"    {code}" in statements, "late: it ran on a replaced" in said) == (kept, kept)


def test_cells_that_were_swapped_and_run_since_the_save_are_marked(nb):
    nb.save(age=60, first="lr = 0.1", second="lr = 0.2", train="w = lr")
    for cell_id, code in {"second": "lr = 0.2", "first": "lr = 0.1", "train": "w = lr"}.items():
        nb.run(cell_id, code, deleted=["raw"])
    assert "second: since the save it ran before first" in nb.export()[1]
    nb.save(second="lr = 0.2", first="lr = 0.1", train="w = lr")
    statements, said = nb.export()
    assert (statements, "since the save" in said) == (["lr = 0.2", "lr = 0.1", "w = lr"], False)


def test_a_cell_above_a_restart_is_named(nb):
    nb.save(first="lr = 0.1", scratch="%ddp restart", train="w = lr")
    assert "restarts or stops the ranks is below them: first." in nb.export()[1]


def test_without_a_file_it_says_so_and_the_advice_works(nb):
    nb.run("train", "w = lr", deleted=["raw"])
    statements, said = nb.export()
    assert statements == ["lr = 0.1", "w = lr"]
    assert re.search("from the latest runs.*--notebook.*\n.*deleted or cut.*: raw", said)
    nb.save(unrelated="x = 1")
    assert "none of them is saved in n.ipynb" in nb.export()[1]
    assert nb.export("n.ipynb")[0] == ["x = 1"]


@pytest.mark.parametrize("text", [None, "", "{}", "[1]", '{"nbformat": 4, "cells": 3}'])
def test_a_file_that_is_no_notebook(nb, text):
    if text is not None:
        (nb.folder / "n.ipynb").write_text(text)
    with pytest.raises(ArgumentError, match=r"Cannot read the notebook n\.ipynb"):
        nb.export("n.ipynb")
    assert "from the latest runs" in nb.export()[1]


def test_cells_that_have_never_run_make_a_pushed_value(nb):
    nb.journal.clear()
    cells = {"seed": "import random\nrng = random.Random(0)", "train": "train = rng.random()"}
    cells |= {"val": "val = rng.random()", "push": "%ddp push val", "late": "late = rng.random()"}
    nb.save(**{name: f"# local\n{code}" for name, code in cells.items()})
    statements, said = nb.export("n.ipynb")
    drawn = [line.split()[0] for line in statements if "rng.random()" in line]
    assert (drawn, "cannot check it" in said) == (["train", "val"], True)


def test_a_notebook_that_has_never_run(nb):
    nb.journal.clear()
    nb.save(
        old="gone = 1",
        start="%ddp restart --hosts me@a:2,b:1 --gpus 1,3 --env SCALE=3\n%ddp auto on",
        plain="# on the ranks\nx = 1",
        timed="%%time\n%%ddp\nx += 1",
        local="%%local\ny = 1",
        end="%ddp stop",
    )
    statements, said = nb.export("n.ipynb")
    assert statements == ["x = 1", "x += 1"]
    assert "Set SCALE for that command too" in said
    line = "CUDA_VISIBLE_DEVICES=1,3 torchrun --nproc-per-node=1 --nnodes=2 --node-rank=1 "
    assert f"{line}--master-addr=a " in said


OURS = {"train": "w = lr", "first": "lr = 0.1"}


@pytest.mark.parametrize(
    "stranger", [{"a": "lr = 0.1", "b": "theirs = 1"}, {"first": "theirs = 1"}], ids=["text", "id"]
)
def test_another_notebook_with_the_old_name_is_not_taken(nb, stranger):
    nb.save(**OURS)
    renamed = (nb.folder / "n.ipynb").rename(nb.folder / "renamed.ipynb")
    nb.save(**stranger)
    statements, said = nb.export()
    assert (statements, "are from renamed.ipynb" in said) == (["w = lr", "lr = 0.1"], True)
    renamed.unlink()
    statements, said = nb.export()
    assert (statements, "--notebook" in said) == (["lr = 0.1", "lr *= 2", "w = lr"], True)


def test_copies_that_differ_are_refused_and_the_advice_works(nb, monkeypatch):
    nb.save(**OURS, export="%ddp export t.py")
    shutil.copy(nb.folder / "n.ipynb", nb.folder / "my copy.ipynb")
    assert "are from n.ipynb" in nb.export()[1]
    nb.save(**OURS, more="z = 1")
    with pytest.raises(ArgumentError, match="Nothing was written") as refusal:
        nb.export()
    copy, named = map(shlex.split, re.findall("%ddp export .*", str(refusal.value)))
    assert copy[3:5] == ["--force", "--notebook"]
    assert (nb.export(copy[5])[0][-1], nb.export(named[5])[0][-1]) == ("lr = 0.1", "z = 1")

    parent = {"metadata": {"cellId": "export"}}
    kernel = SimpleNamespace(get_parent=lambda: parent)
    monkeypatch.setattr(InteractiveShell.instance(), "kernel", kernel, raising=False)
    assert "are from my copy.ipynb" in nb.export()[1]
    parent["content"] = {"allow_stdin": False}
    assert "latest runs, since a runner" in nb.export()[1]


def test_a_copy_from_before_the_kernel_started_is_passed_over(nb, monkeypatch):
    nb.save(**OURS)
    (nb.folder / "n.ipynb").rename(nb.folder / "old.ipynb")
    nb.save(**OURS, more="z = 1")
    later = SimpleNamespace(create_time=lambda: time.time() + 60, parents=list)
    monkeypatch.setattr(own_notebook.psutil_process, "process", lambda: later)
    assert "are from n.ipynb" in nb.export()[1]


def test_a_front_end_without_ids_needs_every_text_unless_it_names_the_file_now(nb):
    nb.journal.clear()
    for code in OURS.values():
        nb.journal.begin_cell(None, (), f"%%ddp\n{code}")
        nb.journal.record(Step(code, code, ending="finished"))
    nb.save(**OURS)
    assert "are from n.ipynb" in nb.export()[1]
    nb.save(first="lr = 0.1", other="z = 1")
    assert "from the latest runs" in nb.export()[1]
    InteractiveShell.instance().user_ns["__vsc_ipynb_file__"] = str(nb.folder / "n.ipynb")
    assert "are from n.ipynb" in nb.export()[1]


def test_where_no_file_is_named_a_copy_in_the_folder_is_not_taken(nb, monkeypatch):
    """So it is on Colab and Kaggle, where the notebook itself is not on the kernel's disk."""
    monkeypatch.delenv("JPY_SESSION_NAME")
    nb.save(**OURS)
    assert "from the latest runs" in nb.export()[1]
