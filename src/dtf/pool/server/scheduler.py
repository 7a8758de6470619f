"""Which waiting jobs start, where, and why the others wait. Pure: the room's state comes as arguments.

A job that was interrupted has had its turn, and goes first. After that, submitters take turns: next is the one who
holds the fewest devices, and among those the one served longest ago.
The first job that has to wait for several devices keeps those that come free, and its place, until it has them all.
"""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, field, replace

from dtf.pool.protocol.base import MOST_ISLANDS, Kind
from dtf.pool.protocol.jobs import Needs
from dtf.pool.protocol.workers import Build, Device
from dtf.units import format_size

#: A token's id, and the name of one of its users.
Submitter = tuple[str, str]
#: A worker's id, and that of one of its devices.
DeviceKey = tuple[str, str]
#: The ids of a job's devices, by worker. The first worker runs rank 0.
Allocation = dict[str, list[str]]


@dataclass(frozen=True)
class Machine:
    """A worker, as the scheduler sees it."""

    id: str
    kind: Kind
    build: Build
    devices: Sequence[Device]
    #: The ids of the devices that jobs hold.
    held: frozenset[str] = frozenset()
    #: The machines that it reaches and that reach it.
    neighbours: frozenset[str] = frozenset()
    disk: int = 1 << 53
    installs: bool = True


@dataclass(frozen=True)
class JobRequest:
    """A waiting job, as the scheduler sees it."""

    id: str
    submitter: Submitter
    needs: Needs
    #: The disk that its files need, and whether it has a requirements.txt.
    bytes: int = 0
    installs: bool = False
    #: The ids of the workers that it must not get.
    avoids: frozenset[str] = frozenset()
    was_interrupted: bool = False


@dataclass
class FairShare:
    """What decides whose job is next: the devices that each submitter holds, and when each last got any."""

    held: Counter[Submitter] = field(default_factory=Counter)
    served: dict[Submitter, float] = field(default_factory=dict)
    #: The job for which devices are being kept.
    first: str | None = None


@dataclass
class Plan:
    """The scheduler's decision, by job id: which jobs start and on which devices, and why the others wait."""

    starts: dict[str, Allocation] = field(default_factory=dict)
    #: For the starting jobs that need rounds: the ids of each island's workers.
    islands: dict[str, list[list[str]]] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    #: Jobs that some machine has given up, and that the others could not run even with nothing else to do.
    hopeless: set[str] = field(default_factory=set)
    first: str | None = None


#: Chooses among the machines' devices. It takes none from the first set, and from the second as few as it can.
_Strategy = Callable[[Sequence[Machine], Needs, Set[DeviceKey], Set[DeviceKey]], Allocation]


def plan(machines: Sequence[Machine], requests: Sequence[JobRequest], fair_share: FairShare, now: float) -> Plan:
    """Decide which `requests` start now. They are listed oldest first. `fair_share` is updated in place."""
    result, taken = Plan(), {(machine.id, device) for machine in machines for device in machine.held}
    reserved: set[DeviceKey] = set()
    disks = sorted(machine.disk for machine in machines)
    candidates: dict[object, tuple[list[Machine], _Strategy] | str] = {}
    known: dict[object, tuple[str, bool]] = {}
    for request in _in_fair_order(requests, fair_share):
        needs = request.needs
        shape = needs, bisect_left(disks, request.bytes), request.installs, request.avoids
        if shape not in known:  # Devices only get fewer, so a job waits if an earlier job of the same shape does.
            found = candidates[shape] = candidates.get(shape) or _find_candidates(machines, request)
            if isinstance(found, str):
                known[shape] = found, _is_hopeless(machines, request)
            else:
                able, choose = found
                if allocation := choose(able, needs, taken | reserved, set()):
                    if choose is _choose_anywhere:
                        result.islands[request.id] = _islands(able, allocation)
                    result.starts[request.id] = allocation
                    taken |= _device_keys(allocation)
                    fair_share.held[request.submitter] += len(_device_keys(allocation))
                    fair_share.served[request.submitter] = now = now + 1e-6
                    continue
                reason = f"waiting for {_describe(needs, able[0].kind)} to come free"
                if reserved and choose(able, needs, taken, set()):
                    reason = f"free devices are kept for job {result.first}, which needs several and is ahead"
                elif not reserved and (needs.fewest or needs.ranks) != 1:
                    wanted = _device_keys(choose(able, needs, set(), taken))
                    if wanted - taken:
                        reserved, result.first = wanted, request.id
                known[shape] = reason, False
        result.reasons[request.id], is_hopeless = known[shape]
        if is_hopeless:
            result.hopeless.add(request.id)
    return result


def _in_fair_order(requests: Sequence[JobRequest], fair_share: FairShare) -> Iterator[JobRequest]:
    """Yield the requests in fair-share order, which changes as the caller starts jobs."""
    queues: dict[str, dict[Submitter, deque[JobRequest]]] = {}
    for request in sorted(requests, key=lambda request: (not request.was_interrupted, request.id != fair_share.first)):
        if request.was_interrupted or request.id == fair_share.first:
            yield request
        else:
            queues.setdefault(request.submitter[0], {}).setdefault(request.submitter, deque()).append(request)
    sharers: dict[str, list[Submitter]] = {}
    for submitter in {*fair_share.held, *fair_share.served, *(request.submitter for request in requests)}:
        sharers.setdefault(submitter[0], []).append(submitter)

    def standing(users: Sequence[Submitter]) -> tuple[int, float]:
        return sum(fair_share.held[user] for user in users), max(fair_share.served.get(user, 0.0) for user in users)

    while queues:  # Between tokens first, as anyone can make up a user's name.
        users = queues[token := min(queues, key=lambda token_id: standing(sharers[token_id]))]
        queue = users[user := min(users, key=lambda candidate: standing([candidate]))]
        before = standing([user])
        while queue and standing([user]) == before:
            yield queue.popleft()
        if not queue:
            del users[user]
        if not users:
            del queues[token]


def _find_candidates(machines: Sequence[Machine], request: JobRequest) -> tuple[list[Machine], _Strategy] | str:
    """The machines that could run a job if they were idle, and how to choose among them; or else why none could."""
    needs, left, disk = request.needs, list(machines), format_size(request.bytes)
    tests: list[tuple[Callable[[Machine], bool], str]] = [
        (lambda _: True, "no worker is connected"),
        (lambda machine: needs.device in (None, machine.kind), f"no worker lends a {str(needs.device).upper()}"),
        (lambda machine: needs.python in (None, machine.build.python), f"no worker has Python {needs.python}"),
        (lambda machine: machine.installs or not request.installs, "no worker lets jobs install a requirements.txt"),
        (lambda machine: machine.disk >= request.bytes, f"no worker lends the {disk} of disk that it needs"),
        (
            lambda machine: machine.id not in request.avoids,
            "the workers that could run it have given it up, as its log says",
        ),
        (lambda machine: any(not device.withheld for device in machine.devices), "the lenders are using their devices"),
    ]
    for test, obstacle in tests:
        if not (left := list(filter(test, left))):
            return obstacle
    gpus = [machine for machine in left if machine.kind == "gpu"]
    cpus = [machine for machine in left if machine.kind == "cpu"]
    withheld_gpus = (machine for machine in machines if machine.kind == "gpu" and not _offers(machine, Needs()))
    if not gpus and needs.device is None and any(withheld_gpus):
        return "the lenders are using their GPUs; to run on CPUs, ask for them"
    # GPUs come before CPUs, and one island before several.
    strategies: list[tuple[list[Machine], _Strategy]] = [(gpus + cpus, _choose_anywhere)]
    if needs.fewest is None:
        strategies = [(gpus, _choose_in_island), (gpus, _choose_anywhere), (cpus, _choose_in_island), *strategies]
    for able, choose in strategies:
        if not (needs.one_island and choose is _choose_anywhere) and choose(able, needs, set(), set()):
            return able, choose
    asked = f"it needs {_describe(needs, needs.device)}"
    if needs.one_island and _choose_anywhere(left, needs, set(), set()):
        return f"{asked} in one island, and no island has that"
    if needs.ranks and (offered := sum(len(_offers(machine, needs)) for machine in left)):
        return f"{asked}, and the workers lend only {offered}"
    most = max(_memory(machine, device) for machine in left for device in machine.devices)
    return f"{asked}, and the most that a device has free is {format_size(most)}"


def _is_hopeless(machines: Sequence[Machine], request: JobRequest) -> bool:
    def unused(device: Device) -> Device:
        return device.model_copy(update={"withheld": False, "free_memory": device.memory})

    if not any(machine.id in request.avoids for machine in machines):
        return False
    idle = [replace(machine, devices=[*map(unused, machine.devices)]) for machine in machines]
    return isinstance(_find_candidates(idle, request), str)


def _memory(machine: Machine, device: Device) -> int:
    """The memory that a job would find on a device, once any job that holds it is gone."""
    return device.memory if device.id in machine.held else device.free_memory


def _offers(machine: Machine, needs: Needs, barred: Set[DeviceKey] = frozenset()) -> list[Device]:
    """The machine's devices that would suit the job, less the `barred` ones."""
    least = needs.memory if needs.ranks else 0
    lent = [device for device in machine.devices if not device.withheld and (machine.id, device.id) not in barred]
    return [device for device in lent if _memory(machine, device) >= least]


def _choose_anywhere(
    machines: Sequence[Machine], needs: Needs, barred: Set[DeviceKey], busy: Set[DeviceKey]
) -> Allocation:
    """Choose devices in any islands, GPUs first, on as few machines as possible. Empty if there are not enough."""
    offers = {machine.id: _offers(machine, needs, barred) for machine in machines}
    useful = [machine for machine in machines if offers[machine.id]]
    useful.sort(key=lambda machine: (machine.kind != "gpu", -len(offers[machine.id])))
    chosen = [(machine, device) for machine in useful[:MOST_ISLANDS] for device in offers[machine.id]]
    chosen.sort(key=lambda pair: (pair[0].id, pair[1].id) in busy)
    return _allocate(chosen, needs)


def _islands(machines: Sequence[Machine], allocation: Allocation) -> list[list[str]]:
    by_id, found = {machine.id: machine for machine in machines}, list[list[Machine]]()
    for machine in map(by_id.__getitem__, allocation):
        if island := next((members for members in found if _belongs(machine, members)), None):
            island.append(machine)
        else:
            found.append([machine])
    return [[machine.id for machine in island] for island in found]


def _belongs(machine: Machine, island: Sequence[Machine]) -> bool:
    is_alike = (machine.kind, machine.build) == (island[0].kind, island[0].build)
    return is_alike and all(machine.id in member.neighbours for member in island)


def _allocate(offered: Sequence[tuple[Machine, Device]], needs: Needs) -> Allocation:
    """The first of the `offered` devices, as many as the job takes. Empty if there are not enough."""
    if needs.ranks and len(offered) < min(needs.ranks, needs.fewest or needs.ranks):
        return {}
    if not needs.ranks and sum(_memory(machine, device) for machine, device in offered) < needs.memory:
        return {}
    allocation: Allocation = {}
    for machine, device in offered[: needs.ranks]:
        allocation.setdefault(machine.id, []).append(device.id)
    return allocation


def _choose_in_island(
    machines: Sequence[Machine], needs: Needs, barred: Set[DeviceKey], busy: Set[DeviceKey]
) -> Allocation:
    """Choose devices in one island, on as few machines as possible. Empty if there are not enough."""
    offers, idle = {}, {}
    for machine in machines:
        if devices := _offers(machine, needs, barred):
            offers[machine.id] = sorted(devices, key=lambda device: (machine.id, device.id) in busy)
            idle[machine.id] = len([device for device in devices if (machine.id, device.id) not in busy][: needs.ranks])
    useful = [machine for machine in machines if machine.id in offers]
    useful.sort(key=lambda machine: (-idle[machine.id], -len(offers[machine.id])))
    if needs.ranks and (whole := [machine.id for machine in useful if len(offers[machine.id]) >= needs.ranks]):
        tightest = min(whole, key=lambda machine_id: (-idle[machine_id], len(offers[machine_id])))
        return {tightest: [device.id for device in offers[tightest][: needs.ranks]]}
    best: Allocation = {}
    for seed in useful:
        island = [seed]
        for other in useful if seed.neighbours else ():
            if _belongs(other, island):
                island.append(other)
        allocation = _allocate([(member, device) for member in island for device in offers[member.id]], needs)
        if allocation and needs.ranks:
            return allocation
        if allocation and len(_device_keys(allocation)) > len(_device_keys(best)):
            best = allocation
    return best


def _device_keys(allocation: Allocation) -> set[DeviceKey]:
    return {(machine, device) for machine, devices in allocation.items() for device in devices}


def _describe(needs: Needs, kind: str | None) -> str:
    noun = {"gpu": "GPU", "cpu": "CPU rank", None: "device"}[kind]
    if needs.ranks is None:
        return f"{noun}s with {format_size(needs.memory)} in all" if needs.memory else f"{noun}s"
    count = needs.fewest or needs.ranks
    devices = f"{count} {noun}s" if count > 1 else f"{count} {noun}"
    return f"{devices} with {format_size(needs.memory)}" if needs.memory else devices
