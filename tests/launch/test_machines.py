"""Jobs on several machines."""

import os
import signal
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest

from dtf.launch.rendezvous.assignment import number_nodes
from tests.lab.commands import dtf, free_port, is_running, script, started, wait_until
from tests.lab.hosts import hosts
from tests.lab.models import metrics

pytestmark = pytest.mark.slow

REPORT = ["sh", "-c", "echo $GROUP_RANK $RANK $WORLD_SIZE $MASTER_PORT"]


def job(nodes):
    return ["launch", "--nnodes", nodes, "--master-addr", "127.0.0.1", "--master-port", free_port()]


def together(*commands):
    with ExitStack() as stack:
        launchers = [stack.enter_context(started(*command)) for command in commands]
        return [(*launcher.communicate(timeout=120), launcher.returncode) for launcher in launchers]


def test_numbered_machines_of_different_sizes():
    flags = job(3)
    ends = together(
        *([*flags, "--node-rank", node, "-ppn", ranks, *REPORT] for node, ranks in [(2, 1), (1, 2), (0, 1)])
    )
    assert [sorted(out.splitlines()) for out, _, _ in ends] == [
        [f"{node} {rank} 4 {flags[-1]}" for rank in ranks] for node, ranks in [(2, [3]), (1, [1, 2]), (0, [0])]
    ]


def test_machines_number_themselves():
    flags = job(3)
    ends = together(*[[*flags, "-n", 6, *REPORT]] * 3)
    assert sorted(line for out, _, _ in ends for line in out.splitlines()) == [
        f"{r // 2} {r} 6 {flags[-1]}" for r in range(6)
    ]


def test_free_numbers_go_by_host_name():
    hellos = [{"host": host, "node": node} for host, node in [("z", 0), ("c", None), ("y", 2), ("a", None)]]
    assert number_nodes(hellos) == [0, 3, 2, 1]


def test_a_failure_on_one_machine_ends_all_with_its_error():
    flags = [*job(2), "--max-restarts", 1]
    command = ["sh", "-c", "[ $RANK = 0 ] && exec sleep 600; echo cause $TORCHELASTIC_RESTART_COUNT >&2; exit 7"]
    ends = together(*([*flags, "--node-rank", node, *command] for node in (0, 1)))
    assert [code for _, _, code in ends] == [7, 7]
    assert ends[0][1].endswith("cause 1\n")


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(("sent", "code"), [(signal.SIGKILL, 1), (signal.SIGTERM, 143)])
def test_a_launcher_that_is_lost_or_signalled_ends_the_others(victim, sent, code):
    flags, command = job(2), ["sh", "-c", "echo $$; exec sleep 600"]
    with started(*flags, "--node-rank", 0, *command) as first, started(*flags, "--node-rank", 1, *command) as second:
        launchers = [first, second]
        pids = [int(launcher.stdout.readline()) for launcher in launchers]
        launchers.pop(victim).send_signal(sent)
        assert launchers[0].wait(60) == code
        assert (f"(machine {victim}) was lost" in launchers[0].stderr.read()) == (sent == signal.SIGKILL)
        wait_until(lambda: not any(map(is_running, pids)))


def test_strangers_and_mistakes_are_turned_away_and_the_job_still_forms():
    flags = job(2)
    with started(*flags, "--node-rank", 0, *REPORT) as first:
        first.stderr.readline()
        with (
            socket.create_connection(("127.0.0.1", flags[-1])),
            socket.create_connection(("127.0.0.1", flags[-1])) as web,
        ):
            web.sendall(b"GET / HTTP/1.0\r\n\r\n")
            assert "--nnodes is 3" in dtf(*flags, "--nnodes", 3, *REPORT).stderr
            assert "--rdzv-id is other" in dtf(*flags, "--rdzv-id", "other", *REPORT).stderr
            assert dtf(*flags, *REPORT).returncode == first.wait(60) == 0


def test_a_job_with_a_secret_takes_only_machines_that_know_it():
    def knowing(secret):
        return {"env": {**os.environ, "DTF_JOB_SECRET": secret * 6}}

    flags = job(2)
    with started(*flags, "--node-rank", 0, *REPORT, **knowing("sésame")) as first:
        first.stderr.readline()
        for options in ({}, knowing("barley")):
            done = dtf(*flags, *REPORT, **options)
            assert done.returncode == 1 and "DTF_JOB_SECRET" in done.stderr and not done.stdout
        assert dtf(*flags, *REPORT, **knowing("sésame")).returncode == first.wait(60) == 0


def test_machines_that_never_come():
    done = dtf(*job(2), "--join-timeout", 1, "true")
    assert done.returncode == 1 and "Only 1 of 2 machines" in done.stderr
    done = dtf(*job(2), "--join-timeout", 1, "--node-rank", 1, "true")
    assert done.returncode == 1 and "Nothing answered at 127.0.0.1" in done.stderr


@pytest.mark.long
def test_training_across_two_hosts_that_share_no_files():
    path = Path(
        script("""
        import socket, dtf
        from tests.lab.models import mlp, points, train
        from tests.train.test_equivalence import set_up
        state = train(*set_up(mlp(), points(), steps=5, batch_size=16))
        print(socket.gethostname(), dtf.init().rank, state["4.bias"].tolist())
    """)
    ).absolute()
    with hosts("alpha", "beta") as machines, ExitStack() as stack:
        launchers = []
        for folder, host in zip("ab", machines, strict=True):
            Path(folder).mkdir()
            command = started("launch", "--nnodes", 2, "--master-addr", "alpha", path, prefix=host.prefix(folder))
            launchers.append(stack.enter_context(command))
        ends = [launcher.communicate(timeout=180) for launcher in launchers]
        assert [launcher.returncode for launcher in launchers] == [0, 0], ends
    first, second = (out.split(maxsplit=2) for out, _ in ends)
    assert (first[:2], second[:2], first[2]) == (["alpha", "0"], ["beta", "1"], second[2])
    assert len(metrics(next(Path("a/runs").iterdir()))) == 5
    assert [log.parts[0] for log in Path().glob("*/runs/*/logs/rank-1.log")] == ["b"]
