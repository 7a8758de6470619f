"""A stream in shards: each rank reads its part, and the steps depend on neither the ranks nor the breaks."""

import itertools
import json
import os
import random
import tempfile
from collections import Counter, UserDict
from contextlib import closing
from dataclasses import dataclass, make_dataclass
from datetime import date, datetime, time, timedelta, timezone
from functools import partial
from http import HTTPStatus
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pytest
import torch

import dtf
from dtf.comm import messages
from dtf.comm.fields import as_fields, from_fields, unsendable_type
from dtf.data.schedule import Schedule
from dtf.data.stream.introspection import is_safe_to_shard
from dtf.data.stream.sharded import ShardedSource, as_sharded
from dtf.errors import UsageError
from dtf.rpc import serialization
from tests.data.test_stream_resume import Buffered, ids_of, make_run, mixed, order_until, plain_order, rows, shuffled
from tests.lab import marks
from tests.lab.language import character_tokenizer, documents, language_model, plain_loss
from tests.lab.ranks import alone, on_ranks, run_ranks

APART = 10**7
READ = []


def count_reads():
    """The samples read since the last call. A nested function would be sent to its rank with a copy of READ."""
    count = len(READ)
    READ.clear()
    return count


def generator(index, size):
    for number in range(size):
        READ.append(index)
        yield {"id": index * APART + number}


class Indexed:
    def __init__(self, index, size):
        self.index, self.size = index, size

    def __len__(self):
        return self.size

    def __getitem__(self, number):
        READ.append(self.index)
        return {"id": self.index * APART + number}


class Stateful:
    def __init__(self, index, size):
        self.index, self.size, self.done = index, size, 0

    def __iter__(self):
        while self.done < self.size:
            READ.append(self.index)
            self.done += 1
            yield {"id": self.index * APART + self.done - 1}

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Forgetful(Stateful):
    def load_state_dict(self, state):
        self.done = state["done"] + 1


def stream(kind, sizes, first=0, **options):
    return dtf.Stream(lambda index: kind(first + index, sizes[index]), len(sizes), **options)


def all_ids(sizes):
    return [index * APART + number for index, size in enumerate(sizes) for number in range(size)]


def read(data, batch_size, steps=None, position=None, *, allow_changes=False, collate=list, **options):
    """Each step's samples on one rank, and the position after them as a checkpoint would return it."""
    schedule = Schedule(batch_size, None, **{"seed": 0, "shuffle": True, "epochs": None, **options}, rank=0, size=1)
    source, found, position = ShardedSource(data, schedule, collate, 0), [], position or {}
    source.allows_changes = allow_changes
    with closing(source.batches(position)) as batches:
        for batch in itertools.islice(batches, steps):
            found.append([sample for micro_batch in batch.micro_batches for sample in micro_batch.data])
            position = batch.position
    return found, serialization.unpack(serialization.pack(source.with_current_state(position), "position"))


read_ids = partial(read, collate=lambda samples: [sample["id"] for sample in samples])


@pytest.mark.slow
def test_drawn_streams_give_each_sample_once_in_full_steps_and_resume_exactly():
    def job():
        for draw in map(random.Random, range(24)):
            sizes = [draw.choice([0, 1, 8, draw.randrange(30)]) for _ in range(draw.randint(0, 8))] + [12]
            kind, size = draw.choice([generator, Indexed, Stateful, Forgetful]), draw.randint(1, 12)
            data = stream(kind, sizes, buffer_size=draw.randint(1, 8), open_shards=draw.randint(1, 9))
            options = {"seed": draw.randrange(9), "shuffle": draw.random() < 0.7, "drop_last": draw.random() < 0.3}
            expected = read_ids(data, size, epochs=2, **options)[0]
            full, rest = divmod(sum(sizes), size)
            lengths = [size] * full + ([rest] if rest and not options["drop_last"] else [])
            assert list(map(len, expected)) == 2 * lengths
            for epoch in (expected[: len(lengths)], expected[len(lengths) :]):
                assert len(set(itertools.chain(*epoch)) & set(all_ids(sizes))) == sum(lengths)
            found, position = [], {}
            while (piece := read_ids(data, size, draw.randint(1, 15), position, epochs=2, **options))[0]:
                found, position = found + piece[0], piece[1]
            assert found == expected

    alone(job)


def micro_batches_until(steps, directory, workers=0):
    data = stream(Stateful, [31, 4, 0, 17, 9, 26, 12], buffer_size=4, open_shards=5)
    model, found = torch.nn.Linear(1, 1), []
    options = {"batch_size": 7, "micro_batch_size": 2, "num_workers": workers, "directory": directory}
    for step in dtf.Run(data, model, [], steps=steps, **options):
        found.append([(batch["id"].tolist(), torch.rand(()).item()) for batch in step])
    return found


@pytest.mark.slow
def test_micro_batches_are_the_same_on_any_ranks_and_workers_and_after_resumes():
    found = []
    for size, steps, workers in [(3, 5, 0), (2, 12, 2), (5, 14, 0), (1, 15, 3), (2, 30, 1)]:
        ranks = on_ranks(size, micro_batches_until, steps, "run", workers)
        found += [list(itertools.chain(*step)) for step in zip(*ranks, strict=True)]
    assert found == alone(micro_batches_until, 30, "unbroken")


def steps_until(make, steps, directory, layout="data", **options):
    """This rank's data rank, and for each step its micro-batches and the samples that it sent."""
    model = dtf.DistributedModel(torch.nn.Linear(2, 2) if layout == "data" else language_model("gpt2"), layout)
    found, exchange = [], messages.exchange
    run = dtf.Run(make(), model, [], steps=steps, directory=directory, collate_fn=list, **options)
    with pytest.MonkeyPatch.context() as patch:
        calls = []
        patch.setattr(messages, "exchange", lambda *args: calls.append(args) or exchange(*args))
        for step in run:
            found.append(([[sample["id"] for sample in batch] for batch in step if not step.is_filler], len(calls)))
            calls.clear()
    return model.data_rank, found


def joined(ranks, batch_size, micro_batch_size=None):
    """Each step's samples, after a check that each rank has the micro-batches that a map-style data set gives it."""
    size, steps = 1 + max(data_rank for data_rank, _ in ranks), []
    schedule = Schedule(batch_size, micro_batch_size, 0, True, None, 0, size)
    for number in range(len(ranks[0][1])):
        by_data_rank = {data_rank: found[number][0] for data_rank, found in ranks}
        ids = [sample for rank in range(size) for batch in by_data_rank[rank] for sample in batch]
        for data_rank, found in ranks:
            assert found[number][0] == [ids[part.start : part.stop] for part in schedule.assign(len(ids), data_rank)]
        steps.append(ids)
    return steps


UNEQUAL = [3, 61, 0, 9, 22, 6]


def unequal(kind=Stateful):
    return stream(kind, UNEQUAL, buffer_size=4)


@pytest.mark.slow
def test_unequal_shards_are_split_as_a_map_style_data_set_is_and_resume_on_other_ranks():
    found = []
    for size, steps, micro_size in [(4, 5, None), (3, 8, 4), (2, 24, None)]:
        ranks = on_ranks(size, partial(steps_until, batch_size=9, micro_batch_size=micro_size), unequal, steps, "run")
        found += joined(ranks, 9, micro_size)
    assert found == read_ids(unequal(), 9, 24)[0]
    assert sorted(itertools.chain(*found[:12])) == all_ids(UNEQUAL)


@pytest.mark.slow
def test_ranks_that_split_a_model_get_the_same_samples_and_send_none_until_a_shard_ends():
    def make():
        return stream(Stateful, [8, 30])

    job = partial(steps_until, layout={"data": 2, "tensor": 2}, batch_size=4)
    ranks = on_ranks(4, job, make, 10, "run")
    assert joined(ranks, 4) == read_ids(make(), 4, 10)[0]
    assert all([calls for _, calls in found] == [0] * 4 + [1] * 6 for _, found in ranks)


def test_a_collective_in_the_inner_loop_meets_every_rank():
    def job():
        run = dtf.Run(stream(generator, [2, 40, 6]), torch.nn.Linear(1, 1), [], epochs=1, batch_size=6)
        found = []
        for step in run:
            for batch in step:
                parts = [torch.empty_like(batch["id"]) for _ in range(3)]
                torch.distributed.all_gather(parts, batch["id"])
                found += torch.cat(parts).tolist()
        return sorted(found)

    assert on_ranks(3, job) == [all_ids([2, 40, 6])] * 3


@dataclass
class Record:
    tokens: list
    pair: tuple


def test_a_sample_arrives_as_it_was_unless_it_is_named_as_unsendable():
    record = Record([1, 2**70], (b"a", [True, 1], [3, 4], [], float("inf"), None, {1: "a"}))
    sample = [record, UserDict(a=[0.5]), np.float32(2), np.arange(3, dtype=np.uint16), torch.ones(2, 0).bfloat16()]
    assert unsendable_type(sample) is None
    assert repr(from_fields(serialization.unpack(serialization.pack(as_fields(sample), "sample")))) == repr(sample)
    record.note = "no field"
    local = make_dataclass("Local", ["field"])(1)
    for value in (record, local, object(), Counter(), np.array([None]), torch.eye(2).to_sparse(), HTTPStatus.OK):
        assert unsendable_type({"inner": [1, value]}) == type(value).__name__


def sent(sample):
    assert unsendable_type(sample) is None
    return from_fields(serialization.unpack(serialization.pack(as_fields(sample), "sample")))


def test_dates_and_times_arrive_as_they_were():
    zones = [None, timezone.utc, timezone(timedelta(hours=-3), "west"), ZoneInfo("Europe/Paris")]
    sample = [datetime(2019, 10, 27, 2, 30, 1, 7, zone, fold=fold) for zone in zones for fold in (0, 1)]
    sample += [date(1, 2, 3), time(4, 5, 6, 7, zones[2]), timedelta(-1, 2, 3), np.timedelta64(3, "ms")]
    sample += [np.datetime64("2019-04-25T12:57:54"), np.array(["2019-04-25", "NaT"], "datetime64[ns]")]
    assert repr(sent({"when": sample})) == repr({"when": sample})


@pytest.mark.slow
def test_a_batch_encoding_arrives_with_its_encodings():
    def job():
        tokenizer = character_tokenizer()
        for sample in (tokenizer("a b", "cd"), tokenizer(["ab", "cd"], return_tensors="pt")):
            found = sent(sample)
            assert type(found) is type(sample) and repr(found) == repr(sample)
            assert (found.tokens(), found.sequence_ids()) == (sample.tokens(), sample.sequence_ids())
            assert found.n_sequences == sample.n_sequences
        assert not sent(type(sample)({"input_ids": [1]})).is_fast
        sample["image"] = object()
        assert unsendable_type(sample) == "object"

    alone(job)


@pytest.mark.parametrize("first_unsendable", [0, pytest.param(30, marks=pytest.mark.slow)])
def test_every_rank_reads_every_shard_once_a_sample_cannot_be_sent(first_unsendable):
    def shard(index, size):
        for number, sample in enumerate(generator(index, size)):
            yield {**sample, "image": object() if number >= first_unsendable else None}

    def job():
        until = partial(steps_until, lambda: unequal(shard), directory="run", batch_size=9)
        (data_rank, first), (_, later) = until(9), until(20)
        return data_rank, first + later

    ends = run_ranks(2, job)
    assert "every rank reads every shard" in ends[0].stderr, ends
    assert joined([end.value for end in ends], 9) == read_ids(unequal(), 9, 20)[0]
    assert any(calls for _, calls in ends[0].value[1]) == (first_unsendable > 0)


def files(sizes):
    """A `datasets` stream of JSON files, as `load_dataset` gives it. Each process writes its own copy."""
    import datasets

    folder = Path(tempfile.mkdtemp(dir="."))
    for index, size in enumerate(sizes):
        lines = [json.dumps({"id": index * APART + number}) + "\n" for number in range(size)]
        (folder / f"{index:02}.jsonl").write_text("".join(lines))
    datasets.config.HF_HUB_OFFLINE = True
    paths = sorted(map(str, folder.iterdir()))
    return datasets.load_dataset("json", data_files=paths, split="train", streaming=True, cache_dir=str(folder))


def counted(row):
    globals()["READ"].append(row["id"])  # Named plainly, it would be seen as state, and the stream not divided.
    return row


@pytest.mark.parametrize(
    "make",
    [
        lambda: stream(generator, [10 + index % 5 for index in range(100)]),
        pytest.param(lambda: files([70 + index for index in range(16)]).map(counted), marks=pytest.mark.slow),
        *marks.long(lambda: stream(Stateful, [100] * 8)),
    ],
)
def test_none_of_four_ranks_reads_over_30_percent(make):
    def job():
        expected = sorted(row["id"] for row in make())
        count_reads()
        run = dtf.Run(make(), torch.nn.Linear(1, 1), [], epochs=1, batch_size=48)
        found = [number for step in run for batch in step for number in batch["id"].tolist()]
        return found, count_reads(), expected

    found, counts, (expected, *_) = zip(*on_ranks(4, job), strict=True)
    print([count / len(expected) for count in counts])
    assert sorted(itertools.chain(*found)) == expected
    assert 0.25 * len(expected) <= max(counts) <= 0.3 * len(expected)


@pytest.mark.parametrize(
    ("kind", "sizes", "samples", "most"),
    [
        (Stateful, [200_000] * 8, 20_000, 8 * 2 * 64),
        *marks.long(
            (Stateful, [200_000] * 8, 1_000_000, 8 * 2 * 64),
            (Indexed, [200_000] * 8, 1_000_000, 8 * 2 * 64),
            (generator, [1000] * 1600, 1_000_000, 64 * 1000),
        ),
    ],
)
def test_a_late_resume_reads_no_more_than_an_early_one(kind, sizes, samples, most):
    def samples_read_for_the_step_after(samples):
        position = read_ids(stream(kind, sizes), 200, samples // 200)[1]
        count_reads()
        read_ids(stream(kind, sizes), 200, 1, position)
        return count_reads()

    counts = alone(lambda: [samples_read_for_the_step_after(count) for count in (1000, samples)])
    print(counts)
    assert 200 <= min(counts) <= max(counts) <= most


def test_the_seed_and_the_epoch_decide_the_order():
    def job():
        for data in (stream(generator, [20]), stream(Indexed, [20], buffer_size=1), stream(generator, [1] * 20)):
            orders = [tuple(ids) for seed in (0, 1) for ids in read_ids(data, 20, 2, seed=seed)[0]]
            assert len(set(orders)) == 4
            assert read_ids(data, 20, 1, shuffle=False)[0] == [[row["id"] for row in data]]

    alone(job)


def test_fresh_data_begins_a_new_order_which_a_resume_keeps():
    def job():
        until = partial(order_until, lambda: stream(Stateful, [10] * 4), shuffle=True)
        first = until(3)
        branch = partial(until, resume_from=str(next(Path("run/checkpoints").glob("step*"))), fresh="data")
        return first, branch(7, directory="a") + branch(13, directory="a"), branch(13, directory="b")

    first, found, unbroken = alone(job)
    assert found == unbroken and found[:3] != first
    assert sorted(itertools.chain(*found)) == all_ids([10] * 4)


def test_a_mixture_keeps_its_weights_and_may_change_them():
    def mixture(weights):
        small = stream(generator, [5, 0], first=100)
        return dtf.Stream.mix([stream(Stateful, [400] * 3, buffer_size=8), small], weights)

    def of_small(steps):
        return [sum(number >= 100 * APART for number in ids) for ids in steps]

    def job():
        expected = read_ids(mixture([3, 1]), 10, 60)[0]
        assert set(of_small(expected)) == {2, 3} and abs(sum(of_small(expected)) - 150) <= 2
        first, position = read_ids(mixture([3, 1]), 10, 23)
        assert first + read_ids(mixture([3, 1]), 10, 37, position)[0] == expected
        with pytest.raises(UsageError, match="weights are not those of the checkpoint"):
            read_ids(mixture([1, 1]), 10, 1, position)
        later = read_ids(mixture([1, 1]), 10, 20, position, allow_changes=True)[0]
        assert of_small(later) == [5] * 20
        assert {count for number, count in Counter(itertools.chain(*first, *later)).items() if number < 9 * APART} == {
            1
        }
        with pytest.raises(UsageError, match="never ends"):
            read_ids(mixture([1, 1]), 10, epochs=1)
        with pytest.raises(UsageError, match="gives no sample"):
            read_ids(dtf.Stream.mix([Indexed(0, 9), generator(1, 9)], [1, 1]), 10, 9)
        with pytest.raises(UsageError, match="one weight above 0"):
            mixture([1, 0])

    alone(job)


def test_a_resume_notices_other_data_and_a_state_that_loses_a_buffer():
    def job():
        data = dtf.Stream(lambda index: Buffered(1000 * index), 2, buffer_size=16)
        first, position = read_ids(data, 8, 11)
        assert first + read_ids(data, 8, 30, position)[0] == read_ids(data, 8, 41)[0]
        other = dtf.Stream(lambda index: Buffered(1000 * index + 1), 2, buffer_size=16)
        with pytest.raises(UsageError, match="of the stream does not give the samples"):
            read_ids(other, 8, 1, position)
        position = read_ids(other, 8, 1, position, allow_changes=True)[1]
        assert read_ids(other, 8, 1, position)[0] == read_ids(other, 8, 13)[0][12:]
        with pytest.raises(UsageError, match="shards, open_shards"):
            read_ids(dtf.Stream(Buffered, 3), 8, 1, position)
        with pytest.raises(dtf.DtfError, match="too few samples"):
            read_ids(stream(generator, [3, 4]), 8, drop_last=True)

    (end,) = run_ranks(1, job)
    assert not end.error and "does not restore it" in end.stderr


def test_a_stream_that_is_divided_differently_begins_its_own_epoch_again():
    def job():
        position = read_ids(stream(generator, [4, 4]), 4, 5, epochs=3)[1]
        return read_ids(stream(generator, [4, 2, 2]), 4, None, position, allow_changes=True, epochs=3)[0]

    assert sorted(itertools.chain(*alone(job))) == all_ids([4, 2, 2])


def test_ranks_that_get_different_samples_from_one_shard_are_refused():
    ends = run_ranks(2, order_until, lambda: dtf.Stream(lambda _: generator(dtf.init().rank, 9), 1), 1)
    assert all("different samples from one shard" in end.error for end in ends)


def test_a_packed_stream_has_every_label_once_in_full_rows_and_resumes():
    def shard(index):
        draw, tokens = random.Random(index), itertools.count(index * APART)
        return (list(itertools.islice(tokens, draw.choice([1, 90, *range(2, 40)]))) for _ in range(500))

    def job():
        data = dtf.pack(dtf.Stream(shard, 2), 64)
        read_labels = partial(read, collate=lambda rows: [row["labels"].tolist() for row in rows], epochs=1)
        steps = read_labels(data, 16)[0]
        labels = sorted(label for step in steps for row in step for label in row if label != -100)
        assert labels == [token for index in range(2) for document in shard(index) for token in document[1:]]
        assert sum(len(document) for index in range(2) for document in shard(index)) > 0.97 * 64 * sum(map(len, steps))
        first, position = read_labels(data, 16, 11)
        assert first + read_labels(data, 16, None, position)[0] == steps
        with pytest.raises(UsageError, match=r"Document \d+ of shard 0 has 90 tokens"):
            list(dtf.pack(shard(0), 64, too_long="error"))

    (end,) = run_ranks(1, job)
    assert not end.error and end.stderr.count("longer than a row") == 1


@pytest.mark.slow
def test_training_and_evaluation_on_a_packed_stream_match_plain_pytorch():
    parts = [documents()[:2], documents()[2:8], documents()[8:]]

    def train():
        model = dtf.DistributedModel(language_model("gpt2"), "sharded")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        data = dtf.pack(dtf.Stream(lambda index: iter(parts[index]), 3), 32)
        run = dtf.Run(data, model, optimizer, epochs=2, batch_size=10, micro_batch_size=2, num_workers=1)
        for step in run:
            step.forward_backward(dtf.CausalLMLoss())
            optimizer.step()
            optimizer.zero_grad()
        return run.evaluate(data, dtf.CausalLMLoss())

    def plain():
        optimizer = torch.optim.SGD((net := language_model("gpt2")).parameters(), lr=0.5)
        for _ in range(2):
            plain_loss(net, documents()).backward()
            optimizer.step()
            optimizer.zero_grad()
        return plain_loss(net, documents()).item()

    assert on_ranks(3, train) == pytest.approx([alone(plain)] * 3, rel=0, abs=1e-9)


@pytest.mark.slow
def test_predictions_come_shard_after_shard_and_a_break_loses_nothing():
    def job():
        data = stream(generator, [5, 0, 11, 3])
        (run, model), order = make_run(data, 5, shuffle=True), []
        for step in run:
            order += ids_of(step, model)
            if step.number == 1:
                break
        order += [number for step in run for number in ids_of(step, model)]
        found = run.predict(data, lambda _, batch: batch["id"], inputs=lambda batch: batch["id"].double()[:, None])
        return sorted(order), found.tolist()

    assert on_ranks(2, job) == [(all_ids([5, 0, 11, 3]),) * 2] * 2


def batched(batch):
    return {"id": batch["id"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: shuffled(count=400),
        *marks.long(lambda: rows(count=400), lambda: rows(count=400).map(batched, batched=True, batch_size=7)),
    ],
)
def test_a_datasets_stream_is_divided_with_no_wrapper_and_resumes_on_other_ranks(make):
    until = partial(order_until, make, shuffle=True)
    first = on_ranks(2, until, 70)[0]
    found, unbroken = alone(lambda: (first + until(110, 2), until(110, directory="unbroken")))
    assert found == unbroken and sorted(itertools.chain(*found[:100])) == list(range(400))
    assert {number // 100 for number in found[0]} == {0, 1, 2, 3}


@pytest.mark.slow
def test_dtf_shuffles_in_place_of_a_datasets_buffer_so_that_a_resume_reads_one_block():
    def job():
        plain = files([2000, 2000])
        for data in (plain.shuffle(seed=1, buffer_size=500).map(counted), plain.map(counted).shuffle(1, None, 500)):
            own_order, endless = [row["id"] for row in data], dtf.Stream.mix([data], [1])
            expected = read_ids(endless, 100, 40)[0]
            assert sorted(itertools.chain(*expected)) == all_ids([2000, 2000])
            assert 200 < max(number % APART for number in expected[0]) < 256
            position = read_ids(endless, 100, 37)[1]
            count_reads()
            assert read_ids(endless, 100, 3, position)[0] == expected[37:]
            assert count_reads() == 2 * (2000 % 256)
            assert [row["id"] for row in data] == own_order
            kept_buffer = read_ids(endless, 100, 1, shuffle=False)[0][0]
            assert 256 < max(number % APART for number in kept_buffer) < 600

    alone(job)


@pytest.mark.slow
def test_a_datasets_stream_of_unsendable_samples_or_with_a_seed_for_each_rank_is_not_divided():
    def job():
        def images():
            return rows().map(lambda _: {"image": object()})

        rank, found = steps_until(images, 3, "run", batch_size=4)
        assert [batches for batches, _ in found] == [[[first, first + 1]] for first in range(2 * rank, 12, 4)]
        schedule = Schedule(4, None, 0, True, None, dtf.init().rank, 2)
        for seed in range(4):  # Of two shards, the same comes first under some of these pairs of seeds.
            assert as_sharded(rows(shards=2).shuffle(seed=seed + schedule.rank), schedule, {}) is None

    ends = run_ranks(2, job)
    assert not any(end.error for end in ends) and "cannot send" in ends[0].stderr, ends


@pytest.mark.slow
def test_a_run_that_read_a_datasets_stream_whole_goes_on_so():
    def job():
        with pytest.MonkeyPatch.context() as patch:  # As in the releases that did not divide streams.
            patch.setattr("dtf.train.run.as_sharded", lambda *_: None)
            first = order_until(shuffled, 20, shuffle=True, micro_batch_size=2)
        return first + order_until(shuffled, 60, shuffle=True, micro_batch_size=2), plain_order(shuffled, 60)

    found, expected = alone(job)
    assert found == expected


@pytest.mark.slow
def test_a_datasets_stream_is_not_divided_if_that_would_change_its_samples():
    def job():
        from datasets.distributed import split_dataset_by_node

        rank = dtf.init().rank
        unsafe = [
            rows().skip(3),
            rows().take(9).map(dict),
            mixed(rows(), rows()),
            split_dataset_by_node(rows(), rank, 2),
        ]
        unsafe += [rows().shuffle(), rows().map(lambda row, _: row, with_indices=True), rows().repeat(2)]
        assert not any(map(is_safe_to_shard, unsafe))
        assert is_safe_to_shard(shuffled().map(dict).filter(bool).select_columns("id").with_format("torch"))
        with pytest.raises(UsageError, match="begin with different samples"):
            order_until(lambda: dtf.pack(rows().shard(2, rank), 8), 1, directory="packed")
        with pytest.raises(UsageError, match="begin with different samples"):
            order_until(lambda: dtf.Stream.mix([rows().shard(4, rank)] * 2, [1, 1]), 1, directory="mixed")
        for combine in (partial(dtf.pack, length=8), lambda part: dtf.Stream.mix([part, rows()], [1, 1])):
            with pytest.raises(UsageError, match="after split_dataset_by_node"):
                combine(split_dataset_by_node(rows(), rank, 2))
            with pytest.raises(UsageError, match="shuffled with no seed"):
                combine(rows().shuffle())
        until = partial(order_until, shuffle=True, micro_batch_size=2)
        split = until(lambda: split_dataset_by_node(rows(), rank, 2), 50, directory="split")
        assert sorted(itertools.chain(*split)) == list(range(200))
        return until(lambda: rows().shard(2, rank), 50)

    assert sorted(itertools.chain(*on_ranks(2, job)[0])) == list(range(200))


RNG = np.random.default_rng(0)


class Coin:
    def __init__(self, generator):
        self.generator = generator

    def __call__(self, _):
        return self.generator.random() < 0.5


def noisy(batch):
    return {"noise": [random.random() for _ in batch["id"]]}


@pytest.mark.slow
def test_a_datasets_stream_keeps_one_micro_batch_a_rank_and_the_draws_of_its_own_generator():
    def job():
        uneven = rows().filter(lambda row: row["id"] >= 80)
        run = dtf.Run(uneven, torch.nn.Linear(1, 1), [], epochs=1, batch_size=8)
        assert [len(list(step)) for step in run] == [1] * 15

        own, shuffle, rand = torch.Generator(), random.shuffle, np.random.rand
        for function in (
            lambda _: [RNG.random() for _ in "a"],
            lambda _: torch.rand(1, generator=own),
            lambda _, draw=RNG.random: draw(),
            partial(Coin.__call__, Coin(np.random.RandomState(0))),
            Coin(random.Random(0)).__call__,
        ):
            assert not is_safe_to_shard(rows().map(function)) and not is_safe_to_shard(rows().filter(function))
        assert not is_safe_to_shard(rows().map(dict, fn_kwargs={"generator": own}))
        assert is_safe_to_shard(rows().map(noisy).filter(lambda row: (shuffle(row), rand(), torch.rand(1))))

        def halved():
            return rows().filter(Coin(np.random.default_rng(0)))

        return order_until(halved, 10, shuffle=True, micro_batch_size=2), plain_order(halved, 10)

    for found, expected in on_ranks(2, job):
        assert found == expected


@pytest.mark.slow
def test_a_datasets_shard_resumes_exactly_after_a_random_map_and_with_other_maps():
    def resumed(before, after, **options):
        position = read(dtf.Stream.mix([before], [1]), 20, 15)[1]
        count_reads()
        return read(dtf.Stream.mix([after], [1]), 20, 3, position, **options)[0], count_reads()

    def job():
        plain = rows(count=800, shards=2)
        counting, randomised = plain.map(counted), plain.map(noisy, batched=True)
        for before, after in ((randomised, randomised), (plain, counting), (counting, plain)):
            assert resumed(before, after)[0] == read(dtf.Stream.mix([after], [1]), 20, 18)[0][15:]
        assert resumed(counting, counting)[1] == 2 * 64
        assert "text" in resumed(plain, plain.map(lambda _: {"text": "new"}))[0][0][0]
        renumbered = plain.map(lambda row: {"id": row["id"] + APART})
        with pytest.raises(UsageError, match="does not give the samples"):
            resumed(plain, renumbered)
        assert resumed(plain, renumbered, allow_changes=True)[0][0][0]["id"] >= APART

    alone(job)


def without_duplicates():
    seen = set()
    return rows().filter(lambda row: not (row["id"] % 70 in seen or seen.add(row["id"] % 70)))


def with_remainder():
    rest = []

    def in_sevens(batch):
        ids = rest + batch["id"]
        rest[:] = ids[len(ids) - len(ids) % 7 :]
        return {"id": ids[: len(ids) - len(rest)]}

    return rows().map(in_sevens, batched=True, batch_size=10)


def randomly_thinned_without_duplicates():
    return without_duplicates().filter(lambda _: random.random() < 0.9)


@pytest.mark.slow
@pytest.mark.parametrize(("make", "workers"), [(without_duplicates, 0), *marks.long((with_remainder, 1))])
def test_a_datasets_stream_that_keeps_state_gives_the_samples_of_a_plain_loop_and_resumes(make, workers):
    def job():
        until = partial(order_until, make, workers=workers, shuffle=True)
        return until(9) + until(17), plain_order(make, 17)

    for end in (ends := run_ranks(2, job)):
        assert not end.error and end.value[0] == end.value[1], ends
    assert "keeps state" in ends[0].stderr


@pytest.mark.slow
def test_a_stream_that_keeps_state_and_draws_random_numbers_resumes():
    until = partial(order_until, randomly_thinned_without_duplicates, shuffle=True)
    found, unbroken = alone(lambda: (until(9) + until(13), until(13, directory="unbroken")))
    assert found == unbroken


@pytest.mark.slow
def test_pack_and_mix_take_a_stream_that_keeps_state_as_one_shard():
    def job():
        def mixture():
            return dtf.Stream.mix([without_duplicates()], [1])

        first, position = read_ids(mixture(), 5, 13)
        assert sorted(itertools.chain(*first, *read_ids(mixture(), 5, 1, position)[0])) == list(range(70))
        packed = dtf.pack(without_duplicates().map(lambda row: {"input_ids": [row["id"]] * 2}), 2)
        (found,), _ = read(packed, 100, epochs=1)
        assert sorted(row["input_ids"][0].item() for row in found) == list(range(70))

    (end,) = run_ranks(1, job)
    assert not end.error and "read as one shard" in end.stderr, end


@pytest.mark.slow
def test_only_functions_that_keep_state_stop_the_division_and_the_probe_changes_nothing():
    def job():
        def is_divided(data):
            return as_sharded(data, Schedule(4, None, 0, True, None, 0, 1), {}) is not None

        calls, last, cache, numbers, process = 0, {}, {}, itertools.count(), os.getpid()
        tokenizer, hidden = character_tokenizer(), type("Hidden", (), {"seen": set()})

        def first_hundred(_):
            nonlocal calls
            calls += 1
            return calls <= 100

        def differs_from_last(row):
            was, last["id"] = last.get("id"), row["id"]
            return was != row["id"]

        Path("labels").write_text("1\n" * 200)
        with Path("labels").open() as labels:
            for function in (
                first_hundred,
                differs_from_last,
                lambda _: next(numbers) < 100,
                lambda row: not (row["id"] in hidden.seen or hidden.seen.add(row["id"])),
                lambda _: next(labels),
                lambda _: 1 / (os.getpid() == process),
            ):
                assert not is_divided(rows().filter(function))
            assert (calls, last, next(numbers), hidden.seen, len(list(labels))) == (0, {}, 0, set(), 200)
        assert not is_divided(with_remainder())
        assert is_divided(rows().map(lambda row: tokenizer("a" * row["id"], truncation=True, max_length=5)))
        assert is_divided(rows().map(lambda batch: tokenizer(["ab"] * len(batch["id"])), batched=True).shuffle(seed=0))
        assert is_divided(rows().map(lambda row: {"word": cache.setdefault(row["id"], [row["id"]])}))
        assert is_divided(rows().map(lambda _, draw=random.gauss: {"x": draw(0, 1) + np.random.rand() + torch.rand(1)}))
        assert is_divided(shuffled().map(lambda _: {"when": datetime(2019, 4, 25)}).rename_column("id", "number"))

    alone(job)


@pytest.mark.slow
def test_a_batched_map_after_shuffle_gets_the_rows_of_the_streams_own_buffer():
    def job():
        expected = [row["id"] for row in shuffled().batch(8)]
        run = dtf.Run(shuffled().batch(8), torch.nn.Linear(1, 1), [], epochs=1, batch_size=5, collate_fn=list)
        assert [row["id"] for step in run for batch in step for row in batch] == expected
        assert sorted(read_ids(dtf.Stream.mix([shuffled().batch(8)], [1]), 25, 1)[0][0]) == sorted(expected)

    (end,) = run_ranks(1, job)
    assert not end.error and end.stderr.count("call shuffle() last") == 2, end
