"""The `dtf` command."""

import click

from dtf import __version__
from dtf.cli.launch import launch
from dtf.cli.test import test


@click.group(commands=[launch, test], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="dtf %(version)s")
def main() -> None:
    """Distributed training: one script, the same model on any number of devices."""
