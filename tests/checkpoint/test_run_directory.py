"""A run's directory that is renamed, deleted, mistaken for a checkpoint, or in use."""

import re
import shutil
from pathlib import Path

import pytest
import torch

import dtf
from dtf.checkpoint.format import tensors
from dtf.errors import UsageError
from tests.lab import commands
from tests.lab.models import metrics, mlp
from tests.lab.ranks import alone, on_ranks, run_ranks

pytestmark = pytest.mark.slow


def job(directory, in_step=lambda number: None, **options):
    model = dtf.DistributedModel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters())
    options = {"steps": 6, "batch_size": 2, "checkpoint_every": 2, "keep": 2, **options}
    run = dtf.Run(torch.ones(8, 2), model, optimizer, directory=directory, **options)
    for number, step in enumerate(run):
        step.forward_backward(lambda output, batch: output.square().mean())
        optimizer.step()
        in_step(number)
        dtf.get_logger().info("in step %d", number)
    return run.directory.name, len(list(run.history))


def saved(directory):
    return sorted(int(path.name[5:]) for path in Path(directory, "checkpoints").iterdir())


@pytest.mark.parametrize(("old", "new", "run"), [("a/run", "a/new", "a/new"), ("a", "b", "b/run")])
def test_a_run_follows_its_renamed_directory(old, new, run):
    def rename(number):
        if number == 2 and dtf.init().rank == 0:
            Path(old).rename(new)

    assert on_ranks(2, job, "a/run", rename)[0] == (Path(run).name, 6)
    assert not Path(old).exists() and saved(run) == [4, 6]
    assert [record["step"] for record in metrics(run)] == list(range(6))
    assert "in step 5" in Path(run, "logs/rank-0.log").read_text()


def test_a_tracker_follows_a_renamed_directory():
    (end,) = run_ranks(
        1, job, "run", lambda number: number == 3 and Path("run").rename("new"), env={"DTF_TRACKERS": "tensorboard"}
    )
    assert end.code == 0 and "warning" not in end.stderr and not Path("run").exists()
    assert '"step": 6' in Path("new/tensorboard/mirror.jsonl").read_text()


def test_a_rename_in_the_middle_of_the_last_save_loses_nothing():
    def renamed_in_save():
        write = tensors.write_pieces
        tensors.write_pieces = lambda path, *more: (
            path.stem == "model" and Path("run").rename("new"),
            write(path, *more),
        )[1]
        with dtf.Checkpointer(mlp(), directory="run") as checkpointer:
            checkpointer.save(1)

    alone(renamed_in_save)
    assert saved("new") == [1] and not Path("run").exists()


def test_a_script_may_rename_one_run_s_directory_and_use_the_name_again():
    def trials():
        for number in range(2):
            job("run", steps=2 + number)
            Path("run").rename(f"trial-{number}")

    alone(trials)
    assert (saved("trial-0"), saved("trial-1")) == ([2], [2, 3])


def test_a_run_whose_directory_is_deleted_saves_beside_it_and_stops():
    def delete(number):
        if number == 0 and dtf.init().rank == 0:
            shutil.rmtree("run")

    ends = run_ranks(2, job, "run", delete)
    (rescued,) = Path().glob("run-rescued-*")
    assert all(re.search(rf"was deleted.*saved in \S+{rescued}/checkpoints", end.error) for end in ends)
    assert not Path("run").exists()
    alone(job, rescued)
    assert saved(rescued) == [4, 6]


LOOP = """
    import os, signal, sys, time, torch, dtf
    with dtf.Checkpointer(torch.nn.Linear(1, 1), directory=sys.argv[1] or None, every=1, keep=None) as checkpointer:
        for step in range(checkpointer.resume() + 1, 5):
            print("step", step, flush=True)
            checkpointer.after_step(step)
            checkpointer.wait()
            if step == 2:
                %s
"""


@pytest.mark.parametrize("words", [["script.py", "run"], ["--run-dir", "run", "script.py", ""]])
def test_a_restart_goes_on_in_the_renamed_directory(words):
    commands.script(LOOP % "os.rename('run', 'new'); os.kill(os.getpid(), signal.SIGKILL)")
    done = commands.dtf("launch", "-n", 1, *words)
    assert done.returncode == 0, done.stderr
    assert not Path("run").exists() and saved("new") == [1, 2, 3, 4]
    assert re.findall(r"^step (\d)", Path("new/logs/rank-0.log").read_text(), re.MULTILINE) == list("1234")
    assert "Starting again" in Path("new/logs/restarts.log").read_text()


@pytest.mark.long
@pytest.mark.parametrize("flags", [[], ["--log-dir", "run/logs"]])
def test_a_refused_launch_leaves_the_live_run_s_logs_alone(flags):
    commands.script(LOOP % "print('waiting', flush=True); time.sleep(600)")
    words = ["launch", "-n", 1, "--run-dir", "run", *flags, "script.py", ""]

    def logs():
        return {path.name: path.read_text() for path in Path("run/logs").glob("*")}

    with commands.started(*words):
        commands.wait_until(lambda: "waiting" in logs().get("rank-0.log", ""))
        before, refused = logs(), commands.dtf(*words)
        assert "Another job is writing" in refused.stderr and "Logs:" not in refused.stderr
        assert logs() == before


def test_a_checkpoint_is_refused_as_a_run_s_directory():
    def refused(directory, text):
        with pytest.raises(UsageError, match=text):
            job(directory)

    alone(job, "run")
    shutil.copytree("run/checkpoints/step-00000006", "best")
    before = sorted(Path("run").rglob("*"))
    for prefix in ("", f"file://{Path.cwd()}/"):
        alone(refused, f"{prefix}run/checkpoints/step-00000006", rf"is a checkpoint.*name \S*{Path.cwd()}/run\. ")
        alone(refused, f"{prefix}run/checkpoints", rf"is a folder of checkpoints.*name \S*{Path.cwd()}/run\. ")
    alone(refused, "run/checkpoints/step-00000001", "is a checkpoint")
    alone(refused, "best", "start from this checkpoint, give it as resume_from=")
    assert "is a folder of checkpoints" in commands.dtf("launch", "--run-dir", "run/checkpoints", "echo").stderr
    assert sorted(Path("run").rglob("*")) == before
    alone(job, "checkpoints")
    alone(job, "checkpoints")
