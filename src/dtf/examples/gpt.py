"""Train a GPT on text, byte by byte: dtf launch -m dtf.examples.gpt [FILE ...]"""

import argparse
import math
import re
from dataclasses import replace

import torch

import dtf
from dtf.examples import text
from dtf.examples.transformer import GPT, SIZES

#: For each size: the global batch, the micro-batch and the peak learning rate.
RECIPES = {
    "tiny": (32, None, 5e-3),
    "small": (64, None, 1e-3),
    "gpt2": (128, 16, 6e-4),
    "gpt2-medium": (128, 8, 3e-4),
    "gpt2-large": (128, 4, 2.5e-4),
    "gpt2-xl": (128, 4, 2e-4),
}

parser = argparse.ArgumentParser(description=__doc__)
text.add_arguments(parser)
parser.add_argument("--size", choices=SIZES, default="tiny")
parser.add_argument("--steps", type=int, default=700)
parser.add_argument("--batch-size", type=int, help="sequences in a step, on all ranks together")
parser.add_argument("--micro-batch-size", type=int, help="sequences in one forward pass")
parser.add_argument("--lr", type=float, help="the peak learning rate")
parser.add_argument("--dropout", type=float, default=0.0)
parser.add_argument("--parallelism", default="data", help="a kind, auto, or sizes such as sharded=2,tensor=2")
parser.add_argument("--tp", type=int, metavar="N", help="short for tensor=N, and sharded over the rest")
parser.add_argument(
    "--compression", choices=["auto", "bf16", "int8", "int4", "powersgd", "sparse"], help="auto passes True"
)
parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], help="default: bf16 on a GPU, else fp32")
parser.add_argument("--compile", action=argparse.BooleanOptionalAction, help="default: on a GPU")
parser.add_argument("--checkpoint-every", type=int, help="in steps; default: every ten minutes")
parser.add_argument("--directory", help="the run's directory, which is resumed if it holds a checkpoint")
parser.add_argument("--allow-changes", action="store_true", help="resume it with other data or settings")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--profile", action="store_true", help="trace a few steps, and say where their time goes")
parser.add_argument("--prompt", default="def ", help="how the sample begins")


def choose_parallelism(args: argparse.Namespace) -> str | dict[str, int | None]:
    """The layout that the flags ask for: a name such as "sharded", or sizes such as {"sharded": 2, "tensor": 2}."""
    if args.tp:
        return {"sharded": None, "tensor": args.tp}  # None takes the remaining ranks.
    if sizes := re.findall(r"(\w+)=(\d+)", args.parallelism):
        return {kind: int(size) for kind, size in sizes}
    return str(args.parallelism)


def default_precision(device: torch.device) -> str | None:
    """bf16 on a GPU, fp16 on a GPU that lacks bf16, and the model's own precision elsewhere."""
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return "fp16"
    return "bf16" if device.type in ("cuda", "xpu") else None


def main() -> None:
    """Trains the model, saves it, and prints its held-out loss and a sample."""
    args = parser.parse_args()
    config = replace(SIZES[args.size], dropout=args.dropout)
    batch_size, micro_batch_size, lr = RECIPES[args.size]
    try:
        train, held_out = text.windows(text.from_arguments(args), config.context)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    world = dtf.init(seed=args.seed)
    on_gpu = world.device.type in ("cuda", "xpu")
    with torch.device("meta"):  # Each rank then allocates only its own part of the model.
        net = GPT(config)
    parameters = sum(p.numel() for p in net.parameters())
    model = dtf.DistributedModel(
        net,
        choose_parallelism(args),
        gradient_compression=True if args.compression == "auto" else args.compression,
        precision=args.precision or default_precision(world.device),
        compile=on_gpu if args.compile is None else args.compile,
    )
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() != 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=args.lr or lr, betas=(0.9, 0.95), fused=True)

    def warm_up_then_cosine(step: int) -> float:
        total_steps = max(args.steps, 1)
        return min(20 * (step + 1) / total_steps, 0.55 + 0.45 * math.cos(math.pi * step / total_steps))

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_then_cosine)
    dtf.get_logger("gpt").info(
        "%s parameters, %.1f MB of %s.",
        f"{parameters:,}",
        len(train) * config.context / 1e6,
        args.dataset or ("your text" if args.files else "Python's standard library"),
    )

    run = dtf.Run(
        train,
        model,
        optimizer,
        scheduler,
        steps=args.steps,
        batch_size=batch_size if args.batch_size is None else args.batch_size,
        micro_batch_size=micro_batch_size if args.micro_batch_size is None else args.micro_batch_size,
        seed=args.seed,
        clip_norm=1.0,
        directory=args.directory,
        allow_changes=args.allow_changes,
        checkpoint_every=args.checkpoint_every,
        trackers="auto",
        profile=args.profile,
    )
    for step in run:
        # A batch is (tokens, targets). Given both, the model returns its loss.
        step.forward_backward(lambda loss, _: loss, inputs=lambda batch: batch)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    dtf.save(model, run.directory / "model.safetensors")
    with torch.compiler.set_stance("force_eager"):  # One short pass is not worth compiling for.
        loss = run.evaluate(held_out, lambda loss, _: loss, inputs=lambda batch: batch)
    if world.rank == 0:
        print(f"held-out loss: {loss:.4f} ({loss / math.log(2):.3f} bits per byte)")
    sample = model.eval().generate(args.prompt.encode() or b"\n", 300)
    if world.rank == 0:
        print(f"sample:\n{text.printable(sample)}")


if __name__ == "__main__":
    main()
