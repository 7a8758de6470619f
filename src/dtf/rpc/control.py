"""The control plane: small decisions that all ranks take together, on the host.

Every rank keeps one socket to rank 0. In `gather_and_broadcast` each sends a value and the name of what it is doing,
rank 0 decides, and all get the answer. No device takes part, so this never drains a GPU's queue. And since every
collective of dtf's begins this way, ranks that are out of step get an error instead of a hang.
"""

import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from dtf.cluster import network
from dtf.cluster.hosts import list_some
from dtf.cluster.placement import whole_number
from dtf.errors import DiskFull, Diverged, DtfError, UsageError
from dtf.log import get_logger
from dtf.rpc.connection import Connection, allow_connections, frame
from dtf.rpc.listener import Endpoint, Listener, connect_with_retries

_WARN_AFTER_S = _CONNECT_S = 60.0
#: See `Connection.spin_s`.
_SPIN_S = 0.001
SAME_ORDER = "Every rank must reach the same collectives in the same order"
#: These errors keep their class on the other ranks, since the restart policy may look at any rank's failure.
_ERROR_TYPES: dict[str, type[DtfError]] = {kind.__name__: kind for kind in (UsageError, DiskFull, Diverged)}
_SITE = Path(__file__).parents[1]
_LIBRARY = tuple(str(path) for path in _SITE.iterdir() if path.name != "examples")


class _Request(NamedTuple):
    """A rank's part in `gather_and_broadcast`. Like the other two messages, it travels as a JSON list."""

    kind: str
    what: str
    #: `what`, with the line of the script that called it.
    where: str
    value: Any


class _Post(NamedTuple):
    """A value for rank 0 that gets no reply."""

    kind: str
    topic: str
    value: Any


class _Reply(NamedTuple):
    """Rank 0's answer. With an `error`, `value` is the name of the error's class."""

    error: str | None
    value: Any


class Control:
    """One rank's end of the control plane. `peers` are all other ranks on rank 0, and rank 0 on the others."""

    def __init__(self, rank: int, size: int, peers: dict[int, Connection], timeout_s: float) -> None:
        self.rank = rank
        self.size = size
        self._peers = peers
        self.timeout_s = timeout_s
        #: By rank, a `_Request` or `_Reply` that has been read and not yet used, with its bytes.
        self._received: dict[int, tuple[Any, bytes]] = {}
        self._last_seen: dict[int, str] = {}
        self._posts: defaultdict[str, list[tuple[int, Any]]] = defaultdict(list)
        self._unsent = b""
        for peer in peers.values():
            peer.limit, peer.spin_s = None, _SPIN_S
            # These carry tensors, which Gloo and NCCL send in the clear anyway. Nobody can get between two on loopback.
            peer.stop_encrypting(authenticate=not network.is_on_loopback(peer.socket))

    def gather_and_broadcast(self, what: str, value: Any = None, decide: Callable[[list[Any]], Any] = list) -> Any:
        """`decide(values)` runs on rank 0, with one JSON value from each rank; every rank gets its result.

        A DtfError or OSError that it raises is raised on every rank.
        """
        if self.size == 1:
            return decide([value])
        return self.gather_and_broadcast_bytes(what, value, b"", lambda values, _: (decide(values), b""))[0]

    def run_on_rank_0(self, what: str, action: Callable[[], Any]) -> Any:
        """Run `action` on rank 0 alone, and give every rank its JSON result or its error."""
        return self.gather_and_broadcast(what, None, lambda _: action())

    def require_same(self, what: str, state: str, rule: str) -> None:
        """Raise UsageError, citing `rule`, unless all ranks pass one `state`, which completes "rank 0 is ..."."""

        def compare(states: list[str]) -> None:
            if len(set(states)) > 1:
                raise UsageError(f"{rule}, but {describe_ranks(states)}.")

        self.gather_and_broadcast(what, state, compare)

    def gather_and_broadcast_bytes(
        self,
        what: str,
        value: Any,
        blob: bytes,
        decide: Callable[[list[Any], list[bytes]], tuple[Any, bytes]],
    ) -> tuple[Any, bytes]:
        """`gather_and_broadcast` with raw bytes beside the values, in both directions."""
        if self.size == 1:
            return decide([value], [blob])
        here = f"{what} at {_script_line()}"
        if self.rank != 0:
            self._send(frame(_Request("request", what, here, value), blob))
            # Rank 0 knows who is late, so it should be the one to run out of time.
            (error, answer), blob = self._await(0, here, self.timeout_s + 10)
            if error is not None:
                raise _ERROR_TYPES.get(answer, DtfError)(error)
            return answer, blob
        try:
            requests = [(_Request("request", what, here, value), blob)]
            requests += [self._await(rank, here, self.timeout_s) for rank in range(1, self.size)]
            messages, blobs = zip(*requests, strict=True)
            _, whats, wheres, values = zip(*messages, strict=True)
            if whats.count(what) < self.size:
                places = describe_ranks(f"in {where}" for where in wheres)
                raise DtfError(f"The ranks are out of step: {places}. {SAME_ORDER}.")
            answer, blob = decide(list(values), list(blobs))
        except (DtfError, OSError) as error:
            self._send(frame(_Reply(str(error), type(error).__name__)))
            raise
        self._send(frame(_Reply(None, answer), blob))
        return answer, blob

    def post(self, topic: str, value: Any, *, hold: bool = False) -> None:
        """Leave a JSON value for rank 0 without waiting. It is there by the end of the next gather.

        With `hold` it travels with the next message, which saves a system call on both sides.
        """
        if self.rank == 0:
            self._posts[topic].append((0, value))
        elif hold:
            self._unsent += frame(_Post("post", topic, value))
        else:
            self._send(frame(_Post("post", topic, value)))

    def collect(self, topic: str, *, look: bool = False) -> list[tuple[int, Any]]:
        """On rank 0, take the posts that have come, as (rank, value). `look` also checks the sockets."""
        for rank in self._peers if look else ():
            with suppress(OSError):
                self._read(rank, 0)
        return self._posts.pop(topic, [])

    def wait_for_ranks_to_exit(self, timeout_s: float, *, only_leavers: bool) -> None:
        """At exit: keep rank 0 alive until the other ranks have ended, or one of them waits for it.

        With `only_leavers` it waits only for those that have called this already.
        """
        if self.rank != 0:
            self.post("leaving", None)
            self._peers[0].socket.detach()  # The system closes it, when this process has really ended.
            return
        deadline = time.monotonic() + timeout_s
        for rank in [rank for rank, _ in self.collect("leaving", look=True)] if only_leavers else self._peers:
            with suppress(OSError):
                self._read(rank, max(0, deadline - time.monotonic()))
                return

    def close(self) -> None:
        # Not a shutdown: in a forked child, that would cut the parent's connection too.
        for peer in self._peers.values():
            peer.socket.close()

    def _send(self, framed: bytes) -> None:
        framed, self._unsent = self._unsent + framed, b""
        for peer in self._peers.values():
            with suppress(OSError):  # The next read reports it, along with whatever the peer said last.
                peer.write(framed)

    def _read(self, rank: int, timeout_s: float) -> None:
        while rank not in self._received:
            message, blob = self._peers[rank].receive(timeout_s)
            if self.rank == 0 and message[0] == "post":
                _, topic, value = message
                self._posts[topic].append((rank, value))
            else:
                self._received[rank] = message, blob

    def _await(self, rank: int, here: str, timeout_s: float) -> tuple[Any, bytes]:
        waited_s = 0.0
        while True:
            try:
                self._read(rank, min(_WARN_AFTER_S, timeout_s - waited_s))
            except TimeoutError:
                waited_s += min(_WARN_AFTER_S, timeout_s - waited_s)
                late = f"Rank {self.rank} has waited {waited_s:.0f} s for rank {rank} in {here}{self._seen_in(rank)}"
                if waited_s >= timeout_s:
                    raise DtfError(f"{late}. {SAME_ORDER}; if it is only slow, raise DTF_TIMEOUT.") from None
                if self.rank <= 1 and waited_s == _WARN_AFTER_S:
                    get_logger("dtf.wait", all_ranks=True).warning("%s.", late)
            except OSError:
                raise DtfError(
                    f"Rank {self.rank} lost contact with rank {rank}, which ended without reaching "
                    f"{here}{self._seen_in(rank)}. {SAME_ORDER}; if it failed, see its own error."
                ) from None
            else:
                message, blob = self._received.pop(rank)
                if self.rank == 0:
                    _, _, self._last_seen[rank], _ = message
                else:
                    self._last_seen[rank] = here
                return message, blob

    def _seen_in(self, rank: int) -> str:
        return f" (rank {rank} was last in {self._last_seen[rank]})" if rank in self._last_seen else ""


def patience_s() -> int:
    """How long a rank waits for the others."""
    return whole_number(os.environ, "DTF_TIMEOUT") or 1800


def describe_ranks(states: Iterable[str]) -> str:
    """One state for each rank, in order, as "rank 0 is A; ranks 1, 2 are B"."""
    ranks: defaultdict[str, list[str]] = defaultdict(list)
    for rank, state in enumerate(states):
        ranks[state].append(str(rank))
    parts = []
    for state, group in ranks.items():
        listed = list_some(group)
        parts.append(f"rank {listed} is {state}" if len(group) == 1 else f"ranks {listed} are {state}")
    return "; ".join(parts)


def _script_line() -> str:
    caller: FrameType | None = sys._getframe(2)
    if threading.current_thread() is not threading.main_thread():  # On a GPU, autograd has its own thread.
        caller = sys._current_frames().get(threading.main_thread().ident or 0)
    while caller is not None:
        file = caller.f_code.co_filename
        if not file.startswith(_LIBRARY) and not caller.f_globals.get("__name__", "").startswith("torch."):
            return f"{file}:{caller.f_lineno}"
        caller = caller.f_back
    return "an unknown line"


_current = Control(0, 1, {}, 0)
# A loader worker that held these sockets open would hide the death of its rank.
os.register_at_fork(after_in_child=lambda: _current.close())


def current() -> Control:
    """The job's control plane; before `dtf.init()`, that of a process on its own."""
    return _current


def host(listener: Listener, size: int, timeout_s: float) -> None:
    """On rank 0: accept the other ranks' connections, and set up the control plane."""
    allow_connections(size)
    peers: dict[int, Connection] = {}
    deadline = time.monotonic() + timeout_s
    while len(peers) < size - 1:
        peers.update(listener.arrivals(0.5))
        if len(peers) < size - 1 and time.monotonic() > deadline:
            raise DtfError(
                f"Rank(s) {list_some(sorted(set(range(1, size)) - set(peers)))} did not reach rank 0 on port "
                f"{listener.port}. Allow connections between the job's machines on all ports."
            )
    adopt(0, size, peers, timeout_s)


def adopt(rank: int, size: int, peers: dict[int, Connection], timeout_s: float) -> None:
    """Set up the control plane over connections that exist already."""
    global _current
    _current = Control(rank, size, peers, timeout_s)


def join(endpoint: Endpoint, rank: int, size: int, timeout_s: float) -> None:
    """On the other ranks: connect to rank 0, and set up the control plane."""
    try:
        rank_0 = connect_with_retries(endpoint, rank, min(timeout_s, _CONNECT_S))
    except OSError as error:
        raise unreachable(rank, str(endpoint), error) from None
    adopt(rank, size, {0: rank_0}, timeout_s)


def unreachable(rank: int, where: str, error: OSError) -> DtfError:
    """The error for a rank that cannot connect to rank 0."""
    return DtfError(
        f"Rank {rank} cannot reach rank 0 at {where} ({error}). Check that MASTER_ADDR is the "
        "machine of rank 0, and that its firewall lets the job's machines in on all ports."
    )
