import subprocess
import sys
from pathlib import Path


def test_a_short_soak():
    script = Path(__file__).parents[1] / "benchmarks" / "soak.py"
    command = [sys.executable, script, "--faults", "18", "--ranks", "3"]
    assert "18 faults passed" in subprocess.check_output(command, text=True)
