"""Small mixtures of experts: Transformers', and ones that call their own list of experts in the usual ways."""

import types

import torch
import torch.nn.functional as F
from torch import nn

import dtf
from tests.lab.language import in_float64, language_model
from tests.lab.layouts import WORDS

WIDTH, EXPERTS = 8, 8
#: The first two experts get most tokens, some get a few, and the last gets none.
_POPULARITY = [1.5, 1.0, 0.0, -0.5, -0.5, 0.0, -1.0, -99.0]


class Mixture(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style, self.router = style, nn.Linear(WIDTH, EXPERTS)
        experts = [nn.Sequential(nn.Linear(WIDTH, 5), nn.Tanh(), nn.Linear(5, WIDTH)) for _ in range(EXPERTS)]
        self.experts = (dtf.ExpertList if style == "list" else nn.ModuleList)(experts)
        self.router.bias.data += torch.tensor(_POPULARITY, device=self.router.bias.device)

    def forward(self, x):
        tokens = x.flatten(0, -2)
        weights, index = self.router(tokens).softmax(-1).topk(2)
        if self.style == "list":
            return self.experts(tokens, index, weights).view_as(x)
        output = torch.zeros_like(tokens)
        if self.style == "index_add":
            for number, expert in enumerate(self.experts):
                rows, places = torch.where(index == number)
                if len(rows):
                    output.index_add_(0, rows, expert(tokens[rows]).mul_(weights[rows, places, None]))
        else:  # Calls an expert twice, and not in order.
            for place in range(2):
                for number in reversed(index[:, place].unique().tolist()):
                    mask = index[:, place] == number
                    output[mask] += self.experts[number](tokens[mask]) * weights[mask, place, None]
        return output.view_as(x)


class Block(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.mix, self.moe = nn.Linear(WIDTH, WIDTH), Mixture(style)

    def forward(self, x):
        x = x + self.mix(x).tanh()
        return x + self.moe(x)


class Net(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(Block(style) for _ in range(2))
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, input_ids, attention_mask=None):
        x = self.embedding(input_ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def transformers_model(family, **changes):
    """As Transformers has it, with norms, a router and a load-balancing loss in float32."""
    settings = {"experts_implementation": "eager", "output_router_logits": True, "router_aux_loss_coef": 0.3}
    if family == "qwen3_moe":
        settings |= {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 6}
    return language_model(family, **settings | changes)


def _route_in_float64(router, hidden):
    logits = F.linear(hidden.flatten(0, -2), router.weight)
    return logits, *logits.softmax(-1).topk(router.top_k)


def build(name):
    """A model that computes in float64 throughout."""
    torch.manual_seed(1)
    if name in ("index_add", "masks", "list"):
        return Net(name)
    net = in_float64(transformers_model(name, output_router_logits=False))
    for layer in net.model.layers:
        layer.mlp.gate.forward = types.MethodType(_route_in_float64, layer.mlp.gate)
    return net
