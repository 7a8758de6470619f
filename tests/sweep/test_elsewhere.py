"""`dtf sweep` on real Slurm, on a stand-in for PBS, and in a real pool."""

import json
import signal
from pathlib import Path

import pytest

from dtf.launch.batch.slurm import Slurm
from tests.lab import standins
from tests.lab.commands import dtf, program, started, wait_until, with_programs
from tests.lab.pool import server
from tests.sweep import trials


@pytest.fixture(params=["slurm", "pbs"])
def login(request, cluster, monkeypatch):
    standins.install("qsub", "qstat", "qdel")
    monkeypatch.setenv("PATH", with_programs()["PATH"])
    monkeypatch.setenv("DTF_SCHEDULER", request.param)
    monkeypatch.setenv("DTF_LAUNCHER", "local")  # The stand-in runs all jobs on this host.
    return cluster[0]


@pytest.mark.long
def test_a_job_array(login):
    trials.assert_plain_ranking(login.dtf("sweep", "--param", trials.PARAM, "-t", "5m", "--json", *trials.plain()))
    jobs = json.loads(login.dtf("jobs", "--json").stdout)
    assert len(jobs) == len(trials.starts()) == 5
    assert len({job["id"].replace("[", "_").partition("_")[0] for job in jobs}) == 1
    (failed,) = (job for job in jobs if job["state"] == "failed")
    assert failed["name"] == "train/trial-000" and "ZeroDivisionError" in login.dtf("logs", failed["id"]).stdout
    assert not list(Path(".state").rglob(".env.*"))


@pytest.mark.long
def test_jobs_outlive_a_killed_sweep_and_a_cancelled_one_runs_again(login):
    words = ["sweep", "--param", "x=a,bb,ccc", "--json", *trials.plain()]
    for length in (2, 3):
        Path(f"hold-{length}").touch()
    with started(*words, prefix=login.prefix()) as first:
        wait_until(lambda: [trial["state"] for trial in trials.stored()] == ["done", "running", "running"])
        wait_until(lambda: len(trials.starts()) == 3)
        login.child(first).kill()
    assert login.dtf("cancel", trials.stored()[2]["job"]["record"]["id"]).returncode == 0
    wait_until(lambda: "cancelled" in login.dtf("jobs").stdout)
    Path("hold-3").unlink()
    with started(*words, prefix=login.prefix()) as second:
        wait_until(lambda: [trial["state"] for trial in trials.stored()] == ["done", "running", "done"])
        Path("hold-2").unlink()
        assert [trial["state"] for trial in json.loads(second.communicate()[0])] == ["done"] * 3
    assert sorted(start[0] for start in trials.starts()) == ["a", "bb", "ccc", "ccc"]


def test_a_job_of_an_array_requeues_only_itself():
    """Slurm gives the array's own id to its last job."""
    program("scontrol", 'echo "$@" >>asked')
    for job_id, index in (("70", "2"), ("71", "0")):
        Slurm(with_programs(SLURM_JOB_ID=job_id, SLURM_ARRAY_JOB_ID="70", SLURM_ARRAY_TASK_ID=index)).requeue(job_id)
    assert Path("asked").read_text() == "requeue 70_2\nrequeue 71\n"


@pytest.mark.long
def test_in_a_pool_after_an_interrupt():
    command = trials.plain()
    with server() as made:
        words = [
            "sweep",
            *(room := made.room()).flags,
            "--param",
            trials.PARAM,
            "--run-dir",
            "here",
            "--json",
            *command,
        ]
        with started(*words) as first:
            wait_until(
                lambda: Path("here/sweep.json").exists() and Path("here/sweep.json").read_text().count("running") == 5
            )
            first.send_signal(signal.SIGINT)
            assert "dtf cancel" in first.communicate()[1]
        with room.worker("w", "--cpu-ranks", 2):
            trials.assert_plain_ranking(dtf(*words))
        assert len(room.pool.jobs()) == 5 and room.submitter not in Path("here/sweep.json").read_text()
    assert "ZeroDivisionError" in Path("here/trial-000/output.log").read_text()


@pytest.mark.long
def test_in_a_pool_a_promoted_trial_ends_with_the_bits_of_a_full_run():
    command = ["sh", "-c", '"$@" && echo finished', "sh", *trials.training()]
    with server() as made, (room := made.room()).worker("w", "--cpu-ranks", 2):
        flags = [*room.flags, "--json"]
        best, other = trials.ranking(dtf("sweep", *flags, "--param", "lr=1e-3,0.1", "--early-stopping", *command))
        (full,) = trials.ranking(dtf("sweep", *flags, "--param", "lr=0.1", *command))
        assert [job.state for job in room.pool.jobs()] == ["done"] * 4
    assert (other["state"], other["step"], best["value"]) == ("paused", 6, full["value"])
    models = [list(Path(trial["directory"]).glob("work/*")) for trial in (best, full, other)]
    assert models[0][0].read_bytes() == models[1][0].read_bytes() and not models[2]
    assert "at step 6" in Path(best["directory"], "output.log").read_text()
