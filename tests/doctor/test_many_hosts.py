import json
import os
from pathlib import Path

import pytest

from dtf.doctor.compare import compare
from dtf.doctor.links import offsets
from tests.lab.commands import DTF, started
from tests.lab.hosts import require

pytestmark = pytest.mark.slow


def problems(output):
    return [
        (finding["check"], finding["status"], finding["hosts"])
        for finding in json.loads(output)["findings"]
        if finding["status"] != "ok"
    ]


@pytest.mark.long
def test_an_allocation_with_a_slow_host_and_one_of_another_version(cluster):
    Path("sitecustomize.py").write_text(
        "import socket, sys\n"
        "if socket.gethostname() == 'beta' and 'dtf.comm.probe' in sys.orig_argv:\n"
        "    import torch; torch.__version__ = '2.12.0'\n"
    )
    env = {**os.environ, "PYTHONPATH": f"{Path.cwd()}:{os.environ['PYTHONPATH']}"}
    shape = "tc qdisc add dev wire0 root tbf rate 20mbit burst 256kb latency 100ms"
    with cluster[2].changed(shape, "tc qdisc del dev wire0 root"):
        done = cluster[0].run("salloc", "-Q", "-N3", *DTF, "doctor", "--json", env=env)
    found = problems(done.stdout)
    assert (
        done.returncode == 1 and ("versions", "error", ["beta"]) in found and ("links", "warning", ["gamma"]) in found
    )
    assert "gamma is slow: it sends 0.0" in done.stdout and not Path("runs").exists()


@pytest.mark.long
def test_a_firewall_is_named(cluster):
    require("nft")
    rule = f"ip saddr {cluster[1].address} tcp flags syn / syn,ack reject with tcp reset"
    chain = "add table ip wall; add chain ip wall in { type filter hook input priority 0; }"
    wall = f"nft '{chain}; add rule ip wall in {rule}'"
    with cluster[2].changed(wall, "nft delete table ip wall"):
        done = cluster[0].dtf("doctor", "--hosts", "alpha,beta,gamma")
        assert done.returncode == 1 and "gamma cannot be reached from beta" in done.stdout
        done = cluster[0].dtf("doctor", "--hosts", "gamma,beta", "--join-timeout", 2)
        assert done.returncode == 1 and "when beta called" in done.stdout


def test_a_host_that_is_down_is_named(cluster):
    done = cluster[0].dtf("doctor", "--json", "--hosts", "beta,delta")
    assert ("hosts", "error", []) in problems(done.stdout) and "on delta" in done.stdout and done.returncode == 1
    assert "only alpha has been examined" in done.stdout


def test_machines_started_by_hand_each_get_the_report(cluster):
    words = ["doctor", "--rendezvous", "redis://gamma/doctor", "--nnodes", 2]
    with started(*words, prefix=cluster[1].prefix()) as other:
        done = cluster[0].dtf(*words)
        assert other.communicate(timeout=120)[0] == done.stdout and done.returncode == 0
    assert "All 2 connections that were tried work" in done.stdout


def test_only_the_slow_one_is_blamed():
    def report(rank):
        links = [{"to": (rank + step) % 40, "gbit_s": 90, "ping_ms": 0.1} for step in offsets(40)]
        links = [{**link, "gbit_s": 1} if 7 in (rank, link["to"]) else link for link in links]
        devices = [{"name": "H100", "tflops": 300 if (rank, index) == (9, 1) else 650} for index in range(2)]
        return {"host": f"n{rank}", "facts": {"devices": devices}, "links": links}

    findings = [
        (finding.check, *finding.hosts)
        for finding in compare([report(rank) for rank in range(40)])
        if finding.status != "ok"
    ]
    assert findings == [("links", "n7"), ("links", "n7"), ("gpu speed", "n9")]


@pytest.mark.long
def test_a_wrong_interface_is_named(cluster):
    def said(**variables):
        env = {**os.environ, **variables}
        return cluster[0].dtf("launch", "--hosts", "alpha,beta", "--join-timeout", 15, "true", env=env).stderr

    found = cluster[0].dtf("doctor", env={**os.environ, "GLOO_SOCKET_IFNAME": "docker0"})
    assert "GLOO_SOCKET_IFNAME is docker0" in found.stdout and "name wire0" in found.stdout
    found = cluster[0].dtf("doctor", env={**os.environ, "GLOO_SOCKET_IFNAME": "wire0", "NCCL_SOCKET_IFNAME": "eth9"})
    assert found.returncode == 1 and "NCCL_SOCKET_IFNAME is eth9" in found.stdout and "Name wire0," in found.stdout
    early, last = (
        line for line in said(GLOO_SOCKET_IFNAME="docker0").splitlines() if "limits the job to docker0" in line
    )
    assert early.startswith("dtf warning: Still waiting") and last.startswith("dtf error")
    add = "ip link add ib0 type veth peer name ib1; ip link set ib0 up; ip link set ib1 up"
    add += "; ip address add 10.214.0.1/24 dev ib0"
    with cluster[0].changed(add, "ip link delete ib0"):
        assert "NCCL_SOCKET_IFNAME is ib0, but the interfaces of beta" in said(NCCL_SOCKET_IFNAME="ib0")
