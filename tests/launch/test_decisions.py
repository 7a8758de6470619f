"""The launcher's pure parts."""

import json
import random
import signal
from dataclasses import asdict

import pytest

from dtf.launch.hangs import Hangs
from dtf.launch.output import HOLD_S, LINE_LIMIT, Errors, Lines
from dtf.launch.referee import GRACE_S, Referee
from dtf.launch.restarts import Failure, Restarts


def failed(code, **fields):
    return {"kind": "failed", "failure": asdict(Failure("", code, **fields))}


def ended(node):
    return {"kind": "ended", "node": node}


def news(kind, step=0, **fields):
    return {"kind": kind, "run": "run", "step": step, "restartable": True, "age_s": 0, "is_durable": True, **fields}


def referee_of(nodes, most, **options):
    return Referee(["alpha", "beta", "gamma", "delta"][:nodes], Restarts(most), Hangs(30), **options)


def test_a_secondary_failure_waits_for_its_cause_but_not_for_ever():
    referee = referee_of(1, 0)
    assert referee.handle(failed(1, secondary=True), 0) == referee.tick(GRACE_S - 0.1) == []
    assert referee.tick(GRACE_S) == [{"kind": "stop"}]
    assert referee.tick(GRACE_S + 1) == referee.handle(failed(7), GRACE_S + 1) == []
    assert referee.handle(ended(0), 9)[0]["failure"]["code"] == 7


def test_the_failure_that_began_first_wins():
    referee = referee_of(1, 0)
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
        referee, events = referee_of(nodes, restarts), [*events, last]
        orders = [order for now, event in enumerate(events) for order in referee.tick(now) + referee.handle(event, now)]
        kinds, happened = [order["kind"] for order in orders], {event["kind"] for event in events}
        assert kinds[-1] == "verdict" and len(set(kinds)) == len(kinds)
        assert (orders[-1]["failure"] is not None) == bool(happened & {"failed", "lost"})
        assert orders[-1]["restart"] == (restarts > 0 and happened == {"failed", "ended"})
        causes = [e["failure"] for e in events if e["kind"] == "failed" and not e["failure"]["secondary"]]
        if causes and "lost" not in happened:
            assert orders[-1]["failure"] == causes[0] and "stop" in kinds


def crash(text="RuntimeError: 3 GiB at 0x7f", **fields):
    return Failure("Rank 0 failed", 1, f"Traceback (most recent call last):\n  File\n{text}\nmore\n", **fields)


def test_restarts_by_default_are_for_scripts_that_resume_and_count_from_the_last_checkpoint():
    restarts = Restarts(None)
    assert restarts.judge(crash()) == (False, None)
    restarts.note(news("resumed"), 10)
    assert restarts.judge(crash("dtf.errors.UsageError: wrong", step=1)) == (False, None)
    assert [restarts.judge(crash())[0] for _ in range(4)] == [True, True, True, False]
    restarts.note(news("saved", 5, age_s=2, is_durable=False), 20)
    assert restarts.judge(crash(step=9))[1].endswith(
        "in step 9: RuntimeError: 3 GiB at 0x7f. Starting again (restart 1 of 3)."
    )
    assert "step 5; 7.0 s were lost" in restarts.note(news("resumed", 5), 25)


def test_by_default_a_job_that_gets_no_further_or_chose_to_end_is_given_up():
    restarts, killed = Restarts(None), Failure("", 137)
    for attempt in range(4):
        said = restarts.note(news("resumed", run=f"run{attempt}"), 1)
        assert not attempt or "Name the same directory" in said
        assert not any(restarts.judge(Failure("", code, "dtf: step 5\n"))[0] for code in (3, 130, 143))
        restarts.note(news("saved", 4, run=f"run{attempt}"), 2)
        assert restarts.judge(killed)[0] == (attempt < 3)


def test_ranks_are_killed_at_once_only_for_a_restart_and_never_while_they_save():
    def at_once(most, *kinds):
        referee = referee_of(1, most)
        for kind in kinds:
            referee.handle(news(kind), 0)
        return "at_once" in referee.handle(failed(137), 0)[0]

    assert at_once(None, "resumed") and at_once(1, "resumed", "saving", "saved")
    assert not any([at_once(1), at_once(0, "resumed"), at_once(1, "resumed", "saving", "stepped")])


@pytest.mark.parametrize(("most", "is_interrupted"), [(1, False), (0, False), (1, True)])
def test_and_then_as_soon_as_they_have_saved(most, is_interrupted):
    referee = referee_of(1, most)
    for event in [
        news("resumed"),
        news("saving"),
        failed(137),
        *[{"kind": "interrupted", "signal": 2}] * is_interrupted,
    ]:
        assert not any("at_once" in order for order in referee.handle(event, 0))
    assert referee.handle(news("saved"), 0) == [{"kind": "stop", "at_once": True}] * (most and not is_interrupted)
    assert referee.handle(news("saved"), 0) == []


def test_the_same_error_in_the_same_step_is_not_tried_a_third_time():
    restarts = Restarts(99)
    passing = [crash(step=1), crash(step=2), crash("OSError", step=2), *[crash(), crash(step=2, secondary=True)] * 2]
    assert all(restarts.judge(failure)[0] for failure in [*passing, crash(step=2)])
    assert restarts.judge(crash("RuntimeError: 2.5 GiB at 0x10", step=2))[1].startswith("The same error came twice")


def test_a_warning_ends_only_a_job_that_would_save_and_a_signal_overrules_it():
    for seed in range(500):
        draw, referee = random.Random(seed), referee_of(1, None)
        story = [news("resumed"), {"kind": "watching", "pid": 9}, {"kind": "stepped"}, news("saved", 1)]
        events = [event for event in story if draw.random() < 0.8]
        has, is_late, is_cancelled = {event["kind"] for event in events}, draw.random() < 0.2, draw.random() < 0.2
        events += [{"kind": "watching", "pid": None}] * is_late
        events.insert(len(events) if is_late else draw.randint(0, len(events)), {"kind": "warned"})
        events += [{"kind": "interrupted", "signal": 15}] * is_cancelled
        *orders, verdict = (order for event in [*events, ended(0)] for order in referee.handle(event, 0))
        yields = has >= {"watching", "stepped"} and not is_late
        assert [order["signal"] for order in orders] == [signal.SIGUSR1] * yields + [15] * is_cancelled
        assert verdict["unfinished"] == (yields and "saved" in has and not is_cancelled) and not verdict["restart"]


def test_an_elastic_job_regroups_for_a_machine_unless_it_is_told_to_end():
    for seed in range(1000):
        draw, referee = random.Random(seed), referee_of(3, None, elastic=True)
        for event in (news("resumed"), {"kind": "watching", "pid": 9}, {"kind": "stepped"}):
            referee.handle(event, 0)
        lost = draw.sample([1, 2], draw.randint(0, 2))
        events = [{"kind": "lost", "node": node} if node in lost else ended(node) for node in (1, 2)]
        events += [failed(137)] * draw.randint(0, 1) + [{"kind": "interrupted", "signal": 2}] * (draw.random() < 0.2)
        events += [{"kind": "departs", "node": 0}] * (draw.random() < 0.3)
        draw.shuffle(events)
        *orders, verdict = (order for event in [*events, ended(0)] for order in referee.handle(event, 0))
        happened = [event["kind"] for event in events]
        gone, may_go_on = happened.count("lost") + happened.count("departs"), "interrupted" not in happened
        assert verdict["kind"] == "verdict" and all(order["kind"] != "verdict" for order in orders)
        assert verdict.get("survivors") == (3 - gone if gone and may_go_on else None)
        assert bool(verdict.get("restart")) == (may_go_on and not gone and "failed" in happened)


def test_a_machine_is_taken_in_only_once_the_ranks_can_save():
    referee, waiting = referee_of(1, None, elastic=True), {"kind": "waiting", "hosts": ["beta"]}
    assert not any(referee.handle(it, 0) for it in (news("resumed"), {"kind": "watching", "pid": 9}, waiting))
    assert [order["kind"] for order in referee.handle({"kind": "stepped"}, 0)] == ["note", "pause"]
    assert referee.handle(waiting, 0) == referee.handle({"kind": "preempted", "signal": signal.SIGUSR1}, 0) == []
    assert referee.handle(ended(0), 0)[0]["regroup"]


def test_a_machine_that_takes_over_knows_what_was_saved_and_when():
    first, second = Restarts(None), Restarts(None)
    first.note(news("resumed"), 0)
    first.note(news("saved", 8), 10)
    second.learn(json.loads(json.dumps(first.tell(12))), 1002)
    second.regroup()
    assert "step 8 was lost" in second.loss(news("resumed", 4)) and not second.loss(news("resumed", 8))
    assert not first.loss(news("resumed", 4)) and "5.0 s were lost" in second.note(news("resumed", 8), 1005)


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
