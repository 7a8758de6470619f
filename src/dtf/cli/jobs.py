"""`dtf jobs`, `logs`, `cancel` and `fetch`: for Slurm and PBS, or for a pool when a server is named."""

import json
import shutil
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from dtf.cli import pool_jobs
from dtf.cli.common import Command
from dtf.cli.pool import find_pool, pool_options, when
from dtf.cli.table import format_table
from dtf.errors import DtfError, UsageError
from dtf.log import get_logger

if TYPE_CHECKING:
    from dtf.launch.batch.jobs import JobRecord

_RECENT = 20


@click.command(cls=Command)
@pool_options
@click.option("--all", "everything", is_flag=True, help=f"Not only the last {_RECENT} and those that have not ended.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
def jobs(server: str | None, token: str | None, everything: bool, as_json: bool) -> None:
    """List the jobs of `dtf submit`."""
    if pool := find_pool(server, token):
        pool_jobs.show(pool.jobs(None if everything else _RECENT), as_json)
        return
    from dtf.launch.batch.base import ACTIVE, Status
    from dtf.launch.batch.jobs import records, refresh

    known = records()
    wanted = [job for job in known if everything or job in known[-_RECENT:] or job.status.state in ACTIVE]
    found: list[JobRecord] = []
    for place in {(job.scheduler, job.cluster) for job in wanted}:
        own = [job for job in wanted if (job.scheduler, job.cluster) == place]
        try:
            found += refresh(own)
        except DtfError as error:
            get_logger().warning("%s", error)
            found += [replace(job, status=Status("unknown")) if job.status.state in ACTIVE else job for job in own]
    found.sort(key=lambda job: job.submitted)
    if as_json:
        flat = ({**asdict(job), **asdict(job.status)} for job in found)
        click.echo(json.dumps([{key: value for key, value in job.items() if key != "status"} for job in flat]))
    elif found:
        rows = [(job.id, job.name, job.nodes, when(job.submitted), _state(job)) for job in found]
        click.echo(format_table(("ID", "NAME", "NODES", "SUBMITTED", "STATE"), rows))
    else:
        get_logger().info("`dtf submit` has made no job yet.")


@click.command(cls=Command)
@pool_options
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
@click.argument("job_id", metavar="ID")
def logs(server: str | None, token: str | None, job_id: str, follow: bool) -> None:
    """Print a job's output."""
    if pool := find_pool(server, token):
        pool_jobs.show_logs(pool.job(job_id), follow)
        return
    from dtf.launch.batch.jobs import find, refresh

    job = find(job_id)
    if follow:
        wait_for(job, follow=True)
        return
    try:
        with Path(job.log).open("rb") as file:
            shutil.copyfileobj(file, sys.stdout.buffer)
    except FileNotFoundError:
        (job,) = refresh([job])
        if job.status.state != "queued":
            raise DtfError(
                f"Job {job.id} is {_state(job)}, but there is no {job.log}. Unless it was moved, the job's nodes do "
                "not share that folder, or have no room in it. `dtf doctor` in an allocation names them."
            ) from None
        get_logger().info("Job %s is %s, and has no output yet. To wait for it, add -f.", job.id, _state(job))


@click.command(cls=Command)
@pool_options
@click.option("--reason", metavar="TEXT", help="In a pool, why. The room's submitters see it.")
@click.argument("job_ids", metavar="ID...", nargs=-1, required=True)
def cancel(server: str | None, token: str | None, job_ids: tuple[str, ...], reason: str | None) -> None:
    """Cancel jobs. A running `Run` saves first, if the scheduler leaves it the time."""
    if pool := find_pool(server, token):
        pool_jobs.cancel([pool.job(job_id) for job_id in job_ids], reason)
        return
    if reason:
        raise UsageError("--reason is for a pool's jobs. Name its --server.")
    from dtf.launch.batch.base import ACTIVE
    from dtf.launch.batch.jobs import find, refresh

    for record in [find(job_id) for job_id in job_ids]:
        (job,) = refresh([record])
        if job.status.state in (*ACTIVE, "unknown"):
            job.client().cancel(job.id)
            job.remove_environment()
            get_logger().info("Cancelled job %s.", job.id)
        else:
            get_logger().info("Job %s has ended already: %s.", job.id, _state(job))


@click.command(cls=Command)
@pool_options
@click.option("-o", "--output", type=click.Path(file_okay=False), metavar="DIR", help="Default: runs/job-ID.")
@click.option("--only", metavar="PATTERN", help="In a pool, the files to take, such as '*.safetensors'.")
@click.argument("job_id", metavar="ID")
def fetch(server: str | None, token: str | None, job_id: str, output: str | None, only: str | None) -> None:
    """Get the files that a job wrote, and print where they are."""
    if pool := find_pool(server, token):
        pool_jobs.fetch(pool.job(job_id), output, only)
        return
    from dtf.launch.batch.jobs import find

    if only:
        raise UsageError("--only is for a pool's jobs. Name its --server.")
    if not (run_dir := find(job_id).run_dir) or not Path(run_dir).is_dir():
        raise DtfError(f"Job {job_id} has left no run's directory. It wrote its files where it was submitted.")
    if output and Path(output).resolve().is_relative_to(Path(run_dir).resolve()):
        raise UsageError(f"{output} is inside the run's own directory. Name another.")
    click.echo(shutil.copytree(run_dir, output, dirs_exist_ok=True) if output else run_dir)


def wait_for(job: "JobRecord", *, follow: bool) -> int:
    """Report a job's changes until it ends. The exit code is 0 only for a job that is known to have succeeded."""
    from dtf.launch.batch.jobs import watch

    try:
        for update in watch(job, follow=follow):
            if isinstance(update, bytes):
                sys.stdout.buffer.write(update)
                sys.stdout.flush()
            else:
                job = update
                get_logger().info("Job %s: %s.", job.id, _state(job))
    except KeyboardInterrupt:
        get_logger().info("The job goes on. To end it: dtf cancel %s", job.id)
        raise
    return 0 if job.status.state == "done" else job.status.exit_code or 1


def _state(job: "JobRecord") -> str:
    status = job.status
    details = [f"exit code {status.exit_code}"] if status.exit_code and status.state == "failed" else []
    if status.reason:
        details.append(status.reason)
    return status.state + (f" ({'; '.join(details)})" if details else "")
