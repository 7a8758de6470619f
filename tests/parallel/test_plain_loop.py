"""DistributedModel without Run."""

import copy
import gc
import itertools
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

import dtf
from tests.data.test_stream import Points
from tests.lab.models import assert_same, in_order, mlp, noisy_net, plain_training, points
from tests.lab.ranks import alone, on_ranks, run_ranks
from tests.train.test_equivalence import SMALL_BUCKETS, Routed

LOADERS = {
    "indexed": lambda: DataLoader(points(), batch_size=16),
    "workers": lambda: DataLoader(points(), batch_size=16, num_workers=1, persistent_workers=True),
    "stream": lambda: DataLoader(Points(), batch_size=16),
    "list": lambda: in_order(points(), 16),
}


def epochs(loader, count=2):
    for _ in range(count):
        yield from loader


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("kind", LOADERS)
def test_sharded_batches_match_plain_pytorch(size, kind):
    def job():
        model = dtf.DistributedModel(mlp(), SMALL_BUCKETS)
        return plain_training(model, epochs(model.shard(LOADERS[kind]())), clip_norm=0.3)[0]

    assert_same(on_ranks(size, job), alone(lambda: plain_training(mlp(), in_order(points(), 16, 2), clip_norm=0.3))[0])


def test_a_shuffling_loader_gives_each_sample_once_and_the_same_order_on_any_size():
    def job():
        model = dtf.DistributedModel(nn.Dropout())
        loader = model.shard(DataLoader(range(50), batch_size=16, shuffle=True))
        order = []
        for batch in epochs(loader):
            model(batch.double())
            order += dtf.all_gather(batch[: loader.samples]).tolist()
        return len(loader), order

    length, order = alone(job)
    assert length == 4
    assert sorted(order[:50]) == sorted(order[50:]) == list(range(50))
    assert order[:50] != order[50:]
    assert on_ranks(3, job) == [(4, order)] * 3


def test_loaders_of_the_ranks_own_may_end_at_different_times():
    parts = [[range(4), range(4, 8), range(8, 11)], [range(11, 13)], []]

    def job():
        model = dtf.DistributedModel(mlp(), SMALL_BUCKETS)
        return plain_training(model, model.shard([points()[list(part)] for part in parts[model.data_rank]]))[0]

    batches = [[0, 1, 2, 3, 11, 12], [4, 5, 6, 7], [8, 9, 10]]
    assert_same(on_ranks(3, job), alone(lambda: plain_training(mlp(), [points()[batch] for batch in batches]))[0])


@pytest.mark.parametrize("loader", ["DistributedSampler", "shard"])
def test_no_sync_accumulates(loader):
    def job(with_dtf):
        model = dtf.DistributedModel(mlp(), SMALL_BUCKETS) if with_dtf else mlp()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
        batches = DataLoader(points(48), batch_size=6)
        if with_dtf and loader == "shard":
            batches = model.shard(batches)
        elif with_dtf:
            batches = DataLoader(points(48), batch_size=3, sampler=DistributedSampler(points(48), shuffle=False))
        for number, (x, y) in enumerate(batches):
            with model.no_sync() if with_dtf and number % 2 == 0 else nullcontext():
                F.cross_entropy(model(x), y).backward()
            if number % 2:
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
        return model.state_dict()

    assert_same(on_ranks(2, job, True), alone(job, False))


def test_unused_layers_and_methods_other_than_forward():
    def job():
        model = dtf.DistributedModel(Routed(), SMALL_BUCKETS)
        return plain_training(model, model.shard(in_order(points(48), 3)), lambda model, b: model.loss(*b))[0]

    expected, _ = alone(lambda: plain_training(Routed(), in_order(points(48), 3), lambda model, b: model.loss(*b)))
    assert_same(on_ranks(3, job), expected)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_layer_used_twice_under_activation_checkpointing(reentrant):
    def loss_of(model, batch):
        layers = list(getattr(model, "module", model))
        x = layers[0](batch[0])
        for _ in range(2):
            x = checkpoint(layers[2], x.tanh(), use_reentrant=reentrant)
        return F.cross_entropy(layers[4](x), batch[1])

    def job():
        model = dtf.DistributedModel(mlp(), SMALL_BUCKETS)
        return plain_training(model, model.shard(in_order(points(48), 8)), loss_of)[0]

    assert_same(on_ranks(2, job), alone(lambda: plain_training(mlp(), in_order(points(48), 8), loss_of))[0])


def test_two_models_in_one_backward_pass():
    def job(with_dtf):
        halves = [mlp()[:2], mlp()[2:]]
        if with_dtf:
            halves = [dtf.DistributedModel(half, SMALL_BUCKETS) for half in halves]
        batches = halves[0].shard(in_order(points(), 16)) if with_dtf else in_order(points(), 16)
        return plain_training(nn.Sequential(*halves), batches)[0]

    assert_same(on_ranks(3, job, True), alone(job, False))


def test_replicas_start_equal_stay_equal_and_have_their_own_dropout():
    def job():
        rank = dtf.init().rank
        net = noisy_net()
        with torch.no_grad():
            net[0].weight += rank
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)  # Built before wrapping.
        model = dtf.DistributedModel(net)
        before, outputs = copy.deepcopy(model.state_dict()), model(points()[:8][0]).detach()
        for x, y in model.shard(in_order(points(48), 16)):
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        return before, outputs, model.state_dict()

    befores, outputs, afters = zip(*on_ranks(2, job), strict=True)
    assert_same(befores, alone(noisy_net).state_dict(), tolerance=0)
    assert not torch.equal(*outputs)
    torch.testing.assert_close(*afters, rtol=0, atol=0)
    assert not torch.equal(afters[0]["0.weight"], befores[0]["0.weight"])


def test_a_layer_replaced_after_wrapping_is_followed():
    def job():
        model = dtf.DistributedModel(mlp())
        torch.manual_seed(dtf.init().rank)
        model.module[4] = nn.Linear(16, 3)
        return plain_training(model, model.shard(in_order(points(), 16)))[0]

    assert_same(on_ranks(2, job), alone(job))


@pytest.mark.parametrize("shards", [False, True])
def test_equal_batches_on_every_rank_are_warned_of(shards):
    def job():
        model = dtf.DistributedModel(mlp())
        plain_training(model, model.shard(in_order(points(), 16)) if shards else in_order(points(), 16))

    assert run_ranks(2, job)[0].stderr.count("model.shard(loader)") == (not shards)


def run_out():
    model = dtf.DistributedModel(mlp())
    plain_training(model, in_order(points(), 16)[: 4 - model.data_rank])
    dtf.barrier()


def test_a_rank_that_runs_out_of_batches_is_named():
    for end in run_ranks(2, run_out):
        assert "rank 0 is in backward() at " in end.error
        assert f"rank 1 is in barrier at {__file__}:" in end.error


def test_different_models_are_an_error():
    for end in run_ranks(2, lambda: dtf.DistributedModel(nn.Linear(3, 2 + dtf.init().rank))):
        assert "rank 1 is wrapping 12 values" in end.error


def test_an_attached_optimizer_refuses_unreduced_gradients():
    def job():
        model = dtf.DistributedModel(mlp())
        optimizer = torch.optim.SGD(model.parameters())
        model.attach(optimizer)
        with model.no_sync():
            model(points()[:4][0]).sum().backward()
        optimizer.step()

    assert "under no_sync()" in run_ranks(2, job)[0].error


def test_channels_last_parameters_keep_their_layout():
    def job(with_dtf):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 3)).to(memory_format=torch.channels_last)
        batches = [(torch.randn(4, 3, 4, 4), torch.randint(3, (4,))) for _ in range(3)]
        model = dtf.DistributedModel(net) if with_dtf else net
        state, _ = plain_training(model, model.shard(batches) if with_dtf else batches)
        model(batches[0][0]).sum().backward()
        assert net[0].weight.grad.stride() == net[0].weight.stride()
        return state

    assert_same(on_ranks(2, job, True), alone(job, False))


def test_a_transformers_model_keeps_its_own_ways():
    transformers = pytest.importorskip("transformers")

    def job():
        torch.set_default_dtype(torch.float32)
        config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=20, bos_token_id=0, eos_token_id=0)
        model = dtf.DistributedModel(transformers.GPT2LMHeadModel(config), precision="bf16")
        tokens = torch.randint(20, (2, 5))
        output = model(**transformers.BatchEncoding({"input_ids": tokens, "labels": tokens}))
        output.loss.backward()
        assert output.logits.dtype == output["logits"].dtype == torch.float32
        assert model.config is model.module.config
        assert model.generate(tokens, max_new_tokens=2, min_new_tokens=2).shape == (2, 7)
        assert list(model.state_dict()) == list(model.module.state_dict())
        model.note = "mine"
        assert model.module.note == "mine"
        assert not model.eval().module.training
        dtf.save(model, "model.safetensors")
        dtf.load(transformers.GPT2LMHeadModel(config), "model.safetensors")
        return model.module.lm_head.weight.grad

    torch.testing.assert_close(*on_ranks(2, job), rtol=0, atol=0)


def test_wrapping_again_takes_over_and_dropped_models_are_freed():
    def job():
        net = mlp()
        first = dtf.DistributedModel(net)
        model = dtf.DistributedModel(net)
        state = copy.deepcopy(plain_training(model, model.shard(in_order(points(), 16)))[0])
        reference = weakref.ref(net[0].weight)
        del net, first, model
        gc.collect()
        assert reference() is None
        return state

    assert_same(on_ranks(2, job), alone(lambda: plain_training(mlp(), in_order(points(), 16)))[0])


def test_wrong_arguments():
    def job():
        shared = nn.Linear(2, 2)
        model = dtf.DistributedModel(nn.Sequential(shared, nn.Linear(2, 2)))
        for arguments, message in [
            ((mlp(), "datta"), "no parallelism 'datta'"),
            ((mlp(), "data", "int3"), "gradient_compression must be"),
            ((mlp(), "data", None, "half"), "precision must be"),
            ((model,), "plain torch module"),
            ((nn.Sequential(shared),), "shares trainable parameters"),
            ((nn.LazyLinear(2),), "is lazy"),
            ((nn.Embedding(2, 2, sparse=True),), "sparse=False"),
        ]:
            with pytest.raises(dtf.DtfError, match=message):
                dtf.DistributedModel(*arguments)
        with pytest.raises(dtf.DtfError, match="not in the model"):
            model.attach(torch.optim.SGD(mlp().parameters()))

    alone(job)


@pytest.mark.parametrize("keep", [lambda gradient: gradient, lambda gradient: gradient.detach().view(-1)])
def test_a_gradient_that_the_script_keeps_is_not_overwritten(keep):
    def job():
        model = dtf.DistributedModel(nn.Linear(1, 1))
        kept, flats = [], []
        for factor in range(1, 7):
            (factor * model(torch.ones(1))).backward()
            flats.append(model._grad_sync.buckets._buckets[0].flat.data_ptr())
            kept += [keep(model.bias.grad)] if factor <= 2 else []
            model.zero_grad()
        return [gradient.item() for gradient in kept], len(set(flats))

    assert on_ranks(2, job) == [([1, 2], 3)] * 2  # New memory only when it is needed.


def test_evaluation_between_a_batch_and_its_loss_keeps_the_weight():
    def job():
        model = dtf.DistributedModel(mlp())

        def loss_of(model, batch):
            list(model.shard(in_order(points(), 16)))
            return F.cross_entropy(model(batch[0]), batch[1])

        return plain_training(model, model.shard(in_order(points(9), 3)), loss_of)[0]

    assert_same(on_ranks(2, job), alone(job))


def test_an_endless_sampler():
    def job():
        loader = DataLoader(range(10), batch_size=4, sampler=itertools.cycle(range(10)))
        return next(iter(dtf.DistributedModel(mlp()).shard(loader))).tolist()

    assert on_ranks(2, job) == [[0, 1], [2, 3]]


def test_every_walk_gives_the_modules_own_names():
    def job():
        model = dtf.DistributedModel(noisy_net())
        for walk in ("named_parameters", "named_buffers", "named_modules", "named_children"):
            assert list(dict(getattr(model, walk)())) == list(dict(getattr(model.module, walk)()))
        assert model[0] is model.get_submodule("0") is model.module[0]

    alone(job)
