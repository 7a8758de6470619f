"""`dtf submit` and the other verbs for jobs, when a pool is named."""

import sys
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click

from dtf.cli.pool import as_json, parse_variables, when
from dtf.cli.table import format_table
from dtf.errors import DtfError, UsageError
from dtf.log import get_logger
from dtf.units import format_size

if TYPE_CHECKING:
    from dtf.pool.client.job import Job
    from dtf.pool.client.pool import Pool
    from dtf.pool.protocol.jobs import JobInfo

#: The flags of `dtf launch` that a pool obeys, with their names in `Pool.submit`.
_LAUNCH = {
    "max_restarts": "max_restarts",
    "hang_timeout": "hang_timeout_s",
    "shutdown_timeout": "shutdown_timeout_s",
    "warm": "warm",
}
_OF_ROUNDS = (
    "Its devices are in %d island(s), which rounds through the server join. In a round, each uploads its gradients and "
    "downloads the others': 4 bytes a float32 parameter, or 0.02 if they are \"sparse\". The job's log gives the sizes."
)


def submit(pool: "Pool", flags: SimpleNamespace, launcher: click.Context) -> None:
    """`dtf submit`. `launcher` has parsed the command as `dtf launch` would."""
    from dtf.pool.client.submission import Submission

    command, arguments = job_arguments(flags, launcher)
    if flags.dry_run:
        click.echo("\n".join(Submission(command, (), **arguments).listing()))
        return
    job = pool.submit(command, **arguments)
    click.echo(job.id)
    if (info := job.status(0.3)).islands:
        get_logger().info(_OF_ROUNDS, info.islands)
    if flags.wait or flags.follow:
        sys.exit(_wait(job, flags.follow))
    get_logger().info("Submitted. It is %s. Its output: dtf logs -f %s", _state(info), job.id)


def job_arguments(flags: SimpleNamespace, launcher: click.Context) -> tuple[list[str], dict[str, Any]]:
    """The job's command, and the other arguments of `Pool.submit`."""
    from dtf import rundir
    from dtf.pool.client.submission import command_words

    parsed, typed = launcher.params, click.core.ParameterSource.COMMANDLINE
    for parameter in launcher.command.params:
        is_obeyed = parameter.name in (*_LAUNCH, "command", "module", "total", "run_dir", "resume")
        if not is_obeyed and launcher.get_parameter_source(str(parameter.name)) == typed:
            raise UsageError(f"A pool chooses the machines, so its jobs take no {parameter.opts[-1]}. Leave it out.")
    command = ["python", "-m", *parsed["command"]] if parsed["module"] else list(parsed["command"])
    if command[:2] == ["dtf", "test"]:
        command[:2] = ["python", "-m", "dtf.examples.mlp", "--offline", "--steps", "200"]
    run_dir = parsed["run_dir"] or flags.run_dir
    variables = parse_variables(flags.variables)
    if flags.resume or parsed["resume"]:
        words, program = command_words(command, Path.cwd())
        run_dir, variables[rundir.RESUME] = run_dir or rundir.last(program, words), "1"
    arguments = {
        **{ours: parsed[theirs] for theirs, ours in _LAUNCH.items()},
        "n": flags.total or parsed["total"] or 1,
        "memory": flags.memory or 0,
        "device": flags.device,
        "one_island": flags.one_island,
        "data": flags.data,
        "name": flags.name,
        "env": variables,
        "run_dir": run_dir,
    }
    return command, arguments


def show(jobs: Sequence["JobInfo"], wants_json: bool) -> None:
    """`dtf jobs`: print a table or JSON."""
    rows = []
    for job in jobs:
        loss = "-" if job.loss is None else f"{job.loss:.4g}"
        speed = f"{job.throughput:,.0f}" if job.throughput else "-"
        ranks, steps = job.ranks or "all", job.steps or "-"
        rows.append((job.id, job.name, job.user, ranks, when(job.submitted), steps, loss, speed, _state(job)))
    header = ("ID", "NAME", "USER", "RANKS", "SUBMITTED", "STEPS", "LOSS", "SAMPLES/S", "STATE")
    if wants_json or jobs:
        click.echo(as_json(jobs) if wants_json else format_table(header, rows))
    else:
        get_logger().info("This room has had no job yet.")


def show_logs(job: "Job", follow: bool) -> None:
    """`dtf logs`: print the job's log, and its state unless all is well."""
    if follow:
        _wait(job, follow=True)
        return
    sys.stdout.writelines(job.logs())
    sys.stdout.flush()
    if (info := job.status()).state != "done" or info.outputs is None:
        _report(info)


def cancel(jobs: Sequence["Job"], reason: str | None) -> None:
    """`dtf cancel`."""
    for job in jobs:
        if (info := job.cancel(reason)).state == "running":
            get_logger().info("Job %s saves, and is then cancelled.", job.id)
        else:
            _report(info)


def fetch(job: "Job", output: str | None, only: str | None) -> None:
    """`dtf fetch`: download the job's files, and print their folder."""
    info, folder = job.status(), output or job.default_folder
    if not (paths := job.fetch(folder, only=only)):
        lacking = f"none of its files is {only}" if only else "the server has no file of it"
        raise DtfError(f"Job {job.id}: {_state(info)}, and {lacking}.")
    caveat = "" if info.state == "done" else f" The job's state: {_state(info)}."
    size = format_size(sum(path.stat().st_size for path in paths))
    get_logger().info("Fetched %d file(s), %s.%s", len(paths), size, caveat)
    click.echo(folder)


def _wait(job: "Job", follow: bool) -> int:
    try:
        info = job.wait(follow=follow)
    except KeyboardInterrupt:
        get_logger().info("The job goes on. To end it: dtf cancel %s", job.id)
        raise
    _report(info)
    return 0 if info.state == "done" else info.exit_code or 1


def _report(info: "JobInfo") -> None:
    from dtf.pool.client.job import printable

    details = f" {printable(info.error or '')}".rstrip()
    if info.state != "failed":
        if info.outputs is None:
            details += " The server has deleted its log and its files."
        elif any(info.outputs):
            details += f" Its files: dtf fetch {info.id}"
    report = get_logger().error if info.error else get_logger().info
    report("Job %s: %s.%s", info.id, _state(info), details)


def _state(info: "JobInfo") -> str:
    from dtf.pool.client.job import describe

    return describe(info)
