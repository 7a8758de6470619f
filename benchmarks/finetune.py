"""Fine-tuning on conversations of mixed length: packed and padded under dtf, and packed under TRL's SFTTrainer.

Each contender trains the same pretrained model on the same documents for one epoch, in one process. The documents
ask for the docstrings of Python's standard library. The first step is not timed, and padding is not counted.
"""

import argparse
import importlib
import inspect
import os
import random
import tempfile
import time

import datasets
import torch
import transformers
from common import header, rotated, row, spread

import dtf
from dtf.examples.documents import from_conversation

MODULES = ("argparse", "asyncio", "email.utils", "inspect", "json", "logging", "os", "shutil", "statistics", "typing")


def conversations(tokenizer, length):
    """In a random order, without those that are longer than a row."""
    found = []
    for module in MODULES:
        for name, member in inspect.getmembers(importlib.import_module(module), inspect.isfunction):
            question = {"role": "user", "content": f"What does {module}.{name} do?"}
            if answer := inspect.getdoc(member):
                found += from_conversation([question, {"role": "assistant", "content": answer}], tokenizer)
    random.Random(0).shuffle(found)
    return [document for document in found if len(document["input_ids"]) <= length]


def under_dtf(net, data, count, **options):
    model, ends = dtf.DistributedModel(net, precision="bf16" if torch.cuda.is_available() else None), []
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=True)

    def counted(batch):
        count(batch)
        return batch

    run = dtf.Run(data, model, optimizer, epochs=1, clip_norm=1.0, directory=tempfile.mkdtemp(dir="."), **options)
    for step in run:
        step.forward_backward(dtf.CausalLMLoss(), inputs=counted)
        optimizer.step()
        optimizer.zero_grad()
        ends.append(now())
        if len(ends) == run.steps:
            break  # Without a checkpoint, which the peer does not write either.
    return ends


def packed(net, documents, tokenizer, args, tokens):
    def count(batch):
        is_padding = (batch["input_ids"].flip(1).cumsum(1) == 0).sum()
        tokens.append(batch["input_ids"].numel() - int(is_padding))

    return under_dtf(net, dtf.pack(documents, args.length), count, batch_size=args.rows)


def padded(net, documents, tokenizer, args, tokens):
    """With as many documents in a step as the packed rows have on average."""
    batch_size = round(args.rows * len(documents) / len(dtf.pack(documents, args.length)))
    options = {"batch_size": batch_size, "collate_fn": transformers.DataCollatorForSeq2Seq(tokenizer)}
    return under_dtf(net, documents, lambda batch: tokens.append(int(batch["attention_mask"].sum())), **options)


def trl_packed(net, documents, tokenizer, args, tokens):
    import trl

    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(now())

    class Trainer(trl.SFTTrainer):
        def training_step(self, model, inputs, *rest):
            tokens.append(inputs["input_ids"].numel())
            return super().training_step(model, inputs, *rest)

    on_gpu = torch.cuda.is_available()
    config = trl.SFTConfig(
        "trl",
        packing=True,
        max_length=args.length,
        per_device_train_batch_size=args.rows,
        num_train_epochs=1,
        gradient_checkpointing=False,
        bf16=on_gpu,
        use_cpu=not on_gpu,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    data = datasets.Dataset.from_list(documents)
    Trainer(net, config, train_dataset=data, processing_class=tokenizer, callbacks=[Clock()]).train()
    return ends


def now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--rows", type=int, default=1, help="in a step")
    parser.add_argument("--documents", type=int, default=48, help="that are trained on")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    documents = conversations(tokenizer, args.length)
    fill = dtf.pack(documents, args.length).fill
    contenders = {"dtf, packed": packed, "dtf, padded": padded, "TRL, packed": trl_packed}
    speeds = {name: [] for name in contenders}
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for turn in range(args.turns):
            for name in rotated(contenders, turn):
                net = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
                tokens = []
                ends = contenders[name](net, documents[: args.documents], tokenizer, args, tokens)
                speeds[name].append(sum(tokens[1:]) / (ends[-1] - ends[0]))
    print(f"All {len(documents)} documents fill {fill:.1%} of their rows.")
    header("", "Tokens a second", "Packed dtf beside it")
    for name, found in speeds.items():
        ratios = (ours / theirs for ours, theirs in zip(speeds["dtf, packed"], found, strict=True))
        row(name, spread(found, 0), "" if name == "dtf, packed" else spread(ratios, 2))


if __name__ == "__main__":
    main()
