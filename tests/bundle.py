"""Wheels for testing on a Linux x86-64 machine that has only Python and torch, and no network.

python tests/bundle.py download FOLDER PYTHON_VERSION    # where there is a network
python tests/bundle.py install FOLDER                    # on that machine, into build/bundled
"""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

PLATFORMS = ("manylinux_2_28", "manylinux_2_27", "manylinux_2_26", "manylinux2014")
ROOT = Path(__file__).parents[1]
SITE = ROOT / "build" / "bundled"  # not in the bundle, which must stay small enough to copy


def download(folder, python):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["test"], "pip"]
    for old in folder.glob("*.whl"):
        old.unlink()
    shutil.rmtree(SITE, ignore_errors=True)
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += ["--dest", folder, "--python-version", python]
    command += [f"--platform={platform}_x86_64" for platform in PLATFORMS]
    subprocess.run([*command, *(w for w in wanted if not w.startswith("torch"))], check=True)
    for name in ("debugpy", "jedi"):  # large, and ipykernel and IPython do without them
        for wheel in folder.glob(f"{name}-*.whl"):
            wheel.unlink()
    size = sum(wheel.stat().st_size for wheel in folder.glob("*.whl"))
    print(f"{size / 2**20:.0f} MiB in {folder}. Copy it with the checkout, and run make test-gpu.")


def install(folder):
    if not SITE.exists():
        [pip] = folder.glob("pip-*.whl")  # a wheel of pip can run itself
        command = [sys.executable, pip / "pip", "install", "--quiet", "--no-index", "--no-deps"]
        wheels = set(folder.glob("*.whl")) - {pip}
        subprocess.run([*command, "--target", SITE, *wheels], check=True)


if __name__ == "__main__":
    {"download": download, "install": install}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
