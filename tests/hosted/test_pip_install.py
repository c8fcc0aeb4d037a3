"""Installing our wheel into a running kernel, and going on with no restart."""

import json
import re
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import nbformat
import pytest
from harness import Kernel
from packaging.requirements import Requirement

pytestmark = pytest.mark.pinned

ROOT = Path(__file__).parents[2]
SITE = Path(sysconfig.get_path("purelib"))


@pytest.fixture
def host(request):
    return request.config.getoption("--pins")


def test_the_environment_has_the_pins(host):
    lines = Path(__file__).with_name(f"{host}.txt").read_text().splitlines()
    pins = [Requirement(text) for line in lines if (text := line.partition("#")[0].strip())]
    assert [str(pin) for pin in pins if metadata.version(pin.name) not in pin.specifier] == []
    assert sys.version_info[:2] == {"colab": (3, 13), "kaggle": (3, 12)}[host]
    assert (SITE / "comm").exists() == (SITE / "jedi").exists() == (host == "kaggle")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, ROOT]
    subprocess.run(build, check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture
def image(tmp_path, monkeypatch):
    """A kernel spec for this environment without our package. Returns where pip installs."""
    packages, own = tmp_path / "packages", tmp_path / "own"
    packages.mkdir()
    for each in SITE.iterdir():
        if "ddp_notebook" not in each.name:
            (packages / each.name).symlink_to(each)
    venv.create(own, symlinks=True)
    [site] = own.glob("lib/*/site-packages")
    (site / "image.pth").write_text(str(packages))
    argv = [str(own / "bin/python"), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (spec := tmp_path / "kernels/python3").mkdir(parents=True)
    (spec / "kernel.json").write_text(
        json.dumps({"argv": argv, "display_name": "", "language": ""})
    )
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return site


def cells(name):
    notebook = nbformat.read(ROOT / "examples" / f"{name}.ipynb", 4)
    return [cell.source for cell in notebook.cells if cell.cell_type == "code"]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "example", ["kaggle_colab", pytest.param("quickstart", marks=pytest.mark.release)]
)
def test_an_example_runs_straight_after_the_install(tmp_path, image, wheel, host, example):
    install = cells("kaggle_colab")[0]
    with Kernel(tmp_path, load=False) as kernel:
        kernel.fail("%load_ext ddp_notebook", "ModuleNotFoundError")
        assert "Upload" in kernel.fail(install, "FileNotFoundError").traceback
        (tmp_path / wheel.name).symlink_to(wheel)
        kernel.run(install)
        # IPython asks for jedi, which Colab leaves out. Anything that pip replaced would be here.
        added = {each.name.partition("-")[0] for each in image.glob("*.dist-info")}
        assert added == {"ddp_notebook"} | ({"jedi"} if host == "colab" else set())
        ran = [kernel.run(cell, 600) for cell in cells(example) if cell != install]
        assert Path(kernel.value("_dn.__file__")).is_relative_to(image)
    text = "".join(cell.text for cell in ran)
    losses = [float(loss) for loss in re.findall(r"^epoch \d: loss (\S+)$", text, re.MULTILINE)]
    assert losses[-1] < losses[0] / 3
    assert "FAILED" not in text
    assert "3 splits, 3 buckets\n" in text
