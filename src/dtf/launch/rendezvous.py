"""How a job's machines find each other. Machine 0 coordinates; the others connect to it."""

import errno
import queue
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from dtf.cluster import network
from dtf.errors import DtfError, UsageError
from dtf.launch.plan import DEFAULT_PORT, Plan
from dtf.link.wire import Connection, allow_connections
from dtf.log import get_logger

PROTOCOL = 1

log = get_logger()
Hello = dict[str, Any]


@dataclass(frozen=True)
class Seat:
    """A machine's place in the job."""

    node: int
    first_rank: int
    world_size: int
    hosts: list[str]
    job_id: str
    run_dir: str | None
    port: int
    #: The address by which this machine reaches the others.
    address: str
    #: By node: on the coordinator every other machine, and on those the coordinator.
    peers: dict[int, Connection]


@contextmanager
def rendezvous(plan: Plan, choose_run_dir: Callable[[], str | None]) -> Iterator[Seat]:
    """Wait for all machines. `choose_run_dir` is called on the coordinator once they are there."""
    with ExitStack() as stack:
        job_id = plan.job_id or secrets.token_hex(8)
        if plan.nodes == 1:
            port = stack.enter_context(_reserved_port(plan.master_port or 0))
            hosts = [socket.gethostname()]
            yield Seat(0, 0, plan.ranks, hosts, job_id, choose_run_dir(), port, "127.0.0.1", {})
            return
        port = plan.master_port or DEFAULT_PORT
        if listener := _try_to_coordinate(plan, port):
            with listener:  # Closed before the ranks start, so that rank 0 can have the port.
                members = _gather(plan, listener)
            seat = _seat_everyone(plan, members, job_id, choose_run_dir(), port)
        else:
            seat = _join(plan, port)
        for peer in seat.peers.values():
            stack.callback(peer.close)
            network.keep_alive(peer.socket)
        yield seat


def objection(hello: Hello, present: Sequence[Hello]) -> str | None:
    """Why a machine cannot join those already present, the coordinator first among them."""
    for key, flag in (("protocol", "dtf's protocol"), ("job_id", "--rdzv-id"), ("nodes", "--nnodes")):
        if hello[key] != present[0][key]:
            return f"{flag} is {hello[key]} on {hello['host']} but {present[0][key]} on {present[0]['host']}"
    for other in present:
        if hello["node"] is not None and hello["node"] == other["node"]:
            return f"{other['host']} has --node-rank {hello['node']} already"
    return None


def number(hellos: Sequence[Hello]) -> list[int]:
    """Each machine's number: its own --node-rank, or else the free ones in order of host name."""
    numbers = [hello["node"] for hello in hellos]
    free = sorted(set(range(len(hellos))) - set(numbers))
    unnumbered = sorted((hello["host"], index) for index, hello in enumerate(hellos) if hello["node"] is None)
    for (_, index), node in zip(unnumbered, free, strict=True):
        numbers[index] = node
    return numbers


def _hello(plan: Plan, node: int | None) -> Hello:
    job = {"protocol": PROTOCOL, "job_id": plan.job_id, "nodes": plan.nodes}
    return {**job, "host": socket.gethostname(), "node": node, "ranks": plan.ranks}


@contextmanager
def _reserved_port(port: int) -> Iterator[int]:
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            holder.bind(("127.0.0.1", port))
        except OSError as error:
            raise UsageError(
                f"Port {port} cannot be used: {error.strerror}. Leave out --master-port, and dtf finds a free one."
            ) from None
        port = holder.getsockname()[1]
        # Linux lets rank 0 listen on a port that we hold, and gives it to no other launch meanwhile.
        if sys.platform != "linux":
            holder.close()
        yield port


def _try_to_coordinate(plan: Plan, port: int) -> socket.socket | None:
    if plan.node_rank or (plan.node_rank is None and not network.is_this_machine(plan.master_addr)):
        return None
    try:
        return network.listen(plan.master_addr, port)
    except OSError as error:
        if plan.node_rank is None and error.errno == errno.EADDRINUSE:
            return None  # Another launcher on this machine came first.
        raise UsageError(
            f"Port {port} cannot be used: {error.strerror}. Give every machine another --master-port."
        ) from None


def _gather(plan: Plan, listener: socket.socket) -> list[tuple[Hello, Connection]]:
    log.info("Waiting on port %d for %d more machine(s).", listener.getsockname()[1], plan.nodes - 1)
    allow_connections(plan.nodes)
    arrivals: queue.SimpleQueue[tuple[Hello, Connection]] = queue.SimpleQueue()
    members: list[tuple[Hello, Connection]] = []
    deadline = time.monotonic() + plan.join_timeout_s
    listener.settimeout(0.02)
    while len(members) < plan.nodes - 1:
        if arrivals.empty():
            with suppress(TimeoutError):
                threading.Thread(target=_greet, args=(listener.accept()[0], arrivals), daemon=True).start()
        else:
            hello, peer = arrivals.get()
            members = [member for member in members if not member[1].is_closed()]  # They may try again.
            if reason := objection(hello, [_hello(plan, 0), *(other for other, _ in members)]):
                log.warning("Turned a machine away: %s.", reason)
                _refuse(peer, f"This machine cannot join the job: {reason}.")
            else:
                members.append((hello, peer))
        if time.monotonic() > deadline:
            came = ", ".join([socket.gethostname(), *(hello["host"] for hello, _ in members)])
            problem = (
                f"Only {len(members) + 1} of {plan.nodes} machines came within {plan.join_timeout_s:g} s: {came}. "
                "Start the same command on the others, and check that they can reach --master-addr."
            )
            for _, peer in members:
                _refuse(peer, problem)
            raise DtfError(problem)
    return members


def _greet(sock: socket.socket, arrivals: "queue.SimpleQueue[tuple[Hello, Connection]]") -> None:
    peer = Connection(sock)
    with suppress(OSError):
        hello, _ = peer.receive(10)
        match hello:
            case {
                "protocol": _,
                "job_id": _,
                "host": str(),
                "ranks": int(),
                "nodes": int(nodes),
                "node": node,
            } if node is None or node in range(nodes):
                arrivals.put((hello, peer))
                return
    peer.close()


def _refuse(peer: Connection, reason: str) -> None:
    with suppress(OSError):
        peer.send({"refused": reason})
    peer.close()


def _seat_everyone(
    plan: Plan, members: list[tuple[Hello, Connection]], job_id: str, run_dir: str | None, port: int
) -> Seat:
    hellos = [_hello(plan, 0), *(hello for hello, _ in members)]
    numbers = number(hellos)
    ordered = [hellos[index] for index in sorted(range(len(hellos)), key=numbers.__getitem__)]
    ranks, hosts = [hello["ranks"] for hello in ordered], [hello["host"] for hello in ordered]
    job = {"world_size": sum(ranks), "hosts": hosts, "job_id": job_id, "run_dir": run_dir, "port": port}
    peers = dict(zip(numbers[1:], (peer for _, peer in members), strict=True))
    for node, peer in peers.items():
        with suppress(OSError):  # The supervisor finds the connection closed, and fails the job.
            peer.send({"node": node, "first_rank": sum(ranks[:node]), **job})
    address = min((network.local_address(peer.socket) for peer in peers.values()), key=network.is_loopback)
    return Seat(0, 0, sum(ranks), hosts, job_id, run_dir, port, address, peers)


def _join(plan: Plan, port: int) -> Seat:
    where = f"{plan.master_addr}:{port}"
    log.info("Joining the job at %s.", where)
    try:
        peer = Connection(network.connect(plan.master_addr, port, plan.join_timeout_s))
    except OSError as error:
        raise DtfError(
            f"Nothing answered at {where} within {plan.join_timeout_s:g} s ({error}). Start the same command on "
            "that machine (with --node-rank 0 if the address is not its own), and check its firewall."
        ) from None
    try:
        peer.send(_hello(plan, plan.node_rank))
        answer, _ = peer.receive(plan.join_timeout_s + 5)
        if "refused" in answer:
            raise DtfError(answer["refused"])
        return Seat(**answer, address=network.local_address(peer.socket), peers={0: peer})
    except (OSError, TypeError) as error:
        raise DtfError(
            f"The launcher at {where} did not let this machine in ({error}). It has stopped, or its job is "
            "full, or another program has that port: then give every machine another --master-port."
        ) from None
