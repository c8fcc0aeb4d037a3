import subprocess
import sys
from pathlib import Path

import pytest
from faults import gpus

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--background"]])
def test_a_short_soak(flags):
    command = [sys.executable, BENCHMARKS / "soak.py", "--faults", "20", "--ranks", "3", *flags]
    assert "20 faults passed" in subprocess.check_output(command, text=True)


def soak_weights(*flags):
    command = [sys.executable, BENCHMARKS / "weights.py", "--faults", "14", *flags]
    return subprocess.check_output(command, text=True)


@pytest.mark.slow
def test_a_short_soak_of_fsdp():
    assert "14 faults passed, 0 suspect" in soak_weights("--fsdp", "--backend", "gloo")


@pytest.mark.nccl
@pytest.mark.simulated
@pytest.mark.parametrize("flags", [[], ["--fsdp"]], ids=["ddp", "fsdp"])
def test_a_short_soak_of_the_weights_on_nccl(flags):
    assert "14 faults passed, 0 suspect" in soak_weights("--ranks", str(gpus()), *flags)
