import itertools
import random
from collections import defaultdict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dtf
from dtf.parallel.pipeline.p2p import most_unconfirmed
from dtf.parallel.pipeline.plan import balance
from dtf.parallel.pipeline.schedules import actions
from tests.lab.models import assert_same, in_order, metrics, mlp, plain_training, points
from tests.lab.ranks import alone, on_ranks, run_ranks


@pytest.mark.parametrize(("schedule", "rounds"), [("1f1b", 1), ("gpipe", 1), ("interleaved", 2), ("interleaved", 3)])
def test_every_order_runs_to_its_end_over_links_that_keep_order(schedule, rounds):
    for ranks, count in itertools.product(range(2, 7), range(26)):
        stages = ranks * rounds
        left = [actions(schedule, rank, ranks, stages, count) for rank in range(ranks)]
        assert sorted(sum(left, [])) == list(itertools.product([False, True], range(stages), range(count)))  # noqa: RUF017
        links, held = defaultdict(list), [set() for _ in left]
        while any(left):
            before = sum(map(len, left))
            for rank in range(ranks):
                if not left[rank]:
                    continue
                forward, stage, number = left[rank][0]
                step = 1 if forward else -1
                inbox, outbox = links[forward, rank], links[forward, (rank + step) % ranks]
                if (stage - step in range(stages) and not inbox) or len(outbox) > most_unconfirmed(stages):
                    continue
                assert stage - step not in range(stages) or inbox.pop(0) == (stage, number)
                outbox += [(stage + step, number)] * (stage + step in range(stages))
                (held[rank].add if forward else held[rank].remove)((stage, number))
                assert schedule != "1f1b" or len(held[rank]) <= ranks - rank
                left[rank].pop(0)
            assert sum(map(len, left)) < before, "deadlock"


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
