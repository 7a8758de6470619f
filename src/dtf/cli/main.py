"""The `dtf` command."""

import click

from dtf import __version__
from dtf.cli.benchmark import benchmark
from dtf.cli.checkpoint import checkpoint
from dtf.cli.common import HELP
from dtf.cli.dashboard import dashboard
from dtf.cli.doctor import doctor
from dtf.cli.jobs import cancel, fetch, jobs, logs
from dtf.cli.launch import launch
from dtf.cli.plan import plan
from dtf.cli.plot import plot
from dtf.cli.rooms import room, token
from dtf.cli.server import server
from dtf.cli.submit import submit
from dtf.cli.sweep import sweep
from dtf.cli.test import test
from dtf.cli.worker import worker, workers


@click.group(
    commands=[
        *(launch, submit, sweep, jobs, logs, cancel, fetch, doctor, test, benchmark, plan, checkpoint, plot),
        *(dashboard, server, room, token, worker, workers),
    ],
    context_settings=HELP,
)
@click.version_option(__version__, message="dtf %(version)s")
def main() -> None:
    """Distributed training: one script, the same model on any number of devices."""
