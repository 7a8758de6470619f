"""Which waiting jobs start, where, and why the others wait. Pure: the room's state comes as arguments.

Submitters take turns: next is the one who holds the fewest devices, and among those the one served longest ago.
The first job that has to wait for several devices keeps those that come free, and its place, until it has them all.
"""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dtf.pool.protocol.base import MOST_ISLANDS, Kind
from dtf.pool.protocol.jobs import Needs
from dtf.pool.protocol.workers import Build, Device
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
    #: For those of them that need rounds: the ids of each island's workers.
    islands: dict[str, list[list[str]]] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    #: Jobs that some machine has given up, and that the others could not run even with nothing else to do.
    hopeless: set[str] = field(default_factory=set)
    first: str | None = None


_Test = Callable[[Place], bool]
#: From machines and a job's needs, which places it may have and which of them are better.
_Choice = Callable[[Sequence[Machine], Needs, _Test, _Test], Seats]


class _Able(NamedTuple):
    """The machines that could run a job, and how to choose among them; or else what stands in its way."""

    machines: list[Machine]
    choose: _Choice
    obstacle: str | None


def plan(machines: Sequence[Machine], wishes: Sequence[Wish], turns: Turns, now: float) -> Plan:
    """`wishes` are oldest first. `turns` is brought up to date."""
    result, taken = Plan(), {(it.id, device) for it in machines for device in it.held}
    kept: set[Place] = set()
    disks = sorted(machine.disk for machine in machines)
    room = Counter({it.id: sum(device.id not in it.held for device in it.devices) for it in machines})
    ables: dict[object, _Able] = {}
    known: dict[object, tuple[str, bool]] = {}

    def is_free(place: Place) -> bool:
        return place not in taken

    def is_open(place: Place) -> bool:
        return is_free(place) and place not in kept

    for wish in _in_turn(wishes, turns):
        shape = wish.needs, bisect_left(disks, wish.bytes), wish.installs, wish.avoids
        if shape not in known:  # Devices only get fewer, so a job waits if its like does.
            able, choose, obstacle = ables[shape] = ables.get(shape) or _able(machines, wish)
            if seats := choose([it for it in able if room[it.id]], wish.needs, is_open, _none):
                if choose is _spread:
                    result.islands[wish.id] = _islands([it for it in able if it.id in seats], seats)
                room.subtract({machine: len(devices) for machine, devices in seats.items()})
                result.starts[wish.id] = seats
                taken |= _places(seats)
                turns.held[wish.submitter] += len(_places(seats))
                turns.served[wish.submitter] = now = now + 1e-6
                continue
            reason = obstacle or f"waiting for {_describe(wish.needs, able[0].kind)} to come free"
            if kept and not obstacle and choose(able, wish.needs, is_free, _none):
                reason = f"free devices are kept for job {result.first}, which needs several and is ahead"
            elif not kept and not obstacle and (wish.needs.fewest or wish.needs.ranks) != 1:
                wanted = _places(choose(able, wish.needs, _any, is_free))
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


def _able(machines: Sequence[Machine], wish: Wish) -> _Able:
    """GPUs come before CPUs, and one island before several."""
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
            return _Able([], _choose, obstacle)
    kinds = [kind for kind in ("gpu", "cpu") if any(it.kind == kind for it in left)]
    if (
        "gpu" not in kinds
        and needs.device is None
        and any(it.kind == "gpu" and not _offers(it, Needs()) for it in machines)
    ):
        return _Able([], _choose, "the lenders are using their GPUs; to run on CPUs, ask for them")
    ways: list[tuple[list[Machine], _Choice]] = []
    for kind in kinds:
        alike = [it for it in left if it.kind == kind]
        ways += [(alike, _choose)] * (needs.fewest is None) + [(alike, _spread)] * (kind == "gpu" and not needs.fewest)
    for able, choose in [*ways, (sorted(left, key=lambda it: it.kind != "gpu"), _spread)]:
        if not (needs.one_island and choose is _spread) and choose(able, needs, _any, _none):
            return _Able(able, choose, None)
    asked = f"it needs {_describe(needs, needs.device)}"
    if needs.one_island and _spread(left, needs, _any, _none):
        return _Able([], _choose, f"{asked} in one island, and no island has that")
    if needs.ranks and (offered := sum(len(_offers(it, needs)) for it in left)):
        return _Able([], _choose, f"{asked}, and the workers lend only {offered}")
    most = max(_memory(it, device) for it in left for device in it.devices)
    return _Able([], _choose, f"{asked}, and the most that a device has free is {format_size(most)}")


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


def _any(_: Place) -> bool:
    return True


def _none(_: Place) -> bool:
    return False


def _spread(machines: Sequence[Machine], needs: Needs, may_have: _Test, is_better: _Test) -> Seats:
    """Devices anywhere, GPUs first, on as few machines as can be. Empty if there are not enough."""
    offers = {it.id: [device for device in _offers(it, needs) if may_have((it.id, device.id))] for it in machines}
    useful = sorted((it for it in machines if offers[it.id]), key=lambda it: (it.kind != "gpu", -len(offers[it.id])))
    places = [(it, device) for it in useful[:MOST_ISLANDS] for device in offers[it.id]]
    places = sorted(places, key=lambda it: not is_better((it[0].id, it[1].id)))[: needs.ranks]
    return _seats(places) if _are_enough(places, needs) else {}


def _islands(machines: Sequence[Machine], seats: Seats) -> list[list[str]]:
    by_id, found = {it.id: it for it in machines}, list[list[Machine]]()
    for machine in map(by_id.__getitem__, seats):
        if island := next((it for it in found if _belongs(machine, it)), None):
            island.append(machine)
        else:
            found.append([machine])
    return [[machine.id for machine in island] for island in found]


def _belongs(machine: Machine, island: Sequence[Machine]) -> bool:
    is_alike = (machine.kind, machine.build) == (island[0].kind, island[0].build)
    return is_alike and all(machine.id in member.neighbours for member in island)


def _are_enough(places: Sequence[tuple[Machine, Device]], needs: Needs) -> bool:
    if needs.ranks:
        return len(places) >= min(needs.ranks, needs.fewest or needs.ranks)
    return sum(_memory(*it) for it in places) >= needs.memory


def _seats(places: Sequence[tuple[Machine, Device]]) -> Seats:
    seats: Seats = {}
    for machine, device in places:
        seats.setdefault(machine.id, []).append(device.id)
    return seats


def _choose(machines: Sequence[Machine], needs: Needs, may_have: _Test, is_better: _Test) -> Seats:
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
            if _belongs(other, island):
                island.append(other)
        places = [(member, device) for member in island for device in offers[member.id]][: needs.ranks]
        if _are_enough(places, needs) and len(places) > len(_places(best)):
            best = _seats(places)
            if needs.ranks:
                break
    return best


def _places(seats: Mapping[str, Sequence[str]]) -> set[Place]:
    return {(machine, device) for machine, devices in seats.items() for device in devices}


def _describe(needs: Needs, kind: str | None) -> str:
    noun = {"gpu": "GPU", "cpu": "CPU rank", None: "device"}[kind]
    if needs.ranks is None:
        return f"{noun}s" + f" with {format_size(needs.memory)} in all" * bool(needs.memory)
    count = needs.fewest or needs.ranks
    return f"{count} {noun}{'s' * (count > 1)}" + f" with {format_size(needs.memory)}" * bool(needs.memory)
