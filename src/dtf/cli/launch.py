"""`dtf launch`, also installed as `dtf-launch`."""

import os
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click

from dtf.cli import torchrun
from dtf.cli.common import COUNT, WRAPPING, Command, files, option
from dtf.cli.hosts import host_options, make_job, profile_option, rank_options, run_job
from dtf.errors import UsageError

if TYPE_CHECKING:
    from dtf.launch.plan import LaunchPlan

_FOLDER = click.Path(file_okay=False)


@click.command(cls=Command, context_settings=WRAPPING)
@rank_options
@option("--cpu-ranks", type=COUNT, default=1, metavar="K", help="The default on a host with no GPU: 1.")
@option("--bind/--no-bind", env="DTF", default=True, help="Keep each rank on the cores near its GPU: yes.")
@option("-m", "--module", is_flag=True, help="COMMAND is a Python module.")
@option("--no-python", is_flag=True, help="Execute COMMAND as it is, even if it ends in .py.")
@host_options
@option(
    "--spare-hosts",
    env="DTF",
    type=click.IntRange(min=0),
    default=0,
    metavar="S",
    help="How many of the hosts stand by, to replace one that dies or keeps failing: 0.",
)
@option("--local-addr", metavar="ADDRESS", help="The address of this machine that Gloo uses.")
@option(
    "--max-restarts",
    env="DTF PET",
    type=click.IntRange(min=0),
    metavar="R",
    help="After a failure. Default: 3 in a row for a script that resumes, else 0.",
)
@option(
    "--shutdown-timeout",
    env="DTF",
    type=COUNT,
    default=30,
    metavar="SECONDS",
    help="Time to save when told to, and more while a save makes progress: 30.",
)
@option(
    "--hang-timeout",
    env="DTF",
    type=click.IntRange(min=0),
    default=30,
    metavar="SECONDS",
    help="The least time without progress that counts as a hang: 30. With 0, none does.",
)
@option(
    "--link-timeout",
    env="DTF",
    type=click.IntRange(1, 60),
    default=30,
    metavar="SECONDS",
    help="How long a host's network may be dead before that ends the job: 30.",
)
@option(
    "--at-time-limit",
    env="DTF",
    type=click.Choice(["ignore", "stop", "requeue"]),
    default="ignore",
    help="In a Slurm or PBS job: save and stop in time, or also requeue. dtf submit sets it.",
)
@option("--warm/--no-warm", env="DTF", default=True, help="Restart from a process that has torch imported: yes.")
@option("--resume", is_flag=True, help="Continue this program's last run under runs/.")
@option("--resume-from", metavar="CHECKPOINT", help="Start from it: a rollback in its run's directory, else a branch.")
@option(
    "--fresh",
    type=click.Choice(["optimizer", "scheduler", "data"]),
    multiple=True,
    help="With --resume-from: begin this part anew. May be repeated.",
)
@option("--run-dir", type=_FOLDER, metavar="DIR", help="The run's directory. Default: a new one under runs/.")
@option("--log-dir", type=_FOLDER, metavar="DIR", help="Default: logs/ in the run's directory.")
@profile_option
@option("--dry-run", is_flag=True, help="Print the plan and start nothing.")
@option("--json", "as_json", is_flag=True, help="With --dry-run, print it as JSON.")
@torchrun.unlisted_options
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, shell_complete=files)
def launch(**flags: Any) -> None:
    """Run a script, a module or any command on several ranks.

    Inside a Slurm or PBS job it uses all the job's hosts. Everything after the start of COMMAND belongs to it.
    All of torchrun's flags are accepted.

    \b
      dtf launch train.py --lr 3e-4
      dtf launch -n 2 -m dtf.examples.gpt
      dtf launch --hosts a,b train.py
      dtf launch --nnodes 4 --rendezvous redis://HOST:6379/JOB train.py
    """
    from dtf.launch.describe import as_json, as_text

    if flags["as_json"] and not flags["dry_run"]:
        raise UsageError("--json prints the plan, so it needs --dry-run.")
    job = make_job(_make_plan(SimpleNamespace(**flags)), flags)
    if not flags["dry_run"]:
        run_job(job, requeues=flags["at_time_limit"] == "requeue")
    click.echo(as_json(job) if flags["as_json"] else as_text(job))


def _make_plan(flags: SimpleNamespace) -> "LaunchPlan":
    from dtf.launch.command import resolve_command
    from dtf.launch.plan import LaunchPlan
    from dtf.log import get_logger

    for name in (*torchrun.WITHOUT_EFFECT, "virtual-local-rank"):
        if getattr(flags, name.replace("-", "_")):
            get_logger().warning("--%s has no effect under dtf.", name)
    if "://" in (flags.run_dir or "") + (flags.log_dir or ""):
        raise UsageError("--run-dir and --log-dir take folders. For object storage, give Run its URL as directory=.")
    if flags.fresh and not flags.resume_from:
        raise UsageError("--fresh applies to the checkpoint that --resume-from names. Give that too.")
    command, program = resolve_command(flags.command, module=flags.module, no_python=flags.no_python)
    return LaunchPlan(
        command,
        program,
        cpu_ranks=flags.cpu_ranks,
        bind=flags.bind,
        local_addr=flags.local_addr,
        role=flags.role or "default",
        max_restarts=flags.max_restarts,
        warm=flags.warm,
        profile=flags.profile,
        run_dir=flags.run_dir,
        resume=flags.resume,
        resume_from=flags.resume_from,
        fresh=list(flags.fresh),
        log_dir=flags.log_dir,
        hidden=torchrun.hidden_streams(flags.redirects, flags.tee, flags.local_ranks_filter),
        prefix=flags.tee not in (None, "0"),
        shutdown_timeout_s=flags.shutdown_timeout,
        hang_timeout_s=flags.hang_timeout,
        link_timeout_s=flags.link_timeout,
        batch_job=_batch_job(flags.at_time_limit),
    )


def _batch_job(at_time_limit: str) -> list[str]:
    """The scheduler's name and the job's id, if the launcher is to watch that job's time limit."""
    from dtf.cluster.allocation import find_allocation

    if at_time_limit == "ignore":
        return []
    allocation = find_allocation(os.environ)
    if allocation is None or (at_time_limit == "requeue" and allocation.scheduler != "slurm"):
        needed = "Slurm" if at_time_limit == "requeue" else "Slurm or PBS"
        raise UsageError(f"--at-time-limit {at_time_limit} works only inside a {needed} job. Leave it out.")
    return [allocation.scheduler, allocation.job_id]
