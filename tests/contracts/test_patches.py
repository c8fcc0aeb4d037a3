"""The table of patches: each target exists and is used, and a missing one is reported."""

import pickle
import re
import sys
from pathlib import Path

import pytest
import torch

import ddp_notebook
from ddp_notebook._compat import features, patches, patching

TABLE = {name: each for name, each in vars(patches).items() if isinstance(each, patching.Patch)}
SOURCE = "".join(path.read_text() for path in Path(ddp_notebook.__file__).parent.rglob("*.py"))


@pytest.fixture
def missing(monkeypatch):
    monkeypatch.setattr(patching, "missing", lines := set())
    return lines


OF_TRITON = pytest.param("kernel_load", marks=pytest.mark.nccl)  # only a CUDA build has it


@pytest.mark.parametrize("name", [*sorted(TABLE.keys() - OF_TRITON.values), OF_TRITON])
def test_each_target_exists_and_the_patch_is_used(name, missing):
    if name in OF_TRITON.values:
        pytest.importorskip("triton")
    assert len(TABLE[name].places()) == len(TABLE[name].targets) > 0
    assert not missing
    assert re.search(rf"\bpatches\.{name}\b", SOURCE)


@pytest.mark.parametrize("target", ["torch:no_such", "torch:NoSuch.method", "torch.no_such:f"])
def test_a_target_that_has_gone_is_one_line_for_the_user(target, missing, capsys):
    patch = patching.Patch("count sheep", target)
    patch.wrap(print)
    with patch.replaced(print):
        assert not hasattr(torch, "no_such")
    [line] = capsys.readouterr().err.splitlines()
    assert "cannot count sheep" in line
    assert target.replace(":", ".") in line
    assert features.missing_at_start() == {line}


def test_a_wrapper_gets_the_original_and_is_pickled_by_name(restore):
    restore(torch, "save")
    original = torch.save
    patching.Patch("test", "torch:save").wrap(lambda *arguments: arguments)
    assert torch.save(1, 2) == (original, 1, 2)
    assert pickle.loads(pickle.dumps(torch.save)) is torch.save


def test_an_action_follows_an_import(tmp_path, monkeypatch):
    (tmp_path / "late_module.py").write_text("value = 3")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    seen = []
    patching.after_import("late_module", lambda: seen.append(sys.modules["late_module"].value))
    assert seen == []
    __import__("late_module")
    patching.after_import("late_module", lambda: seen.append("at once"))
    assert seen == [3, "at once"]


def test_a_replacement_ends_with_its_block():
    original = torch.save
    with pytest.raises(KeyError), patches.save.replaced(lambda old: lambda: {}[old]):
        torch.save()
    assert torch.save is original
