"""The client for a pool's host, behind `dtf room` and `dtf token`."""

import re
from contextlib import suppress
from pathlib import Path

from dtf.errors import UsageError
from dtf.pool.connection import Connection, parse_server
from dtf.pool.data_dir import ADDRESS, ADMIN_TOKEN, default_data_dir
from dtf.pool.protocol.accounts import Expiry, Invitation, IssuedToken, NewRoom, NewToken, RoomInfo, RoomName, TokenInfo
from dtf.pool.protocol.base import checked


class Admin:
    """Manages a pool's rooms and tokens, with an admin token."""

    def __init__(self, server: str | None, token: str | None, data_dir: Path | None = None) -> None:
        """A `server` or `token` that is not given is read from the server's data directory."""
        data_dir = (data_dir or default_data_dir("server")).expanduser()
        with suppress(OSError):
            address = (data_dir / ADDRESS).read_text().strip()
            server = server or address
            if not token and _is_here(server, address):
                token = (data_dir / ADMIN_TOKEN).read_text("utf-8-sig")
        if not server or not token:
            raise UsageError(
                f"This needs a server and its admin token, and {data_dir} does not give them. On the server's machine, "
                "name its folder with --data. Anywhere else, give --server and --token."
            )
        self._connection = Connection(server, token)

    def create_room(self, name: str, expires_in_s: int | None = None) -> Invitation:
        """Make a room, with one token for lenders and one for submitters."""
        new = checked(NewRoom, name=name, expires_in_s=expires_in_s)
        return self._connection.ask(Invitation, "POST", "/rooms", new)

    def rooms(self) -> list[RoomInfo]:
        """List the rooms."""
        return self._connection.ask(list[RoomInfo], "GET", "/rooms")

    def room(self, name: str) -> RoomInfo:
        """The room with that name."""
        name = checked(RoomName, name=name).name
        if found := next((room for room in self.rooms() if room.name == name), None):
            return found
        raise UsageError(f"There is no room {name!r}. `dtf room list` shows those that there are.")

    def rename_room(self, room: RoomInfo, name: str) -> RoomInfo:
        """Give a room another name."""
        return self._connection.ask(RoomInfo, "PUT", f"/rooms/{room.id}/name", checked(RoomName, name=name))

    def delete_room(self, room: RoomInfo) -> None:
        """Delete a room for good, with its tokens, jobs and files."""
        self._connection.send("DELETE", f"/rooms/{room.id}")

    def create_token(self, name: str, role: str, room: str | None, expires_in_s: int | None = None) -> IssuedToken:
        """Make a token for the person `name`. An admin's token has no `room`."""
        new = checked(NewToken, name=name, role=role, room=room, expires_in_s=expires_in_s)
        return self._connection.ask(IssuedToken, "POST", "/tokens", new)

    def tokens(self) -> list[TokenInfo]:
        """List the tokens, without their secrets."""
        return self._connection.ask(list[TokenInfo], "GET", "/tokens")

    def rotate(self, token_id: str, expiry: Expiry | None = None) -> IssuedToken:
        """Give a token a new secret, and with `expiry` a new lifetime."""
        return self._connection.ask(IssuedToken, "POST", f"{_path(token_id)}/rotate", expiry)

    def revoke(self, token_id: str) -> TokenInfo:
        """End a token for good."""
        return self._connection.ask(TokenInfo, "DELETE", _path(token_id))

    def set_expiry(self, token_id: str, expires_in_s: int | None) -> TokenInfo:
        """Let a token expire that many seconds from now, or with None never."""
        expiry = checked(Expiry, expires_in_s=expires_in_s)
        return self._connection.ask(TokenInfo, "PUT", f"{_path(token_id)}/expiry", expiry)


def _is_here(server: str, address: str) -> bool:
    """Whether `server` is the local server at `address`. One pool's admin token must not go to another pool."""
    named, own = parse_server(server), parse_server(address)
    return named.port == own.port and named.host in (own.host, "localhost")


def _path(token_id: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{8}", token_id):
        raise UsageError("A token is named by its id, such as 3f9c01ab, which `dtf token list` shows.")
    return f"/tokens/{token_id}"
