"""A job whose islands are joined by rounds, as one of them sees it. All its ranks call these methods together.

Every island runs the same script, and so comes to the same rounds in the same order. One that is no member sends
nothing, and replays: it is given what the members sent.
"""

import statistics
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from dtf.cluster.placement import whole_number
from dtf.cluster.variables import export
from dtf.comm import parcels
from dtf.errors import DtfError, UsageError
from dtf.link import control, ferry
from dtf.link.rounds import IslandSetup, Kind, Seat, numbering
from dtf.metrics import traffic

_MOST_SETUP_ROUNDS = 100
_LEAST_PATIENCE_S, _PATIENCE_IN_ROUNDS = 15, 3
#: The other ranks hear from rank 0 this often, so that they can wait for any time.
_POLL_S = 5.0
_STOP = "run.stop()"


@dataclass(frozen=True)
class Delivery:
    seat: Seat
    #: On the island's rank 0 alone.
    value: Any
    #: Why it has none.
    fault: str | None


class Islands:
    def __init__(self, setup: IslandSetup, world: Any, rank: int, least_patience_s: int | None = None) -> None:
        """`world` is the script's, which is kept up to date. `rank` counts within the island."""
        self.setup, self.seat, self.world, self._rank = setup, setup.seat, world, rank
        self._least_patience_s = least_patience_s or _LEAST_PATIENCE_S
        #: The next round, and its members.
        self.number, self.members = 0, setup.founders
        #: The members whom the script's ranks stand for. It follows `members` only between steps.
        self.seats = self.members
        self.is_in_run = self.is_fixed = self.is_asked_to_stop = False
        self._setups = 0
        #: A round that has been fetched ahead of its turn.
        self._ahead: ferry.Trip | None = None
        self._is_ahead = self._held_a_stop = False
        self.waited_s, self.sent_bytes = 0.0, 0
        self._spans_s: deque[float] = deque(maxlen=5)
        self._last_at: float | None = None
        self.reseat()

    @property
    def is_keeper(self) -> bool:
        return self.members[0] == self.seat

    @property
    def contributes(self) -> bool:
        """To the next round."""
        return self.seat in self.members and not self._is_ahead

    def reseat(self) -> None:
        self.seats = self.members
        first, size = numbering(self.seat, self.seats)
        vars(self.world).update(rank=first + self._rank, size=size)
        export({"RANK": str(self.world.rank), "WORLD_SIZE": str(size)})

    def state_dict(self) -> dict[str, Any]:
        return {"number": self.number, "members": [list(it) for it in self.members], "setups": self._setups}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.number, self._setups = state["number"], state["setups"]
        self.members = [Seat(*it) for it in state["members"]]

    def note_pace(self) -> None:
        """Once for each step that has a round. The deadlines follow from it."""
        now = time.monotonic()
        if self._last_at is not None:
            self._spans_s.append(now - self._last_at)
        self._last_at = now if self.contributes else None

    def exchange(self, what: str, value: Any, *, is_patient: bool = False) -> list[Delivery]:
        """One round, with rank 0's `value`. With `is_patient`, it waits for every member that is alive."""
        deliveries = self._conclude(what, self._ahead if self._is_ahead else self._travel(what, value, is_patient))
        if deliveries is None:
            self.quit("broken", "the others had ended the run")
        return deliveries

    def all_stop(self) -> bool:
        """Ask to stop. If some member has begun the next step already, this round stays the next."""
        trip = self._travel(_STOP, None, False)

        def is_unanimous() -> bool:
            assert trip is not None
            return {_open(blob)[0] for _, blob in trip.transfers.blobs()} == {_STOP}

        if control.current().on_first(_STOP, is_unanimous):
            return self._conclude(_STOP, trip) is None
        self._ahead, self._is_ahead = trip, True
        return False

    def combine(
        self,
        what: str,
        value: Any,
        finish: Callable[[list[Any]], Any],
        merge: Callable[[list[Any]], Any] | None = None,
    ) -> Any:
        """`finish(values)` for all, of a value from each rank, or with `merge` from each island."""
        mine = self.gather(what, value)
        mine = [merge(mine)] if merge and mine else mine
        present: list[Delivery] = []
        while not present or self._held_a_stop:  # That took the place of its island's value.
            if not (present := [it for it in self.exchange(what, mine) if it.seat in self.seats]):
                self.reseat()
        return self.share(what, lambda: finish(values_in(present, what)))

    def meet(self, what: str, value: Any = None, decide: Callable[[list[Any]], Any] = list) -> Any:
        """As the control plane's, among all ranks of the job."""
        return self.combine(what, value, decide)

    def gather(self, what: str, value: Any) -> list[Any]:
        """On the island's rank 0, its ranks' values. On the others, none."""
        job, values = control.current(), [value] * (self._rank == 0)

        def receive(_: list[Any], blobs: list[bytes]) -> tuple[None, bytes]:
            values.extend(map(parcels.unpack, blobs[1:]))
            return None, b""

        job.trade(what, None, bytes(parcels.pack(value)) if job.rank else b"", receive)
        return values

    def share(self, what: str, make: Callable[[], Any]) -> Any:
        """What rank 0 makes, on all ranks of the island."""
        if control.current().size == 1:
            return make()
        return parcels.unpack(
            control.current().trade(what, None, b"", lambda *_: (None, bytes(parcels.pack(make()))))[1]
        )

    def tell(self, verb: str, **fields: Any) -> None:
        if self._rank == 0:
            ferry.tell(self.setup.relay, verb, **fields)

    def quit(self, how: str, text: str) -> NoReturn:
        """The worker ends this island. If it is only `broken`, it may come back as a newcomer."""
        self.tell("quit", how=how, text=text)
        time.sleep(60)
        raise DtfError(text)

    def _kind(self) -> Kind:
        self.is_fixed |= not self.is_in_run and self._setups >= _MOST_SETUP_ROUNDS
        return "fixed" if self.is_fixed else "elastic" if self.is_in_run else "setup"

    def _travel(self, what: str, value: Any, is_patient: bool) -> ferry.Trip | None:
        began, kind, trip = time.monotonic(), self._kind(), None
        self._setups += kind == "setup"
        if self._rank == 0:
            blob = parcels.pack([what, value]) if self.contributes else None
            patience_s = None
            if len(self._spans_s) > 1 and not is_patient:
                patience_s = max(self._least_patience_s, _PATIENCE_IN_ROUNDS * statistics.median(self._spans_s))
            trip = ferry.Trip(self.setup, self.number, blob, kind, patience_s)
            self.sent_bytes += len(blob or b"")
            traffic.count(len(blob or b""))
        with traffic.waiting(self.world.device):
            while not control.current().on_first(what, lambda: trip and trip.ends_within(_POLL_S)):
                pass
        self.waited_s += time.monotonic() - began
        return trip

    def _conclude(self, what: str, trip: ferry.Trip | None) -> list[Delivery] | None:
        """None if all that came were requests to stop."""
        seats, values = {seat.island: seat for seat in self.members}, dict[int, Any]()

        def read() -> Any:
            assert trip is not None and trip.transfers.outcome is not None
            faults, places = [], {}
            for island, blob in trip.transfers.blobs():
                place, values[island], fault = _open(blob)
                faults += [[island, fault]] * (place != _STOP)
                places[seats[island].name] = place
            if set(places.values()) - {what, _STOP, None}:
                where = "; ".join(f"{name} is in {it}" for name, it in {**places, "this one": what}.items() if it)
                raise UsageError(f"The islands are out of step: {where}. {control.SAME_ORDER}.")
            return faults, _STOP in places.values(), trip.transfers.outcome.members

        faults, is_asked, members = control.current().on_first(what, read)
        self.number, self.members = self.number + 1, [Seat(*it) for it in members]
        self._ahead, self._is_ahead, self._held_a_stop = None, False, is_asked
        self.is_asked_to_stop |= is_asked
        if is_asked and not faults:
            return None
        return [Delivery(seats[island], values.get(island), fault) for island, fault in faults]


def _open(blob: bytes | bytearray) -> tuple[str | None, Any, str | None]:
    """What it is for, its value, and its fault."""
    try:
        match parcels.unpack(blob):
            case [str(what), value]:
                return what, value, None
        return None, None, "cannot be read"
    except parcels.BadParcel as error:
        return None, None, str(error)


def values_in(deliveries: list[Delivery], what: str) -> list[Any]:
    """On rank 0: the lists that the islands have sent, end to end."""
    for it in deliveries:
        if it.fault or not isinstance(it.value, list):
            raise DtfError(f"In {what}, the blob of {it.seat.name} {it.fault or 'cannot be read'}.")
    return [value for it in deliveries for value in it.value]


_current: Islands | None = None


def current() -> Islands | None:
    """None in a job without rounds."""
    return _current


def whole_job() -> "Islands | control.Control":
    """For a meeting of all ranks, whether or not they share an island."""
    return _current or control.current()


def start(setup: IslandSetup, world: Any, rank: int, env: Any) -> Islands:
    global _current
    _current = Islands(setup, world, rank, whole_number(env, "DTF_ROUND_PATIENCE"))
    return _current
