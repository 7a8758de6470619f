"""A vision transformer on MNIST, sharded: dtf launch python -m dtf.examples.vit"""

import torch
from torch import Tensor, nn

from dtf.examples import classify
from dtf.examples.transformer import Block, Config

PATCH = 7
CONFIG = Config(layers=2, heads=4, width=64, context=(28 // PATCH) ** 2, causal=False)


class ViT(nn.Module):
    """A small vision transformer (Dosovitskiy et al., 2020), which averages over its patches and has no class token."""

    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, CONFIG.width, PATCH, stride=PATCH)
        self.positions = nn.Parameter(0.2 * torch.randn(CONFIG.context, CONFIG.width))
        self.blocks = nn.ModuleList(Block(CONFIG) for _ in range(CONFIG.layers))
        self.head = nn.Sequential(nn.LayerNorm(CONFIG.width), nn.Linear(CONFIG.width, 10))

    def forward(self, rows: Tensor) -> Tensor:
        x = self.patches(rows.view(-1, 1, 28, 28)).flatten(2).transpose(1, 2) + self.positions
        for block in self.blocks:
            x = block(x)
        logits: Tensor = self.head(x.mean(1))
        return logits


if __name__ == "__main__":
    classify.train(ViT, __doc__, steps=2000, lr=4e-3)
