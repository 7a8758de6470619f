import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.long
def test_it_runs_with_a_toy_on_the_cpu():
    script = Path(__file__).parents[2] / "benchmarks/gpu.py"
    done = subprocess.run([sys.executable, script, "toy"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = {line.split("|")[1].strip(): line for line in done.stdout.splitlines()[3:]}
    assert len(rows) == 4 and rows["Transformers, compiled"].endswith("| 1.000 |")
