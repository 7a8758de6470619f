"""GPT-2's architecture (Radford et al., 2019) in plain PyTorch."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Config:
    """The model's sizes. The default vocabulary is the 256 bytes."""

    layers: int
    heads: int
    width: int
    context: int
    vocabulary: int = 256
    dropout: float = 0.0
    #: Whether a token sees only those before it.
    causal: bool = True


SIZES = {
    "tiny": Config(layers=2, heads=4, width=128, context=64),
    "small": Config(layers=6, heads=6, width=384, context=256),
    "gpt2": Config(layers=12, heads=12, width=768, context=1024),
    "gpt2-medium": Config(layers=24, heads=16, width=1024, context=1024),
    "gpt2-large": Config(layers=36, heads=20, width=1280, context=1024),
    "gpt2-xl": Config(layers=48, heads=25, width=1600, context=1024),
}


class Block(nn.Module):
    """Self-attention and an MLP, each with a LayerNorm before it and a residual connection around it."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.head_width, self.dropout, self.causal = config.width // config.heads, config.dropout, config.causal
        self.attention_norm = nn.LayerNorm(config.width)
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.attention_out = nn.Linear(config.width, config.width)
        self.mlp_norm = nn.LayerNorm(config.width)
        self.mlp_in = nn.Linear(config.width, 4 * config.width)
        self.mlp_out = nn.Linear(4 * config.width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, self.head_width)).unbind(2)
        # With no mask, torch takes its flash attention kernel.
        heads = F.scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=self.causal
        )
        x = x + F.dropout(self.attention_out(heads.transpose(1, 2).flatten(2)), self.dropout, self.training)
        return x + F.dropout(self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x)))), self.dropout, self.training)


class GPT(nn.Module):
    """A decoder-only transformer, whose output layer shares its weights with the token embedding."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(config.vocabulary, config.width)
        self.positions = nn.Embedding(config.context, config.width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.width)
        self.head = nn.Linear(config.width, config.vocabulary, bias=False)
        self.head.weight = self.tokens.weight
        self.apply(self._init_weights)

    def _init_weights(self, layer: nn.Module) -> None:
        if isinstance(layer, nn.Linear | nn.Embedding):
            nn.init.normal_(layer.weight, std=0.02)
        if isinstance(layer, nn.Linear) and layer.bias is not None:
            nn.init.zeros_(layer.bias)
        if isinstance(layer, Block):
            # Layers that add to the residual stream start smaller, so that it does not grow with depth.
            for last in (layer.attention_out, layer.mlp_out):
                nn.init.normal_(last.weight, std=0.02 / math.sqrt(2 * self.config.layers))

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        """The logits, or with `targets` the mean loss, which a compiled model then fuses with its last layer."""
        x = self.tokens(tokens.long()) + self.positions.weight[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x)
        logits: Tensor = self.head(self.norm(x))
        return logits if targets is None else F.cross_entropy(logits.flatten(0, 1), targets.long().flatten())

    @torch.no_grad()
    def generate(self, prompt: bytes, length: int, temperature: float = 0.7) -> bytes:
        """The prompt, followed by `length` sampled bytes."""
        tokens = torch.tensor([list(prompt)], device=self.head.weight.device)
        for _ in range(length):
            logits = self(tokens[:, -self.config.context :])[:, -1]
            tokens = torch.cat([tokens, torch.multinomial((logits / temperature).softmax(-1), 1)], dim=1)
        return bytes(tokens[0].tolist())
