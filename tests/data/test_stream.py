import itertools

import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

import dtf
from tests.lab import marks
from tests.lab.models import assert_same, in_order, mlp, plain_training, points, train, train_noting_order
from tests.lab.ranks import alone, on_ranks, run_ranks
from tests.train.test_equivalence import set_up


class Points(IterableDataset):
    def __init__(self, noise=0.0):
        self.noise = noise

    def __iter__(self):
        worker = get_worker_info()
        for x, y in itertools.islice(points(), worker.id if worker else 0, None, worker.num_workers if worker else 1):
            yield x + self.noise * torch.randn(6), y


class Resumable(IterableDataset):
    """Notes every sample that it reads, in a file since it may be in a worker."""

    def __init__(self, notes):
        self.next, self.notes = 0, notes

    def __iter__(self):
        while self.next < 50:
            self.next += 1
            with open(self.notes, "a") as file:  # noqa: PTH123
                print(self.next - 1, file=file)
            x, y = points()[self.next - 1]
            yield x + torch.randn(6), y
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


@pytest.mark.parametrize(("size", "workers"), [(1, 0), (3, 0), (2, 2)])
def test_a_stream_matches_plain_pytorch(size, workers):
    states = on_ranks(size, lambda: train(*set_up(mlp(), Points(), epochs=2, batch_size=16, num_workers=workers)))
    assert_same(states, alone(lambda: plain_training(mlp(), in_order(points(), 16, 2)))[0])


def until(dataset, directory, stop_at, workers=0, steps=10, batch_size=16):
    options = {"steps": steps, "batch_size": batch_size, "directory": directory, "num_workers": workers}
    run, model, optimizer = set_up(mlp(), dataset, **options)
    return train(run, model, optimizer, lambda step: step.number == stop_at and run.stop())


@pytest.mark.parametrize("stop_at", [1, 3, 5])
@pytest.mark.long
def test_a_random_stream_resumes_by_skipping(stop_at):
    on_ranks(2, until, Points(1), "run", stop_at)
    assert_same(on_ranks(3, until, Points(1), "run", None), alone(until, Points(1), "unbroken", None))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("stop_at", "first"), [(89, 16), *marks.long((33, 16), (47, 32), (49, 32), (54, 0))])
@pytest.mark.slow
def test_a_stream_resumes_from_its_state(tmp_path, workers, stop_at, first):
    """From one of 16 to 31 steps before the checkpoint, so that the state can be tried on known samples."""
    on_ranks(2, until, Resumable("before"), "run", stop_at, workers, 95, 1)
    states = on_ranks(2, until, Resumable("after"), "run", None, workers, 95, 1)
    assert (tmp_path / "after").read_text().split()[0] == str(first)
    assert_same(states, alone(until, Resumable("unbroken.txt"), "unbroken", None, 0, 95, 1))


class ResumesOnce(IterableDataset):
    """A loaded state says where the next pass alone begins."""

    first = taken = 0

    def __iter__(self):
        self.taken, self.first = self.first, 0
        for sample in itertools.islice(points(), self.taken, None):
            self.taken += 1
            yield sample

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.first = state["taken"]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.slow
def test_a_state_from_the_end_of_an_epoch_does_not_empty_the_next(workers):
    alone(until, ResumesOnce(), "run", 3, workers)
    assert_same([alone(until, ResumesOnce(), "run", None, workers)], alone(until, Points(), "unbroken", None))


class OwnShard(IterableDataset):
    """Rank 0 has 31 samples, rank 1 has 9, and rank 2 none."""

    def __iter__(self):
        for index in [range(31), range(31, 40), []][dtf.init().rank]:
            yield *points()[index], index


def own_shards(stop_at=None, workers=0):
    run, model, optimizer = set_up(
        mlp(), OwnShard(), epochs=2, batch_size=12, micro_batch_size=2, directory="run", num_workers=workers
    )
    return train_noting_order(run, model, optimizer, stop_at)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_ranks_that_run_out_at_different_times_lose_no_sample(workers):
    order = on_ranks(3, own_shards, 4, workers)[0][1]
    assert "shards itself" in run_ranks(2, own_shards)[0].error
    states, orders = zip(*on_ranks(3, own_shards, None, workers), strict=True)
    order += orders[0]
    assert [sorted(epoch) for epoch in torch.cat(order).view(2, 40).tolist()] == [list(range(40))] * 2
    assert_same(states, alone(lambda: plain_training(mlp(), [points()[index] for index in order]))[0])


def test_streams_that_part_later_are_an_error():
    def stream():
        yield from itertools.islice(points(), 8)
        yield from itertools.islice(points(), 8 + dtf.init().rank, None, 2)

    for end in run_ranks(2, lambda: train(*set_up(mlp(), stream(), epochs=1, batch_size=8))):
        assert "began alike but now differ" in end.error


def test_a_generator_that_runs_dry_saves_and_says_so(tmp_path):
    for end in run_ranks(2, lambda: until((sample for sample in points()), "run", None)):
        assert "use epochs=1" in end.error
    assert (tmp_path / "run/checkpoints/step-00000004/manifest.json").exists()
