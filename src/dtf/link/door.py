"""How strangers become peers: one side opens a door and hands out invitations, and the others knock.

The door speaks first and names itself, so a guest can try several addresses and ports without harm: it says
nothing to another program, to another job, or to its own machine's docker0. Each side then proves that it has the
secret, which never travels. The guest has the last word, so one that gives up has not been let in.
"""

import errno
import hmac
import secrets
import selectors
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from dtf.cluster import network
from dtf.link.wire import Connection

Result = TypeVar("Result")


@dataclass(frozen=True)
class Invitation:
    addresses: Sequence[str]
    ports: Sequence[int]
    secret: str

    def __str__(self) -> str:
        return " or ".join(f"[{host}]" if ":" in host else host for host in self.addresses) + f":{self.ports[0]}"


class WrongDoor(ConnectionError):
    """Something answered, but not the door of the invitation."""


class Door:
    def __init__(self, addresses: Sequence[str], ports: Sequence[int] = (0,), secret: str | None = None) -> None:
        """Listen on the first free one of `ports`. With no `secret` named, it is a random one."""
        for index, port in enumerate(ports):
            try:
                self._listener = network.listen(addresses[0], port)
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE or index == len(ports) - 1:
                    raise
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self.invitation = Invitation(addresses, [self.port], secrets.token_hex(16) if secret is None else secret)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)

    def arrivals(self, timeout_s: float) -> list[tuple[Any, Connection]]:
        """The guests who have proved themselves since the last call, each with its first message."""
        guests = []
        for key, _ in self._selector.select(timeout_s):
            if (visit := key.data) is None:
                self._greet()
                continue
            try:
                guests.append((self._hear(visit), visit.line))
            except TimeoutError:
                continue
            except (OSError, TypeError):
                visit.line.close()
            self._selector.unregister(key.fd)
        return guests

    def _greet(self) -> None:
        with suppress(OSError):  # Until nobody is waiting.
            while True:
                line = Connection(self._listener.accept()[0])
                self._selector.register(line.socket, selectors.EVENT_READ, _Visit(line))
                line.send(_name(self.invitation.secret))

    def _hear(self, visit: "_Visit") -> Any:
        """The guest's first message. A TimeoutError while more is to come."""
        secret = self.invitation.secret
        while True:
            match visit.challenge, visit.line.receive(0)[0]:
                case None, str(theirs):
                    visit.challenge = secrets.token_hex(16)
                    visit.line.send([_proof(secret, "door", theirs), visit.challenge])
                case str(ours), [str(proof), hello] if hmac.compare_digest(proof, _proof(secret, "guest", ours)):
                    return hello
                case _:
                    raise ConnectionError

    def close(self) -> None:
        for key in self._selector.get_map().values():
            (key.data.line if key.data else self._listener).close()
        self._selector.close()


@dataclass
class _Visit:
    line: Connection
    challenge: str | None = None


def knock(invitation: Invitation, hello: Any, patience_s: float) -> Connection:
    """Try each address and port once. Raises the OSError of the first, which was the likeliest."""
    errors: list[OSError] = []
    for address in invitation.addresses:
        for port in invitation.ports:
            try:
                return _enter(network.connect(address, port, patience_s), invitation.secret, hello, patience_s)
            except OSError as error:
                errors.append(error)
    raise errors[0]


def keep_knocking(invitation: Invitation, hello: Any, timeout_s: float) -> Connection:
    return retry(lambda patience_s: knock(invitation, hello, patience_s), timeout_s)


def retry(attempt: Callable[[float], Result], timeout_s: float) -> Result:
    """Call `attempt(patience_s)` until it raises no OSError. When time is up, the last one is passed on."""
    deadline, pause_s, patience_s = time.monotonic() + timeout_s, 0.005, 2.0
    while True:
        try:
            return attempt(min(patience_s, timeout_s))
        except OSError:
            if time.monotonic() > deadline:
                raise
        time.sleep(pause_s)
        pause_s, patience_s = min(pause_s * 1.1, 0.5), min(patience_s * 1.5, 10)


def _enter(sock: socket.socket, secret: str, hello: Any, patience_s: float) -> Connection:
    door = Connection(sock)
    with suppress(OSError, TypeError):
        if door.receive(3 * patience_s)[0] == _name(secret):
            door.send(ours := secrets.token_hex(16))
            match door.receive(3 * patience_s)[0]:
                case [str(proof), str(theirs)] if hmac.compare_digest(proof, _proof(secret, "door", ours)):
                    door.send([_proof(secret, "guest", theirs), hello])
                    return door
    door.close()
    raise WrongDoor("another program answers there, or a job with another secret")


def _name(secret: str) -> str:
    return f"dtf {_proof(secret, 'name', '')[:16]}"


def _proof(secret: str, role: str, challenge: str) -> str:
    return hmac.new(secret.encode(), f"{role} {challenge}".encode(errors="replace"), "sha256").hexdigest()
