"""GPT-2 on one GPU, under dtf and as Transformers' model in a plain loop. It needs no install and no network.

It ends within eight minutes. A model's contenders compile side by side, and are then timed one after another, each
with the GPU to itself. All use bf16 autocast, fused AdamW, no dropout, and the same count of arithmetic.
"""

import argparse
import json
import os
import select
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import pairwise
from statistics import median

from common import ROOT, header, row, spread

#: Layers, heads, width, tokens in a sequence, and sequences in a step.
SIZES = {"124M": (12, 12, 768, 1024, 32), "1.5B": (48, 25, 1600, 1024, 4), "toy": (2, 2, 32, 16, 2)}
TITLES = {
    "dtf": "dtf, compiled, with its example's model",
    "compiled": "Transformers, compiled",
    "dtf-transformers": "dtf, compiled, with Transformers' model",
    "eager": "Transformers, eager",
}
#: A third large model would take too long to compile, and too much memory.
CONTENDERS = {"124M": list(TITLES), "1.5B": ["dtf", "compiled", "eager"], "toy": list(TITLES)}
LIMIT_S, STEPS_PER_TURN, TURNS = 465, 5, 5
#: What a size may take if another follows, and what of its time is kept from compiling, for the timing.
FIRST_S, TIMING_S = 200, 60


def build(contender, size):
    layers, heads, width, context, _ = SIZES[size]
    if contender == "dtf":
        from dtf.examples.transformer import GPT, Config

        return GPT(Config(layers, heads, width, context, vocabulary=50_304))
    import transformers

    sizes = {"n_layer": layers, "n_head": heads, "n_embd": width, "n_positions": context, "use_cache": False}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))


def contend(contender, size):
    """It compiles, says so, and waits to be told to go on."""
    import torch

    import dtf
    from dtf.benchmarks import models
    from dtf.metrics.gauges import peak_flops

    device, (layers, _, width, context, batch_size) = dtf.init().device, SIZES[size]
    steps, on_gpu = (1 + TURNS) * STEPS_PER_TURN, device.type == "cuda"
    with device:
        net = build(contender, size).train()
    data, is_ours = torch.randint(50_257, (steps * batch_size, context)), contender.startswith("dtf")
    if is_ours:
        model = dtf.DistributedModel(net, precision="bf16", compile=True)
    else:
        model = torch.compile(net) if contender == "compiled" else net
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def loss_of(tokens):
        tokens = tokens.pin_memory().to(device, non_blocking=True) if on_gpu and tokens.is_cpu else tokens
        with torch.autocast(device.type, torch.bfloat16, enabled=not is_ours):
            return models.loss(model(**models.inputs(net, tokens)))

    def gradients():
        if not is_ours:
            yield from (loss_of(tokens).backward() for tokens in data.split(batch_size))
        for step in dtf.Run(data, model, optimizer, steps=steps, batch_size=batch_size) if is_ours else ():
            yield step.forward_backward(models.loss, inputs=lambda tokens: models.inputs(net, tokens))

    if contender != "eager":
        loss_of(data[:batch_size]).backward()
        optimizer.zero_grad()
    torch.cuda.empty_cache()
    print("compiled", flush=True)
    input()
    clock = []
    for number, _ in zip(range(1, steps + 1), loop := gradients(), strict=False):
        optimizer.step()
        optimizer.zero_grad()
        if number % STEPS_PER_TURN == 0:
            torch.get_device_module(device).synchronize()
            clock.append(time.perf_counter())
    loop.close()
    flops = 6 * (12 * layers * width + 50_257) * width + 12 * layers * width * context
    found = {
        "samples": [STEPS_PER_TURN * batch_size / (after - before) for before, after in pairwise(clock)],
        "mfu_for_each": (peak := peak_flops()) and flops * context / peak,
        "gb": on_gpu and torch.cuda.max_memory_allocated() / 1e9,
        "device": torch.cuda.get_device_name() if on_gpu else "the CPU",
    }
    print(json.dumps(found), flush=True)


def measure(size, deadline):
    """Each contender's findings, or None if it failed or ran out of time."""

    def answer(job, spare_s=0):
        return (
            select.select([job.stdout], [], [], max(0, deadline - spare_s - time.monotonic()))[0]
            and job.stdout.readline()
        )

    with ExitStack() as stack:
        jobs, found = {}, {}
        for name in CONTENDERS[size]:
            options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            options |= {
                "cwd": stack.enter_context(tempfile.TemporaryDirectory()),
                "env": {**os.environ, "PYTHONPATH": str(ROOT / "src")},
            }
            jobs[name] = stack.enter_context(
                subprocess.Popen([sys.executable, ROOT / "benchmarks/gpu.py", size, "--as", name], **options)
            )
            stack.callback(jobs[name].kill)
        ready = [name for name, job in jobs.items() if answer(job, TIMING_S)]
        for name in jobs.keys() - ready:
            jobs[name].kill()
        for name in ready:
            print(file=jobs[name].stdin, flush=True)
            found[name] = json.loads(answer(jobs[name]) or "null")
            jobs[name].kill()
            jobs[name].wait()
        return {name: found.get(name) for name in jobs}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["124M", "1.5B"], help="124M, 1.5B, or toy, which a CPU can run")
    parser.add_argument("--as", dest="role", help=argparse.SUPPRESS)
    args, deadline, is_whole = parser.parse_args(), time.monotonic() + LIMIT_S, True
    if args.role:
        return contend(args.role, *args.sizes)
    if set(args.sizes) - SIZES.keys():
        parser.error(f"The sizes are {', '.join(SIZES)}.")
    if args.sizes != ["toy"] and not shutil.which("nvidia-smi"):
        parser.error("There is no NVIDIA GPU here. The size toy tries the benchmark itself on a CPU.")
    for size in args.sizes:
        found = measure(size, deadline if size == args.sizes[-1] else min(deadline, time.monotonic() + FIRST_S))
        device = next((it["device"] for it in found.values() if it), "no device")
        header(
            f"GPT-2 {size} on {device}",
            "Samples a second",
            "Tokens a second",
            "MFU",
            "Peak, GB",
            "Beside the compiled peer",
        )
        for name, it in found.items():
            if it is None:
                row(TITLES[name], "failed, or ran out of time", *[""] * 4)
                is_whole = False
                continue
            speed, peer = median(it["samples"]), found["compiled"]
            mfu = f"{speed * it['mfu_for_each']:.1%}" if it["mfu_for_each"] else ""
            beside = f"{speed / median(peer['samples']):.3f}" if peer else ""
            row(
                TITLES[name],
                spread(it["samples"], 1),
                f"{speed * SIZES[size][3]:,.0f}",
                mfu,
                f"{it['gb']:.1f}" * bool(it["gb"]),
                beside,
            )
    return not is_whole


if __name__ == "__main__":
    sys.exit(main())
