"""Sixteen trials of the example GPT with early stopping, against sixteen full runs."""

import argparse
import inspect
import json
import tarfile
from pathlib import Path

import pytest

from tests.lab.commands import dtf, started, wait_until
from tests.lab.pool import server
from tests.sweep import trials

pytestmark = pytest.mark.long

STEPS = 150
GRID = ["--param", "lr=3e-4,6e-4,1e-3,2e-3,4e-3,8e-3,2e-2,5e-2", "--param", "dropout=0,0.2", "--json"]
GPT = ["--", "python", "-m", "dtf.examples.gpt", "text.txt", "--lr", "{lr}", "--dropout", "{dropout}"]
GPT += ["--steps", STEPS, "--batch-size", 8]


@pytest.fixture(scope="module")
def full_runs():
    """Filled by the first test that needs them, within that test's clean environment."""
    return []


@pytest.fixture(autouse=True)
def project(isolated, monkeypatch):
    Path("text.txt").write_text("".join(inspect.getsource(module) for module in (argparse, inspect, tarfile)))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def assert_as_good_as_full_runs(stopped, full_runs):
    if not full_runs:
        full_runs += trials.ranking(dtf("sweep", "--local", *GRID, *GPT, timeout=1200))
    assert [(trial["state"], trial["step"]) for trial in full_runs] == [("done", STEPS)] * 16
    assert [trial["state"] for trial in stopped] == ["done"] * 2 + ["paused"] * 14
    (winner,) = (trial for trial in full_runs if trial["params"] == stopped[0]["params"])
    print(winner, full_runs[0], sum(trial["step"] for trial in stopped) / (16 * STEPS))
    assert winner["value"] <= 1.01 * full_runs[0]["value"]
    assert sum(trial["step"] for trial in stopped) <= 0.4 * 16 * STEPS
    return winner


def test_locally(full_runs):
    stopped = trials.ranking(dtf("sweep", "--local", "--early-stopping", *GRID, *GPT, timeout=1200))
    winner = assert_as_good_as_full_runs(stopped, full_runs)
    models = [Path(trial["directory"], "model.safetensors").read_bytes() for trial in (stopped[0], winner)]
    assert models[0] == models[1]


def test_on_slurm(cluster, full_runs):
    """Each job takes one of the three nodes."""
    done = cluster[0].dtf(
        "sweep", "--scheduler", "slurm", "-n", 1, "-c", 4, "--early-stopping", *GRID, *GPT, timeout=1200
    )
    assert_as_good_as_full_runs(trials.ranking(done), full_runs)
    assert done.stderr.count("Submitted job") == 3


def test_in_a_pool_whose_lender_is_killed(full_runs):
    with server("--worker-timeout", 10) as made, (room := made.room()).worker("stays"), room.worker("dies") as dies:
        with started("sweep", *room.flags, "--early-stopping", *GRID, *GPT) as sweep:

            def promoted_on_that_lender():
                running = [job for job in room.pool.jobs(1) if job.state == "running" and job.workers == ["dies"]]
                return running and any(trial["rung"] for trial in trials.stored())

            wait_until(promoted_on_that_lender, timeout_s=900, pause_s=0.5)
            dies.kill()
            printed, said = sweep.communicate(timeout=900)
        assert sweep.returncode == 0, said
        jobs = room.pool.jobs(None)
        assert len(jobs) == 16 + 6 + 2 and max(job.attempts for job in jobs) == 2
    assert_as_good_as_full_runs(json.loads(printed), full_runs)
