"""An authenticated TCP listener, and the address and secret that a peer needs to connect to it.

The listener speaks first, so a caller can try several addresses and ports and says nothing to another program. The
caller then proves that it has the secret, and only after that the listener does. The secret never travels, and all
further messages are encrypted. The caller sends the last message, so one that gives up has not been let in.
"""

import errno
import hmac
import secrets
import selectors
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from dtf.cluster import network
from dtf.rpc.connection import STRANGER_LIMIT, Connection

Result = TypeVar("Result")
_GREETING, _REFUSAL = "dtf 2", "refused"
#: The two roles, as they go into proofs and keys. Other words would be another protocol.
_SERVER, _CLIENT = "door", "guest"
#: Callers that have proved nothing yet. More could use up this process's file descriptors.
_MOST_UNPROVEN = 256
_ACCEPTS_PER_POLL = 32


@dataclass(frozen=True)
class Endpoint:
    """Where a `Listener` can be reached, and its secret."""

    addresses: Sequence[str]
    ports: Sequence[int]
    secret: str

    def __str__(self) -> str:
        return " or ".join(f"[{host}]" if ":" in host else host for host in self.addresses) + f":{self.ports[0]}"


class WrongListener(ConnectionError):
    """Something answered at the endpoint, but not the listener that was meant."""


class WrongSecret(WrongListener):
    """A listener of dtf's answered, but it has another secret."""


class Listener:
    """A listener that admits only callers who have its secret."""

    def __init__(
        self,
        addresses: Sequence[str],
        ports: Sequence[int] = (0,),
        secret: str | None = None,
        label: str = "",
        on_refusal: Callable[[str], None] = lambda address: None,
    ) -> None:
        """Listen on the first free one of `ports`. The secret is random by default. Every caller is told `label`."""
        for index, port in enumerate(ports):
            try:
                self._socket = network.listen(addresses, port)
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE or index == len(ports) - 1:
                    raise
        self._socket.setblocking(False)
        self.port: int = self._socket.getsockname()[1]
        self.endpoint = Endpoint(addresses, [self.port], secret or secrets.token_hex(16))
        self._label, self._on_refusal = label, on_refusal
        #: Oldest first, with each caller's address.
        self._unproven: dict[Connection, str] = {}
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)

    def arrivals(self, timeout_s: float) -> list[tuple[Any, Connection]]:
        """Wait up to `timeout_s`, and return the clients that have authenticated, each with its first message."""
        clients = []
        ready = [key.data for key, _ in self._selector.select(timeout_s)]
        for connection, challenge in filter(None, ready):
            try:
                if connection in self._unproven:
                    self._check_proof(connection, challenge)
                clients.append((connection.receive(0)[0], connection))
                self._selector.unregister(connection.socket)
            except TimeoutError:
                continue
            except OSError:
                self._drop(connection)
        if None in ready:
            self._accept()
        return clients

    def _accept(self) -> None:
        with suppress(OSError):  # Until nobody is waiting.
            for _ in range(_ACCEPTS_PER_POLL):
                sock, (address, *_) = self._socket.accept()
                connection, challenge = Connection(sock, limit=1024), secrets.token_hex(16)
                self._selector.register(sock, selectors.EVENT_READ, (connection, challenge))
                self._unproven[connection] = address.removeprefix("::ffff:")
                if len(self._unproven) > _MOST_UNPROVEN:  # Whoever floods the port loses its own connections.
                    busiest = Counter(self._unproven.values()).most_common(1)[0][0]
                    self._drop(next(old for old, caller in self._unproven.items() if caller == busiest))
                connection.send([_GREETING, self._label, challenge])

    def _check_proof(self, connection: Connection, challenge: str) -> None:
        secret = self.endpoint.secret
        match connection.receive(0)[0]:
            case [str(theirs), str(proof)] if _is_proof(proof, secret, f"{_CLIENT} {challenge} {theirs}"):
                del self._unproven[connection]
                connection.send(derive(secret, f"{_SERVER} {challenge} {theirs}"))
                _encrypt(connection, secret, f"{challenge} {theirs}", _SERVER, _CLIENT)
            case [str(), str()]:
                connection.send(_REFUSAL)
                self._on_refusal(self._unproven[connection])
                raise ConnectionError
            case _:
                raise ConnectionError

    def _drop(self, connection: Connection) -> None:
        self._unproven.pop(connection, None)
        self._selector.unregister(connection.socket)
        connection.close()

    def close(self) -> None:
        for key in (self._selector.get_map() or {}).values():  # None once it is closed.
            (key.data[0] if key.data else self._socket).close()
        self._selector.close()


def connect_once(
    endpoint: Endpoint, hello: Any, patience_s: float, find_secret: Callable[[str], str] | None = None
) -> Connection:
    """Connect to a listener, authenticate, and send `hello`.

    Each address and port is tried once, and the most telling OSError is raised. `find_secret` takes a listener's label,
    and stands in for the endpoint's secret.
    """
    errors: list[OSError] = []
    for address in endpoint.addresses:
        for port in endpoint.ports:
            try:
                with ExitStack() as stack:
                    connection = stack.enter_context(closing(Connection(network.connect(address, port, patience_s))))
                    _authenticate(connection, find_secret or (lambda _: endpoint.secret), 3 * patience_s)
                    connection.send(hello)
                    stack.pop_all()
                    return connection
            except OSError as error:
                errors.append(error)
    raise next((error for error in errors if isinstance(error, WrongSecret)), errors[0])


def connect_with_retries(endpoint: Endpoint, hello: Any, timeout_s: float) -> Connection:
    """Connect to a listener and send `hello`, trying again for up to `timeout_s`."""
    return retry(lambda patience_s: connect_once(endpoint, hello, patience_s), timeout_s)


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


def derive(secret: str, purpose: str) -> str:
    """A value that only holders of `secret` can compute, and that tells nothing of the one for another purpose."""
    key, text = (part.encode(errors="backslashreplace") for part in (secret, purpose))
    return hmac.digest(key, text, "sha256").hex()


def _authenticate(connection: Connection, find_secret: Callable[[str], str], timeout_s: float) -> None:
    greeting = None
    with suppress(OSError):
        greeting = connection.receive(timeout_s)[0]
    match greeting:
        case [word, str(label), str(challenge)] if word == _GREETING:
            secret, ours = find_secret(label), secrets.token_hex(16)
        case _:
            raise WrongListener("another program answers there, or another version of dtf")
    connection.send([ours, derive(secret, f"{_CLIENT} {challenge} {ours}")])
    if not _is_proof(str(connection.receive(timeout_s)[0]), secret, f"{_SERVER} {challenge} {ours}"):
        raise WrongSecret("a job with another secret answers there")
    _encrypt(connection, secret, f"{challenge} {ours}", _CLIENT, _SERVER)


def _is_proof(proof: str, secret: str, purpose: str) -> bool:
    return proof.isascii() and hmac.compare_digest(proof, derive(secret, purpose))


def _encrypt(connection: Connection, secret: str, challenges: str, own_role: str, peer_role: str) -> None:
    connection.secret, connection.limit = secret, STRANGER_LIMIT
    own_key, peer_key = (bytes.fromhex(derive(secret, f"key of {role} {challenges}")) for role in (own_role, peer_role))
    connection.encrypt(own_key, peer_key)
