import math
import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import dtf
from dtf.metrics.columns import EVENT
from tests.lab.models import metrics, mlp, points
from tests.lab.ranks import alone, on_ranks, run_ranks
from tests.train.test_equivalence import set_up


def test_any_value_gives_valid_json_averaged_over_ranks():
    def job():
        rank = dtf.init().rank
        changing = torch.tensor([float(rank)], requires_grad=True)
        with dtf.History("run") as history:
            history.log(0, tensor=changing, numpy=np.float32(rank), nan=math.nan, text='a"\n', none=None)
            changing.data += 100
            history.log(0, infinite=torch.tensor(math.inf), array=np.array([1, math.nan]), path=Path("p"), flag=True)
            history.log(5, **{f"only_{rank}": rank}, step=99)

    on_ranks(2, job)
    own = ("seconds", "memory_bytes", "_spread")
    first, second = ({key: value for key, value in record.items() if key not in own} for record in metrics("run"))
    assert first == {
        "step": 0,
        "tensor": 0.5,
        "numpy": 0.5,
        "nan": None,
        "text": 'a"\n',
        "none": None,
        "infinite": None,
        "array": [1, None],
        "path": "p",
        "flag": True,
        "version": 1,
    }
    assert second == {"step": 5, "only_0": 0, "only_1": 1}


def checkpointed_loop(steps, *, loggers=(0, 1), is_killed=False):
    rank = dtf.init().rank
    checkpointer = dtf.Checkpointer(mlp(), directory="run", every=1)
    with dtf.History("run", steps=3) as history:
        log = history.log if rank in loggers else lambda *_, **__: None
        for step in range(checkpointer.resume(), steps):
            log(step, loss=step + rank)
            checkpointer.save(step + 1)
            log(step, late=step)
        checkpointer.wait()
        if is_killed:
            os._exit(9)
        return rank == 0 and (list(history), history.summary())


@pytest.mark.parametrize(("size", "loggers", "mean_rank"), [(1, [0], 0), (2, [0, 1], 0.5), (2, [0], 0)])
def test_a_kill_loses_no_step_that_a_checkpoint_holds(size, loggers, mean_rank):
    run_ranks(size, partial(checkpointed_loop, 2, loggers=loggers, is_killed=True))
    on_ranks(size, partial(checkpointed_loop, 3, loggers=loggers))
    assert [(record["step"], record["loss"]) for record in metrics("run")] == [
        (step, step + mean_rank) for step in range(3)
    ]
    assert [record["step"] for record in metrics("run") if EVENT in record] == [2] and metrics("run")[0]["version"] == 1


def test_a_kill_long_after_a_checkpoint_loses_no_step_that_rank_0_logged_alone():
    def job():
        rank = dtf.init().rank
        checkpointer, history = dtf.Checkpointer(mlp(), directory="run"), dtf.History("run")
        for step in range(310):
            if rank == 0:
                history.log(step, loss=1.0)
            if step == 299:
                checkpointer.save(300)
        checkpointer.wait()
        os._exit(9)

    run_ranks(2, job)
    assert [record["step"] for record in metrics("run")][:300] == list(range(300))


def test_a_summary_has_every_name_however_many():
    with dtf.History("run") as history:
        for step in range(1030):
            history.log(step, **{f"layer_{number}": 1 for number in range(1100 if step == 0 else 0)}, loss=step)
    summary = dtf.History.open("run").summary()
    assert summary["layer_1099"]["mean"] == 1 and summary["loss"]["mean"] == 514.5


def test_a_history_tells_its_last_step_and_whether_it_is_closed():
    with dtf.History("run") as history:
        assert history.last_step is None
        history.log(3, loss=1.0)
        assert history.last_step == 3 and not history.closed
    assert history.closed


def test_a_step_stays_open_after_its_checkpoint():
    records, summary = alone(checkpointed_loop, 3)
    for found in (records, metrics("run")):
        assert [(record["step"], record["loss"], record["late"]) for record in found] == [
            (step,) * 3 for step in range(3)
        ]
    assert summary["loss"]["mean"] == summary["late"]["mean"] == 1


def test_rank_0_may_log_alone():
    def job():
        with dtf.History("run") if dtf.init() else None as history:
            for step in range(300 if dtf.init().rank == 0 else 0):
                history.log(step, loss=1.0)
            dtf.barrier()

    on_ranks(2, job)
    assert len(metrics("run")) == 300


def test_steps_taken_again_replace_their_records_and_a_torn_line():
    def job(steps, value):
        with dtf.History("run") as history:
            for step in steps:
                history.log(step, loss=value)
        return [(record["step"], record["loss"]) for record in history]

    alone(job, range(4), 1)
    assert alone(job, [2], 2) == [(0, 1), (1, 1), (2, 2)]
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "lo')
    alone(job, [3], 3)
    assert [record["loss"] for record in metrics("run")] == [1, 1, 2, 3]


@pytest.mark.parametrize("size", [1, 3])
def test_a_value_from_the_inner_loop_is_a_mean_over_samples(size):
    def job():
        run, _, _ = set_up(mlp(), points(11), steps=1, batch_size=11, micro_batch_size=4, directory="run")
        for step in run:
            for x, _ in step:
                step.log(mean=x.mean())
        return points(11)[:][0].mean().item()

    expected = on_ranks(size, job)[0]
    assert metrics("run")[0]["mean"] == pytest.approx(expected, abs=1e-12)


def test_off_a_terminal_progress_is_plain_lines_and_a_plot_from_rank_0():
    def job():
        from dtf.metrics import progress

        progress._LINE_EVERY_S = 0
        dtf.init()
        with dtf.History(steps=10) as history:
            for step in range(10):
                history.log(step, loss=1 / (step + 1), samples=4, **({"accuracy": 0.5} if step == 7 else {}))
                dtf.barrier()

    first, second = (end.stderr for end in run_ranks(2, job))
    line = next(line for line in first.splitlines() if "step 5/10" in line)
    assert "loss 0.2" in line and "samples/s" in line and line.endswith("left")
    assert "samples/s  accuracy 0.5\n" in first
    assert "\r" not in first and "\x1b" not in first
    assert any("\u2800" < character <= "\u28ff" for character in first)
    assert second == ""
