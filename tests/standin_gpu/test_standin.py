"""The stand-in counts what it should, so that the other tests' zeros mean something."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from tests.standin_gpu.build import HERE
from tests.standin_gpu.counts import count
from tests.standin_gpu.solo import as_rank

pytestmark = pytest.mark.standin


def test_it_counts_known_work_as_the_last_of_512_ranks():
    def work():
        values = torch.empty(1 << 30, dtype=torch.bfloat16, device="cuda").add_(1)
        dist.all_reduce(values)
        dist.all_gather_into_tensor(values[:1024], values[:2])
        values[0].item()

    counts = as_rank(511, 512, count, work)
    assert (counts.peak_bytes, counts.launches, counts.syncs, len(counts.sync_lines)) == (2 << 30, 2, 1, 1)
    assert counts.collectives == [("all_reduce", "bf16", 2 << 30, 512, 1), ("all_gather", "bf16", 2048, 512, 1)]


def test_it_runs_out_of_memory():
    def job():
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(81 << 30, dtype=torch.uint8, device="cuda")

    as_rank(0, 1, job)


def test_gpu_check_reports_on_a_machine_without_the_pools_packages(tmp_path):
    """Two of its parts. `make gpu-rehearsal` runs them all."""
    command = [sys.executable, "-m", "tests.gpu.check", "--only", "hang|pool", "--report", tmp_path / "report.md"]
    done = subprocess.run(command, cwd=HERE.parents[1], capture_output=True, text=True)
    report = (tmp_path / "report.md").read_text()
    assert done.returncode == 0 and "| A hang | rehearsed |" in report, report
    assert "| A job on a pool's worker | skipped: could not import" in report


def test_pytest_collects_the_gpu_tests_there():
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "--collect-only", "-q"]
    done = subprocess.run(command, cwd=HERE.parents[1], capture_output=True, text=True)
    assert done.returncode == 0 and "test_it_learns[cuda-1-data]" in done.stdout, done.stdout
