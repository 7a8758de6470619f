"""The control plane: small decisions that all ranks take together, on the host.

In `gather_and_broadcast` each rank sends a value and the name of what it is doing, rank 0 decides, and all get the
answer. No device takes part, so this never drains a GPU's queue. And since every collective of dtf's begins this way,
ranks that are out of step get an error instead of a hang.

The messages travel along a tree of sockets (`tree.py`). A rank with children is a relay: it merges their messages with
its own, and sends its parent one. In a small job, all other ranks are children of rank 0.
"""

import json
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from dtf.cluster import network
from dtf.cluster.hosts import list_some
from dtf.cluster.placement import whole_number
from dtf.errors import DiskFull, Diverged, DtfError, UsageError
from dtf.log import get_logger
from dtf.rpc import relays, tree
from dtf.rpc.connection import Connection, allow_connections, frame
from dtf.rpc.listener import Endpoint, Listener, connect_with_retries, derive

_WARN_AFTER_S = _CONNECT_S = 60.0
#: How often a rank that waits checks whether its neighbours know for whom.
_NOTICE_EVERY_S = 5.0
_FAN_OUT = 8
#: See `Connection.spin_s`.
_SPIN_S = 0.001
SAME_ORDER = "Every rank must reach the same collectives in the same order"
#: These errors keep their class on the other ranks, since the restart policy may look at any rank's failure.
_ERROR_TYPES: dict[str, type[DtfError]] = {kind.__name__: kind for kind in (UsageError, DiskFull, Diverged)}
_SITE = Path(__file__).parents[1]
_LIBRARY = tuple(str(path) for path in _SITE.iterdir() if path.name != "examples")

#: A JSON value, and raw bytes that go with it.
_Payload = tuple[Any, bytes]
#: Some ranks, what they are doing, and the line of the script from which they do it.
_Place = tuple[tree.Ranges, str, str]


class _Request(NamedTuple):
    """A subtree's part in an exchange. Like the other messages, it travels as a JSON list."""

    kind: str
    #: The sender's own comes first.
    places: list[_Place]
    value: Any
    #: The posts that were held for it, by topic.
    posts: dict[str, list[Any]]


class _Posts(NamedTuple):
    """Values for rank 0 that get no reply, by topic."""

    kind: str
    posts: dict[str, list[Any]]
    #: A topic on which the sender's subtree has now posted everything.
    closed: str | None


class _Reply(NamedTuple):
    """Rank 0's answer."""

    kind: str
    value: Any


class _Error(NamedTuple):
    """Ends an exchange, in place of a request or a reply."""

    kind: str
    text: str
    class_name: str


class _Notice(NamedTuple):
    """The sender is held up by another rank, so it is not the one to blame."""

    kind: str
    #: That rank and where it was last seen, or None once it has come.
    late: tuple[int, str] | None


class Control:
    """One rank's end of the control plane. `peers` are all other ranks on rank 0, and rank 0 on the others."""

    def __init__(self, rank: int, size: int, peers: dict[int, Connection], timeout_s: float) -> None:
        self.rank = rank
        self.size = size
        self.timeout_s = timeout_s
        self._peers: dict[int, Connection] = {}
        self._add_peers(peers)
        #: Rank 0 has no parent, and never reads this.
        self._parent = 0
        self._children = sorted(peers) if rank == 0 else []
        #: By peer, a `_Request`, `_Reply` or `_Error` that has been read and not yet used, with its bytes.
        self._received: dict[int, _Payload] = {}
        self._last_seen: dict[int, str] = {}
        #: By peer, what its last `_Notice` said.
        self._held_up_by: dict[int, tuple[int, str] | None] = {}
        #: By topic, the posts that have yet to be sent to the parent, or on rank 0 to be collected.
        self._posts: defaultdict[str, list[Any]] = defaultdict(list)
        self._post_mergers: dict[str, Callable[[list[Any]], list[Any]]] = {}
        #: By topic, the children that have closed it.
        self._closed_by: defaultdict[str, set[int]] = defaultdict(set)
        self._leavers: set[int] = set()
        #: This rank's addresses on the job's network, with loopback last.
        self.addresses = sorted(
            {network.local_address(peer.socket) for peer in peers.values()}, key=network.is_loopback
        )
        self._secret = next((peer.secret for peer in peers.values()), None) or ""
        self._background: Control | None = None

    def form_tree(self, fan_out: int, *, close_unused: bool) -> None:
        """On all ranks together: go on as a tree, if rank 0 has more than `fan_out` children."""
        if self.size - 1 <= fan_out:
            return
        first, timeout_s = next(iter(self._peers.values())), min(self.timeout_s, _CONNECT_S)
        parents, peers = relays.connect_tree(self.rank, first, self.gather_and_broadcast, fan_out, timeout_s)
        self._add_peers(peers)
        self._parent = parents.get(self.rank, 0)
        self._children = sorted(child for child, parent in parents.items() if parent == self.rank)
        if close_unused:
            for rank in self._peers.keys() - set(self._neighbours()):
                self._peers.pop(rank).socket.close()

    def secret_for(self, purpose: str) -> str:
        """A secret that all ranks have, and that has never been sent."""
        return derive(self._secret, purpose)

    def for_background(self) -> "Control":
        """On all ranks together: a second control plane of the same shape, for one background thread at a time."""
        if self.size == 1:
            return self
        if self._background is None:
            secret, timeout_s = self.secret_for("background"), min(self.timeout_s, _CONNECT_S)
            upward = self._peers[self._parent] if self.rank else None
            parent = (self._parent, network.peer_address(upward.socket)) if upward else None
            children = {child: network.local_address(self._peers[child].socket) for child in self._children}
            peers = relays.connect_again(self.rank, parent, children, self.gather_and_broadcast, secret, timeout_s)
            self._background = Control(self.rank, self.size, peers, self.timeout_s)
            self._background._parent, self._background._children = self._parent, self._children
            for peer in peers.values():
                peer.spin_s = 0  # Training needs the core.
        return self._background

    def gather_and_broadcast(self, what: str, value: Any = None, decide: Callable[[list[Any]], Any] = list) -> Any:
        """`decide(values)` runs on rank 0, with one JSON value from each rank; every rank gets its result.

        A DtfError or OSError that it raises is raised on every rank.
        """
        if self.size == 1:
            return decide([value])
        return self.gather_and_broadcast_bytes(what, value, b"", lambda values, _: (decide(values), b""))[0]

    def reduce_and_broadcast(
        self, what: str, value: Any, merge: Callable[[list[Any]], Any], decide: Callable[[Any], Any]
    ) -> Any:
        """Give every rank `decide(merged)`, for values that differ between ranks and need not reach rank 0 one by one.

        `merge` makes one value out of several, which may be merged ones. It runs on relays too, and must not raise.
        """
        if self.size == 1:
            return decide(value)

        def merge_payloads(payloads: list[_Payload]) -> _Payload:
            return merge([value for value, _ in payloads]), b""

        return self._exchange(what, (value, b""), merge_payloads, lambda sent: (decide(merge_payloads(sent)[0]), b""))[
            0
        ]

    def run_on_rank_0(self, what: str, action: Callable[[], Any]) -> Any:
        """Run `action` on rank 0 alone, and give every rank its JSON result or its error."""
        return self.gather_and_broadcast(what, None, lambda _: action())

    def bytes_from_rank_0(self, what: str, make: Callable[[], bytes]) -> bytes:
        """Like `run_on_rank_0`, for a result of raw bytes."""
        return self.gather_and_broadcast_bytes(what, None, b"", lambda *_: (None, make()))[1]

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
        own = [(tree.only(self.rank), value, len(blob))], blob
        return self._exchange(what, own, _merge_equal, lambda sent: decide(*_by_rank(sent, self.size)))

    def open_topic(self, topic: str, merge: Callable[[list[Any]], list[Any]]) -> None:
        """If this rank is a relay, have it shorten the list of a topic's posts with `merge` before it sends them on."""
        self._post_mergers[topic] = merge

    def post(self, topic: str, value: Any, *, hold: bool = False) -> None:
        """Leave a JSON value for rank 0 without waiting. It is there by the end of the next gather.

        With `hold` it travels with the next message, which saves a system call on both sides.
        """
        self._posts[topic].append(value)
        if self.rank != 0 and not hold:
            self._look(self._children)
            self._send_posts()

    def collect(self, topic: str, *, look: bool = False) -> list[Any]:
        """On rank 0, take the posts that have come; on the others, none. `look` also checks the sockets."""
        if self.rank != 0:
            return []
        if look:
            self._look(self._children)
        return self._posts.pop(topic, [])

    def close_topic(self, topic: str, timeout_s: float) -> None:
        """After this rank's last post: pass on those of the ranks below, until they have closed the topic too.

        It is no collective, and waits for `timeout_s` at most.
        """
        deadline = time.monotonic() + timeout_s
        waiting_for = self._children
        while waiting_for := [child for child in waiting_for if self._may_still_post(child, topic)]:
            if time.monotonic() >= deadline:
                break
            if self._posts:
                self._send_posts()
            time.sleep(0.001)
        self._send_posts(closed=topic)
        self._closed_by.pop(topic, None)

    def wait_for_ranks_to_exit(self, timeout_s: float, *, only_leavers: bool) -> None:
        """At exit, after `adopt`: keep rank 0 alive until the other ranks have ended, or one of them waits for it.

        With `only_leavers` it waits only for those that have called this already.
        """
        if self.rank != 0:
            self._send([0], ["leaving"])
            self._peers[0].socket.detach()  # The system closes it, when this process has really ended.
            return
        deadline = time.monotonic() + timeout_s
        self._look(self._peers)
        # The children come first, since only they can tell that ranks are waiting for this one.
        for rank in dict.fromkeys([*self._children, *self._peers]):
            if rank in self._leavers or not only_leavers:
                with suppress(OSError):
                    self._read(rank, max(0, deadline - time.monotonic()))
                    if self._received[rank][0][0] == "request":
                        return

    def close(self) -> None:
        # Not a shutdown: in a forked child, that would cut the parent's connection too.
        for peer in self._peers.values():
            peer.socket.close()
        if self._background:
            self._background.close()

    def _add_peers(self, peers: dict[int, Connection]) -> None:
        for rank, peer in peers.items():
            peer.limit, peer.spin_s = None, _SPIN_S
            # These carry tensors, which Gloo and NCCL send in the clear anyway. Nobody can get between two on loopback.
            peer.stop_encrypting(authenticate=not network.is_on_loopback(peer.socket))
            self._peers[rank] = peer

    def _neighbours(self) -> list[int]:
        return self._children if self.rank == 0 else [self._parent, *self._children]

    def _exchange(
        self,
        what: str,
        own: _Payload,
        merge: Callable[[list[_Payload]], _Payload],
        decide: Callable[[list[_Payload]], _Payload],
    ) -> _Payload:
        """Up the tree and down again. A relay calls `merge`, and rank 0 `decide`, with its own and its children's."""
        line = _script_line()
        here, places, payloads = f"{what} at {line}", [(tree.only(self.rank), what, line)], [own]
        try:
            for child in self._children:
                (_, theirs, value, _), blob = self._await(child, here, self.timeout_s)
                self._last_seen[child] = " at ".join(theirs[0][1:])
                places += theirs
                payloads.append((value, blob))
        except DtfError as error:
            self._send(self._neighbours(), _Error("error", str(error), type(error).__name__))
            raise
        is_in_step = all(theirs == what for _, theirs, _ in places)
        try:
            if self.rank != 0:
                value, blob = merge(payloads) if self._children and is_in_step else own
                self._send([self._parent], _Request("request", _merge_places(places), value, self._take_posts()), blob)
                # A late rank's parent knows it best, so that should be the one to run out of time.
                (_, answer), blob = self._await(self._parent, here, self.timeout_s + 10)
                self._last_seen[self._parent] = here
            elif is_in_step:
                answer, blob = decide(payloads)
            else:
                states = {rank: f"in {name} at {at}" for ranks, name, at in places for rank in tree.members(ranks)}
                found = describe_ranks(states[rank] for rank in range(self.size))
                raise DtfError(f"The ranks are out of step: {found}. {SAME_ORDER}.")
        except (DtfError, OSError) as error:
            self._send(self._children, _Error("error", str(error), type(error).__name__))
            raise
        self._send(self._children, _Reply("reply", answer), blob)
        return answer, blob

    def _take_posts(self) -> dict[str, list[Any]]:
        posts, self._posts = self._posts, defaultdict(list)
        if not self._children:
            return posts
        return {topic: self._post_mergers.get(topic, list)(values) for topic, values in posts.items()}

    def _send_posts(self, closed: str | None = None) -> None:
        if self.rank != 0:
            self._send([self._parent], _Posts("posts", self._take_posts(), closed))

    def _may_still_post(self, child: int, topic: str) -> bool:
        """Read the child's posts. No more come once it has closed the topic, has ended, or waits for this rank."""
        try:
            self._read(child, 0)
        except OSError as error:
            return isinstance(error, TimeoutError) and child not in self._closed_by[topic]
        return False

    def _send(self, ranks: list[int], message: Any, blob: bytes = b"") -> None:
        framed = frame(message, blob) if ranks else b""
        for rank in ranks:
            with suppress(OSError):  # The next read reports it, along with whatever the peer said last.
                self._peers[rank].write(framed)

    def _look(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            with suppress(OSError):
                self._read(rank, 0)

    def _read(self, rank: int, timeout_s: float) -> None:
        """Read until the peer's next request, reply or error is in `_received`."""
        while rank not in self._received:
            message, blob = self._peers[rank].receive(timeout_s)
            match message:
                case ["request", _, _, posts]:
                    self._keep_posts(posts)
                    self._received[rank] = message, blob
                case ["posts", posts, closed]:
                    self._keep_posts(posts)
                    if closed is not None:
                        self._closed_by[closed].add(rank)
                case ["notice", late]:
                    self._held_up_by[rank] = late and tuple(late)
                case ["leaving"]:
                    self._leavers.add(rank)
                case _:
                    self._received[rank] = message, blob

    def _keep_posts(self, posts: dict[str, list[Any]]) -> None:
        for topic, values in posts.items():
            self._posts[topic] += values

    def _await(self, rank: int, here: str, timeout_s: float) -> _Payload:
        """A neighbour's request or reply. In a long wait, the other neighbours learn which rank is late."""
        waited_s, told, has_warned = 0.0, None, False
        while rank not in self._received:
            # Short enough for a notice to cross the tree before any rank's time is up.
            pause_s = min(_NOTICE_EVERY_S, self.timeout_s / 20)
            try:
                self._read(rank, pause_s)
            except TimeoutError:
                waited_s += pause_s
                late = self._held_up_by.get(rank) or (rank, self._seen_in(rank))
                text = f"Rank {self.rank} has waited {waited_s:.0f} s for rank {late[0]} in {here}{late[1]}"
                if waited_s >= timeout_s:
                    raise DtfError(f"{text}. {SAME_ORDER}; if it is only slow, raise DTF_TIMEOUT.") from None
                if self.rank <= 1 and waited_s >= _WARN_AFTER_S and not has_warned:
                    has_warned = True
                    get_logger("dtf.wait", all_ranks=True).warning("%s.", text)
                if late != told:
                    told = late
                    self._notify_all_but(rank, late)
            except OSError:
                raise DtfError(
                    f"Rank {self.rank} lost contact with rank {rank}, which ended without reaching "
                    f"{here}{self._seen_in(rank)}. {SAME_ORDER}; if it failed, see its own error."
                ) from None
        if told:
            self._notify_all_but(rank, None)
        message, blob = self._received.pop(rank)
        if message[0] == "error":
            error = _Error(*message)
            raise _ERROR_TYPES.get(error.class_name, DtfError)(error.text)
        return message, blob

    def _notify_all_but(self, rank: int, late: tuple[int, str] | None) -> None:
        self._send([other for other in self._neighbours() if other != rank], _Notice("notice", late))

    def _seen_in(self, rank: int) -> str:
        return f" (rank {rank} was last in {self._last_seen[rank]})" if rank in self._last_seen else ""


def _merge_places(places: list[_Place]) -> list[_Place]:
    if len(places) == 1:
        return places
    sets: defaultdict[tuple[str, str], list[tree.Ranges]] = defaultdict(list)
    for ranks, what, line in places:
        sets[what, line].append(ranks)
    return [(tree.union(found), what, line) for (what, line), found in sets.items()]


def _unpack(payloads: list[_Payload]) -> Iterator[tuple[tree.Ranges, Any, bytes]]:
    """The payload of a gather lists (ranks, their value, their count of bytes), and has those bytes in that order."""
    for groups, blobs in payloads:
        start = 0
        for ranks, value, length in groups:
            yield ranks, value, blobs[start : start + length]
            start += length


def _merge_equal(payloads: list[_Payload]) -> _Payload:
    """One payload of a gather, in which each distinct value stands once."""
    groups: dict[tuple[str, bytes], tuple[Any, list[tree.Ranges]]] = {}
    for ranks, value, blob in _unpack(payloads):
        # By their text, since Python takes 1, 1.0 and True for equal.
        groups.setdefault((json.dumps(value), blob), (value, []))[1].append(ranks)
    merged = [(tree.union(sets), value, len(blob)) for (_, blob), (value, sets) in groups.items()]
    return merged, b"".join(blob for _, blob in groups)


def _by_rank(payloads: list[_Payload], size: int) -> tuple[list[Any], list[bytes]]:
    """Each rank's value and bytes. No two share a list or a dict, which `decide` might change."""
    values: list[Any] = [None] * size
    blobs = [b""] * size
    for ranks, value, blob in _unpack(payloads):
        first, *others = tree.members(ranks)
        values[first], blobs[first] = value, blob
        text = json.dumps(value) if others and isinstance(value, list | dict) else None
        for rank in others:
            values[rank], blobs[rank] = value if text is None else json.loads(text), blob
    return values, blobs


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
    _start(0, size, peers, timeout_s, close_unused=True)


def adopt(rank: int, size: int, peers: dict[int, Connection], timeout_s: float) -> None:
    """Set up the control plane over connections that exist already. All stay open, for `wait_for_ranks_to_exit`."""
    _start(rank, size, peers, timeout_s, close_unused=False)


def _start(rank: int, size: int, peers: dict[int, Connection], timeout_s: float, *, close_unused: bool) -> None:
    global _current
    _current = Control(rank, size, peers, timeout_s)
    # Machines may have different settings, and all ranks must build the same tree.
    fan_out = _current.run_on_rank_0(relays.START, lambda: whole_number(os.environ, relays.FAN_OUT) or _FAN_OUT)
    _current.form_tree(fan_out, close_unused=close_unused)


def join(endpoint: Endpoint, rank: int, size: int, timeout_s: float) -> None:
    """On the other ranks: connect to rank 0, and set up the control plane."""
    try:
        rank_0 = connect_with_retries(endpoint, rank, min(timeout_s, _CONNECT_S))
    except OSError as error:
        raise unreachable(rank, str(endpoint), error) from None
    _start(rank, size, {0: rank_0}, timeout_s, close_unused=True)


def unreachable(rank: int, where: str, error: OSError) -> DtfError:
    """The error for a rank that cannot connect to rank 0."""
    return DtfError(
        f"Rank {rank} cannot reach rank 0 at {where} ({error}). Check that MASTER_ADDR is the "
        "machine of rank 0, and that its firewall lets the job's machines in on all ports."
    )
