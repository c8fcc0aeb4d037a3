"""The checks of a whole test run: that it left no case out, and no process behind."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import ledger
import pytest
from harness import DEADLINE, until

TESTS = Path(__file__).parents[2]
CONFTEST = """
import ledger, leftovers
leftovers._END_SECONDS = 0
def pytest_configure(config):
    config.pluginmanager.register(leftovers.Check(config))
    config.pluginmanager.register(ledger.Recorder("ledger"))
"""
OUTCOMES = """
import pytest
def test_passes(): pass
def test_fails(): assert False
def test_does_not_apply(): pytest.skip("NCCL cannot receive from any rank")
def test_lacks_a_tool(): pytest.skip("no chromium on PATH")
def test_deselected(): pass
"""
LEAVES = """
import pathlib, subprocess
def test_leaves_a_process():
    left = subprocess.Popen(["sleep", "60"], start_new_session=True, stdout=subprocess.DEVNULL)
    pathlib.Path("pid").write_text(str(left.pid))
"""


def session(folder, tests, *options):
    (folder / "conftest.py").write_text(CONFTEST)
    (folder / "test_some.py").write_text(tests)
    own = {"PYTHONPATH": str(TESTS), "PYTEST_ADDOPTS": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command, env = [sys.executable, "-m", "pytest", *options], os.environ | own
    return subprocess.run(
        command, cwd=folder, env=env, capture_output=True, text=True, timeout=DEADLINE
    )


def test_a_case_that_was_deselected_or_lacked_a_tool_counts_as_left_out(tmp_path):
    session(tmp_path, OUTCOMES, "-k", "not deselected")
    names = ("passes", "fails", "does_not_apply", "lacks_a_tool", "deselected")
    cases = [f"test_some.py::test_{name}" for name in names]
    reasons = ledger.not_run(cases, ledger.read(tmp_path / "ledger"))
    assert (list(reasons), ledger.left_out(reasons)) == (cases[2:], cases[3:])


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_session_fails_for_its_own_leftover_process_and_ends_no_other(tmp_path):
    with subprocess.Popen(["sleep", "60"]) as bystander:
        done = session(tmp_path, LEAVES)
        bystander.terminate()
    assert bystander.returncode == -signal.SIGTERM
    pid = (tmp_path / "pid").read_text()
    assert done.returncode == pytest.ExitCode.TESTS_FAILED
    assert f"process {pid}: sleep 60, from test_some.py::test_leaves_a_process" in done.stdout
    until(lambda: not is_running(pid), "the process to end", 30)


def is_running(pid):
    try:
        return bool(Path("/proc", pid, "cmdline").read_bytes())  # a zombie's is empty
    except OSError:
        return False
