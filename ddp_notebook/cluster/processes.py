"""Starting and stopping wardens, which own every other process."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from ddp_notebook.records.launch import Charge

_STOP_SECONDS = 10.0


def python_running(module: str) -> tuple[str, ...]:
    """A command that reads `sys.path` from its standard input, then calls `module.main`."""
    boot = "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer)"
    return (sys.executable, "-P", "-u", "-c", f"{boot}; from {module} import main; main()")


def search_path() -> list[str]:
    """The notebook's `sys.path`, with this package on it even if the notebook has since moved."""
    path = [os.fspath(entry) for entry in sys.path]
    home = str(Path(__file__).parents[2])
    return path if home in path else [*path, home]


def spawn(charge: Charge, env: Mapping[str, str], log: Path) -> "subprocess.Popen[bytes]":
    """Start a warden in a session of its own, where the notebook's Interrupt does not reach."""
    with log.open("ab") as output:
        warden = subprocess.Popen(
            python_running("ddp_notebook.warden.main"),
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=env,
            start_new_session=True,
        )
    assert warden.stdin is not None
    # Keys travel by this pipe, never by the command line or the environment.
    with contextlib.suppress(BrokenPipeError), warden.stdin as stdin:
        stdin.write(pickle.dumps(search_path()) + pickle.dumps(charge))
    return warden


def stop(wardens: Iterable["subprocess.Popen[bytes]"]) -> None:
    """End these wardens and everything under them."""
    wardens = list(wardens)
    for warden in wardens:
        warden.terminate()
    deadline = time.monotonic() + _STOP_SECONDS
    for warden in wardens:
        with contextlib.suppress(subprocess.TimeoutExpired):
            warden.wait(max(0.0, deadline - time.monotonic()))
        if warden.returncode != 0:
            # It could not tidy up itself. Its id is also that of the process group it leads.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(warden.pid, signal.SIGKILL)
            warden.wait()
