"""Where the members of a job look up its coordinator."""

import errno
import hashlib
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from dtf.cluster import network, pmi
from dtf.cluster.allocation import find_allocation, in_step
from dtf.cluster.hosts import expand
from dtf.cluster.mpi import has_mpi4py, mpi_world
from dtf.cluster.placement import Placement, launcher_process, size_of, whole_number
from dtf.errors import UsageError
from dtf.link.door import Door, Invitation

#: For jobs whose machines have no channel on which dtf could send them a secret of its own.
SECRET = "DTF_JOB_SECRET"
#: A guest may wait at each of them, and PMI carries little.
_MOST_ADDRESSES = 12

#: A host's name and its --node-rank.
Visitor = tuple[str, int | None]


class Board:
    #: What to do when members do not come.
    advice = "Check that the hosts' firewalls let each other in on all ports."
    #: Whether somebody starts each member, and wants to see that it is waiting.
    by_hand = False
    #: Whether another member can take the coordinator's place.
    is_shared = False
    #: Whether it is a mistake, and no reason to go on looking, if something else answers where the board points.
    has_one_door = False
    #: Whether all members are known to be running, so that even a short wait means trouble.
    is_prompt = False
    #: For whoever waits for the others.
    caution = ""

    def claim(self, node: int | None) -> Door | None:
        """A door, made known to the others, if this member is to coordinate. Asked until it has found a job."""
        raise NotImplementedError

    def read(self) -> Invitation | None:
        raise NotImplementedError

    def visitors(self) -> list[Visitor]:
        """Who has looked at the board, if it can tell."""
        return []

    def is_held(self) -> bool:
        """After a claim: whether it is certain that no other member has been given the board since."""
        return True

    def resign(self) -> None:
        """Give up a claim."""

    def post_end(self, launch: float) -> None:
        """For members that are cut off, and would else go on with the job when they are back."""

    def has_ended(self, launch: float) -> bool:
        return False

    def close(self, *, gathered: bool) -> None:
        """This member needs the board no longer."""


class FixedBoard(Board):
    """Every member knows the coordinator's host, and the ports that it will try."""

    def __init__(self, host: str, ports: Sequence[int], job: str = "", advice: str | None = None) -> None:
        """`job` tells it from others that may have one of its ports."""
        self.advice, self.by_hand, self.has_one_door = advice or self.advice, advice is not None, not job
        self._invitation = Invitation([host], ports, with_secret(job))
        if not os.environ.get(SECRET) and not network.is_loopback(host):
            self.caution = f" Any machine can join, unless all have one {SECRET}."
        self._tried = False

    def claim(self, node: int | None) -> Door | None:
        tried, self._tried = self._tried, True
        if tried or node or (node is None and not network.is_this_machine(self._invitation.addresses[0])):
            return None
        try:
            return Door(**asdict(self._invitation))
        except OSError as error:
            if node is None and error.errno == errno.EADDRINUSE:
                return None  # Another launcher on this machine came first.
            raise UsageError(
                f"Port {self._invitation.ports[0]} cannot be used on {socket.gethostname()}: {error.strerror}. "
                "Give every machine another --master-port, or MASTER_PORT."
            ) from None

    def read(self) -> Invitation:
        return self._invitation


class RelayBoard(Board):
    """Member 0 tells the others by `broadcast`, which takes its message or None, and returns its message."""

    is_prompt = True

    def __init__(self, broadcast: Callable[[Any], Any], env: Mapping[str, str], port: int | None = None) -> None:
        self._broadcast, self._env, self._port = broadcast, env, port
        self._invitation: Invitation | None = None
        if variable := network.choosing_variable(env):
            self.advice = (
                f"{variable} limits the job to {env[variable]}, which may not lead from host to host. Unset it or name "
                "another interface, and else check the firewalls."
            )

    def claim(self, node: int | None) -> Door | None:
        if node != 0:
            return None
        door = open_door(self._env, self._port)
        self._broadcast(asdict(door.invitation))
        return door

    def read(self) -> Invitation:
        if self._invitation is None:
            self._invitation = Invitation(**self._broadcast(None))
        return self._invitation


def with_secret(job: str) -> str:
    """A door's secret, from a job's name that others may know."""
    return job + os.fsencode(os.environ.get(SECRET, "")).hex()


def open_door(env: Mapping[str, str], port: int | None = None) -> Door:
    """A door whose invitation lists every address that this machine may use."""
    try:
        return Door(network.own_addresses(env)[:_MOST_ADDRESSES], [port or 0])
    except OSError as error:
        raise UsageError(
            f"Port {port} cannot be used on {socket.gethostname()}: {error.strerror}. Leave out --master-port."
        ) from None


def board_under(place: Placement, env: Mapping[str, str]) -> tuple[Board, int]:
    """For processes that another program has started: their board, and how many they are."""
    prefix = "PET_" if place.launcher == "kubeflow" and "PET_MASTER_ADDR" in env else ""
    host, port = env.get(f"{prefix}MASTER_ADDR"), whole_number(env, f"{prefix}MASTER_PORT")
    if place.launcher == "kubeflow":
        if not host:
            raise UsageError("PET_NNODES is set, but neither PET_MASTER_ADDR nor MASTER_ADDR. Set one of them.")
        return FixedBoard(host, [port or 29500]), size_of(place, env)
    if place.launcher == "torchrun":
        if not host or port is None:
            missing = "MASTER_PORT" if host else "MASTER_ADDR"
            raise UsageError(f"WORLD_SIZE is {place.size}, but {missing} is not set. Set it, or use `dtf launch`.")
        job, is_taken = f"{env.get('TORCHELASTIC_RUN_ID')} {port}", env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        return FixedBoard(host, _ports_of(job) if is_taken else [port], job), size_of(place, env)
    names = ["SLURM_JOB_ID", "SLURM_RESTART_COUNT", "PBS_JOBID", "PALS_APID", "PMIX_NAMESPACE"]
    job = " ".join(env.get(name, "") for name in names + ["SLURM_STEP_ID"] * (place.launcher == "srun"))
    if not host and place.size is not None and place.local_size == place.size:
        host, job = "127.0.0.1", f"{job} {'' if in_step(env) else launcher_process(place.launcher, env)}"
    elif not host and place.launcher == "srun" and env.get("SLURM_STEP_NODELIST"):
        host = expand(env["SLURM_STEP_NODELIST"])[0]
    elif not host and place.launcher == "mpich" and (descriptor := whole_number(env, "PMI_FD")) is not None:
        return RelayBoard(partial(pmi.broadcast, descriptor), env, port), size_of(place, env)
    elif (not host or place.size is None) and has_mpi4py():
        world = mpi_world(place)
        return RelayBoard(world.bcast, env, port), world.size
    elif not host:
        allocation = find_allocation(env)
        if allocation is None:
            raise UsageError(
                "Ranks that mpiexec started on several hosts need mpi4py to find each other: pip install mpi4py. "
                "Or export MASTER_ADDR, the host of rank 0, or use `dtf launch --launcher mpiexec`."
            )
        host = allocation.hosts[0].name
    return FixedBoard(host, [port] if port else _ports_of(job), job), size_of(place, env)


def _ports_of(job: str) -> list[int]:
    """A few ports that every member can work out, below those that the system hands out."""
    digest = hashlib.sha256(job.encode()).digest()
    return [15000 + int.from_bytes(digest[at : at + 4], "big") % 14000 for at in range(0, 16, 4)]
