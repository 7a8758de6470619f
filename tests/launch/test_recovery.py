"""Jobs that fail or are told to leave, and end with the weights of an unbroken one."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

from tests.lab import marks
from tests.lab.commands import dtf, script, started, wait_until
from tests.lab.hosts import hosts
from tests.lab.models import metrics

pytestmark = pytest.mark.slow

#: FAULTS holds "attempt:step:what" for rank 1, where the attempt may be *.
TRAINING = """
    import os, pathlib, signal, sys, time, torch, torch.nn.functional as F, dtf
    from tests.lab.models import noisy_net, points

    def learn(step):
        optimizer.step()
        optimizer.zero_grad()
        for fault in os.environ.get("FAULTS", "").split() if world.rank == 1 else ():
            attempt, at, what = fault.split(":")
            if attempt in ("*", os.environ["TORCHELASTIC_RESTART_COUNT"]) and int(at) == step:
                if what == "raise":
                    raise ArithmeticError("a bug")
                while what == "pause" and not os.path.exists("go"):
                    pathlib.Path("paused").touch()
                    time.sleep(0.01)
                if what == "warned":
                    signal.raise_signal(signal.SIGUSR1)
                    raise ArithmeticError("a bug")
                if what != "pause":
                    signal.raise_signal(signal.Signals[what])

    if "SNAPSHOTS" in os.environ:  # After every step, as each waits for the last to be written.
        from dtf.checkpoint import save_policy
        from dtf.checkpoint import writer
        save_policy._FIRST_SNAPSHOT_S, save_policy._SNAPSHOT_EVERY_S, save_policy._SNAPSHOT_SHARE = 0, 0, float("inf")
        writer.AsyncWriter.is_busy = property(lambda self: self.join())
        pathlib.Path("memory").write_text(os.environ["DTF_SNAPSHOTS"])

    loop, directory = sys.argv[1:]
    world = dtf.init()
    model = dtf.DistributedModel(noisy_net(), gradient_compression="int8")
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    if loop == "run":
        options = {"steps": 12, "batch_size": 12, "checkpoint_every": 3, "directory": directory}
        for step in dtf.Run(points(48), model, optimizer, **options):
            for x, y in step:
                step.backward(F.cross_entropy(model(x), y))
            learn(step.number)
    else:
        checkpointer = dtf.Checkpointer(model, optimizer, directory=directory, every=3)
        with checkpointer, dtf.History(directory) as history:
            steps = range(checkpointer.resume(), 12)
            batches = [range(step + world.rank, 48, 8) for step in steps]
            loader = torch.utils.data.DataLoader(
                points(48), batch_sampler=batches, num_workers=1, generator=torch.Generator()
            )
            for step, (x, y) in zip(steps, loader):
                (loss := F.cross_entropy(model(x), y)).backward()
                learn(step)
                history.log(step, loss=loss)
                checkpointer.after_step(step + 1)
    dtf.save(model, f"{directory}.safetensors")
"""


def train(loop, directory, faults="", *flags):
    return dtf("launch", "-n", 2, *flags, script(TRAINING), loop, directory, env={**os.environ, "FAULTS": faults})


def assert_as_unbroken(loop, directory):
    assert train(loop, "unbroken").returncode == 0
    weights = (safetensors.torch.load_file(f"{name}.safetensors") for name in (directory, "unbroken"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    found, expected = ([(row["step"], row["loss"]) for row in metrics(name)] for name in (directory, "unbroken"))
    assert found == expected and len(found) == 12


@pytest.mark.long
@pytest.mark.parametrize("loop", ["run", *marks.long("plain")])
def test_crashes_are_survived_by_default_and_a_signal_at_one_rank_ends_all(loop):
    done = train(loop, "broken", "0:3:SIGKILL 1:7:raise 2:9:SIGTERM")
    assert done.returncode == 143 and "after saving step 10" in done.stderr, done.stderr
    assert "error" not in done.stderr.replace("Error: a bug", "") and not Path("broken.safetensors").exists()
    log = [line.split(" ", 2)[2] for line in Path("broken/logs/restarts.log").read_text().splitlines()]
    assert len(log) == 4 and "killed by SIGKILL" in log[0] and "in step 7: ArithmeticError: a bug" in log[2]
    assert all(line.startswith("Back at step") and "s were lost" in line for line in log[1::2])
    assert train(loop, "broken").returncode == 0
    assert_as_unbroken(loop, "broken")


@pytest.mark.parametrize("loop", ["run", pytest.param("plain", marks=pytest.mark.long)])
@pytest.mark.long
def test_a_restart_goes_on_from_a_snapshot_of_which_nothing_is_left(loop, monkeypatch):
    monkeypatch.setenv("SNAPSHOTS", "1")
    done = train(loop, "broken", "0:2:SIGKILL 1:11:raise")
    assert done.returncode == 0 and not Path(Path("memory").read_text()).exists(), done.stderr
    assert re.search("Back at step [12];", done.stderr) and "Back at step 11;" in done.stderr
    assert [path.name for path in sorted(Path("broken/checkpoints").iterdir())] == [f"step-{n:08}" for n in (6, 9, 12)]
    monkeypatch.delenv("SNAPSHOTS")
    assert_as_unbroken(loop, "broken")


@pytest.mark.long
def test_a_launcher_that_is_killed_leaves_no_snapshot():
    env = {**os.environ, "SNAPSHOTS": "1", "FAULTS": "0:5:pause"}
    with started("launch", "-n", 2, script(TRAINING), "run", "run", env=env):
        wait_until(Path("paused").exists)
        memory = Path(Path("memory").read_text())
        assert list(memory.rglob("manifest.json"))
    wait_until(lambda: not memory.exists())


@pytest.mark.long
def test_a_small_dev_shm_is_left_to_others_and_cleared_of_what_killed_launches_left():
    with hosts("alpha") as (host,):
        host.sh("mount -o remount,size=16k /dev/shm; cd /dev/shm; mkdir dtf-snapshots-old; touch -d yesterday *")
        env = {**os.environ, "SNAPSHOTS": "1"}
        done = host.dtf("launch", "-n", 2, script(TRAINING), "run", "run", env=env)
        assert done.returncode == 0 and done.stderr.count("No more snapshots") == 1, done.stderr
        assert "error" not in done.stderr and host.sh("ls /dev/shm") == ""


@pytest.mark.long
def test_a_bug_is_tried_twice_and_shown_once():
    done = train("run", "run", "*:4:raise", "--max-restarts", 9)
    assert done.returncode == 1 and done.stderr.count("Starting again") == done.stderr.count("Traceback") == 1
    assert "same error came twice in step 4" in done.stderr and done.stderr.endswith("ArithmeticError: a bug\n")


@pytest.mark.long
def test_restarts_can_be_turned_off():
    done = train("run", "run", "0:4:SIGKILL", "--max-restarts", 0)
    assert done.returncode == 137 and "Starting again" not in done.stderr


@pytest.mark.long
@pytest.mark.parametrize("then", [None, pytest.param(signal.SIGINT, marks=pytest.mark.long)])
def test_warned_of_its_time_limit_a_job_saves_however_long_its_step_takes(then):
    """The loop has a loader worker of its own, which must outlive the signal."""
    command = ["launch", "-n", 2, "--shutdown-timeout", 60 if then else 1, script(TRAINING), "plain", "run"]
    with started(*command, env={**os.environ, "FAULTS": "0:4:pause"}) as launcher:
        wait_until(Path("paused").exists)
        launcher.send_signal(signal.SIGUSR2)
        wait_until(lambda: "time limit is near" in launcher.stderr.readline())
        if then:
            launcher.send_signal(then)
        with pytest.raises(subprocess.TimeoutExpired):
            launcher.wait(2)
        Path("go").touch()
        assert launcher.wait(90) == (128 + then if then else os.EX_TEMPFAIL)
    assert Path("run/checkpoints/step-00000005/manifest.json").exists()


@pytest.mark.long
@pytest.mark.parametrize("loop", ["run", "plain"])
def test_an_exception_is_not_hidden_by_a_signal_that_was_waiting(loop):
    done = train(loop, "run", "0:4:warned", "--max-restarts", 0)
    assert done.returncode != 0 and "ArithmeticError: a bug" in done.stderr


#: Each attempt says what it can see of its start.
WITNESS = """
    import os, sys
    was_warm = "torch" in sys.modules
    {prelude}
    import json, random, signal, threading, numpy, torch, dtf
    seen = dict(
        names={{name: repr(value)[:20] for name, value in globals().items() if name.startswith("__")}},
        file=__file__, is_main=sys.modules["__main__"].__dict__ is globals(), spec=__spec__ and __spec__.name,
        argv=[sys.argv, sys.orig_argv, sys.executable], path=sys.path, cwd=os.getcwd(), flags=repr(sys.flags),
        env={{key: value for key, value in os.environ.items() if "RESTART_COUNT" not in key and key != "DTF_ADDED"}},
        handlers=[repr(signal.getsignal(number)) for number in sorted(signal.valid_signals())],
        blocked=list(signal.pthread_sigmask(signal.SIG_BLOCK, [])), files=sorted(os.listdir("/proc/self/fd")),
        family=[os.getppid(), os.getsid(0) == os.getpid(), threading.active_count()],
        streams=[(io.encoding, io.line_buffering, io.seekable()) for io in (sys.stdin, sys.stdout, sys.stderr)],
        input=os.readlink("/proc/self/fd/0"),
    )
    draws = [random.random(), numpy.random.rand(), torch.rand(1).item()]
    dtf.Checkpointer(torch.nn.Linear(1, 1)).resume()
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    print(json.dumps([attempt, dtf.init().rank, was_warm, draws, seen]))
    dtf.barrier()
    if dtf.init().rank == 1:
        raise KeyError("abc"[attempt])
"""


def witnesses(*command, prelude=""):
    script(WITNESS.format(prelude=prelude), "witness.py")
    done = dtf("launch", "-n", 2, "--max-restarts", 2, *command, "a b", "", input="")
    assert done.returncode == 1 and done.stderr.endswith("KeyError: 'c'\n"), done.stderr
    return sorted(map(json.loads, done.stdout.splitlines()), key=lambda report: report[:2]), done.stderr


@pytest.mark.long
@pytest.mark.parametrize("command", [["./witness.py"], pytest.param(["-m", "witness"], marks=pytest.mark.long)])
def test_a_script_cannot_tell_that_it_came_from_the_spare(command):
    reports, errors = witnesses(*command)
    assert [was_warm for _, _, was_warm, _, _ in reports] == [False] * 2 + [True] * 4
    assert [seen for *_, seen in reports[2:]] == [seen for *_, seen in reports[:2]] * 2
    assert not set(reports[4][3]) & set(reports[5][3]) and "warm" not in errors


@pytest.mark.long
@pytest.mark.parametrize(
    ("command", "prelude"),
    [
        (["witness.py"], 'os.environ["OMP_NUM_THREADS"] = "3"'),
        (["--no-warm", "witness.py"], ""),
        (["env", sys.executable, "witness.py"], ""),
        ([sys.executable, "-O", "witness.py"], ""),
    ],
)
def test_where_it_could_tell_it_starts_cold(command, prelude):
    reports, _ = witnesses(*command, prelude=prelude)
    assert [was_warm for _, _, was_warm, _, _ in reports] == [False] * 6


@pytest.mark.long
def test_after_a_script_has_failed_in_the_spare_it_starts_cold():
    script(WITNESS.format(prelude="assert not was_warm").replace('"abc"', '"abcd"'), "witness.py")
    done = dtf("launch", "-n", 2, "--max-restarts", 3, "witness.py")
    assert done.stderr.endswith("KeyError: 'd'\n") and "AssertionError" in done.stderr


@pytest.mark.long
@pytest.mark.parametrize(("fate", "warm_attempts"), [("SIGKILL", {1, 2}), ("SIGSTOP", {2})])
def test_a_spare_that_dies_or_does_not_answer_is_replaced(fate, warm_attempts):
    harm = f"""
    import psutil, signal
    from tests.lab.commands import wait_until

    def servers():
        found = psutil.Process().parent().children()
        return [process for process in found if "fork_server" in " ".join(command_of(process))]

    def command_of(process):
        try:
            return process.cmdline()
        except psutil.Error:
            return []

    if attempt == 0 and dtf.init().rank == 1:
        wait_until(servers)
        (first,) = servers()
        first.send_signal(signal.{fate})
        wait_until(lambda: "{fate}" == "SIGSTOP" or set(servers()) - {{first}})
    dtf.barrier()"""
    script(WITNESS.format(prelude="").replace("\n    dtf.barrier()", harm), "witness.py")
    done = dtf("launch", "-n", 2, "--max-restarts", 2, "witness.py")
    assert done.stderr.endswith("KeyError: 'c'\n"), done.stderr
    starts = sorted((attempt, was_warm) for attempt, _, was_warm, _, _ in map(json.loads, done.stdout.splitlines()))
    assert starts == [(attempt, attempt in warm_attempts) for attempt in (0, 0, 1, 1, 2, 2)]


@pytest.mark.long
def test_with_cores_to_spare_the_spare_starts_with_the_ranks():
    prelude = """
    import psutil
    from tests.lab.commands import wait_until
    supervisor = psutil.Process().parent()
    wait_until(lambda: any("fork_server" in " ".join(child.cmdline()) for child in supervisor.children()))
    """
    script(WITNESS.format(prelude=prelude), "witness.py")
    many_cores = "import runpy, dtf.cluster.cores as c; c.count_cores = lambda: 5; runpy.run_module('dtf')"
    command = [sys.executable, "-c", many_cores, "launch", "-n", "2", "--max-restarts", "1", "witness.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert done.stderr.endswith("KeyError: 'b'\n"), done.stderr
    assert [json.loads(line)[2] for line in done.stdout.splitlines()] == [False, False, True, True]
