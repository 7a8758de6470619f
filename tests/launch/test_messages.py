"""Supervisors, given messages that dtf would never send."""

import json
import random
from contextlib import closing, suppress
from pathlib import Path
from types import UnionType
from typing import Literal, get_args, get_origin, is_typeddict

import pytest

from dtf.launch import messages
from dtf.launch.rendezvous.assignment import NodeInfo
from dtf.rpc.listener import Endpoint, connect_with_retries
from tests.lab.commands import dtf, free_port, script, started

VALUES = [None, True, -1, 1 << 70, 0.5, "", "\0", "\ud800", [], [[]], [1], {}, {"kind": []}]
#: What only a supervisor's own threads may say.
OWN = [{"kind": "exited", "process": 0}, {"kind": "signal", "signal": 2}, {"kind": "lost", "node": 0}]


def example(shape):
    origin, arguments = get_origin(shape), get_args(shape)
    if is_typeddict(shape):
        return {key: example(field) for key, field in shape.__annotations__.items()}
    if origin is Literal:
        return min(arguments)
    if origin is list:
        return [example(arguments[0])]
    return example(arguments[0]) if origin is UnionType else (origin or shape)()


def damaged(value, rng):
    if not isinstance(value, dict) or not value or rng.random() < 0.1:
        return rng.choice(VALUES)
    rest = dict(value)
    field = rest.pop(key := rng.choice(sorted(rest)))
    return rest if rng.random() < 0.3 else {**rest, key: damaged(field, rng)}


def garbled(kinds, count):
    rng, whole = random.Random(0), [{**example(shape), "kind": kind} for kind, shape in kinds.items()]
    return [damaged(rng.choice(whole), rng) for _ in range(count)]


def test_a_status_that_the_hang_detector_could_not_read_is_not_a_report():
    def is_report(status):
        sent = json.dumps({"kind": "statuses", "node": 1, "statuses": [status]})
        return messages.is_one_of(messages.REPORTS, json.loads(sent))

    assert is_report(messages.RankStatus(3, "working")) and is_report(messages.RankStatus(3, "idle", 7, 0.5))
    assert not any(map(is_report, [[], [3, "asleep", 7, 0.5], [3, "idle", 7, None], [3, "idle", 7, 0.5, 0]]))


def test_a_job_outlives_whatever_its_rank_says():
    # A rank that says that it was pre-empted, or that hardware is faulty, is believed.
    kinds = {kind: shape for kind, shape in messages.FROM_RANKS.items() if kind not in ("preempted", "faulty")}
    said = [*garbled(kinds, 3000), *OWN, example(messages.Verdict), example(messages.Stop)]
    Path("said.json").write_text(json.dumps(said))
    program = script("""
        import json, os, socket
        from dtf.rpc.connection import frame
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
def test_garbled_hellos_are_turned_away_and_a_garbled_report_counts_as_a_lost_machine(nodes, monkeypatch):
    port, rng = free_port(), random.Random(0)
    listener = Endpoint(["127.0.0.1"], [port], "0123456789abcdef" * 2)
    monkeypatch.setenv("DTF_JOB_SECRET", listener.secret)
    is_elastic = ":" in nodes
    hello = NodeInfo(
        int(nodes[-1]), 1, 1, 60, fewest=2 if is_elastic else None, program="sleep" if is_elastic else None
    )
    hello = hello.join_request() | {"last_attempt": -1, "last_node": None, "state": example(messages.JobStateFields)}
    shape = messages.ElasticJoinRequest if is_elastic else messages.Hello
    flags = ["--nnodes", nodes, "--master-addr", "127.0.0.1", "--master-port", port, "--node-rank", 0]
    with started("launch", *flags, "sleep", 600) as launcher:
        for bad in (sent for _ in range(100) if not messages.has_type(sent := damaged(hello, rng), shape)):
            with closing(connect_with_retries(listener, bad, 60)) as line, suppress(ConnectionError):
                assert "refused" in line.receive(60)[0]
        if is_elastic:
            assert launcher.poll() is None
            return
        with closing(connect_with_retries(listener, hello, 60)) as line:
            assert line.receive(60)[0]["node"] == 1
            line.send({"kind": "failed", "failure": {"summary": 7}})
            said = launcher.communicate(timeout=60)[1]
    assert launcher.returncode == 1 and "(machine 1) was lost" in said and "Traceback" not in said
