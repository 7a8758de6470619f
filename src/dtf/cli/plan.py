"""`dtf plan`, which prints the planner's estimates for a model."""

import json
import re
import sys
from contextlib import redirect_stdout
from types import SimpleNamespace
from typing import Any

import click

from dtf.cli.common import COUNT, Command, files, require_torch
from dtf.cli.table import format_table
from dtf.errors import UsageError

_SHOWN = 10
_LORA_RANK = 16
_AMOUNT = click.FloatRange(min=0, min_open=True)


@click.command(cls=Command)
@click.option("-N", "--nodes", type=COUNT, default=1, metavar="M", help="Machines: 1.")
@click.option("-G", "--gpus", type=COUNT, default=8, metavar="K", help="Devices in each: 8.")
@click.option("--device", default="h100", metavar="NAME", help="Such as h100, a100, a100-40, 4090 or cpu: h100.")
@click.option("--memory", type=_AMOUNT, metavar="GIB", help="Of each device. Default: that model's.")
@click.option("--network", type=_AMOUNT, default=400, metavar="GBIT", help="Of each machine, in Gbit/s: 400.")
@click.option("--batch-size", type=COUNT, metavar="N", help="Samples in a step. Default: a micro-batch a device.")
@click.option("--micro-batch-size", type=COUNT, default=1, metavar="N", help="Samples in a forward pass: 1.")
@click.option("--length", type=COUNT, metavar="N", help="Tokens in a sample. Default: the model's, up to 4,096.")
@click.option("--target-length", type=COUNT, metavar="N", help="An encoder-decoder's target tokens. Default: --length.")
@click.option("--packed", is_flag=True, help="A sample holds several documents, as from dtf.pack.")
@click.option("--input-shape", metavar="AxB", help="Of a sample that is not tokens, such as 3x224x224.")
@click.option("--precision", type=click.Choice(["bf16", "fp16", "fp32"]), default="bf16", help="Default: bf16.")
@click.option("--chunked-loss", is_flag=True, help="The loss is dtf.CausalLMLoss, which never holds all logits.")
@click.option("--lora", is_flag=True, help="Train LoRA adapters on all linear layers, and freeze the rest.")
@click.option("--lora-rank", type=COUNT, metavar="R", help="Their rank, which implies --lora: 16.")
@click.option("--json", "as_json", is_flag=True, help="Print every layout, as JSON.")
@click.argument("model", shell_complete=files)
def plan(**given: Any) -> None:
    """Estimate each layout's memory and step time, without allocating the model.

    MODEL is FILE.py:FUNCTION, MODULE:FUNCTION, or the name or folder of a Transformers model.
    The exit code is 1 if no layout fits.

    \b
      dtf plan openai-community/gpt2 -G 4 --device 4090 --micro-batch-size 8
      dtf plan model.py:build -N 4 --batch-size 512 --length 8192
      dtf plan ./llama-3-8b --length 8192 --packed --chunked-loss --lora
    """
    flags = SimpleNamespace(**given)
    if flags.input_shape and not re.fullmatch(r"[1-9]\d*([x,][1-9]\d*)*", flags.input_shape):
        raise UsageError(f"--input-shape takes sizes such as 3x224x224, not {flags.input_shape!r}.")
    flags.input_shape = [int(size) for size in re.findall(r"\d+", flags.input_shape or "")]
    flags.lora, flags.lora_rank = flags.lora or flags.lora_rank is not None, flags.lora_rank or _LORA_RANK
    require_torch()
    from dtf.parallel.planner import offline

    with redirect_stdout(sys.stderr):  # The model's own code may print.
        found = offline.plan(flags)
    if flags.as_json:
        click.echo(json.dumps(found))
    else:
        total, trained = found["parameters"], found["trained_parameters"]
        size = f"{total:,} parameters" + (f" ({trained:,} trained)" if trained < total else "")
        click.echo(f"{size} on {flags.nodes} x {flags.gpus} {flags.device}, ", nl=False)
        click.echo(f"in micro-batches of {[flags.micro_batch_size, *found['sample']]}\n")
        rows = [_row(layout) for layout in found["layouts"][:_SHOWN]]
        click.echo(format_table(("STATE", "PEAK", "FITS", "STEP", "WAITING", "PARALLELISM"), rows))
        click.echo(f"\n{found['reason']}")
    sys.exit(0 if found["layouts"][0]["fits"] else 1)


def _row(layout: dict[str, Any]) -> tuple[str, ...]:
    state, peak = (f"{layout[key] / 2**30:.1f} GiB" for key in ("state_bytes", "peak_bytes"))
    waiting = f"{layout['waiting_s'] / (layout['step_s'] or 1):.0%}"
    return state, peak, "yes" if layout["fits"] else "no", f"{layout['step_s']:.3g} s", waiting, layout["parallelism"]
