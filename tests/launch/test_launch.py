"""`dtf launch` on one machine."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

from dtf.cluster.cores import count_cores
from tests.lab.commands import DTF, dtf, free_port, is_running, script, started, wait_until
from tests.lab.models import metrics

SHOW = "import json, os, sys; print(json.dumps({'argv': sys.argv[1:], **os.environ}))"


def shown(*words, **options):
    done = dtf("launch", *words, **options)
    assert done.returncode == 0, done.stderr
    return sorted((json.loads(line) for line in done.stdout.splitlines()), key=lambda rank: int(rank["RANK"]))


def test_any_command_runs_once_by_default():
    done = dtf("launch", "uname")
    assert (done.returncode, done.stdout, done.stderr) == (0, os.uname().sysname + "\n", "")


def test_torchruns_variables():
    ranks = shown("-n", 3, script(SHOW), env={**os.environ, "RANK": "9", "WORLD_SIZE": "12"})
    for number, rank in enumerate(ranks):
        assert rank["RANK"] == rank["LOCAL_RANK"] == rank["ROLE_RANK"] == str(number)
        assert rank["WORLD_SIZE"] == rank["LOCAL_WORLD_SIZE"] == rank["ROLE_WORLD_SIZE"] == "3"
        assert (rank["GROUP_RANK"], rank["GROUP_WORLD_SIZE"], rank["TORCHELASTIC_RESTART_COUNT"]) == ("0", "1", "0")
        assert (rank["MASTER_ADDR"], rank["MASTER_PORT"]) == ("127.0.0.1", ranks[0]["MASTER_PORT"])


@pytest.mark.parametrize(
    "flags",
    [
        "-ppn 2",
        "--cpu-ranks 2",
        "--nproc_per_node=2 --nnodes=1:1 --node_rank 0 --master_addr localhost --max_restarts 0",
        "--standalone --nproc-per-node 2 --monitor-interval 1 --start-method spawn --role trainer",
        "--nproc-per-node 2 --rdzv_backend=c10d --rdzv_endpoint=localhost:0 --rdzv_id 5 --rdzv_conf join_timeout=9",
    ],
)
def test_spellings(flags):
    assert len(shown(*flags.split(), script(SHOW))) == 2


@pytest.mark.parametrize("start", [["script.py"], ["-m", "script"], ["--", "script.py"], ["python3", "-c", SHOW]])
def test_arguments_reach_the_script_unchanged(start):
    arguments = ["-n", "4", "--nproc", "--help", "--", "", "a b", "$HOME", "'\"", '{"a": [1]}', "*", "-m", "é"]
    script(SHOW)
    assert [rank["argv"] for rank in shown("-n", 2, *start, *arguments)] == [arguments] * 2


def test_dtf_launch_is_the_same_command():
    command = Path(sys.executable).with_name("dtf-launch")
    if not command.exists():
        pytest.skip("dtf is not installed")
    assert subprocess.run([command, "-n", "2", "echo", "hi"], capture_output=True).stdout == b"hi\nhi\n"


def test_threads_are_shared_out_unless_set():
    assert shown(script(SHOW))[0]["OMP_NUM_THREADS"] == str(count_cores())
    assert shown("-n", 3, "script.py")[0]["OMP_NUM_THREADS"] == str(max(1, count_cores() // 3))
    assert shown("script.py", env={**os.environ, "OMP_NUM_THREADS": "7"})[0]["OMP_NUM_THREADS"] == "7"


def test_lines_stay_whole_and_are_kept_in_the_logs():
    path = script("""
        import os, time
        rank = os.environ["RANK"].encode()
        for _ in range(20):
            for piece in (rank * 5000, rank * 70000, b"\\n"):
                os.write(1, piece)
                time.sleep(0.001)
        os.write(2, b"no newline " + rank)
    """)
    done = dtf("launch", "-n", 3, path)
    assert sorted(done.stdout.splitlines()) == [rank * 75000 for rank in "012" for _ in range(20)]
    assert sorted(done.stderr.splitlines()) == ["no newline 0", "no newline 1", "no newline 2"]
    (log,) = Path("runs").glob("*-script/logs/rank-2.log")
    assert log.read_text() == ("2" * 75000 + "\n") * 20 + "no newline 2\n"


def test_filters_and_prefixes():
    done = dtf("launch", "-n", 2, "--local-ranks-filter", 1, "--tee", 3, "--log-dir", "mine", "sh", "-c", "echo $RANK")
    assert done.stdout == "[1] 1\n"
    assert Path("mine/rank-0.log").read_text() == "0\n"


@pytest.mark.long
@pytest.mark.parametrize(
    ("failure", "code", "last_line"),
    [
        ("raise ValueError('the cause')", 1, "ValueError: the cause"),
        ("print('the cause', file=sys.stderr); sys.exit(7)", 7, "exit code 7"),
    ],
)
def test_the_first_failure_wins_even_if_its_rank_exits_last(failure, code, last_line):
    path = script(f"""
        import atexit, sys, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 1:
            atexit.register(time.sleep, 1.5)
            atexit.register(dist.destroy_process_group)
            {failure}
        dist.all_reduce(torch.ones(1))
    """)
    done = dtf("launch", "-n", 3, path)
    assert done.returncode == code
    assert last_line in done.stderr.splitlines()[-1]
    assert sum(line.endswith("the cause") for line in done.stderr.splitlines()) == 1
    assert "Rank 1 on" in done.stderr and "by peer" not in done.stderr


@pytest.mark.slow
def test_a_killed_rank_is_reported_and_stubborn_ones_are_killed():
    path = script("""
        import os, pathlib, signal, time
        if os.environ["RANK"] == "0":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            pathlib.Path("ready").touch()
            time.sleep(600)
        while not os.path.exists("ready"):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    done = dtf("launch", "-n", 2, path)
    assert done.returncode == 137
    assert "Rank 1" in done.stderr and "SIGKILL" in done.stderr


def test_a_handled_traceback_is_still_shown():
    done = dtf("launch", script("import traceback\ntry: 1 / 0\nexcept Exception: traceback.print_exc()"))
    assert done.returncode == 0 and done.stderr.count("ZeroDivisionError") == 1


def test_a_handled_traceback_does_not_take_the_blame():
    path = script("""
        import os, pathlib, sys, time, traceback
        if os.environ["RANK"] == "0":
            try: 1 / 0
            except Exception: traceback.print_exc()
            pathlib.Path("ready").touch()
            time.sleep(600)
        while not os.path.exists("ready"):
            time.sleep(0.01)
        sys.exit(7)
    """)
    assert dtf("launch", "-n", 2, path).returncode == 7


def test_restarts():
    command = ["sh", "-c", "echo $TORCHELASTIC_RESTART_COUNT; [ $TORCHELASTIC_RESTART_COUNT = 2 ] || exit 3"]
    assert [(done := dtf("launch", "--max-restarts", n, *command)).returncode for n in (1, 5)] == [3, 0]
    assert done.stdout == "0\n1\n2\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_no_process_is_left_and_no_other_job_is_touched(number):
    command = ["launch", "-n", 2, "sh", "-c", "sleep 600 & echo $$ $!; wait"]
    hearing = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # The tests may be running under nohup.
    with started(*command, preexec_fn=hearing) as launcher, started(*command) as other:
        pids, others = ([int(pid) for _ in "01" for pid in job.stdout.readline().split()] for job in (launcher, other))
        launcher.send_signal(number)
        assert launcher.wait(60) == (-9 if number == signal.SIGKILL else 128 + number)
        wait_until(lambda: not any(map(is_running, pids)))
        assert len(others) == 4 and all(map(is_running, others))


def test_a_second_interrupt_kills():
    with started("launch", "--shutdown-timeout", 600, "sh", "-c", "trap '' INT; echo ready; sleep 600") as launcher:
        launcher.stdout.readline()
        launcher.send_signal(signal.SIGINT)
        assert "again" in launcher.stderr.readline()
        launcher.send_signal(signal.SIGINT)
        assert launcher.wait(60) == 130


def test_launches_at_once_get_their_own_ports_and_directories():
    command = ["launch", "sh", "-c", "echo $MASTER_PORT; echo $DTF_RUN_DIR; sleep 600"]
    with started(*command) as a, started(*command) as b, started(*command) as c:
        assert len({job.stdout.readline() for job in (a, b, c) for _ in range(2)}) == 6


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Missing argument"),
        ("absent.py", "no file or command 'absent.py'"),
        ("-n 0 true", "Invalid value"),
        ("-n 3 -ppn 2 true", "-n 3 is not 2 ranks on each"),
        ("--nnodes 2 true", "needs --master-addr"),
        ("--nnodes 4:1 true", "or MIN:MAX"),
        ("--nnodes 2 --node-rank 2 --master-addr localhost true", "the last is 1"),
        ("--nproc-per-node gpu true", "no GPU is visible"),
        ("--rdzv-endpoint a:b true", "HOST:PORT"),
        ("--resume true", "no run of true"),
    ],
)
def test_wrong_calls(words, message):
    done = dtf("launch", *words.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr and "Traceback" not in done.stderr
    assert not Path("runs").exists()


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", free_port())) as taken:
        done = dtf("launch", "--master-port", taken.getsockname()[1], "true")
    assert done.returncode == 2 and "Leave out --master-port" in done.stderr


def test_dry_run():
    plan = json.loads(dtf("launch", "--dry-run", "--json", "-n", 2, "touch", "made").stdout)
    hosts = [{"name": socket.gethostname(), "processes": 2}]
    assert plan == {"launcher": "local", "world_size": 2, "hosts": hosts, "command": ["touch", "made"]}
    assert not list(Path().iterdir())


def test_resume_names_an_earlier_checkpoint_that_it_passes_over():
    Path("runs/20260101-000000-sh/checkpoints/step-00000005").mkdir(parents=True)
    Path("runs/20260101-000000-sh/checkpoints/step-00000005/manifest.json").touch()
    Path("runs/20260102-000000-sh/checkpoints").mkdir(parents=True)
    Path("runs/20260103-000000-other/checkpoints").mkdir(parents=True)
    done = dtf("launch", "--resume", "sh", "-c", "basename $DTF_RUN_DIR")
    assert done.stdout == "20260102-000000-sh\n"
    assert "--run-dir runs/20260101-000000-sh" in done.stderr


TRAINING = """
    import os, pathlib, sys, time, torch, torch.nn.functional as F, dtf
    from tests.lab.models import noisy_net, points
    print("before the run")
    dtf.init()
    model = dtf.DistributedModel(noisy_net(), dtf.Data(bucket_mb=0.0002))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    run = dtf.Run(points(48), model, optimizer, steps=12, batch_size=12, checkpoint_every=3, num_workers=1,
                  directory=os.environ.get("DIRECTORY"))
    for step in run:
        for x, y in step:
            step.backward(F.cross_entropy(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
        if str(step.number) == os.environ.get("PAUSE_AT"):
            pathlib.Path(f"paused-{os.getpid()}").touch()
            while not os.path.exists("go"):
                time.sleep(0.01)
    dtf.save(model, sys.argv[1])
"""


@pytest.mark.slow
def test_killed_then_preempted_then_resumed_is_bit_identical():
    import safetensors.torch
    import torch

    path = script(TRAINING)
    assert dtf("launch", "-n", 3, path, "unbroken", env={**os.environ, "DIRECTORY": "named"}).returncode == 0
    assert "before the run" in Path("named/logs/rank-2.log").read_text()
    assert not list(Path("runs").iterdir())

    with started("launch", "-n", 3, path, "broken", env={**os.environ, "PAUSE_AT": "4"}) as launcher:
        wait_until(lambda: len(list(Path().glob("paused-*"))) == 3 and list(Path("runs").rglob("manifest.json")))
        launcher.kill()
    pids = [int(paused.name.partition("-")[2]) for paused in Path().glob("paused-*")]
    wait_until(lambda: not any(map(is_running, pids)))

    with started("launch", "-n", 3, "--resume", path, "broken", env={**os.environ, "PAUSE_AT": "7"}) as launcher:
        wait_until(lambda: len(list(Path().glob("paused-*"))) == 6)
        launcher.send_signal(signal.SIGINT)
        wait_until(lambda: "Interrupt again" in launcher.stderr.readline())
        Path("go").touch()
        assert launcher.wait(90) == 130
    assert not Path("broken").exists()

    done = dtf("launch", "-n", 3, "--resume", path, "broken")
    assert "at step 8" in done.stderr
    torch.testing.assert_close(*map(safetensors.torch.load_file, ("broken", "unbroken")), rtol=0, atol=0)
    (directory,) = Path("runs").iterdir()
    assert [record["loss"] for record in metrics(directory)] == [record["loss"] for record in metrics("named")]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [[*DTF, "launch"], [sys.executable]])
def test_on_a_terminal_progress_is_a_bar(launcher):
    path = script("""
        import time, dtf
        with dtf.History("run", steps=4) as history:
            for step in range(4):
                history.log(step, loss=1 / (step + 1))
                print("printed", step)
                time.sleep(0.25)
    """)
    near, far = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "NO_COLOR": "1"}
    with subprocess.Popen([*launcher, path], stdout=far, stderr=far, env=env), os.fdopen(near, "rb", 0) as terminal:
        os.close(far)
        output = b""
        with suppress(OSError):  # Linux raises at the end of a terminal; macOS reads nothing.
            while chunk := terminal.read(4096):
                output += chunk
    assert "━" in output.decode() and b"left" in output and b"printed 3" in output
    assert b"\x1b[36m" not in output
    assert "━" not in Path("run/logs/rank-0.log").read_text()
