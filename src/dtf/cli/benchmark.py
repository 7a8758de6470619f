"""`dtf benchmark`, which measures this hardware with the examples, with large models or with collectives."""

import itertools
import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dtf.cli.common import COUNT, Command, option, require_torch
from dtf.cli.hosts import host_options, make_job, rank_options, run_job
from dtf.cli.table import format_table
from dtf.errors import UsageError
from dtf.log import get_logger
from dtf.units import parse_size

if TYPE_CHECKING:
    from dtf.launch.plan import LaunchPlan

_OPS = ("all_reduce", "all_gather", "broadcast", "reduce_scatter")


def _require_folder(_: object, __: object, output: Path | None) -> Path | None:
    if output and not output.parent.is_dir():
        raise click.UsageError(f"There is no folder {output.parent} for the output. Make it, or name another.")
    return output


_output_option = option(
    *("-o", "--output"),
    type=click.Path(dir_okay=False, path_type=Path),
    callback=_require_folder,
    help="Default: results.json, beside the runs.",
)


def _run(plan: "LaunchPlan", flags: dict[str, Any]) -> str | None:
    """Runs a job with its output on stderr. Returns what went wrong, if anything did."""
    with redirect_stdout(sys.stderr):
        outcome = make_job(plan, dict(flags)).run()
    if outcome.signal:
        sys.exit(128 + outcome.signal)
    if outcome.failure:
        get_logger().error("%s", outcome.report())
        return f"failed: see {outcome.logs}"
    return None


class _ExamplesByDefault(click.Group):
    """A group that runs `examples` when no other command is named."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:  # The shell is completing a word.
            return super().parse_args(ctx, args)
        is_named = bool(args) and args[0] in (*self.commands, *ctx.help_option_names)
        return super().parse_args(ctx, args if is_named else ["examples", *args])


@click.group(cls=_ExamplesByDefault)
def benchmark() -> None:
    """Measure this hardware. With no command, or with the names of examples, it runs `examples`."""


@benchmark.command(cls=Command)
@click.argument("names", nargs=-1, metavar="[NAME]...")
@option("--steps", type=click.IntRange(min=20), default=40, metavar="N", help="Of each. Default: 40.")
@_output_option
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
    from dtf.launch.plan import LaunchPlan

    if unknown := [name for name in names if name not in scores.EXAMPLES]:
        raise UsageError(f"There is no example {unknown[0]!r}. There are {', '.join(scores.EXAMPLES)}.")
    before = scores.read(compare) if compare else {}
    specs = make_job(LaunchPlan(["true"], "benchmark", cpu_ranks=2), dict(flags)).specs
    folder = rundir.create("benchmark")
    results: dict[str, Any] = {}
    has_failed = False
    for name in dict.fromkeys(names or scores.EXAMPLES):
        if lacking := scores.missing(scores.EXAMPLES[name]):
            results[name] = {"problem": f"needs pip install {' '.join(lacking)}"}
            has_failed |= name in names
            continue
        command = [sys.executable, "-m", f"dtf.examples.{name}", "--steps", str(steps)]
        problem = _run(LaunchPlan(command, name, cpu_ranks=2, run_dir=str(folder / name)), flags)
        results[name] = {"problem": problem} if problem else scores.measure(folder / name)
        has_failed |= "problem" in results[name]
    settings = {"ranks": sum(spec.ranks or 0 for spec in specs), "steps": steps}
    report = {
        "format": scores.FORMAT,
        "version": scores.VERSION,
        **scores.describe_machine(len(specs)),
        "settings": settings,
    }
    header = "EXAMPLE", "SAMPLES/S", "TOKENS/S", "MEMORY", "LOSS", ""
    click.echo(format_table(header, scores.rows(results, before.get("results", {}))))
    if before and (changed := scores.differences(report, before)):
        get_logger().warning("Since %s: %s.", compare, "; ".join(changed))
    output = output or folder / "results.json"
    output.write_text(json.dumps({**report, "results": results}, indent=1) + "\n")
    get_logger().info("Saved %s. The runs are in %s.", output, folder)
    sys.exit(has_failed)


@benchmark.command(cls=Command)
@click.argument("names", nargs=-1, metavar="[MODEL]...")
@option("--sizes", metavar="A,B", help="The numbers of ranks. Default: 1, and doubling up to all.")
@option("--steps", type=COUNT, default=20, metavar="N", help="Timed at each size, after four that are not: 20.")
@option("--micro-batch-size", type=COUNT, metavar="N", help="Default: the model's, for 80 GB.")
@option("--micro-batches", type=COUNT, default=2, metavar="N", help="For each rank and step: 2.")
@option("--parallelism", type=click.Choice(["data", "sharded"]), help="Default: the planner's choice, at each size.")
@option("--compression", type=click.Choice(["bf16", "int8", "int4"]), help="Default: exact gradients.")
@_output_option
@rank_options
@host_options
def scaling(names: tuple[str, ...], sizes: str | None, output: Path | None, **flags: Any) -> None:
    """Train each MODEL on more and more ranks, with the same work for each, and print its scaling efficiency.

    The models are gpt2-xl and llama-7b, which are the default, gpt2 and tiny. With no GPU here, the default is tiny.

    \b
      dtf benchmark scaling
      dtf benchmark scaling gpt2-xl --sizes 1,8,64 --hostfile hosts -ppn 8
    """
    from dtf import rundir
    from dtf.benchmarks import scaling, scores
    from dtf.cluster.devices import find_gpus
    from dtf.launch.plan import LaunchPlan

    if unknown := [name for name in names if name not in scaling.MODELS]:
        raise UsageError(f"There is no model {unknown[0]!r}. There are {', '.join(scaling.MODELS)}.")
    keys = "steps", "micro_batch_size", "micro_batches", "parallelism", "compression"
    settings, job = (
        {key: flags.pop(key) for key in keys},
        make_job(LaunchPlan(["true"], "scaling", cpu_ranks=2), dict(flags)),
    )
    if job.remote_backend is None and job.plan.nodes > 1:
        raise UsageError("It starts jobs of several sizes. Run it once, in an allocation or with --hosts.")
    if job.remote_backend and any(not spec.fixed and spec.ranks == spec.cpu_ranks for spec in job.specs):
        raise UsageError("The hosts' GPUs cannot be counted from here. Say how many each has, with -ppn.")
    counts = [spec.ranks or 1 for spec in job.specs]
    all_sizes = scaling.sizes(sizes, min(counts), min(counts) * len(counts))
    names = names or (("gpt2-xl", "llama-7b") if find_gpus(os.environ) else ("tiny",))
    if lacking := scores.missing(sorted({package for name in names for package in scaling.MODELS[name].packages})):
        raise UsageError(f"This needs: pip install {' '.join(lacking)}. Or name another model.")
    folder, results = rundir.create("scaling"), list[dict[str, Any]]()
    report = {"format": scaling.FORMAT, "version": scaling.VERSION, **scores.describe_machine(len(counts))}
    output = output or folder / "results.json"
    for name, size in itertools.product(dict.fromkeys(names), all_sizes):
        own = {"model": name, "micro_batch_size": settings["micro_batch_size"] or scaling.MODELS[name].micro_batch_size}
        command = [sys.executable, "-m", "dtf.benchmarks.timed_run", json.dumps(settings | own)]
        run, place = folder / f"{name}-{size}", {"total": size, "per_node": str(min(size, *counts)), "nnodes": None}
        get_logger().info("%s on %d rank(s).", name, size)
        # On CPUs, a rank would else get more threads in a smaller job.
        env = {"OMP_NUM_THREADS": "1", **os.environ}
        problem = _run(LaunchPlan(command, name, run_dir=str(run), env=env), flags | place)
        found = {"problem": problem} if problem else scaling.read(run)
        results = scaling.with_efficiency([*results, {**own, "ranks": size, **found}])
        output.write_text(json.dumps({**report, "settings": settings, "results": results}, indent=1) + "\n")
    click.echo(format_table(scaling.HEADER, [scaling.row(result) for result in results]))
    get_logger().info("Saved %s. The runs are in %s.", output, folder)
    # A model that does not fit on a few devices is no failure.
    sys.exit(any("problem" in result for result in results if result["ranks"] == all_sizes[-1]))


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

    from dtf.launch.plan import LaunchPlan

    require_torch()
    ops = [name.strip().lower().replace("-", "_") for name in flags["ops"].split(",")]
    if unknown := [name for name in ops if name not in _OPS]:
        raise UsageError(f"--ops takes {', '.join(_OPS)}, not {unknown[0]!r}.")
    least, most = parse_size(flags["min_size"]), flags["max_size"] and parse_size(flags["max_size"])
    if most and most < least:
        raise UsageError(f"--max-size is below --min-size, which is {flags['min_size']}. Lower that too.")
    settings = {name: flags[name] for name in ("factor", "iterations", "dtype", "backend")}
    settings |= {"ops": ops, "min_bytes": least, "max_bytes": most, "json": flags["as_json"]}
    flags["mpi"] = True if flags["backend"] == "mpi" else flags["mpi"]
    plan = LaunchPlan([sys.executable, "-m", "dtf.benchmarks.collectives"], "collectives", keeps_logs=False)
    job = make_job(plan, flags)
    if [spec.ranks for spec in job.specs] == [1]:
        job = make_job(replace(plan, cpu_ranks=2), flags)
    if [spec.ranks for spec in job.specs] == [1]:
        raise UsageError("One rank has nobody to talk to. Ask for more with -n, and --oversubscribe on a single GPU.")
    settings["every_host"] = job.remote_backend is None and job.has_own_terminal
    run_job(job.with_arguments(json.dumps(settings)))
