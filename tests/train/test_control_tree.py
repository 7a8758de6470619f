"""Training with relays in the control plane. With a fan-out of 1, each rank is the only child of the one before."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch

import dtf
from dtf.metrics import history as history_module
from dtf.rpc.relays import FAN_OUT
from tests.lab import layouts
from tests.lab.commands import wait_until, with_programs
from tests.lab.models import assert_same, in_order, metrics, mlp, plain_training, points, train
from tests.lab.ranks import alone, on_ranks, run_ranks
from tests.lab.training import TRAIN, assert_trained
from tests.train.test_equivalence import set_up
from tests.train.test_resume import job

CHAIN = {FAN_OUT: "1"}


def test_it_matches_plain_pytorch():
    options = {"epochs": 2, "batch_size": 16, "micro_batch_size": 3, "shuffle": False, "clip_norm": 0.3}
    states = on_ranks(4, lambda: train(*set_up(mlp(), points(), directory="run", **options)), env=CHAIN)
    expected, losses = alone(lambda: plain_training(mlp(), in_order(points(), 16, 2), clip_norm=0.3))
    assert_same(states, expected)
    assert [record["loss"] for record in metrics("run")] == pytest.approx(losses, abs=1e-10)


@pytest.mark.long
def test_a_relay_can_serve_several_stages():
    for result in on_ranks(4, lambda: layouts.train("gpt", {"pipeline": 2, "sharded": 2}), env=CHAIN):
        torch.testing.assert_close(dict(result["state"]), dict(layouts.reference("gpt")["state"]), rtol=0, atol=1e-9)


def test_a_plain_loop_with_a_layer_that_one_rank_uses_and_a_history():
    def loop():
        rank, model = dtf.init().rank, dtf.DistributedModel(torch.nn.Linear(2, 1))
        weight, bias = model.parameters()
        with dtf.History("run") as history:
            for step in range(3):
                model.zero_grad()
                (weight.sum() + (bias.sum() if rank == 3 else 0)).backward()
                history.log(step, rank=rank, **({"last": step} if rank == 3 else {}))
        gradient = bias.grad.item()
        bias.requires_grad_(rank != 2)
        with pytest.raises(dtf.DtfError, match=r"ranks 0, 1, 3 are training set \w+; rank 2 is training set"):
            model(torch.ones(2)).sum().backward()
        return gradient

    assert on_ranks(4, loop, env=CHAIN) == [0.25] * 4
    found = [(record["rank"], record["last"], record["_spread"]["rank"]) for record in metrics("run")]
    assert found == [(1.5, step, [0, 3, 1.11803]) for step in range(3)]


def test_a_relay_that_ends_first_passes_on_the_values_that_come_before_rank_0_ends():
    def loop():
        rank, history_module._CLOSE_TIMEOUT_S = dtf.init().rank, 0.3
        with dtf.History("run") as history:
            dtf.barrier()
            history.log(0, rank=rank)
            if rank == 0:
                wait_until(Path("closed by 2").exists)
            elif rank == 2:
                time.sleep(0.8)
        Path(f"closed by {rank}").touch()

    on_ranks(3, loop, env=CHAIN)
    assert [record["rank"] for record in metrics("run")] == [1]


@pytest.mark.slow
def test_a_stop_or_a_signal_at_the_deepest_rank_ends_the_running_step():
    def stop(run):
        if dtf.init().rank == 3:
            run.stop()

    def preempt(_):
        if dtf.init().rank == 3:
            os.kill(os.getpid(), signal.SIGTERM)

    assert [numbers for _, numbers, *_ in on_ranks(4, job, "stopped", 1, stop, env=CHAIN)] == [[0, 1]] * 4
    assert [end.code for end in run_ranks(4, job, "signalled", 1, preempt, env=CHAIN)] == [128 + signal.SIGTERM] * 4
    for name in ("stopped", "signalled"):
        assert Path(name, "checkpoints/step-00000002/manifest.json").exists()
        assert [record["step"] for record in metrics(name)] == [0, 1]


@pytest.mark.long
def test_a_relay_that_fails_in_a_step_is_named():
    def fail(_):
        if dtf.init().rank == 2:
            raise ValueError("its own error")

    errors = [end.error for end in run_ranks(4, job, "run", 1, fail, env=CHAIN)]
    assert errors.pop(2) == "ValueError: its own error"
    assert all("lost contact with rank 2, " in error for error in errors), errors


@pytest.mark.long
def test_a_relay_serves_another_host(cluster):
    done = cluster[0].run("srun", "-N3", "-n4", *TRAIN, env=with_programs(**CHAIN))
    assert_trained(done, ["alpha", "alpha", "beta", "gamma"])
