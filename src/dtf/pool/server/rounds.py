"""The rounds of one attempt at a job: outcomes in the database, and blobs on disk. No blob is ever opened.

Blobs are not synced, which would hold up every round. An island that finds one damaged after a power cut starts again
from a checkpoint.
"""

import os
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from anyio.to_thread import run_sync
from sqlalchemy import Engine, bindparam, delete, insert, select, update
from sqlalchemy.orm import Session

from dtf.files import sha256
from dtf.pool.protocol.workers import BlobPiece, Ending, RoundRequest
from dtf.pool.server import logs
from dtf.pool.server.islands import Islands
from dtf.pool.server.notifier import Notifier
from dtf.pool.server.open_round import OpenRound
from dtf.pool.server.tables import Job, Round
from dtf.rpc.control import SAME_ORDER
from dtf.rpc.http_server import ApiError
from dtf.rpc.island import Seat
from dtf.wan.protocol import Kind, Label, Outcome

#: An island that is this far behind the last checkpoint starts again from that.
_KEPT_FOR_LAGGARDS_S = 3600
#: A blob is passed on in about this many frames, within those sizes. Smaller ones would cost more work than time.
_FRAMES, _LEAST_FRAME_BYTES, _FRAME_BYTES = 12, 1 << 14, 1 << 18
_ADD = insert(Round)
_FIND = select(Round.outcome).where(Round.job_number == bindparam("job"), Round.number == bindparam("round"))

Frame = tuple[dict[str, Any], bytes]


class Reader(NamedTuple):
    """An island whose tasks have not ended, and for which old rounds are kept."""

    seat: Seat
    worker_id: str
    #: The first round that it may still need, apart from those of the setup.
    position: int


class Rounds:
    """Takes each island's blob for a round, passes it on to the others, and closes the round."""

    def __init__(self, db: Session, job: Job, folder: Path, notifier: Notifier) -> None:
        assert job.founders is not None and isinstance(db.bind, Engine)
        self._engine, self._job, self._job_id, self._notifier = db.bind, job.number, job.id, notifier
        self.folder, self.topic = folder, f"round of {job.id}"
        self._last: Outcome | None = None
        self.open_round = OpenRound(0, [Seat(*founder) for founder in job.founders], "setup")
        if last := db.scalar(select(Round).filter_by(job_number=job.number).order_by(Round.number.desc()).limit(1)):
            self._last = Outcome.from_json(last.outcome)
            self.open_round = OpenRound(last.number + 1, self._last.members, last.kind)
        #: The first round that the server's checkpoint does not cover.
        self.covered, self._is_elastic = job.covered, job.is_elastic
        self._readers: dict[int, Reader] = {}
        #: The islands that are silent or have ended (with None if they finished), and those that said they leave.
        self._lost: dict[int, Ending | None] = {}
        self.left: set[int] = set()
        #: False once a member has failed, so that an error in the script is not retried on every worker in the room.
        self._may_be_empty, self._is_over = True, False
        folder.mkdir(parents=True, exist_ok=True)
        self.held_bytes = sum(path.stat().st_size for path in folder.iterdir())
        #: Of the open round's blobs, the bytes that have come, and those that are being passed on.
        self._arriving: dict[int, int] = {}
        self._offered: dict[int, int] = {}

    @property
    def leader(self) -> int:
        """The island that has rank 0, and whose files are the job's."""
        return self.open_round.members[0].island

    def update(self, islands: Islands) -> None:
        """Take in which islands are lost, and which still read."""
        self._may_be_empty = not (islands.has_failed or islands.has_finished)
        self._lost = {number: island.trouble for number, island in islands.all.items() if island.is_lost}
        for number, island in islands.all.items():
            if island.is_lost:
                self._readers.pop(number, None)
            elif number not in self._readers:
                self._readers[number] = Reader(island.seat, island.tasks[0].worker_id, island.tasks[0].covered)

    def wants(self, island: int, number: int) -> bool:
        """Whether round `number` is open and waits for that island's blob. Raises a 410 if the island cannot go on."""
        if self._is_over:
            raise ApiError(410, "That task is over, and its job may be running elsewhere.")
        if number > self.open_round.number:
            raise ApiError(410, "the server has lost rounds that this island has seen")
        return number == self.open_round.number and self.open_round.awaits(island)

    async def receive(self, island: int, number: int, piece: BlobPiece, chunks: AsyncIterator[bytes]) -> int:
        """Append a piece to an island's blob. Returns the bytes stored, or the blob's size if no more is wanted."""
        if not self.wants(island, number):
            return piece.size
        path, at = self._path(number, island), piece.offset
        frame_bytes = min(max(piece.size // _FRAMES, _LEAST_FRAME_BYTES), _FRAME_BYTES)
        with path.open("ab", buffering=0) as file:
            self._arriving[island] = file.tell()
            async for chunk in chunks:
                # A request that has been given up can still be running beside its successor.
                if not self.wants(island, number) or self._arriving.get(island) != at:
                    break
                if at + len(chunk) > piece.size:
                    raise ApiError(422, "The blob is longer than the size that it was sent with.")
                written = file.write(chunk)
                self._arriving[island] = at = at + written
                self.held_bytes += written
                if at - self._offered.get(island, 0) >= frame_bytes or at == piece.size:
                    self._offered[island] = at
                    self._notifier.notify(self.topic)
        if self.wants(island, number) and self._arriving.get(island, 0) >= piece.size:
            await self._accept_blob(Label(island, piece.size, piece.checksum), number, piece)
        return self._arriving.get(island, 0) if self.wants(island, number) else piece.size

    async def _accept_blob(self, label: Label, number: int, piece: BlobPiece) -> None:
        path = self._path(number, label.island)
        found = _size_and_checksum(path) if label.size <= _FRAME_BYTES else await run_sync(_size_and_checksum, path)
        if not self.wants(label.island, number):
            return
        if found != label[1:]:
            self._remove(path)
            self._arriving[label.island] = self._offered[label.island] = 0
            name = next(seat.name for seat in self.open_round.members if seat.island == label.island)
            self._note(f"The blob of {name} has the wrong checksum, and is left out.")
            raise ApiError(422, "its blob had the wrong checksum")
        self.open_round.hand_in(label, piece.kind, piece.patience_s, time.monotonic())
        self.close_if_due()

    def enter(self, island: int, number: int, kind: Kind) -> None:
        """Record that an island asks for round `number`. An island that is no member asks to join the open round."""
        self.wants(island, number)
        if reader := self._readers.get(island):
            self._readers[island] = reader._replace(position=max(number, reader.position))
            if number == self.open_round.number and reader.seat not in self.open_round.members:
                self.open_round.request_join(reader.seat, kind)
                self.close_if_due()
        if number < self.open_round.number and self._outcome(number) is None:
            raise ApiError(410, "it had fallen too far behind the other islands")

    def require_members(self) -> None:
        """Raise an error if the open round needs an island that has gone."""
        for seat in self.open_round.lacks(self._lost.keys() | self.left):
            if seat.island in self._lost and self._lost[seat.island] is None:
                ended = f"The script has ended on {seat.name}, while other ranks wait for it."
                raise ApiError(409, f"{ended} {SAME_ORDER}.")
            raise ApiError(410, f"it cannot go on without {seat.name}")

    def next_frame(self, island: int, number: int, request: RoundRequest) -> Frame | None:
        """The next bytes of a round that the island lacks, or its outcome, or None for now. Updates `request`."""
        if self.wants(island, number) and request.has_sent:
            return {"lacks": True}, b""
        outcome = self._outcome(number) if number < self.open_round.number else None
        sizes = {label.island: label.size for label in outcome.blobs} if outcome else self._offered
        for other, size in sizes.items() if outcome or number == self.open_round.number else ():
            if other != island and (offset := request.have.get(other, 0)) < size:
                request.have[other] = min(size, offset + _FRAME_BYTES)
                data = b""  # If the file is gone, the blob's checksum will tell.
                with suppress(FileNotFoundError), self._path(number, other).open("rb", buffering=0) as file:
                    data = os.pread(file.fileno(), request.have[other] - offset, offset)
                return {"island": other, "offset": offset}, data
        return None if outcome is None else ({"outcome": outcome.to_json()}, b"")

    def close_if_due(self) -> None:
        """If the open round can close, store its outcome and open the next."""
        open_round, gone = self.open_round, self._lost.keys() | self.left
        if (outcome := open_round.judge(gone, time.monotonic(), may_be_empty=self._may_be_empty)) is None:
            return
        number, before = open_round.number, open_round.members
        row = {"number": number, "kind": open_round.kind, "outcome": outcome.to_json(), "closed": time.time()}
        with self._engine.begin() as db:
            db.execute(_ADD, {"job_number": self._job, **row})
            if open_round.kind == "elastic" and not self._is_elastic:
                db.execute(update(Job).where(Job.number == self._job).values(is_elastic=True))
        self._is_elastic |= open_round.kind == "elastic"
        open_round.advance(outcome, time.monotonic())
        for island in {seat.island for seat in before} - {label.island for label in outcome.blobs}:
            self._remove(self._path(number, island))
        self._last, self._arriving, self._offered = outcome, {}, {}
        self._notifier.notify(self.topic)
        if outcome.members != before:
            self._notifier.notify(*(reader.worker_id for reader in self._readers.values()))
            self._announce(before, outcome.members, gone)

    def _announce(self, before: list[Seat], after: list[Seat], gone: set[int]) -> None:
        changes = [
            f"{seat.name} {self._describe_departure(seat.island) if seat.island in gone else 'missed the deadline'}"
            for seat in before
            if seat not in after
        ]
        changes += [f"{seat.name} has caught up and joins" for seat in after if seat not in before]
        self._note(f"{'; '.join(changes)}. Going on with {sum(seat.ranks for seat in after)} rank(s).")

    def _describe_departure(self, island: int) -> str:
        ending = self._lost.get(island)
        if ending is not None and ending.how == "lost":
            return "was lost"
        return "has left" + (f" ({ending.text.rstrip('.')})" if ending and ending.text else "")

    def prune(self, *, is_crowded: bool) -> None:
        """Delete the rounds that no island can need. The last is kept: members may lack it, and it lists them."""
        end = self.open_round.number - 1
        if self.open_round.kind == "fixed":
            is_obsolete = Round.number < end
        elif is_crowded:  # Or the step would never end after which a checkpoint could make room.
            is_obsolete = (Round.kind == "elastic") & (Round.number < end)
        else:
            passed = min((reader.position for reader in self._readers.values()), default=end)
            is_obsolete = (Round.kind == "elastic") & (Round.number < min(self.covered, end))
            is_obsolete &= (Round.number < passed) | (Round.closed < time.time() - _KEPT_FOR_LAGGARDS_S)
        is_obsolete &= Round.job_number == self._job
        with self._engine.begin() as db:
            if obsolete := db.execute(select(Round.number, Round.outcome).where(is_obsolete)).all():
                db.execute(delete(Round).where(is_obsolete))
        for number, outcome in obsolete:
            for island, *_ in outcome["blobs"]:
                self._remove(self._path(number, island))

    def end(self) -> None:
        """End the attempt's rounds, so that every request for them fails."""
        self._is_over = True
        self._notifier.notify(self.topic)

    def _outcome(self, number: int) -> Outcome | None:
        if number == self.open_round.number - 1:
            return self._last
        with self._engine.begin() as db:
            found = db.scalar(_FIND, {"job": self._job, "round": number})
        return None if found is None else Outcome.from_json(found)

    def _note(self, text: str) -> None:
        with self._engine.begin() as db:
            logs.note(db, self._job, text)
        self._notifier.notify(self._job_id)

    def _path(self, number: int, island: int) -> Path:
        return self.folder / f"{number}-{island}"

    def _remove(self, path: Path) -> None:
        with suppress(FileNotFoundError):
            self.held_bytes -= path.stat().st_size
            path.unlink()


def _size_and_checksum(path: Path) -> tuple[int, str] | None:
    """A file's size and checksum, or None if it is gone."""
    with suppress(FileNotFoundError):
        return path.stat().st_size, sha256(path)
    return None
