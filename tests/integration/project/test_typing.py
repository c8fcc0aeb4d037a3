"""A wrong request must fail the type checker, at the caller and at the handler."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PROGRAM = """\
from ddp_notebook.coordinator.jobs.runner import Runner
from ddp_notebook.coordinator.rpc.client import RpcClient
from ddp_notebook.records import requests

def join(port: int) -> None: ...
def stacks(full: bool, thorough: bool = False) -> str: return ""
def signal(number: int) -> None: ...

def caller(rpc: RpcClient, runner: Runner) -> None:
    port: int = rpc.call_main([0], requests.host_store()).results()[0]
    rpc.call_main([0], requests.join_group(port))
    rpc.call_side([0], requests.snapshot(full=True))
    requests.send_signal.handled_by(signal)
    rpc.call_main([0], requests.join_grop(port))  # wrong name
    rpc.call_main([0], requests.join_group("port"))  # wrong type
    rpc.call_main([0], requests.join_group())  # wrong number of arguments
    rpc.call_side([0], requests.snapshot(ful=True))  # wrong keyword
    rpc.call_side([0], requests.join_group(port))  # wrong thread
    rpc.call_main([0], requests.debug())  # wrong: a job needs supervision
    runner.run(requests.ping(), [0])  # wrong: no job
    rpc.call_main([0], requests.host_store()).results()[0].upper()  # wrong result
    requests.join_group.handled_by(join)  # wrong parameters of the handler
    requests.snapshot.handled_by(stacks)  # wrong result of the handler
"""


@pytest.mark.slow
def test_mypy_rejects_each_wrong_request_and_no_right_one(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--cache-dir", tmp_path / "cache", program]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    rejected = {int(line) for line in re.findall(r"program\.py:(\d+): error", output)}
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if "# wrong" in line}
    assert rejected == wrong, output
