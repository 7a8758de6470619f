"""What a machine brings to the rendezvous, and how the coordinator gives each machine its ranks."""

import itertools
import secrets
import socket
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from dtf.cluster import network
from dtf.errors import DtfError, UsageError
from dtf.launch.messages import Admission, Hello, JobFields, JobStateFields, JoinRequest, Refusal, has_type
from dtf.rpc.connection import Connection
from dtf.rpc.listener import derive

PROTOCOL = 3


@dataclass(frozen=True)
class NodeInfo:
    """What a machine brings to the rendezvous. A rank without a supervisor comes as a machine of its own."""

    nodes: int
    node: int | None
    ranks: int
    timeout_s: float
    job_id: str | None = None
    has_gpus: bool = False
    #: In an elastic job, whose `nodes` is the most.
    fewest: int | None = None
    #: What error messages call a member.
    noun: str = "machine"
    #: Set in an elastic job, which another program's machine could else join at any time.
    program: str | None = None
    #: The hosts beyond `nodes` that a driver has started. Their numbers follow the others'.
    spares: int = 0

    def join_request(self) -> JoinRequest:
        """The machine's first message to the coordinator."""
        return JoinRequest(
            protocol=PROTOCOL,
            host=socket.gethostname(),
            ranks=self.ranks,
            nodes=self.nodes + self.spares,
            node=self.node,
            job_id=self.job_id,
            size=f"{self.fewest}:{self.nodes}" if self.fewest else self.nodes,
            program=self.program,
            gpus=self.has_gpus,
            equal_ranks=self.ranks if self.spares else None,
        )


@dataclass(frozen=True)
class RankAssignment:
    """The result of a rendezvous for one machine: its number, its ranks, and how to reach the others."""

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
    #: For the connections between the job's ranks. Each machine derives it, so it never travels.
    secret: str = field(repr=False)
    #: Each node's first rank. Only the coordinator knows more than the first.
    first_ranks: Sequence[int] = (0,)


@contextmanager
def held_port(port: int | None) -> Iterator[int]:
    """Reserve a port for rank 0 to listen on: `port`, or any free one."""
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
def single_node(member: NodeInfo, port: int | None, run_dir: Callable[[], str | None]) -> Iterator[RankAssignment]:
    """The assignment of a job's only machine."""
    with held_port(port) as held:
        job = JobFields(job_id=member.job_id or secrets.token_hex(8), run_dir=run_dir(), port=held)
        yield admit_all(member.join_request(), {}, job)


def why_incompatible(hello: Hello, first: Hello) -> str | None:
    """Why a machine cannot join the job of the coordinator, `first`. None if it can."""
    names = {"protocol": "dtf's protocol", "job_id": "--rdzv-id", "size": "--nnodes", "program": "the program"}
    for key, flag in names.items():
        if hello.get(key) != first.get(key):
            return f"{flag} is {hello.get(key)} on {hello['host']} but {first.get(key)} on {first['host']}"
    if hello.get("gpus") != first.get("gpus"):
        with_gpus, without = (hello, first) if hello.get("gpus") else (first, hello)
        fix = "Run `dtf doctor` there, or set TORCH_DEVICE=cpu"
        return f"{with_gpus['host']} has GPUs but {without['host']} has none. {fix}"
    if hello.get("equal_ranks") != first.get("equal_ranks"):
        counts = f"{hello['host']} would run {hello['ranks']} rank(s) but {first['host']} runs {first['ranks']}"
        return f"{counts}. With --spare-hosts all need as many. Run `dtf doctor` on both, or give -ppn"
    return None


def number_nodes(hellos: Sequence[Hello]) -> list[int]:
    """Each machine's number: its own --node-rank, or else the free ones in order of host name."""
    free = iter(sorted(set(range(len(hellos))) - {hello["node"] for hello in hellos}))
    numbers = [0] * len(hellos)
    for index, hello in sorted(enumerate(hellos), key=lambda pair: pair[1]["host"]):
        numbers[index] = next(free) if hello["node"] is None else hello["node"]
    return numbers


def keep_numbers(wanted: Sequence[int | None]) -> list[int]:
    """The numbers from 1 up for the machines besides the coordinator: each one's `wanted`, if the job has that.

    The others get the free numbers in order. A machine that keeps its number keeps its ranks, and so finds their
    snapshots in its own memory.
    """
    free, numbers = set(range(1, len(wanted) + 1)), {}
    for index, number in enumerate(wanted):
        if number is not None and number in free:
            numbers[index] = number
            free.remove(number)
    rest = iter(sorted(free))
    return [numbers.get(index) or next(rest) for index in range(len(wanted))]


def admit_all(
    first: Hello, others: Mapping[Connection, Hello], job: JobFields, state: JobStateFields | None = None
) -> RankAssignment:
    """On the coordinator: send the `others`, which are in order, their places in the job, and return its own."""
    hellos = [first, *others.values()]
    hosts = [hello["host"] for hello in hellos]
    starts = [0, *itertools.accumulate(hello["ranks"] for hello in hellos)]
    nodes, world_size, peers = len(hellos), starts[-1], dict(enumerate(others, 1))
    # Rank 0 listens on one address only: one that a remote machine has used, or loopback if there is none.
    used = [network.local_address(peer.socket) for peer in others if not _is_here(peer, others[peer]["host"])]
    address = min(used, key=network.is_loopback, default=network.LOOPBACK)
    for node, peer in peers.items():
        with suppress(OSError):  # The supervisor finds the connection closed.
            admission = Admission(
                job=job,
                node=node,
                nodes=nodes,
                first_rank=starts[node],
                world_size=world_size,
                hosts=hosts[:1],
                # A machine that came by this address keeps its own name for it, which may be that of a NAT gateway.
                master=None if network.local_address(peer.socket) == address else address,
                state=state,
            )
            peer.send(admission)
    secret = _rank_secret(peers[1], job["job_id"]) if peers else secrets.token_hex(32)
    return RankAssignment(
        0,
        nodes,
        0,
        world_size,
        hosts,
        master=address,
        address=address,
        peers=peers,
        secret=secret,
        first_ranks=starts[:-1],
        **job,
    )


def _is_here(peer: Connection, host: str) -> bool:
    """Containers may share a host name and not a network."""
    with suppress(OSError):
        theirs = network.peer_address(peer.socket)
        is_local = network.is_loopback(theirs) or theirs == network.local_address(peer.socket)
        return is_local and host == socket.gethostname()
    return False


def _rank_secret(peer: Connection, job_id: str) -> str:
    assert peer.secret is not None
    return derive(peer.secret, f"ranks of {job_id}")


def is_hello(message: Any) -> bool:
    """Whether a machine's first message is a valid `Hello`."""
    return has_type(message, Hello) and message["ranks"] > 0 and 0 <= (message["node"] or 0) < message["nodes"]


def refuse(peer: Connection, reason: str) -> None:
    """Turn a machine away."""
    with suppress(OSError):
        peer.send(Refusal(refused=reason))
    peer.close()


def accept_admission(answer: Admission | Refusal, peer: Connection) -> RankAssignment:
    """On the other machines: the place that the coordinator's answer gives, or its refusal as a DtfError."""
    if "refused" in answer:
        raise DtfError(answer["refused"])
    master = answer["master"] or network.peer_address(peer.socket)
    return RankAssignment(
        node=answer["node"],
        nodes=answer["nodes"],
        first_rank=answer["first_rank"],
        world_size=answer["world_size"],
        hosts=answer["hosts"],
        master=master,
        address=master if _is_here(peer, answer["hosts"][0]) else network.local_address(peer.socket),
        peers={0: peer},
        secret=_rank_secret(peer, answer["job"]["job_id"]),
        **answer["job"],
    )
