"""`dtf plot`, which charts the metrics of runs."""

import os
import sys
from pathlib import Path

import click

from dtf.cli.common import Command, files, option


@click.command(cls=Command)
@click.argument("runs", nargs=-1, required=True, metavar="RUN...", shell_complete=files)
@option(
    "-m", "--metric", "names", multiple=True, metavar="NAME", help="What to plot; repeat it for more. Default: loss."
)
@option("--log", is_flag=True, help="A logarithmic scale.")
@option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Save a .png or .svg instead.")
def plot(runs: tuple[str, ...], names: tuple[str, ...], log: bool, output: Path | None) -> None:
    """Compare runs, with one chart for each metric.

    \b
      dtf plot runs/*
      dtf plot runs/a runs/b -m loss -m lr -o curves.png
    """
    from dtf.cli.table import format_table
    from dtf.errors import UsageError
    from dtf.metrics import jsonl, plot
    from dtf.metrics.records import runs_under

    roots = [Path(run).parent if run.endswith(jsonl.NAME) else Path(run) for run in runs]
    folders = [folder for root in roots for folder in runs_under(root)]
    missing = [run for run in runs if not Path(run).exists()]
    if missing or not folders:
        culprit = (missing or runs)[0]
        raise UsageError(f"{culprit} holds no {jsonl.NAME}. Name a run's directory, such as one under runs/.")
    tables, names = {str(folder): jsonl.table(folder / jsonl.NAME) for folder in folders}, names or ("loss",)
    if output:
        plot.to_picture(tables, names, output, log=log)
        return
    click.echo(plot.to_text(tables, names, log=log, colour=sys.stdout.isatty() and not os.environ.get("NO_COLOR")))
    curves = ((run, name, *table.curve(name)) for name in names for run, table in tables.items())
    rows = [
        (plot.printable(run), plot.printable(name), f"{steps[-1]:.0f}", f"{values[-1]:.5g}", f"{values.min():.5g}")
        for run, name, steps, values in curves
        if len(steps)
    ]
    click.echo("\n" + format_table(("RUN", "METRIC", "STEP", "LAST", "MIN"), rows).replace(" inf ", " nan "))
