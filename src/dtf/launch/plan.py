"""From what the user asked for to what this machine will run. Nothing here starts a rank."""

import importlib.util
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dtf import rundir
from dtf.errors import UsageError

DEFAULT_PORT = 29500


@dataclass(frozen=True)
class Plan:
    """One machine's part of a job."""

    command: Sequence[str]
    program: str
    ranks: int
    nodes: int = 1
    node_rank: int | None = None
    master_addr: str = "127.0.0.1"
    master_port: int | None = None
    local_addr: str | None = None
    job_id: str | None = None
    role: str = "default"
    shares_gpus: bool = False
    max_restarts: int = 0
    run_dir: Path | None = None
    resume: bool = False
    log_dir: Path | None = None
    #: The (local rank, "stdout" or "stderr") pairs that go to the logs alone.
    hidden: frozenset[tuple[int, str]] = frozenset()
    prefix: bool = False
    join_timeout_s: float = 600.0
    shutdown_timeout_s: float = 30.0
    env: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))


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
    scripts = [word for before, word in zip(words, rest, strict=False) if word.endswith(".py") or before == "-m"]
    return [first, *rest], rundir.program_name(scripts[0] if scripts else words[0])


def _in_inactive_environment() -> bool:
    """Whether dtf was started as `.venv/bin/dtf`, so that the PATH's Python is not the one that is meant."""
    active = "VIRTUAL_ENV" in os.environ or "CONDA_PREFIX" in os.environ
    return sys.prefix != sys.base_prefix and not active and importlib.util.find_spec("torch") is not None


def count_ranks(
    *, total: int | None, per_node: int | None, nodes: int, gpus: int, cpu_ranks: int, oversubscribe: bool
) -> int:
    """How many ranks this machine runs."""
    if total is None:
        ranks = per_node or gpus or cpu_ranks
    elif per_node is not None and total != per_node * nodes:
        raise UsageError(
            f"-n {total} is not {per_node} ranks on each of {nodes} machine(s). Leave out -n or -ppn, or set --nnodes."
        )
    elif total % nodes:
        raise UsageError(f"-n {total} does not divide among {nodes} machines. Give each its own -ppn instead.")
    else:
        ranks = total // nodes
    if 0 < gpus < ranks and not oversubscribe:
        raise UsageError(
            f"{ranks} ranks were asked for, but this machine has {gpus} visible GPU(s). "
            "Ask for fewer, add --oversubscribe to share GPUs, or set TORCH_DEVICE=cpu."
        )
    return ranks
