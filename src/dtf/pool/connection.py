"""An HTTP client for a pool's server, with certificate pinning and retries."""

import copy
import random
import ssl
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, TypeAdapter, ValidationError

from dtf.cluster.network import is_loopback
from dtf.envfile import server_and_token
from dtf.errors import DtfError, UsageError
from dtf.log import get_logger
from dtf.pool.protocol.base import LONGEST_WAIT_S, PORT
from dtf.pool.tokens import Token, fingerprint_of, redact
from dtf.rpc.http_messages import API, Problem, explain

Answer = TypeVar("Answer")
_TIMEOUT = httpx.Timeout(LONGEST_WAIT_S + 15, connect=5)
#: What a proxy says of a server that is away, and what the server says when it cannot answer now.
_TRANSIENT = {408, 429, 500, 502, 503, 504, *range(520, 531)}
_PATIENCE_S = 60.0
_LONGEST_PAUSE_S = 3.0

log = get_logger()


class Refused(UsageError):
    """The server answered with an error that a retry would not mend."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


class Unreachable(DtfError):
    """The server did not answer for as long as the caller would wait."""


def parse_server(text: str) -> httpx.URL:
    """Parse a server's address. A bare host means port 4461, with TLS unless the host is this machine."""
    text = text.strip().rstrip("/").removesuffix(API)
    try:
        url = httpx.URL(text if "://" in text else f"//{text}")
        if not url.scheme:
            url = url.copy_with(scheme="http" if is_loopback(url.host) else "https", port=url.port or PORT)
        if url.scheme not in ("http", "https") or not url.host or url.query or url.userinfo or (url.port or 0) > 65535:
            raise httpx.InvalidURL("")
    except httpx.InvalidURL:
        raise UsageError(f"{redact(text)!r} is not a server's address. Write it as https://HOST:{PORT}.") from None
    if url.scheme == "http" and not is_loopback(url.host):
        raise UsageError(f"Over {url}, tokens would cross the network unencrypted. Use https://.")
    return url


class _Session:
    """The sockets, and the state of the server, that all copies of a `Connection` share."""

    def __init__(self, url: httpx.URL, token: Token, headers: Mapping[str, str]) -> None:
        self.url, self.token, self.headers = url, token, headers
        self.has_answered = self.is_down = False
        self._client: httpx.Client | None = None
        self._lock = threading.Lock()

    def client(self) -> httpx.Client:
        """The HTTP client. The first call checks the server's certificate."""
        with self._lock:
            if self._client is None:
                self._client = self._open(self._tls_context(), {"Authorization": f"Bearer {self.token.secret}"})
            return self._client

    def close(self) -> None:
        """Close the HTTP client, if it was opened."""
        if self._client is not None:
            self._client.close()

    def _open(self, context: ssl.SSLContext | bool, headers: Mapping[str, str]) -> httpx.Client:
        headers, is_remote = {**self.headers, **headers}, not is_loopback(self.url.host)
        limits = httpx.Limits(max_connections=None, keepalive_expiry=50)
        return httpx.Client(
            base_url=self.url, headers=headers, verify=context, timeout=_TIMEOUT, trust_env=is_remote, limits=limits
        )

    def _tls_context(self) -> ssl.SSLContext:
        """Trust the certificate that the token names if the server offers it, and else the system's authorities."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self.url.scheme == "http":
            return context
        with self._open(False, {}) as anonymous, anonymous.stream("GET", "/health") as response:  # With no token.
            offered = response.extensions["network_stream"].get_extra_info("ssl_object").getpeercert(True)
        if fingerprint_of(offered) != self.token.fingerprint:
            # Not kept unless it works, as a hotel's sign-in page may be answering in the server's place.
            with self._open(context := httpx.create_ssl_context(), {}) as anonymous:
                anonymous.get("/health")
            return context
        context.check_hostname = False
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        context.load_verify_locations(cadata=offered)
        return context


class Connection:
    """Makes requests to a pool's server. Every route is idempotent, so a request that fails on its way is retried."""

    def __init__(self, server: str, token: str, headers: Mapping[str, str] | None = None) -> None:
        self._session = _Session(parse_server(server), Token.parse(token), headers or {})
        self.server = str(self._session.url)
        self._gives_up: Callable[[float], bool] = lambda waited_s: (
            not self._session.has_answered or waited_s > _PATIENCE_S
        )

    def until(self, gives_up: Callable[[float], bool]) -> "Connection":
        """A copy that retries until `gives_up` is true of the seconds since the first failure."""
        copied = copy.copy(self)
        copied._gives_up = gives_up
        return copied

    def with_own_sockets(self) -> "Connection":
        """A copy with sockets of its own."""
        copied, session = copy.copy(self), self._session
        copied._session = _Session(session.url, session.token, session.headers)
        copied._session.has_answered = session.has_answered
        return copied

    def patient(self) -> "Connection":
        """A copy that retries for ever, once the server has answered at least once."""
        return self.until(lambda _: not self._session.has_answered)

    def close(self) -> None:
        """Close the sockets, for every copy that shares them."""
        self._session.close()

    def ask(
        self, kind: type[Answer], method: str, path: str, body: BaseModel | bytes | None = None, /, **query: Any
    ) -> Answer:
        """Like `send`, but parse the response as `kind`."""
        try:
            return TypeAdapter(kind).validate_json(self.send(method, path, body, **query))
        except ValidationError as error:
            why = explain(error.errors())
            raise DtfError(f"{self.server} does not answer as dtf's server would ({why}).") from None

    def send(self, method: str, path: str, body: BaseModel | bytes | None = None, **query: Any) -> bytes:
        """Make a request, with retries, and return the response's body. Raises `Refused` or `Unreachable`."""
        headers = {"Content-Type": "application/octet-stream" if isinstance(body, bytes) else "application/json"}
        content = body.model_dump_json() if isinstance(body, BaseModel) else body
        params = {name: value for name, value in query.items() if value is not None}
        session, since, pause_s = self._session, None, 0.1
        while True:
            try:
                response = session.client().request(method, API + path, content=content, params=params, headers=headers)
                response.stream = httpx.ByteStream(b"")  # Its cycle would keep both bodies until the next collection.
                if (trouble := self._check_response(response)) is None:
                    if session.is_down:
                        log.info("The server answers again.")
                    session.has_answered, session.is_down = True, False
                    return response.content
            except httpx.RequestError as error:
                trouble = self._explain(error)
            since = since or time.monotonic()
            if self._gives_up(time.monotonic() - since):
                raise Unreachable(f"{self.server} does not answer ({trouble}). Check the address, and that it runs.")
            if not session.is_down and time.monotonic() - since > 1:
                session.is_down = True
                log.warning("%s does not answer (%s). Still trying.", self.server, trouble)
            time.sleep(pause_s * random.uniform(0.5, 1))
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    def pipe(self, method: str, path: str, body: BaseModel, write: Callable[[bytes], None]) -> None:
        """Make a request once, with no retry, and pass the response to `write` as it arrives."""
        options: dict[str, Any] = {"content": body.model_dump_json(), "headers": {"Content-Type": "application/json"}}
        with suppress(httpx.RequestError), self._session.client().stream(method, API + path, **options) as response:
            if not response.is_success:
                response.read()
                self._check_response(response)
                return
            for chunk in response.iter_bytes():
                write(chunk)

    def _check_response(self, response: httpx.Response) -> str | None:
        """Return None for a success, or the problem if a retry may mend it. Otherwise raise `Refused`."""
        if response.is_success:
            return None
        try:
            text = Problem.model_validate_json(response.content).error
        except ValidationError:  # A tunnel whose server is away may give any status.
            if response.status_code == 413:
                raise Refused(413, f"A proxy at {self.server} refuses large requests. Let it take 16 MiB.") from None
            return f"something else there says {response.status_code} {response.reason_phrase}"
        self._session.has_answered = True
        if response.status_code in _TRANSIENT:
            return text.rstrip(".")
        raise Refused(response.status_code, text)

    def _explain(self, error: httpx.RequestError) -> str:
        text = str(error).rstrip(".") or type(error).__name__
        if "CERTIFICATE_VERIFY_FAILED" in text:
            text = "its certificate is not the one that the token names, nor signed by an authority for that address"
            if not self._session.has_answered:
                raise UsageError(f"{self.server} was not sent the token: {text}. Ask the pool's host for a new token.")
        elif "WRONG_VERSION_NUMBER" in text or "RECORD_LAYER_FAILURE" in text:
            text = "it does not speak TLS: try http://"
        elif isinstance(error, httpx.RemoteProtocolError | httpx.ReadError) and self._session.url.scheme == "http":
            text += "" if self._session.has_answered else "; it may want https://"
        return text


def connect(server: str | None, token: str | None, headers: Mapping[str, str] | None = None) -> Connection:
    """Make a connection. `server` and `token` default to DTF_SERVER and DTF_TOKEN."""
    server, token = server_and_token(server or None, token)
    if not server:
        hint = " Rename .env.txt to that." if Path(".env.txt").exists() else ""  # As Notepad saves it.
        raise UsageError(f"No server is named. Give --server URL, or set DTF_SERVER, in the environment or .env.{hint}")
    if not token:
        raise UsageError("No token is given. Give --room-token TOKEN, or set DTF_TOKEN, in the environment or in .env.")
    return Connection(server, token, headers)
