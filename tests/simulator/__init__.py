"""Builds the simulated machine for the torch that is installed, and describes one to a process."""

import fcntl
import functools
import hashlib
import subprocess
import sysconfig
from importlib import metadata
from pathlib import Path

SOURCES = Path(__file__).parent
SITE = Path(sysconfig.get_path("purelib"))
LIBRARY, OPERATORS = "libcuda.so.1", "operators.so"


@functools.cache
def build():
    """The folder with the two libraries. Each version of the sources and of torch has its own."""
    headers = [SITE / "nvidia" / name / "include" for name in ("cu13", "nccl")]
    texts = [path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]*"))]
    digest = hashlib.sha256(b"".join(texts)).hexdigest()[:12]
    folder = SOURCES.parents[1] / "build" / f"simulator-{metadata.version('torch')}-{digest}"
    folder.mkdir(parents=True, exist_ok=True)
    compiler = ["g++", "-std=c++20", "-shared", "-fPIC", "-Wall", "-Werror"]
    compiler += [f"-isystem{path}" for path in (*headers, SITE / "torch" / "include")]
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / OPERATORS).exists():
            if not all((headers[0] / name).is_dir() for name in ("crt", "cccl")):
                raise RuntimeError(
                    "The simulator needs a CUDA 13 build of torch, and CUDA's headers. "
                    "Run make test-nccl."
                )
            sources = [path for path in SOURCES.glob("*.cpp") if path.name != "operators.cpp"]
            output = [f"-Wl,-soname,{LIBRARY}", "-o", folder / LIBRARY]
            subprocess.run([*compiler, "-O2", *sources, *output], check=True)
            torch = [f"-L{SITE}/torch/lib", "-lc10", "-lc10_cuda", "-ltorch_cpu", "-ltorch_cuda"]
            output = [folder / LIBRARY, *torch, "-o", folder / OPERATORS]
            subprocess.run([*compiler, "-O1", SOURCES / "operators.cpp", *output], check=True)
    return folder


def environment(folder, gpus):
    """The variables that put a process, and its children, on a machine with this many GPUs."""
    return {
        "LD_PRELOAD": str(build() / LIBRARY),
        "SIMULATED_OPERATORS": str(build() / OPERATORS),
        "SIMULATED_MACHINE": str(folder),
        "SIMULATED_GPUS": str(gpus),
    }


def calls_with_the_gil(folder):
    """Each CUDA call that could block and was made with the GIL held, and its line of Python."""
    log = Path(folder) / "gil"
    return log.read_text().splitlines() if log.exists() else []


def contexts(folder):
    """The GPUs on which each process has opened a context, by process id."""
    found, log = {}, Path(folder) / "contexts"
    for line in log.read_text().splitlines() if log.exists() else ():
        pid, gpu = map(int, line.split())
        found.setdefault(pid, set()).add(gpu)
    return found
