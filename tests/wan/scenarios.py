"""A job's script. It runs the functions that its arguments name, and saves what each returns.

In a sandbox the host's name is the worker's: ada has two ranks, and bo and cy one each.
"""

import itertools
import os
import socket
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import dtf

HERE = socket.gethostname()
STEPS, BATCH = 12, 22


def data(count=100):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(count, 8, generator=generator, dtype=torch.float64)
    return torch.utils.data.TensorDataset(x, (x[:, :3] + x[:, 3:6].abs()).argmax(1))


class Net(nn.Module):
    def __init__(self, width=16, norm=nn.Identity, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.unused = nn.Linear(8, width, bias=False), norm(width), nn.Linear(2, 2)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(2))
        self.dropout, self.last = nn.Dropout(dropout), nn.Linear(width, 3)
        self.double()

    def forward(self, x):
        x = self.norm(self.first(x))
        for block in self.blocks:
            x = x + block(x)
        return self.last(self.dropout(x))


def loss_of(output, batch):
    return F.cross_entropy(output, batch[1])


def weights(model):
    dtf.save(model, "weights.safetensors")
    dtf.load(net := Net(*getattr(model.module, "made_with", ())), "weights.safetensors")
    return dict(net.state_dict())


def build(*made_with, **options):
    net = Net(*made_with)
    net.made_with = made_with
    model = dtf.DistributedModel(net, **options)
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def train(model, optimizer, dataset=None, before=lambda step: None, after=lambda run, step: None, **options):
    options = {"steps": STEPS, "batch_size": BATCH, "shuffle": False, **options}
    run = dtf.Run(data() if dataset is None else dataset, model, optimizer, **options)
    for step in run:
        before(step)
        for x, y in step:
            step.backward(F.cross_entropy(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
        after(run, step)
    return run


def losses(run):
    return torch.tensor([record["loss"] for record in dtf.History(run.directory)], dtype=torch.float64)


# These give the same on any number of ranks.


def plain():
    model, optimizer = build()
    run = train(model, optimizer)
    return {**weights(model), "losses": losses(run)}


def norms():
    model, optimizer = build(16, nn.BatchNorm1d, 0.2)
    train(model, optimizer, micro_batch_size=4, clip_norm=0.3, shuffle=True, num_workers=1)
    return weights(model)


def sharded():
    with torch.device("meta"):
        net = Net()
    model = dtf.DistributedModel(net, "sharded")
    run = train(model, torch.optim.AdamW(model.parameters(), lr=0.01), micro_batch_size=8, clip_norm=0.3)
    return {**weights(model), "held out": torch.tensor(run.evaluate(data(37), loss_of), dtype=torch.float64)}


def muon_and_average():
    model = dtf.DistributedModel(Net(), "sharded")
    average = dtf.MovingAverage(model, 0.7)
    train(model, dtf.MuonAdamW(model, lr=0.01), after=lambda run, step: average.update())
    with average.applied():
        return weights(model)


def tokens_from_a_stream():
    class Stream:
        def __iter__(self):
            return iter(data(50))

    model, optimizer = build()
    run = dtf.Run(Stream(), model, optimizer, epochs=2, batch_size=BATCH)
    for step in run:
        for x, y in step:
            step.backward(F.cross_entropy(model(x), y, ignore_index=0), weight=(y != 0).sum())
        optimizer.step()
        optimizer.zero_grad()
    return {**weights(model), "predicted": run.predict(data(37))}


def a_stream_in_shards():
    model, optimizer = build()
    stream = dtf.Stream(lambda index: data(20 + 9 * index), 3)
    run = dtf.Run(stream, model, optimizer, epochs=1, batch_size=BATCH)
    for step in run:
        for x, y in step:
            step.backward(F.cross_entropy(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
    return {**weights(model), "predicted": run.predict(stream)}


def two_models_and_a_stop():
    (first, one), (second, other) = build(), build(4)
    run = dtf.Run(data(), [first, second, Net().requires_grad_(False)], [one, other], steps=50, batch_size=BATCH)
    for step in run:
        for x, y in step:
            step.backward(F.cross_entropy(first(x), y))
        one.step()
        one.zero_grad()
        for x, _ in step:
            step.backward(F.mse_loss(second(x), first(x).detach()))
        other.step()
        other.zero_grad()
        if run.evaluate(data(37), loss_of) < 0.8:
            run.stop()
    assert 0 < step.number < 49
    return {**weights(second), "last step": torch.tensor(step.number)}


def plain_loop():
    model, optimizer = build()
    loader = model.shard(torch.utils.data.DataLoader(data(), BATCH, shuffle=True))
    for x, y in itertools.chain(loader, loader):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


# These check themselves.


def collectives():
    world = dtf.init()
    rank, ranks = world.rank, list(range(world.size))
    assert (dist.get_rank(), dist.get_world_size(), int(os.environ["RANK"])) == (rank, 4, rank)
    total = dtf.all_reduce({"x": torch.tensor([rank, 1.0]), "n": rank})
    assert (total["x"].tolist(), total["n"]) == ([6, 4], 6)
    assert dtf.all_reduce(torch.tensor(rank), "mean") == 1.5 and dtf.all_reduce(rank, "max") == 3
    assert dtf.all_gather(torch.full([rank], rank)).tolist() == [1, 2, 2, 3, 3, 3] and dtf.all_gather(rank) == ranks
    assert dtf.reduce_scatter(torch.arange(4)).tolist() == [4 * rank]
    assert dtf.broadcast({"from": HERE, "x": torch.tensor(rank)} if rank == 3 else None, 3)["x"] == 3
    dtf.barrier()


def first_weights_of_rank_0():
    torch.manual_seed(dtf.init().rank)
    model = dtf.DistributedModel(nn.Linear(3, 3))
    torch.manual_seed(0)
    assert torch.equal(model.weight, nn.Linear(3, 3).weight)


def one_rank_stops():
    numbers = []

    def before(step):
        numbers.append(step.number)
        assert dtf.all_reduce(1) == 4

    train(*build(), before=before, after=lambda run, step: (step.number, HERE) == (3, "cy") and run.stop())
    assert numbers[-1] == 4


def broken_off():
    """A break leaves every island with the model of the last round, and a further loop loses no sample."""
    model, optimizer = build(16, nn.BatchNorm1d)
    run = dtf.Run(data(9 * 24), model, optimizer, steps=9, batch_size=24, micro_batch_size=4, local_steps=3)
    states, seen = {}, [0] * 9
    for last, kept in (2, 2), (3, 2), (8, 8):
        for step in run:
            for x, y in step:
                step.backward(F.cross_entropy(model(x), y))
                seen[step.number] += len(x)
            optimizer.step()
            optimizer.zero_grad()
            states[step.number] = {name: value.clone() for name, value in model.state_dict().items()}
            if step.number == last:
                break
        torch.testing.assert_close(dict(model.state_dict()), states[kept], rtol=0, atol=0)
        torch.testing.assert_close(dtf.broadcast(states[kept]), states[kept], rtol=0, atol=0)
    assert dtf.all_reduce(torch.tensor(seen)).tolist() == [24] * 4 + [48] + [24] * 4
    train(model, torch.optim.AdamW(model.parameters()), steps=2, micro_batch_size=4, batch_size=24)
    assert dtf.init().size == 4


def fp16():
    """Its first steps overflow."""
    net = Net().float()
    model = dtf.DistributedModel(net, precision="fp16")
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1e-3), net.last.bias.clone()
    for step in dtf.Run(data(), model, optimizer, steps=STEPS, batch_size=BATCH):
        for x, y in step:
            step.backward(F.cross_entropy(model(x.float()), y) * 30)
        optimizer.step()
        optimizer.zero_grad()
        assert step.number or torch.equal(net.last.bias, before)
    assert net.last.bias.isfinite().all() and not torch.equal(net.last.bias, before)


def own_samples():
    model, optimizer = build()
    x, y = data()[dtf.init().rank : dtf.init().rank + 1]
    for step in dtf.Run(None, model, optimizer, steps=1):
        step.backward(F.cross_entropy(model(x), y))
        loss_of((alone := Net())(data()[:4][0]), data()[:4]).backward()
        torch.testing.assert_close(model.last.weight.grad, alone.last.weight.grad, rtol=0, atol=1e-12)
        optimizer.step()


def refused_layouts():
    for layout, why in ("tensor", "activations"), ({"data": 1, "pipeline": 4}, "rounds"), ({"sharded": 4}, "cross"):
        try:
            dtf.DistributedModel(Net(), layout)
        except dtf.DtfError as error:
            assert why in str(error)
        else:
            raise AssertionError(layout)


def contrastive():
    model, optimizer = build()
    for refused in ({"on_bad_step": "replay"}, {"skip_steps": [0]}):
        try:
            dtf.Run(data(), model, optimizer, steps=1, batch_size=BATCH, **refused)
        except dtf.DtfError as error:
            assert "do not work across islands" in str(error)
        else:
            raise AssertionError(refused)
    for step in dtf.Run(data(), model, optimizer, steps=1, batch_size=BATCH):
        step.contrastive_backward(lambda batch: model(batch[0]), lambda features, rows: features[rows].mean())


def average_under_local_steps():
    model, optimizer = build()
    average, refused = dtf.MovingAverage(model, 0.7), []

    def update(run, step):
        try:
            average.update()
        except dtf.DtfError as error:
            assert "between two rounds" in str(error)
            refused.append(step.number)

    train(model, optimizer, after=update, steps=6, local_steps=3)
    assert refused == [0, 1, 3, 4], refused
    with average.applied():
        assert len(set(dtf.all_gather(model.last.weight.sum().item()))) == 1


class Halves(dtf.Codec):
    def encode(self, rows):
        return rows.half().view(torch.uint8)

    def decode(self, records):
        return records.view(torch.float16).float()


def compressed(codec, local_steps=1, **options):
    model, optimizer = build(96, gradient_compression=codec, **options)
    run = train(model, optimizer, data(400), steps=40, batch_size=64, local_steps=local_steps)
    found = weights(model)
    assert len(set(dtf.all_gather(float(found["last.weight"].sum())))) == 1
    sizes = [record["bytes_sent"] for record in dtf.History(run.directory) if "bytes_sent" in record]
    sent = max(sizes) * len(sizes)  # An island that gets no samples sends less.
    return {"loss": torch.tensor(run.evaluate(data(400), loss_of)), "bytes": torch.tensor(sent)}


CODECS = {
    "exact": partial(compressed, None),
    **{name: partial(compressed, name) for name in ("bf16", "int8", "int4", "sparse")},
    "powersgd": partial(compressed, dtf.PowerSGD(rank=8)),
    "own": partial(compressed, Halves()),
    "sharded sparse": partial(compressed, "sparse", parallelism="sharded"),
    "local": partial(compressed, None, 4),
    "local sparse": partial(compressed, dtf.Sparse(density=1 / 16), 3),
}
globals().update(CODECS)


# Faults


def tampered(changes, **options):
    """Those of cy's steps that `changes` names have their payloads changed."""
    from dtf.wan.model_coordinator import FlatParameters

    model, optimizer = build(**options)
    pack, waiting = FlatParameters.pack, []

    def tamper(*arguments):
        payload = pack(*arguments)
        return waiting.pop()(payload) if waiting else payload

    FlatParameters.pack = tamper
    try:
        due = lambda step: waiting.append(changes[step.number]) if HERE == "cy" and step.number in changes else None  # noqa: E731
        train(model, optimizer, before=due, micro_batch_size=2)
    finally:
        FlatParameters.pack = pack
    return weights(model)


def wrong_values():
    return tampered(
        {1: lambda payload: payload.index_fill(0, torch.tensor(5), torch.nan), 2: lambda payload: payload * 1e6}
    )


def wrong_size():
    return tampered({1: lambda payload: payload[1:]})


def wrong_index():
    found = tampered({1: lambda payload: payload.index_fill(1, torch.arange(64, 76), 0)}, gradient_compression="sparse")
    assert all(weight.isfinite().all() for weight in found.values())


def poisoned_sample():
    """A NaN that is the data's fault spoils its step alone, and nobody is blamed."""
    model, optimizer = build()
    (dataset := data()).tensors[0][30] = torch.nan
    train(model, optimizer, dataset, steps=STEPS * 2)
    assert all(weight.isfinite().all() for weight in weights(model).values())


def diverging():
    model, optimizer = build()

    def before(step):
        optimizer.param_groups[0]["lr"] = torch.inf if step.number == 5 else 0.01

    train(model, optimizer, before=before, steps=100, checkpoint_every=4)


def outlier():
    """A huge update that is the data's fault is applied once another island has had it too."""
    model = dtf.DistributedModel(net := nn.Linear(256, 1, bias=False), gradient_compression="sparse")
    optimizer, samples = torch.optim.SGD(model.parameters(), lr=1e-3), torch.ones(24 * 20, 256)
    samples[24 * 2 :: 24 * 4] = 1e7
    for step in dtf.Run(samples, model, optimizer, epochs=1, batch_size=24, shuffle=False):
        for x in step:
            step.backward(model(x).mean())
        optimizer.step()
        optimizer.zero_grad()
    assert net.weight.sum() < -1000 and dtf.init().size == 4


def always_bad_size():
    return tampered(dict.fromkeys(range(STEPS), lambda payload: payload[1:]))


def mistake():
    train(*build(), after=lambda run, step: 1 / (step.number - 3))


def skipped_collective():
    train(*build(), after=lambda run, step: HERE == "bo" and dtf.barrier())


def early_end():
    if HERE != "cy":
        dtf.barrier()


def steady(before=lambda model, step: None, local_steps=1, **options):
    """A run that lasts long enough for things to happen to it. Islands that only replay are not held up."""
    model, optimizer = build(16, nn.BatchNorm1d, **options)
    sizes = {"steps": int(os.environ["STEPS"]), "batch_size": 48, "micro_batch_size": 8}
    run = dtf.Run(data(96), model, optimizer, **sizes, checkpoint_every=20, local_steps=local_steps)
    for step in run:
        for x, y in step:
            before(model, step)
            time.sleep(float(os.environ.get("PAUSE_S", 0)))
            step.backward(F.cross_entropy(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
        step.log(ranks=dtf.init().size)
        if step.number == 2 and dtf.init().rank == 0:
            Path("early.txt").write_text(HERE)
    return {**weights(model), "losses": losses(run)}


steady_sparse = partial(steady, gradient_compression=dtf.Sparse(density=1 / 16))
steady_local, steady_sharded = partial(steady, local_steps=4), partial(steady, parallelism="sharded")


def saved_plain_loop():
    model, optimizer = build()
    x, y = data().tensors
    with dtf.Checkpointer(model, optimizer, every=20) as checkpointer:
        for step in range(checkpointer.resume(), 200):
            time.sleep(float(os.environ.get("PAUSE_S", 0)))
            mine = slice(model.data_rank, None, model.data_size)
            F.cross_entropy(model(x[mine]), y[mine]).backward()
            optimizer.step()
            optimizer.zero_grad()
            checkpointer.after_step(step + 1)
    return weights(model)


def late_with_updates():
    """Where islands send updates, a late one's samples come again in a later step."""
    model, optimizer = build(gradient_compression="sparse")
    run, seen = dtf.Run(None, model, optimizer, steps=60, batch_size=24, micro_batch_size=2, local_steps=2), 0
    began = time.monotonic()
    for step in run:
        is_late = (HERE, step.number // 2) == ("bo", 4)
        late_s = 2 + time.monotonic() - began  # The deadline is three usual rounds, however busy the machine is.
        for places in step:
            time.sleep(0.05 + is_late * (step.number % 2) * late_s / len(step))
            x, y = data()[list(places)]
            step.backward(F.cross_entropy(model(x), y))
            seen += len(places) * (not is_late)
        optimizer.step()
        optimizer.zero_grad()
    assert dtf.all_reduce(seen) == 60 * 24


def late_and_drifting():
    done = set()

    def before(model, step):
        if (HERE, step.number) == ("bo", 6) and not done:
            done.add(time.sleep(3))
        if HERE == "cy" and step.number == 3 and not done and os.environ["DTF_ISLAND"].count('"cy"') == 2:
            done.add(model.unused.weight.data.add_(1e-12).sum())

    return steady(before)


if __name__ == "__main__":
    Path("found").mkdir(exist_ok=True)
    for name in sys.argv[1:]:
        dtf.get_logger().info("Scenario %s.", name)
        if (result := globals()[name]()) is not None and dtf.init().rank == 0:
            torch.save(result, f"found/{name}")
