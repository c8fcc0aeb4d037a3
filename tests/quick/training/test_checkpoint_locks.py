"""Runs that save to and load from one path at the same time."""

import os
import subprocess
import sys

import pytest
import torch

import ddp_notebook as dn
from ddp_notebook.training.checkpoints import folders, locks

pytestmark = pytest.mark.usefixtures("own_group")

OVERLAPPING = """
import os, sys, torch, ddp_notebook as dn
dn.save(sys.argv[1] + '-warm', n=torch.ones(1)); dn.load(sys.argv[1] + '-warm')
def run(folder, first):
    for n in range(first, first + 4):
        dn.save(folder, n=n, tensors=[torch.full([1 << 14], n) for _ in range(3)])
        for _ in range(2):
            back = dn.load(folder)
            assert torch.stack(back['tensors']).unique().tolist() == [back['n']]
    os._exit(0)
for trial in range(8):
    folder = f'{sys.argv[1]}{trial}'
    children = [os.fork() or run(folder, 100 * n) for n in range(3)]
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * 3
    dn.save(folder)
    assert len(os.listdir(folder)) == 2
"""


def test_three_runs_that_overlap_all_save_and_all_load_whole_checkpoints(tmp_path):
    command = [sys.executable, "-c", OVERLAPPING, tmp_path / "ckpt"]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
    assert [each.name for each in tmp_path.glob(".*")] == []


@pytest.mark.parametrize("earlier", [False, True])
def test_a_save_waits_for_another_and_at_last_is_refused(tmp_path, monkeypatch, capsys, earlier):
    monkeypatch.setattr(locks, "PATIENCE_SECONDS", 0.2)
    monkeypatch.setattr(locks, "_QUIET_SECONDS", 0)
    if earlier:
        dn.save(tmp_path / "ckpt", n=0)
    with folders.new_data(tmp_path / "ckpt") as theirs:
        with pytest.raises(OSError, match=r"another run has been saving.*Stop that run"):
            dn.save(tmp_path / "ckpt", n=1)
        assert theirs.is_dir()
        assert not earlier or dn.load(tmp_path / "ckpt") == {"n": 0}
    assert "save: waiting for another run" in capsys.readouterr().err
    dn.save(tmp_path / "ckpt", n=1)
    assert dn.load(tmp_path / "ckpt") == {"n": 1}


def test_a_save_leaves_the_data_that_is_being_loaded_to_the_next_save(tmp_path):
    dn.save(tmp_path, n=0)
    with folders.held_manifest(tmp_path) as manifest:
        dn.save(tmp_path, n=1)
        folders.require_files(tmp_path, manifest)
    dn.save(tmp_path, n=2)
    assert len(list(tmp_path.glob("save-*"))) == 1


def test_a_load_writes_nothing(tmp_path):
    dn.save(tmp_path, n=torch.ones(1))
    before = [(each, each.stat().st_mtime_ns) for each in (tmp_path, *tmp_path.rglob("*"))]
    dn.load(tmp_path)
    assert [(each, each.stat().st_mtime_ns) for each, _ in before] == before
