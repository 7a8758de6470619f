"""Codecs under layouts that split the model."""

import pytest
import torch

import dtf
from dtf.comm import compat
from tests.lab import layouts
from tests.lab.codecs import assert_identical, codec_named, flat, loss_on, net, on_machines
from tests.lab.models import metrics, points
from tests.lab.ranks import alone, on_ranks

pytestmark = pytest.mark.slow

HYBRID = {"data": 2, "sharded": 2}
long = pytest.mark.long


def job(parallelism, name, machines=None):
    """The whole state, and this rank's copy of the weights that every rank has whole."""
    on_machines(machines)
    nets = []
    state = layouts.train(
        "gpt",
        parallelism,
        make=lambda architecture: nets.append(layouts.build(architecture)) or nets[0],
        gradient_compression=codec_named(name),
    )
    held = {name: compat.local(p.detach()) for name, p in nets[0].named_parameters()}
    return state, held, nets[0]._dtf_grad_sync.parallel_state.mesh._coordinates


@pytest.mark.parametrize(
    ("size", "parallelism", "name", "machines"),
    [
        (3, "sharded", "int8", None),
        (4, HYBRID, "int8", None),
        (4, [dtf.Data(2), dtf.Tensor(2, sequence=True, loss=True)], "int8", None),
        (4, {"data": 2, "pipeline": 2}, "int4", None),
        pytest.param(2, "sharded", "bf16", None, marks=long),
        pytest.param(2, "context", "int8", None, marks=long),
        pytest.param(4, HYBRID, "powersgd", None, marks=long),
        pytest.param(4, HYBRID, "signs", None, marks=long),
        pytest.param(4, {"sharded": 2, "tensor": 2}, "bf16", None, marks=long),
        pytest.param(4, {"sharded": 2, "pipeline": 2}, "int8", None, marks=long),
        pytest.param(4, {"sharded": 2, "context": 2}, "int8", None, marks=long),
        pytest.param(6, {"data": 3, "sharded": 2}, "int4", (0, 0, 0, 0, 1, 1), marks=long),
        pytest.param(6, {"data": 3, "tensor": 2}, "int8", (0, 0, 0, 1, 1, 1), marks=long),
    ],
    ids=str,
)
def test_a_split_model_ends_near_plain_pytorch_with_its_copies_identical(size, parallelism, name, machines):
    ranks, expected = on_ranks(size, job, parallelism, name, machines), layouts.reference("gpt")
    start, end = flat(alone(lambda: layouts.build("gpt").state_dict()).values()), flat(expected["state"].values())
    found = flat(ranks[0][0]["state"][key] for key in expected["state"])
    assert 1e-6 < (found - end).norm() / (end - start).norm() < {"bf16": 0.01, "int8": 0.3}.get(name, 1.2)
    assert all(record["bytes_sent"] > 0 for record in metrics("run"))
    copies = {}
    for _, held, place in ranks:
        for key, tensor in held.items():
            shard = (place["sharded"], place["context"]) if "sharded" in str(parallelism) else None
            copies.setdefault((key, shard, "norm" not in key and place["tensor"]), []).append(tensor)
    for tensors in copies.values():
        assert_identical(tensors)


@pytest.mark.parametrize("loop", ["run", "plain"])
def test_sparse_updates_between_sharded_copies_add_up_to_plain_sgd(loop):
    """With no decay, what was applied and what is still owed are together the plain step."""

    def one_step():
        model = dtf.DistributedModel(net(), HYBRID, dtf.Sparse(decay=1.0, scale=1.0))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model.attach(optimizer)
        if loop == "plain":
            loss_on(model, next(iter(model.shard([points(24)[:]])))).backward()
        for step in dtf.Run(points(24), model, optimizer, steps=loop.count("run"), batch_size=24, micro_batch_size=3):
            step.forward_backward(lambda output, batch: torch.nn.functional.cross_entropy(output, batch[1]))
        optimizer.step()
        shards = {name: compat.local(p.detach()) for name, p in model.named_parameters()}
        return shards, dict(model._grad_sync.reducer.memory.residuals)

    def plainly():
        model = net()
        loss_on(model, points(24)[:]).backward()
        return {name: p.detach() - 0.1 * p.grad for name, p in model.named_parameters()}

    ranks = on_ranks(4, one_step)
    assert_identical([ranks[0][0], ranks[2][0]])
    for name, expected in alone(plainly).items():
        parts = [ranks[r][0][name].flatten() + ranks[r][1][name] + ranks[r + 2][1][name] for r in (0, 1)]
        torch.testing.assert_close(torch.cat(parts), expected.flatten(), rtol=0, atol=1e-7)
    assert ranks[0][1]["2.weight"].abs().max() > 1e-5


def test_one_infinity_reaches_every_shard():
    def poisoned():
        for name in ("bf16", "int8"):
            model, scales = dtf.DistributedModel(torch.nn.Linear(6, 5000), "sharded", name), torch.ones(5000)
            scales[0] = torch.inf if model.data_rank == 0 else 1
            (model(points()[:][0]) * scales).sum().backward()
            assert not any(compat.local(p.grad).isfinite().any() for p in model.parameters())

    on_ranks(2, poisoned)


def test_pairings_that_save_nothing_or_would_drift_are_refused():
    def refusals():
        module = layouts.build("gpt")
        for parallelism, codec, message in [
            ("tensor", "int8", "no gradient travels"),
            ("pipeline", "bf16", "no gradient travels"),
            ("sharded", "sparse", "between copies of the model"),
            ("sharded", "powersgd", "between copies of the model"),
            ({"data": 2, "tensor": 2}, "sparse", 'only "data"'),
            ([dtf.Data(2), dtf.Sharded(2, offload=True)], "sparse", "no offload"),
            ({"sharded": 2, "tensor": 2}, "int8", 'Use "bf16"'),
        ]:
            with pytest.raises(dtf.DtfError, match=message):
                dtf.DistributedModel(module, parallelism, codec)
        return dtf.DistributedModel(module, "pipeline", True).gradient_compression

    assert on_ranks(4, refusals) == [None] * 4
