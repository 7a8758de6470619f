"""The codecs' kernels beside eager torch and torch.compile, on a GPU if there is one, and the codecs' memory."""

import argparse
import os
import time
from statistics import median

import psutil
import torch

import dtf
from dtf.compress import kernels

CHUNK, KEEP = 4096, 64


def cast(values, out):
    out.copy_(values * 0.5)


def quantise(values, residual, codes, steps):
    owed = (residual + values).view(-1, 256)
    step = (owed.abs().amax(1, keepdim=True) / 127).clamp(min=1e-38)
    rounded = (owed / step).round()
    residual.copy_((owed - rounded * step).view(-1))
    codes.copy_(rounded)
    steps.copy_(step)


def add_up(codes, steps, out):
    out.copy_((codes * steps).sum(0).view(-1))


def select(values, remainder):
    owed = (0.99 * remainder + values).view(-1, CHUNK)
    size, index = owed.abs().topk(KEEP, sorted=False)
    signs = owed.gather(1, index).sign()
    size = size.mean(1, keepdim=True)
    remainder.copy_(owed.scatter_add(1, index, -signs * size).view(-1))
    return index.short(), signs.char(), size


def apply(index, signs, sizes, out):
    for part in range(len(index)):
        out.view(-1, CHUNK).scatter_add_(1, index[part].long(), signs[part] * sizes[part])


def jobs(count, device):
    """By name: the bytes of memory that a value must move, dtf's call, and the peers' function with its arguments.

    The peers neither pack nor look for infinities.
    """
    values, residual, out = torch.randn(3, count, device=device)
    bf16, int8, sparse = dtf.BF16(), dtf.Int8(), dtf.Sparse()
    halves, dense, packed = (codec.new_payloads(2, count, device) for codec in (bf16, int8, sparse))
    for codec, payloads in ((int8, dense), (sparse, packed)):
        for payload in payloads:
            codec.compress(values, residual, payload, 1.0)
    codes = torch.ones(2, count // 256, 256, dtype=torch.int8, device=device)
    steps = torch.ones(2, count // 256, 1, device=device)
    chosen = [torch.stack([part, part]) for part in select(values, residual)]
    return {
        "cast and scale": (6, lambda: bf16.compress(values, residual, halves[0], 0.5), cast, values, out.bfloat16()),
        "int8 with feedback": (
            *(13, lambda: int8.compress(values, residual, dense[0], 1.0)),
            *(quantise, values, residual, codes[0], steps[0]),
        ),
        "sum of two int8": (6, lambda: int8.add_up(dense, out), add_up, codes, steps, out),
        "select and pack": (12, lambda: sparse.compress(values, residual, packed[0], 1.0), select, values, residual),
        "unpack and apply two": (None, lambda: sparse.apply(packed, out), apply, *chosen, out),
        "copy": (8, lambda: out.copy_(values)),
    }


def seconds(calls, device, turns):
    """The median for each call. They take turns."""
    repeats, found = 1 if device.type == "cpu" else 20, [[] for _ in calls]
    for _ in range(1 + turns):
        for call, times in zip(calls, found, strict=True):
            started = time.perf_counter()
            for _ in range(repeats):
                call()
            torch.get_device_module(device).synchronize()
            times.append((time.perf_counter() - started) / repeats)
    return [median(times[1:]) for times in found]


def speeds(args):
    device = dtf.init().device
    count = args.values or 1 << (24 if device.type == "cpu" else 26)
    torch.set_num_threads(1)
    used = kernels.choose(dtf.Int8(), device, count).__name__.rpartition(".")[2]
    print(f"{count:,} float32 values on {device}, with dtf's {used}: GB of them a second\n")
    print("| | dtf | Eager torch | torch.compile | dtf's share of a copy's bandwidth |\n" + "| --- " * 5 + "|")
    work = jobs(count, device)
    copied_bytes, copy = work.pop("copy")
    for name, (moved_bytes, ours, peer, *arguments) in work.items():
        calls = [copy, ours, *(lambda call=call, given=arguments: call(*given) for call in (peer, torch.compile(peer)))]
        copy_s, *times = seconds(calls, device, args.turns)
        share = f"{moved_bytes / times[0] / (copied_bytes / copy_s):.0%}" if moved_bytes else ""
        print(f"| {name} | {' | '.join(f'{4 * count / seconds / 1e9:.2f}' for seconds in times)} | {share} |")


def peak_bytes(codec, layers):
    """Of a rank, in steps after the first, and what of that is residuals."""
    device = dtf.init().device
    net = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(layers)))
    model = dtf.DistributedModel(net, dtf.Data(bucket_mb=24), codec)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model.attach(optimizer)
    for step in range(4):
        if step == 1 and device.type == "cpu":
            with open("/proc/self/clear_refs", "w") as file:  # noqa: PTH123
                file.write("5")
        elif step == 1:
            torch.accelerator.reset_peak_memory_stats()
        model(torch.randn(4, 1024)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    residuals = sum(residual.nbytes for residual in model._grad_sync.reducer.memory.residuals.values())
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(), residuals
    with open("/proc/self/status") as file:  # noqa: PTH123
        peak = next(int(line.split()[1]) * 1024 for line in file if line.startswith("VmHWM"))
    return peak - psutil.Process().memory_info().shared, residuals  # Less the libraries' code.


def memory(args):
    # Freed tensors then leave the resident size at once.
    os.environ |= {"MALLOC_MMAP_THRESHOLD_": "65536", "DTF_LOG_LEVEL": "warning"}
    exact, _ = dtf.spawn(peak_bytes, None, 48, n=args.ranks, oversubscribe=True)
    print(f"\n192 MiB of weights in buckets of 24 MiB, on {args.ranks} ranks: peak memory beyond exact gradients'\n")
    print("| Codec | Residuals, MiB | The rest, in buckets |\n| --- | --- | --- |")
    for codec in ("bf16", "int8", "int4", "powersgd", "sparse"):
        peak, residuals = dtf.spawn(peak_bytes, codec, 48, n=args.ranks, oversubscribe=True)
        print(f"| {codec} | {residuals / 2**20:.0f} | {(peak - exact - residuals) / (24 << 20):.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--values", type=int, help="a multiple of 4,096; default: 64M on a GPU, else 16M")
    parser.add_argument("--turns", type=int, default=15, help="0 leaves out speed")
    parser.add_argument("--ranks", type=int, default=3, help="for memory; 0 leaves that out")
    args = parser.parse_args()
    if args.turns:
        speeds(args)
    if args.ranks:
        memory(args)


if __name__ == "__main__":
    main()
