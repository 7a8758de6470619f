"""`dtf dashboard`."""

from pathlib import Path

import click

from dtf.cli.common import Command, option


@click.command(cls=Command)
@click.argument("folder", default="runs", type=click.Path(file_okay=False, path_type=Path))
@option("--port", type=click.IntRange(0, 65535), default=4462, metavar="PORT", help="Default: 4462.")
def dashboard(folder: Path, port: int) -> None:
    """Show the runs in FOLDER (default: runs) in a browser, live.

    It listens on this machine alone. For runs on a cluster, start it there, and forward the port:

    \b
      ssh -L 4462:127.0.0.1:4462 CLUSTER
    """
    from dtf.dashboard.server import serve

    serve(folder, port)
