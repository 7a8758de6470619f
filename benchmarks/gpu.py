"""GPT-2 124M and a 1B Llama on one GPU: under dtf, and the very same model in a hand-written compiled loop.

Both use bf16 autocast, fused AdamW and clipping. They run in one process and so share their compiled kernels. Each turn
builds its model anew.
"""

import argparse
import gc
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch
from common import header, rotated, row, spread

import dtf
from dtf.benchmarks import models
from dtf.metrics.gauges import peak_flops
from dtf.parallel.flops import token_cost

TURNS, WARM_UP_STEPS, TIMED_STEPS = 3, 4, 10
TARGET_RATIO = 0.99


def llama(**sizes):
    import transformers

    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, tie_word_embeddings=True, use_cache=False))


@dataclass(frozen=True)
class Workload:
    name: str
    build: object
    #: Tokens in a sequence, and sequences in a step if the GPU has the memory.
    length: int
    sequences: int
    #: The memory that it needs, with some to spare: for its weights, gradients and optimizer, and for each sequence.
    fixed_gb: float = 0
    sequence_gb: float = 0
    target_mfu: float = 0

    def batch_size(self, memory_gb):
        """Halved until it fits; 0 if one sequence does not."""
        sequences = self.sequences
        while sequences and self.fixed_gb + sequences * self.sequence_gb > memory_gb:
            sequences //= 2
        return sequences


#: The shapes of Llama 3.2 1B.
_LLAMA_1B = {"vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
_LLAMA_TOY = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
WORKLOADS = [
    Workload("GPT-2 124M", models.gpt2, 1024, 64, 4, 0.55, target_mfu=0.45),
    Workload("Llama 1B", partial(llama, **_LLAMA_1B, num_attention_heads=32, num_key_value_heads=8), 2048, 4, 26, 6),
]
TOYS = [
    Workload("A toy GPT", models.tiny, 64, 4),
    Workload("A toy Llama", partial(llama, **_LLAMA_TOY, num_attention_heads=2), 64, 4),
]


def by_hand(net, data, batch_size):
    device, model = dtf.init().device, torch.compile(net)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    for tokens in data.split(batch_size):
        tokens = tokens.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tokens
        with torch.autocast(device.type, torch.bfloat16):
            loss = models.loss(model(**models.inputs(net, tokens)))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield


def with_dtf(net, data, batch_size, weight=None):
    model = dtf.DistributedModel(net, precision="bf16", compile=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    with tempfile.TemporaryDirectory() as directory:
        run = dtf.Run(data, model, optimizer, epochs=2, batch_size=batch_size, clip_norm=1.0, directory=directory)
        with closing(iter(run)) as steps:
            for step in steps:
                step.forward_backward(models.loss, inputs=lambda tokens: models.inputs(net, tokens), weight=weight)
                optimizer.step()
                optimizer.zero_grad()
                yield


CONTENDERS = {
    "hand-written": by_hand,
    "dtf": with_dtf,
    "dtf, with token weights": partial(with_dtf, weight=lambda tokens: (tokens >= 0).sum()),
}


def take_turn(workload, batch_size, contender):
    """Returns tokens a second, the peak memory in GB, and a token's FLOPs."""
    device = dtf.init().device
    backend, on_gpu = torch.get_device_module(device), device.type == "cuda"
    gc.collect()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    with device:
        net = workload.build()
    cost = token_cost(net)
    data = torch.randint(models.vocabulary(net), ((WARM_UP_STEPS + TIMED_STEPS) * batch_size, workload.length))
    clock = []
    with closing(CONTENDERS[contender](net, data, batch_size)) as steps:
        for count in (WARM_UP_STEPS, TIMED_STEPS):
            for _ in range(count):
                next(steps)
            backend.synchronize()
            clock.append(time.perf_counter())
    speed = TIMED_STEPS * batch_size * workload.length / (clock[1] - clock[0])
    peak_gb = torch.cuda.max_memory_allocated() / 1e9 if on_gpu else None
    return speed, peak_gb, cost.flops + cost.pair_flops * workload.length


def measure(workload):
    memory_gb = torch.cuda.mem_get_info()[1] / 1e9 if dtf.init().device.type == "cuda" else 1
    if not (batch_size := workload.batch_size(memory_gb)):
        row(workload.name, f"does not fit in {memory_gb:.0f} GB", *[""] * 5)
        return
    turns = {contender: [] for contender in CONTENDERS}
    for turn in range(TURNS):
        for contender in rotated(CONTENDERS, turn):
            turns[contender].append(take_turn(workload, batch_size, contender))
    peer = median(speed for speed, _, _ in turns["hand-written"])
    for contender, results in turns.items():
        speeds, peaks_gb, flops = zip(*results, strict=True)
        ratio, mfu = median(speeds) / peer, (peak := peak_flops()) and median(speeds) * flops[0] / peak
        targets = {f"{TARGET_RATIO} of hand-written": ratio >= TARGET_RATIO}
        if mfu and workload.target_mfu:
            targets[f"{workload.target_mfu:.0%} MFU"] = mfu >= workload.target_mfu
        verdicts = [f"{target}: {'met' if is_met else '**missed**'}" for target, is_met in targets.items()]
        row(
            f"{workload.name}, {batch_size} x {workload.length:,}",
            contender,
            spread(speeds, 0),
            f"{ratio:.3f}",
            f"{mfu:.1%}" if mfu else "",
            f"{peaks_gb[-1]:.2f}" if peaks_gb[-1] else "",
            "" if contender == "hand-written" else "; ".join(verdicts),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="tiny models, which a CPU can run too")
    workloads = TOYS if parser.parse_args().toy else WORKLOADS
    if workloads is WORKLOADS and not torch.cuda.is_available():
        parser.error("There is no NVIDIA GPU here. --toy tries the benchmark itself on a CPU.")
    header("Model, and tokens in a step", "Loop", "Tokens a second", "Of hand-written", "MFU", "Peak, GB", "Targets")
    for workload in workloads:
        measure(workload)


if __name__ == "__main__":
    main()
