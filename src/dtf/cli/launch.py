"""`dtf launch`, also installed as `dtf-launch`."""

import json
import os
import shlex
import signal
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click

from dtf.cli import torchrun
from dtf.cli.torchrun import option
from dtf.errors import DtfError, UsageError

if TYPE_CHECKING:
    from dtf.launch.plan import Plan

_COUNT = click.IntRange(min=1)
_FOLDER = click.Path(file_okay=False, path_type=Path)


@click.command(context_settings={"allow_interspersed_args": False, "help_option_names": ["-h", "--help"]})
@option("-n", "total", type=_COUNT, metavar="N", help="Ranks in all. Default: one for each GPU.")
@option("-ppn", "--nproc-per-node", "per_node", metavar="K", help="Ranks on this machine, or gpu, cpu or auto.")
@option("--cpu-ranks", type=_COUNT, default=1, metavar="K", help="The default on a machine with no GPU: 1.")
@option("--oversubscribe", is_flag=True, help="Let several ranks share a GPU.")
@option("-m", "--module", is_flag=True, help="COMMAND is a Python module.")
@option("--no-python", is_flag=True, help="Execute COMMAND as it is, even if it ends in .py.")
@option("--nnodes", default="1", metavar="M", help="Machines in the job; start the command on each.")
@option("--node-rank", type=click.IntRange(min=0), metavar="I", help="Default: the machines number themselves.")
@option("--master-addr", metavar="HOST", help="Where the others reach machine 0.")
@option("--master-port", type=click.IntRange(0, 65535), metavar="PORT", help="Default: 29500; alone, a free one.")
@option("--rdzv-endpoint", metavar="HOST:PORT", help="Both of those in one.")
@option("--rdzv-id", metavar="ID", help="Only machines with the same id join each other.")
@option("--local-addr", metavar="ADDRESS", help="The address of this machine that Gloo uses.")
@option("--join-timeout", type=_COUNT, metavar="SECONDS", help="How long machines wait for each other: 600.")
@option("--max-restarts", type=click.IntRange(min=0), default=0, metavar="R", help="Restarts after a failure: 0.")
@option("--shutdown-timeout", type=_COUNT, default=30, metavar="SECONDS", help="Time to save after a signal: 30.")
@option("--resume", is_flag=True, help="Continue this program's last run under runs/.")
@option("--run-dir", type=_FOLDER, metavar="DIR", help="The run's directory. Default: a new one under runs/.")
@option("--log-dir", type=_FOLDER, metavar="DIR", help="Default: logs/ in the run's directory.")
@option("--dry-run", is_flag=True, help="Print the plan and start nothing.")
@option("--json", "as_json", is_flag=True, help="With --dry-run, print it as JSON.")
@torchrun.unlisted_options
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def launch(**flags: Any) -> None:
    """Run a script, a module or any command on several ranks.

    Everything after the start of COMMAND belongs to it. All of torchrun's flags are accepted.

    \b
      dtf launch train.py --lr 3e-4
      dtf launch -n 2 -m dtf.examples.gpt
      dtf launch --nnodes 4 --master-addr HOST train.py
    """
    from dtf.launch.supervisor import supervise
    from dtf.log import get_logger

    os.environ.pop("RANK", None)  # An outer launcher's rank would silence our messages.
    try:
        plan = _make_plan(SimpleNamespace(**flags))
        if flags["dry_run"]:
            click.echo(_describe(plan, flags["as_json"]))
            return
        outcome = supervise(plan)
    except DtfError as error:
        click.echo(f"dtf error: {error}", err=True)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    if outcome.failure is not None and not (outcome.signal and outcome.failure.secondary):
        get_logger().error("%s", outcome.report())
        sys.exit(outcome.failure.code)
    sys.exit(128 + outcome.signal if outcome.signal else 0)


def _make_plan(flags: SimpleNamespace) -> "Plan":
    from dtf.cluster.devices import count_accelerators
    from dtf.launch.plan import Plan, count_ranks, resolve_command
    from dtf.log import get_logger

    for name in (*torchrun.WITHOUT_EFFECT, "virtual-local-rank"):
        if getattr(flags, name.replace("-", "_")):
            get_logger().warning("--%s has no effect under dtf.", name)
    if flags.as_json and not flags.dry_run:
        raise UsageError("--json prints the plan, so it needs --dry-run.")
    if flags.rdzv_backend not in (None, "static", "c10d"):
        raise UsageError(f"dtf has no {flags.rdzv_backend} rendezvous. Use c10d or static, or leave the flag out.")
    nodes = torchrun.parse_nodes(flags.nnodes)
    address, port = flags.master_addr, flags.master_port
    if flags.rdzv_endpoint:
        address, endpoint_port = torchrun.parse_endpoint(flags.rdzv_endpoint)
        port = endpoint_port or port
    if nodes > 1 and (address is None or flags.standalone):
        raise UsageError(f"--nnodes {nodes} needs --master-addr HOST, the address of one machine, and no --standalone.")
    if flags.node_rank is not None and flags.node_rank >= nodes:
        raise UsageError(f"--node-rank is {flags.node_rank}, but with --nnodes {nodes} the last is {nodes - 1}.")
    gpus = count_accelerators(os.environ)
    ranks = count_ranks(
        total=flags.total,
        per_node=_ranks_per_node(flags.per_node, gpus),
        nodes=nodes,
        gpus=gpus,
        cpu_ranks=flags.cpu_ranks,
        oversubscribe=flags.oversubscribe,
    )
    command, program = resolve_command(flags.command, module=flags.module, no_python=flags.no_python)
    return Plan(
        command,
        program,
        ranks,
        nodes,
        flags.node_rank,
        master_addr=address or "127.0.0.1",
        master_port=port,
        local_addr=flags.local_addr,
        job_id=flags.rdzv_id,
        role=flags.role or "default",
        shares_gpus=0 < gpus < ranks,
        max_restarts=flags.max_restarts,
        run_dir=flags.run_dir,
        resume=flags.resume,
        log_dir=flags.log_dir,
        hidden=torchrun.hidden_streams(ranks, flags.redirects, flags.tee, flags.local_ranks_filter),
        prefix=flags.tee not in (None, "0"),
        join_timeout_s=flags.join_timeout or torchrun.parse_join_timeout(flags.rdzv_conf or "") or 600,
        shutdown_timeout_s=flags.shutdown_timeout,
    )


def _ranks_per_node(text: str | None, gpus: int) -> int | None:
    from dtf.cluster.devices import count_cores

    if text is None or (text.isdecimal() and int(text) > 0):
        return int(text) if text else None
    if text not in ("auto", "cpu", "gpu", "xpu"):
        raise UsageError(f"--nproc-per-node takes a number from 1 up, or gpu, xpu, cpu or auto, not {text!r}.")
    if text in ("gpu", "xpu") and not gpus:
        raise UsageError(f"--nproc-per-node is {text}, but no GPU is visible. Give a number to run on the CPU.")
    return gpus if gpus and text != "cpu" else count_cores()


def _describe(plan: "Plan", as_json: bool) -> str:
    import socket

    # Other machines' names are known only once they have joined.
    names = [plan.master_addr if plan.nodes > 1 else None, *[None] * (plan.nodes - 1)]
    if plan.nodes == 1 or plan.node_rank is not None:
        names[plan.node_rank or 0] = socket.gethostname()
    size = plan.ranks * plan.nodes
    if not as_json:
        return f"{size} rank(s), {plan.ranks} on each of {plan.nodes} machine(s): {shlex.join(plan.command)}"
    hosts = [{"name": name, "processes": plan.ranks} for name in names]
    launcher = "local" if plan.nodes == 1 else "static"
    return json.dumps({"launcher": launcher, "world_size": size, "hosts": hosts, "command": plan.command})
