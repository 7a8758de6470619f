import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.long
def test_it_runs_with_toys_on_the_cpu():
    script = Path(__file__).parents[2] / "benchmarks/gpu.py"
    done = subprocess.run([sys.executable, script, "--toy"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [[cell.strip() for cell in line.split("|")] for line in done.stdout.splitlines()[3:]]
    assert len(rows) == 6 and [row[4] for row in rows if row[2] == "hand-written"] == ["1.000"] * 2
