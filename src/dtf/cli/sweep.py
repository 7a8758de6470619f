"""`dtf sweep`, which runs a command once for each setting of its parameters."""

import json
import os
import random
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click

from dtf.cli import pool_jobs, submit
from dtf.cli.common import COUNT, WRAPPING, Command, files, option
from dtf.cli.pool import is_typed
from dtf.cli.table import format_table
from dtf.errors import UsageError
from dtf.log import get_logger

if TYPE_CHECKING:
    from dtf.sites.settings import Settings
    from dtf.sweep.runners.base import Order, Runner
    from dtf.sweep.store import Sweep
    from dtf.sweep.workdir import Project

_DEFAULT_RUNGS = "20%,50%"
#: How many trials are submitted at once by default: of a list, and where the sampler learns from earlier ones.
_SUBMITTED, _SUBMITTED_IF_ADAPTIVE = 100, 4
#: The flags of `dtf launch` that would make all trials one run.
_NOT_FOR_TRIALS = ("run_dir", "log_dir", "resume", "rendezvous", "dry_run")
_POOL_ONLY = ("memory", "device", "one_island")


@click.command(cls=Command, context_settings=WRAPPING)
@option(
    "--param",
    "params",
    multiple=True,
    required=True,
    metavar="NAME=VALUES",
    help="Values for {NAME}: A,B,C, or uniform:LOW:HIGH, log:LOW:HIGH or int:LOW:HIGH. May be repeated.",
)
@option("--metric", default="loss", metavar="NAME", help="The logged value by which trials rank: loss.")
@option("--mode", type=click.Choice(["min", "max"]), help="Which is better. Default: max for a name like accuracy.")
@option("--trials", type=click.IntRange(1, 10_000), metavar="N", help="Draw this many trials. Default: the whole grid.")
@option("--sampler", type=click.Choice(["grid", "random", "tpe", "gp", "qmc"]), help="The last three are Optuna's.")
@option("--seed", type=int, default=0, help="For the sampler: 0.")
@option("--early-stopping", is_flag=True, help=f"Let only the best trials go on, at --rungs {_DEFAULT_RUNGS}.")
@option("--rungs", metavar="A,B", help="Stop early, and compare the trials after these steps, or percentages of them.")
@option("--reduction-factor", type=click.IntRange(min=2), default=3, metavar="K", help="One in K passes a rung: 3.")
@option("--parallel", type=COUNT, metavar="K", help="The most trials at once. Default here: as many as there are GPUs.")
@option("-n", "total", type=COUNT, metavar="N", help="Ranks for each trial: 1, or in a batch job one for each GPU.")
@option("--local", is_flag=True, help="Run here, even if the settings name a pool or a cluster.")
@option("--data", multiple=True, metavar="PATH", help="What trials only read: never copied, and sent to a pool.")
@option("--env", "variables", multiple=True, metavar="NAME=VALUE", help="In a pool: a variable. May be repeated.")
@option("--run-dir", metavar="DIR", help="The sweep's directory. Default: a new one under runs/.")
@option("--resume", is_flag=True, help="Go on with the last such sweep, even if the code has changed.")
@option("--json", "as_json", is_flag=True, help="Print the trials as a JSON list.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, shell_complete=files)
def sweep(**given: Any) -> None:
    """Run a command once for each setting of its parameters, and rank the trials by a metric.

    The trials run side by side on this machine, as job arrays if a flag or a site names Slurm or PBS, or in a pool if
    a server is named. The flags for those are as for `dtf submit`, and describe one trial. If a sweep is interrupted,
    the same command goes on with it.

    \b
      dtf sweep --param lr=1e-3,3e-3,1e-2 -- python train.py --lr {lr}
      dtf sweep --param lr=log:1e-4:1e-1 --trials 16 --early-stopping -- python train.py --lr {lr}
      dtf sweep --param seed=0,1,2 --metric val_loss -q debug -G 1 -t 30m -- python train.py --seed {seed}
    """
    from dtf.loop.best import is_often_maximised
    from dtf.sweep import store
    from dtf.sweep.driver import Driver
    from dtf.sweep.samplers import make_sampler
    from dtf.sweep.space import fill, parse_space
    from dtf.sweep.workdir import Project

    flags = SimpleNamespace(**given)
    if "://" in (flags.run_dir or ""):
        raise UsageError("--run-dir takes a folder, not a URL.")
    space = parse_space(flags.params, flags.command)
    sampler = make_sampler(flags.sampler, space, flags.trials, flags.seed)
    flags.rungs = _parse_rungs(flags.rungs or (_DEFAULT_RUNGS if flags.early_stopping else ""))
    if is_typed("reduction_factor") and not flags.rungs:
        raise UsageError("--reduction-factor is for --early-stopping or --rungs. Give one of those too.")
    example = fill(flags.command, {name: parameter.draw(random.Random(0)) for name, parameter in space.items()})
    project = Project(Path.cwd(), flags.data)
    submitted = flags.parallel or (_SUBMITTED_IF_ADAPTIVE if sampler.is_adaptive else _SUBMITTED)
    runner, program = _make_runner(flags, example, project, sampler.total, submitted)
    settings = store.Settings(
        command=list(flags.command),
        params=list(flags.params),
        metric=flags.metric,
        mode=flags.mode or ("max" if is_often_maximised(flags.metric) else "min"),
        sampler=flags.sampler,
        total=sampler.total,
        seed=flags.seed,
        rungs=flags.rungs,
        reduction_factor=flags.reduction_factor,
        place=runner.place,
    )
    code = project.code_digest()
    directory = Path(flags.run_dir or store.choose_directory(settings, code, program, resume=flags.resume))
    with store.locked(directory):
        opened = store.Sweep(directory, settings, code)
        get_logger().info(
            "%s %s: %d trial(s), up to %d at a time (%s), for the %s %s.",
            *("Going on with" if opened.search.trials else "Starting", directory, sampler.total),
            *(min(runner.slots, sampler.total), runner.place, {"min": "lowest", "max": "highest"}[settings.mode]),
            settings.metric,
        )
        Driver(opened, sampler, runner).run()
    click.echo(_as_json(opened) if flags.as_json else _as_text(opened))
    sys.exit(0 if opened.search.in_state("done") else 1)


sweep.params[-1:-1] = [
    parameter
    for parameter in submit.submit.params
    if parameter.name in (*submit.FOR_BATCH, *_POOL_ONLY, "name", "server", "token")
]


def _parse_rungs(text: str) -> list[str]:
    from dtf.loop import pause

    rungs = text.split(",") if text else []
    places = [pause.parse(rung) for rung in rungs]
    if len({type(place) for place in places}) > 1 or places != sorted(set(places)):
        raise UsageError(f"--rungs takes rising steps, or rising percentages, such as {_DEFAULT_RUNGS}, not {text}.")
    return rungs


def _make_runner(
    flags: SimpleNamespace, example: list[str], project: "Project", total: int, submitted: int
) -> tuple["Runner", str]:
    """The runner that the flags ask for, and the program's name. `example` is a trial's command, to check now."""
    from dtf.cluster.allocation import find_allocation
    from dtf.launch.batch.schedulers import SCHEDULERS
    from dtf.sites.settings import load

    parsed = SimpleNamespace(**submit.as_launch(example)[1].params)
    if refused := [name for name in _NOT_FOR_TRIALS if getattr(parsed, name)]:
        raise UsageError(f"Each trial is a run of its own, so `dtf launch` takes no --{refused[0].replace('_', '-')}.")
    if missing := [path for path in flags.data if not Path(path).expanduser().exists()]:
        raise UsageError(f"There is no file or folder {missing[0]} for --data.")
    has_batch_flag = any(map(is_typed, submit.FOR_BATCH))
    has_server = flags.server or (flags.token and not is_typed("server"))
    if has_server and not flags.local and (is_typed("server") or not has_batch_flag):
        _refuse(submit.FOR_BATCH, "Slurm and PBS, and a pool is named")
        return _pool_runner(flags, example, project, submitted)
    _refuse((*_POOL_ONLY, "variables", *(["server"] if flags.server else [])), "a pool, and the trials run in none")
    if flags.local:
        _refuse(submit.FOR_BATCH, "Slurm and PBS, and --local is given")
    elif has_batch_flag or not find_allocation(os.environ):
        settings = load(os.environ, {key: vars(flags)[key] for key in submit.SETTINGS})
        is_for_cluster = settings.site or settings.scheduler or settings.queue or settings.account
        is_installed = any(shutil.which(scheduler.submit_program) for scheduler in SCHEDULERS.values())
        if has_batch_flag or (is_for_cluster and is_installed):  # A project's settings travel to laptops too.
            return _batch_runner(flags, parsed, project, settings, submitted)
    return _local_runner(flags, parsed, project, total)


def _refuse(names: tuple[str, ...], purpose: str) -> None:
    for parameter in sweep.params:
        if parameter.name in names and is_typed(parameter.name):
            raise UsageError(f"{parameter.opts[0]} is for {purpose}. Leave it out.")


def _local_runner(
    flags: SimpleNamespace, parsed: SimpleNamespace, project: "Project", total: int
) -> tuple["Runner", str]:
    from dtf.launch.command import resolve_command
    from dtf.launch.plan import LaunchPlan, local_resources
    from dtf.sweep.runners.local import LocalRunner

    program = submit.check_launch(parsed, flags, 1, site_wants_mpi=False)
    command, _ = resolve_command(parsed.command, module=parsed.module, no_python=parsed.no_python)
    per_node = int(parsed.per_node) if (parsed.per_node or "").isdecimal() else None
    ranks = parsed.total or flags.total or per_node or 1
    local_resources(LaunchPlan(command, program, per_node=ranks, oversubscribe=parsed.oversubscribe))

    def words(command: list[str], run_dir: Path) -> list[str]:
        here = ["--launcher", "local", "-n", str(ranks), "--run-dir", str(run_dir)]
        return ["launch", *here, *submit.as_launch(command)[0]]

    return LocalRunner(project, words, ranks, flags.parallel, total), program


def _batch_runner(
    flags: SimpleNamespace, parsed: SimpleNamespace, project: "Project", settings: "Settings", slots: int
) -> tuple["Runner", str]:
    from dtf.launch.batch.base import BatchRequest
    from dtf.launch.batch.schedulers import find_scheduler
    from dtf.sweep.runners.batch import BatchRunner

    if (scheduler := find_scheduler(settings.scheduler, os.environ)) is None:
        raise UsageError("Neither sbatch nor qsub is on the PATH. Run this on a login node, or add --local.")
    nodes, per_node = submit.job_shape(flags, settings.gpus)
    program = submit.check_launch(parsed, flags, nodes, settings.mpi)
    name, spares = flags.name or program, flags.spare_hosts
    request = BatchRequest(name, project.root, [], nodes + spares, per_node, settings, spares=spares)
    scheduler.write_script(request)  # It checks the directives.

    def words(command: list[str], run_dir: Path) -> list[str]:
        return ["launch", *submit.shape_arguments(flags), "--run-dir", str(run_dir), *submit.as_launch(command)[0]]

    return BatchRunner(project, words, scheduler, request, slots), program


def _pool_runner(flags: SimpleNamespace, example: list[str], project: "Project", slots: int) -> tuple["Runner", str]:
    from dtf.pool.client.pool import JobSeries
    from dtf.pool.client.submission import Submission, command_words
    from dtf.sweep.runners.pool import PoolRunner

    # Islands that take several steps between rounds could not all pause at the same step.
    one_island = flags.one_island or bool(flags.rungs)
    job_flags = SimpleNamespace(**{**vars(flags), "run_dir": None, "resume": False, "one_island": one_island})
    _, program = command_words(pool_jobs.job_arguments(job_flags, submit.as_launch(example)[1])[0], project.root)

    def make_submission(order: "Order", run_dir: str) -> Submission:
        command, arguments = pool_jobs.job_arguments(job_flags, submit.as_launch(order.command)[1])
        name = f"{flags.name or program}/{order.trial.name}"
        arguments |= {"run_dir": run_dir, "name": name, "env": arguments["env"] | order.variables}
        return Submission(command, (), **arguments)

    return PoolRunner(project, make_submission, JobSeries(flags.server, flags.token), slots), program


def _as_json(sweep: "Sweep") -> str:
    fields = ("params", "state", "value", "step", "reason")
    rows = [
        {**{name: getattr(trial, name) for name in fields}, "directory": str(sweep.directory / trial.directory)}
        for trial in sweep.search.ranked()
    ]
    return json.dumps(rows)


def _as_text(sweep: "Sweep") -> str:
    """The table of the trials, and the best one's command and model."""
    from dtf.sweep.results import find_model
    from dtf.sweep.space import fill

    ranked, rows = sweep.search.ranked(), []
    for trial in ranked:
        value = "-" if trial.value is None else f"{trial.value:.6g}"
        state = f"{trial.state} ({' '.join(trial.reason.split())})" if trial.reason else trial.state
        rows.append((trial.name, *trial.params.values(), value, trial.step or "-", state))
    best = ranked[0]
    table = format_table(("TRIAL", *best.params, sweep.settings.metric, "STEPS", "STATE"), rows)
    if best.state != "done":
        return f"{table}\n\nNo trial has finished. Their logs are in {_shown(sweep.directory)}."
    model = find_model(sweep.folder(best))
    return (
        f"{table}\n\nBest:    {_shown(sweep.directory / best.directory)}\n"
        f"Command: {shlex.join(fill(sweep.settings.command, best.params))}\n"
        f"Model:   {_shown(model) if model else 'the script has saved none'}"
    )


def _shown(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
