"""How a job's machines find each other. Machine 0 coordinates; the others look it up on a board, and connect."""

import itertools
import secrets
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from dtf.cluster import network
from dtf.cluster.hosts import list_some
from dtf.errors import DtfError, UsageError
from dtf.launch.boards import SECRET, Board, Visitor
from dtf.launch.messages import HELLO, fits
from dtf.link.door import Door, WrongDoor, knock, retry
from dtf.link.wire import Connection, allow_connections
from dtf.log import get_logger

PROTOCOL = 1

log = get_logger()
Hello = dict[str, Any]


@dataclass(frozen=True)
class Member:
    """What a machine brings to the rendezvous. A rank without a supervisor comes as a machine of its own."""

    nodes: int
    node: int | None
    ranks: int
    timeout_s: float
    job_id: str | None = None
    has_gpus: bool = False
    #: In an elastic job, whose `nodes` is the most.
    fewest: int | None = None
    noun: str = "machine"
    #: In an elastic job, which one of the same name could else disturb at any time.
    program: str | None = None

    def hello(self) -> Hello:
        job = {"protocol": PROTOCOL, "job_id": self.job_id, "nodes": self.nodes, "program": self.program}
        job["size"] = f"{self.fewest}:{self.nodes}" if self.fewest else self.nodes
        return {**job, "host": socket.gethostname(), "node": self.node, "ranks": self.ranks, "gpus": self.has_gpus}


@dataclass(frozen=True)
class Seat:
    """A machine's place in the job."""

    node: int
    nodes: int
    first_rank: int
    world_size: int
    #: By node. Only the coordinator knows more than the first.
    hosts: list[str]
    job_id: str
    run_dir: str | None
    port: int
    #: The address at which this machine reaches machine 0.
    master: str
    #: The address by which this machine reaches the others.
    address: str
    #: By node: on the coordinator every other machine, and on those the coordinator.
    peers: dict[int, Connection]


@contextmanager
def held_port(port: int | None) -> Iterator[int]:
    """A port for rank 0."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            holder.bind(("127.0.0.1", port or 0))
        except OSError as error:
            raise UsageError(
                f"Port {port} cannot be used: {error.strerror}. Leave out --master-port, and dtf finds a free one."
            ) from None
        port = holder.getsockname()[1]
        # Linux lets rank 0 listen on a port that we hold, and gives it to no other launch meanwhile.
        if sys.platform != "linux":
            holder.close()
        yield port


@contextmanager
def alone(member: Member, port: int | None, run_dir: Callable[[], str | None]) -> Iterator[Seat]:
    """The seat of a job's only machine."""
    with held_port(port) as held:
        job = {"job_id": member.job_id or secrets.token_hex(8), "run_dir": run_dir(), "port": held}
        yield seat_all(member.hello(), {}, job)


@contextmanager
def rendezvous(member: Member, board: Board, run_dir: Callable[[], str | None] = lambda: None) -> Iterator[Seat]:
    """Wait for all machines. `run_dir` is called on the coordinator once they are there."""
    seat = None
    try:
        found = _find_job(member, board)
        seat = _coordinate(member, board, found, run_dir) if isinstance(found, Door) else _await_seat(member, found)
    finally:
        board.close(gathered=seat is not None)
    with ExitStack() as stack:
        for peer in seat.peers.values():
            stack.callback(peer.close)
        yield seat


def objection(hello: Hello, first: Hello) -> str | None:
    """Why a machine cannot join the job of the coordinator, `first`."""
    names = {"protocol": "dtf's protocol", "job_id": "--rdzv-id", "size": "--nnodes", "program": "the program"}
    for key, flag in names.items():
        if hello.get(key) != first[key]:
            return f"{flag} is {hello.get(key)} on {hello['host']} but {first[key]} on {first['host']}"
    if hello.get("gpus") != first["gpus"]:
        rich, poor = (hello, first) if hello.get("gpus") else (first, hello)
        return f"{rich['host']} has GPUs but {poor['host']} has none. Run `dtf doctor` there, or set TORCH_DEVICE=cpu"
    return None


def number(hellos: Sequence[Hello]) -> list[int]:
    """Each machine's number: its own --node-rank, or else the free ones in order of host name."""
    numbers = [hello["node"] for hello in hellos]
    free = sorted(set(range(len(hellos))) - set(numbers))
    unnumbered = sorted((hello["host"], index) for index, hello in enumerate(hellos) if hello["node"] is None)
    for (_, index), node in zip(unnumbered, free, strict=True):
        numbers[index] = node
    return numbers


def roll_call(member: Member, came: Sequence[Visitor]) -> str:
    """Who came and, if they all have numbers, who did not."""
    text = f"Only {len(came)} of {member.nodes} {member.noun}s came within {member.timeout_s:g} s: "
    text += list_some(host if node is None else f"{host} ({node})" for host, node in came)
    numbers = {node for _, node in came}
    missing = [] if None in numbers else [node for node in range(member.nodes) if node not in numbers]
    return f"{text}." + (
        f" Never came: {member.noun}{'s' * (len(missing) > 1)} {list_some(missing, 32)}." * bool(missing)
    )


def _find_job(member: Member, board: Board) -> Door | Connection:
    """This machine's door if it coordinates, and else its connection to the one that does."""
    invitation, announced = None, False

    def attempt(patience_s: float) -> Door | Connection:
        nonlocal invitation, announced
        if door := board.claim(member.node):
            return door
        invitation = board.read()
        if not announced and board.by_hand:
            log.info("Joining the job at %s.", invitation or "the rendezvous")
        announced = True
        if invitation is None:
            raise ConnectionError
        try:
            return knock(invitation, member.hello(), patience_s)
        except WrongDoor:
            if not board.has_one_door:
                raise
            raise DtfError(
                f"What answers at {invitation} is not a job that is gathering. That job is full, or has another "
                f"{SECRET}, or another program has the port: then give every machine another --master-port."
            ) from None

    try:
        return retry(attempt, member.timeout_s)
    except OSError as error:
        if invitation is None:
            raise DtfError(f"{roll_call(member, board.visitors())} {board.advice}") from None
        raise DtfError(
            f"Nothing answered at {invitation}, the address of {member.noun} 0, when {socket.gethostname()} called "
            f"for {member.timeout_s:g} s ({error}). {board.advice}"
        ) from None


def _coordinate(member: Member, board: Board, door: Door, run_dir: Callable[[], str | None]) -> Seat:
    first = {**member.hello(), "node": 0}
    if board.by_hand:
        log.info("Waiting on port %d for %d more machine(s).%s", door.port, member.nodes - 1, board.caution)
    with closing(door):  # Before the ranks start, so that rank 0 can have the port.
        guests = _gather(member, board, door, first)
    numbers = dict(zip(guests, number([first, *guests.values()])[1:], strict=True))
    job = {"job_id": member.job_id or secrets.token_hex(8), "run_dir": run_dir(), "port": door.port}
    return seat_all(first, {peer: guests[peer] for peer in sorted(guests, key=numbers.__getitem__)}, job)


def seat_all(
    first: Hello, others: dict[Connection, Hello], job: dict[str, Any], extras: dict[str, Any] | None = None
) -> Seat:
    """Tell the `others`, which are in order, their seats and the `extras`. Returns the coordinator's seat."""
    hellos = [first, *others.values()]
    hosts, starts = [it["host"] for it in hellos], [0, *itertools.accumulate(it["ranks"] for it in hellos)]
    job, peers = {**job, "nodes": len(hellos), "world_size": starts[-1]}, dict(enumerate(others, 1))
    # Members on this machine may have come by loopback, so the address is one that a member from afar has used.
    used = [(it["host"] == first["host"], network.local_address(peer.socket)) for peer, it in others.items()]
    address = min(used, key=lambda pair: (network.is_loopback(pair[1]), pair[0]), default=(True, "127.0.0.1"))[1]
    for node, peer in peers.items():
        with suppress(OSError):  # The supervisor finds the connection closed.
            seat = {"node": node, "first_rank": starts[node], "hosts": hosts[:1], "master": address, **job}
            peer.send({**seat, **(extras or {})})
    return Seat(node=0, first_rank=0, hosts=hosts, master=address, address=address, peers=peers, **job)


def _gather(member: Member, board: Board, door: Door, first: Hello) -> dict[Connection, Hello]:
    allow_connections(member.nodes)
    guests: dict[Connection, Hello] = {}
    holders: dict[int, Connection] = {}
    deadline = time.monotonic() + member.timeout_s

    def forget_the_departed() -> None:  # They may try again.
        for peer in [peer for peer in guests if peer.is_closed()]:
            holders.pop(guests.pop(peer)["node"], None)
            peer.close()

    while len(guests) < member.nodes - 1:
        for hello, peer in door.arrivals(0.2):
            if not is_hello(hello):
                peer.close()
                continue
            if hello["node"] in holders or len(guests) == member.nodes - 1:
                forget_the_departed()
            reason = objection(hello, first)
            if not reason and (hello["node"] == 0 or hello["node"] in holders):
                holder = guests[holders[hello["node"]]] if hello["node"] else first
                reason = f"{holder['host']} has --node-rank {hello['node']} already"
            if reason or len(guests) == member.nodes - 1:
                log.warning("Turned a machine away: %s.", reason or "the job is full")
                refuse(peer, f"{hello['host']} cannot join the job: {reason or 'it is full'}.")
                continue
            guests[peer] = hello
            if hello["node"] is not None:
                holders[hello["node"]] = peer
        if len(guests) == member.nodes - 1:
            forget_the_departed()
        elif time.monotonic() > deadline:
            came = [(hello["host"], hello["node"]) for hello in (first, *guests.values())]
            stuck = {host for host, _ in board.visitors()} - {host for host, _ in came}
            unheard = f" {list_some(sorted(stuck))} found the job, but left or could not connect." * bool(stuck)
            problem = f"{roll_call(member, came)}{unheard} {board.advice}"
            for peer in guests:
                refuse(peer, problem)
            raise DtfError(problem)
    return guests


def is_hello(message: Any) -> bool:
    return fits(message, HELLO) and message["ranks"] > 0 and 0 <= (message["node"] or 0) < message["nodes"]


def refuse(peer: Connection, reason: str) -> None:
    with suppress(OSError):
        peer.send({"refused": reason})
    peer.close()


def _await_seat(member: Member, peer: Connection) -> Seat:
    where = network.peer_address(peer.socket)
    try:
        answer, _ = peer.receive(member.timeout_s + 15)
    except OSError as error:
        raise DtfError(
            f"The {member.noun} at {where}, which was gathering the job, has stopped ({error}). See its own error."
        ) from None
    return take_seat(answer, peer)


def take_seat(answer: dict[str, Any], peer: Connection) -> Seat:
    if "refused" in answer:
        raise DtfError(answer["refused"])
    if answer["hosts"][0] == socket.gethostname() and network.is_this_machine(answer["master"]):
        return Seat(**answer, address=answer["master"], peers={0: peer})
    answer = {**answer, "master": network.peer_address(peer.socket)}
    return Seat(**answer, address=network.local_address(peer.socket), peers={0: peer})
