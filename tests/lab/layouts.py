"""Small language models, and one script that trains them under any layout or in plain PyTorch."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

import dtf
from dtf.examples.transformer import GPT, Config
from tests.lab.ranks import alone

WORDS, STEPS, BATCH, MICRO, CLIP = 37, 3, 7, 2, 0.5


def build(name, layers=4):
    torch.manual_seed(1)
    if name == "gpt":
        return GPT(Config(layers=layers, heads=4, width=16, context=16, vocabulary=WORDS))
    import transformers

    if name == "gpt2":
        sizes = {"n_layer": layers, "n_head": 4, "n_embd": 16, "n_positions": 16, "vocab_size": WORDS}
        no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        return transformers.GPT2LMHeadModel(
            transformers.GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0)
        )
    sizes = {
        "num_hidden_layers": layers,
        "hidden_size": 32,
        "intermediate_size": 48,
        "vocab_size": WORDS,
        "head_dim": 4,
    }
    config = transformers.AutoConfig.for_model(
        name.removesuffix("-64"), **sizes, num_attention_heads=8, num_key_value_heads=4, pad_token_id=0
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.get_default_dtype())
    for key, layer in list(model.named_modules()) if name.endswith("-64") else ():
        if key.endswith("norm"):
            model.set_submodule(key, nn.RMSNorm(layer.weight.shape, 1e-6))
    return model


def texts(count=17):
    """Of many lengths. With BATCH, the last step is short and so is each step's last micro-batch."""
    generator = torch.Generator().manual_seed(2)
    return [torch.randint(1, WORDS, (5 + 5 * number % 11,), generator=generator) for number in range(count)]


def collate(rows):
    tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    tokens = F.pad(tokens, (0, (1 - tokens.shape[1]) % 4))
    return {"tokens": tokens[:, :-1], "targets": tokens[:, 1:].masked_fill(tokens[:, 1:] == 0, -100)}


def inputs_for(name):
    if name == "gpt":
        return lambda batch: {"tokens": batch["tokens"]}
    return lambda batch: {"input_ids": batch["tokens"], "attention_mask": (batch["tokens"] != 0).long()}


def loss_of(output, batch):
    return F.cross_entropy(getattr(output, "logits", output).flatten(0, 1), batch["targets"].flatten())


def count(batch):
    return (batch["targets"] >= 0).sum()


def adam(model):
    # With torch's own eps, gradients that are nothing but rounding, as a key's bias has, become whole steps.
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01, eps=1e-4)


def plainly(name, steps=STEPS, make=build):
    model, data = make(name), texts()
    optimizer, norms = adam(model), []
    for step in range(steps):
        batch = collate(data[step % 3 * BATCH :][:BATCH])
        loss_of(model(**inputs_for(name)(batch)), batch).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), CLIP).item())
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        held_out = loss_of(model.eval()(**inputs_for(name)(collate(data[:5]))), collate(data[:5])).item()
    return {"state": model.state_dict(), "norms": norms, "held_out": held_out}


@functools.cache
def reference(name, steps=STEPS):
    """`plainly`, computed once in a process of its own."""
    return alone(plainly, name, steps)


def train(name, parallelism, steps=STEPS, directory="run", make=build, before_step=None, **options):
    model = dtf.DistributedModel(make(name), parallelism, **options)
    optimizer, inputs = adam(model), inputs_for(name)
    settings = {"batch_size": BATCH, "micro_batch_size": MICRO, "shuffle": False, "collate_fn": collate}
    run = dtf.Run(texts(), model, optimizer, steps=steps, clip_norm=CLIP, directory=directory, **settings)
    for step in run:
        if before_step:
            before_step(step.number)
        step.forward_backward(loss_of, inputs=inputs, weight=count)
        optimizer.step()
        optimizer.zero_grad()
    held_out = run.evaluate(texts(5), loss_of, inputs=inputs, weight=count)
    return {"state": model.state_dict(), "held_out": held_out}
