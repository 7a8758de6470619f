"""A resume keeps what the script changed in mid-run, and takes what the script gives differently at its start."""

import copy
import os
import shutil
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler as lr

import dtf
from tests.lab import layouts
from tests.lab.marks import long
from tests.lab.models import assert_same, in_order, mlp, points
from tests.lab.ranks import alone, on_ranks, run_ranks


def batch(number):
    return in_order(points(64), 8)[number]


def loss_at(model, number):
    x, y = batch(number)
    return F.cross_entropy(model(x), y)


class Script:
    """One script, which runs under `Run`, in a plain loop with a `Checkpointer`, or in plain PyTorch."""

    def __init__(self, build=mlp, optimizer=None, scheduler=None, change=None, every=1):
        self.build, self.every = build, every
        self.make_optimizer = optimizer or (lambda model: torch.optim.Adam(model.parameters(), 0.02))
        self.make_scheduler = scheduler or (lambda optimizer: None)
        self.change = change or (lambda job, number: None)

    def start(self, wrap=lambda net: net):
        self.net = self.build()
        self.model = wrap(self.net)
        self.optimizer = self.make_optimizer(self.net)
        self.scheduler = self.make_scheduler(self.optimizer)
        self.rates = []

    def update(self, number):
        self.rates.append([float(group["lr"]) for group in self.optimizer.param_groups])
        if number % self.every == self.every - 1:
            self.optimizer.step()
            self.optimizer.zero_grad()
            if self.scheduler:
                self.scheduler.step(*[1.0] * isinstance(self.scheduler, lr.ReduceLROnPlateau))

    def plainly(self, numbers=range(8)):
        if numbers.start == 0:
            self.start()
        for number in numbers:
            self.change(self, number)
            loss_at(self.model, number).backward()
            self.update(number)
        return self.model.state_dict()

    def run(self, steps, directory="run", *, is_fresh=True, **options):
        if is_fresh:
            self.start(dtf.DistributedModel)
        options = {"steps": steps, "batch_size": 8, "shuffle": False, "directory": directory, **options}
        self.loop = dtf.Run(points(64), self.model, self.optimizer, self.scheduler, trackers=[], **options)
        for step in self.loop:
            self.change(self, step.number)
            step.forward_backward(lambda output, batch: F.cross_entropy(output, batch[1]))
            self.update(step.number)
        return self.model.state_dict()

    def plain_loop(self, steps, directory="run", **options):
        self.start(dtf.DistributedModel)
        world = dtf.init()
        self.loop = dtf.Checkpointer(
            self.model, self.optimizer, self.scheduler, directory=directory, every=steps, **options
        )
        with self.loop:
            for number in range(self.loop.resume(), steps):
                self.change(self, number)
                x, y = (part.chunk(world.size)[world.rank] for part in batch(number))
                with self.model.no_sync() if number % self.every < self.every - 1 else nullcontext():
                    F.cross_entropy(self.model(x), y).backward()
                self.update(number)
                self.loop.after_step(number + 1)
        return self.model.state_dict()


both_loops = pytest.mark.parametrize("loop", [Script.run, *long(Script.plain_loop)])


def adam(rate=0.02, **options):
    return lambda model: torch.optim.Adam(model.parameters(), rate, **options)


def warm_up(total):
    def make(optimizer):
        from transformers import optimization

        return optimization.get_linear_schedule_with_warmup(optimizer, 2, total)

    return make


def sequence(milestone, total):
    return lambda o: lr.SequentialLR(o, [lr.LinearLR(o, 0.1, 1, 2), lr.CosineAnnealingLR(o, total)], [milestone])


def chain(gamma):
    return lambda o: lr.ChainedScheduler([lr.ConstantLR(o, 0.5, 6), lr.ExponentialLR(o, gamma)])


def drop_at(milestone):
    return lambda optimizer: lr.LambdaLR(optimizer, lambda step: 0.1 if step >= milestone else 1)


def schedule_edits():
    return {
        "rate": ({}, {"optimizer": adam(0.002)}),
        "tensor rate": ({"optimizer": adam(torch.tensor(0.02))}, {"optimizer": adam(torch.tensor(0.002))}),
        "cosine": [{"scheduler": lambda o, total=total: lr.CosineAnnealingLR(o, total)} for total in (4, 8)],
        "base rate": [{"optimizer": adam(rate), "scheduler": lambda o: lr.StepLR(o, 3, 0.5)} for rate in (0.02, 0.01)],
        "warm-up": [{"scheduler": warm_up(total)} for total in (4, 8)],
        "lambda": [{"scheduler": drop_at(milestone)} for milestone in (4, 5)],
        "sequence": [{"scheduler": sequence(*numbers)} for numbers in ((2, 2), (3, 6))],
        "chain": [{"scheduler": chain(gamma)} for gamma in (0.5, 0.9)],
        "one cycle": [{"scheduler": lambda o, total=total: lr.OneCycleLR(o, 0.1, total)} for total in (4, 8)],
        "class": ({"scheduler": chain(0.5)}, {"scheduler": lambda o: lr.CosineAnnealingWarmRestarts(o, 3)}),
        "added": ({}, {"scheduler": chain(0.5)}),
        "removed": ({"scheduler": chain(0.5)}, {}),
        "plateau": [{"optimizer": adam(r), "scheduler": lambda o: lr.ReduceLROnPlateau(o, patience=1)} for r in (1, 2)],
    }


@pytest.mark.long
@both_loops
def test_a_changed_schedule_goes_on_at_its_own_rate_for_that_step(loop):
    def job():
        for name, (first, second) in schedule_edits().items():
            # In plain PyTorch: the first script's weights and moments, under the second's schedule from its step 4.
            before, expected = Script(**first), Script(**second)
            before.plainly(range(4))
            expected.plainly(range(4))
            expected.net.load_state_dict(before.net.state_dict())
            for ours, theirs in zip(expected.net.parameters(), before.net.parameters(), strict=True):
                expected.optimizer.state[ours] = before.optimizer.state[theirs]
            weights = expected.plainly(range(4, 8))
            loop(Script(**first), 4, name)
            loop(resumed := Script(**second), 6, name)
            assert resumed.rates == expected.rates[4:6], name
            assert_same([loop(Script(**second), 8, name)], weights)

    (end,) = run_ranks(1, job)
    assert end.code == 0, end.stderr
    for text in ("optimizer lr 0.02 (now 0.002)", "scheduler T_max 4 (now 8)", "another function in the scheduler"):
        assert text in end.stderr


def test_only_a_setting_that_is_given_differently_replaces_the_one_from_mid_run():
    def change(job, number):
        if number == 1:
            job.optimizer.param_groups[0].update(lr=0.5, eps=0.25)

    def job():
        seen = []
        for steps, rate, decay in ((2, 0.02, 0), (3, 0.02, 0.1), (4, 0.01, 0.1), (5, 0.01, 0.1), (6, 0.02, 0)):
            (script := Script(optimizer=adam(rate, weight_decay=decay), change=change)).run(steps)
            seen.append([script.optimizer.param_groups[0][key] for key in ("lr", "eps", "weight_decay")])
        return seen

    assert alone(job) == [[0.5, 0.25, 0], [0.5, 0.25, 0.1], [0.01, 0.25, 0.1], [0.01, 0.25, 0.1], [0.02, 0.25, 0]]


class Average:
    def __init__(self, decay):
        self.decay, self.updates = decay, 0

    def state_dict(self):
        return vars(self).copy()

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.slow
def test_settings_of_plateaus_other_optimizers_and_objects_in_state():
    def job():
        def plateau(patience):
            return Script(scheduler=lambda optimizer: lr.ReduceLROnPlateau(optimizer, patience=patience))

        plateau(10).run(4, "plateau")
        (script := plateau(3)).run(6, "plateau")
        assert script.rates == [[0.02], [0.002]]

        Script().run(4, "sgd")
        expected = Script()
        expected.plainly(range(4))
        expected.optimizer = torch.optim.SGD(expected.net.parameters(), 0.1, momentum=0.9)
        state = Script(optimizer=lambda net: torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)).run(8, "sgd")
        assert_same([state], expected.plainly(range(4, 8)))

        Script().run(4, "amsgrad")
        Script(optimizer=adam(amsgrad=True)).run(5, "amsgrad")

        first, second = Average(0.9), Average(0.99)
        Script(change=lambda *_: setattr(first, "updates", 7)).run(2, "average", state={"average": first})
        Script().run(3, "average", state={"average": second})
        assert vars(second) == {"decay": 0.99, "updates": 7}
        with pytest.raises(dtf.DtfError, match=r"has saved state\['average'\], while the script gives state\['ema'\]"):
            Script().run(4, "average", state={"ema": Average(0.99)})

        for steps, total in ((4, 4), (8, 8)):
            (script := Script()).start(dtf.DistributedModel)
            cosine = lr.CosineAnnealingLR(script.optimizer, total)
            script.optimizer.register_step_post_hook(lambda *_, cosine=cosine: cosine.step())
            script.run(steps, "in state", is_fresh=False, state={"cosine": cosine})
        assert script.rates[0] == [pytest.approx(0.01)]

    alone(job)


def frozen_body():
    net = mlp()
    net[0].requires_grad_(False)
    return net


def with_norm():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.LeakyReLU(0.1), nn.Linear(8, 3))


def at(step, action):
    return lambda job, number: action(job) if number == step else None


def trainable(net):
    return torch.optim.Adam([parameter for parameter in net.parameters() if parameter.requires_grad], 0.02)


def add_group(job):
    job.net[0].requires_grad_(True)
    job.optimizer.add_param_group({"params": job.net[0].parameters(), "lr": 0.005})


def add_scheduled_group(job):
    add_group(job)
    job.scheduler.base_lrs.append(0.005)
    job.scheduler.lr_lambdas.append(job.scheduler.lr_lambdas[0])


def extend_group(job):
    job.net[0].requires_grad_(True)
    job.optimizer.param_groups[0]["params"] += job.net[0].parameters()


def new_head(job):
    torch.manual_seed(5)
    job.net[4] = nn.Linear(16, 3)
    job.optimizer.add_param_group({"params": job.net[4].parameters()})


def add_if_missing(job, number):
    if number >= 2 and len(job.optimizer.param_groups) == 1:
        add_group(job)


def leave_and_return(job, number):
    if number == 2:
        job.optimizer.param_groups[0]["params"].pop(0)
    if number == 6:
        job.optimizer.param_groups[0]["params"].append(job.net[0].weight)


def two_groups(net):
    return torch.optim.Adam([{"params": net[0].parameters(), "lr": 0.1}, {"params": net[2:].parameters()}], 0.02)


def changes_in_mid_run():
    thawing = {"build": frozen_body, "optimizer": trainable}
    return {
        "thaw": Script(frozen_body, change=at(2, lambda job: job.net[0].requires_grad_(True))),
        "thaw always": Script(frozen_body, change=lambda job, number: job.net[0].requires_grad_(number >= 2)),
        "freeze": Script(change=at(2, lambda job: job.net[2].requires_grad_(False))),
        "add group": Script(**thawing, change=at(2, add_group)),
        "add if missing": Script(**thawing, change=add_if_missing),
        "scheduled group": Script(**thawing, scheduler=warm_up(8), change=at(2, add_scheduled_group)),
        "extend group": Script(**thawing, change=at(2, extend_group)),
        "shorten group": Script(change=at(2, lambda job: job.optimizer.param_groups[0]["params"].pop(0))),
        "return to group": Script(change=leave_and_return),
        "remove group": Script(optimizer=two_groups, change=at(2, lambda job: job.optimizer.param_groups.pop(0))),
        "new head": Script(change=at(2, new_head)),
        "eval": Script(with_norm, change=at(2, lambda job: job.net[1].eval())),
        "momentum": Script(with_norm, change=at(2, lambda job: setattr(job.net[1], "momentum", 0.5))),
        "slope": Script(with_norm, change=at(2, lambda job: setattr(job.net[2], "negative_slope", 0.5))),
        "swap always": Script(change=lambda job, number: number >= 2 and job.net.__setitem__(1, nn.GELU())),
        "accumulate": Script(every=4),
    }


@pytest.mark.long
@both_loops
def test_changes_in_mid_run_survive_resumes(loop):
    def job():
        for name, script in changes_in_mid_run().items():
            expected = copy.deepcopy(script.plainly())
            loop(script, 3, name), loop(script, 5, name)
            torch.testing.assert_close(loop(script, 8, name), expected, rtol=0, atol=1e-10, msg=name)

    alone(job)


@pytest.mark.parametrize("loop", [Script.run, Script.plain_loop])
@pytest.mark.slow
def test_an_added_group_and_accumulated_gradients_survive_on_several_ranks(loop):
    script = Script(frozen_body, trainable, change=at(1, add_group), every=2)
    expected = script.plainly
    states = on_ranks(2, lambda: (loop(script, 3), loop(script, 8), expected())[1:])
    assert_same([state for state, _ in states], states[0][1])


def test_what_the_script_gives_differently_wins_over_a_change_in_mid_run():
    def job():
        Script(frozen_body, trainable, change=at(1, add_group)).run(2)
        (script := Script(optimizer=two_groups)).run(3)
        assert script.rates == [[0.1, 0.02]] and script.optimizer.state[script.net[0].bias]["step"] == 2
        (script := Script(frozen_body, trainable)).run(4)
        assert script.rates == [[0.02]] and not script.net[0].bias.requires_grad

    alone(job)


@pytest.mark.slow
def test_a_script_that_trains_in_stages_with_the_same_objects_can_start_again():
    def stages(script, stop_at=None):
        script.run(3)
        script.net[0].requires_grad_(True)
        script.optimizer.param_groups[0]["eps"] = 0.1
        script.change = at(stop_at, lambda job: job.loop.stop())
        script.run(6, is_fresh=False)
        script.optimizer.param_groups[0]["eps"] = 0.2
        return None if stop_at else script.run(8, is_fresh=False)

    def job():
        expected, script = (Script(frozen_body, scheduler=chain(0.9)) for _ in range(2))
        expected.plainly(range(3))
        expected.net[0].requires_grad_(True)
        expected.optimizer.param_groups[0]["eps"] = 0.1
        stages(script, stop_at=4)
        expected.plainly(range(3, 6))
        expected.optimizer.param_groups[0]["eps"] = 0.2
        assert_same([stages(script)], expected.plainly(range(6, 8)))
        assert_same([stages(script)], expected.net.state_dict())

    alone(job)


def test_a_rate_that_is_reduced_between_two_stages_is_reduced_once():
    def stages(script, stop_at=None):
        script.run(3)
        script.optimizer.param_groups[0]["lr"] *= 0.1
        script.change = at(stop_at, lambda job: job.loop.stop())
        return script.run(6, is_fresh=False)

    def job():
        expected, script = Script(), Script()
        expected.plainly(range(3))
        expected.optimizer.param_groups[0]["lr"] *= 0.1
        stages(script, stop_at=4)
        assert_same([stages(script)], expected.plainly(range(3, 6)))

    alone(job)


def test_a_plain_loop_may_save_while_it_evaluates_and_before_it_clears_its_gradients():
    def train(steps, directory):
        model = with_norm()
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        checkpointer = dtf.Checkpointer(model, optimizer, directory=directory)
        for number in range(checkpointer.resume(), steps):
            loss_at(model, number).backward()
            optimizer.step()
            model.eval()
            checkpointer.save(number + 1)
            model.train()
            optimizer.zero_grad()
        checkpointer.wait()
        return model.state_dict()

    resumed, expected = alone(lambda: (train(2, "run"), train(4, "run"), Script(with_norm).plainly(range(4)))[1:])
    assert_same([resumed], expected, tolerance=0)


class Cached(nn.Module):
    """It keeps a table as long as the longest batch so far, and builds a part at its first call."""

    def __init__(self):
        super().__init__()
        self.length, self.table, self.is_built, self.scale = 0, None, False, 1.0

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.table = len(x), torch.arange(len(x)).view(-1, 1) / 10
        if not self.is_built:
            self.is_built, self.offset = True, torch.ones(3)
        return self.scale * x + self.table[: len(x)] * self.offset


def test_a_layers_cache_and_a_schedule_with_state_of_its_own_are_left_alone():
    def job():
        script = Script(lambda: mlp().append(Cached()), change=at(1, lambda job: setattr(job.net[5], "scale", 2.0)))
        assert_same([(script.run(2), script.run(8))[1]], script.plainly())
        script = Script(scheduler=lambda o: lr.LambdaLR(o, lambda _, rates=iter(range(1, 20)): next(rates) / 10))  # noqa: B008
        assert_same([script.run(8, "iterator", checkpoint_every=2)], script.plainly())

    alone(job)


@pytest.mark.slow
@both_loops
def test_changes_that_no_checkpoint_can_hold_are_refused(loop):
    def replace_optimizer(job):
        job.optimizer = torch.optim.SGD(job.net.parameters(), 0.1)

    def replace_scheduler(job):
        job.scheduler = lr.StepLR(job.optimizer, 100)

    def grow(job):
        job.net.append(nn.Linear(3, 3))

    def job():
        at_once = {
            "By step 3 the script has trained the model with a SGD": Script(change=at(2, replace_optimizer)),
            "By step 3 .* made a new StepLR": Script(scheduler=chain(0.9), change=at(2, replace_scheduler)),
            r"state\['late'\] was added after": Script(change=at(2, lambda job: job.loop.state.update(late=mlp()))),
        }
        for number, (message, script) in enumerate(at_once.items()):
            with pytest.raises(dtf.DtfError, match=message):
                loop(script, 4, f"at-once-{number}")
        on_resuming = {
            r"changed its layers in mid-run \(5 from nothing to Linear.* as it was after step 4": at(2, grow),
            r"\(1 from Tanh to GELU\).* >= in place of ==": at(2, lambda job: job.net.__setitem__(1, nn.GELU())),
        }
        for number, (message, change) in enumerate(on_resuming.items()):
            loop(Script(change=change), 4, f"resumed-{number}")
            with pytest.raises(dtf.DtfError, match=message):
                loop(Script(change=change), 8, f"resumed-{number}")
            assert [path.name for path in Path(f"resumed-{number}/checkpoints").iterdir()] == ["step-00000004"]

    (end,) = run_ranks(1, job)
    assert end.code == 0, end.stderr
    assert "By step 4 the script has changed the layers of the model" in end.stderr


def not_given(make, steps, directory, every=1):
    (script := Script()).start(dtf.DistributedModel)
    scheduler = make(script.optimizer)
    script.change = lambda job, number: number and number % every == 0 and scheduler.step()
    return script.run(steps, directory, is_fresh=False)


@pytest.mark.slow
def test_a_scheduler_that_was_not_given_is_saved_all_the_same():
    def job():
        kinds = [lambda o: lr.ExponentialLR(o, 0.5), sequence(2, 6), chain(0.5), warm_up(8)]
        for number, make in enumerate(kinds):
            not_given(make, 3, str(number)), not_given(make, 5, str(number))
            assert_same([not_given(make, 8, str(number))], Script(scheduler=make).plainly())
        not_given(warm_up(8), 5, "seldom", every=2)
        assert_same([not_given(warm_up(8), 8, "seldom", every=2)], not_given(warm_up(8), 8, "whole", every=2))

    alone(job)


@pytest.mark.slow
def test_a_scheduler_whose_place_dtf_would_get_wrong_is_refused():
    def plain_loop(steps, directory, *, is_late):
        optimizer = adam()(model := mlp())
        scheduler = None if is_late else drop_at(4)(optimizer)
        checkpointer = dtf.Checkpointer(model, optimizer, directory=directory, every=3)
        start, scheduler = checkpointer.resume(), scheduler or drop_at(4)(optimizer)
        for _ in range(0 if is_late else start):
            scheduler.step()
        for number in range(start, steps):
            optimizer.step(), scheduler.step(), checkpointer.after_step(number + 1)
        checkpointer.wait()

    def job():
        for steps in (3, 4):
            Script().run(steps, f"added-{steps}")
            (script := Script()).start(dtf.DistributedModel)
            halving = lr.StepLR(script.optimizer, 1, 0.5)
            script.change = lambda job, number, halving=halving: number % 4 == 3 and halving.step()
            with pytest.raises(dtf.DtfError, match=r"new StepLR.*cannot tell how often"):
                script.run(8, f"added-{steps}", is_fresh=False, state={"halving": halving})
        for is_late, message in ((True, "its schedule has started again"), (False, "dtf had put it already")):
            plain_loop(3, message, is_late=is_late)
            with pytest.raises(dtf.DtfError, match=message):
                plain_loop(6, message, is_late=is_late)

    alone(job)


class Tuned(nn.Module):
    """It counts its calls beside an activation that it keeps, and has values outside its state_dict."""

    def __init__(self):
        super().__init__()
        self.calls, self.scale, self.heat, self.config = 0, 1.0, torch.tensor(1.0), SimpleNamespace(k=1.0, name="a")
        self.register_buffer("mask", torch.ones(3), persistent=False)
        self.large = torch.ones(1 << 17)

    def forward(self, x):
        self.calls, self.usage = self.calls + 1, x.detach().mean(0)
        factor = self.calls * float(self.scale) * self.heat * self.config.k * len(self.config.name)
        return x * factor * self.mask * self.large[0]


def tuned():
    return mlp().append(Tuned())


@pytest.mark.slow
@both_loops
def test_values_outside_the_state_dict_survive_resumes(loop):
    def change(job):
        layer = job.net[5]
        layer.scale, layer.heat, layer.config.k, layer.config.name = np.float32(0.3), torch.tensor(0.5), 0.7, "ab"
        layer.mask[0] = 0
        job.net[0].register_forward_hook(lambda layer, inputs, output: job.rates.append(output.shape))
        job.net[0].weight.register_hook(lambda gradient: gradient)

    def job():
        script = Script(tuned, change=at(1, change))
        loop(script, 3), loop(script, 5)
        assert_same([loop(script, 8)], script.plainly())

    alone(job)


@pytest.mark.slow
def test_a_forward_a_hook_or_a_large_tensor_from_mid_run_must_be_made_again():
    changes = {
        "1.forward from nothing to relu": lambda job: setattr(job.net[1], "forward", torch.relu),
        "0.weight.hooks": lambda job: job.net[0].weight.register_hook(lambda gradient: gradient * 0),
        "1.hooks": lambda job: job.net[1].register_forward_hook(lambda layer, inputs, output: output.clamp(min=0)),
        "5.large": lambda job: job.net[5].large.fill_(0.5),
    }

    def job():
        for message, change in changes.items():
            (script := Script(tuned, change=at(1, change))).run(2, message)
            with pytest.raises(dtf.DtfError, match=message):
                script.run(4, message)
            script.change = lambda job, number, change=change: number >= 1 and change(job)
            assert_same([script.run(4, message)], script.plainly(range(4)))

    alone(job)


def test_gradients_that_are_zeros_come_back_without_being_stored():
    def job():
        optimizer = adam()(model := mlp())
        with dtf.Checkpointer(model, optimizer, directory="run") as checkpointer:
            loss_at(model, 0).backward(), optimizer.step(), optimizer.zero_grad(set_to_none=False)
            model[0].bias.grad += 1
            checkpointer.save(1)
        dtf.Checkpointer(fresh := mlp(), adam()(fresh), directory="run").resume()
        assert all(torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), fresh.parameters(), strict=True))

    alone(job)
    stored = [name for file in Path("run").rglob("*.safetensors") for name in safetensors.torch.load_file(file)]
    assert len([name for name in stored if name.startswith("gradients/")]) == 1


def test_a_dict_that_was_added_to_state_in_mid_run_comes_back():
    def job():
        script = Script(change=at(1, lambda job: job.loop.state.update(best={"step": 1})))
        return [(script.run(steps), script.loop.state)[1] for steps in (2, 3, 4)]

    assert alone(job) == [{"best": {"step": 1}}] * 3


def language_model(parallelism, steps, rate=0.01):
    """Its first block is thawed into a group of its own, and it steps in every second step."""
    net = layouts.build("gpt")
    net.blocks[0].requires_grad_(False)
    model = dtf.DistributedModel(net, parallelism) if parallelism else net
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=rate, eps=1e-4)
    inputs, data = layouts.inputs_for("gpt"), layouts.texts(24)

    def before(number):
        if number == 1:
            net.blocks[0].requires_grad_(True)
            net.blocks[3].requires_grad_(False)
            optimizer.add_param_group({"params": list(net.blocks[0].parameters()), "lr": 0.02})

    def after(number):
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()

    if parallelism is None:
        for number in range(steps):
            before(number)
            optimizer.param_groups[0]["lr"] = 0.01 if number < 3 else 0.005
            batch = layouts.collate(data[4 * number :][:4])
            layouts.loss_of(model(**inputs(batch)), batch).backward()
            after(number)
        return model.state_dict()
    options = {"batch_size": 4, "micro_batch_size": 2, "shuffle": False, "collate_fn": layouts.collate}
    for step in dtf.Run(data, model, optimizer, steps=steps, directory="run", **options):
        before(step.number)
        step.forward_backward(layouts.loss_of, inputs=inputs, weight=layouts.count)
        after(step.number)
    return model.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("pipeline", "sharded"),
        ("tensor", "pipeline"),
        *long(("sharded", "tensor"), ("data", "context"), ("context", "data"), ("pipeline", "pipeline")),
    ],
)
def test_changes_and_gradients_survive_a_change_of_layout(first, second):
    on_ranks(2, language_model, first, 3)
    assert_same(on_ranks(2, language_model, second, 6, 0.005), alone(language_model, None, 6), 1e-9)


def test_changes_survive_a_restart_from_a_snapshot():
    def job(steps):
        from dtf.checkpoint import save_policy

        save_policy._FIRST_SNAPSHOT_S = 0
        script = Script(frozen_body, trainable, change=at(0, add_group), every=2)
        if steps == 8:
            return script.run(8), script.plainly()
        script.change = lambda job, number: (job.loop._manager.join(), os._exit(0)) if number else add_group(job)
        return script.run(steps)

    Path("memory").mkdir()
    env = {"DTF_SNAPSHOTS": str(Path("memory").absolute())}
    alone(job, 7, env=env)
    assert not list(Path("run/checkpoints").iterdir())
    (end,) = run_ranks(1, job, 8, env=env)
    assert "at step 1" in end.stderr
    assert_same([end.value[0]], end.value[1])


def test_a_checkpoint_without_a_record_says_that_it_keeps_its_rate():
    from tests.samples.make import train

    def job():
        torch.optim.AdamW = lambda parameters, _, kind=torch.optim.AdamW: kind(parameters, 0.001)
        train("run", 5)

    shutil.copytree(Path(__file__).parents[1] / "samples/v1/run", "run")
    assert "keeps the optimizer's lr [0.05] (now [0.001])" in run_ranks(1, job)[0].stderr
