"""The rounds of one attempt at a job: outcomes in the database, and blobs on disk. No blob is ever opened.

Blobs are not synced, which would hold up every round. An island that finds one damaged after a power cut starts again
from a checkpoint.
"""

import os
import shutil
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from anyio.to_thread import run_sync
from sqlalchemy import Engine, bindparam, delete, insert, select, update
from sqlalchemy.orm import Session

from dtf.link.control import SAME_ORDER
from dtf.link.rounds import Kind, Label, Outcome, Seat
from dtf.pool.protocol.workers import Ending, Piece, Wish
from dtf.pool.refusal import Refusal
from dtf.pool.server.bells import Bells
from dtf.pool.server.ledger import Ledger
from dtf.pool.server.tables import Job, Round
from dtf.store.files import sha256

#: An island that is this far behind the last checkpoint starts again from that.
_KEPT_FOR_LAGGARDS_S = 3600
#: A blob is passed on in about this many frames, within those sizes. Smaller ones would cost more work than time.
_FRAMES, _LEAST_FRAME_BYTES, _FRAME_BYTES = 12, 1 << 14, 1 << 18
_THIS = Round.job_number == bindparam("job")
_ADD, _FIND = insert(Round), select(Round.outcome).where(_THIS, Round.number == bindparam("round"))

Frame = tuple[dict[str, Any], bytes]


class Reader(NamedTuple):
    seat: Seat
    worker_id: str
    #: The first round that it may still need, apart from those of the setup.
    position: int


class Rounds:
    def __init__(self, db: Session, job: Job, folder: Path, bells: Bells, tell: Callable[[str], None]) -> None:
        """`tell` adds a line to the job's log."""
        assert job.founders is not None and isinstance(db.bind, Engine)
        self._engine, self._job, self._bells, self._tell = db.bind, job.number, bells, tell
        self.folder, self.bell = folder, f"round of {job.id}"
        last = db.scalar(select(Round).where(_THIS).order_by(Round.number.desc()).limit(1), {"job": job.number})
        self._last = None if last is None else Outcome.from_json(last.outcome)
        self.ledger = Ledger(0, [Seat(*it) for it in job.founders], "setup")
        if last is not None and self._last is not None:
            self.ledger = Ledger(last.number + 1, self._last.members, last.kind)
        #: The first round that the server's checkpoint does not cover.
        self.covered, self._is_elastic = job.covered, job.is_elastic
        #: The islands whose tasks have not ended.
        self.readers: dict[int, Reader] = {}
        #: Those that have fallen silent or ended, each with how unless it finished, and those that say they leave.
        self.lost: dict[int, Ending | None] = {}
        self.left: set[int] = set()
        #: False once a member has failed, so that an error in the script does not go round the whole room.
        self.may_be_empty, self._is_over = True, False
        folder.mkdir(parents=True, exist_ok=True)
        self.held_bytes = sum(path.stat().st_size for path in folder.iterdir())
        #: Of the open round's blobs, the bytes that have come, and those that are being passed on.
        self._arriving: dict[int, int] = {}
        self._offered: dict[int, int] = {}

    @property
    def keeper(self) -> int:
        """The island that has rank 0, and whose files are the job's."""
        return self.ledger.members[0].island

    def wants(self, island: int, number: int) -> bool:
        if self._is_over:
            raise Refusal(410, "That task is over, and its job may be running elsewhere.")
        if number > self.ledger.number:
            raise Refusal(410, "the server has lost rounds that this island has seen")
        return number == self.ledger.number and self.ledger.awaits(island)

    async def receive(self, island: int, number: int, piece: Piece, chunks: AsyncIterator[bytes]) -> int:
        """Returns the bytes that it has of the blob, or all of them if it wants no more."""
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
                    raise Refusal(422, "The blob is longer than the size that it was sent with.")
                written = file.write(chunk)
                self._arriving[island] = at = at + written
                self.held_bytes += written
                if at - self._offered.get(island, 0) >= frame_bytes or at == piece.size:
                    self._offered[island] = at
                    self._bells.ring(self.bell)
        if self.wants(island, number) and self._arriving.get(island, 0) >= piece.size:
            await self._take(Label(island, piece.size, piece.checksum), number, piece)
        return self._arriving.get(island, 0) if self.wants(island, number) else piece.size

    async def _take(self, label: Label, number: int, piece: Piece) -> None:
        path = self._path(number, label.island)
        found = _describe(path) if label.size <= _FRAME_BYTES else await run_sync(_describe, path)
        if not self.wants(label.island, number):
            return
        if found != label[1:]:
            self._remove(path)
            self._arriving[label.island] = self._offered[label.island] = 0
            self._tell(f"The blob of {self._name(label.island)} has the wrong checksum, and is left out.")
            raise Refusal(422, "its blob had the wrong checksum")
        self.ledger.hand_in(label, piece.kind, piece.patience_s, time.monotonic())
        self.close_if_due()

    def enter(self, island: int, number: int, kind: Kind) -> None:
        """Before an island is sent a round."""
        self.wants(island, number)
        if reader := self.readers.get(island):
            self.readers[island] = reader._replace(position=max(number, reader.position))
            if number == self.ledger.number and reader.seat not in self.ledger.members:
                self.ledger.knock(reader.seat, kind)
                self.close_if_due()
        if number < self.ledger.number and self._outcome(number) is None:
            raise Refusal(410, "it had fallen too far behind the other islands")

    def require_members(self) -> None:
        for seat in self.ledger.lacks(self.lost.keys() | self.left):
            if seat.island in self.lost and self.lost[seat.island] is None:
                raise Refusal(409, f"The script has ended on {seat.name}, while other ranks wait for it. {SAME_ORDER}.")
            raise Refusal(410, f"it cannot go on without {seat.name}")

    def next_frame(self, island: int, number: int, wish: Wish) -> Frame | None:
        """What the island lacks of a round, if there is any now. `wish` is brought up to date."""
        if self.wants(island, number) and wish.has_sent:
            return {"lacks": True}, b""
        outcome = self._outcome(number) if number < self.ledger.number else None
        sizes = {it.island: it.size for it in outcome.blobs} if outcome else self._offered
        for other, size in sizes.items() if outcome or number == self.ledger.number else ():
            if other != island and (offset := wish.have.get(other, 0)) < size:
                wish.have[other] = min(size, offset + _FRAME_BYTES)
                with suppress(FileNotFoundError), self._path(number, other).open("rb", buffering=0) as file:
                    return {"island": other, "offset": offset}, os.pread(
                        file.fileno(), wish.have[other] - offset, offset
                    )
                return {"island": other, "offset": offset}, b""  # Its checksum will tell.
        return None if outcome is None else ({"outcome": outcome.to_json()}, b"")

    def close_if_due(self) -> None:
        ledger, gone = self.ledger, self.lost.keys() | self.left
        if (outcome := ledger.judge(gone, time.monotonic(), may_be_empty=self.may_be_empty)) is None:
            return
        number, before = ledger.number, ledger.members
        row = {"number": number, "kind": ledger.kind, "outcome": outcome.to_json(), "closed": time.time()}
        with self._engine.begin() as db:
            db.execute(_ADD, {"job_number": self._job, **row})
            if ledger.kind == "elastic" and not self._is_elastic:
                db.execute(update(Job).where(Job.number == self._job).values(is_elastic=True))
        self._is_elastic |= ledger.kind == "elastic"
        ledger.advance(outcome, time.monotonic())
        for island in {seat.island for seat in before} - {it.island for it in outcome.blobs}:
            self._remove(self._path(number, island))
        self._last, self._arriving, self._offered = outcome, {}, {}
        self._bells.ring(self.bell)
        if outcome.members != before:
            self._bells.ring(*(reader.worker_id for reader in self.readers.values()))
            self._announce(before, outcome.members, gone)

    def _announce(self, before: list[Seat], after: list[Seat], gone: set[int]) -> None:
        changes = [
            f"{seat.name} {self._fate(seat.island) if seat.island in gone else 'missed the deadline'}"
            for seat in before
            if seat not in after
        ]
        changes += [f"{seat.name} has caught up and joins" for seat in after if seat not in before]
        self._tell(f"{'; '.join(changes)}. Going on with {sum(it.ranks for it in after)} rank(s).")

    def _fate(self, island: int) -> str:
        ending = self.lost.get(island)
        if ending is not None and ending.how == "lost":
            return "was lost"
        return "has left" + (f" ({ending.text.rstrip('.')})" if ending and ending.text else "")

    def prune(self, *, is_crowded: bool) -> None:
        """Drop the rounds that nobody can need. Each member has all but the last, which also says who they are."""
        end = self.ledger.number - 1
        if self.ledger.kind == "fixed":
            is_spent = Round.number < end
        elif is_crowded:  # Or the step would never end after which a checkpoint could make room.
            is_spent = (Round.kind == "elastic") & (Round.number < end)
        else:
            passed = min((reader.position for reader in self.readers.values()), default=end)
            is_spent = (Round.kind == "elastic") & (Round.number < min(self.covered, end))
            is_spent &= (Round.number < passed) | (Round.closed < time.time() - _KEPT_FOR_LAGGARDS_S)
        with self._engine.begin() as db:
            spent = db.execute(select(Round.number, Round.outcome).where(_THIS, is_spent), {"job": self._job}).all()
            if spent:
                db.execute(delete(Round).where(_THIS, is_spent), {"job": self._job})
        for number, outcome in spent:
            for island, *_ in outcome["blobs"]:
                self._remove(self._path(number, island))

    def discard(self) -> None:
        self._is_over = True
        self._bells.ring(self.bell)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _outcome(self, number: int) -> Outcome | None:
        if number == self.ledger.number - 1:
            return self._last
        with self._engine.begin() as db:
            found = db.scalar(_FIND, {"job": self._job, "round": number})
        return None if found is None else Outcome.from_json(found)

    def _name(self, island: int) -> str:
        return next(seat.name for seat in self.ledger.members if seat.island == island)

    def _path(self, number: int, island: int) -> Path:
        return self.folder / f"{number}-{island}"

    def _remove(self, path: Path) -> None:
        with suppress(FileNotFoundError):
            self.held_bytes -= path.stat().st_size
            path.unlink()


def _describe(path: Path) -> tuple[int, str] | None:
    """Its size and its checksum."""
    with suppress(FileNotFoundError):
        return path.stat().st_size, sha256(path)
    return None
