"""Fails a pytest session that leaves a process, a network namespace or a link behind.

Each process that a test starts inherits a variable that names the session and the test, and each
test host has the session's name in its own. Nothing else is looked at or ended.
"""

import contextlib
import os
import secrets
import signal
import time
from pathlib import Path

import pytest

VARIABLE = "DDP_TEST_STARTED_BY"
_END_SECONDS = 30  # more than an agent takes to end its ranks
# Python and Inductor start these for the process that runs the tests, and they end with it.
_HELPERS = ("resource_tracker", "forkserver", "compile_worker", "torch_shm_manager")


def session_name():
    """A name that xdist's workers share. It is short enough to begin a network link's."""
    return os.environ[VARIABLE].split()[0]


def processes(session):
    """The living processes that this session's tests have started: a description by process id."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            entries = (folder / "environ").read_bytes().decode(errors="replace").split("\0")
            command = (folder / "cmdline").read_bytes().decode(errors="replace").replace("\0", " ")
            for entry in entries:
                if entry.startswith(f"{VARIABLE}={session} "):
                    found[int(folder.name)] = (
                        f"{command[:200].strip()}, from {entry.partition(' ')[2]}"
                    )
    return {pid: text for pid, text in found.items() if not any(h in text for h in _HELPERS)}


def networks(session):
    """The paths that stand for this session's namespaces and links."""
    places = (Path("/run/netns"), Path("/sys/class/net"))
    return [path for place in places for path in place.glob(f"{session}*")]


def clear(session):
    """Wait for all to go, and kill the processes that stay. Returns a line for each thing left."""
    deadline = time.monotonic() + _END_SECONDS
    while (processes(session) or networks(session)) and time.monotonic() < deadline:
        time.sleep(0.1)
    left = processes(session)
    for pid in left:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return [f"process {pid}: {text}" for pid, text in left.items()] + [*map(str, networks(session))]


class Check:
    """The pytest plugin."""

    def __init__(self, config):
        self._is_worker, self._left = hasattr(config, "workerinput"), []
        if not self._is_worker:
            os.environ[VARIABLE] = f"ddp{secrets.token_hex(3)}"
        self._session = session_name()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        os.environ[VARIABLE] = f"{self._session} {item.nodeid.partition('[')[0]}"

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session):
        if not self._is_worker:
            self._left = clear(self._session)
        if self._left:
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        if self._left:
            terminalreporter.section("FAILED: the tests left these behind", red=True)
            terminalreporter.line("\n".join(self._left))
