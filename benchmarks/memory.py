"""The training state and the peak memory of the fullest rank under each layout, beside the planner's estimate."""

import argparse
import ctypes
import gc
import math
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F

import dtf
from dtf.examples.transformer import GPT, Config
from dtf.parallel.planner.choice import cluster_here, rank_layouts, spelled

LAYOUTS = [
    *({kind: size} for kind, size in [("data", 1), ("data", 2), ("sharded", 4), ("tensor", 2), ("pipeline", 2)]),
    *[{"context": 2}, {"sharded": 2, "tensor": 2}, {"sharded": 2, "pipeline": 2}, {"sharded": 4, "again": 1}],
]


def build(name, layers):
    with torch.device("meta"):
        if name == "gpt":
            return GPT(Config(layers, heads=8, width=512, context=256, vocabulary=8192))
        import transformers

        sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8, "num_key_value_heads": 2}
        config = transformers.LlamaConfig(**sizes, num_hidden_layers=layers, vocab_size=8192, use_cache=False)
        return transformers.LlamaForCausalLM(config)


def host_bytes(field):
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) << 10


def train(module, parallelism, batch_size, directory):
    """The bytes of this rank's state, and its peak."""
    model = dtf.DistributedModel(module, parallelism)
    optimizer = torch.optim.AdamW(model.parameters())
    run = dtf.Run(
        torch.randint(8192, (64, 256)),
        model,
        optimizer,
        steps=3,
        batch_size=batch_size,
        micro_batch_size=4,
        directory=directory,
    )
    for step in run:
        step.forward_backward(
            lambda output, tokens: F.cross_entropy(getattr(output, "logits", output).flatten(0, 1), tokens.flatten())
        )
        optimizer.step()
        tensors = [tensor for p in model.parameters() for tensor in (p, p.grad, *optimizer.state[p].values())]
        state = sum((tensor.to_local() if hasattr(tensor, "to_local") else tensor).nbytes for tensor in tensors)
        del tensors
        optimizer.zero_grad()
        if step.number == 0:  # From here on, as the planner's figure is for a steady step.
            torch.cuda.reset_peak_memory_stats() if torch.cuda.is_available() else Path(
                "/proc/self/clear_refs"
            ).write_text("5")
        peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else host_bytes("VmHWM")
    return state, peak


def measure(name, sizes, again, folder):
    ctypes.CDLL(None).mallopt(-3, 1 << 14)  # Freed tensors go back to the system at once, so it counts live ones.
    world = dtf.init()
    parallelism = {**sizes, "sharded": dtf.Sharded(sizes.get("sharded", 1), activation_checkpointing=again)}
    batch_size = 4 * world.size
    train(build(name, 2), parallelism, batch_size, f"{folder}/warm")  # So that code and thread pools are not counted.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    before = torch.cuda.memory_allocated() if torch.cuda.is_available() else host_bytes("VmRSS")
    state, peak = train(build(name, 8), parallelism, batch_size, f"{folder}/run")
    options = dtf.Auto(example=torch.zeros(4, 256, dtype=torch.long), batch_size=batch_size)
    wanted = {kind: sizes.get(kind, 1) for kind in options.kinds}
    ranking = rank_layouts(build(name, 8), options, None, cluster_here(world))
    (chosen,) = (
        estimate
        for estimate in ranking.estimates
        if (estimate.layout.sizes, estimate.layout.sharded.activation_checkpointing) == (wanted, again)
    )
    return spelled(chosen.layout), dtf.all_reduce(state, "max"), dtf.all_reduce(peak - before, "max"), chosen.peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["gpt", "llama"], default="gpt")
    name, alone = parser.parse_args().model, None
    print("| Layout | Ranks | State, of one rank's | Peak, MiB | Estimate, MiB | Error |\n" + "| --- " * 6 + "|")
    for layout in LAYOUTS:
        sizes = {kind: size for kind, size in layout.items() if kind != "again"}
        ranks = math.prod(sizes.values())
        with tempfile.TemporaryDirectory() as folder:
            title, state, peak, estimate = dtf.spawn(measure, name, sizes, "again" in layout, folder, n=ranks)
        alone = alone or state
        cells = f"{state / alone:.3f} | {peak / 2**20:.0f} | {estimate / 2**20:.0f} | {estimate / peak - 1:+.0%}"
        print(f"| `{title}` | {ranks} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
