"""What the pages ask of a server, and of `dtf dashboard`."""

import io
import os
import random
import time
import zipfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

import dtf
from dtf.dashboard.curves import RunProgress
from dtf.dashboard.protocol import TAIL_BYTES
from dtf.pool.protocol.workers import News
from tests.lab.browser import local_dashboard
from tests.lab.commands import script, started, wait_until
from tests.lab.pool import Talker
from tests.metrics.test_curves import write

pytestmark = pytest.mark.slow


def running(room, **options):
    job, talker = room.pool.submit(script("")), Talker(room, **options)
    return job, talker, talker.take()


def test_curves_follow_the_records_through_restarts(room):
    (job, talker, order), rng, kept = running(room), random.Random(0), {}
    for number in range(1, 13):
        first = len(kept) if number % 3 else rng.randrange(len(kept))
        told = {step: {"loss": rng.random()} for step in range(first, first + rng.randrange(1, 900))}
        records = [{"run": "r", "step": step, "values": values} for step, values in told.items()]
        talker.connection.send("POST", f"/tasks/{order.id}/news", News(number=number, records=records))
        kept = {**{step: values for step, values in kept.items() if step < first}, **told}
        got = room.ask("GET", f"/jobs/{job.id}/curves", params={"name": ["loss", "none"], "stretches": 2000}).json()
        assert got["curves"]["loss"]["values"] == [values["loss"] for values in kept.values()] and got["names"] == [
            "loss"
        ]
    assert len(kept) > 1024 and not got["curves"]["none"]["steps"]


def test_large_records_come_in_smaller_pages(room):
    job, talker, order = running(room)
    for step in range(12):
        records = [{"run": "r", "step": step, "values": {"note": "x" * 800_000}}]
        talker.connection.send("POST", f"/tasks/{order.id}/news", News(number=step + 1, records=records))
    assert room.ask("GET", f"/jobs/{job.id}/metrics").json()["more"] and len(list(job.metrics())) == 12


def test_a_move_is_marked_and_each_run_has_its_own_progress(room):
    job, talker, order = running(room)
    talker.tell(order, steps=range(5))
    talker.say(order, ending={"how": "left"})
    wait_until(lambda: job.status().attempts == 2)
    talker.tell(order := talker.take(), steps=range(3, 6))
    talker.tell(order, steps=[6])
    assert room.ask("GET", f"/jobs/{job.id}/curves").json()["events"] == [[3, "Restarted"]]
    told = [("r", 7, {"_steps": 8}), ("s", 20, {"loss": 1}), ("s", 21, {"loss": None})]
    records = [{"run": run, "step": step, "values": values} for run, step, values in told]
    talker.connection.send("POST", f"/tasks/{order.id}/news", News(number=9, records=records))
    assert ((info := job.status()).steps, info.total_steps, info.loss, info.has_diverged) == (22, None, None, True)


def test_time_left_when_only_some_steps_are_logged():
    records = [(step, {"seconds": 5.0, "samples": 40, "_steps": 1001}) for step in range(0, 501, 10)]
    found = RunProgress().advance(records).describe(is_running=True)
    assert (found["steps"], found["throughput"]) == (501, pytest.approx(8))
    assert found["time_left_s"] == pytest.approx(250, rel=0.01)


def test_logs_by_rank_and_their_tail(room):
    job, talker, order = running(room)
    talker.tell(order, "\x1e1 one\n\x1e10 ten\nplain \x1e1 text\n")
    for _ in range(5):
        talker.tell(order, "\x1e0 filler\n" * 10_000)

    def read(**params):
        return room.ask("GET", f"/jobs/{job.id}/logs", params=params).json()

    assert read(source="rank-1")["text"] == "one\n" and "one\nten\nplain" in read()["text"]
    tail = read(tail=True)
    assert tail["sources"] == ["", "rank-0", "rank-1", "rank-10"]
    assert tail["text"] == "filler\n" * 20_000 and read(after=tail["cursor"])["text"] == ""


def test_a_download_is_whole_and_its_link_works_once(room):
    job, talker, order = running(room)
    files = {"a": b"small", "empty": b"", "é/<b>.html": b"<b>", "large": random.Random(0).randbytes(9 << 20)}
    talker.write(order, {**files, ".env": b"obeyed"})

    def link(**choice):
        return f"{room.url}/{room.ask('POST', f'/jobs/{job.id}/downloads', json=choice).json()['url']}"

    assert room.ask("GET", f"/jobs/{job.id}/files").json()["files"] == {name: len(data) for name, data in files.items()}
    with zipfile.ZipFile(io.BytesIO(httpx.get(url := link()).content)) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == files
    assert httpx.get(url).status_code == 404
    one = httpx.get(link(path="é/<b>.html"))
    assert one.content == b"<b>" and one.headers["Content-Disposition"] == "attachment; filename*=UTF-8''%3Cb%3E.html"
    assert room.ask("POST", f"/jobs/{job.id}/downloads", json={"path": ".env"}).status_code == 404
    url = link()
    room.server.admin.revoke(room.ask("GET", "/me").json()["token_id"])
    assert httpx.get(url).status_code == 401


def test_hours_by_member(room):
    token = room.server.admin.create_token("Zoë", "submitter", room.name).token
    job, talker = dtf.Pool(room.url, token).submit(script(""), n=2), Talker(room, "attic", devices=2)
    order = talker.take()
    time.sleep(0.2)
    talker.finish(order)
    info = job.wait()
    used, lent = room.ask("GET", "/hours", room.lender).json()
    assert (used["member"], used["lent"], lent["member"], lent["used"], lent["kind"]) == ("Zoë", 0, "attic", 0, "gpu")
    assert 2 * 0.2 < 3600 * used["used"] == 3600 * lent["lent"] <= 2 * (info.ended - info.started) + 1e-6
    assert (other := room.server.room()).ask("GET", "/hours", other.lender).json() == []


@contextmanager
def folder_api(folder):
    with local_dashboard(folder) as url:
        address, token = url.split("#token=")
        with httpx.Client(base_url=f"{address}api/v1", headers={"Authorization": f"Bearer {token}"}) as client:
            assert client.get("/jobs", headers={"Authorization": "Bearer x"}).status_code == 401
            yield client


def test_the_states_logs_and_files_of_local_runs():
    for name, total in {"done": 1100, "stopped": 5000, "ended": None}.items():
        records = [{"step": step, "seconds": 0.1} for step in range(1100)]
        records[0]["_steps"], records[5]["_steps"] = (7, total) if total else (None, None)
        write(path := Path("runs", name, "metrics.jsonl"), records)
        os.utime(path, (1e9, 1e9))
    Path("runs/done/logs").mkdir()
    Path("runs/done/logs/rank-0.log").write_text("a line\n" * TAIL_BYTES)
    Path("runs/done/elsewhere").symlink_to(Path(script("private")).absolute())
    waits = "import dtf, os, time\nh = dtf.History('runs/running')\nh.log(0, a=1)\nh.log(1, a=1)\n"
    waits += "os.utime('runs/running/metrics.jsonl', (1e9, 1e9))\nopen('waits', 'w')\ntime.sleep(100)"
    with folder_api("runs") as api, started("launch", "-n", 1, script(waits)):
        wait_until(Path("waits").exists)
        runs = {run["name"]: run for run in api.get("/jobs", params={"sort": "name", "descending": False}).json()}
        assert [run["state"] for run in runs.values()] == [*runs] == ["done", "ended", "running", "stopped"]
        path = f"/jobs/{runs['done']['id']}"
        tail = api.get(f"{path}/logs", params={"tail": True, "source": "../../../script"}).json()
        assert set(tail["text"].splitlines()) == {"a line"} and tail["cursor"] == 7 * TAIL_BYTES
        assert [*api.get(f"{path}/files").json()["files"]] == ["metrics.columns", "metrics.jsonl", "logs/rank-0.log"]
        assert api.post(f"{path}/downloads", json={"path": "../../script.py"}).status_code == 404
