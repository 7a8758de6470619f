"""The launcher's pure parts."""

import random
from dataclasses import asdict

from dtf.launch.output import HOLD_S, LINE_LIMIT, Errors, Lines
from dtf.launch.referee import GRACE_S, Failure, Referee


def failed(code, **fields):
    return {"kind": "failed", "failure": asdict(Failure("", code, **fields))}


def ended(node):
    return {"kind": "ended", "node": node}


def test_a_secondary_failure_waits_for_its_cause_but_not_for_ever():
    referee = Referee(["a"], 0)
    assert referee.handle(failed(1, secondary=True), 0) == referee.tick(GRACE_S - 0.1) == []
    assert referee.tick(GRACE_S) == [{"kind": "stop"}]
    assert referee.tick(GRACE_S + 1) == referee.handle(failed(7), GRACE_S + 1) == []
    assert referee.handle(ended(0), 9)[0]["failure"]["code"] == 7


def test_the_failure_that_began_first_wins():
    referee = Referee(["a"], 0)
    referee.handle(failed(1), 10)
    referee.handle(failed(2, age_s=1.5), 11)
    assert referee.handle(ended(0), 12)[0]["failure"]["code"] == 2


def test_any_order_of_events_gives_one_verdict_after_the_last_machine():
    for seed in range(500):
        draw = random.Random(seed)
        nodes, restarts = draw.randint(1, 4), draw.randint(0, 1)
        events = [{"kind": draw.choice(["ended"] * 5 + ["lost"]), "node": node} for node in range(nodes)]
        last = events.pop()
        events += [failed(code, secondary=draw.random() < 0.5) for code in range(2, 2 + draw.randint(0, 3))]
        events += [{"kind": "interrupted", "signal": 15}] * draw.choice([0, 0, 1, 2])
        draw.shuffle(events)
        referee, events = Referee(["host"] * nodes, restarts), [*events, last]
        orders = [order for now, event in enumerate(events) for order in referee.tick(now) + referee.handle(event, now)]
        kinds, happened = [order["kind"] for order in orders], {event["kind"] for event in events}
        assert kinds[-1] == "verdict" and len(set(kinds)) == len(kinds)
        assert (orders[-1]["failure"] is not None) == bool(happened & {"failed", "lost"})
        assert orders[-1]["restart"] == (restarts > 0 and happened == {"failed", "ended"})
        causes = [e["failure"] for e in events if e["kind"] == "failed" and not e["failure"]["secondary"]]
        if causes and "lost" not in happened:
            assert orders[-1]["failure"] == causes[0] and "stop" in kinds


def test_lines_lose_nothing_and_end_at_line_ends():
    for seed in range(200):
        draw, cutter = random.Random(seed), Lines()
        chunks = [bytes(draw.choices(b"ab\r\n\xff", k=draw.randint(1, 8))) for _ in range(20)] + [b"\n"]
        pieces = [piece for chunk in chunks if (piece := cutter.feed(chunk))]
        assert b"".join(pieces) == b"".join(chunks) and cutter.finish() == b""
        assert all(
            piece[-1] in b"\r\n" and piece[-1:] + after[:1] != b"\r\n"
            for piece, after in zip(pieces, [*pieces[1:], b""], strict=True)
        )
    assert len(Lines().feed(b"x" * (LINE_LIMIT + 1))) == LINE_LIMIT + 2


def test_a_traceback_is_kept_back_for_a_while():
    errors, traceback = Errors(), b"[rank1]: Traceback (most recent call last):\n[rank1]: Oops\n"
    assert errors.feed(b"before\n" + traceback, 0) == b"before\n"
    assert errors.feed(b"after\n", 1) == b""
    assert errors.feed(b"", HOLD_S + 1) == traceback + b"after\n"
    assert errors.feed(b"later\n", HOLD_S + 2) == b"later\n"
