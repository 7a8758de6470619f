"""A run that is broken off and started again ends where an unbroken one does."""

import os
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import dtf
from tests.lab.models import assert_same, metrics, mlp, noisy_net, points, train
from tests.lab.ranks import alone, on_ranks, run_ranks
from tests.train.test_equivalence import SMALL_BUCKETS, Augmented


class Aggregator:
    def __init__(self):
        self.total = torch.zeros(())

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def job(directory, at_step=None, action=None, **options):
    model = dtf.DistributedModel(noisy_net(), SMALL_BUCKETS)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 8, 9], 0.5)
    options = {"epochs": 3, "batch_size": 16, "micro_batch_size": 4, "checkpoint_every": 3, **options}
    run = dtf.Run(Augmented(), model, optimizer, scheduler, directory=directory, **options)
    average = torch.optim.swa_utils.AveragedModel(model)
    run.state.update(tally=Aggregator(), average=average, notes={"steps": []})
    numbers = []
    for step in run:
        for x, y in step:
            step.backward(F.cross_entropy(model(x), y))
            run.state["tally"].total += x.sum()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        average.update_parameters(model)
        run.state["notes"]["steps"].append(step.number)
        numbers.append(step.number)
        if step.number == at_step:
            action(run)
    state = {"model": model.state_dict(), "average": average.state_dict(), "after": torch.rand(3)}
    return state, numbers, run.state["tally"].total, run.state["notes"]["steps"]


def kill(run):
    run._manager.wait()
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.slow
def test_a_killed_run_ends_bit_identical(workers):
    unbroken = on_ranks(3, job, "unbroken")
    assert {end.code for end in run_ranks(3, lambda: job("broken", 7, kill, num_workers=workers))} == {-9}
    resumed = on_ranks(3, lambda: job("broken", num_workers=workers))
    assert_same([state for state, *_ in resumed], unbroken[0][0], tolerance=0)
    assert resumed[0][1] == list(range(6, 12))
    assert [tally for _, _, tally, _ in resumed] == [tally for _, _, tally, _ in unbroken]
    assert len({tally.item() for _, _, tally, _ in resumed}) == 3
    assert resumed[2][3] == list(range(12))
    assert [(r["step"], r["loss"]) for r in metrics("broken")] == [(r["step"], r["loss"]) for r in metrics("unbroken")]


@pytest.mark.slow
def test_resuming_on_other_numbers_of_ranks():
    on_ranks(3, job, "run", 1, dtf.Run.stop)
    alone(job, "run", 6, dtf.Run.stop)
    ends = run_ranks(2, job, "run")
    assert ends[0].value[1] == list(range(7, 12))
    assert "Resuming" in ends[0].stderr
    assert_same([end.value[0] for end in ends], alone(job, "unbroken")[0])


def test_stop_on_one_rank_ends_all_at_that_step_and_saves_it():
    def stop_on_last_rank(run):
        if dtf.init().rank == 2:
            run.stop()

    assert [numbers for _, numbers, *_ in on_ranks(3, job, "run", 4, stop_on_last_rank)] == [[0, 1, 2, 3, 4]] * 3
    assert Path("run/checkpoints/step-00000005/manifest.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_at_one_rank_and_its_workers_saves_all_and_exits(number):
    def preempt(_):
        if dtf.init().rank == 1:
            for pid in [child.pid for child in torch.multiprocessing.active_children()] + [os.getpid()]:
                os.kill(pid, number)

    ends = run_ranks(2, lambda: job("run", 4, preempt, num_workers=1))
    assert [(end.code, end.value) for end in ends] == [(128 + number, None)] * 2
    resumed = on_ranks(2, job, "run")
    assert resumed[0][1] == list(range(5, 12))
    assert_same([state for state, *_ in resumed], on_ranks(2, job, "unbroken")[0][0], tolerance=0)


def test_channels_last_with_a_fused_optimizer():
    def conv(directory, steps, late):
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten(), torch.nn.Linear(16, 3))
        model = dtf.DistributedModel(net if late else net.to(memory_format=torch.channels_last))
        model.to(memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, fused=True)
        dataset = torch.utils.data.TensorDataset(torch.randn(32, 3, 4, 4), torch.randint(3, (32,)))
        return train(
            dtf.Run(dataset, model, optimizer, steps=steps, batch_size=8, directory=directory), model, optimizer
        )

    on_ranks(2, conv, "run", 3, True)
    assert_same(on_ranks(2, conv, "run", 6, True), alone(conv, "unbroken", 6, False))


def test_processes_forked_inside_the_loop_can_be_terminated():
    def job():
        codes = []
        for _ in simple(steps=20)[0]:
            child = torch.multiprocessing.get_context("fork").Process(target=signal.pause, daemon=True)
            child.start()
            child.terminate()
            child.join(20)
            codes.append(child.exitcode)
            child.kill()
        return set(codes)

    assert alone(job) == {-signal.SIGTERM}


def simple(**options):
    model = dtf.DistributedModel(mlp())
    optimizer = torch.optim.AdamW(model.parameters())
    dataset = points(options.pop("count", 50))
    return dtf.Run(dataset, model, optimizer, **{"steps": 4, "batch_size": 8, **options}), model, optimizer


def test_break_leaves_without_saving_and_the_run_can_go_on():
    def with_break():
        run, model, optimizer = simple(directory="run")
        for step in run:
            step.forward_backward(lambda output, batch: F.cross_entropy(output, batch[1]))
            optimizer.step()
            optimizer.zero_grad()
            step.log(rank=dtf.init().rank)
            if step.number == 1:
                break
        dtf.barrier()
        on_disk = list(Path("run/checkpoints").iterdir()), [record["rank"] for record in metrics("run")]
        return on_disk, train(run, model, optimizer)

    on_disk, state = on_ranks(2, with_break)[0]
    assert on_disk == ([], [0.5, 0.5])
    assert_same([state], alone(lambda: train(*simple())))
    assert [record["step"] for record in metrics("run")] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "seed 0 (now 1)"),
        ({"batch_size": 4}, "batch_size 8 (now 4)"),
        ({"count": 40}, "length 50 (now 40)"),
    ],
)
@pytest.mark.slow
def test_other_settings_are_an_error_unless_allowed(change, named):
    alone(lambda: train(*simple(directory="run")))
    for end in run_ranks(2, lambda: train(*simple(directory="run", steps=6, **change))):
        assert named in end.error
        assert "allow_changes=True" in end.error
    alone(lambda: train(*simple(directory="run", steps=6, allow_changes=True, **change)))
    assert len(metrics("run")) == 6


def test_a_new_batch_size_neither_repeats_nor_skips_a_sample():
    def seen(batch_size, stop_at):
        model = mlp()
        options = {"epochs": 1, "batch_size": batch_size, "directory": "run", "allow_changes": True}
        run = dtf.Run(list(range(50)), model, torch.optim.SGD(model.parameters()), **options)
        samples = []
        for step in run:
            samples += [sample for batch in step for sample in batch.tolist()]
            if step.number == stop_at:
                run.stop()
        return samples

    parts = on_ranks(2, seen, 8, 2) + on_ranks(3, seen, 7, None)
    assert sorted(sample for part in parts for sample in part) == list(range(50))


def test_a_second_run_in_a_script_gets_its_own_directory():
    def two_runs():
        runs = [simple(steps=steps) for steps in (2, 3)]
        for run in runs:
            train(*run)
        return [run.directory for run, _, _ in runs]

    directories, others = on_ranks(2, two_runs)
    assert directories == others
    assert [len(metrics(directory)) for directory in directories] == [2, 3]
    assert all(directory.parent.name == "runs" for directory in directories)
    assert "Starting a new run" in (directories[0] / "logs" / "rank-0.log").read_text()
