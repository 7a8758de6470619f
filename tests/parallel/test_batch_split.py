"""`model.shard` on batches that it must read whole."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset

import dtf
from dtf.parallel.batch_split import MeasuringCollate, cut, measure
from tests.lab.models import assert_same, in_order, mlp, plain_training, points
from tests.lab.ranks import alone, on_ranks, run_ranks


class Clips(IterableDataset):
    """The first batch is as long in time as it has samples."""

    def __iter__(self):
        generator = torch.Generator()
        lengths = [4, 3, 4, 2, 5, 5, 8, 3, 7, 2, 7]
        return ((torch.randn(n, 3, generator=generator), torch.randn(1, generator=generator)) for n in lengths)


def joined(clips):
    return {"frames": torch.cat(clips), "lengths": torch.tensor([len(clip) for clip in clips])}


#: How clips are put together, and taken apart.
FORMS = {
    "ragged": (list, list),
    "time first": (pad_sequence, lambda clips: clips.unbind(1)),
    "joined": (joined, lambda clips: clips["frames"].split(clips["lengths"].tolist())),
}


def train(form, shard, make_loader=lambda loader: loader):
    together, apart = FORMS[form]
    loader = DataLoader(
        Clips(), 4, collate_fn=lambda rows: (together([x for x, _ in rows]), torch.stack([y for _, y in rows]))
    )
    torch.manual_seed(1)
    model = nn.RNN(3, 1)
    model = dtf.DistributedModel(model) if shard else model

    def loss_of(model, batch):
        return F.mse_loss(torch.stack([model(clip)[0].amax(0) for clip in apart(batch[0])]), batch[1])

    return plain_training(model, shard(model, make_loader(loader)) if shard else loader, loss_of)[0]


@pytest.mark.parametrize("form", FORMS)
def test_a_loader_is_cut_where_its_samples_are(form):
    assert_same(on_ranks(3, train, form, dtf.DistributedModel.shard), alone(train, form, None))


def test_ready_made_batches_of_a_time_first_model_need_their_dimension():
    assert "batch_dim=" in run_ranks(2, train, "time first", dtf.DistributedModel.shard, list)[0].error
    states = on_ranks(2, train, "time first", lambda model, batches: model.shard(batches, batch_dim=1), list)
    assert_same(states, alone(train, "time first", None))


def test_batches_that_are_fetched_ahead_keep_their_weights():
    def job():
        model = dtf.DistributedModel(mlp())
        return plain_training(model, list(model.shard(DataLoader(points(16), batch_size=7))))[0]

    assert_same(on_ranks(3, job), alone(lambda: plain_training(mlp(), in_order(points(16), 7)))[0])


def test_fields_are_told_from_samples():
    def second(batch):
        samples, dims = measure(batch, None)
        return cut(batch, dims, samples, range(1, 2))

    first, words = second([torch.arange(2), ["a", "b"]])  # As many fields as samples.
    assert (first.tolist(), words) == ([1], ["b"])
    assert second({"text": ["a", "b", "c"], "task": "x"}) == {"text": ["b"], "task": "x"}
    clips, labels = second(([torch.ones(2), torch.ones(5)], torch.arange(2)))
    assert ([len(clip) for clip in clips], labels.tolist()) == ([5], [1])
    assert measure({"x": torch.ones(4, 3), "positions": torch.arange(3)}, None) == (4, None)


def test_a_list_of_tensors_is_read_in_the_one_way_that_fits():
    views, clips, labels = list(torch.ones(2, 5, 3)), list(torch.ones(4, 6, 3)), torch.ones(5)
    assert measure({"views": views}, None) == (5, {"views": [0, 0]})
    assert measure((views, labels), None) == (5, [[0, 0], 0])
    assert measure([clips, labels[:4]], None) == (4, [0, 0])
    assert measure(clips, None)[1] is None and measure([{"x": clip} for clip in clips], None)[1] is None
    assert measure(clips, 0) == (6, [0, 0, 0, 0])
    assert measure([torch.ones(9, 2, 3), labels[:2]], None)[1] is None  # Two fields, and two samples in each.


def test_a_field_that_all_samples_share_is_kept_whole():
    collate = MeasuringCollate(lambda rows: {"x": torch.stack(rows), "positions": torch.arange(3)})
    batch, samples, dims, _ = collate(list(torch.eye(3)))
    assert {key: value.tolist() for key, value in cut(batch, dims, samples, range(1)).items()} == {
        "x": [[1, 0, 0]],
        "positions": [0, 1, 2],
    }


@pytest.mark.slow
def test_a_loader_whose_workers_have_started_already():
    def job():
        loader = DataLoader(Clips(), 4, collate_fn=list, num_workers=1, persistent_workers=True)
        next(iter(loader))
        return [len(batch) for batch in dtf.DistributedModel(mlp()).shard(loader)]

    assert on_ranks(2, job) == [[2, 2, 2], [2, 2, 1]]
