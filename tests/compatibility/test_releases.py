"""What each release published still works: its public names, and the files that it wrote."""

import ast
import importlib
import json
import pickletools
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import record
import torch

import ddp_notebook as dn
from ddp_notebook.training.moved_modules import MOVED

RELEASES = sorted(Path(__file__).parent.glob("format_*"))
WITH_OBJECTS = RELEASES[1:]  # format 0 has none of the files of `record.OBJECTS`


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


with_objects = pytest.mark.parametrize("release", WITH_OBJECTS, ids=lambda path: path.name)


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


@with_objects
def test_every_kind_of_saved_loader_gives_the_batches_that_it_gave_then(release, pair):
    require_its_torch(release)
    assert record.outcomes(pair, release / "loaders.pt") == stored(release, "objects")["loaders"]


@with_objects
def test_every_kind_of_saved_wrapper_averages_its_gradients(release, pair):
    require_its_torch(release)
    assert record.outcomes(pair, release / "wrappers.pt") == {
        name: [pytest.approx(each, abs=1e-5) for each in by_rank]
        for name, by_rank in stored(release, "objects")["wrappers"].items()
    }


@with_objects
def test_saved_reports_and_public_functions_open(release):
    opened = torch.load(release / "others.pt", weights_only=False)
    for name, expected in stored(release, "objects")["reports"].items():
        found = json.loads(json.dumps(opened[name].to_dict()))
        assert {key: found[key] for key in expected} == expected
        assert "<" in opened[name]._repr_html_()
    assert opened["public_names"] == {name: getattr(dn, name) for name in opened["public_names"]}


def named_in(path):
    """The module and the name of each of our classes and functions in a `torch.save` file."""
    with zipfile.ZipFile(path) as archive:
        pickled = archive.read(f"{path.stem}/data.pkl")
    names = (text for code, text, _ in pickletools.genops(pickled) if code.name == "GLOBAL")
    return {tuple(text.split()) for text in names if text.startswith("ddp_notebook.")}


def test_the_table_of_moved_modules_has_exactly_the_old_names_in_saved_files():
    named = {
        each for release in RELEASES for path in release.glob("*.pt") for each in named_in(path)
    }
    root = Path(dn.__file__).parents[1]
    gone = {module for module, _ in named if not (root / f"{module.replace('.', '/')}.py").exists()}
    assert gone == MOVED.keys()
    for old, new in MOVED.items():
        assert importlib.import_module(old) is importlib.import_module(new)
    assert [each for each in named if not hasattr(importlib.import_module(each[0]), each[1])] == []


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
