"""The pure decisions about bad hosts, spares, and the time that a save gets."""

import json
import random
import signal
import socket
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from dtf.errors import DtfError
from dtf.launch.batch.pbs import Pbs
from dtf.launch.batch.slurm import Slurm
from dtf.launch.batch.time_limit import warning_s
from dtf.launch.messages import RankStatus
from dtf.launch.recovery import reports
from dtf.launch.recovery.controller import JobController
from dtf.launch.recovery.hangs import HangDetector
from dtf.launch.recovery.restarts import RestartPolicy
from dtf.launch.rendezvous.assignment import NodeInfo, keep_numbers, why_incompatible
from dtf.launch.rendezvous.peers import is_link_dead
from dtf.launch.rendezvous.succession import Succession
from tests.lab.commands import program, with_programs
from tests.launch.test_decisions import ended, failed, news

HOSTS = ["alpha", "beta", "gamma"]
BUG = "Traceback (most recent call last):\n  File\nRuntimeError: CUDA error\n"


def training(*, spares=0, fewest=3, restarts=None, first_can_leave=True, **more):
    """Three hosts with two ranks each, in their loop."""
    options = {"first_ranks": [0, 2, 4], "fewest": fewest, "first_can_leave": first_can_leave, **more}
    controller = JobController(HOSTS, restarts or RestartPolicy(None), HangDetector(30), **options)
    waiting = {"kind": "waiting", "hosts": [], "spares": spares}
    for event in (news("resumed"), {"kind": "watching", "pid": 9}, {"kind": "stepped"}, waiting):
        controller.handle(event, 0)
    return controller


def verdict_after(controller, *events, now=0):
    return [command for event in [*events, *map(ended, range(3))] for command in controller.handle(event, now)][-1]


def faulty(rank):
    return {"kind": "faulty", "rank": rank, "step": 7, "reason": "its gradient differed"}


@pytest.mark.parametrize(
    ("rank", "options", "dropped"),
    [
        (3, {"spares": 1}, 1),
        (1, {"spares": 1}, 0),
        (4, {"fewest": 2}, 2),
        (3, {}, None),
        (3, {"fewest": None}, None),
        (1, {"spares": 1, "first_can_leave": False}, None),
    ],
)
def test_a_faulty_host_is_dropped_if_the_job_can_do_without_it(rank, options, dropped):
    verdict = verdict_after(training(**options), failed(1, rank=0, age_s=9), *[faulty(rank)] * 6)
    assert f"Rank {rank} on {HOSTS[rank // 2]} computes wrongly: its gradient differed." in verdict["why"]
    expected = ("restart", None, None) if dropped is None else ("regroup", dropped, 2)
    assert (verdict["next"], verdict["dropped"], verdict["survivors"]) == expected


def test_without_a_spare_faulty_hardware_has_the_usual_restarts():
    controller = training()
    assert [verdict_after(controller, faulty(3))["next"] for _ in range(4)] == ["restart"] * 3 + ["end"]


def test_a_spare_is_not_counted_twice():
    verdict = verdict_after(training(spares=1), faulty(3), {"kind": "lost", "node": 2})
    assert (verdict["next"], verdict["dropped"], verdict["survivors"]) == ("regroup", None, 2)


def test_without_a_launcher_faulty_hardware_is_an_error():
    with pytest.raises(DtfError, match=r"Rank 3 computes wrongly: its gradient differed\. Its hardware"):
        reports.report_faulty_hardware(3, "its gradient differed.")


@pytest.mark.parametrize(
    ("second", "later_s", "spares", "dropped"),
    [
        ([failed(137, rank=3), failed(1, rank=0, secondary=True)], 60, 1, 1),
        ([failed(137, rank=3)], 60, 0, None),
        ([failed(137, rank=3)], 4000, 1, None),
        ([failed(137, rank=4)], 60, 1, None),
        ([failed(137, rank=3), failed(137, rank=4)], 60, 1, None),
        ([failed(3, rank=3)], 60, 1, None),
    ],
)
def test_a_host_that_fails_twice_by_itself_within_an_hour_is_replaced(second, later_s, spares, dropped):
    controller = training(spares=spares, fewest=1)
    assert verdict_after(controller, failed(137, rank=2))["next"] == "restart"
    assert verdict_after(controller, *second, now=later_s)["dropped"] == dropped


def test_a_machine_for_which_the_job_has_room_replaces_no_host():
    controller = training(fewest=1)
    assert verdict_after(controller, failed(137, rank=3))["next"] == "restart"
    verdict = verdict_after(controller, {"kind": "waiting", "hosts": ["delta"], "spares": 0}, failed(137, rank=3))
    assert verdict["next"] != "end" and verdict["dropped"] is None


def test_a_hang_in_which_all_ranks_wait_is_no_hosts_fault():
    for activity, dropped in (("waiting", None), ("idle", 0)):
        controller, now = training(spares=1), 0
        for _ in range(2):
            statuses = [RankStatus(0, activity, 5, 1.0), RankStatus(1, "waiting", 5, 1.0)]
            while not controller.tick(now := now + 1):
                controller.handle({"kind": "statuses", "node": 0, "statuses": statuses}, now)
            verdict = verdict_after(controller, failed(124, rank=0, hung=True), now=now)
        assert verdict["dropped"] == dropped


def test_a_bug_uses_up_one_spare_at_most():
    restarts, bug = RestartPolicy(99), failed(1, rank=2, step=5, error=BUG)
    controller = training(spares=5, restarts=restarts)
    assert [verdict_after(controller, bug)["next"] for _ in range(2)] == ["restart", "regroup"]
    successor = RestartPolicy(99)
    successor.load_state_dict(json.loads(json.dumps(restarts.state_dict(0))), 0)
    controller = JobController(
        ["alpha", "delta", "gamma"], successor, HangDetector(30), first_ranks=[0, 2, 4], fewest=3
    )
    verdict = verdict_after(controller, {"kind": "waiting", "hosts": [], "spares": 4}, bug)
    assert verdict["next"] == "end" and "same error came twice" in verdict["why"]


def test_machines_keep_their_numbers_where_they_can():
    assert keep_numbers([None, 1, 3]) == [2, 1, 3]
    for draw in map(random.Random, range(300)):
        wanted = [draw.choice([None, *range(8)]) for _ in range(draw.randrange(6))]
        numbers = keep_numbers(wanted)
        assert sorted(numbers) == list(range(1, len(wanted) + 1))
        assert all(numbers[wanted.index(number)] == number for number in numbers if number in wanted)


def test_a_spare_with_another_number_of_ranks_is_turned_away():
    def hello(ranks, spares):
        return NodeInfo(2, None, ranks, 60, fewest=2, spares=spares).join_request()

    assert "would run 7 rank(s)" in why_incompatible(hello(7, 1), hello(8, 1))
    assert why_incompatible(hello(7, 0), hello(8, 0)) is None


def test_the_coordinator_is_replaced_once_enough_hosts_cannot_reach_it():
    succession = Succession(nodes=3, fewest=3, spares=2)
    for host, coordinator, is_reachable in [(1, 0, False), (3, 0, False), (3, 0, True), (3, 2, False), (4, 0, False)]:
        succession.note_reach(host, coordinator, is_reachable=is_reachable)
    assert succession.coordinator == 0
    succession.note_reach(2, 0, is_reachable=False)
    assert succession.coordinator == 4


def test_a_coordinator_that_ends_is_succeeded_by_a_host_that_stands_by():
    for draw in map(random.Random, range(300)):
        nodes, spares = draw.randint(1, 4), draw.randint(0, 3)
        succession = Succession(nodes, draw.randint(1, nodes), spares)
        while succession.has_enough_hosts:
            assert succession.coordinator in succession.present - succession.standing_by
            host, before, waiting = (
                draw.choice(sorted(succession.present)),
                succession.coordinator,
                set(succession.standing_by),
            )
            if host != before and draw.random() < 0.5:
                succession.note_role(host, has_ranks=draw.random() < 0.5)
                continue
            succession.remove(host)
            if host != before:
                assert succession.coordinator == before
            elif waiting:
                assert succession.coordinator in waiting or not succession.has_enough_hosts


def test_only_a_stopping_job_is_told_to_wait_and_not_for_ranks_that_train_on():
    controller, progress, waits = training(), {"kind": "save_progress"}, [{"kind": "keep_waiting"}]
    assert controller.handle(progress, 1) == []
    controller.handle({"kind": "interrupted", "signal": signal.SIGTERM}, 2)
    assert [controller.handle(progress, now) for now in (3, 3.1, 4)] == [waits, [], waits]
    for now in (10, 20, 30):
        assert controller.handle(news("saved"), now) == controller.handle(progress, now + 5) == waits
    assert controller.handle(news("saved"), 40) == controller.handle(progress, 45) == []


@pytest.mark.parametrize(
    ("saves", "ahead_s"),
    [
        ([], 300 + 20),
        ([news("saved", age_s=50, is_durable=False)], 300 + 20 + 150),
        ([news("saved", age_s=2)], 60 + 20 + 6),
        ([news("saved", age_s=600), news("saved", age_s=400)], 60 + 20 + 1800),
        ([news("saved", age_s=3000)], 3600),
    ],
)
def test_the_warning_follows_what_saves_and_steps_take(saves, ahead_s):
    controller = training()
    statuses = {"kind": "statuses", "node": 1, "statuses": [RankStatus(2, "working", 5, 10.0)]}
    for event in [*saves, statuses, {"kind": "time_left", "left_s": 7000, "limit_s": 7200}]:
        controller.handle(event, 200)
    assert controller.tick(7200 - ahead_s - 1) == []
    assert controller.tick(7200 - ahead_s) == [{"kind": "interrupt", "signal": signal.SIGUSR1, "patient": True}]
    assert controller.tick(7200) == []


def test_time_in_suspension_does_not_count_against_the_limit():
    controller = training()
    controller.handle({"kind": "time_left", "left_s": 7200, "limit_s": 7200}, 0)
    controller.note_suspension(10_000)
    assert controller.tick(17_200 - 301) == []
    assert controller.tick(17_200 - 300)[0]["kind"] == "interrupt"


DEAD, BACK = ({"kind": "link", "node": 2, "is_dead": is_dead} for is_dead in (True, False))


@pytest.mark.parametrize(
    ("events", "can_requeue", "unfinished"),
    [
        ([news("saved"), DEAD], True, True),
        ([news("saved"), DEAD], False, False),
        ([DEAD], True, False),
        ([news("saved"), DEAD, BACK], True, False),
        ([news("saved"), DEAD, {"kind": "interrupted", "signal": signal.SIGTERM}], True, False),
    ],
)
def test_a_slurm_job_that_has_saved_is_run_again_if_a_node_vanishes(events, can_requeue, unfinished):
    controller = training(fewest=None, can_requeue=can_requeue)
    verdict = verdict_after(controller, *events, {"kind": "lost", "node": 2})
    assert (verdict["next"], verdict["unfinished"]) == ("end", unfinished)


@pytest.mark.parametrize("answer", [OSError("Protocol not available"), b"\xff" * 4])
def test_a_kernel_without_tcp_info_makes_no_link_dead(answer):
    assert not is_link_dead(SimpleNamespace(family=socket.AF_INET, getsockopt=Mock(side_effect=[answer])), 0)


def test_a_short_job_keeps_most_of_its_time():
    assert warning_s(60, 0, None, None) == warning_s(60, 0, 0.0, None) == 15


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("7 4:05 1-02:00:00", (245, 93600)),
        ("8 0:01 1:00\n7 1:00:00 2:00:00", (3600, 7200)),
        ("7 UNLIMITED UNLIMITED", None),
    ],
)
def test_slurm_tells_the_time_left(answer, expected):
    program("squeue", f"echo '{answer}'")
    assert Slurm(with_programs()).time_left("7") == expected


@pytest.mark.parametrize(("started", "left_s"), [("Mon Jan  1 00:00:00 2001", 2880), ("soon", 3000)])
def test_pbs_tells_the_time_left_though_its_count_lags(started, left_s):
    fields = ["Resource_List.walltime = 01:00:00", "resources_used.walltime = 00:10:00", f"stime = {started}"]
    program("qstat", "\n".join(f"echo '    {field}'" for field in fields))
    assert Pbs(with_programs()).time_left("7.server") == (left_s, 3600)
