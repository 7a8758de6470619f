"""How a job's machines find each other. Machine 0 coordinates; the others look it up on a board, and connect."""

import math
import secrets
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

from dtf.cluster import network
from dtf.cluster.hosts import list_some
from dtf.errors import DtfError
from dtf.launch.boards import SECRET, Board, Visitor
from dtf.launch.seats import (
    Hello,
    Member,
    Seat,
    is_hello,
    number,
    objection,
    refuse,
    seat_all,
    take_seat,
)
from dtf.link.door import Door, WrongDoor, knock, retry
from dtf.link.wire import Connection, allow_connections
from dtf.log import get_logger

_PROMPT_S = 10

log = get_logger()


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


def _gather(member: Member, board: Board, door: Door, first: Hello) -> dict[Connection, Hello]:
    allow_connections(member.nodes)
    guests: dict[Connection, Hello] = {}
    holders: dict[int, Connection] = {}
    deadline = time.monotonic() + member.timeout_s
    warn_at = time.monotonic() + _PROMPT_S if board.is_prompt else math.inf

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
        elif time.monotonic() > warn_at:
            warn_at, late = math.inf, member.nodes - 1 - len(guests)
            log.warning("Still waiting for %d %s(s) to connect. %s", late, member.noun, board.advice)
    return guests


def _await_seat(member: Member, peer: Connection) -> Seat:
    where = network.peer_address(peer.socket)
    try:
        answer, _ = peer.receive(member.timeout_s + 15)
    except OSError as error:
        raise DtfError(
            f"The {member.noun} at {where}, which was gathering the job, has stopped ({error}). See its own error."
        ) from None
    return take_seat(answer, peer)
