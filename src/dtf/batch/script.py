"""The batch script for a job. Nothing here talks to a scheduler."""

import math
import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dtf.errors import UsageError
from dtf.sites.settings import Settings
from dtf.units import parse_time

#: The last line of a job's log. Schedulers forget exit codes, Slurm within minutes if it keeps no accounts.
FAREWELL = "dtf: the job ended with exit code"
#: How long before its time limit a job is told to save.
_WARNING_S = 300


@dataclass(frozen=True)
class Order:
    name: str
    directory: Path
    #: The arguments of the `dtf` command.
    words: Sequence[str]
    nodes: int
    #: On the fullest node, if the user said.
    ranks_per_node: int | None
    settings: Settings

    @property
    def plain_name(self) -> str:
        """The name in the characters that PBS allows, and that are safe in a file's name."""
        return re.sub(r"[^A-Za-z0-9_.+-]+", "_", self.name).lstrip(".+-")[:100] or "job"

    def log(self, job_id: str) -> Path:
        return self.directory / f"{self.plain_name}-{job_id.partition('.')[0]}.log"


def write_script(order: Order, scheduler: str) -> str:
    settings = order.settings
    setup = [*settings.setup.splitlines(), *(f"module load {shlex.join(name.split())}" for name in settings.modules)]
    prefix, own = ("#SBATCH", _slurm(order)) if scheduler == "slurm" else ("#PBS", _pbs(order))
    theirs = [re.sub(rf"^{prefix}\b", "", raw.strip()).strip() for raw in settings.directives]
    # The user's are to win. Slurm takes the last value, and PBS the first.
    directives = own + theirs if scheduler == "slurm" else theirs[::-1] + own
    if bad := [text for text in directives if not text.startswith("-") or not text.isprintable()]:
        raise UsageError(f"{bad[0]!r} is not a directive. Write one line that begins with a dash, such as --mem=64G.")
    if scheduler == "slurm" and any(re.match(r"-[oe]|--(output|error)\b", text) for text in theirs):
        raise UsageError("`dtf logs` looks for NAME-ID.log, so leave out --output and --error. -J sets the name.")
    lines = ["#!/bin/bash" + " -l" * bool(setup), *(f"{prefix} {text}" for text in directives), ""]
    lines.append(f"cd {shlex.quote(str(order.directory))} || exit")
    if scheduler == "pbs":  # PBS itself may hand over the output only when the job has ended.
        lines.append(f'exec >>"{order.plain_name}-${{PBS_JOBID%%.*}}.log" 2>&1')
    lines.append(f"""trap 'echo "{FAREWELL} $?"' EXIT""")
    if scheduler == "slurm":
        lines.append("warned=0; trap '' USR2")
        lines.append('[ -z "$SLURM_RESTART_COUNT" ] || echo "dtf: Slurm has requeued the job, which now starts again."')
    if setup:
        lines += ["", "# A module that does not load ends the job here.", "trap 'exit' ERR", *setup, "trap - ERR"]
    lines += [
        "",
        *[f"export DTF_SITE={shlex.quote(settings.site or '')}"] * bool(settings.site),
        f'export PATH={shlex.quote(str(Path(sys.executable).parent))}:"$PATH"',
        shlex.join([sys.executable, "-m", "dtf", *order.words]) + " &",
        "# The scheduler may signal this shell alone, and the ranks need the signal in order to save.",
        "trap 'warned=0; kill -TERM $!' TERM",
        "trap 'kill -USR1 $!' USR1",
        *["trap 'warned=1; kill -USR2 $!' USR2"] * (scheduler == "slurm"),
        "while kill -0 $! 2>/dev/null; do wait $!; done",
        "wait $!",
    ]
    if scheduler == "slurm":
        lines += [
            "code=$?",
            "# The run has saved ahead of the time limit, and has more to do.",
            f'[ "$warned$code" != 1{os.EX_TEMPFAIL} ] || scontrol requeue "$SLURM_JOB_ID"',
            'exit "$code"',
        ]
    return "\n".join(lines) + "\n"


def _slurm(order: Order) -> list[str]:
    settings = order.settings
    limit_s = math.ceil(parse_time(settings.time) / 60) * 60 if settings.time else None
    is_qos = settings.queue in settings.qos_queues
    values = {
        "job-name": order.name,
        "output": f"{order.plain_name}-%j.log",
        "open-mode": "append",
        "nodes": order.nodes,
        # A task for each rank, since that is what Slurm hands out cores by.
        "ntasks-per-node": order.ranks_per_node or settings.gpus,
        "cpus-per-task": settings.cpus,
        "gpus-per-node": settings.gpus,
        "partition": None if is_qos else settings.queue,
        "qos": settings.qos or (settings.queue if is_qos else None),
        "account": settings.account,
        "time": limit_s and _clock(limit_s),
        "signal": f"B:USR2@{min(_WARNING_S, limit_s // 4) if limit_s else _WARNING_S}",
    }
    # sbatch reads quotes as a shell does, but takes a backslash as an escape even inside them.
    quoted = {key: shlex.quote(str(value).replace("\\", "\\\\")) for key, value in values.items() if value}
    return [*(f"--{key}={value}" for key, value in quoted.items()), "--requeue"]


def _pbs(order: Order) -> list[str]:
    settings = order.settings
    if settings.qos:
        raise UsageError("PBS has no --qos. Name a queue with -q.")
    ranks = order.ranks_per_node or settings.gpus
    chunk = {"ncpus": (settings.cpus or 1) * (ranks or 1) if ranks or settings.cpus else None, "ngpus": settings.gpus}
    select = ":".join([f"select={order.nodes}", *(f"{key}={value}" for key, value in chunk.items() if value)])
    named = {"-q": settings.queue, "-A": settings.account}
    return [
        f"-N {order.plain_name}",
        f"-l {select}",
        "-l place=scatter",
        *([f"-l walltime={_clock(parse_time(settings.time))}"] if settings.time else []),
        *(f"{flag} {shlex.quote(value)}" for flag, value in named.items() if value),
        "-j oe",
        "-V",
    ]


def _clock(seconds: int) -> str:
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
