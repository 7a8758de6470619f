"""What a machine brings to a job, and the place that it is given there."""

import itertools
import secrets
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from dtf.cluster import network
from dtf.errors import DtfError, UsageError
from dtf.launch.messages import HELLO, fits
from dtf.link.wire import Connection

PROTOCOL = 1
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


def is_hello(message: Any) -> bool:
    return fits(message, HELLO) and message["ranks"] > 0 and 0 <= (message["node"] or 0) < message["nodes"]


def refuse(peer: Connection, reason: str) -> None:
    with suppress(OSError):
        peer.send({"refused": reason})
    peer.close()


def take_seat(answer: dict[str, Any], peer: Connection) -> Seat:
    if "refused" in answer:
        raise DtfError(answer["refused"])
    if answer["hosts"][0] == socket.gethostname() and network.is_this_machine(answer["master"]):
        return Seat(**answer, address=answer["master"], peers={0: peer})
    answer = {**answer, "master": network.peer_address(peer.socket)}
    return Seat(**answer, address=network.local_address(peer.socket), peers={0: peer})
