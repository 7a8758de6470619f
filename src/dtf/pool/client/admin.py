"""What a pool's host asks of it."""

import re
from contextlib import suppress
from pathlib import Path

from dtf.errors import UsageError
from dtf.pool.connection import Connection, parse_server
from dtf.pool.home import ADDRESS, ADMIN_TOKEN, default_home
from dtf.pool.protocol.accounts import Expiry, Invitation, IssuedToken, NewRoom, NewToken, RoomInfo, TokenInfo
from dtf.pool.protocol.base import checked


class Admin:
    def __init__(self, server: str | None, token: str | None, home: Path | None = None) -> None:
        """What is not given comes from the server's `home`."""
        home = (home or default_home("server")).expanduser()
        with suppress(OSError):
            address = (home / ADDRESS).read_text().strip()
            server = server or address
            if not token and _is_here(server, address):
                token = (home / ADMIN_TOKEN).read_text("utf-8-sig")
        if not server or not token:
            raise UsageError(
                f"This needs a server and its admin token, and {home} does not give them. On the server's machine, "
                "name its folder with --data. Anywhere else, give --server and --token."
            )
        self._connection = Connection(server, token)

    def create_room(self, name: str, expires_in_s: int | None = None) -> Invitation:
        return self._connection.ask(
            Invitation, "POST", "/rooms", checked(NewRoom, name=name, expires_in_s=expires_in_s)
        )

    def rooms(self) -> list[RoomInfo]:
        return self._connection.ask(list[RoomInfo], "GET", "/rooms")

    def create_token(self, name: str, role: str, room: str | None, expires_in_s: int | None = None) -> IssuedToken:
        new = checked(NewToken, name=name, role=role, room=room, expires_in_s=expires_in_s)
        return self._connection.ask(IssuedToken, "POST", "/tokens", new)

    def tokens(self) -> list[TokenInfo]:
        return self._connection.ask(list[TokenInfo], "GET", "/tokens")

    def rotate(self, token_id: str) -> IssuedToken:
        return self._connection.ask(IssuedToken, "POST", f"{_path(token_id)}/rotate")

    def revoke(self, token_id: str) -> TokenInfo:
        return self._connection.ask(TokenInfo, "DELETE", _path(token_id))

    def set_expiry(self, token_id: str, expires_in_s: int | None) -> TokenInfo:
        expiry = checked(Expiry, expires_in_s=expires_in_s)
        return self._connection.ask(TokenInfo, "PUT", f"{_path(token_id)}/expiry", expiry)


def _is_here(server: str, address: str) -> bool:
    """One pool's admin token must not go to another."""
    named, own = parse_server(server), parse_server(address)
    return named.port == own.port and named.host in (own.host, "localhost")


def _path(token_id: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{8}", token_id):
        raise UsageError("A token is named by its id, such as 3f9c01ab, which `dtf token list` shows.")
    return f"/tokens/{token_id}"
