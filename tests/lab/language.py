"""Tiny models of Transformers' families, documents for them, and plain training on one document at a time."""

import random

import torch
import torch.nn.functional as F

VOCABULARY = 37
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
}
_EXPERTS = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.3}
_SETTINGS = {
    "gpt2": dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
    "qwen2": {"tie_word_embeddings": True},
    "gemma2": {"final_logit_softcapping": 2.0, "sliding_window": 6},
    "granite": {"logits_scaling": 4.0},
    "cohere": {"logit_scale": 0.25},
    "mixtral": {**_EXPERTS, "experts_implementation": "eager"},
}


def language_model(family, **changes):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SIZES | _SETTINGS.get(family, {}) | changes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.get_default_dtype())


def in_float64(net):
    """With torch's norms in place of those that compute in float32."""
    for name, layer in list(net.named_modules()):
        if type(layer).__name__.endswith("RMSNorm"):
            net.set_submodule(name, torch.nn.RMSNorm(layer.weight.shape, 1e-6))
    return net


def documents(count=30):
    """Of mixed length. Some have a prompt with no labels."""
    draw, found = random.Random(0), []
    for _ in range(count):
        tokens = [draw.randrange(VOCABULARY) for _ in range(draw.randint(2, 12))]
        prompt = draw.randrange(len(tokens))
        found.append({"input_ids": tokens, "labels": [-100] * prompt + tokens[prompt:]})
    return found


def plain_loss(net, documents):
    """The mean over all labels, with each document alone in a forward pass."""
    logits = [net(torch.tensor([document["input_ids"]])).logits[0, :-1] for document in documents]
    targets = [label for document in documents for label in document["labels"][1:]]
    return F.cross_entropy(torch.cat(logits), torch.tensor(targets))


TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def character_tokenizer(template=TEMPLATE):
    import tokenizers
    import transformers

    special = ["<end>", "<system>", "<user>", "<assistant>", "<unknown>"]
    vocabulary = {token: number for number, token in enumerate([*special, *"abcdefghijklmnopqrstuvwxyz .,?\n!"])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unknown>"))
    core.decoder = tokenizers.decoders.Fuse()
    core.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=template)
