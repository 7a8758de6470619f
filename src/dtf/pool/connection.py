"""Requests to a pool's server: whom to trust, and how long to go on trying."""

import copy
import os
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
from dtf.errors import DtfError, UsageError
from dtf.log import get_logger
from dtf.pool.protocol.base import API, LONGEST_WAIT_S, PORT, Problem
from dtf.pool.tokens import Token, fingerprint_of, redact
from dtf.pool.trees import explain
from dtf.textfiles import read_dotenv

Answer = TypeVar("Answer")
_TIMEOUT = httpx.Timeout(LONGEST_WAIT_S + 15, connect=5)
#: What a proxy says of a server that is away, and what the server says when it cannot answer now.
_TRANSIENT = {408, 429, 500, 502, 503, 504, *range(520, 531)}
_PATIENCE_S = 60.0
_LONGEST_PAUSE_S = 3.0

log = get_logger()


class Refused(UsageError):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


class Unreachable(DtfError):
    """The server did not answer for as long as the caller would wait."""


class Untrusted(UsageError):
    """What answers is not the server of the invitation."""


def parse_server(text: str) -> httpx.URL:
    """A bare host means its port 4461, with TLS unless it is this machine."""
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


class _Line:
    """What all copies of a connection share."""

    def __init__(self, url: httpx.URL, token: Token, headers: Mapping[str, str]) -> None:
        self.url, self.token, self.headers = url, token, headers
        self.has_answered = self.is_down = False
        self._client: httpx.Client | None = None
        self._lock = threading.Lock()

    def client(self) -> httpx.Client:
        with self._lock:
            if self._client is None:
                self._client = self._open(self._trust(), {"Authorization": f"Bearer {self.token.secret}"})
            return self._client

    def close(self) -> None:
        if self._client is not None:
            self._client.close()

    def _open(self, context: ssl.SSLContext | bool, headers: Mapping[str, str]) -> httpx.Client:
        headers, is_far = {**self.headers, **headers}, not is_loopback(self.url.host)
        limits = httpx.Limits(max_connections=None, keepalive_expiry=50)
        return httpx.Client(
            base_url=self.url, headers=headers, verify=context, timeout=_TIMEOUT, trust_env=is_far, limits=limits
        )

    def _trust(self) -> ssl.SSLContext:
        """The one certificate that the token names, if the server has it, and else the system's authorities."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self.url.scheme == "http":
            return context
        with self._open(False, {}) as stranger, stranger.stream("GET", "/health") as response:  # With no token.
            offered = response.extensions["network_stream"].get_extra_info("ssl_object").getpeercert(True)
        if fingerprint_of(offered) != self.token.fingerprint:
            # Not kept unless it works, as a hotel's sign-in page may be answering in the server's place.
            with self._open(context := httpx.create_ssl_context(), {}) as stranger:
                stranger.get("/health")
            return context
        context.check_hostname = False
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        context.load_verify_locations(cadata=offered)
        return context


class Connection:
    """Every route may be asked twice, so a request that fails on its way is simply made again."""

    def __init__(self, server: str, token: str, headers: Mapping[str, str] | None = None) -> None:
        self._line = _Line(parse_server(server), Token.parse(token), headers or {})
        self.server = str(self._line.url)
        self._gives_up: Callable[[float], bool] = lambda waited_s: not self._line.has_answered or waited_s > _PATIENCE_S

    def until(self, gives_up: Callable[[float], bool]) -> "Connection":
        """The same, but it tries until `gives_up`, which is told the seconds since the first failure."""
        twin = copy.copy(self)
        twin._gives_up = gives_up
        return twin

    def apart(self) -> "Connection":
        """The same, on sockets of its own."""
        twin, line = copy.copy(self), self._line
        twin._line = _Line(line.url, line.token, line.headers)
        twin._line.has_answered = line.has_answered
        return twin

    def patient(self) -> "Connection":
        """Once the server has answered, it is waited for without end."""
        return self.until(lambda _: not self._line.has_answered)

    def close(self) -> None:
        self._line.close()

    def ask(
        self, kind: type[Answer], method: str, path: str, body: BaseModel | bytes | None = None, /, **query: Any
    ) -> Answer:
        try:
            return TypeAdapter(kind).validate_json(self.send(method, path, body, **query))
        except ValidationError as error:
            raise DtfError(
                f"{self.server} does not answer as dtf's server would ({explain(error.errors())})."
            ) from None

    def send(self, method: str, path: str, body: BaseModel | bytes | None = None, **query: Any) -> bytes:
        headers = {"Content-Type": "application/octet-stream" if isinstance(body, bytes) else "application/json"}
        content = body.model_dump_json() if isinstance(body, BaseModel) else body
        params = {name: value for name, value in query.items() if value is not None}
        line, since, pause_s = self._line, None, 0.1
        while True:
            try:
                response = line.client().request(method, API + path, content=content, params=params, headers=headers)
                response.stream = httpx.ByteStream(b"")  # Its cycle would keep both bodies until the next collection.
                if (trouble := self._judge(response)) is None:
                    if line.is_down:
                        log.info("The server answers again.")
                    line.has_answered, line.is_down = True, False
                    return response.content
            except httpx.RequestError as error:
                trouble = self._explain(error)
            since = since or time.monotonic()
            if self._gives_up(time.monotonic() - since):
                raise Unreachable(f"{self.server} does not answer ({trouble}). Check the address, and that it runs.")
            if not line.is_down and time.monotonic() - since > 1:
                line.is_down = True
                log.warning("%s does not answer (%s). Still trying.", self.server, trouble)
            time.sleep(pause_s * random.uniform(0.5, 1))
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    def pipe(self, method: str, path: str, body: BaseModel, write: Callable[[bytes], None]) -> None:
        """Pass an answer on as it comes, for as long as it does. It is asked for once."""
        options: dict[str, Any] = {"content": body.model_dump_json(), "headers": {"Content-Type": "application/json"}}
        with suppress(httpx.RequestError), self._line.client().stream(method, API + path, **options) as response:
            if not response.is_success:
                response.read()
                self._judge(response)
                return
            for chunk in response.iter_bytes():
                write(chunk)

    def _judge(self, response: httpx.Response) -> str | None:
        """What is wrong, if trying again may mend it."""
        if response.is_success:
            return None
        try:
            text = Problem.model_validate_json(response.content).error
        except ValidationError:  # A tunnel whose server is away may give any status.
            if response.status_code == 413:
                raise Refused(413, f"A proxy at {self.server} refuses large requests. Let it take 16 MiB.") from None
            return f"something else there says {response.status_code} {response.reason_phrase}"
        self._line.has_answered = True
        if response.status_code in _TRANSIENT:
            return text.rstrip(".")
        raise Refused(response.status_code, text)

    def _explain(self, error: httpx.RequestError) -> str:
        text = str(error).rstrip(".") or type(error).__name__
        if "CERTIFICATE_VERIFY_FAILED" in text:
            text = "its certificate is not the one that the token names, nor signed by an authority for that address"
            if not self._line.has_answered:
                raise Untrusted(f"{self.server} was not sent the token: {text}. Ask the pool's host for a new token.")
        elif "WRONG_VERSION_NUMBER" in text or "RECORD_LAYER_FAILURE" in text:
            text = "it does not speak TLS: try http://"
        elif isinstance(error, httpx.RemoteProtocolError | httpx.ReadError) and self._line.url.scheme == "http":
            text += "" if self._line.has_answered else "; it may want https://"
        return text


def connect(server: str | None, token: str | None, headers: Mapping[str, str] | None = None) -> Connection:
    found = {**read_dotenv(), **os.environ}
    if not (server := server or found.get("DTF_SERVER")):
        hint = " Rename .env.txt to that." * Path(".env.txt").exists()  # As Notepad saves it.
        raise UsageError(f"No server is named. Give --server URL, or set DTF_SERVER, in the environment or .env.{hint}")
    if not (token := token or found.get("DTF_TOKEN")):
        raise UsageError("No token is given. Give --room-token TOKEN, or set DTF_TOKEN, in the environment or in .env.")
    return Connection(server, token, headers)
