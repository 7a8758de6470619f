"""What islands and their server say of rounds, and an island's side of one round. Pure: it does no I/O.

In a round each member uploads one blob. The server closes the round, and stores its *outcome*: whose blobs count, in
which order, and who the members of the next round are. Whatever the server has stored never changes.
"""

import hashlib
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypedDict

from dtf.errors import DtfError
from dtf.rpc.island import Seat

#: The most that one request's body, or its answer's, may hold.
PIECE_BYTES = 16 << 20
_MOST_DAMAGED = 3

#: An `elastic` round closes without a member that is late or gone, and lets newcomers in. The others need every member.
#: A `setup` round is kept for newcomers to replay. After a `fixed` one there can be no newcomer.
Kind = Literal["setup", "fixed", "elastic"]
Blob = bytes | bytearray


class Label(NamedTuple):
    """All that the server knows of a blob."""

    island: int
    size: int
    checksum: str


@dataclass(frozen=True)
class Outcome:
    """A closed round: the blobs that count, in order, and the members of the next round."""

    blobs: list[Label]
    #: Oldest first.
    members: list[Seat]

    def to_json(self) -> dict[str, Any]:
        return {"blobs": self.blobs, "members": self.members}

    @staticmethod
    def from_json(found: dict[str, Any]) -> "Outcome":
        return Outcome([Label(*label) for label in found["blobs"]], [Seat(*seat) for seat in found["members"]])


class DownloadRequest(TypedDict):
    """What an island has of a round so far."""

    #: By island, the bytes of its blob that have arrived.
    have: dict[int, int]
    has_sent: bool


class Damaged(DtfError):
    """The server's copy of a blob is not the one that was sent."""


class Transfers:
    """The state of an island's upload and downloads in one round. Without a `blob`, it only downloads.

    Any request may be lost, repeated or cut short.
    """

    def __init__(self, island: int, blob: Blob | None) -> None:
        self._blob = blob
        self.label = None if blob is None else Label(island, len(blob), hashlib.sha256(blob).hexdigest())
        #: How many bytes of the blob the server has; None where that is in doubt.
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

    def on_receipt(self, have: int | None) -> None:
        """Take the server's answer to an upload: how many bytes it has, or None if no answer came."""
        self._sent = have

    def download_request(self) -> DownloadRequest:
        """What the server needs to know to go on with the download."""
        return {"have": {island: len(held) for island, held in self._held.items()}, "has_sent": self.has_sent}

    def on_frame(self, message: dict[str, Any], data: bytes) -> None:
        """Take one frame of a download."""
        if "outcome" in message:
            self._conclude(Outcome.from_json(message["outcome"]))
        elif "lacks" in message:  # The server has started anew.
            self._sent = None
        elif message["offset"] == len(held := self._held.setdefault(message["island"], bytearray())):
            held += data
            self._hashes.setdefault(message["island"], hashlib.sha256()).update(data)

    def blobs(self) -> list[tuple[int, Blob]]:
        """The blobs that count, each with its island, in the outcome's order."""
        assert self.outcome is not None
        return [
            (label.island, self._blob if label == self.label and self._blob else self._held[label.island])
            for label in self.outcome.blobs
        ]

    def _conclude(self, outcome: Outcome) -> None:
        wrong = [
            label.island
            for label in outcome.blobs
            if label != self.label and self._hashes.get(label.island, hashlib.sha256()).hexdigest() != label.checksum
        ]
        for island in wrong:  # They are streamed before the server has checked them.
            self._held.pop(island, None)
            self._hashes.pop(island, None)
        if wrong:
            self._damaged += 1
        if self._damaged == _MOST_DAMAGED:
            raise Damaged("the server's copy of a blob is damaged")
        self.outcome = None if wrong else outcome
