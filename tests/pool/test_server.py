"""What the server keeps: through kills, collections and backups."""

import asyncio
import random
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from dtf.errors import DtfError
from dtf.log import get_logger
from dtf.pool import data_dir
from dtf.pool.connection import Refused
from dtf.pool.protocol.workers import News
from dtf.pool.server import maintenance, tables
from dtf.pool.server.state import ServerState, Settings
from dtf.pool.trees import hash_of
from tests.lab.commands import dtf, wait_until
from tests.lab.pool import PATIENT, Room, Talker, server

pytestmark = pytest.mark.slow

DAY_S = 86400


@pytest.mark.long
@pytest.mark.parametrize("kills", [3, pytest.param(60, marks=pytest.mark.long)])
def test_no_kill_loses_what_was_acknowledged_or_stores_it_twice(kills):
    with server(*PATIENT) as made:
        room, rng, is_over, done = made.room(), random.Random(kills), threading.Event(), {}
        pool, talker = room.pool, Talker(room)

        def work():
            while not is_over.is_set():
                job, result = pool.submit("true"), rng.randbytes(rng.randrange(1 << 20))
                order = talker.take()
                for step in range(5):
                    talker.tell(order, f"{step}\n", [step])
                talker.write(order, {"result": result})
                talker.finish(order)
                done[job.id] = result
            done["all"] = None

        (worker := threading.Thread(target=work)).start()
        try:
            for _ in range(kills):
                wait_until(lambda before=len(done): len(done) > before)  # noqa: B008
                time.sleep(rng.random() * 0.3)
                made.kill()
                made.up()
        finally:
            is_over.set()
            worker.join()
        assert done.pop("all", "the thread failed") is None and len(done) >= kills
        assert [info.id for info in pool.jobs(None)] == list(done)
        for job_id, result in done.items():
            job = pool.job(job_id)
            assert (job.wait(30).state, job.status().attempts) == ("done", 1)
            assert "".join(job.logs()).splitlines()[1:] == list("01234")
            assert [record["step"] for record in job.metrics()] == [0, 1, 2, 3, 4]
            assert job.fetch(job_id)[0].read_bytes() == result


def test_a_job_moves_only_when_it_can_and_its_old_worker_then_has_no_say():
    with server("--worker-timeout", 2) as made:
        room = made.room()
        job, first = room.pool.submit("true"), Talker(room, "first")
        order = first.take()
        first.tell(order, "\x1b]0;title\x07\x1b[31mred\n", range(10))
        saved = first.write(order, {"checkpoint": b"5"})
        wait_until(lambda: "no word from first" in (job.status().reason or ""))
        assert job.status().state == "running"
        first.say()
        assert first.orders()[0].id == order.id
        second = Talker(room, "second")
        again = second.take()
        assert again.restore == saved and first.orders() == []
        with pytest.raises(Refused, match="task is over"):
            first.write(order, {"checkpoint": b"stale"})
        first.finish(order)
        second.tell(again, "", [5, 6, 7, 6])
        second.connection.send("POST", f"/tasks/{again.id}/news", News(number=1, log="repeated"))
        assert [record["step"] for record in job.metrics()] == [0, 1, 2, 3, 4, 5, 6]
        assert job.status().state == "running" and (job.status().steps, job.status().loss) == (7, 1 / 7)
        log = "".join(job.logs())
        assert "repeated" not in log and "\x1b" not in log and "red\n" in log and "no word from first" in log


def test_a_job_that_has_had_gpus_waits_for_gpus(room):
    job, gpu, cpu = room.pool.submit("true"), Talker(room), Talker(room, "cpu", devices=0)
    gpu.take()
    cpu.report = gpu.report.model_copy(update={"kind": "cpu", "tasks": []})
    cpu.say()
    gpu.connection.send("DELETE", "/worker")
    wait_until(lambda: cpu.say() or job.status().reason == "no worker lends a GPU")


def test_the_log_is_rotated_and_holds_no_token(tmp_path, monkeypatch):
    monkeypatch.setattr(data_dir, "_LOG_BYTES", 1000)
    with data_dir.lock_data_dir(tmp_path / "worker", "worker"):
        for _ in range(200):
            get_logger().info("A request with %s came.", f"dtf_lender_{'s' * 32}")
    logs = list(tmp_path.glob("worker/worker.log*"))
    assert len(logs) == 6 and all("with dtf_lender_... came" in log.read_text() for log in logs)
    assert not any("sss" in log.read_text() or log.stat().st_size > 1000 for log in logs)


def test_a_sweep_submits_one_folder_from_many_threads(room):
    Path("train.py").touch()
    with room.pool as pool, ThreadPoolExecutor(8) as threads:
        assert len({job.id for job in threads.map(pool.submit, ["train.py"] * 100)}) == 100


def test_long_logs_metrics_and_lists_come_in_pages(room):
    job, talker = room.pool.submit("true"), Talker(room)
    order = talker.take()
    for at in range(4):
        talker.tell(order, str(at) * 500_000, range(at * 700, (at + 1) * 700))
    assert "".join(job.logs()).endswith("".join(str(at) * 500_000 for at in range(4)))
    assert [record["step"] for record in job.metrics()] == list(range(2800))
    pool = room.pool
    later = [pool.submit("true") for _ in range(5)]
    for each in later[1:]:
        assert each.cancel().state == "cancelled"
    assert [listed.id for listed in pool.jobs(2)] == [listed.id for listed in (job, later[0], *later[-2:])]
    with pytest.raises(TimeoutError, match=r"still queued \(waiting for 1 GPU"):
        later[0].wait(1)


@pytest.mark.long
def test_old_blobs_are_collected_and_a_backup_is_whole(tmp_path):
    def stored(folder):
        return {path.read_bytes() for path in folder.glob("rooms/*/blobs/*/*")}

    def collect(folder, after_s):
        core = ServerState(Settings(folder, "", "", keep_days=30, room_quota_bytes=1 << 30, worker_timeout_s=30))
        asyncio.run(maintenance.collect(core, time.time() + after_s))
        core.engine.dispose()
        return stored(folder) & {b"code", b"old", b"new", b"stray", b"waiting"}

    Path("project").mkdir()
    with server(*PATIENT, home=tmp_path / "pool") as made, pytest.MonkeyPatch.context() as patch:
        patch.chdir("project")
        room = made.room()
        Path("a.py").write_text("code")
        job, talker = room.pool.submit("a.py"), Talker(room)
        order = talker.take()
        talker.write(order, {"model": b"old"})
        assert dtf("server", "--data", made.home, "--backup", tmp_path / "copy").returncode == 0
        talker.write(order, {"model": b"new"})
        talker.tell(order, "words", [0])
        talker.finish(order)
        job.wait(30)
        Path("a.py").write_text("waiting")
        room.pool.submit("a.py", n=9)
        room.ask("PUT", f"/blobs/{hash_of(b'stray')}", content=b"stray")
        assert dtf("server", "--data", made.home, "--backup", tmp_path / "copy").returncode == 0
        for words, error in [([], "Another server is using"), (["--backup", "."], "holds other files")]:
            assert error in dtf("server", "--port", 0, "--data", made.home, *words).stderr
    assert collect(made.home, 60) == {b"code", b"old", b"new", b"stray", b"waiting"}
    assert collect(made.home, 29 * DAY_S) == {b"code", b"new", b"waiting"}
    assert collect(made.home, 31 * DAY_S) == {b"waiting"}
    invitation = {"room": room.name, "worker_token": room.lender, "submit_token": room.submitter}
    with server(home=made.home) as aged, server(home=tmp_path / "copy") as restored:
        gone, kept = (Room(host, host.url, invitation).pool.job(job.id) for host in (aged, restored))
        with pytest.raises(DtfError, match="too long ago"):
            gone.fetch()
        assert len(list(gone.metrics())) == 1 and not list(gone.logs())
        assert kept.fetch()[0].read_bytes() == b"new" and "words" in "".join(kept.logs())
        assert [info.name for info in restored.admin.rooms()] == [room.name]


def test_the_migrations_make_the_tables_and_a_later_database_is_refused(tmp_path):
    engine = tables.open_database(tmp_path)
    with engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.Base.metadata) == []
    engine.dispose()
    with closing(sqlite3.connect(tmp_path / tables.NAME)) as database, database:
        database.execute("UPDATE alembic_version SET version_num = '999'")
    with pytest.raises(DtfError, match="Upgrade dtf"):
        tables.open_database(tmp_path)


def test_a_lost_admin_token_is_replaced(tmp_path):
    with server(home=tmp_path / "pool") as made:
        old = made.admin
        (made.home / "admin-token").unlink()
    with server("--reset-admin", "--port", made.url.rpartition(":")[2], home=made.home) as again:
        assert again.admin.rooms() == []
        with pytest.raises(Refused, match="does not know that token"):
            old.rooms()
