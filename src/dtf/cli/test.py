"""`dtf test`, which launches the MLP example."""

import sys
from typing import Any

import click

from dtf.cli.common import Command, option, require_torch
from dtf.cli.hosts import host_options, make_job, profile_option, rank_options, run_job


@click.command(cls=Command)
@option("--data", type=click.Path(exists=True, file_okay=False), help="A folder with MNIST's files.")
@option("--offline", env="DTF", is_flag=True, help="Do not try to download MNIST.")
@option("--steps", type=click.IntRange(min=20), default=200, metavar="N", help="Default: 200.")
@profile_option
@rank_options
@host_options
def test(data: str | None, offline: bool, steps: int, profile: bool, **flags: Any) -> None:
    """Check that training works here, with a small MLP on MNIST.

    It fails unless the loss falls and all ranks end with the same weights. A host with no GPU runs two ranks.
    """
    from dtf.launch.plan import LaunchPlan

    require_torch()
    command = [sys.executable, "-m", "dtf.examples.mlp", "--steps", str(steps)]
    command += ["--data", data] if data else []
    command += ["--offline"] if offline else []
    run_job(make_job(LaunchPlan(command, "mlp", cpu_ranks=2, profile=profile), flags))
