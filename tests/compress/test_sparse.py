"""Sparse updates, against one process that plays every worker with plain PyTorch optimizers."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW, RMSprop

import dtf
from tests.lab.codecs import assert_identical, flat, loss_on, net, on_machines, owed
from tests.lab.models import in_order, metrics, points
from tests.lab.ranks import alone, on_ranks, run_ranks

#: As the script builds each, and as it should then act.
OPTIMIZERS = {
    "adamw": (partial(AdamW, lr=0.01, weight_decay=0.1), partial(AdamW, lr=0.01, weight_decay=0.1, betas=(0.0, 0.999))),
    "adam": (partial(Adam, amsgrad=True, fused=True), partial(Adam, amsgrad=True, betas=(0.0, 0.999))),
    "sgd": (partial(SGD, lr=0.01, momentum=0.9, nesterov=True), partial(SGD, lr=0.1)),
}


def simulated(name, teams, size, sparse):
    """`teams` are the ranks of each worker. The arithmetic is float32's, as the codec's is."""
    models, keep = [net() for _ in teams], round(sparse.density * 4096)
    optimizers = [OPTIMIZERS[name][1](model.parameters()) for model in models]
    weights, remainders = flat(models[0].parameters()), [0] * len(teams)
    for step, (x, y) in enumerate(in_order(points(60), 12)):
        change = 0
        for worker, (team, model, optimizer) in enumerate(zip(teams, models, optimizers, strict=True)):
            nn.utils.vector_to_parameters(weights.clone(), model.parameters())
            optimizer.zero_grad()
            for rank in team:
                (loss_on(model, (x.chunk(size)[rank], y.chunk(size)[rank])) / len(team)).backward()
            optimizer.param_groups[0]["lr"] *= 0.5 if step else 1
            optimizer.step()
            update = F.pad(flat(model.parameters()) - weights, (0, -len(weights) % 4096)).float().view(-1, 4096)
            waiting = remainders[worker] * sparse.decay + update * (
                (sparse.scale or (1 if name == "sgd" else 2)) * len(team) / size
            )
            rounded_down = (waiting.abs().view(torch.int32) >> 16).argsort(descending=True, stable=True)
            chosen = waiting.gather(1, index := rounded_down[:, :keep])
            mean = (chosen.abs().mean(1, keepdim=True).view(torch.int32) >> 16 << 16).view(torch.float32)
            sent = torch.zeros_like(waiting).scatter(1, index, chosen.sign() * mean)
            remainders[worker], change = waiting - sent, change + sent.flatten()[: len(weights)].double()
        weights = weights + change
    return weights


def trained(name, machines, sparse, loop):
    on_machines(machines)
    model = dtf.DistributedModel(net(), gradient_compression=sparse)
    optimizer = OPTIMIZERS[name][0](model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    settings = copy.deepcopy(
        {key: value for key, value in optimizer.param_groups[0].items() if key not in ("lr", "params")}
    )

    def update():
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    if loop == "run":
        for step in dtf.Run(points(60), model, optimizer, epochs=1, batch_size=12, micro_batch_size=1, shuffle=False):
            for batch in step:
                step.backward(loss_on(model, batch))
            update()
    else:
        model.attach(optimizer)
        for batch in model.shard(in_order(points(60), 12)):
            loss_on(model, batch).backward()
            update()
    assert settings.items() <= optimizer.param_groups[0].items()
    return flat(model.parameters()).cpu()


@pytest.mark.parametrize(
    ("name", "machines", "teams", "sparse"),
    [
        ("adamw", None, [[0], [1]], dtf.Sparse()),
        ("adam", None, [[0], [1], [2]], dtf.Sparse(density=0.05, decay=0.9, scale=1.0)),
        ("sgd", (0, 0, 1), [[0, 1], [2]], dtf.Sparse()),
        ("adamw", (0, 1, 0, 1), [[0, 2], [1, 3]], dtf.Sparse()),
    ],
)
@pytest.mark.slow
def test_the_recipe(name, machines, teams, sparse):
    size = sum(map(len, teams))
    ends = run_ranks(size, lambda: [trained(name, machines, sparse, loop) for loop in ("run", "plain")])
    assert all(end.code == 0 for end in ends), ends
    assert_identical([end.value for end in ends])
    expected = alone(simulated, name, teams, size, sparse)
    torch.testing.assert_close(ends[0].value, [expected] * 2, rtol=0, atol=1e-9)
    assert "momentum is off" in ends[0].stderr and "Warning" not in ends[0].stderr


def set_up(make=net, kind=AdamW, **options):
    model = dtf.DistributedModel(make(), gradient_compression="sparse", **options)
    optimizer = kind(model.parameters())
    model.attach(optimizer)
    return model, optimizer


def test_the_bytes_are_really_packed():
    def job():
        model, optimizer = set_up(lambda: nn.Linear(6, 4096 * 2, bias=False))
        for step in dtf.Run(points(), model, optimizer, steps=2, batch_size=8, directory="run"):
            step.forward_backward(lambda output, _: output.square().mean())
            optimizer.step()

    on_ranks(2, job)
    assert [record["bytes_sent"] for record in metrics("run")] == [12 * 78] * 2


def test_buckets_hooks_closures_and_the_norm():
    def job():
        model, optimizer = set_up(parallelism=dtf.Data(bucket_mb=0.01))
        before, seen = flat(model.parameters()), []
        optimizer.register_step_pre_hook(lambda *_: seen.append(flat(model.parameters())))
        optimizer.register_step_post_hook(lambda *_: seen.append(flat(model.parameters())))

        def closure():
            loss = loss_on(model, points()[model.data_rank :: 2])
            loss.backward()
            own = flat(p.grad for p in model.parameters()).norm()
            torch.testing.assert_close(model.clip_grad_norm_(9), dtf.all_reduce(own**2, "mean").sqrt())
            return loss

        assert optimizer.step(closure) > 0
        assert len(seen) == 2 and torch.equal(seen[0], before) and torch.equal(seen[1], flat(model.parameters()))
        assert {int(state["step"]) for state in optimizer.state.values()} == {1}
        assert not torch.equal(model[0].weight.flatten(), before[:606]) and owed(model)[-3:].any()
        return seen[1]

    assert_identical(on_ranks(2, job))


def test_an_overflow_on_one_rank_leaves_weights_and_remainders_alone():
    def job():
        torch.set_default_dtype(torch.float32)
        model, optimizer = set_up(kind=partial(AdamW, fused=True), precision="fp16")
        changed = []
        for step in range(3):
            before = flat([*model.parameters(), owed(model)])
            (loss_on(model) * (1e9 if (step, model.data_rank) == (1, 1) else 0.1)).backward()
            optimizer.step()
            optimizer.zero_grad()
            changed.append(not torch.equal(before, flat([*model.parameters(), owed(model)])))
        return changed

    assert on_ranks(2, job) == [[True, False, True]] * 2


def test_weights_that_are_loaded_owe_nothing():
    def job():
        model, optimizer = set_up(kind=partial(AdamW, lr=1.0))
        dtf.save(model, "good.safetensors")
        good = copy.deepcopy(model.state_dict())
        for load in (lambda: model.load_state_dict(good), lambda: dtf.load(model, "good.safetensors")):
            for lr in (1.0, 0.0):
                optimizer.param_groups[0]["lr"] = lr
                loss_on(model).backward()
                optimizer.step()
                load() if lr else assert_identical([model.state_dict(), good])

    on_ranks(2, job)


def test_layers_that_nobody_trains_do_not_move():
    def job():
        model, optimizer = set_up(lambda: nn.ModuleDict({"used": nn.Linear(6, 3), "idle": net(), "frozen": net()}))
        model["frozen"].requires_grad_(False)
        before = flat(model.parameters())
        for _ in range(3):
            loss_on(model["used"]).backward()
            optimizer.step()
        assert (flat(model.parameters()) != before).nonzero().flatten().tolist() == list(range(21))

    on_ranks(2, job)


@pytest.mark.parametrize("size", [1, 2])
def test_mistakes_show_on_a_laptop_too(size):
    def job():
        model = dtf.DistributedModel(net(), gradient_compression="sparse")
        with pytest.raises(dtf.DtfError, match=r"Call model.attach\(optimizer\)"):
            loss_on(model).backward()
        with pytest.raises(dtf.DtfError, match=r"Adam, AdamW and SGD.*not with RMSprop"):
            dtf.Run(points(), model, RMSprop(model.parameters()), steps=1, batch_size=4)
        other = dtf.DistributedModel(net())
        with pytest.raises(dtf.DtfError, match="cannot share its optimizer"):
            model.attach(Adam([*model.parameters(), *other.parameters()]))
        model.attach(optimizer := Adam(model[0].parameters()))
        loss_on(model).backward()
        if size > 1:
            with pytest.raises(dtf.DtfError, match="for each optimizer"):
                SGD(model[2].parameters()).step()
            optimizer.add_param_group({"params": other.parameters()})
            with pytest.raises(dtf.DtfError, match="cannot reach"):
                optimizer.step()

    on_ranks(size, job)
