"""Which addresses a real job's processes listen on."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab import marks
from tests.lab.commands import DTF, free_port, script
from tests.lab.hosts import hosts
from tests.lab.pool import server
from tests.lab.ranks import alone, on_ranks

#: Prints the addresses on which this rank and its launchers on this host listen.
REPORT = """
import os, psutil, socket
def report():
    me = psutil.Process()
    family = [me, *(parent for parent in me.parents()[:3] if {"dtf", "dtf.launch.remote"} & set(parent.cmdline()))]
    found = {line.laddr.ip for process in family for line in process.net_connections("tcp") if line.status == "LISTEN"}
    found = sorted({address.removeprefix("::ffff:") for address in found})
    os.write(1, f"listens {socket.gethostname()} {os.environ.get('NCCL_SOCKET_IFNAME')} {' '.join(found)}\\n".encode())
"""
PROGRAMS = {
    "dtf": "import dtf; dtf.init(); report(); dtf.barrier()",
    "torch": "import torch.distributed as d; d.init_process_group('gloo'); report(); d.barrier()",
    "jax": "import dtf.jax, jax.experimental.multihost_utils as m; dtf.jax.init(); m.sync_global_devices('a')\n"
    "report(); m.sync_global_devices('b')",
    "spawn": "import dtf; dtf.spawn(lambda: (dtf.init(), report(), dtf.barrier()) and None)",
}


def program(name):
    return [sys.executable, script(REPORT + PROGRAMS[name])]


def reports(*ends):
    assert all(end.returncode == 0 for end in ends), [end.stderr for end in ends]
    lines = [line for end in ends for line in end.stdout.splitlines()]
    return {line.removeprefix("listens ") for line in lines if line.startswith("listens ")}


def listening():
    import psutil

    import dtf

    dtf.init()
    lines = psutil.Process().net_connections("tcp")
    dtf.barrier()
    return {line.laddr.ip for line in lines if line.status == "LISTEN"}


@pytest.mark.slow
def test_ranks_that_meet_on_loopback_listen_nowhere_else():
    assert on_ranks(2, listening) == [{"127.0.0.1"}] * 2


@pytest.mark.slow
def test_the_plugin_needs_no_dtf_and_lets_a_script_start_a_second_group():
    def job():
        import psutil
        import torch.distributed as dist

        sys.path.append(str(Path(sys.modules["dtf"].__file__).parent / "comm/plugin"))
        sys.modules["dtf"] = None
        __import__("dtf_plugin").install()
        stores = [next(dist.rendezvous(f"tcp://localhost:{port}", 0, 1))[0] for _ in range(2)]
        stores[0].set("key", "value")
        lines = psutil.Process().net_connections("tcp")
        return stores[1].get("key"), [line.laddr.ip for line in lines if line.status == "LISTEN"]

    port = free_port()
    assert alone(job) == (b"value", ["127.0.0.1"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "name"),
    [
        ("dtf launch -n 2 --master-addr 10.213.0.1", "torch"),
        *marks.long(
            ("", "dtf"),
            ("", "spawn"),
            ("dtf launch -n 2", "dtf"),
            ("dtf launch -n 2", "jax"),
            ("env MASTER_ADDR=10.213.0.1 srun -N1 -n2 -w alpha", "dtf"),
            ("salloc -Q -N1 -w alpha dtf launch -n 2 --launcher srun", "dtf"),
        ),
    ],
)
def test_a_job_on_one_machine_listens_on_loopback_alone(cluster, before, name):
    words = [part for word in before.split() for part in (DTF if word == "dtf" else [word])]
    # As on most clusters, the host's name then means its address on the network.
    resolve = cluster[0].etc_hosts.read_text()
    cluster[0].etc_hosts.write_text(resolve.replace("127.0.1.1", cluster[0].address))
    try:
        assert reports(cluster[0].run(*words, *program(name))) == {"alpha =lo 127.0.0.1"}
    finally:
        cluster[0].etc_hosts.write_text(resolve)


@pytest.mark.slow
@pytest.mark.long
def test_so_does_a_pool_job_that_has_its_lenders_network():
    with hosts("lender") as (host,), server(host=host) as made:
        room = made.room()
        with room.worker("w", "--isolation", "none", host=host):
            done = host.dtf("submit", *room.flags, "-f", "--", "python", program("torch")[1])
    assert "listens lender =lo 127.0.0.1\n" in done.stdout, done.stdout + done.stderr


ON_THE_WIRE = {"alpha =wire0 10.213.0.1", "beta =wire0 10.213.0.2"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "name"),
    [
        ("salloc -Q -N2 -w alpha,beta dtf launch", "dtf"),
        *marks.long(
            ("dtf launch --hosts alpha:2,beta", "torch"),
            ("dtf launch --hosts alpha,beta", "jax"),
            ("srun -N2 -n3 -w alpha,beta", "dtf"),
            ("srun -N2 -w alpha,beta", "jax"),
        ),
    ],
)
def test_a_job_on_several_hosts_listens_on_its_own_interface_alone(cluster, before, name):
    words = [part for word in before.split() for part in (DTF if word == "dtf" else [word])]
    assert reports(cluster[0].run(*words, *program(name))) == ON_THE_WIRE


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["--master-addr alpha --nnodes 2", *marks.long("--master-addr 10.213.0.1 --nnodes 2:2")]
)
def test_so_do_machines_that_are_started_by_hand(cluster, flags):
    command = [*DTF, "launch", *flags.split(), *program("torch")]
    with subprocess.Popen([*cluster[1].prefix(), *command], stdout=subprocess.PIPE, text=True) as other:
        first = cluster[0].run(*command)
        second = subprocess.CompletedProcess([], 0, other.communicate(timeout=120)[0], "")
    # An elastic job's machine 0 goes on waiting for machines, on every interface.
    every = "10.213.0.1 ::" if socket.has_dualstack_ipv6() else "0.0.0.0 10.213.0.1"
    expected = {f"alpha =wire0 {every}", "beta =wire0 10.213.0.2"} if "2:2" in flags else ON_THE_WIRE
    assert reports(first, second) == expected


def run_on_both(alpha, first, beta, second):
    with subprocess.Popen([*beta.prefix(), "timeout", "40", *second]) as other:
        done = alpha.run("timeout", "40", *first)
    assert done.returncode == other.returncode == 0, done.stderr


@pytest.mark.slow
def test_machines_may_name_different_addresses_of_machine_0():
    command = [*DTF, "launch", "--nnodes", "2", "--master-addr"]
    with hosts("alpha", "beta") as (alpha, beta):
        alpha.sh("ip address add 10.213.0.101/24 dev wire0")
        run_on_both(
            alpha, [*command, "10.213.0.101", *program("dtf")], beta, [*command, alpha.address, *program("dtf")]
        )


@pytest.mark.slow
def test_rank_0s_name_may_mean_another_interface_on_its_own_machine():
    job = ["WORLD_SIZE=2", "LOCAL_RANK=0", "MASTER_ADDR=alpha", "MASTER_PORT=29512", "GLOO_SOCKET_IFNAME=wire0"]
    with hosts("alpha", "beta") as (alpha, beta):
        alpha.sh("ip link add mgmt0 type veth peer name mgmt1; ip address add 10.99.0.1/24 dev mgmt0")
        alpha.etc_hosts.write_text("127.0.0.1 localhost\n10.99.0.1 alpha\n")
        first, second = (["env", f"RANK={rank}", *job, *program("dtf")] for rank in range(2))
        run_on_both(alpha, first, beta, second)
