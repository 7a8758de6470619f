"""A job as `--dry-run` prints it."""

import itertools
import json
import shlex
from collections.abc import Sequence

from dtf.cluster.hosts import list_some
from dtf.launch.backends.base import LocalBackend
from dtf.launch.backends.driver import HOSTFILE
from dtf.launch.job import Job


def as_json(job: Job) -> str:
    """The output of `--dry-run --json`."""
    hosts = [{"name": spec.host, "processes": spec.ranks} for spec in job.specs]
    size = sum(spec.ranks for spec in job.specs)
    described = {"launcher": job.launcher, "world_size": size, "hosts": hosts, "command": job.plan.command}
    if job.remote_backend:
        described["start"] = job.remote_backend.start.commands
        described["counted_at_start"] = not all(spec.fixed for spec in job.specs)
    if job.spares:
        described["spare_hosts"] = [spec.host for spec in job.spares]
    if cores := _bound_cores(job):
        described["cores"] = cores
    return json.dumps(described)


def as_text(job: Job) -> str:
    """The output of `--dry-run`."""
    size = sum(spec.ranks for spec in job.specs)
    lines = [f"Command:  {shlex.join(job.plan.command)}", f"Launcher: {job.launcher}"]
    lines.append(f"Ranks:    {size} on {len(job.specs)} host(s)")
    for (ranks, fixed), specs in itertools.groupby(job.specs, lambda spec: (spec.ranks, spec.fixed)):
        names = [spec.host or "(joins later)" for spec in specs]
        note = "" if fixed else ", or one for each GPU that is found there"
        each = "each of " if len(names) > 1 else ""
        lines.append(f"          {ranks} on {each}{list_some(names)}{note}")
    if job.spares:
        lines.append(f"Spares:   {list_some([spec.host for spec in job.spares])}")
    for rank, cores in enumerate(_bound_cores(job)):
        lines.append(f"Cores:    {_as_ranges(cores)} for local rank {rank}")
    if job.remote_backend:
        start = job.remote_backend.start
        lines += [f"Start:    {shlex.join(command)}" for command in start.commands[:8]]
        if len(start.commands) > 8:
            lines.append(f"          and {len(start.commands) - 8} more")
        if start.hostfile:
            lines.append(f"          {HOSTFILE} has the lines {list_some(start.hostfile.splitlines())}")
    return "\n".join(lines)


def _bound_cores(job: Job) -> Sequence[Sequence[int]]:
    return job.backend.resources.cores if isinstance(job.backend, LocalBackend) else ()


def _as_ranges(numbers: Sequence[int]) -> str:
    runs = ([n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
