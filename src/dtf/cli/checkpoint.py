"""`dtf checkpoint`, which lists, verifies and exports checkpoints."""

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

    PATH is a run's directory or URL, or one checkpoint in it. None of these changes a checkpoint. Only the
    export of a Transformers or PEFT folder needs torch.
    """


@checkpoint.command("list", cls=Command)
@_json
@_path
def list_checkpoints(path: str, as_json: bool) -> None:
    """List checkpoints, and check that their files are there."""
    _show(path, as_json, verify=False)


@checkpoint.command(cls=Command)
@_json
@_path
def verify(path: str, as_json: bool) -> None:
    """Check every byte. The exit code is 1 if one is damaged, unreadable or not finite, or if none is whole."""
    states = _show(path, as_json, verify=True)
    sys.exit(0 if states - {"unfinished", "partial"} == {"whole"} else 1)


@checkpoint.command(cls=Command)
@click.option("-o", "--output", type=click.Path(), required=True, help="The file or folder to write.")
@click.option("--model", default="0", metavar="NAME", help="Its place in the list of models, or its name in state: 0.")
@_path
def export(path: str, output: str, model: str) -> None:
    """Write the newest whole checkpoint's weights as a safetensors file, or a folder for from_pretrained."""
    from dtf.checkpoint.weights.export import export as write
    from dtf.log import get_logger

    get_logger().info("Wrote the weights after step %d to %s.", write(path, output, model), output)


def _show(path: str, as_json: bool, *, verify: bool) -> set[str]:
    """Prints the checkpoints under `path`, and returns the states that they are in."""
    from dataclasses import asdict

    from dtf.checkpoint.inspection import survey

    findings, rows = survey(path, verify=verify), []
    for finding in findings:
        facts = ["", "", ""]
        if finding.bytes is not None:
            saved = time.strftime("%Y-%m-%d %H:%M", time.localtime(finding.saved)) if finding.saved else ""
            facts = [f"{finding.bytes / 1e6:,.1f}", str(finding.ranks), saved]
        state = f"{finding.state}: {finding.problem}" if finding.problem else finding.state
        rows.append([Path(finding.path).name, *facts, state])
    table = format_table(("CHECKPOINT", "MB", "RANKS", "SAVED", "STATE"), rows)
    click.echo(json.dumps([asdict(finding) for finding in findings]) if as_json else table)
    return {finding.state for finding in findings}
