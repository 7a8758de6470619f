"""Which waiting jobs start, where, and why the others wait. Pure: the room's state comes as arguments.

Submitters take turns: next is the one who holds the fewest devices, and among those the one served longest ago.
The first job that has to wait for several devices keeps those that come free, and its place, until it has them all.
"""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from dtf.pool.protocol import Build, Device, Kind, Needs
from dtf.units import format_size

#: A token's id, and the name of one of its users.
Submitter = tuple[str, str]
#: A worker's id, and that of one of its devices.
Place = tuple[str, str]
#: The ids of a job's devices, by worker. The first worker runs rank 0.
Seats = dict[str, list[str]]


@dataclass(frozen=True)
class Machine:
    id: str
    kind: Kind
    build: Build
    devices: Sequence[Device]
    #: Those of them that jobs have.
    held: frozenset[str] = frozenset()
    #: The machines that it reaches and that reach it.
    neighbours: frozenset[str] = frozenset()
    disk: int = 1 << 53
    installs: bool = True


@dataclass(frozen=True)
class Wish:
    id: str
    submitter: Submitter
    needs: Needs
    bytes: int = 0
    installs: bool = False
    avoids: frozenset[str] = frozenset()


@dataclass
class Turns:
    held: Counter[Submitter] = field(default_factory=Counter)
    #: When each one's last job started.
    served: dict[Submitter, float] = field(default_factory=dict)
    #: The job for which devices are being kept.
    first: str | None = None


@dataclass
class Plan:
    starts: dict[str, Seats] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    #: Jobs that some machine has given up, and that the others could not run even with nothing else to do.
    hopeless: set[str] = field(default_factory=set)
    first: str | None = None


def plan(machines: Sequence[Machine], wishes: Sequence[Wish], turns: Turns, now: float) -> Plan:
    """`wishes` are oldest first. `turns` is brought up to date."""
    result, taken = Plan(), {(it.id, device) for it in machines for device in it.held}
    kept: set[Place] = set()
    disks = sorted(machine.disk for machine in machines)
    room = Counter({it.id: sum(device.id not in it.held for device in it.devices) for it in machines})
    ables: dict[object, tuple[list[Machine], str | None]] = {}
    known: dict[object, tuple[str, bool]] = {}

    def is_free(place: Place) -> bool:
        return place not in taken

    def is_open(place: Place) -> bool:
        return is_free(place) and place not in kept

    for wish in _in_turn(wishes, turns):
        shape = wish.needs, bisect_left(disks, wish.bytes), wish.installs, wish.avoids
        if shape not in known:  # Devices only get fewer, so a job waits if its like does.
            able, obstacle = ables[shape] = ables.get(shape) or _able(machines, wish)
            if seats := _choose([it for it in able if room[it.id]], wish.needs, is_open):
                room.subtract({machine: len(devices) for machine, devices in seats.items()})
                result.starts[wish.id] = seats
                taken |= _places(seats)
                turns.held[wish.submitter] += len(_places(seats))
                turns.served[wish.submitter] = now = now + 1e-6
                continue
            reason = obstacle or f"waiting for {_describe(wish.needs, able[0].kind)} to come free"
            if kept and not obstacle and _choose(able, wish.needs, is_free):
                reason = f"free devices are kept for job {result.first}, which needs several and is ahead"
            elif not kept and not obstacle and wish.needs.ranks != 1:
                wanted = _places(_choose(able, wish.needs, lambda _: True, is_free))
                if wanted - taken:
                    kept, result.first = wanted, wish.id
            known[shape] = reason, bool(obstacle) and _is_hopeless(machines, wish)
        result.reasons[wish.id], is_hopeless = known[shape]
        result.hopeless |= {wish.id} if is_hopeless else set()
    return result


def _in_turn(wishes: Sequence[Wish], turns: Turns) -> Iterator[Wish]:
    lines: dict[str, dict[Submitter, deque[Wish]]] = {}
    for wish in wishes:
        if wish.id == turns.first:
            yield wish
        else:
            lines.setdefault(wish.submitter[0], {}).setdefault(wish.submitter, deque()).append(wish)
    sharers: dict[str, list[Submitter]] = {}
    for submitter in {*turns.held, *turns.served, *(wish.submitter for wish in wishes)}:
        sharers.setdefault(submitter[0], []).append(submitter)

    def standing(users: Sequence[Submitter]) -> tuple[int, float]:
        return sum(turns.held[it] for it in users), max(turns.served.get(it, 0.0) for it in users)

    while lines:  # Between tokens first, as anyone can make up a user's name.
        users = lines[token := min(lines, key=lambda it: standing(sharers[it]))]
        line = users[user := min(users, key=lambda it: standing([it]))]
        before = standing([user])
        while line and standing([user]) == before:
            yield line.popleft()
        if not line:
            del users[user]
        if not users:
            del lines[token]


def _able(machines: Sequence[Machine], wish: Wish) -> tuple[list[Machine], str | None]:
    """The machines of one kind that could run the job, GPUs if possible, or else what stands in its way."""
    needs, left = wish.needs, list(machines)
    tests: list[tuple[Callable[[Machine], bool], str]] = [
        (lambda _: True, "no worker is connected"),
        (lambda it: needs.device in (None, it.kind), f"no worker lends a {str(needs.device).upper()}"),
        (lambda it: needs.python in (None, it.build.python), f"no worker has Python {needs.python}"),
        (lambda it: it.installs or not wish.installs, "no worker lets jobs install a requirements.txt"),
        (lambda it: it.disk >= wish.bytes, f"no worker lends the {format_size(wish.bytes)} of disk that it needs"),
        (lambda it: it.id not in wish.avoids, "the workers that could run it have given it up, as its log says"),
        (lambda it: any(not device.withheld for device in it.devices), "the lenders are using their devices"),
    ]
    for test, obstacle in tests:
        if not (left := list(filter(test, left))):
            return [], obstacle
    kinds = [kind for kind in ("gpu", "cpu") if any(it.kind == kind for it in left)]
    if (
        "gpu" not in kinds
        and needs.device is None
        and any(it.kind == "gpu" and not _offers(it, Needs()) for it in machines)
    ):
        return [], "the lenders are using their GPUs; to run on CPUs, ask for them"
    for kind in kinds:
        if _choose(able := [it for it in left if it.kind == kind], needs, lambda _: True):
            return able, None
    asked = f"it needs {_describe(needs, needs.device)}"
    if not needs.ranks or not (
        offered := max(sum(len(_offers(it, needs)) for it in left if it.kind == k) for k in kinds)
    ):
        most = max(_memory(it, device) for it in left for device in it.devices)
        return [], f"{asked}, and the most that a device has free is {format_size(most)}"
    if offered < needs.ranks:
        return [], f"{asked}, and the workers lend only {offered}"
    return [], (
        f"{asked} in one island. Workers form one if they have the same versions of Python, torch and dtf, "
        "and reach each other at their --listen addresses"
    )


def _is_hopeless(machines: Sequence[Machine], wish: Wish) -> bool:
    def unused(device: Device) -> Device:
        return device.model_copy(update={"withheld": False, "free_memory": device.memory})

    if not wish.avoids or not any(it.id in wish.avoids for it in machines):
        return False
    return not _able([replace(it, devices=[*map(unused, it.devices)]) for it in machines], wish)[0]


def _memory(machine: Machine, device: Device) -> int:
    """What a job would find, once any that has the device is gone."""
    return device.memory if device.id in machine.held else device.free_memory


def _offers(machine: Machine, needs: Needs) -> list[Device]:
    least = needs.memory if needs.ranks else 0
    return [device for device in machine.devices if not device.withheld and _memory(machine, device) >= least]


def _choose(
    machines: Sequence[Machine],
    needs: Needs,
    may_have: Callable[[Place], bool],
    is_better: Callable[[Place], bool] = lambda _: False,
) -> Seats:
    """Devices in one island, on as few machines as can be. Empty if there are not enough."""
    offers, better = {}, {}
    for it in machines:
        if devices := [device for device in _offers(it, needs) if may_have((it.id, device.id))]:
            offers[it.id] = sorted(devices, key=lambda device: not is_better((it.id, device.id)))
            better[it.id] = min(needs.ranks or len(devices), sum(is_better((it.id, each.id)) for each in devices))
    useful = sorted((it for it in machines if it.id in offers), key=lambda it: (-better[it.id], -len(offers[it.id])))
    if needs.ranks and (whole := [it.id for it in useful if len(offers[it.id]) >= needs.ranks]):
        tightest = min(whole, key=lambda it: (-better[it], len(offers[it])))
        return {tightest: [device.id for device in offers[tightest][: needs.ranks]]}
    best: Seats = {}
    for seed in useful:
        island = [seed]
        for other in useful if seed.neighbours else ():
            if other.build == seed.build and all(other.id in member.neighbours for member in island):
                island.append(other)
        places = [(member, device) for member in island for device in offers[member.id]][: needs.ranks]
        is_enough = len(places) == needs.ranks if needs.ranks else sum(_memory(*it) for it in places) >= needs.memory
        if is_enough and len(places) > len(_places(best)):
            best = {}
            for member, device in places:
                best.setdefault(member.id, []).append(device.id)
            if needs.ranks:
                break
    return best


def _places(seats: Mapping[str, Sequence[str]]) -> set[Place]:
    return {(machine, device) for machine, devices in seats.items() for device in devices}


def _describe(needs: Needs, kind: str | None) -> str:
    noun = {"gpu": "GPU", "cpu": "CPU rank", None: "device"}[kind]
    if needs.ranks is None:
        return f"{noun}s" + f" with {format_size(needs.memory)} in all" * bool(needs.memory)
    return f"{needs.ranks} {noun}{'s' * (needs.ranks > 1)}" + f" with {format_size(needs.memory)}" * bool(needs.memory)
