"""The routes of rounds, with workers that only talk."""

import hashlib
import json
from pathlib import Path

import pytest

from dtf.pool.connection import Refused
from dtf.pool.protocol.workers import BlobReceipt, Outputs, OutputsReceipt, RoundRequest
from dtf.pool.worker.outbox import Outbox
from dtf.pool.worker.uploader import InheritedFiles
from tests.lab.commands import wait_until
from tests.lab.pool import PATIENT, Talker, server

pytestmark = pytest.mark.slow


class Island(Talker):
    def send(self, number, blob, start=0, stop=None, **changed):
        about = {"size": len(blob), "checksum": hashlib.sha256(blob).hexdigest(), "kind": "elastic", **changed}
        path = f"/tasks/{self.order.id}/rounds/{number}"
        return self.connection.ask(BlobReceipt, "PUT", path, blob[start:stop], offset=start, **about).have

    def fetch(self, number, **wish):
        stream, frames = (
            self.connection.send("POST", f"/tasks/{self.order.id}/rounds/{number}", RoundRequest(**wish)),
            [],
        )
        while stream:
            middle = 12 + int.from_bytes(stream[:4], "big")
            end = middle + int.from_bytes(stream[4:12], "big")
            frames.append((json.loads(stream[12:middle]), stream[middle:end]))
            stream = stream[end:]
        return frames

    def offer(self, tree, **fields):
        return self.connection.ask(
            OutputsReceipt, "PUT", f"/tasks/{self.order.id}/outputs", Outputs(tree=tree, **fields)
        ).tree


@pytest.fixture
def pair(request):
    with server(*PATIENT, *getattr(request, "param", ())) as made:
        room = made.room()
        islands = [Island(room, name) for name in ("ada", "bo")]
        Path("train.py").touch()
        job = room.pool.submit("train.py", n=2)
        for island in islands:
            island.order = island.take()
        yield made, job, *islands


def test_transfers_go_on_where_they_broke_off_through_a_restart(pair):
    made, job, ada, bo = pair
    assert (ada.send(0, b"0123456789", 0, 4), ada.send(0, b"0123456789", 2, 9), bo.send(0, b"other")) == (4, 4, 5)
    made.kill()
    made.up()
    assert ada.send(0, b"0123456789", 0, 0) == 4 and ada.send(0, b"0123456789", 4) == 10
    assert bo.fetch(0, has_sent=True) == [({"lacks": True}, b"")] and bo.send(0, b"other", 0, 0) == 5
    (piece, rest), (closed, _) = frames = bo.fetch(0, have={0: 7})
    assert (piece, rest) == ({"island": 0, "offset": 7}, b"789")
    assert [size for _, size, _ in closed["outcome"]["blobs"]] == [10, 5]
    assert ada.send(0, b"too late") == 8
    made.kill()
    made.up()
    assert bo.fetch(0, have={0: 7}) == frames
    with pytest.raises(Refused, match="wrong checksum"):
        bo.send(1, b"garbled", checksum="0" * 64)
    with pytest.raises(Refused, match="lost rounds"):
        bo.fetch(2)
    assert "The blob of bo has the wrong checksum" in "".join(job.logs())


def test_rounds_go_once_a_checkpoint_covers_them_and_the_newest_checkpoint_stays(pair):
    made, job, ada, bo = pair

    def held():
        return sorted({int(path.name.split("-")[0]) for path in made.home.glob("rooms/*/rounds/*/*")})

    for number in range(6):
        for island in ada, bo:
            island.send(number, b"blob", kind="elastic" if number else "setup")
        ada.fetch(number), bo.fetch(min(number, 3))
    first, second = ada.write(ada.order, {"a": b"1"}), bo.write(bo.order, {"b": b"2"})
    assert ada.offer(first, covered=4) is None and job.status().outputs == [first, None]
    wait_until(lambda: held() == [0, 3, 4, 5])
    bo.fetch(5)
    wait_until(lambda: held() == [0, 4, 5])
    with pytest.raises(Refused, match="too far behind"):
        bo.fetch(2)
    assert bo.offer(second, covered=6) == first and bo.offer(second, covered=6, after=first) is None
    assert ada.offer(first, covered=5, after=second) is None and job.status().outputs[0] == second


@pytest.mark.parametrize("pair", [["--room-quota", "1MB"]], indirect=True)
def test_rounds_that_would_fill_the_room_are_dropped_without_a_checkpoint(pair):
    made, _, *islands = pair
    for number in range(3):
        for island in islands:
            island.send(number, bytes(100_000))
    wait_until(lambda: len(list(made.home.glob("rooms/*/rounds/*/*"))) == 2)


def test_a_new_keeper_passes_on_what_it_has_nothing_newer_for(pair):
    ada = pair[2]
    early, late = (f"{run}/checkpoints/step-{step:08}/manifest.json" for run, step in (("first", 9), ("second", 2)))
    Path("job").mkdir()
    outbox = Outbox(Path("job").absolute(), Path("outbox").absolute(), data=(), restored=())
    inherited = InheritedFiles(outbox)

    def write(*paths):
        for path in map(Path("job").joinpath, paths):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(path.read_bytes() + b"+" if path.exists() else b"ours")
        outbox.finish(cut_at=None, every_checkpoint=False)
        return {path: file.read_bytes() for path, file in inherited.files.items()}

    write("best")
    outbox.note_upload()
    write("log", newer := late.replace("2", "3"))
    inherited.take(ada.connection, ada.write(ada.order, dict.fromkeys(["best", "log", "x", early, late], b"theirs")))
    assert write() == {**dict.fromkeys(["best", "x", early], b"theirs"), "log": b"ours", newer: b"ours"}
    assert write("best")["best"] == b"ours+"
