"""The queue and the fate of attempts, with no process and no clock."""

import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest

from dtf.pool.protocol.jobs import Needs
from dtf.pool.protocol.workers import Device, Ending, Report
from dtf.pool.server import attempts
from dtf.pool.server.access import RateLimiter
from dtf.pool.server.attempts import TaskStatus
from dtf.pool.server.registry import Worker, WorkerRegistry
from dtf.pool.server.scheduler import FairShare, JobRequest, Machine, plan
from dtf.rpc.http_server import ApiError
from tests.lab.pool import BUILD

GB = 10**9


def machine(name, devices=1, *, kind="gpu", free=24, reaches="", withheld=False, build=BUILD, **more):
    lent = [
        Device(id=str(index), model="M", memory=24 * GB, free_memory=free * GB, withheld=withheld)
        for index in range(devices)
    ]
    return Machine(name, kind, build, lent, neighbours=frozenset(reaches), **more)


def request(name, ranks=1, by="ann", token=None, **needs):
    return JobRequest(name, (token or by, by), Needs(ranks=ranks, **needs))


def simulate(machines, arrivals, lengths, ticks):
    """Returns each job's start and devices. `arrivals(tick)` gives new wishes, and `lengths(wish)` their ticks."""
    waiting, running, starts, fair_share = [], {}, {}, FairShare()
    for tick in range(1, ticks):
        waiting += arrivals(tick)
        running = {job: (end, seats) for job, (end, seats) in running.items() if end > tick}
        held, fair_share.held = {host.id: set() for host in machines}, Counter()
        for job, (_, seats) in running.items():
            for name, devices in seats.items():
                assert not held[name] & {*devices}, "a device was given twice"
                held[name] |= {*devices}
                fair_share.held[job.submitter] += len(devices)
        result = plan([replace(host, held=frozenset(held[host.id])) for host in machines], waiting, fair_share, tick)
        assert {*result.starts, *result.reasons} == {job.id for job in waiting}
        for job in [job for job in waiting if job.id in result.starts]:
            waiting.remove(job)
            running[job], starts[job] = (tick + lengths(job), result.starts[job.id]), (tick, result.starts[job.id])
        fair_share.first = result.first
    return starts


@pytest.mark.parametrize("shared_token", [None, "shared"])
def test_submitters_take_turns(shared_token):
    ann, bob = ([request(f"{by}{at}", by=by, token=shared_token) for at in range(20)] for by in ("ann", "bob"))
    starts = simulate([machine("a")], lambda tick: {1: ann, 3: bob}.get(tick, []), lambda _: 2, 14)
    assert [job.id for job in starts] == ["ann0", "bob0", "ann1", "bob1", "ann2", "bob2", "ann3"]


def test_made_up_users_gain_nothing():
    jobs = [request(f"x{at}", by=f"user{at}", token="mallory") for at in range(8)] + [
        request(f"a{at}") for at in range(8)
    ]
    assert sorted(name[0] for name in plan([machine("a", 4)], jobs, FairShare(), 1).starts) == list("aaxx")


@pytest.mark.parametrize("seed", range(30))
def test_any_job_starts_whole_in_one_island_however_busy_the_room(seed):
    rng, numbers = random.Random(seed), itertools.count()
    machines = [machine(name, rng.randint(1, 4), reaches="abc".replace(name, "") * (name in "abc")) for name in "abcde"]
    size = sum(len(host.devices) for host in machines[:3])
    large = request("large", rng.randint(2, size), by=rng.choice(["bob", "cat"]))

    def arrivals(tick):
        small = [request(str(next(numbers)), rng.choice([1, 1, 2]), by=rng.choice(["ann", "dan"])) for _ in range(5)]
        return [large] if tick == 10 else small + [request(str(next(numbers)), by="bob")] * (tick > 10)

    starts = simulate(machines, arrivals, lambda _: rng.randint(1, 6), 60)
    assert starts[large][0] <= 10 + 3 * 6
    for job, (_, seats) in starts.items():
        assert sum(map(len, seats.values())) == job.needs.ranks
        assert len(seats) == 1 or {*seats} <= {*"abc"}


def test_devices_are_kept_only_where_a_large_job_can_use_them():
    machines = [machine("a", 4, held=frozenset("01")), machine("b")]
    result = plan(machines, [request("huge", 9), request("large", 4), request("one"), request("two")], FairShare(), 1)
    assert result.starts == {"one": {"b": ["0"]}}
    assert result.reasons["large"] == "waiting for 4 GPUs to come free"
    assert "kept for job large" in result.reasons["two"]


def test_placement():
    def seats(machines, *ranks, **needs):
        return {
            name: len(ids)
            for name, ids in plan(machines, [request("j", *ranks, **needs)], FairShare(), 1).starts["j"].items()
        }

    assert seats([machine("a", 8), machine("b", 2), machine("c", 1)], 2) == {"b": 2}
    assert seats([machine("a", kind="cpu"), machine("b")]) == {"b": 1}
    assert seats([machine("a", kind="cpu"), machine("b")], device="cpu") == {"a": 1}
    assert seats([machine("a", free=4), machine("b", 2, free=16)], memory=12 * GB) == {"b": 1}
    chain = [machine("a", reaches="b"), machine("b", 2, reaches="ac"), machine("c", 2, reaches="b")]
    assert seats(chain, None, memory=90 * GB) == {"b": 2, "c": 2}


def test_rounds_join_devices_that_share_no_island():
    def islands(machines, *ranks, **needs):
        result = plan(machines, [request("j", *ranks, **needs)], FairShare(), 1)
        return result.reasons.get("j") or result.islands.get("j")

    chain = [machine("a", reaches="b"), machine("b", 2, reaches="ac"), machine("c", 2, reaches="b")]
    assert islands(chain, 4) is None
    assert (
        islands(chain, 5) == islands(chain, None, memory=110 * GB) == islands(chain, 9, fewest=2) == [["b", "c"], ["a"]]
    )
    older = machine("b", reaches="a", build=BUILD.model_copy(update={"torch": "2.11"}))
    assert islands([machine("a", reaches="b"), older], 2) == [["a"], ["b"]]
    assert islands([machine("a", 2, kind="cpu"), machine("b"), machine("c")], 2) == [["b"], ["c"]]
    assert islands([machine("a", kind="cpu", reaches="b"), machine("b", reaches="a")], 2) == [["b"], ["a"]]
    assert islands([machine("a", 2, held=frozenset("0")), machine("b")], 2) == "waiting for 2 GPUs to come free"


@pytest.mark.parametrize(
    ("machines", "job", "reason"),
    [
        ([], request("j"), "no worker is connected"),
        ([machine("a", kind="cpu")], request("j", device="gpu"), "no worker lends a GPU"),
        ([machine("a")], request("j", python="3.9"), "no worker has Python 3.9"),
        ([machine("a", installs=False)], replace(request("j"), installs=True), "requirements.txt"),
        ([machine("a", disk=GB)], replace(request("j"), bytes=2 * GB), "the 2 GB of disk"),
        ([machine("a", withheld=True)], request("j"), "the lenders are using their devices"),
        ([machine("a", withheld=True), machine("b", kind="cpu")], request("j"), "the lenders are using their GPUs"),
        (
            [machine("a", free=8)],
            request("j", memory=12 * GB),
            "1 device with 12 GB, and the most that a device has free is 8 GB",
        ),
        ([machine("a", 2)], request("j", 3), "3 devices, and the workers lend only 2"),
        ([machine("a", free=1, held=frozenset("0"))], request("j", memory=12 * GB), "waiting for 1 GPU with 12 GB to"),
    ],
)
def test_a_job_is_told_why_it_waits(machines, job, reason):
    assert reason in plan(machines, [job], FairShare(), 1).reasons["j"]


def test_a_job_that_a_worker_gave_up_waits_for_any_other_that_could_run_it():
    job = replace(request("j", memory=8 * GB), avoids=frozenset("a"))
    for others, is_hopeless in [([], True), ([machine("b", withheld=True)], False), ([machine("b", free=1)], False)]:
        result = plan([machine("a"), *others], [job], FairShare(), 1)
        assert not result.starts and bool(result.hopeless) == is_hopeless
    assert not plan([], [job], FairShare(), 1).hopeless


def test_every_way_in_which_an_attempt_can_end():
    def part(name, how):
        ending = None if how in ("running", "silent") else Ending(how=how, code=7, text=how)
        return TaskStatus(name, "ended" if ending else "running", ending, how == "silent")

    ways = ["running", "silent", "finished", "failed", "left", "broken", "unfit", "lost"]
    for first, second, cancelled in itertools.product(ways, ways, (False, True)):
        decision, both = attempts.decide([part("a", first), part("b", second)], cancelled, 0), {first, second}
        if "running" in both:
            assert decision.state == "running"
        elif first == "finished" or cancelled:
            assert decision.state == ("done" if first == "finished" else "cancelled")
        elif both <= {"silent", "finished"}:
            assert decision.state == "stranded"
        elif "failed" in both and both <= {"failed", "broken", "finished"}:
            assert (decision.state, decision.exit_code) == ("failed", 7)
        else:  # A lost machine never fails the job, and a lender who leaves never counts against it.
            assert (decision.state, decision.is_loss) == ("queued", not both & {"left", "unfit"})
    assert "5 times in a row" in attempts.decide([part("a", "broken")], False, 4).why


def test_a_job_says_so_when_a_machines_files_may_be_missing():
    first, second = (
        TaskStatus("a", "ended", Ending(how="finished")),
        TaskStatus("b", "ended", Ending(how="unfit", text="Full.")),
    )
    assert attempts.decide([first, first], False, 0).why is None
    assert "on b may be missing (Full)" in attempts.decide([first, second], False, 0).why
    assert "it was lost" in attempts.decide([first, TaskStatus("b", "running", None, True)], False, 0).why


@pytest.mark.parametrize("has_saved", [False, True])
def test_a_transient_fault_pauses_a_worker_and_never_ends_a_job_that_has_saved(has_saved):
    avoids, fault = {}, Ending(how="unfit", is_transient=True)
    for _ in range(attempts.MOST_FAULTS - 1):
        avoids["w"] = attempts.avoidance(avoids.get("w"), "full", fault, has_saved=has_saved, now=0)
        assert attempts.paused(avoids, 1) == {"w": "full"}
        assert not attempts.paused(avoids, 300) and not attempts.given_up(avoids)
    avoids["w"] = attempts.avoidance(avoids["w"], "full", fault, has_saved=has_saved, now=0)
    assert bool(attempts.given_up(avoids)) != has_saved
    assert attempts.avoidance(avoids["w"], "large", Ending(how="unfit"), has_saved=has_saved, now=0) == "large"


def test_after_a_silence_of_all_every_worker_has_time_to_come_back():
    registry, report = (
        WorkerRegistry(30, 0),
        Report(name="w", kind="cpu", build=BUILD, isolation="none", devices=[], disk=0),
    )

    def silent_at(now, heard):
        for name in heard:
            registry.record(Worker(name, "token", report, now))
        registry.forget_silent(now)
        return "".join(name for name in "ab" if registry.is_silent(name, now))

    assert [silent_at(now, heard) for now, heard in [(1, "ab"), (300, ""), (301, "a"), (311, "a")]] == [
        "",
        "ab",
        "",
        "",
    ]
    assert [silent_at(now, heard) for now, heard in [(321, "a"), (332, "a"), (333, "b")]] == ["", "b", ""]


def test_rates():
    rates = RateLimiter(10, 20)

    def passes(key, now):
        try:
            rates.spend(key, now)
        except ApiError:
            return False
        return True

    assert sum(passes("a", 0) for _ in range(100)) in (19, 20)
    assert passes("b", 0)
    assert sum(passes("a", at / 100) for at in range(1000)) in (99, 100)


def test_a_workers_full_disk_does_not_count_against_the_job():
    part = attempts.TaskStatus("ada", "running", Ending(how="broken", text="its disk was full", is_transient=True))
    assert attempts.decide([part], False, attempts.MOST_LOSSES).state == "queued"
