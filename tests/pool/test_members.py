"""Lost workers, interrupted jobs, tokens, names and rooms: the server's own code in this process, with no sockets."""

import secrets
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest
from starlette.testclient import TestClient

from dtf.launch.recovery.restarts import Failure
from dtf.pool.protocol.base import WORKER_HEADER
from dtf.pool.protocol.workers import Device, Ending, Report
from dtf.pool.server import accounts, maintenance, tables
from dtf.pool.server.main import make_app
from dtf.pool.server.state import ServerState, Settings
from dtf.pool.trees import Tree, hash_of
from dtf.pool.worker.entrypoint import describe_failure
from tests.lab.pool import BUILD

DEVICE = Device(id="GPU-0", model="T", memory=10**10, free_memory=10**10)


class Pool:
    """A server with one room. Its queue moves only in `update`."""

    def __init__(self, client):
        self.client, self.folder = client, Path("pool").absolute()
        self.folder.mkdir()
        self.start()
        self.admin = (self.folder / "admin-token").read_text().strip()
        self.lender, self.submitter = self.make_room("lab")

    def start(self):
        self.server = ServerState(Settings(self.folder, "", "a" * 32, 30, 1 << 30, 30))
        self.client.app.state = make_app(self.server).state
        accounts.write_admin_token(self.server, reset=False)

    def make_room(self, name):
        made = self.ask("POST /rooms", self.admin, {"name": name})
        return made["worker_token"], made["submit_token"]

    def ask(self, route, token, body=None, status=200, key="", **options):
        method, path = route.split()
        headers = {"Authorization": f"Bearer {token}", WORKER_HEADER: key}
        answer = self.client.request(method, f"/api/v1{path}", json=body, headers=headers, **options)
        assert answer.status_code == status, answer.text
        return answer.content and answer.json()

    def invite(self, name, role="submitter"):
        room = None if role == "admin" else "lab"
        return self.ask("POST /tokens", self.admin, {"name": name, "role": role, "room": room})

    def submit(self, token=None, user="login", ranks=1):
        token, tree = token or self.submitter, Tree(bundles=[]).model_dump_json().encode()
        self.ask(f"PUT /blobs/{hash_of(tree)}", token, status=204, content=tree)
        self.ask(f"PUT /trees/{hash_of(tree)}", token)
        work = {"launch": {"command": ["true"], "run_dir": "run"}, "code": hash_of(tree)}
        new = {"key": secrets.token_hex(8), "name": "job", "user": user, "work": work, "needs": {"ranks": ranks}}
        return self.ask("POST /jobs", token, new)["id"]

    def report(self, name, key=None, token=None, **fields):
        key = key or secrets.token_hex(16)
        report = Report(name=name, kind="gpu", build=BUILD, isolation="none", devices=[DEVICE], disk=10**12, **fields)
        self.ask("PUT /worker", token or self.lender, report.model_dump(), key=key)
        self.update()
        return key

    def update(self):
        for room in self.server.rooms.values():
            room.update()

    def job(self, job_id):
        return self.ask(f"GET /jobs/{job_id}", self.submitter)

    def states(self, *job_ids):
        return [self.job(job_id)["state"] for job_id in job_ids]

    def workers(self):
        return [(worker["name"], worker["state"]) for worker in self.ask("GET /workers", self.submitter)]


@pytest.fixture(scope="module")
def client():
    """Shared, since an application is slow to answer its first request."""
    return TestClient(make_app(None))


@pytest.fixture
def pool(client):
    made = Pool(client)
    yield made
    made.server.engine.dispose()


@pytest.fixture
def let_pass(pool, monkeypatch):
    """Moves the server's clocks on, and updates its queue."""

    def advance(seconds):
        for name in ("time", "monotonic"):
            monkeypatch.setattr(time, name, lambda clock=getattr(time, name): clock() + seconds)  # noqa: B008
        pool.update()

    return advance


@pytest.mark.parametrize("has_its_folder", [True, False])
def test_a_worker_that_starts_again_goes_on_with_its_interrupted_job(pool, let_pass, has_its_folder):
    first = pool.submit()
    key = pool.report("attic")
    later = pool.submit(pool.invite("never served")["token"])
    let_pass(0 if has_its_folder else 16)
    pool.report("attic", replaces=key if has_its_folder else None)
    assert pool.states(first, later) == ["running", "queued"] and pool.job(first)["attempts"] == 2
    assert pool.workers() == [("attic", "working")]


def test_a_namesake_takes_nothing_from_a_live_worker_or_from_another_lender(pool, let_pass):
    job = pool.submit()
    key = pool.report("ubuntu")
    pool.report("ubuntu")
    let_pass(16)
    pool.report("ubuntu", token=pool.invite("Bo", "lender")["token"], replaces=key)
    assert len(pool.workers()) == 3 and pool.job(job)["attempts"] == 1


def test_a_worker_is_kept_for_a_job_whose_other_machine_is_still_stopping(pool):
    keys = {name: pool.report(name) for name in ("attic", "cellar")}
    both = pool.submit(ranks=2)
    pool.update()
    later = pool.submit(pool.invite("never served")["token"])
    pool.report("cellar", replaces=keys["cellar"])
    (order,) = pool.ask("GET /worker/orders", pool.lender, key=keys["attic"])["tasks"]
    assert order["stop"] and pool.states(both, later) == ["running", "queued"]
    pool.report("attic", keys["attic"], tasks=[{"id": order["id"], "stage": "ended", "ending": Ending(how="broken")}])
    assert pool.states(both, later) == ["running", "queued"] and pool.job(both)["attempts"] == 2


@pytest.mark.parametrize("returns", [True, False])
def test_a_new_worker_is_kept_for_a_job_until_its_lost_worker_returns_or_times_out(pool, let_pass, returns):
    first = pool.submit()
    attic = pool.report("attic")
    later = pool.submit(pool.invite("never served")["token"])
    let_pass(16)
    cellar = pool.report("cellar")
    assert pool.states(first, later) == ["running", "queued"]
    if returns:
        pool.report("attic", attic)
    for _ in range(0 if returns else 3):
        let_pass(11)
        pool.report("cellar", cellar)
    expected = [["attic"], ["cellar"]] if returns else [["cellar"], []]
    assert [pool.job(job)["workers"] for job in (first, later)] == expected


def test_a_lost_worker_is_listed_and_logged_and_gets_no_job(pool, let_pass, monkeypatch):
    lines = []
    monkeypatch.setattr("dtf.pool.server.dispatch.log.warning", lambda text, *words: lines.append(text % words))
    key, heard = pool.report("attic"), time.time()
    let_pass(16)
    job = pool.submit()
    let_pass(1)
    assert pool.workers() == [("attic", "lost")] and pool.job(job)["reason"] == "no worker is connected"
    let_pass(3600)
    pool.server.engine.dispose()
    pool.start()
    let_pass(60)
    (worker,) = pool.ask("GET /workers", pool.lender)
    assert worker["state"] == "lost" and worker["last_heard"] <= heard
    assert len(lines) == 1 and lines[0].startswith("lab: attic is lost. It was last heard")
    pool.report("attic", key)
    assert pool.workers() == [("attic", "working")]
    let_pass(16)
    assert pool.job(job)["reason"] == "no word from attic"
    let_pass(7 * 86400)
    assert pool.workers() == []


def test_an_expired_token_is_rotated_only_with_a_new_lifetime(pool, let_pass):
    path = f"/tokens/{pool.invite('guest')['id']}"
    expires_at = pool.ask(f"PUT {path}/expiry", pool.admin, {"expires_in_s": 1000})["expires_at"]
    assert pool.ask(f"POST {path}/rotate", pool.admin)["expires_at"] == expires_at
    let_pass(1001)
    assert "--expires" in pool.ask(f"POST {path}/rotate", pool.admin, status=409)["error"]
    renewed = pool.ask(f"POST {path}/rotate", pool.admin, {"expires_in_s": 1000})
    assert renewed["state"] == "valid" and pool.ask("GET /me", renewed["token"])["name"] == "guest"


def test_the_only_valid_admin_token_is_not_revoked(pool, let_pass):
    revoke = f"DELETE /tokens/{accounts.FIRST_ADMIN}"
    expired = pool.invite("past", "admin")
    pool.ask(f"PUT /tokens/{expired['id']}/expiry", pool.admin, {"expires_in_s": 1})
    let_pass(2)
    assert "--reset-admin" in pool.ask(revoke, pool.admin, status=409)["error"]
    pool.ask(revoke, pool.invite("next", "admin")["token"])
    for token in (pool.admin, expired["token"]):
        assert "--reset-admin" in pool.ask("GET /rooms", token, status=401)["error"]


def test_a_person_has_one_name_and_a_token_lists_who_has_used_it(pool):
    lender, submitter = pool.invite(" Zoë ", "lender"), pool.invite("Zoë")
    own, shared = pool.submit(submitter["token"], "root"), pool.submit(user="bo")
    key = pool.report("attic", token=lender["token"])
    assert [pool.job(job)["user"] for job in (own, shared)] == ["Zoë", "bo"]
    assert pool.ask("GET /workers", pool.lender)[0]["lender"] == "Zoë"
    assert [row["member"] for row in pool.ask("GET /hours", pool.lender)] == ["Zoë"]
    pool.ask("DELETE /worker", lender["token"], status=204, key=key)
    used_by = {token["id"]: token["workers"] + token["logins"] for token in pool.ask("GET /tokens", pool.admin)}
    assert (used_by[lender["id"]], used_by[submitter["id"]]) == (["attic"], ["root"])


def test_a_cancelled_job_says_by_whom_and_why(pool):
    def cancel(job_id, token, body=None):
        job = pool.ask(f"POST /jobs/{job_id}/cancel", token, body)
        return job["cancelled_by"], job["cancel_reason"]

    zoe = pool.invite("Zoë")
    own, revoked = pool.submit(zoe["token"]), pool.submit(zoe["token"])
    assert cancel(own, zoe["token"], {"user": "root", "reason": " wrong\nlr "}) == ("Zoë", "wrong lr")
    assert cancel(own, zoe["token"], {"reason": "again"}) == ("Zoë", "wrong lr")
    assert cancel(pool.submit(), pool.submitter, {"user": "bo"}) == ("bo", None)
    assert cancel(pool.submit(), pool.submitter) == ("someone with the shared token", None)
    pool.ask(f"DELETE /tokens/{zoe['id']}", pool.admin)
    assert "Cancelled by host: its token was revoked." in pool.ask(f"GET /jobs/{revoked}/logs", pool.submitter)["text"]


def test_a_room_is_named_renamed_and_deleted(pool):
    for blank in (" ", "\u00a0\u3000", "\u200b"):
        assert "blank" in pool.ask("POST /rooms", pool.admin, {"name": blank}, status=422)["error"]
    pool.ask("POST /rooms", pool.admin, {"name": " lab "}, status=409)
    _, neighbour = pool.make_room(" next   door ")
    kept, _ = pool.submit(neighbour), pool.submit()
    key = pool.report("attic")
    (order,) = pool.ask("GET /worker/orders", pool.lender, key=key)["tasks"]
    records = [{"run": "r", "step": step, "values": {"loss": 1.0}} for step in range(2000)]
    pool.ask(f"POST /tasks/{order['id']}/news", pool.lender, {"number": 1, "records": records}, 204, key)
    lab, next_door = (room["id"] for room in pool.ask("GET /rooms", pool.admin))
    pool.ask(f"PUT /rooms/{lab}/name", pool.admin, {"name": "next door"}, status=409)
    pool.ask(f"PUT /rooms/{lab}/name", pool.admin, {"name": "a/b "})
    assert pool.ask("GET /me", pool.submitter)["room"] == "a/b"
    with maintenance._maintenance_lock(pool.folder):
        assert "backup" in pool.ask(f"DELETE /rooms/{lab}", pool.admin, status=503)["error"]
    pool.ask(f"DELETE /rooms/{lab}", pool.admin)
    pool.ask("GET /me", pool.lender, status=401)
    assert [path.name for path in pool.folder.glob("*/*")] == [str(next_door)]
    assert [job["id"] for job in pool.ask("GET /jobs", neighbour)] == [kept]
    pool.ask(f"DELETE /rooms/{next_door}", pool.admin)
    with pool.server.engine.connect() as db:
        left = {name: len(db.execute(table.select()).all()) for name, table in tables.Base.metadata.tables.items()}
    assert left == dict.fromkeys(left, 0) | {"tokens": 1}


@pytest.mark.parametrize("token_name", ["submitters", "Zoë"])
def test_database_1_gets_one_name_for_a_person_and_trimmed_room_names(token_name):
    shutil.copyfile(Path(__file__).parents[1] / "samples/v1/pool" / tables.NAME, tables.NAME)
    with closing(sqlite3.connect(tables.NAME)) as db, db:
        db.execute("UPDATE tokens SET name = ? WHERE role = 'submitter'", [token_name])
        db.execute("UPDATE jobs SET user = 'bo'")
        db.executemany(
            "INSERT INTO rooms (name, created_at) VALUES (?, 0)", [[" lab"], ["lab"], [" "], ["  "], ["a  b"]]
        )
    tables.open_database(Path()).dispose()
    with closing(sqlite3.connect(tables.NAME)) as db:
        names = [name for (name,) in db.execute("SELECT name FROM rooms ORDER BY id")]
        assert names == ["samples", "lab 2", "lab", "room", "room 2", "a b"]
        user = "bo" if token_name == "submitters" else token_name
        assert db.execute("SELECT user, login FROM jobs").fetchall() == [(user, "bo")]
        ((task_s,),) = db.execute("SELECT ended - started FROM tasks")
        assert db.execute("SELECT settings, restarts, active_s FROM jobs").fetchall() == [("{}", "[]", task_s)]


def test_a_failed_jobs_error_has_the_whole_exception():
    def error(exception, advice=""):
        lines = f'Traceback (most recent call last):\n  File "train.py", line 1\n{exception}'.splitlines()
        return describe_failure(Failure("Rank 1 failed", 1, "".join(f"[rank1]: {line}\n" for line in lines)), advice)

    several = "RuntimeError: Error(s) in loading:\n\tMissing key(s): a.\n\n\tUnexpected key(s): b."
    assert error(several, "Do this.") == f"Rank 1 failed: {several}\nDo this."
    assert error("KeyError: 'a'", "Do this.") == "Rank 1 failed: KeyError: 'a'. Do this."
    assert error(long := f"ValueError: {'word ' * 200}end") == f"Rank 1 failed: {long}."
    assert len(cut := error(f"ValueError: {'x' * 50_000} end")) < 5100 and cut.endswith("x end")
