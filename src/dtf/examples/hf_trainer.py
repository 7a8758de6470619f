"""Any causal model under Transformers' Trainer, with FSDP on GPUs: dtf launch python -m dtf.examples.hf_trainer"""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PrinterCallback, Trainer, TrainingArguments

import dtf
from dtf.compat.transformers import HistoryCallback
from dtf.examples import text

parser = argparse.ArgumentParser(description=__doc__)
text.add_arguments(parser)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face's hub, or a folder")
parser.add_argument("--from-scratch", action="store_true", help="take its architecture, and not its weights")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--batch-size", type=int, default=2, help="sequences on each rank, as Trainer counts")
parser.add_argument("--context", type=int, default=128, help="tokens in a sequence")
parser.add_argument("--lr", type=float, default=1e-4)
parser.add_argument("--checkpoint-every", type=int, default=50, help="in steps")
parser.add_argument("--directory", help="the run's directory, which is resumed if it holds a checkpoint")


class Sequences(torch.utils.data.Dataset[Any]):
    """Overlapping sequences of a text, tokenised as they are needed and padded to `context` tokens."""

    def __init__(self, corpus: str, tokenizer: Any, context: int) -> None:
        self.corpus, self.tokenizer, self.context = corpus, tokenizer, context
        self.starts = range(0, max(1, len(corpus) - context), 2 * context)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> dict[str, list[int]]:
        start = self.starts[index]
        passage = self.corpus[start : start + 8 * self.context]  # Few tokens are longer than eight characters.
        ids = self.tokenizer(passage, truncation=True, max_length=self.context)["input_ids"]
        padding = self.context - len(ids)
        return {"input_ids": ids + [0] * padding, "labels": ids + [-100] * padding}  # -100 adds no loss.


def last_checkpoint(folder: Path) -> str | None:
    """The newest complete checkpoint. Trainer's own choice may be one that a kill has cut short."""
    states = folder.glob("checkpoint-*/trainer_state.json")  # Trainer writes this file last.
    step = max((int(path.parent.name.split("-")[1]) for path in states if path.stat().st_size), default=0)
    if len(set(dtf.all_gather(step))) > 1:
        parser.error(f"The hosts have different checkpoints in {folder}. Trainer needs a folder that they share.")
    return str(folder / f"checkpoint-{step}") if step else None


def main() -> None:
    """Trains the model, and saves it with its tokenizer."""
    args = parser.parse_args()
    world = dtf.init()
    try:
        corpus = text.from_arguments(args).decode(errors="replace")
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        if args.from_scratch:
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model))
        else:
            model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
    except (OSError, ValueError) as error:
        parser.error(f"{error}\nWith no network, put the model's files in a folder, and give that as --model.")

    on_gpu = world.device.type in ("cuda", "xpu")
    with dtf.History(args.directory, steps=args.steps, trackers="auto") as history:
        fsdp: Any = True if on_gpu and world.size > 1 else None  # Accelerate has no FSDP for CPUs, and uses DDP there.
        settings = TrainingArguments(
            output_dir=str(history.directory),
            max_steps=args.steps,
            per_device_train_batch_size=args.batch_size,
            learning_rate=args.lr,
            logging_steps=1,
            save_steps=args.checkpoint_every,
            save_total_limit=2,
            use_cpu=not on_gpu,
            bf16=world.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False),
            fsdp=fsdp,
            ddp_find_unused_parameters=False,
            disable_tqdm=True,
        )
        data = Sequences(corpus, tokenizer, args.context)
        trainer = Trainer(model, settings, train_dataset=data, callbacks=[HistoryCallback(history)])
        trainer.remove_callback(PrinterCallback)  # History shows the progress.
        trainer.train(resume_from_checkpoint=last_checkpoint(history.directory))
    folder = str(history.directory / "model")
    trainer.save_model(folder)
    if world.rank == 0:
        tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    main()
