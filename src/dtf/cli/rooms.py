"""`dtf room` and `dtf token`."""

import shlex
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dtf.cli.common import Command, option
from dtf.cli.pool import as_json, data_dir_option, is_typed, pool_options, when
from dtf.cli.table import format_table
from dtf.cluster.hosts import list_some
from dtf.errors import UsageError
from dtf.log import get_logger
from dtf.units import format_size, parse_time

if TYPE_CHECKING:
    from dtf.pool.client.admin import Admin
    from dtf.pool.protocol.accounts import IssuedToken, TokenInfo

_json = click.option("--json", "wants_json", is_flag=True, help="Print JSON.")
_expires = option("--expires", metavar="TIME", help="Such as 12h or 30d. Default: never.")
_id = click.argument("token_id", metavar="ID")


def _as_admin(command: Callable[..., None]) -> Any:
    """Pass the command an `Admin`. On the server's own machine, its data directory gives the address and the token."""

    @pool_options
    @data_dir_option("server")
    @wraps(command)
    def run(server: str | None, token: str | None, data_dir: Path | None, **flags: Any) -> None:
        from dtf.pool.client.admin import Admin

        # The host's variables may be for its work as a member, even of another pool.
        if is_typed("data_dir") or (token and not is_typed("token") and not token.startswith("dtf_admin_")):
            server, token = server if is_typed("server") else None, token if is_typed("token") else None
        command(Admin(server, token, data_dir), **flags)

    return run


def _seconds(text: str | None) -> int | None:
    if text and text.isdecimal():
        raise UsageError(f"{text} could be minutes or days. Write {text}m or {text}d.")
    return None if text in (None, "never") else parse_time(str(text))


def _command_for(role: str, server: str, token: str) -> str:
    flags = f"--server {shlex.quote(server)} -rt {token}"
    commands = {"lender": f"dtf worker {flags}", "submitter": f"dtf submit {flags} -- python train.py"}
    return commands.get(role, f"dtf room list {flags}")


def _expiry(info: "TokenInfo") -> str:
    return when(info.expires_at) if info.expires_at else "never"


def _warn_if_local(server: str) -> None:
    if server.startswith("http://"):
        get_logger().info("Only this machine reaches that address. For others: dtf server --host or --public-url.")


def _show(issued: "IssuedToken", wants_json: bool) -> None:
    get_logger().info("The %s token %s, for %s, is shown only now.", issued.role, issued.id, issued.name)
    _warn_if_local(issued.server)
    click.echo(as_json(issued) if wants_json else _command_for(issued.role, issued.server, issued.token))


@click.group()
def room() -> None:
    """Make, list, rename and delete a pool's rooms. It takes an admin token, or the server's own machine."""


@room.command("create", cls=Command)
@click.argument("name")
@_expires
@_json
@_as_admin
def create_room(admin: "Admin", name: str, expires: str | None, wants_json: bool) -> None:
    """Make a room, and print its invitations."""
    made = admin.create_room(name, _seconds(expires))
    _warn_if_local(made.server)
    if wants_json:
        click.echo(made.model_dump_json(exclude={"server"}))
        return
    click.echo(f"The room {made.room} is made. These two are shown only now; pass them on in private.\n")
    click.echo(f"To lend a machine:\n  {_command_for('lender', made.server, made.worker_token)}\n")
    click.echo(f"To submit a job:\n  {_command_for('submitter', made.server, made.submit_token)}")


@room.command("list", cls=Command)
@_json
@_as_admin
def list_rooms(admin: "Admin", wants_json: bool) -> None:
    """List the rooms."""
    found = admin.rooms()
    rows = [(entry.name, when(entry.created_at), entry.workers, format_size(entry.stored_bytes)) for entry in found]
    click.echo(as_json(found) if wants_json else format_table(("NAME", "MADE", "WORKERS", "STORED"), rows))


@room.command("rename", cls=Command)
@click.argument("name")
@click.argument("new_name")
@_as_admin
def rename_room(admin: "Admin", name: str, new_name: str) -> None:
    """Give a room another name. Its tokens, workers and jobs stay."""
    get_logger().info("The room is now called %s.", admin.rename_room(admin.room(name), new_name).name)


@room.command("delete", cls=Command)
@click.argument("name")
@click.option("--yes", "is_confirmed", is_flag=True, help="Do not ask first.")
@_as_admin
def delete_room(admin: "Admin", name: str, is_confirmed: bool) -> None:
    """Delete a room for good, with its tokens, jobs and files."""
    found = admin.room(name)
    if not is_confirmed:
        loss = f"the room {found.name}, with its tokens, its jobs and {format_size(found.stored_bytes)} of files"
        if not sys.stdin.isatty():
            raise UsageError(f"This deletes {loss}. To confirm, add --yes.")
        click.confirm(f"Delete {loss}?", abort=True, err=True)
    admin.delete_room(found)
    get_logger().info("Deleted the room %s.", found.name)


@click.group()
def token() -> None:
    """Make, list, rotate and revoke a pool's tokens. It takes an admin token, or the server's own machine."""


@token.command("create", cls=Command)
@click.argument("name")
@option("--role", type=click.Choice(["lender", "submitter", "admin"]), required=True)
@option("--room", "room_name", metavar="NAME", help="Not for an admin.")
@_expires
@_json
@_as_admin
def create_token(
    admin: "Admin", name: str, role: str, room_name: str | None, expires: str | None, wants_json: bool
) -> None:
    """Make a token for NAME, and print the invitation."""
    _show(admin.create_token(name, role, room_name, _seconds(expires)), wants_json)


@token.command("list", cls=Command)
@_json
@_as_admin
def list_tokens(admin: "Admin", wants_json: bool) -> None:
    """List the tokens, without their secrets, and the workers or logins that have used each."""
    found, rows = admin.tokens(), []
    for entry in found:
        dates, users = (when(entry.created_at), _expiry(entry)), list_some(entry.workers + entry.logins, 8) or "-"
        rows.append((entry.id, entry.room or "-", entry.role, entry.name, entry.state, *dates, users))
    header = ("ID", "ROOM", "ROLE", "NAME", "STATE", "MADE", "EXPIRES", "USED BY")
    click.echo(as_json(found) if wants_json else format_table(header, rows))


@token.command(cls=Command)
@_id
@option("--expires", metavar="TIME", help="Such as 30d, or never. Default: as before. An expired token needs it.")
@_json
@_as_admin
def rotate(admin: "Admin", token_id: str, expires: str | None, wants_json: bool) -> None:
    """Give a token a new secret. The old one stops working; its jobs go on."""
    from dtf.pool.protocol.accounts import Expiry
    from dtf.pool.protocol.base import checked

    _show(admin.rotate(token_id, checked(Expiry, expires_in_s=_seconds(expires)) if expires else None), wants_json)


@token.command(cls=Command)
@_id
@_as_admin
def revoke(admin: "Admin", token_id: str) -> None:
    """End a token for good. Its workers are dropped, and its jobs cancelled."""
    revoked = admin.revoke(token_id)
    get_logger().info("Revoked the %s token of %s.", revoked.role, revoked.name)


@token.command(cls=Command)
@_id
@click.argument("time")
@_as_admin
def expire(admin: "Admin", token_id: str, time: str) -> None:
    """Let a token expire in TIME, such as 12h or 30d, or never."""
    changed = admin.set_expiry(token_id, _seconds(time))
    get_logger().info("The token of %s expires: %s.", changed.name, _expiry(changed))
    if changed.role == "admin" and changed.expires_at:
        get_logger().info("If no admin token is valid then, start the server with --reset-admin.")
