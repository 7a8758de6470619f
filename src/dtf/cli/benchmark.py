"""`dtf benchmark`."""

import json
import sys
from typing import Any

import click

from dtf.cli.common import COUNT, Command, option
from dtf.cli.hosts import host_options, make_job, rank_options, run_job
from dtf.errors import UsageError
from dtf.units import parse_size

_OPS = ("all_reduce", "all_gather", "broadcast", "reduce_scatter")


@click.group()
def benchmark() -> None:
    """Measure this hardware."""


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
