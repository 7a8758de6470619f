import itertools
import random
from collections import Counter, deque

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dtf
from dtf.comm import duplex
from dtf.errors import UsageError
from dtf.parallel.pipeline.plan import balance
from dtf.parallel.pipeline.schedules import Action, Exchange, actions, program
from dtf.train import grad_accumulator
from tests.lab import layouts
from tests.lab.models import assert_same, in_order, metrics, mlp, plain_training, points
from tests.lab.ranks import alone, on_ranks, run_ranks


class SimulatedRank:
    """A host that queues its program on a device, whose NCCL kernels end only when the peer's run at the same time.

    The device runs one item at a time, in order. The host waits for the shape of each activation that it receives,
    and before any item it may wait for the whole device.
    """

    def __init__(self, steps, sync_chance, generator):
        self.left = deque((step, generator.random() < sync_chance) for step in steps)
        self.device, self.unmatched, self.tensors = deque(), None, set()

    def advance_host(self, shapes):
        if not self.left or (self.left[0][1] and self.device):
            return False
        step = self.left[0][0]
        if isinstance(step, Exchange):
            if step.send is not None and step.send not in shapes:
                shapes.add(step.send)
                return True
            if any(action.forward and action not in shapes for action in step.receives):
                return False
        self.device.append(self.left.popleft()[0])
        return True

    def advance_device(self, rank, everyone, stages, is_sent):
        if not self.device:
            return False
        step, ranks = self.device[0], len(everyone)
        if isinstance(step, Action):
            assert step.previous().stage not in range(stages) or not is_sent(step) or step in self.tensors
            self.tensors.add(("result for", step.next()))
        elif self.unmatched is None:
            self.unmatched = {
                ("from", taker.previous().stage % ranks): taker for taker in filter(is_sent, step.receives)
            }
            if step.send is not None and is_sent(step.send):
                assert ("result for", step.send) in self.tensors
                self.unmatched["to", step.send.stage % ranks] = step.send
            return True
        elif self.unmatched:
            for direction, peer in self.unmatched:
                if direction == "from" and ("to", rank) in (everyone[peer].unmatched or ()):
                    # NCCL has no tags: a receive gets whatever its peer sends next.
                    action = everyone[peer].unmatched.pop(("to", rank))
                    assert action == self.unmatched.pop(("from", peer))
                    self.tensors.add(action)
                    return True
            return False
        self.device.popleft()
        self.unmatched = None
        return True


def runs_to_its_end(programs, stages, sync_chance, generator, frozen_stages=0):
    everyone, shapes = [SimulatedRank(steps, sync_chance, generator) for steps in programs], set()

    def is_sent(action):
        return action.forward or action.stage >= frozen_stages

    def advance(rank):
        return everyone[rank].advance_host(shapes) | everyone[rank].advance_device(rank, everyone, stages, is_sent)

    while any(map(advance, generator.sample(range(len(everyone)), len(everyone)))):
        pass
    return not any(rank.left or rank.device for rank in everyone)


@pytest.mark.parametrize("cases", [25, pytest.param(500, marks=pytest.mark.long)])
@pytest.mark.parametrize("schedule", ["1f1b", "gpipe", "interleaved"])
def test_no_schedule_deadlocks_when_sends_block_and_hosts_wait_for_their_devices(schedule, cases):
    generator = random.Random(cases)
    for _ in range(cases):
        ranks, count = generator.choice([2, 2, 3, 4, 5, 6, 8]), generator.randrange(20)
        stages = ranks * (generator.randint(2, 4) if schedule == "interleaved" else 1)
        programs = [program(schedule, rank, ranks, stages, count) for rank in range(ranks)]
        passes = [step for steps in programs for step in steps if isinstance(step, Action)]
        assert sorted(passes) == list(itertools.product([False, True], range(stages), range(count)))
        for sync_chance in (1, generator.random() / 2):
            frozen_stages = generator.choice([0, generator.randrange(stages)])
            assert runs_to_its_end(programs, stages, sync_chance, generator, frozen_stages), (ranks, stages, count)


@pytest.mark.parametrize(("schedule", "stages"), [("1f1b", 4), ("interleaved", 8)])
def test_the_simulation_finds_the_deadlock_of_unpaired_transfers(schedule, stages):
    def unpaired(rank):
        for action in actions(schedule, rank, 4, stages, 8):
            if action.previous().stage in range(stages):
                yield Exchange(None, (action,))
            yield action
            if action.next().stage in range(stages):
                yield Exchange(action.next(), ())

    assert not runs_to_its_end(map(unpaired, range(4)), stages, 1, random.Random(0))


def test_1f1b_holds_few_activations():
    for ranks, count in itertools.product(range(2, 7), range(1, 20)):
        for rank in range(ranks):
            held, waiting = set(), set()
            for step in program("1f1b", rank, ranks, ranks, count):
                if isinstance(step, Exchange):
                    waiting.update(step.receives)
                else:
                    waiting.discard(step)
                    (held.add if step.forward else held.remove)(step.micro_batch)
                assert len(held) <= ranks - rank and len(waiting) <= 2


def test_stages_are_as_even_as_they_can_be():
    generator = random.Random(0)
    for _ in range(200):
        costs = [generator.choice([0, 1, 2, 7]) for _ in range(8)] + [1, 3, 2]
        stages = generator.randint(1, 3)

        def dearest(starts, costs=costs):
            return max(sum(costs[start:stop]) for start, stop in itertools.pairwise([*starts, len(costs)]))

        others = ([0, *cuts] for cuts in itertools.combinations(range(1, len(costs)), stages - 1))
        starts = balance(costs, stages)
        assert len(starts) == stages and dearest(starts) == min(map(dearest, others))


def fit(make, parallelism, **options):
    model = dtf.DistributedModel(make(), parallelism)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    run = dtf.Run(points(), model, optimizer, epochs=1, batch_size=12, shuffle=False, directory="run", **options)
    for step in run:
        step.forward_backward(lambda output, batch: F.cross_entropy(output, batch[1]))
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict(), run.predict(points(7))


def frozen_start():
    model = mlp()
    model[0].requires_grad_(False)
    return model


class Conditioned(nn.Module):
    """Its blocks return tuples, and all take something that a layer before them computes."""

    class Block(nn.Linear):
        def forward(self, x, shift):
            return (super().forward(x) + shift).tanh(), None

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.shift = nn.Linear(6, 6)
        self.blocks = nn.ModuleList(self.Block(6, 6) for _ in range(4))
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        shift = self.shift(x)
        for block in self.blocks:
            x, _ = block(x, shift=shift)
        return self.head(x)


@pytest.mark.parametrize(
    ("make", "parallelism"),
    [(mlp, "pipeline"), (frozen_start, "pipeline"), (Conditioned, dtf.Pipeline(shared=["shift"]))],
)
@pytest.mark.slow
def test_training_metrics_and_predictions(make, parallelism):
    def plainly():
        state, losses = plain_training(model := make(), in_order(points(), 12))
        return dict(state), losses, model(points(7).tensors[0]).detach()

    state, losses, outputs = alone(plainly)
    results = on_ranks(3, fit, make, parallelism)
    assert_same([found for found, _ in results], state)
    assert_same([found for _, found in results], outputs)
    assert [row["loss"] for row in metrics("run")] == pytest.approx(losses, abs=1e-10)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(6, 6) for _ in range(2))

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x


@pytest.mark.parametrize(("make", "culprit"), [(Conditioned, "shift."), (Residual, "the output of blocks.0")])
@pytest.mark.slow
def test_anything_else_that_crosses_a_cut_is_named(make, culprit):
    assert f"A pipeline stage uses {culprit}" in run_ranks(2, fit, make, "pipeline")[1].error


@pytest.mark.parametrize(("twice", "message"), [(True, "more than once"), (False, "through checkpoint()")])
@pytest.mark.slow
def test_blocks_that_run_again(twice, message):
    class Again(Residual):
        def forward(self, x):
            for block in [*self.blocks] * (1 + twice):
                x = block(x) if twice else torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)
            return x

    assert message in run_ranks(2, fit, Again, "pipeline")[1].error


class Masked(nn.Module):
    """Takes its blocks' mask from the output of its first layer."""

    class Block(nn.Linear):
        def forward(self, x, mask):
            return super().forward(x) * mask

    def __init__(self):
        super().__init__()
        self.first, self.blocks = nn.Linear(4, 4).requires_grad_(False), nn.ModuleList(self.Block(4, 4) for _ in "ab")

    def forward(self, x):
        x = self.first(x)
        mask = x > (torch.rand(()) if self.draws else 0)
        for block in self.blocks:
            x = block(x, mask)
        return x


@pytest.mark.parametrize(("shared", "draws"), [([], False), ([], True), (["first"], False)], ids=str)
def test_a_mask_from_another_stages_layer_is_refused_unless_it_may_be_random(shared, draws):
    def job():
        net = Masked()
        net.draws = draws
        model = dtf.DistributedModel(net, dtf.Pipeline(shared=shared))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in dtf.Run(torch.arange(-8.0, 8).view(4, 4), model, optimizer, steps=1, batch_size=4):
            step.forward_backward(lambda output, _: output.mean())
            optimizer.step()

    ends = run_ranks(2, job)
    assert [end.error is None for end in ends] == [bool(shared) or draws] * 2
    assert ("begins at blocks.1 gives it another mask" in ends[1].stderr) == (not shared)
    assert "nothing to train" not in ends[0].stderr


def test_a_stage_with_nothing_to_train_gets_a_warning_and_is_saved():
    def job():
        net = Masked()
        net.draws = False
        net.blocks[1].requires_grad_(False)
        model = dtf.DistributedModel(net, {"data": 2, "pipeline": dtf.Pipeline(2, shared=["first"])})
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in dtf.Run(torch.arange(-8.0, 8).view(4, 4), model, optimizer, steps=1, batch_size=4, directory="run"):
            step.forward_backward(lambda output, _: output.mean())
            optimizer.step()

    ends = run_ranks(4, job)
    assert [end.error for end in ends] == [None] * 4 and "Stage 1 of the pipeline has nothing to train" in ends[
        0
    ].stderr


class Denoiser(nn.Module):
    """It draws its own noise, has a batch norm before its blocks, and reads a buffer after them."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.spread = nn.Buffer(torch.ones(6))
        self.norm = nn.BatchNorm1d(6)
        self.blocks = nn.ModuleList(nn.Linear(6, 6) for _ in range(4))
        self.last_norm = nn.BatchNorm1d(6)

    def forward(self, x):
        noise = torch.randn_like(x)
        x = self.norm(x + noise)
        for block in self.blocks:
            x = block(x).tanh()
        return F.mse_loss(self.last_norm(x) * self.spread, noise)


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
@pytest.mark.slow
def test_noise_statistics_and_buffers_outside_the_blocks(schedule):
    def job(parallelism):
        model = dtf.DistributedModel(Denoiser(), parallelism)
        model.load_state_dict({**model.state_dict(), "spread": torch.arange(6.0)})
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in dtf.Run(points(), model, optimizer, steps=2, batch_size=12, micro_batch_size=4):
            step.forward_backward(lambda loss, _: loss)
            optimizer.step()
            optimizer.zero_grad()
        return dict(model.state_dict())

    assert_same(on_ranks(2, job, dtf.Pipeline(schedule=schedule)), alone(job, "data"))


class Routed(nn.Module):
    """Only some micro-batches use `rare`, none uses `unused`, and the first and last layers share a weight."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.common, self.rare, self.unused = (nn.Linear(6, 6) for _ in range(3))

        def forward(self, x, is_rare):
            output = self.common(x).tanh()
            return output + self.rare(x) * is_rare if is_rare.any() else output

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.first = nn.Linear(6, 6)
        self.blocks = nn.ModuleList(self.Block() for _ in range(4))
        self.last = nn.Linear(6, 6)
        self.last.weight = self.first.weight

    def forward(self, x):
        is_rare, x = x[:, :1] > 1, self.first(x)
        for block in self.blocks:
            x = block(x, is_rare)
        return self.last(x)


def masked_mean(output, batch):
    """NaN, with NaN gradients, for a micro-batch in which no sample counts."""
    return (output.square().sum(1) * batch[1]).sum() / batch[1].sum()


def long(*values, **options):
    return pytest.param(*values, marks=pytest.mark.long, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("schedule", "replicas", "sharded", "options", "bound"),
    [
        ("interleaved", 1, {"activation_checkpointing": True}, {}, 1e-9),
        long("1f1b", 1, {"mixed_precision": True}, {}, 0.02),
        long("1f1b", 1, {}, {}, 1e-9),
        long("gpipe", 1, {"offload": True, "reshard_after_forward": False}, {}, 1e-9),
        long("interleaved", 2, {}, {}, 1e-9),
        long("1f1b", 1, {}, {"precision": "fp16"}, 0.005),
        long("1f1b", 1, {}, {"gradient_compression": "bf16"}, 0.005),
        long("gpipe", 2, {}, {"gradient_compression": "bf16"}, 0.005),
    ],
)
def test_a_sharded_stage_is_gathered_and_reduced_once_a_step(schedule, replicas, sharded, options, bound):
    def setting():
        torch.set_default_dtype(torch.float64 if bound < 1e-6 else torch.float32)
        torch.manual_seed(0)
        # The second step has filler, and some micro-batches of both have a weight of 0.
        return torch.randn(22, 6), (torch.arange(22) % 6 > 2).to(torch.get_default_dtype()), Routed()

    def sgd(model):
        return torch.optim.SGD(model.parameters(), lr=0.05, weight_decay=0.5)

    def plainly():
        x, counts, model = setting()
        optimizer = sgd(model)
        for rows in (slice(16), slice(16, None)):
            for _ in range(2):
                (masked_mean(model(x[rows]), (x[rows], counts[rows])) / 8).backward()
            optimizer.step()
            optimizer.zero_grad()
        return dict(model.state_dict())

    def job():
        x, counts, net = setting()
        grad_accumulator.stays_on_device = lambda _: True
        layout = [dtf.Pipeline(2, schedule=schedule), dtf.Data(replicas), dtf.Sharded(2, **sharded)]
        model = dtf.DistributedModel(net, layout, **options)
        calls, optimizer, data = Counter(), sgd(model), torch.utils.data.TensorDataset(x, counts)
        for name in ("gather_into", "sum_share_into"):
            real = getattr(duplex, name)
            setattr(duplex, name, lambda *args, name=name, real=real: calls.update([name]) or real(*args))
        run = dtf.Run(data, model, optimizer, epochs=1, batch_size=16, micro_batch_size=2, shuffle=False)
        for step in run:
            for _ in range(2):  # The second adds to gradients that are reduced already.
                calls.clear()
                step.forward_backward(lambda *both: masked_mean(*both) / 8, weight=lambda batch: batch[1].sum())
                # Two blocks, and the layer outside them.
                assert "gradient_compression" in options or calls == {"gather_into": 3, "sum_share_into": 3}
            optimizer.step()
            optimizer.zero_grad()
        calls.clear()
        run.evaluate(data, lambda output, _: output.mean())
        assert calls == {"gather_into": 3}
        return dict(model.state_dict())

    assert_same(on_ranks(4 * replicas, job), alone(plainly), bound)


@pytest.mark.slow
def test_an_evaluation_before_the_update_leaves_no_old_weights_gathered():
    def job(layout):
        net, data = Routed(), torch.utils.data.TensorDataset(torch.randn(16, 6), torch.ones(16))
        model = dtf.DistributedModel(net, layout)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        run = dtf.Run(data, model, optimizer, steps=2, batch_size=8, micro_batch_size=2, shuffle=False)
        for step in run:
            step.forward_backward(masked_mean)
            run.evaluate(data, lambda output, _: output.mean())
            optimizer.step()
            optimizer.zero_grad()
        return dict(model.state_dict())

    assert_same(on_ranks(4, job, {"pipeline": 2, "sharded": 2}), alone(job, "data"))


def generations(name, model, seed=3):
    """Greedy and sampled tokens, from prompts of two lengths."""
    model.eval()
    torch.manual_seed(seed)
    if name == "gpt":
        return [model.generate(b"\1\2\3", 20)]
    prompts = torch.tensor([[0, 0, 5, 6, 7], [1, 2, 3, 4, 9]])
    given = {"input_ids": prompts, "attention_mask": (prompts != 0).long(), "max_new_tokens": 8, "pad_token_id": 0}
    ways = [{}, {"do_sample": True}, {"num_beams": 2}, {"use_cache": False}]
    return [model.generate(**given, **way).tolist() for way in ways]


def lively(name):
    """With weights so large that each token depends on all before it."""
    model = layouts.build(name.removesuffix("-lora"))
    for parameter in model.parameters():
        if parameter.dim() > 1:
            nn.init.normal_(parameter, std=0.4)
    if name == "mistral":
        model.config.sliding_window = 4
    if name.endswith("-lora"):
        import peft

        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout", "ranks"),
    [
        ("gpt", "pipeline", 3),
        ("llama-64", [dtf.Pipeline(2, schedule="interleaved"), dtf.Sharded(2)], 4),
        long("gpt2", "pipeline", 3),
        long("mistral", "pipeline", 2),
        long("llama-64-lora", {"pipeline": 2, "sharded": 2}, 4),
        long("llama-64", {"pipeline": 2, "sharded": 2, "tensor": 2}, 8),
    ],
)
def test_generate_gives_every_rank_the_tokens_of_one_process(name, layout, ranks):
    def job():
        model = dtf.DistributedModel(lively(name), layout)
        stage = dtf.init().rank * model.parallelism["pipeline"] // ranks
        return generations(name, model, seed=3 + stage)  # The first stage's seed counts.

    assert on_ranks(ranks, job) == [alone(lambda: generations(name, lively(name)))] * ranks


@pytest.mark.slow
def test_predict_generates_between_steps_of_training():
    def job(layout):
        model = dtf.DistributedModel(lively("gpt"), layout)
        optimizer, texts = layouts.adam(model), layouts.texts(5)
        run = dtf.Run(texts, model, optimizer, steps=2, batch_size=4, micro_batch_size=1, collate_fn=layouts.collate)

        def forward(batch):
            tokens = batch["tokens"]
            return [(model.generate(bytes(tokens[0].tolist()), 4), model(tokens)[0, -1].argmax().item())]

        found = []
        for step in run:
            step.forward_backward(layouts.loss_of, inputs=layouts.inputs_for("gpt"), weight=layouts.count)
            optimizer.step()
            optimizer.zero_grad()
            found.append(run.predict(texts, forward=forward))
        return found

    assert on_ranks(4, job, {"pipeline": 2, "sharded": 2}) == on_ranks(2, job, "data") * 2


@pytest.mark.slow
def test_a_generate_that_a_pipeline_cannot_run_is_refused():
    class Generator(Conditioned):
        def generate(self, body):
            return body(self)

    def job():
        model, x = dtf.DistributedModel(Generator(), dtf.Pipeline(shared=["shift"])), torch.ones(1, 6)
        rank = dtf.init().rank
        for body, message in [
            (lambda net: net.head(x), "head is called outside the model's forward"),
            (lambda net: net.blocks[0](x, x), "blocks.0 is called outside the model's forward"),
            (lambda net: net(x + rank), "from the same prompt"),
            (lambda net: [net(x) for _ in range(1 + rank)][0], "from the same prompt"),  # noqa: RUF015
        ]:
            with pytest.raises(UsageError, match=message):
                model.generate(body)
        with pytest.raises(UsageError, match="from another pipeline stage"):
            dtf.DistributedModel(Generator(), "pipeline").generate(lambda net: net(x))

    on_ranks(2, job)
