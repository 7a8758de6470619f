"""A job as `--dry-run` prints it."""

import itertools
import json
import shlex
from collections.abc import Sequence

from dtf.cluster.hosts import list_some
from dtf.launch.job import Job
from dtf.launch.starters import HOSTFILE


def as_json(job: Job) -> str:
    hosts = [{"name": share.host, "processes": share.ranks} for share in job.shares]
    size = sum(share.ranks for share in job.shares)
    described = {"launcher": job.launcher, "world_size": size, "hosts": hosts, "command": job.plan.command}
    if job.starter:
        described |= {"start": job.starter.commands, "counted_at_start": not all(it.fixed for it in job.shares)}
    if job.fit and job.fit.cores:
        described["cores"] = job.fit.cores
    return json.dumps(described)


def as_text(job: Job) -> str:
    size = sum(share.ranks for share in job.shares)
    lines = [f"Command:  {shlex.join(job.plan.command)}", f"Launcher: {job.launcher}"]
    lines.append(f"Ranks:    {size} on {len(job.shares)} host(s)")
    for (ranks, fixed), shares in itertools.groupby(job.shares, lambda share: (share.ranks, share.fixed)):
        names = [share.host or "(joins later)" for share in shares]
        note = "" if fixed else ", or one for each GPU that is found there"
        lines.append(f"          {ranks} on {'each of ' * (len(names) > 1)}{list_some(names)}{note}")
    for rank, cores in enumerate(job.fit.cores if job.fit else ()):
        lines.append(f"Cores:    {_as_ranges(cores)} for local rank {rank}")
    if job.starter:
        commands = job.starter.commands
        lines += [f"Start:    {shlex.join(command)}" for command in commands[:8]]
        lines += [f"          and {len(commands) - 8} more"] * (len(commands) > 8)
        if job.starter.hostfile:
            lines.append(f"          {HOSTFILE} has the lines {list_some(job.starter.hostfile.splitlines())}")
    return "\n".join(lines)


def _as_ranges(numbers: Sequence[int]) -> str:
    runs = ([n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
