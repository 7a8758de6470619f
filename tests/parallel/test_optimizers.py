"""Optimizers, closures and clipping that look at more than one value at a time."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader

import dtf
from tests.lab.marks import long
from tests.lab.models import assert_same, in_order, mlp, points
from tests.lab.optimizers import MyMuon, Normalised, Scion, Shortcut, Trusting
from tests.lab.ranks import alone, on_ranks, run_ranks

ELEMENTWISE = [MyMuon, torch.optim.RMSprop, torch.optim.Adagrad, torch.optim.NAdam, torch.optim.Adadelta]
BY_TENSOR = [Scion, Shortcut, Trusting, torch.optim.Adafactor]
REFUSED = {
    "sharded": [Shortcut, torch.optim.Adafactor, torch.optim.LBFGS],
    "tensor": [*BY_TENSOR, Normalised, torch.optim.LBFGS],
    "pipeline": [Normalised, torch.optim.LBFGS],
}


def train(parallelism, make_optimizer, before_step=lambda model: None):
    model = dtf.DistributedModel(mlp(), parallelism) if parallelism else mlp()
    optimizer = make_optimizer(model.parameters())
    run = parallelism and dtf.Run(points(24), model, optimizer, steps=3, batch_size=8, shuffle=False)
    for step in run or in_order(points(24), 8):
        if run:
            step.forward_backward(lambda output, batch: F.cross_entropy(output, batch[1]))
        else:
            F.cross_entropy(model(step[0]), step[1]).backward()
        before_step(model)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.long
@pytest.mark.parametrize("parallelism", REFUSED)
def test_an_optimizer_is_judged_by_what_it_does(parallelism):
    def job():
        for kind in [*ELEMENTWISE, *BY_TENSOR, Normalised, torch.optim.LBFGS]:
            if kind in REFUSED[parallelism]:
                model = dtf.DistributedModel(mlp(), parallelism)
                with pytest.raises(dtf.DtfError, match=f"{kind.__name__} needs whole matrices"):
                    dtf.Run(points(), model, kind(model.parameters()), steps=1, batch_size=8)
            else:
                assert_same([train(parallelism, kind)], train(None, kind), 1e-9)

    on_ranks(2, job)


@pytest.mark.slow
@pytest.mark.parametrize("parallelism", ["sharded", "pipeline"])
def test_torchs_muon_passes_though_it_rounds_to_bf16(parallelism):
    def muon(parameters, ns_steps=1):
        """Further iterations would amplify that rounding, in gradients of such a low rank."""
        return torch.optim.Muon([p for p in parameters if p.dim() == 2], lr=0.02, ns_steps=ns_steps)

    def job():
        model = dtf.DistributedModel(mlp(), parallelism)
        model.attach(muon(model.parameters(), 5))
        return train(parallelism, muon)

    assert_same(on_ranks(2, job), alone(train, None, muon), 5e-4)


def test_a_warm_up_from_zero_hides_nothing():
    assert "whole matrices" in run_ranks(2, train, "tensor", functools.partial(Scion, lr=0.0))[0].error


def test_a_parameter_outside_the_model_is_refused():
    def job():
        model, temperature = dtf.DistributedModel(mlp()), nn.Parameter(torch.ones(()))
        optimizer = torch.optim.SGD([*model.parameters(), temperature])
        (model(torch.ones(1, 6)) * temperature).sum().backward()
        optimizer.step()

    assert "in no DistributedModel" in run_ranks(2, job)[0].error


def lbfgs(model):
    return torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")


def fit_with_closures(model, batches, report=lambda loss: loss):
    optimizer = lbfgs(model)
    for x, y in batches:

        def closure(x=x, y=y):
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), y)).backward()
            return report(loss)

        optimizer.step(closure)
    return model.state_dict()


@pytest.mark.parametrize("loop", ["plain", "run", *long("global already")])
def test_a_closure_gives_the_loss_of_the_whole_batch(loop):
    def job():
        model = dtf.DistributedModel(mlp())
        loader = model.shard(DataLoader(points(16), batch_size=7))
        if loop == "plain":
            return fit_with_closures(model, loader)
        if loop == "global already":
            return fit_with_closures(
                model,
                loader,
                lambda loss: dtf.all_reduce(loss.item() * loader.samples) / dtf.all_reduce(loader.samples),
            )
        optimizer = lbfgs(model)
        for step in dtf.Run(points(16), model, optimizer, epochs=1, batch_size=7, micro_batch_size=2, shuffle=False):

            def closure(step=step, loss=None):
                optimizer.zero_grad()
                for x, y in step:
                    step.backward(loss := F.cross_entropy(model(x), y))
                return loss

            optimizer.step(closure=closure)
        return model.state_dict()

    assert_same(on_ranks(3, job), alone(lambda: fit_with_closures(mlp(), in_order(points(16), 7))), 1e-7)


@pytest.mark.parametrize("parallelism", ["tensor", "pipeline", *long("sharded")])
@pytest.mark.slow
def test_torchs_clipping_uses_the_whole_norm(parallelism):
    settings = functools.partial(torch.optim.SGD, lr=0.5), lambda model: clip_grad_norm_(model.parameters(), 0.05)
    assert_same(on_ranks(2, train, parallelism, *settings), alone(train, None, *settings))


def test_clipping_by_hand_by_a_part_of_the_norm_is_refused():
    def by_hand(model):
        norm = torch.cat([p.grad.flatten() for p in model.parameters()]).norm()
        for parameter in model.parameters():
            parameter.grad *= 0.05 / norm

    assert "different factors" in run_ranks(2, train, "pipeline", torch.optim.SGD, by_hand)[0].error


def test_other_changes_to_the_gradients_are_allowed():
    def change(model):
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
        for parameter in model.parameters():
            parameter.grad *= 3

    assert_same(on_ranks(2, train, "pipeline", torch.optim.SGD, change), alone(train, None, torch.optim.SGD, change))


def test_an_optimizer_that_cannot_be_checked_must_be_vouched_for():
    class Fussy(MyMuon):
        def step(self, *, loss):
            super().step()

    def job():
        model = dtf.DistributedModel(mlp(), "tensor")
        with pytest.raises(dtf.DtfError, match=r"cannot check.*is_elementwise"):
            model.attach(optimizer := Fussy(model.parameters()))
        optimizer.is_elementwise = True
        model.attach(optimizer)

    on_ranks(2, job)
