"""Discovery through Redis: `redis://[USER:PASSWORD@]HOST[:PORT]/JOB`, or `rediss://` for TLS.

All keys expire. `dtf:1:JOB:door` holds the coordinator's endpoint during the rendezvous, and `dtf:1:JOB:seen` says when
each machine was last waiting. Once the job has formed, both are gone. An elastic job keeps them to its end, and then
leaves its launch's name in `dtf:1:JOB:ended`.
"""

import json
import secrets
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from dtf.errors import DtfError, UsageError
from dtf.launch.rendezvous.discovery import DiscoveryBackend, SeenNode, open_listener
from dtf.launch.rendezvous.secret import SECRET, JobSecret, users_secret
from dtf.rpc.connection import Connection
from dtf.rpc.listener import Endpoint, Listener, connect_once

#: How long the endpoint of a coordinator that was killed stands in the way of the next.
LEASE_S = 6
#: The holder counts its lease as this much shorter, which is its time to kill its ranks.
_MARGIN_S = 1.0
_ENDED_S = 24 * 3600
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs")


@dataclass(frozen=True)
class RedisAddress:
    """A parsed --rendezvous URL. `options` are for `redis.Redis`."""

    #: Without the password, for messages.
    label: str
    job: str
    options: dict[str, Any]


def parse_url(url: str, env: Mapping[str, str]) -> RedisAddress:
    """Parse the value of --rendezvous, with the password from `env` if the URL has none."""
    wrong = UsageError(
        "--rendezvous takes redis://HOST:6379/JOB, or rediss:// for TLS. Put a password in DTF_REDIS_PASSWORD, "
        "or percent-encode it as in redis://:PASSWORD@HOST:6379/JOB."
    )
    try:
        parts = urlsplit(url.strip())
        port, query = parts.port or 6379, dict(parse_qsl(parts.query))
    except ValueError:
        raise wrong from None
    has_unescaped_password = parts.fragment or "@" in parts.path + parts.query
    if parts.scheme not in ("redis", "rediss") or not parts.hostname or has_unescaped_password:
        raise wrong
    tls, database = parts.scheme == "rediss", query.pop("db", "0")
    if not database.isdecimal() or not set(query) <= set(_TLS_OPTIONS if tls else ()):
        raise UsageError(f"After the ?, --rendezvous takes db=NUMBER, and with rediss:// {', '.join(_TLS_OPTIONS)}.")
    options = {
        "host": parts.hostname,
        "port": port,
        "username": unquote(parts.username or "") or None,
        "password": unquote(parts.password or "") or env.get("DTF_REDIS_PASSWORD") or None,
        "db": int(database),
        **({"ssl": True, "ssl_check_hostname": query.get("ssl_cert_reqs") != "none", **query} if tls else {}),
    }
    job = unquote(parts.path.strip("/")) or "default"
    return RedisAddress(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}/{job}", job, options)


class RedisDiscovery(DiscoveryBackend):
    """The first machine to set a key in Redis coordinates, for as long as it renews its lease on that key."""

    by_hand = is_shared = True

    def __init__(
        self,
        address: RedisAddress,
        env: Mapping[str, str],
        port: int | None,
        timeout_s: float,
        places: Sequence[Path] = (),
    ) -> None:
        try:
            import redis
            from redis.backoff import ConstantBackoff
            from redis.retry import Retry
        except ImportError:
            raise UsageError("--rendezvous needs the Redis client: pip install redis") from None
        self.advice = f"Start the same command on every machine, with --rendezvous {address.label}."
        self._label, self._env, self._port, self._timeout_s = address.label, env, port, timeout_s
        self._redis: Any = redis.Redis(
            **address.options,
            socket_timeout=5,
            socket_connect_timeout=5,
            retry=Retry(ConstantBackoff(0.5), 3),
            retry_on_error=[redis.ConnectionError, redis.TimeoutError],
        )
        prefix = f"dtf:1:{address.job}"
        self._coordinator_key, self._seen_key, self._ended_key = f"{prefix}:door", f"{prefix}:seen", f"{prefix}:ended"
        # Anyone can read a Redis that asks for no login, so the secret must then come another way.
        has_login = address.options["password"] or "ssl_certfile" in address.options
        self._secret = None if has_login and not users_secret(env) else JobSecret(address.job, places=places)
        self._entry: str | None = None
        self._since = self._held_until = 0.0
        self._posted: bytes | None = None
        self._closing = threading.Event()
        self._refresher = threading.Thread(target=self._keep_fresh, daemon=True)

    def claim(self, node: int | None) -> Listener | None:
        with self._explaining_errors():
            if not self._refresher.is_alive():
                self._entry = json.dumps([socket.gethostname(), node, secrets.token_hex(4)])
                self._since = self._refresh()
                self._refresher.start()
            if node or self._redis.exists(self._coordinator_key):
                return None
            with ExitStack() as stack:
                listener = stack.enter_context(closing(open_listener(self._env, self._port, self._secret)))
                endpoint = replace(listener.endpoint, secret="") if self._secret else listener.endpoint
                text, asked_at = json.dumps(asdict(endpoint)).encode(), time.monotonic()
                if not self._redis.set(self._coordinator_key, text, nx=True, ex=LEASE_S):
                    return None
                stack.pop_all()
            self._held_until, self._posted = asked_at + LEASE_S - _MARGIN_S, text
            return listener

    def is_held(self) -> bool:
        return time.monotonic() < self._held_until

    def resign(self) -> None:
        self._posted = None

    def post_end(self, launch: float) -> None:
        with suppress(DtfError), self._explaining_errors():
            self._redis.set(self._ended_key, repr(launch), ex=_ENDED_S)

    def has_ended(self, launch: float) -> bool:
        with self._explaining_errors():
            return bool(self._redis.get(self._ended_key) == repr(launch).encode())

    def read(self) -> Endpoint | None:
        with self._explaining_errors():
            text = self._redis.get(self._coordinator_key)
        return Endpoint(**json.loads(text)) if text else None

    def connect(self, endpoint: Endpoint, hello: Any, patience_s: float) -> Connection:
        if self._secret:
            return self._secret.connect(endpoint, hello, patience_s)
        if not endpoint.secret:
            raise UsageError(f"Machine 0 has {SECRET}, and {socket.gethostname()} does not. Give all the same value.")
        return connect_once(endpoint, hello, patience_s)

    def seen_nodes(self) -> list[SeenNode]:
        with suppress(DtfError), self._explaining_errors():
            entries = map(json.loads, self._redis.zrangebyscore(self._seen_key, self._since, "+inf"))
            return sorted(((host, node) for host, node, _ in entries), key=str)
        return []

    def close(self, *, gathered: bool) -> None:
        if self._secret:
            self._secret.close()
        if self._refresher.is_alive():
            self._closing.set()
            self._refresher.join()
            with suppress(DtfError), self._explaining_errors():
                if self._holds_lease():
                    keys = [self._coordinator_key, self._seen_key] if gathered else [self._coordinator_key]
                    self._redis.delete(*keys)
                if gathered:  # After a failure the entry stays, so that those who still wait know who came.
                    self._redis.zrem(self._seen_key, self._entry)
        self._redis.close()

    def _holds_lease(self) -> bool:
        return self._posted is not None and self._redis.get(self._coordinator_key) == self._posted

    def _refresh(self) -> float:
        seconds, microseconds = self._redis.time()  # The server's clock, as machines' clocks differ.
        now: float = seconds + microseconds / 1e6
        batch = self._redis.pipeline().zadd(self._seen_key, {self._entry: now})
        batch.expire(self._seen_key, int(self._timeout_s) + LEASE_S)
        batch.execute()
        return now

    def _renew(self, posted: bytes) -> None:
        def renew(transaction: Any) -> bool:
            is_ours = transaction.get(self._coordinator_key) in (posted, None)  # None if Redis has been restarted.
            transaction.multi()
            if is_ours:
                transaction.set(self._coordinator_key, posted, ex=LEASE_S)
            return is_ours

        asked_at = time.monotonic()
        is_ours = self._redis.transaction(renew, self._coordinator_key, value_from_callable=True)
        if posted is self._posted:  # Once it has run out, another may have held it meanwhile.
            self._held_until = asked_at + LEASE_S - _MARGIN_S if is_ours and self.is_held() else 0.0

    def _keep_fresh(self) -> None:
        while not self._closing.wait(LEASE_S / 6):
            with suppress(DtfError), self._explaining_errors():
                if posted := self._posted:
                    self._renew(posted)
                self._refresh()

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        import redis

        try:
            yield
        except (redis.RedisError, OSError) as error:
            text = str(error).rstrip(".")
            if isinstance(error, redis.AuthenticationError) or "AUTH" in text:
                fix = "Put the right password in DTF_REDIS_PASSWORD."
            elif "CERTIFICATE" in text:
                fix = "Use the name that its certificate has, and name its authority: ?ssl_ca_certs=FILE."
            elif isinstance(error, redis.ResponseError):
                fix = "Let this user read and write keys that begin with dtf:, and ask the time."
            else:
                fix = (
                    "Check that it runs, listens on that address, and that rediss:// is used if and only if it has TLS."
                )
            raise DtfError(f"Redis at {self._label} cannot be used: {text}. {fix}") from None
