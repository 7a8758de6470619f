"""Ranks that are stuck, stopped or slow, and ranks that only seem so."""

import random
import re
from pathlib import Path

import pytest

from dtf.launch.messages import RankStatus
from dtf.launch.recovery import heartbeat
from dtf.launch.recovery.hangs import HangDetector
from dtf.metrics.stragglers import Stragglers
from tests.lab.commands import dtf, script, started
from tests.lab.hosts import hosts


def found_after(hangs, statuses, start=0, seconds=1000):
    for now in range(start, start + seconds):
        hangs.update(0, statuses)
        if hang := hangs.check(now):
            return now - start, hang["rank"]
    return None


@pytest.mark.parametrize(
    ("activity", "step_s", "found"),
    [
        ("idle", 0.1, (30, 1)),
        ("idle", 20, (200, 1)),
        ("idle", 0, (120, 1)),
        ("spinning", 0.1, (120, 1)),
        ("waiting", 0.1, (30, 0)),
        ("stopped", 20, (5, 1)),
        ("working", 0.1, None),
        ("exchanging", 0.1, None),
    ],
)
def test_patience_follows_the_step_time_and_what_the_rank_is_doing(activity, step_s, found):
    statuses = [RankStatus(0, "waiting", 7, step_s), RankStatus(1, activity, 7, step_s)]
    assert found_after(HangDetector(30), statuses) == found and found_after(HangDetector(0), statuses) is None


def test_the_modules_that_the_heartbeat_names_exist():
    names = [name.rstrip(".") for name in (*heartbeat._SLOW_MODULES, *heartbeat._COLLECTIVE_MODULES)]
    root = Path(heartbeat.__file__).parents[3]
    paths = [root.joinpath(*name.split(".")) for name in names if name.startswith("dtf.")]
    assert [path for path in paths if not path.is_dir() and not path.with_suffix(".py").is_file()] == []


def test_a_busy_network_excuses_no_idle_rank():
    assert found_after(HangDetector(30), [RankStatus(0, "exchanging", 7, 0.1), RankStatus(1, "idle", 7, 0.1)]) == (
        30,
        1,
    )


def test_patience_grows_with_the_pauses_that_ended_and_for_a_step_that_has_hung():
    hangs, idle = HangDetector(30), [RankStatus(0, "idle", 7, 0.1)]
    assert not found_after(hangs, idle, 0, 21) and not found_after(hangs, [RankStatus(0, "working")], 21, 1)
    assert found_after(hangs, idle, 22) == (59, 0)
    hangs.reset()
    assert found_after(hangs, idle, 100) == (120, 0)


def test_neither_a_suspended_job_nor_a_silent_machine_hangs():
    hangs, idle = HangDetector(30), [RankStatus(0, "idle", 7, 0.1)]
    assert not found_after(hangs, idle, 0, 5) and not found_after(hangs, idle, 5000, 5)
    hangs.update(1, [RankStatus(1, "idle", 7, 0.1)])
    assert not found_after(hangs, idle, 5005)


def test_only_a_rank_that_is_always_late_by_much_is_named_and_only_once():
    for seed in range(100):
        draw, stragglers, said = random.Random(seed), Stragglers(), []
        lag_s, is_always = draw.choice([0.02, 0.5]), draw.random() < 0.5
        for _ in range(100):
            late = 2 if is_always else draw.randrange(4)
            said.append(stragglers.note({rank: draw.random() / 100 + lag_s * (rank != late) for rank in range(4)}, 1))
        assert [text[:14] for text in said if text] == ["Rank 2 is slow"] * (is_always and lag_s == 0.5)


#: Its argument holds "attempt:step:function" for rank 1.
TRAINING = """
    import os, signal, subprocess, sys, threading, time, torch, torch.nn.functional as F, dtf
    from tests.lab.models import mlp, points

    def deadlock():
        threading.Event().wait()

    def stop():
        signal.raise_signal(signal.SIGSTOP)

    def hold_the_interpreter():
        sum(range(10**15))

    def lag():
        time.sleep(0.1)

    def compute():
        import difflib
        until = time.monotonic() + 8
        while time.monotonic() < until:
            difflib.SequenceMatcher(None, "abcd" * 50, "badc" * 50, False).ratio()

    def run_a_compiler():
        subprocess.run(["timeout", "8", "sh", "-c", "while :; do :; done"])

    def save_slowly():
        class Slow:
            def __reduce__(self):
                time.sleep(8)
                return int, ()
        torch.save(Slow(), "slow.pt")

    def suffer(step):
        if "send" in sys.argv and step == 6:
            dtf.all_reduce(torch.ones(1_000_000))
        for attempt, at, name in (fault.split(":") for fault in sys.argv[2].split()):
            if attempt in ("*", os.environ["TORCHELASTIC_RESTART_COUNT"]) and at in ("*", str(step)) and world.rank:
                globals()[name]()

    world = dtf.init()
    model = dtf.DistributedModel(mlp())
    optimizer = torch.optim.AdamW(model.parameters())
    run = dtf.Run(points(), model, optimizer, steps=int(sys.argv[1]), batch_size=10, directory="run")
    for step in run:
        for x, y in step:
            suffer(step.number)
            step.backward(F.cross_entropy(model(x), y))
        optimizer.step()
        if "evaluate" in sys.argv and step.number == 6:
            run.evaluate(points(400), lambda output, _: time.sleep(0.2) or output.mean())
        if "compile" in sys.argv and step.number == 6 and world.rank:
            torch.compile(lambda x: x.sin() + 1)(x)
"""


def train(steps, faults, *flags, extras=()):
    return dtf("launch", "-n", 2, "--hang-timeout", 2, *flags, script(TRAINING), steps, faults, *extras)


@pytest.mark.slow
def test_a_stuck_and_a_stopped_rank_are_named_with_their_stacks_and_restarted():
    done = train(200, "0:4:deadlock 1:6:stop")
    assert done.returncode == 0, done.stderr
    log = Path("run/logs/restarts.log").read_text()
    assert re.search(r"(?s)Rank 1 on \S+ has made no progress for \d+ s in step 4.*in deadlock\n +threading.Event", log)
    assert re.search(r"(?s)Rank 1 on \S+ has been stopped for \d+ s.*in stop\n", log) and log.count("Back at") == 2


@pytest.mark.long
def test_a_step_that_hangs_twice_ends_the_job():
    done = train(9, "*:4:deadlock")
    assert done.returncode == 124 and "came twice in step 4" in done.stderr and "--hang-timeout" in done.stderr


@pytest.mark.long
def test_a_rank_that_is_stuck_in_c_shows_its_stack_too():
    done = train(9, "0:4:hold_the_interpreter", "--max-restarts", 0)
    assert done.returncode == 124 and "in hold_the_interpreter\n" in done.stderr, done.stderr


@pytest.mark.parametrize(
    ("faults", "extra"),
    [
        ("0:6:compute", ""),
        pytest.param("0:6:run_a_compiler", "", marks=pytest.mark.long),
        pytest.param("0:6:save_slowly", "", marks=pytest.mark.long),
        pytest.param("", "evaluate", marks=pytest.mark.long),
        pytest.param("", "compile", marks=pytest.mark.long),
    ],
)
@pytest.mark.long
def test_long_work_is_no_hang(faults, extra):
    done = train(9, faults, "--max-restarts", 0, extras=[extra])
    assert done.returncode == 0, done.stderr


@pytest.mark.long
def test_a_slow_link_is_no_hang():
    words = ["launch", "--nnodes", 2, "--master-addr", "alpha", "--hang-timeout", 2, "--max-restarts", 0]
    with hosts("alpha", "beta") as pair:
        for host in pair:
            host.shape(2)
        with started(*words, script(TRAINING), 9, "", "send", prefix=pair[1].prefix()):
            done = pair[0].dtf(*words, "script.py", 9, "", "send")
    assert done.returncode == 0, done.stderr


@pytest.mark.long
def test_a_slow_rank_is_named():
    done = train(60, "*:*:lag")
    assert done.returncode == 0 and re.findall(r"Rank \d is slow", done.stderr) == ["Rank 1 is slow"], done.stderr
