"""`dtf submit`, which sends a job to Slurm, PBS or a pool."""

import os
import re
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from urllib.parse import unquote

import click

from dtf.cli import pool_jobs
from dtf.cli.common import COUNT, WRAPPING, Command, files, option
from dtf.cli.jobs import wait_for
from dtf.cli.launch import launch
from dtf.cli.pool import find_pool, is_typed, pool_options
from dtf.cli.torchrun import parse_nodes
from dtf.errors import UsageError
from dtf.log import get_logger

SETTINGS = ("site", "scheduler", "queue", "qos", "account", "time", "gpus", "cpus", "modules", "directives")
FOR_BATCH, FOR_A_POOL = (
    (*SETTINGS, "nodes", "per_node", "spare_hosts"),
    ("memory", "device", "one_island", "data", "variables"),
)


def _ranks(text: str) -> int | tuple[int, ...]:
    if not re.fullmatch(r"0*[1-9][0-9]*(:0*[1-9][0-9]*)?", text):
        raise ValueError(f"{text!r} is not a number of 1 or more, or MIN:MAX.")
    return tuple(map(int, text.split(":"))) if ":" in text else int(text)


@click.command(cls=Command, context_settings=WRAPPING)
@option("-N", "--nodes", type=COUNT, metavar="M", help="Nodes to ask for. Default: 1, or as many as -n needs.")
@option(
    "--spare-hosts",
    type=click.IntRange(min=0),
    default=0,
    metavar="S",
    help="More nodes to ask for, which replace one that dies or keeps failing.",
)
@option(
    "-n",
    "total",
    type=_ranks,
    metavar="N",
    help="Ranks in all. Default: one for each GPU; in a pool, 1, and MIN:MAX lets a job grow.",
)
@option("-ppn", "--nproc-per-node", "per_node", type=COUNT, metavar="K", help="Ranks on each node.")
@option(
    "-G", "--gpus", "--gpus-per-node", type=click.IntRange(min=0), env="DTF", metavar="K", help="GPUs on each node."
)
@option("-c", "--cpus", type=COUNT, env="DTF", metavar="K", help="Cores for each rank.")
@option("-q", "--queue", "-p", "--partition", "queue", env="DTF", metavar="NAME", help="The queue, or partition.")
@option("--qos", env="DTF", metavar="NAME", help="Slurm's quality of service.")
@option("-t", "--time", env="DTF", metavar="LIMIT", help="Such as 90m, 2h30m or 02:30:00.")
@option("-A", "--account", env="DTF", metavar="NAME", help="The project to charge.")
@option("-J", "--name", "--job-name", "name", metavar="NAME", help="Default: the program's.")
@option("--module", "modules", multiple=True, metavar="NAME", help="A module to load. May be repeated.")
@option("--directive", "directives", multiple=True, metavar="TEXT", help="A raw directive. May be repeated.")
@option("--site", env="DTF", metavar="NAME", help="A site's profile, or none. Default: by host name.")
@option("--scheduler", env="DTF", type=click.Choice(["slurm", "pbs"]), help="Default: the one that is installed.")
@pool_options
@option("--memory", metavar="SIZE", help="In a pool: the free memory that each device needs, such as 12GB.")
@option("--device", type=click.Choice(["gpu", "cpu"]), help="In a pool. Default: GPUs, if enough are lent.")
@option("--one-island", is_flag=True, help="In a pool: wait for devices that reach each other, as JAX needs.")
@option("--data", multiple=True, metavar="PATH", help="In a pool: a file or folder to send. May be repeated.")
@option("--env", "variables", multiple=True, metavar="NAME=VALUE", help="In a pool: a variable. May be repeated.")
@option("--resume", is_flag=True, help="Continue this program's last run under runs/.")
@option("--run-dir", metavar="DIR", help="The run's directory. Default: a new one under runs/.")
@option("--wait", is_flag=True, help="Wait for the job, and exit with its code.")
@option("-f", "--follow", is_flag=True, help="The same, and print its output.")
@option("--dry-run", is_flag=True, help="Print the script, or the files for a pool, and submit nothing.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, shell_complete=files)
def submit(**given: Any) -> None:
    """Run a command as a Slurm or PBS job, or in a pool if a server is named, and print the job's id.

    The job runs `dtf launch COMMAND` in this folder. To pass flags to the launcher, begin COMMAND with `dtf launch`.

    \b
      dtf submit -N 2 -q debug -t 30m -- python train.py
      dtf submit -N 2 --wait -- dtf launch --max-restarts 3 -m dtf.examples.gpt
      dtf submit --server URL -rt TOKEN -n 4 --memory 12GB --data ./corpus -- python train.py
    """
    flags = SimpleNamespace(**given)
    pool = None if is_typed("scheduler") and not is_typed("server") else find_pool(flags.server, flags.token)
    for parameter in submit.params:
        if parameter.name in (FOR_BATCH if pool else FOR_A_POOL) and is_typed(parameter.name):
            fix = "Slurm and PBS, and a pool is named. Leave it out" if pool else "a pool. Name its --server"
            raise UsageError(f"{parameter.opts[0]} is for {fix}.")
    if pool:
        pool_jobs.submit(pool, flags, as_launch(flags.command)[1])
    elif isinstance(flags.total, tuple):
        raise UsageError("-n MIN:MAX is for a pool. Name its --server, or give one number.")
    else:
        _submit_batch(flags)


def _submit_batch(flags: SimpleNamespace) -> None:
    from dtf import rundir
    from dtf.files import why_unwritable
    from dtf.launch.batch import environment
    from dtf.launch.batch.base import BatchRequest
    from dtf.launch.batch.jobs import JobRecord, records_folder
    from dtf.launch.batch.schedulers import find_scheduler
    from dtf.launch.batch.slurm import Slurm
    from dtf.sites.settings import load

    settings = load(os.environ, {key: vars(flags)[key] for key in SETTINGS})
    scheduler = find_scheduler(settings.scheduler, os.environ)
    if scheduler is None and not flags.dry_run:
        raise UsageError("Neither sbatch nor qsub is on the PATH. Run this on a login node, or use `dtf launch` here.")
    scheduler = scheduler or Slurm(os.environ)
    if flags.resume:
        scheduler.env[rundir.RESUME] = "1"
    nodes, per_node = job_shape(flags, settings.gpus)
    words, program, run_dir = _job_arguments(flags, nodes, settings.mpi)
    nodes += flags.spare_hosts
    words, env_file = _move_redis_password(words, scheduler.env), None
    name, directory = flags.name or program, Path.cwd()
    try:
        if scheduler.needs_environment_file:
            env_file = environment.save(scheduler.env, records_folder() / "environments")
        request = BatchRequest(
            name, directory, words, nodes, per_node, settings, env_file, flags.dry_run, flags.spare_hosts
        )
        script = scheduler.write_script(request)
        if flags.dry_run:
            sys.stdout.buffer.write(os.fsencode(script))
            if env_file:
                get_logger().info("The script reads your environment from %s. Delete that when you are done.", env_file)
            return
        if problem := why_unwritable(directory):
            raise UsageError(
                f"The job could not write its log in {directory}: {problem}. "
                "Free some space, or submit from another folder."
            )
        job_id = scheduler.submit(script)
    except BaseException:
        if env_file:
            env_file.unlink()
        if run_dir and not flags.run_dir:
            with suppress(OSError):  # Only if it is the empty one that we made.
                run_dir.rmdir()
        raise
    log, where = request.log(job_id), str(run_dir.absolute()) if run_dir else None
    saved_env = str(env_file) if env_file else None
    job = JobRecord(
        job_id, scheduler.name, name, nodes, time.time(), str(log), where, scheduler.cluster, environment=saved_env
    )
    job.save()
    click.echo(job_id)
    site = f" with the profile {settings.site}" if settings.site else ""
    get_logger().info("Submitted%s. The output goes to %s: dtf logs -f %s", site, log.name, job_id)
    if flags.wait or flags.follow:
        sys.exit(wait_for(job, follow=flags.follow))


def _move_redis_password(words: list[str], env: dict[str, str]) -> list[str]:
    """Moves a password from --rendezvous into `env`: schedulers keep the script, and `ps` shows its command."""
    words = list(words)
    for index, word in enumerate(words):
        is_flags_value = word.startswith("--rendezvous=") or words[index - 1] == "--rendezvous"
        if is_flags_value and (found := re.fullmatch(r"(.*?rediss?://[^:/]*):([^/]+)(@.*)", word)):
            if words[0] == "launch" and index >= len(words) - len(as_launch(["dtf", *words])[1].params["command"]):
                break  # The program's own flag.
            words[index], env["DTF_REDIS_PASSWORD"] = found[1] + found[3], unquote(found[2])
    return words


def job_shape(flags: SimpleNamespace, gpus: int | None) -> tuple[int, int | None]:
    """The number of nodes, and the ranks on the fullest node."""
    if flags.total is None:
        return flags.nodes or 1, flags.per_node
    nodes = flags.nodes or -(-flags.total // (flags.per_node or gpus or flags.total))
    if flags.total < nodes or (flags.per_node and -(-flags.total // flags.per_node) != nodes):
        raise UsageError(f"-n {flags.total} does not fit {nodes} node(s). Change -N, -n or -ppn, or leave one out.")
    return nodes, flags.per_node or -(-flags.total // nodes)


def as_launch(command: Sequence[str]) -> tuple[list[str], click.Context]:
    """The job's arguments to `dtf launch`, as they are and parsed."""
    words = list(command)
    skipped = next((len(own) for own in (["dtf", "launch"], ["dtf-launch"]) if words[: len(own)] == own), 0)
    launch_arguments = words[skipped:] if skipped else ["--", *words]
    return launch_arguments, launch.make_context("dtf launch", list(launch_arguments))


def _job_arguments(flags: SimpleNamespace, nodes: int, site_wants_mpi: bool) -> tuple[list[str], str, Path | None]:
    """The job's arguments to dtf, checked now and not after hours in the queue; its name; its run's directory."""
    from dtf import rundir

    command = list(flags.command)
    if command[:2] in (["dtf", "doctor"], ["dtf", "test"], ["dtf", "benchmark"]):  # They launch by themselves.
        if flags.spare_hosts:
            raise UsageError(f"`dtf {command[1]}` takes no spare hosts. Leave out --spare-hosts.")
        return command[1:] + ([] if command[1] == "doctor" else shape_arguments(flags)), command[1], None
    launch_arguments, launcher = as_launch(command)
    parsed = SimpleNamespace(**launcher.params)
    program = check_launch(parsed, flags, nodes, site_wants_mpi)
    # The directory is chosen now, so that a requeued job finds its own checkpoints.
    if named := parsed.run_dir or flags.run_dir:
        rundir.require_run_directory(run_dir := Path(named))
    elif flags.resume or parsed.resume:
        run_dir = rundir.last(program, ["-m", *parsed.command] if parsed.module else parsed.command)
    else:
        run_dir = rundir.new_name(program) if flags.dry_run else rundir.create(program)
    return ["launch", *shape_arguments(flags), "--run-dir", str(run_dir), *launch_arguments], program, run_dir


def shape_arguments(flags: SimpleNamespace) -> list[str]:
    """The flags that tell a job's launcher its size."""
    shape = {"-n": flags.total, "-ppn": flags.per_node, "--nnodes": flags.total and flags.nodes}
    shape["--spare-hosts"] = flags.spare_hosts
    return [word for flag, value in shape.items() if value for word in (flag, str(value))]


def check_launch(parsed: SimpleNamespace, flags: SimpleNamespace, nodes: int, site_wants_mpi: bool) -> str:
    """Raise if the `parsed` arguments of `dtf launch` would fail in such a job. Returns the program's name."""
    from dtf import rundir
    from dtf.launch.command import refuse_launcher, resolve_command

    refuse_launcher(parsed.command)
    fewest, most = parse_nodes(parsed.nnodes)
    if (fewest or most or 0) > nodes:
        raise UsageError(f"The job asks for {nodes} node(s), but its launcher wants {parsed.nnodes}. Use submit's -N.")
    if parsed.spare_hosts:
        raise UsageError("Give --spare-hosts to `dtf submit` itself, so that it asks the scheduler for those nodes.")
    if (parsed.max_restarts or flags.spare_hosts) and (site_wants_mpi if parsed.mpi is None else parsed.mpi):
        flag = "--max-restarts" if parsed.max_restarts else "--spare-hosts"
        raise UsageError(f"The job's ranks are MPI processes, which cannot restart. Leave out {flag}.")
    try:
        _, program = resolve_command(parsed.command, module=parsed.module, no_python=parsed.no_python)
    except UsageError:
        if parsed.command[0].endswith(".py"):
            raise
        program = rundir.program_name(parsed.command[0])  # A module may bring it.
    first, second = (*parsed.command, "")[:2]
    if first in ("python", "python3") and second.endswith(".py") and not Path(second).exists():
        raise UsageError(f"There is no file {second} in {Path.cwd()}. The job would fail when its turn came.")
    return program
