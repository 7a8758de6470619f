"""keep_best, and resume_from for a rollback or a branch."""

import json
import os
import random
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import dtf
from dtf.checkpoint.storage.local import LocalStorage
from dtf.files import sha256
from tests.lab import commands
from tests.lab.marks import long
from tests.lab.models import assert_same, in_order, metrics, mlp, points, train
from tests.lab.ranks import alone, on_ranks, run_ranks
from tests.lab.storage import save


def checkpoint(step, directory="run"):
    return f"{directory}/checkpoints/step-{step:08}"


def steps_in(directory="run", prefix="step-"):
    return sorted(int(path.name.removeprefix(prefix)[:8]) for path in Path(directory).glob(f"checkpoints/{prefix}*"))


def stored_files(directory="run"):
    paths = (path for path in Path(directory).rglob("*") if path.name != "run.jsonl")  # Each start adds to that.
    return {sha256(path) for path in paths if path.suffix in (".safetensors", ".json", ".jsonl")}


def set_up(model, lr):
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def job(steps, options=None, lr=0.02, layout="data", scores=None):
    """The weights, the steps that this launch took, and the best checkpoint."""
    model, taken = dtf.DistributedModel(mlp(), layout), []
    optimizer, scheduler = set_up(model, lr)
    settings = {"directory": "run", "batch_size": 10, "checkpoint_every": 2, "shuffle": False, **(options or {})}
    run = dtf.Run(points(), model, optimizer, scheduler, steps=steps, **settings)

    def after_step(step):
        scheduler.step()
        taken.append(step.number)
        if scores and step.number in scores:
            step.log(score=scores[step.number][dtf.init().rank])

    return dict(train(run, model, optimizer, after_step)), taken, run.best_checkpoint


def plain(steps, change_at=None, lr=0.02, fresh=()):
    net, batches = mlp(), in_order(points(), 10, 9)
    optimizer, scheduler = set_up(net, 0.02)
    for step in range(steps):
        if step == change_at:
            if "optimizer" in fresh:
                optimizer.state.clear()
            optimizer.param_groups[0]["lr"] = lr if "scheduler" in fresh else lr * 0.9**step
            batches = [None] * step + batches if "data" in fresh else batches
        F.cross_entropy(net(batches[step][0]), batches[step][1]).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return dict(net.state_dict())


@pytest.mark.parametrize("is_url", [False, *long(True)])
@pytest.mark.slow
def test_a_rollback_deletes_nothing_and_happens_once(is_url):
    place = f"file://{Path.cwd()}/run" if is_url else "run"
    alone(job, 8, {"directory": place})
    before, rollback = stored_files(), {"directory": place, "resume_from": checkpoint(6, place), "keep": 1}
    assert "batch_size 10 (now 5)" in run_ranks(1, job, 12, {**rollback, "batch_size": 5})[0].error
    assert steps_in() == [4, 6, 8]
    assert on_ranks(2, job, 7, rollback, 0.01, "sharded")[0][1] == [6]
    assert [record["step"] for record in metrics("run")] == list(range(7))
    weights, taken, _ = alone(job, 12, rollback, 0.01)
    assert taken == list(range(7, 12))
    assert_same([weights], alone(plain, 12, 6, 0.01))
    assert (steps_in(), steps_in(prefix="rolled-back-step-")) == ([4, 6, 12], [8])
    assert before <= stored_files()
    assert [record["lr"] for record in metrics("run")][5:7] == pytest.approx([0.02 * 0.9**5, 0.01 * 0.9**6])


@pytest.mark.slow
@pytest.mark.parametrize("fresh", [("optimizer", "scheduler", "data"), *long([], "optimizer", "scheduler", "data")])
def test_a_branch_begins_the_chosen_parts_anew_and_outlives_its_source(fresh):
    alone(job, 4)
    before, branch = stored_files(), {"directory": "branch", "resume_from": checkpoint(2), "fresh": fresh}
    assert on_ranks(2, job, 5, branch, 0.03, "sharded")[0][1] == [2, 3, 4]
    assert stored_files() == before
    shutil.rmtree("run")
    weights, taken, _ = alone(job, 8, branch, 0.03)
    assert taken == [5, 6, 7]
    assert_same([weights], alone(plain, 8, 2, 0.03, fresh))


@pytest.mark.slow
def test_fresh_data_has_a_new_order_that_a_resume_keeps():
    def order(count, options, stop_at=None):
        model, seen = torch.nn.Linear(1, 1), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        run = dtf.Run(torch.arange(float(count))[:, None], model, optimizer, epochs=1, batch_size=4, **options)
        for step in run:
            for batch in step:
                step.backward(model(batch).mean())
                seen += batch.flatten().tolist()
            optimizer.step()
            if step.number == stop_at:
                run.stop()
        return seen

    first, branch = alone(order, 16, {"directory": "run"}), {"resume_from": checkpoint(4), "fresh": "data"}
    again = alone(order, 16, {**branch, "directory": "whole"})
    assert again != first and sorted(again) == sorted(first)
    broken = {**branch, "directory": "broken"}
    assert alone(order, 16, broken, 5) + alone(order, 16, broken) == again
    assert sorted(alone(order, 9, {**branch, "directory": "other data"})) == list(range(9))


@pytest.mark.slow
def test_mistakes_are_named_and_change_nothing():
    alone(job, 6)
    alone(job, 2, {"directory": "other"})
    Path(checkpoint(2), "model.safetensors").write_bytes(b"cut")
    before = stored_files()
    for options, error in [
        ({"resume_from": "run"}, "There is no checkpoint at run"),
        ({"resume_from": checkpoint(2)}, "is damaged"),
        ({"resume_from": checkpoint(2, "other")}, "has not gone on from other"),
        ({"resume_from": checkpoint(4), "fresh": "weights"}, "not 'weights'"),
        ({"resume_from": checkpoint(4), "fresh": "scheduler"}, "no step left"),
        ({"fresh": "data"}, "Give that too"),
        ({"keep_best": "val_accuracy"}, "Say which is best"),
    ]:
        assert error in run_ranks(1, job, 4, options)[0].error
    assert (stored_files(), steps_in()) == (before, [2, 4, 6])


def flags(step, *fresh, run_dir=None):
    """The ranks' variables under `dtf launch --resume-from`."""
    return {"DTF_RESUME_FROM": json.dumps([checkpoint(step), fresh, run_dir])}


def killed_before_saving(options):
    model = dtf.DistributedModel(mlp())
    settings = {"directory": "run", "steps": 99, "batch_size": 10, "shuffle": False, **options}
    for _ in dtf.Run(points(), model, *set_up(model, 0.02), **settings):
        os._exit(9)


def test_the_launchers_rollback_takes_no_fresh_from_the_script():
    alone(job, 4)
    script = {"resume_from": checkpoint(4), "fresh": ["optimizer", "scheduler", "data"]}
    weights, taken, _ = alone(job, 5, script, env=flags(2, run_dir=str(Path("run").absolute())))
    assert taken == [2, 3, 4]
    assert_same([weights], alone(plain, 5))


@pytest.mark.slow
@pytest.mark.parametrize("is_killed", [False, *long(True)])
def test_a_second_rollback_neither_repeats_the_first_nor_keeps_its_data_order(is_killed):
    alone(job, 4, {"shuffle": True})
    expected, _, _ = alone(job, 8, {"shuffle": True, "directory": "whole"})
    script = {"resume_from": checkpoint(2), "fresh": "data", "shuffle": True}
    alone(job, 4, script)
    if is_killed:
        assert run_ranks(1, killed_before_saving, script, env=flags(2))[0].code == 9
    assert alone(job, 6, script, env=flags(2))[1] == [2, 3, 4, 5]
    weights, taken, _ = alone(job, 8, script)
    assert taken == [6, 7]
    assert_same([weights], expected)


@pytest.mark.parametrize("is_url", [False, *long(True)])
def test_a_kill_right_after_a_rollback_leaves_its_checkpoints_protected(is_url):
    place = f"file://{Path.cwd()}/run" if is_url else "run"
    alone(job, 6, {"directory": place})
    assert run_ranks(1, killed_before_saving, {"directory": place, "resume_from": checkpoint(4, place)})[0].code == 9
    assert alone(job, 8, {"directory": place, "keep": 1})[1] == [4, 5, 6, 7]
    assert steps_in() == [2, 4, 8]


@pytest.mark.slow
def test_an_elastic_rollback_reaches_the_disk_of_each_machine():
    def on_own_disk(*args):
        os.chdir(f"machine-{os.environ['RANK']}")
        return job(*args)[1]

    alone(job, 4, {"directory": "machine-0/run"})
    alone(job, 8, {"directory": "machine-1/run"})
    elastic = {"DTF_ELASTIC": "1", "LOCAL_RANK": "0"}
    assert on_ranks(2, on_own_disk, 4, env={**elastic, **flags(2)})[0] == [2, 3]
    assert steps_in("machine-1/run", "rolled-back-step-") == [4, 6, 8]
    assert on_ranks(2, on_own_disk, 10, env=elastic)[0] == list(range(4, 10))


def as_script(name):
    sys.modules["__main__"].__file__ = commands.script(f"# {name}", name)


def test_a_plain_loop_rolls_back_to_the_checkpoint_of_another_script():
    def loop(script, lr):
        as_script(script)
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=lr)
        checkpointer = dtf.Checkpointer(model, optimizer, directory="run", every=2)
        with checkpointer:
            for step in range(first := checkpointer.resume(), 4):
                model(torch.ones(1)).sum().backward()
                optimizer.step()
                checkpointer.after_step(step + 1)
        return first

    alone(loop, "first.py", 0.1)
    assert "was started by" in run_ranks(1, loop, "second.py", 0.01)[0].error
    assert alone(loop, "second.py", 0.01, env=flags(2)) == 2


@pytest.mark.slow
def test_jax_rolls_back_only_once_it_has_accepted_the_checkpoint():
    def loop(script, steps):
        import dtf.jax

        as_script(script)
        run, taken = dtf.jax.Run(None, {"count": 0}, steps=steps, directory="run", checkpoint_every=2), []
        for step in run:
            run.state = {"count": run.state["count"] + 1}
            taken.append(step.number)
        return taken

    alone(loop, "first.py", 6)
    assert "no step left" in run_ranks(1, loop, "first.py", 3, env=flags(4))[0].error
    assert steps_in() == [2, 4, 6]
    assert alone(loop, "second.py", 5, env=flags(4)) == [4]
    assert steps_in() == [2, 4, 5]


@pytest.mark.slow
def test_a_branch_by_the_launcher_does_not_roll_back_the_scripts_directory():
    alone(job, 4)
    text = "import torch, dtf; dtf.Checkpointer(torch.nn.Linear(1, 1), directory='run').resume()"
    done = commands.dtf("launch", "-n", 1, "--run-dir", "trial", "--resume-from", checkpoint(2), commands.script(text))
    assert done.returncode == 1 and "--resume-from would roll back" in done.stderr, done.stderr
    assert steps_in() == [2, 4]


SCRIPT = """
    import os, torch, dtf
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    for step in dtf.Run(torch.ones(8, 1), model, optimizer, steps=8, batch_size=2, checkpoint_every=2, keep=None):
        if "CRASH" in os.environ and step.number == 7 and not restarts:  # The save of step 6 has waited for step 4.
            os._exit(139)
        print(step.number, flush=True)
        step.forward_backward(lambda output, _: output.mean())
        optimizer.step()
"""


@pytest.mark.long
def test_a_restart_after_the_launchers_rollback_does_not_roll_back_again():
    launch = ["launch", "-n", 1, "--run-dir", "run", "--max-restarts", 1]
    assert commands.dtf(*launch, commands.script(SCRIPT)).returncode == 0
    rollback = ["--resume-from", checkpoint(2), "--fresh", "data", "script.py"]
    done = commands.dtf(*launch, *rollback, env={**os.environ, "CRASH": "1"})
    taken = list(map(int, done.stdout.split()))
    assert done.returncode == 0 and taken[:5] == [2, 3, 4, 5, 6] and min(taken[5:]) >= 4, done.stderr
    assert (steps_in(), steps_in(prefix="rolled-back-step-")) == ([2, 4, 6, 8], [4, 6, 8])
    (origin,) = json.loads(Path(checkpoint(8), "manifest.json").read_text())["state"]["origins"]
    assert (origin["step"], origin["fresh"]) == (2, ["data"])


def test_a_snapshot_counts_as_having_gone_on_only_if_it_is_from_after_the_rollback():
    def crash_after_snapshot(steps, resume_from):
        model, taken = mlp(), []
        optimizer = torch.optim.SGD(model.parameters())
        options = {"steps": 9, "batch_size": 10, "checkpoint_every": 4, "directory": "run", "resume_from": resume_from}
        for step in (run := dtf.Run(points(), model, optimizer, **options)):
            if step.number == steps:
                run._loop.save("memory", wait=True)
                break
            taken.append(step.number)
            step.forward_backward(lambda output, _: output.mean())
            optimizer.step()
        return taken

    Path("memory").mkdir()
    env = {"DTF_SNAPSHOTS": str(Path("memory").absolute())}
    assert alone(crash_after_snapshot, 7, None, env=env) == list(range(7))
    assert alone(crash_after_snapshot, 6, checkpoint(4), env=env) == [4, 5]
    assert alone(crash_after_snapshot, 7, checkpoint(4), env=env) == [6]


@pytest.mark.parametrize(("mode", "best"), [("min", 3), *long(("max", 7))])
@pytest.mark.slow
def test_the_best_checkpoint_is_saved_and_kept_across_a_resume(mode, best):
    scores = {0: (3.0, 3.0), 2: (4.0, 0.0), 4: (float("nan"), 0.0), 6: (0.0, 8.0), 8: (1.0, 3.0)}
    options = {"keep": 1, "keep_best": ("score", mode)}
    on_ranks(2, job, 6, options, 0.02, "data", scores)
    for _, _, path in on_ranks(2, job, 10, options, 0.02, "data", scores):
        assert Path(path) == Path(checkpoint(best)).absolute()
    assert steps_in() == [best, 10]


def test_the_storage_keeps_the_newest_and_the_best_that_was_written():
    for seed in range(10):
        draw, keep = random.Random(seed), 1 + seed % 3
        (folder := Path(str(seed), "checkpoints").absolute()).mkdir(parents=True)
        storage, written, best = LocalStorage(folder, keep), [], []
        for step in range(1, 12):
            is_record, is_written = draw.random() < 0.3, draw.random() < 0.7
            if is_record:
                storage.best_steps.append(step)
            if is_written:
                save(storage, step, "weights")
                written.append(step)
                best = [step] if is_record else best
            assert storage.steps() == sorted({*written[-keep:], *best})
