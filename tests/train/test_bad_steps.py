"""Steps whose loss or gradients are bad: faults planted in one rank, and bad samples."""

import math
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import IterableDataset, TensorDataset

import dtf
from dtf.errors import UsageError
from dtf.examples.transformer import GPT, Config
from tests.lab import commands, experts, layouts
from tests.lab.models import assert_same, in_order, metrics, mlp, noisy_net, plain_training, points
from tests.lab.ranks import alone, on_ranks, run_ranks


def flip_bit(tensor):
    """Flips the highest bit of the exponent of the largest value under 1, which makes that value huge."""
    wrong = tensor.clone(memory_format=torch.contiguous_format)
    integers = wrong.view(-1).view({8: torch.int64, 4: torch.int32}[wrong.element_size()])
    integers[wrong.abs().masked_fill(wrong.abs() >= 1, 0).argmax()] ^= 1 << (8 * wrong.element_size() - 2)
    return wrong


def to_nan(tensor):
    return tensor * math.nan


class Fault:
    """Once armed, spoils one tensor of `layer` on one rank: its "gradient", "output" or "input"'s gradient."""

    def __init__(self, layer, rank, where="gradient", spoil=None):
        self.where, self.spoil = where, spoil or (flip_bit if where == "gradient" else to_nan)
        self.is_armed = False
        if dtf.init().rank == rank:
            layer.register_forward_hook(self.watch)

    def watch(self, layer, inputs, output):
        if self.where == "output":
            return self.strike(output)
        if torch.is_grad_enabled():
            (layer.weight if self.where == "gradient" else inputs[0]).register_hook(self.strike)
        return None

    def strike(self, tensor):
        is_armed, self.is_armed = self.is_armed, False
        return self.spoil(tensor) if is_armed else tensor


def records(directory):
    """The metrics that do not depend on time or traffic."""
    kept = ("step", "loss", "loss_2", "grad_norm", "grad_norm_2", "samples", "tokens", "logged", "expert_load_max")
    return [{name: record[name] for name in kept if name in record} for record in metrics(directory)]


def events(directory):
    return {record["step"]: record["_event"] for record in metrics(directory) if "_event" in record}


def succeed(size, fn, *args):
    """Each rank's result, and rank 0's log."""
    ends = run_ranks(size, fn, *args)
    assert all(end.code == 0 for end in ends), "\n".join(end.stderr for end in ends)
    return [end.value for end in ends], ends[0].stderr


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def fit(directory, faults=(), *, data=None, make=noisy_net, steps=4, wrap=None, spoil=None, stop_at=None, **options):
    """Rank 1's gradient is spoilt in the steps of `faults`. Returns all that the script can see of the training."""
    net = make()
    fault = Fault(net[4], 1, spoil=spoil)
    model = dtf.DistributedModel(net, **wrap or {})
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    outside, seen, draws = torch.ones((), requires_grad=True), 0, []
    options = {"batch_size": 12, "micro_batch_size": 2, "clip_norm": 1.0, **options}
    run = dtf.Run(points() if data is None else data, model, optimizer, steps=steps, directory=directory, **options)
    for step in run:
        fault.is_armed = step.number in faults
        for batch in step:
            y, x = batch.pop(), batch.pop().mul_(0.5)
            loss = F.cross_entropy(model(x) * outside, y)
            step.backward(loss)
            step.log(logged=loss)
            seen += 0 if step.is_replay else len(x)
        optimizer.step()
        optimizer.zero_grad()
        draws.append(torch.rand(()))
        if step.number == stop_at:
            run.stop()
    return {"state": model.state_dict(), "outside": outside.grad, "seen": seen, "draws": draws}


@pytest.mark.parametrize(
    ("wrap", "at"),
    [
        ({}, 0),
        pytest.param({}, 2, marks=pytest.mark.long),
        ({"gradient_compression": "int8"}, 2),
        *[
            pytest.param({"gradient_compression": codec}, at, marks=pytest.mark.long)
            for codec, at in [("int8", 0), ("powersgd", 0), ("powersgd", 2), ("sparse", 2)]
        ],
        pytest.param({"parallelism": "sharded", "gradient_compression": "int8"}, 2, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_a_flipped_bit_is_traced_to_its_rank_and_leaves_no_trace(wrap, at):
    def make():  # A codec leaves small tensors as they are.
        net = noisy_net()
        net[4], net[5], net[7] = torch.nn.Linear(16, 512), torch.nn.BatchNorm1d(512), torch.nn.Linear(512, 3)
        return net

    def job():
        return fit("clean", make=make, wrap=wrap), fit("faulty", [at], make=make, wrap=wrap, on_bad_step="replay")

    results, log = succeed(3, job)
    for clean, faulty in results:
        assert_identical(faulty, clean)
    assert records("faulty") == records("clean")
    assert events("faulty") == {at: "Replayed: faulty hardware on rank 1"}
    assert f"Step {at} had a grad_norm" in log and "On rank 1, the first to differ: the gradient of 4.weight" in log


def test_a_finite_spike_is_traced_too_though_the_kernels_are_not_deterministic():
    def make():
        net, own = mlp(), torch.Generator().manual_seed(dtf.init().rank)
        net[2].register_forward_hook(lambda _, __, x: x * (1 + 1e-3 * torch.randn(x.shape, generator=own)))
        return net

    def job():
        fit(
            "run",
            [9],
            data=points(120),
            make=make,
            steps=10,
            spoil=lambda gradient: gradient * 1e4,
            on_bad_step="replay",
        )
        fit("data", data=with_spike(), make=make, steps=10, shuffle=False, on_bad_step="replay")

    _, log = succeed(2, job)
    assert events("run") == {9: "Replayed: faulty hardware on rank 1"} and "(lately at most" in log
    assert events("data") == {9: "Replayed: the same result"}


def with_spike(count=180, at=115, target=1e4):
    """Soft labels, of which one sample's are `target` times too large."""
    x, y = points(count).tensors
    y = F.one_hot(y).double()
    y[at] *= target
    return TensorDataset(x, y)


def fit_language_model(directory, parallelism, fault=None):
    is_moe = "expert" in parallelism
    torch.manual_seed(1)
    config = Config(layers=2, heads=4, width=16, context=16, vocabulary=layouts.WORDS, dropout=0.1)
    net = experts.build("list") if is_moe else GPT(config)
    planted = Fault(net.get_submodule(fault[0]), *fault[1:]) if fault else None
    model = dtf.DistributedModel(net, parallelism)
    optimizer = layouts.adam(model)
    settings = {"batch_size": 8, "micro_batch_size": 2, "collate_fn": layouts.collate, "clip_norm": 0.5}
    mode = "replay" if fault else "warn"
    for step in dtf.Run(layouts.texts(), model, optimizer, steps=3, directory=directory, on_bad_step=mode, **settings):
        if planted:
            planted.is_armed = step.number == 1
        step.forward_backward(layouts.loss_of, inputs=lambda batch: (batch["tokens"],))
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


EVERY_KIND = [("blocks.1.mlp_in", "gradient"), ("blocks.1.mlp_in", "output"), ("blocks.1.attention_norm", "input")]


@pytest.mark.parametrize(
    ("parallelism", "culprit", "named"),
    [
        pytest.param({"sharded": 2}, 1, ["rank 1"] * 3, marks=pytest.mark.long),
        pytest.param({"pipeline": 2}, 1, ["rank 1"] * 3, marks=pytest.mark.slow),
        pytest.param({"data": 2, "sharded": 2}, 2, ["rank 2"] * 3, marks=pytest.mark.long),
        pytest.param({"pipeline": 2, "sharded": 2}, 3, ["rank 3"] * 3, marks=pytest.mark.long),
        pytest.param({"data": 2, "tensor": 2}, 3, ["ranks 2, 3"] * 3, marks=pytest.mark.long),
        pytest.param({"data": 2, "context": 2}, 0, ["ranks 0, 1"] * 3, marks=pytest.mark.long),
        pytest.param({"pipeline": 2, "tensor": 2}, 3, ["ranks 2, 3"] * 3, marks=pytest.mark.long),
        pytest.param({"data": 2, "expert": 2}, 2, ["ranks 2, 3"] * 2, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_under_each_layout(parallelism, culprit, named):
    places = [("blocks.1.mix", "gradient"), ("blocks.1.mix", "input")] if "expert" in parallelism else EVERY_KIND

    def job():
        faults = [None, *[(layer, culprit, where) for layer, where in places]]
        return [fit_language_model(f"run-{number}", parallelism, fault) for number, fault in enumerate(faults)]

    clean, *faulty = on_ranks(math.prod(parallelism.values()), job)[0]
    for number, (state, ranks) in enumerate(zip(faulty, named, strict=True), 1):
        assert_identical(state, clean)
        assert records(f"run-{number}") == records("run-0")
        assert events(f"run-{number}") == {1: f"Replayed: faulty hardware on {ranks}"}


@pytest.mark.long
def test_with_the_chunked_loss_in_bf16_and_activation_checkpointing():
    def train(directory, at):
        torch.set_default_dtype(torch.float32)
        net = layouts.build("llama", layers=2)
        fault = Fault(net.model.layers[1].mlp.up_proj, 1, "input")
        model = dtf.DistributedModel(net, dtf.Sharded(activation_checkpointing=True, mixed_precision=True))
        optimizer, data = layouts.adam(model), dtf.pack([{"input_ids": row.tolist()} for row in layouts.texts(40)], 16)
        options = {"steps": 3, "batch_size": 6, "micro_batch_size": 2, "on_bad_step": "replay"}
        for step in dtf.Run(data, model, optimizer, directory=directory, **options):
            fault.is_armed = step.number == at
            step.forward_backward(dtf.CausalLMLoss())
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    on_ranks(2, lambda: assert_identical(train("faulty", 1), train("clean", None)))
    assert events("faulty") == {1: "Replayed: faulty hardware on rank 1"} and records("faulty") == records("clean")


@pytest.mark.parametrize(
    ("how", "where", "named"),
    [
        ("cache", "output", "rank 1"),
        pytest.param("cache", "gradient", "rank 1", marks=pytest.mark.long),
        pytest.param("collective", "gradient", "ranks 0, 1", marks=pytest.mark.long),
    ],
)
def test_with_a_loss_over_all_ranks_samples(how, where, named):
    def loss_of(features, rows):
        return F.cross_entropy(features[rows] @ features.T, rows)

    def train(directory, at):
        net = noisy_net()
        fault, model = Fault(net[4], 1, where), dtf.DistributedModel(net)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
        options = {"steps": 3, "batch_size": 8, "micro_batch_size": 2, "on_bad_step": "replay"}
        for step in dtf.Run(points(), model, optimizer, directory=directory, **options):
            fault.is_armed = step.number == at
            if how == "cache":
                step.contrastive_backward(lambda batch: model(batch[0]), loss_of)
            else:
                step.forward_backward(lambda output, _: loss_of(dtf.all_gather(output), torch.arange(4)))
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    for clean, faulty in on_ranks(2, lambda: (train("clean", None), train("faulty", 1))):
        assert_identical(faulty, clean)
    assert events("faulty") == {1: f"Replayed: faulty hardware on {named}"} and not events("clean")


def test_a_second_inner_loop_is_replayed_or_skipped_without_the_gradients_of_the_first():
    def train(directory, at=None, second_loop="good"):
        net = mlp()
        fault, model = Fault(net[4], 1), dtf.DistributedModel(net)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in dtf.Run(points(), model, optimizer, steps=2, batch_size=8, directory=directory, on_bad_step="skip"):
            step.forward_backward(lambda output, batch: F.cross_entropy(output, batch[1]))
            fault.is_armed = step.number == at
            if second_loop:
                step.forward_backward(
                    lambda output, _: output.square().mean() * (1 if second_loop == "good" else math.inf)
                )
                assert step.is_skipped == (second_loop == "bad") == (not step.grad_norm.isfinite())
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    def job():
        assert_identical(train("faulty", 1), train("clean"))
        assert_identical(train("bad", second_loop="bad"), train("one loop", second_loop=None))

    on_ranks(2, job)
    assert events("faulty") == {1: "Replayed: faulty hardware on rank 1"}


@pytest.mark.parametrize(
    ("mode", "target"), [("warn", 1e4), ("replay", 1e4), pytest.param("skip", math.nan, marks=pytest.mark.long)]
)
def test_bad_data_is_reported_with_its_indices(mode, target):
    def job():
        order = []
        model = dtf.DistributedModel(torch.nn.Linear(1, 1))
        for step in dtf.Run(range(400), model, torch.optim.SGD(model.parameters()), steps=10, batch_size=40):
            order = dtf.all_gather(torch.cat(list(step))).tolist()
        data = with_spike(400, order[27], target)
        fit("run", data=data, make=mlp, steps=10, batch_size=40, micro_batch_size=4, on_bad_step=mode)
        return order

    (order, _), log = succeed(2, job)
    assert Path("run/logs/samples-of-step-9.txt").read_text().split() == list(map(str, order))
    assert len(re.findall("Step 9 had a loss", log)) == 1 and "faulty hardware is" not in log
    assert f"Its samples are the data set's indices {', '.join(map(str, sorted(order)[:32]))} and 8 more" in log
    if mode != "warn":
        assert f"ran on rank 1, and hold the data set's indices {', '.join(map(str, sorted(order[24:28])))}." in log


class Rows(IterableDataset):
    def __iter__(self):
        return (list(row) for row in with_spike())


@pytest.mark.parametrize("mode", ["warn", pytest.param("skip", marks=pytest.mark.long)])
@pytest.mark.parametrize("kind", ["iterable", pytest.param("shards", marks=pytest.mark.long)])
def test_a_resumed_run_finds_the_same_spike_at_the_same_positions_of_a_stream(mode, kind):
    def job(directory, stop_at=None):
        data = Rows() if kind == "iterable" else dtf.Stream(lambda _: Rows(), 1)
        return fit(directory, data=data, steps=11, shuffle=False, on_bad_step=mode, stop_at=stop_at)["state"]

    alone(job, "resumed", 6)
    ((resumed,), log), ((unbroken,), unbroken_log) = (succeed(1, job, name) for name in ("resumed", "unbroken"))
    assert_identical(resumed, unbroken)
    assert re.findall("Step 9 had.*", log) == re.findall("Step 9 had.*", unbroken_log)
    assert "Its samples are the positions 108 to 119 of the stream's epoch 0" in log


@pytest.mark.parametrize("set_to_none", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize(
    "parallelism", ["data", *[pytest.param(k, marks=pytest.mark.long) for k in ("sharded", "pipeline")]]
)
def test_skipping_and_rolling_back_give_the_weights_of_plain_pytorch_without_that_batch(parallelism, set_to_none):
    def train(directory, **options):
        model = dtf.DistributedModel(mlp(), parallelism)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
        options |= {"batch_size": 12, "shuffle": False, "checkpoint_every": 8, "directory": directory}
        skipped = []
        for step in dtf.Run(with_spike(), model, optimizer, steps=12, **options):
            step.forward_backward(lambda output, batch: F.cross_entropy(output, batch[1]))
            skipped += [step.number] if step.is_skipped else []
            optimizer.step()
            optimizer.zero_grad(set_to_none=set_to_none)
        return dict(model.state_dict()), skipped

    def plainly():
        batches = in_order(with_spike(), 12)
        return dict(plain_training(mlp(), batches[:9] + batches[10:12])[0])

    expected = alone(plainly)
    skipping, (spoilt, _) = on_ranks(2, lambda: (train("skipping", on_bad_step="skip"), train("run")))[0]
    rolled_back = on_ranks(2, lambda: train("run", resume_from="run/checkpoints/step-00000008", skip_steps=[9]))[0]
    assert_same([skipping[0], rolled_back[0]], expected)
    assert skipping[1] == rolled_back[1] == [9] and not torch.allclose(spoilt["0.weight"], expected["0.weight"])
    assert events("skipping") == {9: "Replayed: the same result; skipped"} and events("run")[9] == "Skipped"


def test_a_skipped_step_leaves_batchnorm_as_it_was():
    def job():
        data = points()
        data.tensors[0][15] = math.nan
        options = {"data": data, "shuffle": False}
        assert_identical(
            fit("skipping", on_bad_step="skip", **options)["state"], fit("listed", skip_steps=[1], **options)["state"]
        )

    on_ranks(2, job)


def test_the_short_last_step_of_an_epoch_is_no_spike():
    alone(lambda: fit("run", data=with_spike(110, 109), make=mlp, steps=10, shuffle=False, on_bad_step="skip"))
    assert metrics("run")[9]["loss"] > 1000 and not events("run")


def test_skipping_does_not_go_on_for_ever():
    def job(name, factor_of):
        model = dtf.DistributedModel(torch.nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        for step in dtf.Run(
            torch.ones(1, 1), model, optimizer, steps=40, batch_size=1, directory=name, on_bad_step="skip"
        ):
            for x in step:
                output = model(x).sum()
                output.register_hook(lambda gradient, number=step.number: gradient * factor_of(number))
                step.backward(output)
            optimizer.step()
            optimizer.zero_grad()

    _, log = succeed(1, job, "high", lambda number: 1 if number < 10 else 100)
    assert (
        list(events("high")) == [10, 11, 12, 13, 14]
        and "from before step 10, and skip_steps=range(its step, 15)" in log
    )
    (end,) = run_ranks(1, job, "nan", lambda number: 1 if number < 10 else math.nan)
    assert end.error.startswith("Diverged: The grad_norm has not been finite for 20 steps, up to step 29")


def test_fp16_overflows_are_left_to_the_loss_scale():
    def train(mode):
        torch.set_default_dtype(torch.float32)
        model = dtf.DistributedModel(mlp(), precision="fp16")
        optimizer, overflows = torch.optim.SGD(model.parameters(), lr=1e-4), 0
        for step in dtf.Run(
            points(), model, optimizer, steps=9, batch_size=8, clip_norm=1, directory=mode, on_bad_step=mode
        ):
            step.forward_backward(lambda output, batch: 50 * F.cross_entropy(output, batch[1]))
            overflows += 0 if step.grad_norm.isfinite() else 1
            optimizer.step()
            optimizer.zero_grad()
        assert 0 < overflows < 9
        return model.state_dict()

    _, log = succeed(1, lambda: assert_identical(train("skip"), train("warn")))
    assert not events("skip") and " had a " not in log


def test_a_loop_that_is_not_repeatable_blames_no_rank():
    def job():
        model = dtf.DistributedModel(mlp())
        optimizer, factors = (
            torch.optim.SGD(model.parameters()),
            iter([math.nan, 1, 2] if dtf.init().rank else [1, 2, 3]),
        )
        for step in dtf.Run(points(), model, optimizer, steps=1, batch_size=8, directory="run", on_bad_step="replay"):
            step.forward_backward(lambda output, _: output.sum() * next(factors))

    _, log = succeed(2, job)
    assert events("run") == {0: "Replayed: not repeatable"} and "a random generator of its own" in log


def test_a_rank_that_is_wrong_in_a_replay_too_ends_the_run_before_its_gradients_are_used():
    def job():
        model = dtf.DistributedModel(mlp())
        optimizer, factors = (
            torch.optim.SGD(model.parameters()),
            iter([math.nan, 1, 2] if dtf.init().rank else [1, 1, 1]),
        )
        for step in dtf.Run(points(), model, optimizer, steps=1, batch_size=8, directory="run", on_bad_step="replay"):
            step.forward_backward(lambda output, _: output.sum() * next(factors))

    assert all("Rank 1 computes wrongly: it gave another result when step 0" in end.error for end in run_ranks(2, job))


@pytest.mark.long
def test_a_second_fault_on_a_host_saves_and_restarts_the_job():
    program = f"""
        import os, sys, torch, dtf
        sys.path.insert(0, {str(Path(__file__).parents[2])!r})
        from tests.train.test_bad_steps import fit
        torch.set_default_dtype(torch.float64)
        torch.set_num_threads(1)
        faults = [1, 3] if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" else []
        torch.save(fit("run", faults, steps=6, on_bad_step="replay")["state"], f"state-{{dtf.init().rank}}.pt")
    """
    done = commands.dtf("launch", "-n", 2, commands.script(program))
    assert done.returncode == 0, done.stderr
    assert "it gave another result when step 3 was replayed" in done.stderr and "at step 4" in done.stderr
    assert_identical(torch.load("state-1.pt"), on_ranks(2, lambda: fit("clean", steps=6))[1]["state"])


@pytest.mark.long
def test_with_a_spare_the_host_of_a_flipped_bit_is_replaced(cluster):
    program = f"""
        import os, socket, sys, torch, dtf
        sys.path.insert(0, {str(Path(__file__).parents[2])!r})
        from tests.train.test_bad_steps import fit
        torch.set_default_dtype(torch.float64)
        torch.set_num_threads(1)
        state = fit("run", [2] if socket.gethostname() == "beta" else [], steps=6, on_bad_step="replay")["state"]
        torch.save(state, f"state-{{socket.gethostname()}}.pt")
    """
    flags = ["--hosts", "alpha,beta,gamma", "--spare-hosts", 1, "-ppn", 1]
    done = cluster[0].dtf("launch", *flags, commands.script(program))
    assert done.returncode == 0 and "Rank 1 on beta computes wrongly" in done.stderr, done.stderr
    assert not Path("state-beta.pt").exists()
    assert_identical(torch.load("state-gamma.pt"), on_ranks(2, lambda: fit("clean", steps=6))[1]["state"])


def test_mistakes_are_refused():
    def job():
        model = dtf.DistributedModel(mlp())
        optimizer = torch.optim.SGD(model.parameters())
        for wrong in ({"on_bad_step": True}, {"spike_factor": math.nan}, {"skip_steps": 3}, {"skip_steps": [-1]}):
            with pytest.raises(UsageError, match=next(iter(wrong))):
                dtf.Run(None, model, optimizer, steps=1, **wrong)
        with pytest.raises(UsageError, match="must be the same on every rank"):
            list(dtf.Run(None, model, optimizer, steps=1, skip_steps=[dtf.init().rank]))
        with pytest.raises(UsageError, match="inside `for places in step`"):
            for step in dtf.Run(None, model, optimizer, steps=1, on_bad_step="replay"):
                step.backward(model(torch.ones(6)).sum())

    on_ranks(2, job)
