"""JAX's Run, on real processes."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import dtf as package
from dtf.jax.world import choose_gpus
from tests.jax_side.reference import JOB, assert_like_torch, torch_weights, weights, words
from tests.lab.commands import DTF, dtf, wait_until
from tests.lab.models import metrics, mlp
from tests.lab.pool import server
from tests.lab.ranks import run_ranks
from tests.train.test_equivalence import set_up

pytestmark = pytest.mark.slow


def launch(ranks, run, *flags, code=0, **asked):
    done = dtf("launch", "-n", ranks, *flags, *words(run, **asked))
    assert done.returncode == code, done.stderr
    return done


@pytest.mark.long
@pytest.mark.parametrize("sharded", [1, pytest.param(2, marks=pytest.mark.long)])
def test_any_number_of_processes_and_any_layout_give_one_model(sharded):
    launch(1, "one", dropout=0.2)
    said = launch(2 * sharded, "cut", dropout=0.2, layout={"sharded": sharded, "tensor": 2}).stdout
    assert said.count(f"holds ({32 // sharded}, 32)") == 2 * sharded
    stopped = launch(2, "moved", code=143, dropout=0.2, layout="sharded", careless=True, faults={"4": "SIGTERM"})
    assert "after saving step 5" in stopped.stderr
    assert "at step 5, saved by 2 rank(s)" in launch(2 * sharded - 1, "moved", dropout=0.2).stderr
    for run in ("cut", "moved"):
        torch.testing.assert_close(weights(run), weights("one"), rtol=0, atol=1e-9)
        assert [record["count"] for record in metrics(run)] == [*range(1, 13)]
    assert weights("moved")["half"].signbit().tolist() == [True, False]
    assert dtf("checkpoint", "export", "cut", "-o", "out.safetensors").returncode == 0
    torch.testing.assert_close(weights("out"), weights("cut"), rtol=0, atol=0)
    assert "holds a run of jax" in run_ranks(1, lambda: [*set_up(mlp(), None, steps=1, directory="one")[0]])[0].stderr


@pytest.mark.long
def test_with_int8_a_killed_run_is_bit_identical_and_resumes_on_another_size():
    launch(2, "whole", int8=True, lingers=True)
    done = launch(2, "killed", "--max-restarts", 1, int8=True, faults={"7": "SIGKILL"})
    assert "Resuming" in done.stderr
    assert Path("killed.safetensors").read_bytes() == Path("whole.safetensors").read_bytes()
    exact, rounded = torch_weights()["params/first"], weights("whole")["params/first"]
    assert 1e-6 < (exact - rounded).norm() / exact.norm() < 0.05
    shutil.rmtree("killed/checkpoints/step-00000012")
    assert "at step 9" in launch(1, "killed", int8=True).stderr
    assert (weights("killed")["params/first"] - rounded).norm() / exact.norm() < 0.01


@pytest.mark.long
@pytest.mark.parametrize(("fault", "code", "cause"), [("raise", 1, "the cause"), ("exit", 7, "exit code 7")])
def test_one_failing_process_ends_the_job_with_its_own_error(fault, code, cause):
    said = launch(2, "run", "--max-restarts", 0, code=code, faults={"2": fault}, lingers=True).stderr
    assert cause in said and "Rank 1 on" in said


@pytest.mark.long
def test_with_a_relay_in_the_control_plane(monkeypatch):
    monkeypatch.setenv("DTF_CONTROL_FAN_OUT", "1")
    launch(4, "run")
    assert_like_torch(weights("run"))
    said = launch(4, "failing", "--max-restarts", 0, code=7, faults={"2": "exit"}, lingers=True).stderr
    assert "exit code 7" in said


@pytest.mark.long
def test_the_first_process_can_exit_while_the_others_wait_for_it():
    launch(2, "run", "--max-restarts", 0, code=7, first_exits=True)


@pytest.mark.parametrize(
    "launcher",
    [
        ["srun", "-N2", "-n2", sys.executable],
        pytest.param(["mpiexec.mpich", "-hosts", "alpha,beta", sys.executable], marks=pytest.mark.long),
        pytest.param(
            ["mpirun.openmpi", "--allow-run-as-root", "-H", "alpha,beta", sys.executable], marks=pytest.mark.long
        ),
        pytest.param([*DTF, "launch", "--hosts", "alpha,beta"], marks=pytest.mark.long),
        pytest.param(["salloc", "-Q", "-N2", "-w", "alpha,beta", *DTF, "launch"], marks=pytest.mark.long),
    ],
    ids=["srun", "mpich", "openmpi", "ssh", "salloc"],
)
def test_across_hosts_it_is_the_model_of_plain_pytorch(cluster, launcher):
    done = cluster[0].run(*launcher, *words("run", layout="sharded"))
    assert done.returncode == 0 and "rank 1 on beta" in done.stdout, done.stderr
    assert_like_torch(weights("run"))


@pytest.mark.long
def test_under_torchrun():
    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", *words("run")], check=True
    )
    assert_like_torch(weights("run"))


@pytest.mark.long
def test_in_a_pool_it_takes_one_island():
    shutil.copy(JOB, "job.py")
    command = ["job.py", words("run")[1]]
    with server() as made, (room := made.room()).worker("a"), room.worker("b"):
        assert "--one-island" in room.pool.submit(command, n=2).wait().error
        job = package.Pool(room.url, room.submitter).submit(command, n=2, one_island=True)
        wait_until(lambda: "in one island" in (job.status().reason or ""))
        with room.worker("c", "--cpu-ranks", 2):
            assert ((info := job.wait()).state, info.workers, info.steps) == ("done", ["c"], 12), "".join(job.logs())
        job.fetch("out")
    assert_like_torch(weights("run", "out"))


def test_the_choice_of_gpus():
    launched = {"DTF_CHANNEL": "x"}
    assert choose_gpus(4, 2, 4, launched) == [2] and choose_gpus(4, 0, 1, launched) == [0]
    assert choose_gpus(4, 0, 1, {}) == [0, 1, 2, 3] and choose_gpus(1, 3, 4, {}) == [0]
    assert choose_gpus(2, 3, 4, {"DTF_SHARES_GPUS": "1"}) == [1] and choose_gpus(0, 1, 2, {}) is None
    with pytest.raises(package.DtfError, match="cannot share"):
        choose_gpus(2, 0, 4, {})
