"""`dtf checkpoint`."""

import json
import sys
import time
from pathlib import Path

import click

from dtf.cli.common import Command, files
from dtf.cli.table import format_table

_path = click.argument("path", shell_complete=files)
_json = click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")


@click.group()
def checkpoint() -> None:
    """List, verify and export checkpoints.

    PATH is a run's directory or URL, or one checkpoint in it. None of these needs torch, or changes a checkpoint.
    """


@checkpoint.command("list", cls=Command)
@_json
@_path
def list_them(path: str, as_json: bool) -> None:
    """List checkpoints, and check that their files are there."""
    _show(path, as_json, verify=False)


@checkpoint.command(cls=Command)
@_json
@_path
def verify(path: str, as_json: bool) -> None:
    """Check every byte. The exit code is 1 if one is damaged or unreadable, or if none is whole."""
    states = _show(path, as_json, verify=True)
    sys.exit(0 if states - {"unfinished"} == {"whole"} else 1)


@checkpoint.command(cls=Command)
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), required=True, help="What to write.")
@click.option("--model", default="0", metavar="NAME", help="Its place in the list of models, or its name in state: 0.")
@_path
def export(path: str, output: Path, model: str) -> None:
    """Write the newest whole checkpoint's weights as one plain safetensors file."""
    from dtf.log import get_logger
    from dtf.store import inspection

    get_logger().info("Wrote the weights after step %d to %s.", inspection.export(path, output, model), output)


def _show(path: str, as_json: bool, *, verify: bool) -> set[str]:
    from dataclasses import asdict

    from dtf.store.inspection import survey

    findings, rows = survey(path, verify=verify), []
    for it in findings:
        facts = ["", "", ""]
        if it.bytes is not None:
            saved = time.strftime("%Y-%m-%d %H:%M", time.localtime(it.saved)) if it.saved else ""
            facts = [f"{it.bytes / 1e6:,.1f}", str(it.ranks), saved]
        rows.append([Path(it.path).name, *facts, f"{it.state}: {it.problem}" if it.problem else it.state])
    table = format_table(("CHECKPOINT", "MB", "RANKS", "SAVED", "STATE"), rows)
    click.echo(json.dumps([asdict(it) for it in findings]) if as_json else table)
    return {it.state for it in findings}
