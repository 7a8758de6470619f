"""The checks that every request passes before its body is read: its token, its role, its rate and its size."""

import hashlib
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass
from typing import Annotated, Any

import anyio
from fastapi import APIRouter, Depends, Header, Request, Response, Security
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from starlette.requests import ClientDisconnect

from dtf.dashboard.protocol import Role
from dtf.pool.protocol.base import MESSAGE_BYTES, WORKER_HEADER, Id
from dtf.pool.server import accounts
from dtf.pool.server.dispatch import Dispatcher
from dtf.pool.server.state import ServerState
from dtf.pool.server.tables import Token
from dtf.rpc.http_messages import API, Problem
from dtf.rpc.http_server import ApiError

#: Requests a second, and in a burst: of one token, and of one address with no valid token.
MEMBER_RATE, ANONYMOUS_RATE = (500, 2000), (5, 50)
_BODY_PAUSE_S = 60
_TOKEN_FOR = {
    "admin": "an admin token, such as the one in admin-token in the server's data directory",
    "lender": "a lender token, which begins with dtf_lender_",
    "submitter": "a submitter token, which begins with dtf_submitter_",
}


class RateLimiter:
    """A token-bucket rate limiter. Each key's bucket is stored as the time at which it will be full again."""

    def __init__(self, per_s: float, burst: int) -> None:
        self._per_s, self._burst = per_s, burst
        self._full_at: dict[str, float] = {}

    def spend(self, key: str, now: float) -> None:
        """Count one request of `key`, or raise a 429."""
        full_at = max(self._full_at.pop(key, now), now)
        is_empty = full_at - now > (self._burst - 1) / self._per_s
        self._full_at[key] = full_at + (0 if is_empty else 1 / self._per_s)
        if len(self._full_at) > 10_000:
            del self._full_at[next(iter(self._full_at))]
        if is_empty:
            raise ApiError(429, f"Too many requests: the limit is {self._per_s:g} a second.", {"Retry-After": "1"})


@dataclass(frozen=True)
class Caller:
    """An authenticated request, with the server that it was made to."""

    server: ServerState
    request: Request
    token: Token

    @property
    def room(self) -> Dispatcher:
        """The room of the caller's token. An admin's token has none."""
        assert self.token.room_id is not None
        if self.token.room_id not in self.server.rooms:  # It was deleted during this request.
            self.check_again()
        return self.server.rooms[self.token.room_id]

    def check_again(self) -> None:
        """Raise a 401 if the token has expired, or was revoked or rotated, since the request began."""
        accounts.identify(self.server, self.request.headers["Authorization"])

    async def wait(self, topic: str, until: float) -> bool:
        """Wait for a notification on `topic`, until that monotonic time. Returns whether one came."""
        if (left_s := until - time.monotonic()) <= 0 or self.server.is_closing:
            return False
        expires_in_s = (self.token.expires_at or 1e18) - time.time()
        was_notified = await self.room.notifier.wait(topic, min(left_s, expires_in_s + 0.01))
        self.check_again()
        return was_notified

    async def body(self, limit: int) -> AsyncIterator[bytes]:
        """Stream the request's body, up to `limit` bytes and for as long as the token stays valid."""
        pieces, size, checked_at = self.request.stream(), 0, time.monotonic()
        try:
            while (piece := await _next_in_time(pieces)) is not None:
                if (size := size + len(piece)) > limit:
                    raise _too_large(limit)
                if time.monotonic() - checked_at > 0.25:
                    checked_at = time.monotonic()
                    self.check_again()
                yield piece
        except (ClientDisconnect, TimeoutError):
            raise ApiError(408, "The request's body stopped coming.") from None


async def _next_in_time(pieces: AsyncIterator[bytes]) -> bytes | None:
    with anyio.fail_after(_BODY_PAUSE_S):
        return await anext(pieces, None)


async def _caller(request: Request) -> Caller:
    return Caller(request.app.state.server, request, request.state.token)


def worker_id_of(token: Token, key: str) -> str:
    """The public id of the worker that has this token and this secret key."""
    return hashlib.sha256(f"{token.hash} {key}".encode()).hexdigest()[:16]


async def _worker_id(request: Request, key: Annotated[Id, Header(alias=WORKER_HEADER)]) -> str:
    return worker_id_of(request.state.token, key)


CurrentCaller = Annotated[Caller, Depends(_caller)]
WorkerId = Annotated[str, Depends(_worker_id)]


def router_for(*roles: Role, streams_bytes: int | None = None) -> APIRouter:
    """A router that admits only `roles`. With `streams_bytes`, its routes stream their bodies, up to that size."""
    limit = streams_bytes or MESSAGE_BYTES

    class CheckedRoute(APIRoute):
        """A route that checks the caller's token and the body's size before FastAPI parses the body."""

        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle = super().get_route_handler()

            async def check_and_handle(request: Request) -> Response:
                request.state.token = _authorize(request, roles, limit)  # Not a Caller, which would make a cycle.
                if streams_bytes is None and self.body_field:
                    request._body = b"".join([piece async for piece in (await _caller(request)).body(limit)])
                return await handle(request)

            return check_and_handle

    return APIRouter(
        prefix=API,
        tags=[" or ".join(roles)],
        route_class=CheckedRoute,
        dependencies=[Security(HTTPBearer(auto_error=False))],  # For the OpenAPI document.
        responses={status: {"model": Problem} for status in ("4XX", 422, "5XX")},
    )


def _authorize(request: Request, roles: tuple[Role, ...], limit: int) -> Token:
    state, now = request.app.state, time.monotonic()
    try:
        token = accounts.identify(state.server, request.headers.get("Authorization", ""))
    except ApiError:
        # Only failures count, or one client with no token would lock out all who come through the same tunnel.
        state.anonymous_limiter.spend(request.client.host if request.client else "", now)
        raise
    state.member_limiter.spend(token.id, now)
    if token.role not in roles:
        needed = " or ".join(_TOKEN_FOR[role] for role in roles)
        raise ApiError(403, f"This needs {needed}. The token that was given is for the {token.role} role.")
    if int(request.headers.get("Content-Length", 0)) > limit:
        raise _too_large(limit)
    return token


def _too_large(limit: int) -> ApiError:
    return ApiError(413, f"The request's body is larger than the {limit >> 20} MiB that this route takes.")
