"""Gradients through the collectives, against autograd on all ranks' tensors in one process."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader

import dtf
from tests.lab.models import assert_same, in_order, mlp, plain_training, points
from tests.lab.ranks import alone, on_ranks, run_ranks

REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin, "product": torch.prod}


def compare_with_autograd(members, group=None):
    size, rank = len(members), members.index(dtf.init().rank)
    generator = torch.Generator().manual_seed(0)

    def check(collective, plainly, shapes):
        terms = [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]
        losses = [(plainly(terms, other) * (other + 1)).sin().sum() for other in range(size)]
        expected = torch.autograd.grad(sum(losses), terms, materialize_grads=True)[rank]
        mine = terms[rank].detach().requires_grad_()
        (collective(mine) * (rank + 1)).sin().sum().backward()
        torch.testing.assert_close(torch.zeros_like(mine) if mine.grad is None else mine.grad, expected)

    equal = [(2 * size, 3)] * size
    for op, reduce in REDUCTIONS.items():
        check(lambda x: dtf.all_reduce(x, op, group=group), lambda xs, _: reduce(torch.stack(xs), 0), equal)  # noqa: B023
        check(
            lambda x: dtf.reduce_scatter(x, op, group=group),  # noqa: B023
            lambda xs, other: reduce(torch.stack(xs), 0).chunk(size)[other],  # noqa: B023
            equal,
        )
    check(lambda x: dtf.all_gather(x, group=group), lambda xs, _: torch.cat(xs), [(n, 3) for n in range(size)])
    check(lambda x: dtf.all_gather({"x": x, "n": 1}, group=group)["x"], lambda xs, _: torch.stack(xs), [()] * size)
    check(lambda x: dtf.broadcast({"x": x}, members[-1], group=group)["x"], lambda xs, _: xs[-1], equal)


@pytest.mark.parametrize("size", [1, 3])
def test_every_collective(size):
    on_ranks(size, compare_with_autograd, list(range(size)))


def test_on_a_group():
    def job():
        rank, group = dtf.init().rank, dist.new_group([0, 2])
        if rank != 1:
            compare_with_autograd([0, 2], group)
        dtf.barrier()

    on_ranks(3, job)


def contrastive(model, batch, gather=lambda x: x, first=lambda _: 0):
    """Each rank's own rows of the similarities, as in CLIP."""
    queries, keys = model(batch[0]), model(batch[0].flip(1))
    return F.cross_entropy(queries @ gather(keys).T, torch.arange(len(queries)) + first(len(queries)))


def gathered(model, batch):
    return contrastive(model, batch, dtf.all_gather, lambda rows: sum(dtf.all_gather(rows)[: dtf.init().rank]))


def in_a_run(parallelism, samples):
    model = dtf.DistributedModel(mlp(), parallelism)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    for step in dtf.Run(points(samples), model, optimizer, epochs=1, batch_size=8, shuffle=False):
        for batch in step:
            step.backward(gathered(model, batch))
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def in_a_plain_loop(parallelism, samples):
    model = dtf.DistributedModel(mlp(), parallelism)
    return plain_training(model, model.shard(DataLoader(points(samples), batch_size=8)), gathered)[0]


@pytest.mark.parametrize(
    ("loop", "parallelism"), [(in_a_run, "data"), (in_a_run, "sharded"), (in_a_plain_loop, "data")]
)
def test_contrastive_training_on_uneven_parts(loop, parallelism):
    expected = alone(lambda: plain_training(mlp(), in_order(points(21), 8), contrastive)[0])
    assert_same(on_ranks(3, loop, parallelism, 21), expected, 1e-8)


@pytest.mark.parametrize(
    ("loop", "parallelism", "message"), [(in_a_plain_loop, "data", "filler"), (in_a_run, "tensor", "same samples")]
)
def test_samples_that_would_count_twice_are_refused(loop, parallelism, message):
    assert message in run_ranks(2, loop, parallelism, 1)[1].error


def test_a_bucket_that_only_one_rank_has_filled_waits_for_the_collective():
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(1)
            self.encoder, self.heads = torch.nn.Linear(4, 4), torch.nn.ModuleList(torch.nn.Linear(4, 300) for _ in "ab")

    def job(ranks, gather):
        net, x = Net(), torch.arange(16.0).view(2, 2, 4).sin()
        model = dtf.DistributedModel(net, dtf.Data(bucket_mb=0.001)) if gather else net
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            features = gather(net.encoder(x[dtf.init().rank])) if gather else net.encoder(x.flatten(0, 1))
            losses = [net.heads[rank](features).square().mean() for rank in ranks or [dtf.init().rank]]
            (sum(losses) / len(losses)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return net.state_dict()

    assert_same(on_ranks(2, job, None, dtf.all_gather, timeout_s=60), alone(job, [0, 1], None))
