"""`dtf worker` and `dtf workers`."""

import socket
from types import SimpleNamespace
from typing import Any

import click

from dtf.cli.common import COUNT, Command, option
from dtf.cli.pool import ISOLATIONS, as_json, data_dir_option, parse_variables, pool_options, setting, when
from dtf.cli.table import format_table
from dtf.errors import UsageError
from dtf.units import format_size, parse_capacity

_HEADER = (
    "NAME",
    "STATE",
    "DEVICES",
    "FREE",
    "BUSY",
    "MBIT/S UP, DOWN",
    "PYTHON, TORCH",
    "ISOLATION",
    "REACHES",
    "LENDER",
)


@click.command(cls=Command)
@pool_options
@setting("--devices", metavar="LIST", help="GPUs such as 0,2, or cpu. Default: all GPUs.")
@setting("--cpu-ranks", type=click.IntRange(1, 64), default=1, metavar="K", help="With the CPU, its ranks: 1.")
@setting("--memory", metavar="SIZE", help="The most RAM for jobs, such as 16GB.")
@setting("--gpu-memory", metavar="SIZE", help="The most memory of each GPU.")
@setting("--disk", metavar="SIZE", help="The most disk. Default: half of what is free.")
@setting("--when-idle", is_flag=True, help="Lend a GPU only while you are not using it.")
@setting("--idle-after", type=COUNT, default=120, metavar="SECONDS", help="Of no use, for --when-idle: 120.")
@setting("--isolation", type=ISOLATIONS, default="auto", help="Default: the first that works, but never none.")
@setting("--image", metavar="NAME", help="For podman or docker. Default: this machine's own Python.")
@setting(
    "--network",
    type=click.Choice(["never", "install", "always"]),
    help="When jobs have one. Default: to install their requirements, from public addresses and your index.",
)
@setting("--listen", metavar="ADDRESS", help="Train together with workers that reach it. Jobs get a network.")
@option("--env", "variables", multiple=True, metavar="NAME=VALUE", help="A variable for every job. May be repeated.")
@setting("--name", metavar="NAME", help="Default: the host's.")
@data_dir_option("worker")
@option("--until-stdin-closes", is_flag=True, hidden=True)
def worker(**given: Any) -> None:
    """Lend this machine to a pool's room. Ctrl-C takes it back.

    \b
      dtf worker --server https://HOST:4461 -rt TOKEN
      dtf worker --devices 1 --memory 16GB --disk 100GB --when-idle
    """
    from dtf.pool.data_dir import default_data_dir
    from dtf.pool.worker.devices import choose_devices
    from dtf.pool.worker.main import WorkerConfig, lend

    flags = SimpleNamespace(**given)
    memory, gpu_memory, disk = (text and parse_capacity(text) for text in (flags.memory, flags.gpu_memory, flags.disk))
    if flags.listen and flags.network not in (None, "always"):
        raise UsageError(f"With --listen, jobs train over the network. Leave out --network {flags.network}.")
    if flags.isolation == "none" and flags.network not in (None, "always"):
        raise UsageError(f"Only a sandbox can keep jobs off the network. Leave out --network {flags.network}.")
    if not (name := flags.name or socket.gethostname()).isprintable() or len(name) > 100 or not name.strip():
        raise UsageError("--name takes up to 100 characters that can be printed, and must not be blank.")
    idle_s = flags.idle_after if flags.when_idle else None
    config = WorkerConfig(
        name=name,
        lent=choose_devices(
            flags.devices, cpu_ranks=flags.cpu_ranks, memory_bytes=memory, gpu_memory_bytes=gpu_memory, idle_s=idle_s
        ),
        memory_bytes=memory,
        disk_bytes=disk,
        isolation=flags.isolation,
        image=flags.image,
        variables=parse_variables(flags.variables),
        network=flags.network or ("always" if flags.listen or flags.isolation == "none" else "install"),
        listen=flags.listen,
        until_stdin_closes=flags.until_stdin_closes,
    )
    lend(flags.server, flags.token, (flags.data_dir or default_data_dir("worker")).expanduser(), config)


@click.command(cls=Command)
@pool_options
@click.option("--json", "wants_json", is_flag=True, help="Print a JSON list.")
def workers(server: str | None, token: str | None, wants_json: bool) -> None:
    """List the machines that are lent to your room, and those that were lost."""
    from dtf.log import get_logger
    from dtf.pool.client.pool import Pool

    found, rows = Pool(server, token).workers(), []
    for info in found:
        models = ", ".join(dict.fromkeys(device.model for device in info.devices))
        free = min((device.free_memory for device in info.devices), default=0)
        busy = [device.utilization for device in info.devices if device.utilization is not None]
        is_lost = info.state == "lost"
        rows.append(
            (
                info.name,
                f"lost (last heard {when(info.last_heard)})" if is_lost else " ".join([info.state, *info.jobs]),
                f"{len(info.devices)} x {models}",
                "-" if is_lost else format_size(free),
                f"{sum(busy) / len(busy):.0f}%" if busy and not is_lost else "-",
                f"{info.link.up / 125_000:,.1f}, {info.link.down / 125_000:,.1f}" if info.link else "-",
                f"{info.build.python}, {info.build.torch or 'none'}",
                info.isolation,
                ", ".join(info.neighbours) or ("nobody" if info.listens else "-"),
                info.lender,
            )
        )
    if wants_json:
        click.echo(as_json(found))
    elif found:
        click.echo(format_table(_HEADER, rows))
    else:
        get_logger().info("No machine is lent to this room. To lend one: dtf worker, with a lender token.")
