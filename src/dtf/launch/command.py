"""From the user's command line to the command that a rank runs."""

import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from dtf import rundir
from dtf.errors import UsageError


def resolve_command(words: Sequence[str], *, module: bool, no_python: bool) -> tuple[list[str], str]:
    """What to execute for the user's words, and the program's name for the run's directory."""
    first, rest = words[0], list(words[1:])
    if module:
        return [sys.executable, "-m", first, *rest], rundir.program_name(first)
    found = shutil.which(first)
    if not no_python and Path(first).is_file() and (first.endswith(".py") or not found):
        return [sys.executable, first, *rest], rundir.program_name(first)
    if first in ("python", "python3") and (not found or _in_inactive_environment()):
        first = sys.executable
    elif not found:
        if Path(first).is_file():
            raise UsageError(f"{first} is not an executable on the PATH. Write it as a path, and chmod +x it.")
        raise UsageError(
            f"There is no file or command {first!r} in {Path.cwd()} or on the PATH. To run a module, use -m."
        )
    return [first, *rest], rundir.program_in(words)


def refuse_launcher(command: Sequence[str]) -> None:
    """Raise UsageError if `command` is itself a launcher.

    Run as each host's rank, it would make as many separate jobs, all in one directory.
    """
    name = Path(command[0]).name
    if name in ("dtf", "accelerate") and list(command[1:2]) == ["launch"]:
        name += " launch"
    elif not re.fullmatch(r"srun|torchrun|deepspeed|dtf-launch|mpi(exec|run)(\.\w+)?", name):
        return
    raise UsageError(
        f"dtf starts the ranks itself, so `{name}` would run the program once for each. Leave it out, with its flags."
    )


def _in_inactive_environment() -> bool:
    """Whether dtf was started as `.venv/bin/dtf`, so that the PATH's Python is not the one that is meant."""
    active = "VIRTUAL_ENV" in os.environ or "CONDA_PREFIX" in os.environ
    return sys.prefix != sys.base_prefix and not active and importlib.util.find_spec("torch") is not None
