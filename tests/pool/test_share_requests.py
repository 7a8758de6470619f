"""The first worker's tree, when the other workers' shares are late, lost or damaged. The server is real."""

import os
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from dtf.checkpoint.format.manifest import FileChecksum, Manifest
from dtf.pool import transfer
from dtf.pool.connection import Refused
from dtf.pool.protocol.workers import Address, Ending, ShareRequest
from dtf.pool.trees import Packer, Tree, hash_of
from dtf.pool.worker.checkpoints import stored_checkpoints
from dtf.pool.worker.jobdir import JobDirectory
from dtf.pool.worker.outbox import Outbox
from dtf.pool.worker.share_collector import ShareCollector
from dtf.pool.worker.share_uploader import ShareUploader
from tests.lab.commands import wait_until
from tests.lab.pool import Talker

FINISHED, BROKEN = Ending(how="finished", code=0), Ending(how="broken")


def quiet(*_):
    pass


def save(step, run="run", age_s=10):
    """Write a checkpoint, with one file on each of two machines. Returns all its files."""
    shares = {f"model-{node}.safetensors": f"{step} of {node}".encode() for node in (0, 1)}
    checksums = {name: FileChecksum(len(data), hash_of(data)) for name, data in shares.items()}
    manifest, folder = {"manifest.json": Manifest(step, checksums, {}).to_bytes()}, f"{run}/checkpoints/step-{step:08}"
    for node, share in enumerate(shares.items()):
        Path(f"job-{node}", folder).mkdir(parents=True)
        for name, data in (share, *manifest.items()):
            (path := Path(f"job-{node}", folder, name)).write_bytes(data)
            os.utime(path, (time.time() - age_s,) * 2)
    return {f"{folder}/{name}": data for name, data in (shares | manifest).items()}


class Pair:
    """The uploading halves of a job's two workers."""

    def __init__(self, room):
        talkers = [Talker(room, name) for name in "ab"]
        for talker in talkers:
            talker.report.address = Address(host="127.0.0.1", port=1, secret="0" * 8)
            talker.say()
        for talker in talkers:
            talker.report.reaches = [worker.id for worker in room.pool.workers()]
            talker.say()
        self.job = room.pool.submit("true", n=2, one_island=True)
        taken = sorted(((talker.take(), talker) for talker in talkers), key=lambda pair: pair[0].node)
        (self.first_order, self.first), (self.second_order, self.second) = taken
        self.outboxes, self.notes = [], []
        for node in (0, 1):
            Path(f"job-{node}").mkdir()
            self.outboxes.append(Outbox(Path(f"job-{node}"), Path(f"outbox-{node}"), data=(), restored=()))
        self.restore(Tree(bundles=[]))
        shipper = SimpleNamespace(note=self.notes.append, flush=quiet)
        self.uploader = ShareUploader(
            self.second.connection, self._order, JobDirectory(Path("job-1"), ()), self.outboxes[1], shipper
        )

    def _order(self):
        return next(iter(self.second.orders()), self.second_order)

    def restore(self, tree):
        connection = self.first.connection
        checkpoints = stored_checkpoints(connection, tree)
        self.collector = ShareCollector(connection, self.first_order.id, tree, checkpoints, self.notes.append)

    def upload(self, ending=None):
        """The first worker's next tree, as files."""
        self.outboxes[0].finish(cut_at=None, every_checkpoint=ending is FINISHED)
        name = self.collector.upload(self.outboxes[0].files, quiet, ending)
        self.collector.note_accepted()
        tree = transfer.get_tree(self.first.connection, name)
        return {path: transfer.read_file(self.first.connection, tree, path, 10**6) for path in tree.paths}


@pytest.fixture
def pair(room):
    made = Pair(room)
    yield made
    made.uploader.stop()


def test_a_checkpoint_whose_share_is_gone_or_damaged_never_replaces_a_whole_one(pair):
    pair.uploader.start()
    whole = save(1) | save(7, "other")
    assert pair.upload() == whole and not pair.collector.has_missed
    save(2)
    Path("job-1/run/checkpoints/step-00000002/model-1.safetensors").write_bytes(b"2 of X")
    assert pair.upload() == whole and pair.collector.has_missed
    save(3)
    Path("job-1/run/checkpoints/step-00000003/model-1.safetensors").unlink()
    Path("job-0/notes").write_bytes(b"news")
    assert pair.upload() == whole | {"notes": b"news"}
    save(4)
    manifest = Path("job-0/run/checkpoints/step-00000004/manifest.json")
    manifest.write_bytes(manifest.read_bytes()[:-9])
    assert pair.upload() == whole | {"notes": b"news"}
    later = save(5)
    assert {path: data for path, data in pair.upload().items() if path.startswith("run/")} == later


def test_a_run_that_only_the_first_machine_has_renamed_is_whole(pair):
    pair.uploader.start()
    files = save(1)
    Path("job-0/run").rename("job-0/final")
    assert pair.upload() == {path.replace("run/", "final/"): data for path, data in files.items()}


def test_the_shares_of_a_worker_that_has_ended_are_used_and_never_fetched_twice(pair):
    files = save(1) | save(2)
    Path("job-1/own").write_bytes(b"own")
    pair.outboxes[1].finish(cut_at=None, every_checkpoint=True)
    pair.uploader.send(quiet, FINISHED)
    pair.second.finish(pair.second_order)
    assert pair.upload(FINISHED) == files and not pair.notes
    assert pair.job.fetch("out") == [Path("out/own")]


def test_the_last_files_come_with_the_restored_checkpoint_if_a_share_is_lost(pair):
    earlier = save(1) | {"metrics.jsonl": b"1"}
    for number, data in enumerate(earlier.values()):
        Path(f"restored-{number}").write_bytes(data)
    paths = {path: Path(f"restored-{number}") for number, path in enumerate(earlier)}
    name = transfer.upload(pair.first.connection, Packer(), paths, quiet)  # As one worker does, in one bundle.
    pair.restore(transfer.get_tree(pair.first.connection, name))
    save(2)
    Path("job-0/metrics.jsonl").write_bytes(b"12")
    pair.second.connection.send("DELETE", "/worker")
    assert pair.upload(BROKEN) == earlier | {"metrics.jsonl": b"12"}
    assert "not kept" in pair.notes[0] and "run/checkpoints/step-00000002" in pair.notes[0]


def test_a_first_worker_that_has_broken_off_stops_the_others_and_waits_for_them(pair):
    files, uploaded = save(1), {}
    (waiting := threading.Thread(target=lambda: uploaded.update(pair.upload(BROKEN)), daemon=True)).start()
    wait_until(lambda: pair.second.orders()[0].stop)
    pair.uploader.send(quiet, BROKEN)
    pair.second.say(pair.second_order, ending=BROKEN)
    waiting.join(60)
    assert uploaded == files


def test_only_the_first_worker_asks_for_shares(pair):
    with pytest.raises(Refused, match="Only the first machine"):
        pair.second.connection.send("PUT", f"/tasks/{pair.second_order.id}/shares", ShareRequest(number=1, shares=[]))


def test_only_a_checkpoint_that_has_lasted_is_chosen_and_none_older_than_the_servers():
    def steps():
        return {path.split("/")[2] for path in outbox.files}

    Path("job-0").mkdir()
    outbox = Outbox(Path("job-0"), Path("outbox"), data=(), restored=(), has_shares=True)
    for step, age_s in ((1, 10), (2, 10), (3, 0)):
        save(step, age_s=age_s)
    with pytest.MonkeyPatch.context() as patch:
        now = Path("job-0/run/checkpoints/step-00000003/manifest.json").stat().st_mtime
        patch.setattr("dtf.pool.worker.outbox.time", SimpleNamespace(time=lambda: now))
        assert outbox.refresh() and steps() == {"step-00000002"}
        outbox.note_upload()
        Path("job-0/run/checkpoints/step-00000002/manifest.json").unlink()
        assert not outbox.refresh()
    outbox.finish(cut_at=None, every_checkpoint=False)
    assert steps() == {"step-00000003"}
