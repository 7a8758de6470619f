"""A resumed stream gives the samples that a plain loop over it gives."""

import itertools
import random
import threading
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

import dtf
from dtf.data.schedule import Schedule
from dtf.data.stream.introspection import copy_of
from dtf.data.stream.resume import ResumePlanner
from dtf.data.stream.source import IterableSource
from dtf.errors import UsageError
from tests.lab import marks
from tests.lab.ranks import alone, on_ranks, run_ranks

ROWS, BATCH = 200, 4
SCHEDULE = Schedule(BATCH, None, 0, False, None, 0, 1)


def rows(first=0, count=ROWS, shards=4):
    import datasets

    return datasets.Dataset.from_dict({"id": range(first, first + count)}).to_iterable_dataset(shards)


def shuffled(**options):
    return rows(**options).shuffle(seed=1, buffer_size=30)


def generated():
    import datasets

    return datasets.IterableDataset.from_generator(lambda: ({"id": number} for number in range(ROWS)))


def mixed(*sources, **options):
    import datasets

    return datasets.interleave_datasets(list(sources), **options)


def seldom_shuffled():
    """Few steps end with a row of the shuffled source."""
    return mixed(rows(), shuffled(first=1000), probabilities=[0.97, 0.03], seed=3)


class Wrapper(IterableDataset):
    """Forwards the state, but not set_epoch."""

    def __init__(self, inner, passes=1):
        self.inner, self.passes = inner, passes

    def __iter__(self):
        for _ in range(self.passes):
            yield from self.inner

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class Endless(Wrapper):
    def __iter__(self):
        while True:
            yield from self.inner


class Buffered(IterableDataset):
    """Its state leaves out its buffer."""

    def __init__(self, first=0):
        self.first, self.read, self.buffer = first, 0, []

    def __iter__(self):
        while self.read < ROWS or self.buffer:
            while self.read < ROWS and len(self.buffer) < 7:
                self.buffer.append({"id": self.first + self.read})
                self.read += 1
            yield self.buffer.pop(self.read * 5 % len(self.buffer))
        self.read = 0

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.read = state["read"]


class Reshuffled(IterableDataset):
    """Each epoch's order depends on the epochs before it, and there is no state."""

    def __init__(self):
        self.generator = random.Random(0)

    def __iter__(self):
        return ({"id": number} for number in self.generator.sample(range(ROWS), ROWS))


def peeked():
    stream = rows()
    next(iter(stream))
    return stream


def doubled(batch):
    return {"id": [number + extra for number in batch["id"] for extra in (0, 1000)]}


STREAMS = {
    "shuffled": shuffled,
    "buffered": Buffered,
    "wrapped": lambda: Wrapper(shuffled()),
    "wrapped plain": lambda: Wrapper(rows()),
    "endless": lambda: Endless(rows()),
    "seldom shuffled": seldom_shuffled,
    "plain": rows,
    "peeked": peeked,
    "generated": lambda: generated().shuffle(seed=2, buffer_size=16),
    "batched map": lambda: rows(count=110).map(doubled, batched=True, batch_size=7),
    "wrapped map": lambda: Wrapper(generated().map(doubled, batched=True, batch_size=7)),
    "shuffled map": lambda: shuffled().map(doubled, batched=True, batch_size=7).with_format("torch"),
    "filter": lambda: rows(count=300).filter(lambda row: row["id"] % 3),
    "interleaved": lambda: mixed(rows(count=90), rows(1000, 70), stopping_strategy="all_exhausted"),
    "drawn": lambda: mixed(rows(), rows(1000), probabilities=[0.7, 0.3], seed=0),
    "skip and take": lambda: rows(count=300).skip(13).take(190),
    "shuffled and skipped": lambda: shuffled().skip(13).take(170),
}


def plain_order(make, steps):
    stream, order, epoch = make(), [], 0
    while len(order) < steps:
        if hasattr(stream, "set_epoch"):
            stream.set_epoch(epoch)
        ids = [int(row["id"]) for row in itertools.islice(stream, steps * BATCH)]
        order += [ids[first : first + BATCH] for first in range(0, len(ids), BATCH)]
        epoch += 1
    return order[:steps]


def make_run(stream, steps, **options):
    model = dtf.DistributedModel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters())
    options = {"batch_size": BATCH, "shuffle": False, "directory": "run", **options}
    return dtf.Run(stream, model, optimizer, steps=steps, **options), model


def ids_of(step, model):
    mine = torch.zeros(0, dtype=torch.long)
    for batch in step:
        step.backward(model(batch["id"].double()[:, None]).mean())
        mine = torch.cat([mine, batch["id"]])
    model.zero_grad()
    return dtf.all_gather(mine).tolist()


def order_until(make, steps, workers=0, **options):
    run, model = make_run(make(), steps, num_workers=workers, **options)
    return [ids_of(step, model) for step in run]


def in_pieces(make, ends, workers):
    """A new stream and a new Run for each piece."""
    return [ids for end in ends for ids in order_until(make, end, workers)], plain_order(make, ends[-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "workers"),
    [
        *(quicker := [("shuffled", 0), ("endless", 0)]),
        *marks.long(*(case for case in itertools.product(STREAMS, (0, 1)) if case not in quicker)),
    ],
)
def test_a_resumed_stream_gives_the_samples_of_a_plain_loop(name, workers):
    found, expected = alone(in_pieces, STREAMS[name], [5, 37, 50, 53, 90, 120], workers)
    assert found == expected


@pytest.mark.parametrize("make", [Buffered, Reshuffled])
@pytest.mark.slow
def test_a_stream_with_more_state_than_it_tells(make):
    found, expected = alone(in_pieces, make, [37, 50, 90, 110], 0)
    assert found == expected


@pytest.mark.slow
def test_a_shuffled_stream_resumes_on_other_ranks_and_with_a_worker():
    pieces = [(2, 40, 0), (3, 70, 1), (1, 110, 0)]
    found = [ids for size, end, workers in pieces for ids in on_ranks(size, order_until, shuffled, end, workers)[0]]
    assert found == alone(plain_order, shuffled, 110)


@pytest.mark.long
def test_a_shuffled_stream_that_is_split_by_node():
    def split():
        from datasets.distributed import split_dataset_by_node

        return split_dataset_by_node(shuffled(), dtf.init().rank, 2)

    def plain():
        stream, order = split(), []
        for epoch in range(2):
            stream.set_epoch(epoch)
            order += [row["id"] for row in stream]
        return order

    found = [ids for end in (40, 70, 100) for ids in on_ranks(2, order_until, split, end)[0]]
    expected = on_ranks(2, plain)
    assert [[number for ids in found for number in ids[2 * rank : 2 * rank + 2]] for rank in range(2)] == expected


def shares_after(stream, position, count, *, workers=0):
    dtf.init()
    source = IterableSource(stream, SCHEDULE, None, workers, False)
    with closing(source.batches(position)) as shares:
        taken = list(itertools.islice(shares, count))
    return [share.micro_batches[0].data["id"].tolist() for share in taken], taken[-1].position


@pytest.mark.parametrize("make", [Buffered, *marks.long(shuffled)])
def test_a_position_with_only_a_state(make):
    """As the first checkpoints of format 1 have."""

    def job():
        stream = make()
        list(stream)
        if hasattr(stream, "set_epoch"):
            stream.set_epoch(1)
        list(itertools.islice(stream, 40))
        first, position = shares_after(
            make(), {"epoch": 1, "taken": 40, "state": stream.state_dict(), "ended": False}, 9
        )
        return first + shares_after(make(), position, 51)[0], plain_order(make, 120)[60:]

    found, expected = alone(job)
    assert found == expected


@pytest.mark.long
def test_a_position_with_only_a_state_keeps_the_order_that_its_worker_had():
    def job():
        _, position = shares_after(shuffled(), {"epoch": 0, "taken": 40, "state": {}, "ended": False}, 5, workers=1)
        loader = torch.utils.data.DataLoader(shuffled(), BATCH, num_workers=1)
        return shares_after(shuffled(), position, 35, workers=1)[0], [batch["id"].tolist() for batch in loader][15:]

    found, expected = alone(job)
    assert found == expected


@pytest.mark.parametrize("steps", [40, 45])
def test_another_stream_is_refused_also_by_a_finished_run(steps):
    alone(order_until, Buffered, 40)
    (end,) = run_ranks(1, order_until, lambda: Buffered(first=1), steps)
    assert "does not give the samples that this run had read" in end.error


def test_a_stream_that_differs_only_later_is_refused():
    alone(order_until, lambda: ({"id": number} for number in range(99)), 10)
    (end,) = run_ranks(1, order_until, lambda: ({"id": number} for number in range(99) if number != 20), 15)
    assert "does not give the samples that this run had read" in end.error


def test_a_changed_stream_goes_on_if_that_is_allowed():
    def job():
        other = partial(Buffered, first=1)
        order_until(Buffered, 40)
        return order_until(other, 45, allow_changes=True) + order_until(other, 50), plain_order(other, 50)[40:]

    found, expected = alone(job)
    assert found == expected


@pytest.mark.parametrize("make", [Reshuffled, lambda: ({"id": number} for number in range(ROWS))])
def test_a_further_loop_goes_on_where_a_break_left_the_stream(make):
    def job():
        (run, model), order = make_run(make(), 12), []
        for step in run:
            if step.number == 3:
                break
            order.append(ids_of(step, model))
        for step in run:
            order.append(ids_of(step, model))
            if step.number == 7:
                break
        return order + [ids_of(step, model) for step in run], plain_order(make, 12)

    found, expected = alone(job)
    assert found == expected


@pytest.mark.long
def test_a_datasets_stream_can_be_copied_and_resumes_from_its_state():
    def job():
        position = shares_after(rows(), {}, 40)[1]
        return copy_of(rows()) is not None, ResumePlanner(rows(), SCHEDULE, position).make_plan().start.taken

    assert alone(job) == (True, 16 * BATCH)


def test_the_copy_for_a_trial_does_not_read_a_corpus_into_memory():
    stream = Buffered()
    stream.shards, stream.order = [np.memmap("tokens", np.uint8, "w+", shape=100)], np.arange(5)
    spare = copy_of(stream)
    assert spare.shards[0] is stream.shards[0] and spare.order is not stream.order


class Curriculum(IterableDataset):
    """Its state is exact, and the loop raises its level."""

    def __init__(self, first=0, length=1000):
        self.first, self.length, self.read, self.level = first, length, 0, 0

    def __iter__(self):
        while self.read < self.length:
            self.read += 1
            yield {"id": self.first + self.read + 1000 * self.level}
        self.read = 0

    def state_dict(self):
        return {"read": self.read, "level": self.level}

    def load_state_dict(self, state):
        self.read, self.level = state["read"], state["level"]


class LockedBuffered(Buffered):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class Locked(Curriculum):
    """It cannot be copied."""

    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class LateCurriculum(Curriculum):
    """The level does not show in the samples until long after the loop has raised it."""

    def __iter__(self):
        while True:
            self.read += 1
            yield {"id": self.read + (1000 * self.level if self.read > 190 else 0)}


class BufferedCurriculum(Buffered):
    level = 0

    def __iter__(self):
        return ({"id": row["id"] + 1000 * self.level} for row in super().__iter__())

    def state_dict(self):
        return {"read": self.read, "level": self.level}

    def load_state_dict(self, state):
        self.read, self.level = state["read"], state["level"]


def steer(source, steps, position=None, *, allow_changes=False):
    """The ids of some steps, in which the loop raises the stream's level now and then, and the position after them."""
    dtf.init()
    stream, order = IterableSource(source, SCHEDULE, None, 0, False), []
    stream.allows_changes = allow_changes
    with closing(stream.batches(position or {})) as shares:
        for number in steps:
            share = next(shares)
            order += share.micro_batches[0].data["id"].tolist()
            if number % 10 == 9:
                source.level += 1
    position = stream.with_current_state(share.position)
    stream.close()
    return order, position


@pytest.mark.slow
def test_a_stream_that_the_loop_changes_goes_on_from_its_state():
    def job():
        cases = [Curriculum, Locked, LateCurriculum, partial(Curriculum, length=90), partial(Curriculum, length=178)]
        for make, end in itertools.product(cases, (15, 40, 45)):
            first, position = steer(make(), range(end))
            assert first + steer(make(), range(end, 60), position)[0] == steer(make(), range(60))[0], (make, end)
        position = steer(Curriculum(), range(45))[1]
        only_state = {key: position[key] for key in ("epoch", "taken", "ended", "state")}
        assert steer(Curriculum(), [45], only_state)[0] == [4181, 4182, 4183, 4184]
        with pytest.raises(UsageError, match="does not give the samples"):
            steer(Curriculum(first=1), [45], position)
        assert steer(Curriculum(first=1), [45], position, allow_changes=True)[0] == [4182, 4183, 4184, 4185]

    alone(job)


def test_a_state_that_loses_a_buffer_is_used_only_if_the_script_allows_it():
    def job():
        position = steer(BufferedCurriculum(), range(35))[1]
        with pytest.raises(dtf.DtfError, match="such as a buffer"):
            steer(BufferedCurriculum(), [35], position)
        return [number // 1000 for number in steer(BufferedCurriculum(), [35], position, allow_changes=True)[0]]

    (end,) = run_ranks(1, job)
    assert end.value == [3] * BATCH
    assert "goes on from its state_dict" in end.stderr


def test_a_stream_that_cannot_be_copied_and_loses_a_buffer():
    def job():
        position = shares_after(LockedBuffered(), {}, 35)[1]
        return shares_after(LockedBuffered(), position, 5)[0], shares_after(LockedBuffered(), {}, 40)[0][35:]

    resumed, unbroken = alone(job)
    assert resumed == unbroken


class OnHost(Curriculum):
    """The same samples on each host, apart from what `kind` names."""

    def __init__(self, kind, host, first=0):
        super().__init__(first)
        self.kind, self.host, self.numpy, self.python = kind, host, np.random.default_rng(), random.Random()

    def __iter__(self):
        fresh = np.random.default_rng()
        for row in super().__iter__():
            x = torch.linspace(0, row["id"], 5000 if self.kind == "rounding" else 2)
            extra = {
                "rounding": torch.nextafter(x, x + self.host),
                "path": f"/scratch/job{self.host}/shard0.tar",
                "numpy": x + self.numpy.normal(),
                "python": self.python.random() < 0.2,
                "fresh": x + fresh.normal(),
            }
            yield {**row, "extra": extra[self.kind]}


class Stateless(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


@pytest.mark.parametrize("form", [Stateless, *marks.long(Wrapper, iter)])
def test_rounding_paths_and_augmentation_with_no_seed_are_not_other_data(form):
    def job():
        for kind in ("rounding", "path", "numpy", "python", "fresh"):
            position = shares_after(form(OnHost(kind, 0)), {}, 35)[1]
            assert shares_after(form(OnHost(kind, 1)), position, 1)[0] == [[141, 142, 143, 144]], kind
            with pytest.raises(UsageError, match="does not give the samples"):
                shares_after(form(OnHost(kind, 1, first=1)), position, 1)

    alone(job)


def test_a_seeded_generator_does_not_excuse_other_data():
    class Other(Reshuffled):
        def __iter__(self):
            return ({"id": row["id"] + 1} for row in super().__iter__())

    def job():
        with pytest.raises(UsageError, match="does not give the samples"):
            shares_after(Other(), shares_after(Reshuffled(), {}, 5)[1], 1)

    alone(job)


@pytest.mark.slow
def test_a_shuffle_is_checked_at_the_first_start():
    def job():
        for stream in (rows().shuffle(), Wrapper(rows().shuffle().map(dict))):
            with pytest.raises(UsageError, match="seed=0"):
                order_until(lambda stream=stream: stream, 1)
        order_until(lambda: rows().shuffle(generator=np.random.default_rng(1)), 1)
        with pytest.raises(UsageError, match="does not give the samples"):
            order_until(lambda: rows().shuffle(seed=2), 2)

    (end,) = run_ranks(1, job)
    assert not end.error
    assert end.stderr.count("a resume will read the epoch again") == 1


@pytest.mark.slow
def test_skipping_leaves_out_the_seeds_only_while_the_stream_draws_nothing():
    def job():
        seeds = set()

        def note(row):
            seeds.add(torch.initial_seed())
            return row

        def noting():
            return shuffled(count=3000).map(note)

        def drawing():
            return shuffled(count=3000).filter(lambda row: row["id"] % 50 or random.random() < 0.5)

        for stream in (drawing, noting):
            expected = shares_after(stream(), {}, 410)[0][400:]
            position = shares_after(stream(), {}, 400)[1]
            seeds.clear()
            assert shares_after(stream(), position, 10)[0] == expected
        return len(seeds)

    assert alone(job) < 400


@pytest.mark.slow
def test_a_run_saves_what_the_loop_changed_in_the_checkpoints_own_step():
    def train(steps, directory):
        stream, model, seen = Curriculum(), torch.nn.Linear(1, 1), []
        for step in dtf.Run(stream, model, [], steps=steps, batch_size=2, directory=directory):
            seen += [batch["id"].tolist() for batch in step]
            stream.level += 1
        return seen

    assert alone(train, 3, "run") + alone(train, 6, "run") == alone(train, 6, "unbroken")
