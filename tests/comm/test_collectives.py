import math
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

import dtf
from tests.lab.ranks import on_ranks, run_ranks


def check_collectives():
    """Shared with the GPU tests."""
    world = dtf.init()
    rank, size, device = world.rank, world.size, world.device
    everyone = [(torch.arange(6.0 * size, device=device).view(6, size) + 10 * other).t() for other in range(size)]
    mine, stacked = everyone[rank].clone(), torch.stack(everyone)
    for op, expected in [
        ("sum", stacked.sum(0)),
        ("mean", stacked.mean(0)),
        ("max", stacked.amax(0)),
        ("min", stacked.amin(0)),
    ]:
        torch.testing.assert_close(dtf.all_reduce(mine, op), expected)
        torch.testing.assert_close(dtf.reduce_scatter(mine, op), expected[rank : rank + 1])
    torch.testing.assert_close(dtf.all_gather(mine), torch.cat(everyone))
    torch.testing.assert_close(dtf.broadcast(mine, src=size - 1), everyone[-1])
    for result in (dtf.all_reduce(mine), dtf.all_gather(mine), dtf.broadcast(mine), dtf.reduce_scatter(mine)):
        result.zero_()
    assert torch.equal(mine, everyone[rank])

    assert dtf.all_reduce(2**70 + rank) == size * 2**70 + sum(range(size))
    assert dtf.all_reduce(0.5 if rank else 0) == (size - 1) / 2
    assert dtf.all_reduce(np.float32(rank + 1), "product") == math.factorial(size)
    assert math.isnan(dtf.all_reduce(math.nan if rank == size - 1 else 1.0, "max"))
    assert dtf.all_gather(rank) == list(range(size))
    assert dtf.all_gather(torch.tensor(rank)).tolist() == list(range(size))
    assert dtf.all_gather(torch.full((rank, 1), rank, dtype=torch.int16)).tolist() == [
        [r] for r in range(size) for _ in range(r)
    ]
    assert dtf.all_reduce(torch.tensor([True, False])).tolist() == [size, 0]

    pairs = [("a", torch.ones(2, dtype=torch.bfloat16)), ("b", {"n": 1, "t": torch.full((2,), 2.0)})]
    total = dtf.all_reduce(dict(reversed(pairs) if rank else pairs))
    assert (total["a"].tolist(), total["b"]["n"], total["b"]["t"].tolist()) == ([size] * 2, size, [2 * size] * 2)
    sent = dtf.broadcast({"name": "x", "array": np.arange(3), "flag": torch.tensor(True)} if rank == 0 else None)
    assert (sent["name"], sent["array"].tolist(), sent["flag"].item()) == ("x", [0, 1, 2], True)
    dtf.barrier()


@pytest.mark.parametrize("size", [1, 2, 3])
def test_values(size):
    on_ranks(size, check_collectives)


def test_a_group():
    def job():
        rank, group = dtf.init().rank, dist.new_group([0, 2])
        if rank == 1:
            with pytest.raises(dtf.DtfError, match="not in that group"):
                dtf.barrier(group=group)
            return None
        dtf.barrier(group=group)
        return (
            dtf.all_reduce(torch.tensor(rank + 1), group=group).item(),
            dtf.all_gather(rank, group=group),
            dtf.broadcast(torch.tensor(rank), src=2, group=group).item(),
            dtf.reduce_scatter(torch.tensor([1.0, 2.0]), group=group).item(),
        )

    assert on_ranks(3, job) == [(4, [0, 2], 2, 2.0), None, (4, [0, 2], 2, 4.0)]


def test_barrier_waits():
    def job():
        time.sleep(0.3 * dtf.init().rank)
        arrived = time.monotonic()
        dtf.barrier()
        return arrived, time.monotonic()

    arrivals, departures = zip(*on_ranks(3, job), strict=True)
    assert min(departures) >= max(arrivals)


def skip_one():
    if dtf.init().rank != 1:
        dtf.all_reduce(torch.ones(2))
    dtf.barrier()


def end_early(leaver):
    dtf.barrier()
    if dtf.init().rank != leaver:
        dtf.all_reduce(1)


def test_a_rank_that_skips_a_collective_is_named_with_its_line():
    line = skip_one.__code__.co_firstlineno
    for end in run_ranks(3, skip_one):
        assert f"ranks 0, 2 are in all_reduce(sum) at {__file__}:{line + 2}" in end.error
        assert f"rank 1 is in barrier at {__file__}:{line + 3}" in end.error


@pytest.mark.parametrize("leaver", [0, 1])
def test_a_rank_that_ends_early_is_named(leaver):
    error = run_ranks(2, end_early, leaver)[1 - leaver].error
    assert f"lost contact with rank {leaver}" in error
    assert f"was last in barrier at {__file__}:{end_early.__code__.co_firstlineno + 1}" in error


@pytest.mark.slow
def test_a_rank_that_never_comes_is_named_at_the_timeout():
    def job():
        from dtf.rpc import control

        if dtf.init().rank == 1:
            time.sleep(2)
        else:
            control.current().timeout_s = 0.3
            dtf.barrier()

    assert "for rank 1 in barrier" in run_ranks(2, job)[0].error


def test_wrong_values_are_errors_on_every_rank_and_the_job_goes_on():
    def job():
        rank = dtf.init().rank
        for call, message in [
            (lambda: dtf.all_reduce(torch.ones(2 + rank)), r"rank 1 is passing value: torch.float64 \[3\]"),
            (lambda: dtf.all_reduce({f"key{rank}": 1}), "key1"),
            (lambda: dtf.all_reduce("text"), "is a str"),
            (lambda: dtf.all_reduce(1, "average"), "op must be one of"),
            (lambda: dtf.reduce_scatter(torch.ones(3)), "2 equal parts"),
            (lambda: dtf.reduce_scatter(1), "single number"),
            (lambda: dtf.broadcast(1, src=2), "src is 2"),
        ]:
            with pytest.raises(dtf.DtfError, match=message):
                call()
        return dtf.all_reduce(1)

    assert on_ranks(2, job) == [2, 2]
