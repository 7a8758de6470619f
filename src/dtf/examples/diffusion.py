"""A masked diffusion language model on bytes, sharded: dtf launch python -m dtf.examples.diffusion [FILE ...]

It learns to fill in any share of a text, and writes by unmasking a blank one, a few bytes at a time.
"""

import argparse
import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dtf
from dtf.examples import text
from dtf.examples.transformer import GPT, SIZES

#: The token that hides a byte.
MASK = 256

parser = argparse.ArgumentParser(description=__doc__)
text.add_arguments(parser)
parser.add_argument("--size", choices=SIZES, default="tiny")
parser.add_argument("--steps", type=int, default=2000)
parser.add_argument("--batch-size", type=int, default=32, help="on all ranks together")
parser.add_argument("--lr", type=float, default=3e-3, help="the peak learning rate")
parser.add_argument("--directory", help="the run's directory, which is resumed if it holds a checkpoint")
parser.add_argument("--allow-changes", action="store_true", help="resume it with other data or settings")
parser.add_argument("--profile", action="store_true", help="trace a few steps, and say where their time goes")


def loss_of(model: nn.Module, clean: Tensor) -> Tensor:
    """Masks a random number of bytes in each row, and returns the mean loss on those.

    With every number of masked bytes equally likely, this is a bound on a byte's negative log-likelihood.
    """
    length = clean.shape[1]
    counts = torch.randint(1, length + 1, (len(clean), 1), device=clean.device)
    is_masked = torch.rand(clean.shape, device=clean.device).argsort(1) < counts
    logits = model(clean.masked_fill(is_masked, MASK))[..., :MASK]
    losses = F.cross_entropy(logits.transpose(1, 2), clean, reduction="none")
    return (losses * is_masked / counts).sum(1).mean()


@torch.no_grad()
def sample(model: nn.Module, count: int, length: int, device: torch.device, temperature: float = 0.7) -> Tensor:
    """Writes `count` texts, by unmasking their bytes in a random order."""
    tokens = torch.full((count, length), MASK, device=device)
    for places in torch.randperm(length, device=device).chunk(64):
        logits = model(tokens)[:, places, :MASK]
        tokens[:, places] = torch.distributions.Categorical(logits=logits / temperature).sample()
    return tokens


def main() -> None:
    """Trains the model, saves it and prints three samples."""
    args = parser.parse_args()
    config = replace(SIZES[args.size], vocabulary=MASK + 1, causal=False)
    try:
        rows, _ = text.rows(text.from_arguments(args), config.context)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    train = torch.from_numpy(rows)[:, :-1]  # The last byte is only for predicting the next one.

    world = dtf.init()
    net = GPT(config)
    # With no causal mask to tell near from far, random position embeddings take thousands of steps to learn.
    # So they start as sinusoids.
    angles = torch.arange(config.context)[:, None] * torch.logspace(math.log10(2), -2, config.width // 2)
    net.positions.weight.data = 0.05 * torch.cat([angles.sin(), angles.cos()], 1)
    model = dtf.DistributedModel(net, "sharded")
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, betas=(0.9, 0.95))
    total_steps = max(args.steps, 1)

    def warm_up_then_decay(step: int) -> float:
        return min(20 * (step + 1), total_steps - step) / total_steps

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_then_decay)
    run = dtf.Run(
        train,
        model,
        optimizer,
        scheduler,
        steps=args.steps,
        batch_size=args.batch_size,
        clip_norm=1.0,
        directory=args.directory,
        allow_changes=args.allow_changes,
        trackers="auto",
        profile=args.profile,
    )
    for step in run:
        for clean in step:
            step.backward(loss_of(model, clean.long()))
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    dtf.save(model, run.directory / "model.safetensors")
    samples = sample(model.eval(), 3, config.context, world.device)  # On every rank, since the model is sharded.
    if world.rank == 0:
        for row in samples.tolist():
            print(f"sample:\n{text.printable(bytes(row))}")


if __name__ == "__main__":
    main()
