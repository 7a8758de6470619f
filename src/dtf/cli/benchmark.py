"""`dtf benchmark`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click

from dtf.cli.common import COUNT, Command, option
from dtf.cli.hosts import host_options, make_job, rank_options, run_job
from dtf.cli.table import format_table
from dtf.errors import UsageError
from dtf.log import get_logger
from dtf.units import parse_size

_OPS = ("all_reduce", "all_gather", "broadcast", "reduce_scatter")


class _ExamplesByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        is_named = bool(args) and args[0] in (*self.commands, *ctx.help_option_names)
        return super().parse_args(ctx, args if is_named else ["examples", *args])


@click.group(cls=_ExamplesByDefault)
def benchmark() -> None:
    """Measure this hardware. With no command, or with the names of examples, it runs `examples`."""


@benchmark.command(cls=Command)
@click.argument("names", nargs=-1, metavar="[NAME]...")
@option("--steps", type=click.IntRange(min=20), default=40, metavar="N", help="Of each. Default: 40.")
@option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Default: results.json, beside the runs."
)
@option("--compare", type=click.Path(path_type=Path), metavar="FILE", help="An earlier output.")
@rank_options
@host_options
def examples(names: tuple[str, ...], steps: int, output: Path | None, compare: Path | None, **flags: Any) -> None:
    """Run the examples, or those named, and print their throughput, memory and loss.

    \b
      dtf benchmark
      dtf benchmark gpt vit -n 8 --compare before.json
    """
    from dtf import rundir
    from dtf.benchmarks import scores
    from dtf.launch.plan import Plan

    if unknown := [name for name in names if name not in scores.EXAMPLES]:
        raise UsageError(f"There is no example {unknown[0]!r}. There are {', '.join(scores.EXAMPLES)}.")
    if output and not output.parent.is_dir():
        raise UsageError(f"There is no folder {output.parent} for the output. Make it, or name another.")
    before, results = scores.read(compare) if compare else {}, dict[str, Any]()
    shares, folder = make_job(Plan(["true"], "benchmark", cpu_ranks=2), dict(flags)).shares, rundir.create("benchmark")
    has_failed = False
    for name in dict.fromkeys(names or scores.EXAMPLES):
        if lacking := scores.missing(name):
            results[name], has_failed = {"problem": f"needs pip install {' '.join(lacking)}"}, has_failed or bool(names)
            continue
        command = [sys.executable, "-m", f"dtf.examples.{name}", "--steps", str(steps)]
        with redirect_stdout(sys.stderr):
            outcome = make_job(Plan(command, name, cpu_ranks=2, run_dir=str(folder / name)), dict(flags)).run()
        if outcome.signal:
            sys.exit(128 + outcome.signal)
        if outcome.failure:
            get_logger().error("%s", outcome.report())
        results[name] = {"problem": f"failed: see {outcome.logs}"} if outcome.failure else scores.measure(folder / name)
        has_failed |= "problem" in results[name]
    settings = {"ranks": sum(share.ranks or 0 for share in shares), "steps": steps}
    report = {
        "format": scores.FORMAT,
        "version": scores.VERSION,
        **scores.describe_machine(len(shares)),
        "settings": settings,
    }
    header = "EXAMPLE", "SAMPLES/S", "TOKENS/S", "MEMORY", "LOSS", ""
    click.echo(format_table(header, scores.rows(results, before.get("results", {}))))
    if before and (changed := scores.differences(report, before)):
        get_logger().warning("Since %s: %s.", compare, "; ".join(changed))
    (output := output or folder / "results.json").write_text(
        json.dumps({**report, "results": results}, indent=1) + "\n"
    )
    get_logger().info("Saved %s. The runs are in %s.", output, folder)
    sys.exit(has_failed)


@benchmark.command(cls=Command)
@option("--ops", default=",".join(_OPS), metavar="A,B", help=f"Default: {', '.join(_OPS)}.")
@option("--min-size", default="1K", metavar="BYTES", help="Default: 1K.")
@option("--max-size", metavar="BYTES", help="Default: 1G on GPUs, and 64M on CPUs.")
@option("--factor", type=click.IntRange(min=2), default=4, metavar="F", help="From one size to the next: 4.")
@option("--iterations", type=COUNT, default=20, metavar="N", help="For each size: 20, or as many as fit in a second.")
@option("--dtype", type=click.Choice(["float32", "bfloat16", "float16"]), default="float32", help="Default: float32.")
@option("--backend", env="DTF", type=click.Choice(["nccl", "gloo", "xccl", "mpi"]), help="Default: the device's.")
@option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
@rank_options
@host_options
def collectives(**flags: Any) -> None:
    """Time the collectives over a range of sizes, check their values, and name the transport.

    \b
      dtf benchmark collectives
      dtf benchmark collectives --rendezvous redis://HOST:6379 --nnodes 2 --node-rank 0
    """
    from dataclasses import replace

    from dtf.launch.plan import Plan

    ops = [name.strip().lower().replace("-", "_") for name in flags["ops"].split(",")]
    if unknown := [name for name in ops if name not in _OPS]:
        raise UsageError(f"--ops takes {', '.join(_OPS)}, not {unknown[0]!r}.")
    least, most = parse_size(flags["min_size"]), flags["max_size"] and parse_size(flags["max_size"])
    if most and most < least:
        raise UsageError(f"--max-size is below --min-size, which is {flags['min_size']}. Lower that too.")
    settings = {name: flags[name] for name in ("factor", "iterations", "dtype", "backend")}
    settings |= {"ops": ops, "min_bytes": least, "max_bytes": most, "json": flags["as_json"]}
    flags["mpi"] = True if flags["backend"] == "mpi" else flags["mpi"]
    plan = Plan([sys.executable, "-m", "dtf.benchmarks.collectives"], "collectives", keeps_logs=False)
    job = make_job(plan, flags)
    if [share.ranks for share in job.shares] == [1]:
        job = make_job(replace(plan, cpu_ranks=2), flags)
    if [share.ranks for share in job.shares] == [1]:
        raise UsageError("One rank has nobody to talk to. Ask for more with -n, and --oversubscribe on a single GPU.")
    settings["every_host"] = job.starter is None and job.has_own_terminal
    run_job(job.with_arguments(json.dumps(settings)))
