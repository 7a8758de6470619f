"""The models of `dtf benchmark scaling`. `dtf plan dtf.benchmarks.models:gpt2_xl` predicts its rows."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from dtf.examples.transformer import GPT, SIZES

#: GPT-2's 50,257 tokens, rounded up to suit matrix kernels.
_VOCABULARY = 50_304


def tiny() -> nn.Module:
    """A GPT on bytes, small enough for a CPU."""
    return GPT(SIZES["tiny"])


def gpt2() -> nn.Module:
    """GPT-2, with 124M parameters."""
    return GPT(replace(SIZES["gpt2"], vocabulary=_VOCABULARY))


def gpt2_xl() -> nn.Module:
    """GPT-2 XL, with 1.5B parameters."""
    return GPT(replace(SIZES["gpt2-xl"], vocabulary=_VOCABULARY))


def llama_7b() -> nn.Module:
    """LLaMA-7B, from Transformers."""
    import transformers

    sizes: dict[str, Any] = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
    sizes |= {"num_attention_heads": 32, "vocab_size": 32000, "max_position_embeddings": 2048, "use_cache": False}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))


def vocabulary(module: Any) -> int:
    """The number of tokens that a model knows."""
    return int(module.config.vocabulary if isinstance(module, GPT) else module.config.vocab_size)


def inputs(module: nn.Module, tokens: Tensor) -> dict[str, Tensor]:
    """The keyword arguments with which a model computes its own loss on `tokens`."""
    if isinstance(module, GPT):
        return {"tokens": tokens, "targets": tokens.roll(-1, 1)}
    return {"input_ids": tokens, "labels": tokens}


def loss(output: Any, _: object = None) -> Tensor:
    """The loss in a model's output."""
    return output if isinstance(output, Tensor) else output.loss
