"""An island's side of the sequence of rounds.

Every island runs the same script, and so comes to the same rounds in the same order. An island that is no member, as it
is new or late, sends nothing and *replays*: it is given what the members sent.
"""

import os
import statistics
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from dtf.cluster.placement import whole_number
from dtf.cluster.variables import export
from dtf.comm.world import World
from dtf.errors import DtfError, UsageError
from dtf.metrics import traffic
from dtf.rpc import control
from dtf.rpc.island import IslandSetup, Seat, first_rank_and_size
from dtf.wan import blobs, transport
from dtf.wan.protocol import Kind

_MOST_SETUP_ROUNDS = 100
_LEAST_PATIENCE_S, _PATIENCE_IN_ROUNDS = 15, 3
#: The other ranks hear from rank 0 this often, so that no round can outlast the control plane's timeout.
_POLL_S = 5.0
_STOP = "run.stop()"


@dataclass(frozen=True)
class Delivery:
    """What one island sent in a round."""

    seat: Seat
    #: Set on the island's rank 0 alone.
    value: Any
    #: Why the blob has no value, if it could not be unpacked.
    fault: str | None


class RoundClient:
    """Takes part in rounds, and tracks who their members are. All ranks of the island call its methods together."""

    def __init__(self, setup: IslandSetup, world: World, rank: int) -> None:
        """`world` is the script's, which is kept up to date. `rank` counts within the island."""
        self.setup, self.seat, self.world, self._rank = setup, setup.seat, world, rank
        self._least_patience_s = whole_number(os.environ, "DTF_ROUND_PATIENCE") or _LEAST_PATIENCE_S
        #: The next round, and its members.
        self.number, self.members = 0, setup.founders
        #: The members whom the script's ranks stand for. It follows `members` only between steps.
        self.seats = self.members
        #: `is_fixed` is set once no island can join any more.
        self.is_in_run = self.is_fixed = self.is_asked_to_stop = False
        self._setups = 0
        #: A round that has been fetched ahead of its turn.
        self._ahead: transport.RoundTransfer | None = None
        self._is_ahead = self._had_stop_request = False
        self.waited_s, self.sent_bytes = 0.0, 0
        self._step_times_s: deque[float] = deque(maxlen=5)
        self._last_at: float | None = None
        self.renumber()

    @property
    def is_leader(self) -> bool:
        """Whether this island is the oldest member."""
        return self.members[0] == self.seat

    @property
    def contributes(self) -> bool:
        """Whether this island sends a blob in the next round."""
        return self.seat in self.members and not self._is_ahead

    def renumber(self) -> None:
        """Update the script's rank and world size to the present members."""
        self.seats = self.members
        first, size = first_rank_and_size(self.seat, self.seats)
        vars(self.world).update(rank=first + self._rank, size=size)
        export({"RANK": str(self.world.rank), "WORLD_SIZE": str(size)})

    def state_dict(self) -> dict[str, Any]:
        return {"number": self.number, "members": [list(member) for member in self.members], "setups": self._setups}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.number, self._setups = state["number"], state["setups"]
        self.members = [Seat(*member) for member in state["members"]]

    def record_step_time(self) -> None:
        """Call it once in each step that has a round. The rounds' deadlines follow from the time between calls."""
        now = time.monotonic()
        if self._last_at is not None:
            self._step_times_s.append(now - self._last_at)
        self._last_at = now if self.contributes else None

    def exchange(self, what: str, value: Any, *, is_patient: bool = False) -> list[Delivery]:
        """One round, with rank 0's `value`. With `is_patient`, it waits for every member that is alive."""
        deliveries = self._conclude(what, self._ahead if self._is_ahead else self._transfer(what, value, is_patient))
        if deliveries is None:
            self.quit("broken", "the others had ended the run")
        return deliveries

    def vote_to_stop(self) -> bool:
        """Ask to stop, and return whether all members did. If not, this round's blobs serve the next `exchange`."""
        transfer = self._transfer(_STOP, None, False)

        def is_unanimous() -> bool:
            assert transfer is not None
            return {_unpack(blob)[0] for _, blob in transfer.transfers.blobs()} == {_STOP}

        if control.current().run_on_rank_0(_STOP, is_unanimous):
            return self._conclude(_STOP, transfer) is None
        self._ahead, self._is_ahead = transfer, True
        return False

    def gather_and_broadcast(
        self,
        what: str,
        value: Any = None,
        decide: Callable[[list[Any]], Any] = list,
        merge: Callable[[list[Any]], Any] | None = None,
    ) -> Any:
        """Give all ranks `decide(values)`, of a value from each rank. `merge` first makes one value of an island's."""
        mine = self.gather(what, value)
        mine = [merge(mine)] if merge and mine else mine
        present: list[Delivery] = []
        while not present or self._had_stop_request:  # Such a request takes the place of an island's value.
            if not (present := [sent for sent in self.exchange(what, mine) if sent.seat in self.seats]):
                self.renumber()
        return self.broadcast(what, lambda: decide(values_in(present, what)))

    def gather(self, what: str, value: Any) -> list[Any]:
        """On the island's rank 0, the values of the island's ranks. On its other ranks, an empty list."""
        job, values = control.current(), [value] if self._rank == 0 else []

        def receive(_: list[Any], received: list[bytes]) -> tuple[None, bytes]:
            values.extend(map(blobs.unpack, received[1:]))
            return None, b""

        job.gather_and_broadcast_bytes(what, None, bytes(blobs.pack(value)) if job.rank else b"", receive)
        return values

    def broadcast(self, what: str, make: Callable[[], Any]) -> Any:
        """Call `make` on the island's rank 0, and give the result to all its ranks."""
        job = control.current()
        if job.size == 1:
            return make()
        _, blob = job.gather_and_broadcast_bytes(what, None, b"", lambda *_: (None, bytes(blobs.pack(make()))))
        return blobs.unpack(blob)

    def tell(self, verb: str, **fields: Any) -> None:
        """Send a notice to the island's worker."""
        if self._rank == 0:
            transport.tell(self.setup.relay, verb, **fields)

    def quit(self, how: str, text: str) -> NoReturn:
        """Have the worker end this island. If `how` is only `broken`, the island may come back as a newcomer."""
        self.tell("quit", how=how, text=text)
        time.sleep(60)
        raise DtfError(text)

    def _kind(self) -> Kind:
        self.is_fixed |= not self.is_in_run and self._setups >= _MOST_SETUP_ROUNDS
        return "fixed" if self.is_fixed else "elastic" if self.is_in_run else "setup"

    def _transfer(self, what: str, value: Any, is_patient: bool) -> transport.RoundTransfer | None:
        began, kind, transfer = time.monotonic(), self._kind(), None
        if kind == "setup":
            self._setups += 1
        if self._rank == 0:
            blob = blobs.pack([what, value]) if self.contributes else None
            patience_s = None
            if len(self._step_times_s) > 1 and not is_patient:
                patience_s = max(self._least_patience_s, _PATIENCE_IN_ROUNDS * statistics.median(self._step_times_s))
            transfer = transport.RoundTransfer(self.setup, self.number, blob, kind, patience_s)
            self.sent_bytes += len(blob or b"")
            traffic.count(len(blob or b""))
        with traffic.waiting(self.world.device):
            while not control.current().run_on_rank_0(what, lambda: transfer and transfer.ends_within(_POLL_S)):
                pass
        self.waited_s += time.monotonic() - began
        return transfer

    def _conclude(self, what: str, transfer: transport.RoundTransfer | None) -> list[Delivery] | None:
        """Move on to the next round. Returns None if every blob was a request to stop."""
        seats, values = {seat.island: seat for seat in self.members}, dict[int, Any]()

        def read() -> Any:
            assert transfer is not None and transfer.transfers.outcome is not None
            faults, places = [], {}
            for island, blob in transfer.transfers.blobs():
                place, values[island], fault = _unpack(blob)
                if place != _STOP:
                    faults.append([island, fault])
                places[seats[island].name] = place
            if set(places.values()) - {what, _STOP, None}:
                where = "; ".join(f"{name} is in {at}" for name, at in {**places, "this one": what}.items() if at)
                raise UsageError(f"The islands are out of step: {where}. {control.SAME_ORDER}.")
            return faults, _STOP in places.values(), transfer.transfers.outcome.members

        faults, is_asked, members = control.current().run_on_rank_0(what, read)
        self.number, self.members = self.number + 1, [Seat(*member) for member in members]
        self._ahead, self._is_ahead, self._had_stop_request = None, False, is_asked
        self.is_asked_to_stop |= is_asked
        if is_asked and not faults:
            return None
        return [Delivery(seats[island], values.get(island), fault) for island, fault in faults]


def _unpack(blob: bytes | bytearray) -> tuple[str | None, Any, str | None]:
    """The name of the call that a blob was sent from, its value, and its fault."""
    try:
        match blobs.unpack(blob):
            case [str(what), value]:
                return what, value, None
        return None, None, "cannot be read"
    except blobs.BadBlob as error:
        return None, None, str(error)


def values_in(deliveries: list[Delivery], what: str) -> list[Any]:
    """On rank 0: the lists that the islands have sent, end to end."""
    for delivery in deliveries:
        if delivery.fault or not isinstance(delivery.value, list):
            raise DtfError(f"In {what}, the blob of {delivery.seat.name} {delivery.fault or 'cannot be read'}.")
    return [value for delivery in deliveries for value in delivery.value]
