"""What the ranks of internet.py run. Each function's result is printed by rank 0."""

import json
import sys
import time
from statistics import median

import torch
from tasks import GPTS, Trainer, data

import dtf
from dtf.comm.world import coordinator
from dtf.compress.codec_state import CodecState, FlatGradients, Slot
from dtf.examples.transformer import GPT

GPT2_PARAMETERS, EVALUATE_EVERY = 124_439_808, 25


def ddp_steps(model, batch_size, steps):
    trainer, seconds = Trainer("ddp", model, batch_size, 1e-3), []
    for _ in range(2 + steps):
        began = time.perf_counter()
        trainer.step()
        seconds.append(time.perf_counter() - began)
    return median(seconds[2:])


def hivemind_steps(model, batch_size, steps, first, bits=8):
    """Its averager alone, with groups that start as soon as both have come."""
    import hivemind

    world = dtf.init()
    here = {"host_maddrs": ["/ip4/0.0.0.0/tcp/0"], "start": True}
    dht = hivemind.DHT(**here) if world.rank == 0 else None
    peers = dtf.broadcast(dht and [str(address) for address in dht.get_visible_maddrs() if first in str(address)])
    dht = dht or hivemind.DHT(initial_peers=peers, **here)
    net, (inputs, targets), mine = GPT(GPTS[model]), data(model)[0], batch_size // world.size
    averager = hivemind.optim.grad_averager.GradientAverager(
        net.parameters(),
        dht=dht,
        prefix="gradients",
        compression=hivemind.compression.Uniform8BitQuantization()
        if bits == 8
        else hivemind.compression.Float16Compression(),
        target_group_size=world.size,
        min_matchmaking_time=1,
        request_timeout=0.9,
        start=True,
    )
    optimizer, seconds = torch.optim.AdamW(net.parameters(), fused=True), []
    dtf.barrier()
    for _ in range(2 + steps):
        began, scheduled = time.perf_counter(), averager.schedule_step(timeout=120)
        net(inputs[world.rank :: world.size][:mine], targets[world.rank :: world.size][:mine]).backward()
        averager.accumulate_grads_(mine)
        assert len(averager.step(control=scheduled)) == world.size
        with averager.use_averaged_gradients():
            optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - began)
    with averager.get_tensors() as means:  # It goes on with only a warning if parts fail, as they do under NumPy 2.4.
        both = dtf.all_gather(torch.cat([tensor.flatten() for tensor in means])[None])
    assert bits == 8 or (both[0] - both[1]).norm() < 0.01 * both[0].norm()
    return median(seconds[2:])


def race(model, batch_size, lr, most, target, local_steps):
    """The steps and seconds to `target`, less those of evaluating, on the batches that DDP has had."""
    dtf.init(seed=0)
    wrapped = dtf.DistributedModel(GPT(GPTS[model]), gradient_compression="sparse")
    optimizer = torch.optim.AdamW(wrapped.parameters(), lr, (0.9, 0.95), weight_decay=0.01, fused=True)
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 100, 1))
    (inputs, targets), held_out = data(model)
    draws = torch.Generator().manual_seed(0)
    chosen = torch.cat([torch.randint(len(inputs), (batch_size,), generator=draws) for _ in range(most)])
    train = torch.utils.data.TensorDataset(inputs[chosen], targets[chosen])
    held_out = torch.utils.data.TensorDataset(*(tensor[::32] for tensor in held_out))
    options = {"shuffle": False, "clip_norm": 1.0, "local_steps": local_steps}
    run = dtf.Run(train, wrapped, optimizer, warm_up, steps=most, batch_size=batch_size, **options)
    began = time.perf_counter()
    for step in run:
        step.forward_backward(lambda loss, _: loss, inputs=lambda batch: batch)
        optimizer.step()
        optimizer.zero_grad()
        warm_up.step()
        if (step.number + 1) % EVALUATE_EVERY == 0:
            seconds = time.perf_counter() - began
            if (loss := run.evaluate(held_out, lambda loss, _: loss, inputs=lambda batch: batch)) <= target:
                break
            began = time.perf_counter() - seconds
    return step.number + 1, seconds, loss


def transfer(codec, turns):
    """A payload's bytes, and for each turn the seconds from a common start until the last island has every blob."""
    world, slots = dtf.init(), (Slot("all", (GPT2_PARAMETERS,), GPT2_PARAMETERS),)
    torch.manual_seed(world.rank)
    codec = {"sparse": dtf.Sparse(), "int8": dtf.Int8()}[codec]
    payload, seconds = codec.pack(FlatGradients(torch.randn(GPT2_PARAMETERS), 1.0, slots, CodecState())), []
    for _ in range(turns):
        start = dtf.all_reduce(time.time(), "max") + 1  # The hosts have one clock, and the links fall idle meanwhile.
        time.sleep(start - time.time())
        assert all(blob.value.nbytes == payload.nbytes for blob in coordinator().client.exchange("a payload", payload))
        seconds.append(dtf.all_reduce(time.time(), "max") - start)
    return payload.nbytes, seconds


def unequal(batch_sizes, sample_s, slow):
    """Samples a second: the sum of what each worker does alone, and the job's. A device's time is slept."""
    world, (inputs, targets), found = dtf.init(), data("tiny")[0], []
    sample_s *= 3 if world.rank == slow else 1
    for batch_size in batch_sizes:
        net = GPT(GPTS["tiny"])
        optimizer, mine = torch.optim.AdamW(net.parameters(), fused=True), batch_size // world.size
        for rank in range(world.size):  # One at a time, so that each has the cores to itself.
            if rank == world.rank:
                began = time.perf_counter()
                for _ in range(3):
                    time.sleep(sample_s * mine)
                    net(inputs[:mine, :4], targets[:mine, :4]).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                own = 3 * mine / (time.perf_counter() - began)
            dtf.barrier()
        model, ends = dtf.DistributedModel(net, gradient_compression="sparse"), []
        rows = torch.utils.data.TensorDataset(inputs[:, :4], targets[:, :4])
        for step in dtf.Run(rows, model, optimizer, steps=20, batch_size=batch_size):
            for x, y in step:
                time.sleep(sample_s * len(x))
                step.backward(model(x, y))
            optimizer.step()
            optimizer.zero_grad()
            ends.append(time.perf_counter())
        found.append([batch_size, dtf.all_reduce(own), batch_size * 12 / (ends[-1] - ends[-13])])
    return found


if __name__ == "__main__":
    result = globals()[sys.argv[1]](*json.loads(sys.argv[2]))
    if dtf.init().rank == 0:
        print("result:", json.dumps(result))
