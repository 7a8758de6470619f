"""Mistakes that would silently train the wrong model are errors that say what to do."""

import pytest
import torch
from torch.utils.data import DataLoader

import dtf
from tests.lab.models import mlp, points
from tests.lab.ranks import alone, run_ranks
from tests.train.test_equivalence import set_up


def leaves_early(step, model, optimizer):
    for x, _ in step:
        step.backward(model(x).mean())
        break


def leaves_early_and_steps(step, model, optimizer):
    leaves_early(step, model, optimizer)
    optimizer.step()


def calls_backward_itself(step, model, optimizer):
    for x, _ in step:
        model(x).mean().backward()


def clears_inside(step, model, optimizer):
    for x, _ in step:
        optimizer.zero_grad()
        step.backward(model(x).mean())


def clips_inside(step, model, optimizer):
    for x, _ in step:
        step.backward(model(x).mean())
        model.clip_grad_norm_(1.0)


def backward_after_the_loop(step, model, optimizer):
    for x, _ in step:
        loss = model(x).mean()
    step.backward(loss)


def unreduced_loss(step, model, optimizer):
    for x, _ in step:
        step.backward(model(x))


def two_weights(step, model, optimizer):
    for x, _ in step:
        step.backward(model(x).mean(), 3)
        step.backward(model(x).mean(), 4)


def negative_weight(step, model, optimizer):
    for x, _ in step:
        step.backward(model(x).mean(), -1)


def thaws_inside(step, model, optimizer):
    model.module[0].requires_grad_(False)
    for x, _ in step:
        model.requires_grad_(True)
        step.backward(model(x).mean())


def second_loss_only_later(step, model, optimizer):
    for x, _ in step:
        for _ in range(1 + step.number):
            step.backward(model(x).mean())


def one_rank_skips(step, model, optimizer):
    if dtf.init().rank == 0:
        step.forward_backward(lambda output, _: output.mean())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (leaves_early, "was left early"),
        (leaves_early_and_steps, "before the inner loop had run to its end"),
        (calls_backward_itself, "step.backward(loss) in place of loss.backward()"),
        (clears_inside, "Move zero_grad() out"),
        (clips_inside, "clip with Run(clip_norm=...)"),
        (backward_after_the_loop, "belongs inside"),
        (unreduced_loss, "not shape [2, 3]"),
        (two_weights, "different weights"),
        (negative_weight, "0 or more"),
        (thaws_inside, "thawed after its step had begun"),
        (second_loss_only_later, "overlap=False"),
        (one_rank_skips, "rank 1 is in the end of step 0"),
    ],
)
def test_in_the_loop(body, message):
    def job():
        run, model, optimizer = set_up(mlp(), points(), steps=3, batch_size=8, micro_batch_size=2)
        for step in run:
            body(step, model, optimizer)

    assert all(message in end.error for end in run_ranks(2, job))


def test_in_the_arguments():
    def job():
        stray = torch.optim.SGD([torch.nn.Parameter(torch.zeros(7))])
        cases = [
            ({"epochs": 1}, "either steps= or epochs="),
            ({"batch_size": 0}, "batch_size must be a whole number of at least 1"),
            ({"batch_size": None}, "batch_size must be"),
            ({"micro_batch_size": 2.5}, "micro_batch_size must be"),
            ({"keep": 0}, "keep must be"),
            ({"clip_norm": 0}, "clip_norm must be above 0"),
            ({"dataset": []}, "is empty"),
            ({"dataset": DataLoader(points())}, "not a DataLoader"),
            ({"dataset": "train.txt"}, "not a data set"),
            ({"optimizer": stray}, r"shape \[7\] that is in none of the run's models"),
            ({"optimizer": "adam"}, "optimizer must be a torch Optimizer or a list of them, not a str"),
            ({"state": {"best": 1.0}}, "keep it in a dict"),
            ({"state": {"notes": {"a": object()}}}, "state/notes/a is a object"),
        ]
        for change, message in cases:
            model = dtf.DistributedModel(mlp())
            given = {"dataset": points(), "model": model, "optimizer": torch.optim.SGD(model.parameters())}
            with pytest.raises(dtf.DtfError, match=message):
                next(iter(dtf.Run(**{**given, "steps": 1, "batch_size": 4, **change})))

    alone(job)


def test_a_data_set_that_was_sharded_by_hand():
    for end in run_ranks(2, lambda: list(set_up(mlp(), points(20 + dtf.init().rank), steps=1, batch_size=4)[0])):
        assert "with the whole data set" in end.error


@pytest.mark.parametrize("steps_optimizer", [False, True])
def test_a_script_that_never_steps_is_warned(steps_optimizer):
    def job():
        model = dtf.DistributedModel(mlp())
        optimizer = torch.optim.SGD(model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        for step in dtf.Run(points(), model, optimizer, scheduler, steps=25, batch_size=4):
            step.forward_backward(lambda output, _: output.mean())
            if steps_optimizer:
                optimizer.step()

    (end,) = run_ranks(1, job)
    assert end.stderr.count("never called optimizer.step()") == (not steps_optimizer)
    assert end.stderr.count("never called scheduler.step()") == 1
