"""Who may do what, and how much."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

import dtf as package
from dtf.errors import UsageError
from dtf.pool.connection import Connection, Refused, parse_server
from dtf.pool.protocol.base import LONGEST_WAIT_S, WORKER_HEADER
from dtf.pool.protocol.workers import News
from dtf.pool.server.access import ANONYMOUS_RATE
from dtf.pool.trees import hash_of
from tests.lab import marks
from tests.lab.commands import dtf, wait_until
from tests.lab.pool import PATIENT, Talker, server

pytestmark = pytest.mark.slow

BOTH = {"lender", "submitter"}
ROLES = {
    **dict.fromkeys(["POST /rooms", "GET /rooms", "POST /tokens", "GET /tokens"], ("admin",)),
    **dict.fromkeys(["POST /tokens/{token_id}/rotate", "PUT /tokens/{token_id}/expiry"], ("admin",)),
    **dict.fromkeys(["DELETE /tokens/{token_id}", "PUT /rooms/{room_id}/name", "DELETE /rooms/{room_id}"], ("admin",)),
    **dict.fromkeys(["PUT /blobs/{name}", "GET /blobs/{name}", "PUT /trees/{name}", "GET /workers"], BOTH),
    **dict.fromkeys(["POST /jobs", "GET /jobs", "GET /jobs/{job_id}", "POST /jobs/{job_id}/cancel"], ("submitter",)),
    **dict.fromkeys(["GET /jobs/{job_id}/logs", "GET /jobs/{job_id}/metrics"], ("submitter",)),
    **dict.fromkeys(["PUT /worker", "DELETE /worker", "GET /worker/orders"], ("lender",)),
    **dict.fromkeys(["POST /tasks/{task_id}/news", "PUT /tasks/{task_id}/outputs"], ("lender",)),
    **dict.fromkeys(["PUT /tasks/{task_id}/rounds/{number}", "POST /tasks/{task_id}/rounds/{number}"], ("lender",)),
    "PUT /tasks/{task_id}/shares": ("lender",),
    **dict.fromkeys(["DELETE /tasks/{task_id}/rounds", "PUT /worker/link", "GET /worker/link"], ("lender",)),
    **dict.fromkeys(["GET /jobs/{job_id}/curves", "GET /jobs/{job_id}/files"], ("submitter",)),
    "POST /jobs/{job_id}/downloads": ("submitter",),
    **dict.fromkeys(["GET /me", "GET /hours"], ("admin", *BOTH)),
}


def admin_token(made):
    return (made.home / "admin-token").read_text().strip()


def id_of(room, role):
    return next(token.id for token in room.server.admin.tokens() if (token.room, token.role) == (room.name, role))


def at_work(room):
    """A running job with a log, metrics and files, and the values that fill the routes' paths and bodies."""
    Path("train.py").write_text("print('private')")
    job, talker = room.pool.submit("train.py", name="private"), Talker(room, "private")
    order = talker.take()
    talker.tell(order, "private", [0])
    tree = talker.write(order, {"private": b"private"})
    names = {"job_id": job.id, "task_id": order.id, "name": tree, "number": 0, "token_id": id_of(room, "lender")}
    names["room_id"] = room.server.admin.room(room.name).id
    bodies = {
        "POST /jobs": {"key": "0" * 16, "name": "n", "user": "u", "work": order.work.model_dump()},
        "PUT /worker": talker.report.model_dump()
        | {"name": "other", "tasks": [{"id": order.id, "stage": "ended", "ending": {"how": "failed"}}]},
        "POST /tasks/{task_id}/news": {"number": 9, "log": "forged"},
        "PUT /tasks/{task_id}/shares": {"number": 1, "shares": []},
        "PUT /tasks/{task_id}/outputs": {"tree": order.work.code},
    }
    return job, talker, names, bodies


def test_every_route_with_no_token_the_wrong_role_and_another_rooms_token():
    with server(*PATIENT) as made:
        room, other = made.room(), made.room()
        job, talker, names, bodies = at_work(room)
        paths = httpx.get(f"{made.url}/openapi.json").json()["paths"]
        routes = {f"{method.upper()} {path.removeprefix('/api/v1')}" for path in paths for method in paths[path]}
        assert routes == {*ROLES, "GET /health", "GET /downloads/{ticket}"}
        before = job.status().model_dump(exclude={"took_s"})  # That grows while the job runs.
        for route, roles in ROLES.items():
            method, path = route.format(**names).split()
            sent = {"json": bodies.get(route, {}), "headers": {WORKER_HEADER: talker.key}}
            assert httpx.request(method, f"{made.url}/api/v1{path}", **sent).status_code == 401, route
            assert room.ask(method, path, f"dtf_{min(roles)}_{'a' * 32}", **sent).status_code == 401, route
            for role, token in {"admin": admin_token(made), "lender": room.lender, "submitter": room.submitter}.items():
                if role not in roles:
                    answer = room.ask(method, path, token, **sent)
                    assert answer.status_code == 403, (route, role)
                    assert all(f"{needed} token" in answer.json()["error"] for needed in roles)
            for role in BOTH & {*roles}:
                answer = other.ask(method, path, getattr(other, role), **sent)
                names_ours = "{" in route or route == "POST /jobs"
                assert answer.status_code in ((404, 409, 422) if names_ours else (200, 204)), (route, answer.text)
                assert not re.search(f"private|{job.id}|{names['task_id']}", answer.text), route
        assert job.status().model_dump(exclude={"took_s"}) == before and "forged" not in "".join(job.logs())
        assert [worker.name for worker in room.pool.workers()] == ["private"]
        # The same requests do work for those who may make them, so the refusals above are not for their form.
        for route in ["GET /jobs/{job_id}/logs", "GET /blobs/{name}", "PUT /trees/{name}", *reversed(bodies)]:
            method, path = route.format(**names).split()
            token, headers = getattr(room, min(ROLES[route])), {WORKER_HEADER: talker.key}
            assert room.ask(method, path, token, json=bodies.get(route), headers=headers).is_success, route


def test_members_of_one_room_cannot_act_for_each_other(room):
    job, _, names, _ = at_work(room)
    with pytest.raises(Refused, match="no task with that id"):
        Talker(room, "with the same token").connection.send("POST", f"/tasks/{names['task_id']}/news", News(number=5))
    friend = room.server.admin.create_token("friend", "submitter", room.name)
    theirs = package.Pool(room.url, friend.token).job(job.id)
    assert "private" in "".join(theirs.logs())
    with pytest.raises(Refused, match="only that one can cancel"):
        theirs.cancel()


def test_a_tokens_life(room):
    def run(*words, code=0):
        done = dtf(*words, "--data", room.server.home)
        assert done.returncode == code, done.stderr
        return done.stdout or done.stderr

    def works(token):
        return room.ask("GET", "/workers", token).json()

    made = json.loads(run("token", "create", "Zoë <b>", "--role", "lender", "--room", room.name, "--json"))
    assert works(made["token"]) == []
    rotated = run("token", "rotate", made["id"]).split()
    assert rotated[:5] == ["dtf", "worker", "--server", room.url, "-rt"] and works(rotated[5]) == []
    assert "may have been rotated" in works(made["token"])["error"]
    run("token", "expire", made["id"], "1s")
    wait_until(lambda: works(rotated[5]), pause_s=0.2)
    assert "has expired" in works(rotated[5])["error"]
    room.server.admin.set_expiry(made["id"], None)
    assert works(rotated[5]) == []
    run("token", "revoke", made["id"])
    assert "was revoked" in works(rotated[5])["error"]
    assert re.search(rf"{made['id']} +{room.name} +lender +Zoë <b> +revoked", run("token", "list"))
    assert "already" in run("room", "create", room.name, code=2)
    assert set(json.loads(run("room", "create", f"{room.name}2", "--json"))) == {"room", "worker_token", "submit_token"}
    room.ask("POST", f"/jobs/{room.submitter}/cancel")
    stored = b"".join(
        path.read_bytes() for path in room.server.home.rglob("*") if path.is_file() and path.name != "admin-token"
    )
    for token in (made["token"], rotated[5], room.lender, room.submitter, admin_token(room.server)):
        assert token.split("_")[2].encode() not in stored + room.server.output.encode()
    assert made["id"] in (room.server.home / "server.log").read_text()
    assert [(room.server.home / name).stat().st_mode & 0o777 for name in ("", "admin-token", "tls.pem")] == [
        0o700,
        0o600,
        0o600,
    ]


@pytest.mark.parametrize("how", ["revoke", "rotate", "expire"])
def test_open_connections_end_with_their_token(room, how):
    job, _, _, _ = at_work(room)
    cursor, admin = room.ask("GET", f"/jobs/{job.id}/logs").json()["cursor"], room.server.admin

    def endless():
        while not poll.done():
            yield b"x"
            time.sleep(0.02)
        time.sleep(0.3)
        yield b"x"

    if how == "expire":
        admin.set_expiry(id_of(room, "submitter"), 2)
    with ThreadPoolExecutor() as threads:
        poll = threads.submit(room.ask, "GET", f"/jobs/{job.id}/logs", params={"after": cursor, "wait": 25})
        upload = threads.submit(room.ask, "PUT", f"/blobs/{'0' * 64}", content=endless())
        time.sleep(0.5)
        if how != "expire":
            assert not poll.done()
            getattr(admin, how)(id_of(room, "submitter"))
        assert poll.result(15).status_code == upload.result(15).status_code == 401


def test_revoking_drops_workers_and_cancels_jobs(room):
    job, talker, _, _ = at_work(room)
    room.server.admin.revoke(id_of(room, "lender"))
    assert room.pool.workers() == []
    wait_until(lambda: job.status().state == "queued")
    with pytest.raises(Refused, match="revoked"):
        talker.say()
    watcher = room.server.admin.create_token("watcher", "submitter", room.name).token
    room.server.admin.revoke(id_of(room, "submitter"))
    assert package.Pool(room.url, watcher).job(job.id).status().state == "cancelled"


def raw(room, head, body=b""):
    """The start of the answer to a request whose body is not sent whole."""
    with socket.create_connection(("127.0.0.1", parse_server(room.url).port), timeout=20) as line:
        line.sendall(head.replace("\n", "\r\n").encode() + b"\r\nHost: pool\r\n\r\n" + body)
        return line.recv(12).decode()


def test_what_is_too_large_is_refused_before_it_has_come(room):
    token, blob = f"Authorization: Bearer {room.submitter}", f"PUT /api/v1/blobs/{'0' * 64} HTTP/1.1"
    assert raw(room, f"POST /api/v1/jobs HTTP/1.1\n{token}\nContent-Length: {2**20 + 1}") == "HTTP/1.1 413"
    assert raw(room, f"{blob}\n{token}\nContent-Length: {2**24 + 1}") == "HTTP/1.1 413"
    assert raw(room, f"{blob}\nContent-Length: 1000") == "HTTP/1.1 401"
    endless = b"fffffff\r\n" + bytes(2**20 + 1)
    assert raw(room, f"POST /api/v1/jobs HTTP/1.1\n{token}\nTransfer-Encoding: chunked", endless) == "HTTP/1.1 413"
    assert room.ask("PUT", f"/blobs/{'0' * 64}", content=iter([bytes(2**20)] * 17)).status_code == 413
    assert room.ask("PUT", f"/blobs/{'0' * 64}", content=b"not that").status_code == 422
    for body in (b"[" * 100_000, b'{"name": "\\ud800"}', b"\xff", b'{"key": NaN}'):
        assert room.ask("POST", "/jobs", content=body, headers={"Content-Type": "application/json"}).status_code in (
            400,
            422,
        )
    bomb = json.dumps({"bundles": [{"files": [["a", 200_000 << 22, False]], "chunks": ["0" * 64] * 200_000}]}).encode()
    room.ask("PUT", f"/blobs/{hash_of(bomb)}", content=bomb)
    assert "more than the room's 500 GB" in room.ask("PUT", f"/trees/{hash_of(bomb)}").json()["error"]
    assert not list(room.server.home.glob("rooms/*/incoming/*"))


def test_a_flood_is_refused_and_members_are_still_served():
    with server("--room-quota", "1kB") as made, httpx.Client(base_url=f"{made.url}/api/v1") as stranger:
        room = made.room()
        answers = [stranger.get("/jobs") for _ in range(10 * ANONYMOUS_RATE[1])]
        assert answers[0].status_code == 401
        refusals = [answer for answer in answers if answer.status_code == 429]
        assert len(refusals) > len(answers) / 2 and refusals[0].headers["Retry-After"] == "1"
        assert room.ask("GET", "/jobs").status_code == 200
        statuses = [
            room.ask("PUT", f"/blobs/{hash_of(blob)}", content=blob).status_code for blob in (bytes(2000), b"more")
        ]
        assert statuses == [204, 507]


@pytest.mark.long
@pytest.mark.parametrize("role", ["submitter", *marks.long("lender", "admin")])
def test_schemathesis_finds_no_server_error(role, examples=15):
    with server() as made:
        room = made.room()
        _, talker, names, _ = at_work(room)
        token = admin_token(made) if role == "admin" else getattr(room, role)
        known = "".join(f'"path.{name}" = "{value}"\n' for name, value in names.items())
        Path("known.toml").write_text(f"[parameters]\n{known}")
        Path("any.toml").write_text("")
        for config in ("known.toml", "any.toml")[: 2 if examples > 15 else 1]:
            command = [Path(sys.executable).with_name("schemathesis"), "--config-file", config, "run", "--seed", "0"]
            command += [f"{made.url}/openapi.json", "--max-examples", str(examples), "--include-tag-regex", role]
            command += ["--checks", "not_a_server_error,response_schema_conformance,status_code_conformance"]
            command += [
                "--phases",
                "coverage,fuzzing" if examples > 15 else "fuzzing",
                "--suppress-health-check",
                "all",
            ]
            command += ["--request-timeout", str(LONGEST_WAIT_S + 30)]  # It may ask for a long poll.
            command += ["-H", f"Authorization: Bearer {token}", "-H", f"{WORKER_HEADER}: {talker.key}"]
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout[-5000:] + done.stderr
            assert int(re.search(r"(\d+) generated", done.stdout)[1]) > 2 * examples
        assert "Traceback" not in made.output and "error" not in made.output


@pytest.mark.long
@pytest.mark.parametrize("role", ["lender", "submitter", "admin"])
def test_schemathesis_at_length(role):
    test_schemathesis_finds_no_server_error(role, 200)


@pytest.mark.long
def test_addresses_and_tokens_as_people_give_them(room):
    meant = {
        "pool.example": "https://pool.example:4461",
        "localhost": "http://localhost:4461",
        " https://pool.example/dtf/ \r": "https://pool.example/dtf",
        "[::1]:80": "http://[::1]",
        "10.0.0.1:99": "https://10.0.0.1:99",
    }
    assert {text: str(parse_server(text)) for text in meant} == meant
    for text, error in [("http://pool.example", "unencrypted"), ("ftp://a", "not a server"), ("a:b:c", "not a server")]:
        with pytest.raises(UsageError, match=error):
            parse_server(text)
    with pytest.raises(UsageError, match="not a whole token"):
        Connection(room.url, room.submitter[:-1])
    Path(".env").write_bytes(
        f'\ufeff# ours\r\n\r\nDTF_SERVER={room.url}/\r\nexport DTF_TOKEN="{room.submitter}" \r\n'.encode()
    )
    assert package.Pool().jobs() == [] and dtf("jobs", "--json").stdout == "[]\n"
    for words, error in [
        (["jobs", "--server", room.url, "-rt", room.lender], "submitter token"),
        (["worker", "--devices", "cpu", "--isolation", "none"], "lender token"),
        (["room", "list"], "admin token"),
        (["submit", "-q", "debug", "true"], "-q is for Slurm and PBS"),
        (["submit", "--server", "", "--data", ".", "true"], "--data is for a pool"),
        (["submit", "--", "dtf", "launch", "--hosts", "a", "true"], "take no --hosts"),
    ]:
        done = dtf(*words)
        assert done.returncode == 2 and error in done.stderr, done.stderr
    assert room.name in dtf("room", "list", env={**os.environ, "DTF_DATA": str(room.server.home)}).stdout
    Path(".env").write_text(f"DTF_TOKEN={room.submitter}\r\n", "utf-16")
    assert "No server is named" in dtf("submit", "true").stderr
