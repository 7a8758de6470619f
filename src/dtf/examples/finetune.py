"""Fine-tune a causal language model from Transformers: dtf launch -m dtf.examples.finetune MODEL DATA"""

import argparse
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers

import dtf
from dtf.examples.documents import padded_rows, read_documents
from dtf.examples.gpt import default_precision

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
parser.add_argument("data", type=Path, help='text files, or .jsonl with "messages" or "text" on each line; or a folder')
parser.add_argument("--output", type=Path, help="the folder for the tuned model; default: model/ in the run's")
parser.add_argument("--lora", type=int, nargs="?", const=16, metavar="RANK", help="train an adapter, of rank 16")
parser.add_argument("--4bit", dest="quantize", action="store_const", const="nf4", help="a 4-bit base, with --lora")
parser.add_argument("--parallelism", choices=["data", "sharded", "tensor", "pipeline", "context"], default="data")
parser.add_argument("--activation-checkpointing", action="store_true", help="less memory, for a third more time")
parser.add_argument("--no-pack", action="store_true", help="one document in a row, for models that cannot be packed")
parser.add_argument("--length", type=int, default=1024, help="tokens in a row")
parser.add_argument("--batch-size", type=int, default=8, help="rows in a step, on all ranks together")
parser.add_argument("--micro-batch-size", type=int, default=1, help="rows in one forward pass")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--steps", type=int, help="in place of --epochs")
parser.add_argument("--lr", type=float, help="the peak learning rate; default: 2e-5, or 2e-4 with --lora")
parser.add_argument("--compile", action="store_true")
parser.add_argument("--directory", help="the run's directory, which is resumed if it holds a checkpoint")
parser.add_argument("--prompt", default="Tell me about yourself.", help="for the samples")


def build_model(args: argparse.Namespace, precision: str | None) -> dtf.DistributedModel:
    """The pretrained model, of which each rank holds only its own part."""
    config = transformers.AutoConfig.from_pretrained(args.model)
    dtype = torch.bfloat16 if args.lora and precision == "bf16" else torch.float32  # What is trained stays float32.
    with torch.device("meta"):
        net: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    with suppress(OSError):  # Not every model has one.
        net.generation_config = transformers.GenerationConfig.from_pretrained(args.model)
    if args.lora:
        import peft

        adapter = peft.LoraConfig(r=args.lora, lora_alpha=2 * args.lora, target_modules="all-linear")
        adapter.task_type = "CAUSAL_LM"
        net = peft.get_peft_model(net, adapter)
    shards = None if args.parallelism == "sharded" else 1  # None takes all ranks.
    layout = {
        args.parallelism: None,
        "sharded": dtf.Sharded(shards, activation_checkpointing=args.activation_checkpointing),
    }
    model = dtf.DistributedModel(net, layout, precision=precision, compile=args.compile, quantize=args.quantize)
    dtf.load(model, args.model)
    return model


def report(when: str, loss: float, model: Any, tokenizer: Any, prompt: str) -> None:
    """Prints the held-out loss and the model's answer. Every rank generates, since a sharded model needs them all."""
    inputs = tokenizer(prompt, add_special_tokens=not tokenizer.chat_template, return_tensors="pt")
    with torch.compiler.set_stance("force_eager"):
        tokens = model.eval().generate(**inputs.to(dtf.init().device), max_new_tokens=48, do_sample=False)
    model.train()
    if dtf.init().rank == 0:
        sample = tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        print(f"held-out loss {when}: {loss:.4f}\nsample {when}: {sample!r}", flush=True)


def main() -> None:
    """Tunes the model, and saves it where `from_pretrained` can open it."""
    args = parser.parse_args()
    if args.quantize and not args.lora:
        parser.error("--4bit needs --lora, since 4-bit weights cannot be trained.")
    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(args.model)
        config = transformers.AutoConfig.from_pretrained(args.model).get_text_config()
        length = min(args.length, getattr(config, "max_position_embeddings", args.length))
        rows: Any = (padded_rows if args.no_pack else dtf.pack)(read_documents(args.data, tokenizer), length)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if len(rows) < 2:
        parser.error(f"{args.data} fills only one row of {length} tokens. Give more data, or a smaller --length.")
    held = min(math.ceil(len(rows) / 20), 64)
    train, held_out = torch.utils.data.random_split(rows, [len(rows) - held, held], torch.Generator().manual_seed(0))
    prompt = args.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)

    world = dtf.init()
    if not args.no_pack:
        dtf.get_logger("finetune").info("%d rows of %d tokens, %.1f%% full.", len(rows), length, 100 * rows.fill)
    model = build_model(args, default_precision(world.device))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, args.lr or (2e-4 if args.lora else 2e-5), weight_decay=0.0, fused=True)
    steps = args.steps or args.epochs * math.ceil(len(train) / args.batch_size)
    scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, steps // 20, steps)

    sizes = {"steps": steps, "batch_size": args.batch_size, "micro_batch_size": args.micro_batch_size}
    run = dtf.Run(train, model, optimizer, scheduler, clip_norm=1.0, directory=args.directory, trackers="auto", **sizes)
    report("before", run.evaluate(held_out, dtf.CausalLMLoss()), model, tokenizer, prompt)
    for step in run:
        step.forward_backward(dtf.CausalLMLoss())
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    output = args.output or run.directory / "model"
    dtf.save(model, f"{output}/")
    if world.rank == 0:
        tokenizer.save_pretrained(output)
        dtf.get_logger("finetune").info("Saved the %s in %s.", "adapter" if args.lora else "model", output)
    report("after", run.evaluate(held_out, dtf.CausalLMLoss()), model, tokenizer, prompt)


if __name__ == "__main__":
    main()
