"""Supervisors, given messages that dtf would never send."""

import json
import random
from contextlib import closing, suppress
from pathlib import Path

import pytest

from dtf.launch import messages
from dtf.launch.seats import Member
from dtf.link.door import Invitation, keep_knocking
from tests.lab.commands import dtf, free_port, script, started

VALUES = [None, True, -1, 1 << 70, 0.5, "", "\0", "\ud800", [], [[]], [1], {}, {"kind": []}]
#: What only a supervisor's own threads may say.
OWN = [{"kind": "exited", "rank": 0}, {"kind": "signal", "signal": 2}, {"kind": "lost", "node": 0}]


def example(shape):
    if isinstance(shape, dict):
        return {key: example(it) for key, it in shape.items()}
    if isinstance(shape, tuple | list):
        return example(shape[0]) if isinstance(shape, tuple) else [example(shape[0])]
    return min(shape) if isinstance(shape, set) else shape()


def damaged(value, rng):
    if not isinstance(value, dict) or not value or rng.random() < 0.1:
        return rng.choice(VALUES)
    rest = dict(value)
    field = rest.pop(key := rng.choice(sorted(rest)))
    return rest if rng.random() < 0.3 else {**rest, key: damaged(field, rng)}


def garbled(kinds, count):
    rng, whole = random.Random(0), [{"kind": kind, **example(shape)} for kind, shape in kinds.items()]
    return [damaged(rng.choice(whole), rng) for _ in range(count)]


def test_a_job_outlives_whatever_its_rank_says():
    # A rank that says that it was pre-empted is believed.
    kinds = {kind: shape for kind, shape in messages.FROM_RANKS.items() if kind != "preempted"}
    said = [*garbled(kinds, 3000), *OWN, {"kind": "verdict", "failure": None}, {"kind": "stop"}]
    Path("said.json").write_text(json.dumps(said))
    program = script("""
        import json, os, socket
        from dtf.link.wire import frame
        with socket.socket(socket.AF_UNIX) as sock:
            sock.connect(os.environ["DTF_CHANNEL"])
            sock.sendall(b"".join(map(frame, json.load(open("said.json")))) + os.urandom(100))
            sock.shutdown(socket.SHUT_WR)
            sock.recv(1)
        print("went on")
    """)
    done = dtf("launch", program)
    assert (done.returncode, done.stdout) == (0, "went on\n") and "Traceback" not in done.stderr, done.stderr


@pytest.mark.parametrize("nodes", ["2", "2:3"])
def test_garbled_hellos_are_turned_away_and_a_garbled_report_counts_as_a_lost_machine(nodes):
    port, rng = free_port(), random.Random(0)
    door = Invitation(["127.0.0.1"], [port], "")
    is_elastic = ":" in nodes
    hello = Member(int(nodes[-1]), 1, 1, 60, fewest=2 if is_elastic else None, program="sleep" if is_elastic else None)
    hello = hello.hello() | example(messages.ELASTIC_HELLO) | {"sat_in": -1}
    shape = messages.HELLO | (messages.ELASTIC_HELLO if is_elastic else {})
    flags = ["--nnodes", nodes, "--master-addr", "127.0.0.1", "--master-port", port, "--node-rank", 0]
    with started("launch", *flags, "sleep", 600) as launcher:
        for bad in (it for _ in range(100) if not messages.fits(it := damaged(hello, rng), shape)):
            with closing(keep_knocking(door, bad, 60)) as line, suppress(ConnectionError):
                assert "refused" in line.receive(60)[0]
        if is_elastic:
            assert launcher.poll() is None
            return
        with closing(keep_knocking(door, hello, 60)) as line:
            assert line.receive(60)[0]["node"] == 1
            line.send({"kind": "failed", "failure": {"summary": 7}})
            said = launcher.communicate(timeout=60)[1]
    assert launcher.returncode == 1 and "(machine 1) was lost" in said and "Traceback" not in said
