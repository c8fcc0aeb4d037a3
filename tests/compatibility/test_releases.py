"""What each release published still works: its public names, and the files that it wrote."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import record
import torch

pytestmark = pytest.mark.parametrize(
    "release", sorted(Path(__file__).parent.glob("format_*")), ids=lambda path: path.name
)


def stored(release, name):
    return json.loads((release / f"{name}.json").read_text())


def require_its_torch(release):
    """A saved DDP model holds torch's private classes, which an older torch may lack."""
    if torch.__version__ < (version := stored(release, "expected")["torch"]):
        pytest.skip(f"the files were saved by torch {version}")


def missing(old, new):
    return [(key, each) for key in old for each in old[key] if each not in new[key]]


def test_every_call_still_fits_its_function(release):
    old, new = stored(release, "surface")["signatures"], record.signatures()
    assert missing(old, new) == []
    for name, parameters in old.items():
        positional = [each for each in parameters if each.startswith("POSITIONAL")]
        assert new[name][: len(positional)] == positional
        assert all("=" in each or "*" in each for each in new[name] if each not in parameters)


def test_every_magic_flag_and_report_member_is_still_there(release, pair):
    old = stored(release, "surface")
    assert missing(old["magics"], new := record.magics(pair)) == []
    assert old["magics"].keys() <= new.keys()
    pair.ddp(record.SETUP)
    assert missing(old["reports"], record.reports(pair)) == []


def test_a_saved_trainer_goes_on_as_if_it_had_not_been_saved(release, pair):
    require_its_torch(release)
    path = str(release / "trainer.pt")
    pair.ddp(f"run = torch.load({path!r}, weights_only=False)")
    pair.ddp(f"model, opt, batches = run.model, run.opt, run.batches{record.EPOCH}")
    expected = stored(release, "expected")["weights after another epoch"]
    assert pair.values(record.WEIGHTS) == [pytest.approx(expected, abs=1e-6)] * 2
    assert pair.value("len(_dn.current().splits('model').to_dict()['graphs'])") == 1


def test_a_saved_model_and_loader_work_in_a_plain_process(release, tmp_path):
    require_its_torch(release)
    code = f"""
import ddp_notebook as dn, torch
dn.loader([0])  # forms a group of one
model = torch.load({str(release / "model.pt")!r}, weights_only=False)
batches = torch.load({str(release / "loader.pt")!r}, weights_only=False)
samples = torch.cat(list(batches))
model(samples).sum().backward()
print(({record.WEIGHTS}, len(samples), batches.sampler.epoch))
"""
    weights, samples, epoch = ast.literal_eval(output([sys.executable, "-c", code], tmp_path))
    assert (weights, samples, epoch) == (stored(release, "expected")["weights"], 12, 1)


def test_an_exported_script_gets_the_same_weights(release, tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    lines = output([*command, release / "exported.py"], tmp_path).splitlines()
    [weights] = [ast.literal_eval(line) for line in lines if re.match(r"\[-?\d", line)]
    assert weights == pytest.approx(stored(release, "expected")["weights"], abs=1e-6)


def output(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout
