"""What decides a run's samples must be the same on all ranks, and after a resume."""

from collections.abc import Mapping
from typing import Any

from dtf.errors import UsageError
from dtf.link import control
from dtf.log import get_logger

log = get_logger()


def require_alike(arguments: Mapping[str, Any]) -> None:
    rule = "Run must be the same on every rank, with the whole data set"
    control.current().require_same("the start of the run", f"given {arguments}", rule)


def require_unchanged(settings: Mapping[str, Any], where: str, loop: Mapping[str, Any], *, allow_changes: bool) -> None:
    """`loop` is from the checkpoint."""
    if "settings" not in loop:
        raise UsageError(f"{where} was saved by a plain loop, not by a Run. Use another directory.")
    was = loop["settings"]
    changes = ", ".join(f"{key} {was[key]} (now {now})" for key, now in settings.items() if was[key] != now)
    if changes and not allow_changes:
        raise UsageError(
            f"The run in {where} had {changes}. Use another directory for a new run, "
            "or pass allow_changes=True to go on with this one."
        )
    if changes:
        log.warning("The run had %s.", changes)
