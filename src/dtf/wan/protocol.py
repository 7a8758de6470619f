"""What islands and their server say of rounds, and an island's side of one round. Pure: it does no I/O.

In a round each member uploads one blob. The server closes the round, and stores its *outcome*: whose blobs count, in
which order, and who the members of the next round are. Whatever the server has stored never changes.
"""

import hashlib
import json
import os
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from dtf.errors import DtfError

#: These hold an `IslandSetup`, and a rank's number within its island.
ISLAND_SETUP, ISLAND_RANK = "DTF_ISLAND", "DTF_ISLAND_RANK"
#: Of one request's body, or of its answer's.
PIECE_BYTES = 16 << 20
_MOST_DAMAGED = 3

#: An `elastic` round closes without a member that is late or gone, and lets newcomers in. The others need every member.
#: A `setup` round is kept for newcomers to replay. After a `fixed` one there can be no newcomer.
Kind = Literal["setup", "fixed", "elastic"]
Blob = bytes | bytearray


class Seat(NamedTuple):
    #: Never used twice in an attempt.
    island: int
    #: Its first worker's.
    name: str
    ranks: int


class Label(NamedTuple):
    """All that the server knows of a blob."""

    island: int
    size: int
    checksum: str


@dataclass(frozen=True)
class Outcome:
    blobs: list[Label]
    #: Eldest first.
    members: list[Seat]

    def to_json(self) -> dict[str, Any]:
        return {"blobs": self.blobs, "members": self.members}

    @staticmethod
    def from_json(found: dict[str, Any]) -> "Outcome":
        return Outcome([Label(*it) for it in found["blobs"]], [Seat(*it) for it in found["members"]])


class IslandSetup(NamedTuple):
    """What a worker tells the ranks of an island."""

    #: Names this attempt's sequence of rounds.
    log: str
    seat: Seat
    #: The members of round 0.
    founders: list[Seat]
    #: The path of the worker's socket, which only the island's first machine has.
    relay: str

    @staticmethod
    def find() -> "IslandSetup | None":
        if ISLAND_SETUP not in os.environ:
            return None
        log, seat, founders, relay = json.loads(os.environ[ISLAND_SETUP])
        return IslandSetup(log, Seat(*seat), [Seat(*it) for it in founders], relay)


def numbering(seat: Seat, members: list[Seat]) -> tuple[int, int]:
    """An island's first rank in the job, and the job's size. One that only replays borrows the last numbers."""
    size = sum(it.ranks for it in members)
    if seat in members:
        return sum(it.ranks for it in members[: members.index(seat)]), size
    return max(1, size - seat.ranks), max(size, 1)


class Damaged(DtfError):
    """The server's copy of a blob is not the one that was sent."""


class Transfers:
    """Any request may be lost, repeated or cut short. Without a `blob`, it only fetches the others'."""

    def __init__(self, island: int, blob: Blob | None) -> None:
        self._blob = blob
        self.label = None if blob is None else Label(island, len(blob), hashlib.sha256(blob).hexdigest())
        #: What the server has of it; None where that is in doubt.
        self._sent: int | None = 0
        self._held: dict[int, bytearray] = {}
        self._hashes: dict[int, Any] = {}
        self._damaged = 0
        #: Set once every blob that it names is here.
        self.outcome: Outcome | None = None

    @property
    def has_sent(self) -> bool:
        return self._blob is not None and self._sent == len(self._blob)

    def next_piece(self) -> tuple[int, Blob] | None:
        """What to upload, with its offset. An empty piece only asks how much has arrived."""
        if self._blob is None or self.has_sent or self.outcome is not None:
            return None
        return (0, b"") if self._sent is None else (self._sent, self._blob[self._sent : self._sent + PIECE_BYTES])

    def hear_receipt(self, have: int | None) -> None:
        self._sent = have

    def wish(self) -> dict[str, Any]:
        """What to download."""
        return {"have": {island: len(it) for island, it in self._held.items()}, "has_sent": self.has_sent}

    def hear(self, message: dict[str, Any], data: bytes) -> None:
        """One frame of a download."""
        if "outcome" in message:
            self._conclude(Outcome.from_json(message["outcome"]))
        elif "lacks" in message:  # The server has started anew.
            self._sent = None
        elif message["offset"] == len(held := self._held.setdefault(message["island"], bytearray())):
            held += data
            self._hashes.setdefault(message["island"], hashlib.sha256()).update(data)

    def blobs(self) -> list[tuple[int, Blob]]:
        """With their islands, in the outcome's order."""
        assert self.outcome is not None
        return [
            (it.island, self._blob if it == self.label and self._blob else self._held[it.island])
            for it in self.outcome.blobs
        ]

    def _conclude(self, outcome: Outcome) -> None:
        wrong = [
            it.island
            for it in outcome.blobs
            if it != self.label and self._hashes.get(it.island, hashlib.sha256()).hexdigest() != it.checksum
        ]
        for island in wrong:  # They are streamed before the server has checked them.
            self._held.pop(island, None)
            self._hashes.pop(island, None)
        self._damaged += bool(wrong)
        if self._damaged == _MOST_DAMAGED:
            raise Damaged("the server's copy of a blob is damaged")
        self.outcome = None if wrong else outcome
