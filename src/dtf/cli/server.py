"""`dtf server`."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click

from dtf.cli.common import COUNT, Command, option
from dtf.cli.pool import ISOLATIONS, data_dir_option, setting

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(cls=Command)
@setting("--host", default="127.0.0.1", help="The address to listen on: 127.0.0.1. For all: 0.0.0.0.")
@setting("--port", type=click.IntRange(0, 65535), default=4461, metavar="PORT", help="Default: 4461.")
@setting("--public-url", metavar="URL", help="Where members reach it, if that is a tunnel or a proxy.")
@data_dir_option("server")
@setting("--cert", type=_FILE, help="Your certificate chain. Default: one that it makes itself.")
@setting("--key", type=_FILE, help="That certificate's key.")
@setting("--behind-proxy", is_flag=True, help="Speak plain HTTP, as a proxy in front does the TLS.")
@setting("--keep-days", type=COUNT, default=30, metavar="D", help="For a job's files and log, once it ends: 30.")
@setting("--room-quota", default="500GB", metavar="SIZE", help="The most that a room may store: 500GB.")
@setting(
    "--worker-timeout",
    type=click.IntRange(2, 3600),
    default=30,
    metavar="SECONDS",
    help="The silence after which a worker's jobs may move: 30.",
)
@option("--with-workers", type=click.IntRange(1, 64), metavar="N", help="Also make a room, with N workers here.")
@setting("--isolation", type=ISOLATIONS, default="auto", help="Of those workers.")
@option("--reset-admin", is_flag=True, help="Write a new admin token in place of one that is lost or has ended.")
@option("--backup", type=click.Path(file_okay=False, path_type=Path), help="Copy the pool's data there, and end.")
def server(**given: Any) -> None:
    """Host a pool. It needs no GPU and no torch.

    \b
      dtf server --with-workers 2      a whole pool on this machine, to try it
      dtf server --host 0.0.0.0        for others, with TLS
      dtf server --backup /mnt/copy    while it runs
    """
    from dtf.log import get_logger
    from dtf.pool.data_dir import default_data_dir
    from dtf.pool.server.main import ListenConfig, serve
    from dtf.pool.server.maintenance import back_up
    from dtf.units import parse_capacity

    flags = SimpleNamespace(**given)
    data_dir = (flags.data_dir or default_data_dir("server")).expanduser().absolute()
    if flags.backup:
        back_up(data_dir, flags.backup)
        get_logger().info("The backup is whole. To use it: dtf server --data %s", flags.backup)
        return
    serve(
        ListenConfig(flags.host.strip("[]"), flags.port, flags.public_url, flags.cert, flags.key, flags.behind_proxy),
        data_dir,
        reset_admin=flags.reset_admin,
        with_workers=flags.with_workers or 0,
        isolation=flags.isolation,
        keep_days=flags.keep_days,
        room_quota_bytes=parse_capacity(flags.room_quota),
        worker_timeout_s=flags.worker_timeout,
    )
