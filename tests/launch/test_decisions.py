"""The launcher's pure parts."""

import json
import random
import signal
from dataclasses import asdict

import pytest

from dtf.launch.agent.output import HOLD_S, LINE_LIMIT, LineBuffer, StderrBuffer
from dtf.launch.recovery.controller import GRACE_S, JobController
from dtf.launch.recovery.hangs import HangDetector
from dtf.launch.recovery.restarts import Failure, RestartPolicy


def failed(code, **fields):
    return {"kind": "failed", "failure": asdict(Failure("", code, **fields))}


def ended(node):
    return {"kind": "ended", "node": node, "finished": False}


def news(kind, step=0, **fields):
    return {"kind": kind, "run": "run", "step": step, "restartable": True, "age_s": 0, "is_durable": True, **fields}


def controller_of(nodes, most, **options):
    return JobController(["alpha", "beta", "gamma", "delta"][:nodes], RestartPolicy(most), HangDetector(30), **options)


def test_a_secondary_failure_waits_for_its_cause_but_not_for_ever():
    controller = controller_of(1, 0)
    assert controller.handle(failed(1, secondary=True), 0) == controller.tick(GRACE_S - 0.1) == []
    assert controller.tick(GRACE_S) == [{"kind": "stop", "at_once": False, "force": False}]
    assert controller.tick(GRACE_S + 1) == controller.handle(failed(7), GRACE_S + 1) == []
    assert controller.handle(ended(0), 9)[0]["failure"]["code"] == 7


def test_the_failure_that_began_first_wins():
    controller = controller_of(1, 0)
    controller.handle(failed(1), 10)
    controller.handle(failed(2, age_s=1.5), 11)
    assert controller.handle(ended(0), 12)[0]["failure"]["code"] == 2


def test_any_order_of_events_gives_one_verdict_after_the_last_machine():
    for seed in range(500):
        draw = random.Random(seed)
        nodes, restarts = draw.randint(1, 4), draw.randint(0, 1)
        events = [
            {"kind": draw.choice(["ended"] * 5 + ["lost"]), "node": node, "finished": False} for node in range(nodes)
        ]
        last = events.pop()
        events += [failed(code, secondary=draw.random() < 0.5) for code in range(2, 2 + draw.randint(0, 3))]
        events += [{"kind": "interrupted", "signal": 15}] * draw.choice([0, 0, 1, 2])
        draw.shuffle(events)
        controller, events = controller_of(nodes, restarts), [*events, last]
        commands = [
            command
            for now, event in enumerate(events)
            for command in controller.tick(now) + controller.handle(event, now)
        ]
        kinds, happened = [command["kind"] for command in commands], {event["kind"] for event in events}
        assert kinds[-1] == "verdict" and len(set(kinds)) == len(kinds)
        assert (commands[-1]["failure"] is not None) == bool(happened & {"failed", "lost"})
        assert (commands[-1]["next"] == "restart") == (restarts > 0 and happened == {"failed", "ended"})
        causes = [e["failure"] for e in events if e["kind"] == "failed" and not e["failure"]["secondary"]]
        if causes and "lost" not in happened:
            assert commands[-1]["failure"] == causes[0] and "stop" in kinds


def crash(text="RuntimeError: 3 GiB at 0x7f", **fields):
    return Failure("Rank 0 failed", 1, f"Traceback (most recent call last):\n  File\n{text}\nmore\n", **fields)


def test_restarts_by_default_are_for_scripts_that_resume_and_count_from_the_last_checkpoint():
    restarts = RestartPolicy(None)
    assert restarts.decide(crash()) == (False, None)
    restarts.record(news("resumed"), 10)
    assert restarts.decide(crash("dtf.errors.UsageError: wrong", step=1)) == (False, None)
    assert [restarts.decide(crash())[0] for _ in range(4)] == [True, True, True, False]
    restarts.record(news("saved", 5, age_s=2, is_durable=False), 20)
    assert restarts.decide(crash(step=9))[1].endswith(
        "in step 9: RuntimeError: 3 GiB at 0x7f. Starting again (restart 1 of 3)."
    )
    assert "step 5; 7.0 s were lost" in restarts.record(news("resumed", 5), 25)


def test_by_default_a_job_that_gets_no_further_or_chose_to_end_is_given_up():
    restarts, killed = RestartPolicy(None), Failure("", 137)
    for attempt in range(4):
        said = restarts.record(news("resumed", run=f"run{attempt}"), 1)
        assert not attempt or "Name the same directory" in said
        assert not any(restarts.decide(Failure("", code, "dtf: step 5\n"))[0] for code in (3, 130, 143))
        restarts.record(news("saved", 4, run=f"run{attempt}"), 2)
        assert restarts.decide(killed)[0] == (attempt < 3)


def test_ranks_are_killed_at_once_only_for_a_restart_and_never_while_they_save():
    def at_once(most, *kinds):
        controller = controller_of(1, most)
        for kind in kinds:
            controller.handle(news(kind), 0)
        return controller.handle(failed(137), 0)[0]["at_once"]

    assert at_once(None, "resumed") and at_once(1, "resumed", "saving", "saved")
    assert not any([at_once(1), at_once(0, "resumed"), at_once(1, "resumed", "saving", "stepped")])


@pytest.mark.parametrize(("most", "is_interrupted"), [(1, False), (0, False), (1, True)])
def test_and_then_as_soon_as_they_have_saved(most, is_interrupted):
    controller = controller_of(1, most)
    for event in [
        news("resumed"),
        news("saving"),
        failed(137),
        *[{"kind": "interrupted", "signal": 2}] * is_interrupted,
    ]:
        assert not any(command.get("at_once") for command in controller.handle(event, 0))
    kill = {"kind": "stop", "at_once": True, "force": False}
    waits = [{"kind": "keep_waiting"}] if is_interrupted else []
    assert controller.handle(news("saved"), 0) == ([kill] if most and not is_interrupted else waits)
    assert controller.handle(news("saved"), 0) == []


def test_the_same_error_in_the_same_step_is_not_tried_a_third_time():
    restarts = RestartPolicy(99)
    passing = [crash(step=1), crash(step=2), crash("OSError", step=2), *[crash(), crash(step=2, secondary=True)] * 2]
    assert all(restarts.decide(failure)[0] for failure in [*passing, crash(step=2)])
    assert restarts.decide(crash("RuntimeError: 2.5 GiB at 0x10", step=2))[1].startswith("The same error came twice")


def test_a_warning_ends_only_a_job_that_would_save_and_a_signal_overrules_it():
    for seed in range(500):
        draw, controller = random.Random(seed), controller_of(1, None)
        story = [news("resumed"), {"kind": "watching", "pid": 9}, {"kind": "stepped"}, news("saved", 1)]
        events = [event for event in story if draw.random() < 0.8]
        has, is_late, is_cancelled = {event["kind"] for event in events}, draw.random() < 0.2, draw.random() < 0.2
        events += [{"kind": "watching", "pid": None}] * is_late
        events.insert(len(events) if is_late else draw.randint(0, len(events)), {"kind": "warned"})
        events += [{"kind": "interrupted", "signal": 15}] * is_cancelled
        *commands, verdict = (command for event in [*events, ended(0)] for command in controller.handle(event, 0))
        yields = has >= {"watching", "stepped"} and not is_late
        commands = [command for command in commands if command["kind"] != "keep_waiting"]
        assert [command["signal"] for command in commands] == [signal.SIGUSR1] * yields + [15] * is_cancelled
        assert verdict["unfinished"] == (yields and "saved" in has and not is_cancelled) and verdict["next"] == "end"


def test_an_elastic_job_regroups_for_a_machine_unless_it_is_told_to_end():
    for seed in range(1000):
        draw, controller = random.Random(seed), controller_of(3, None, fewest=1)
        for event in (news("resumed"), {"kind": "watching", "pid": 9}, {"kind": "stepped"}):
            controller.handle(event, 0)
        lost = draw.sample([1, 2], draw.randint(0, 2))
        events = [{"kind": "lost", "node": node} if node in lost else ended(node) for node in (1, 2)]
        events += [failed(137)] * draw.randint(0, 1) + [{"kind": "interrupted", "signal": 2}] * (draw.random() < 0.2)
        events += [{"kind": "departs", "node": 0}] * (draw.random() < 0.3)
        draw.shuffle(events)
        *commands, verdict = (command for event in [*events, ended(0)] for command in controller.handle(event, 0))
        happened = [event["kind"] for event in events]
        gone, may_go_on = happened.count("lost") + happened.count("departs"), "interrupted" not in happened
        assert verdict["kind"] == "verdict" and all(command["kind"] != "verdict" for command in commands)
        assert verdict.get("survivors") == (3 - gone if gone and may_go_on else None)
        assert (verdict["next"] == "restart") == (may_go_on and not gone and "failed" in happened)


def test_a_machine_is_taken_in_only_once_the_ranks_can_save():
    controller, waiting = controller_of(1, None, fewest=1), {"kind": "waiting", "hosts": ["beta"], "spares": 0}
    for event in (news("resumed"), {"kind": "watching", "pid": 9}, waiting):
        assert not controller.handle(event, 0)
    assert [command["kind"] for command in controller.handle({"kind": "stepped"}, 0)] == ["note", "pause"]
    assert controller.handle(waiting, 0) == controller.handle({"kind": "preempted", "signal": signal.SIGUSR1}, 0) == []
    assert controller.handle(ended(0), 0)[0]["next"] == "regroup"


def test_a_machine_that_takes_over_knows_what_was_saved_and_when():
    first, second = RestartPolicy(None), RestartPolicy(None)
    first.record(news("resumed"), 0)
    first.record(news("saved", 8), 10)
    second.load_state_dict(json.loads(json.dumps(first.state_dict(12))), 1002)
    second.regroup()
    assert "step 8 was lost" in second.lost_checkpoint(news("resumed", 4)) and not second.lost_checkpoint(
        news("resumed", 8)
    )
    assert not first.lost_checkpoint(news("resumed", 4)) and "5.0 s were lost" in second.record(
        news("resumed", 8), 1005
    )


def test_lines_lose_nothing_and_end_at_line_ends():
    for seed in range(200):
        draw, buffer = random.Random(seed), LineBuffer()
        chunks = [bytes(draw.choices(b"ab\r\n\xff", k=draw.randint(1, 8))) for _ in range(20)] + [b"\n"]
        pieces = [piece for chunk in chunks if (piece := buffer.feed(chunk))]
        assert b"".join(pieces) == b"".join(chunks) and buffer.finish() == b""
        assert all(
            piece[-1] in b"\r\n" and piece[-1:] + after[:1] != b"\r\n"
            for piece, after in zip(pieces, [*pieces[1:], b""], strict=True)
        )
    assert len(LineBuffer().feed(b"x" * (LINE_LIMIT + 1))) == LINE_LIMIT + 2


def test_a_traceback_is_kept_back_for_a_while():
    errors, traceback = StderrBuffer(), b"[rank1]: Traceback (most recent call last):\n[rank1]: Oops\n"
    assert errors.feed(b"before\n" + traceback, 0) == b"before\n"
    assert errors.feed(b"after\n", 1) == b""
    assert errors.feed(b"", HOLD_S + 1) == traceback + b"after\n"
    assert errors.feed(b"later\n", HOLD_S + 2) == b"later\n"
