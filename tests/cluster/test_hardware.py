"""Binding, RDMA ports and interfaces."""

import os
import sys
from pathlib import Path

import pytest

from dtf.cluster import network, rdma
from dtf.cluster.cores import cores_near
from dtf.cluster.devices import Gpu
from dtf.errors import UsageError
from tests.lab import sysfs
from tests.lab.commands import program, with_programs
from tests.lab.hosts import hosts

POLARIS = ["24-31,56-63", "16-23,48-55", "8-15,40-47", "0-7,32-39"]


def test_ranks_get_the_cores_near_their_gpu_unless_that_would_starve_one():
    gpus = sysfs.gpus(*POLARIS)

    def near(gpus, allowed):
        return [sorted(cores) for cores in cores_near(gpus, frozenset(allowed), Path("sys"))]

    assert near(gpus, range(32)) == [list(range(first, first + 8)) for first in (24, 16, 8, 0)]
    assert near(gpus[:1], [*range(1, 4), *range(25, 30)]) == [[25, 26, 27, 28, 29]]
    assert near(gpus, range(25)) == near(gpus[:1], range(8)) == []
    assert near(gpus[3:], range(8)) == near([Gpu("cuda")], range(64)) == []


@pytest.mark.slow
def test_a_launch_binds_its_ranks_and_picks_rdma_ports():
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        pytest.skip("needs two cores")
    sysfs.gpus(cores[1], cores[0])
    sysfs.adapter("mlx5_0")
    sysfs.adapter("mlx5_1", layer="Ethernet", rate="25 Gb/sec (1X EDR)")
    listing = "GPU 0: A (UUID: GPU-a)\nGPU 1: A (UUID: GPU-b)"
    rows = "GPU-a, 00000000:00:00.0\nGPU-b, 00000000:01:00.0"
    program("nvidia-smi", f"""[ "$1" = -L ] && echo '{listing}' || echo '{rows}'""")
    show = "import os; print(os.environ['RANK'], *sorted(os.sched_getaffinity(0)), os.environ['NCCL_IB_HCA'])"
    with hosts("alpha") as (host,):
        host.sh(
            'mount --bind "$1/sys" /sys; cp -a /dev/null /dev/urandom "$1/dev"; mount --bind "$1/dev" /dev', Path.cwd()
        )

        def ranks(*flags):
            pin = ["taskset", "-c", ",".join(map(str, cores)), sys.executable, "-m", "dtf", "launch", *flags]
            done = host.run(*pin, sys.executable, "-c", show, env=with_programs(TORCH_DEVICE=""))
            return sorted(done.stdout.splitlines()) or done.stderr

        twice = ["--hosts", "alpha,localhost", "--require-rdma"]
        assert ranks(*twice)[:2] == [f"0 {cores[1]} =mlx5_0:1", f"1 {cores[0]} =mlx5_0:1"]
        assert ranks(*twice, "--no-bind")[0] == f"0 {cores[0]} {cores[1]} =mlx5_0:1"
        assert f"Cores:    {cores[1]} for local rank 0" in ranks("--dry-run")
        Path("sys/class/infiniband/mlx5_0/ports/1/state").write_text("2: INIT\n")
        Path("sys/class/infiniband/mlx5_1/ports/1/state").write_text("1: DOWN\n")
        assert "alpha has no usable port: mlx5_0:1 has a link but no subnet manager" in ranks(*twice)


def test_rdma_ports(monkeypatch):
    def chosen():
        return [(port.name, port.fabric) for port in rdma.choose_ports(rdma.find_ports(Path()))]

    monkeypatch.setattr(rdma, "has_libibverbs", lambda: True)
    sysfs.adapter("down", state="1: DOWN")
    sysfs.adapter("late", state="5: ACTIVE_DEFER")
    sysfs.adapter("unloaded", verbs=0)
    sysfs.adapter("unmapped", verbs=1)
    assert chosen() == []
    problems = " | ".join(port.problem[0] for port in rdma.find_ports(Path()))
    assert all(text in problems for text in ("is down", "is active_defer", "no uverbs", "cannot be opened"))
    sysfs.adapter("roce", layer="Ethernet", rate="100 Gb/sec (4X EDR)")
    assert chosen() == [("roce:1", "RoCE")]
    sysfs.adapter("mlx5_1")
    sysfs.adapter("mlx5_10", rate="400 Gb/sec (4X NDR)")
    sysfs.adapter("old", rate="2.5 Gb/sec (1X)")
    assert chosen() == [("mlx5_1:1", "InfiniBand"), ("mlx5_10:1", "InfiniBand")]
    monkeypatch.setattr(rdma, "has_libibverbs", lambda: False)
    assert chosen() == []


def test_fabrics_that_need_libfabric(monkeypatch):
    monkeypatch.setattr(rdma, "has_libibverbs", lambda: True)
    sysfs.adapter("rdmap16s27", layer="Unknown", vendor="0x1d0f")
    sysfs.write(Path("sys/class/cxi/cxi0/device/numa_node"), 3)
    assert [(port.fabric, port.problem) for port in rdma.find_ports(Path())] == [("EFA", None), ("Slingshot", None)]


@pytest.mark.parametrize(
    ("env", "address", "expected"),
    [
        ({}, "10.0.0.2", {"GLOO_SOCKET_IFNAME": "eth10", "NCCL_SOCKET_IFNAME": "=eth10"}),
        ({}, "127.0.1.1", {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo"}),
        ({"GLOO_SOCKET_IFNAME": "eth1"}, "127.0.0.1", {"NCCL_SOCKET_IFNAME": "=lo"}),
        ({"NCCL_SOCKET_IFNAME": "eth1"}, "127.0.0.1", {"GLOO_SOCKET_IFNAME": "lo"}),
        ({"GLOO_SOCKET_IFNAME": "eth1,eth10"}, "10.0.0.2", {}),
        (
            {"GLOO_SOCKET_IFNAME": "^docker0"},
            "172.17.0.1",
            {"GLOO_SOCKET_IFNAME": "eth1", "NCCL_SOCKET_IFNAME": "=eth1"},
        ),
        ({"NCCL_SOCKET_IFNAME": "^docker,lo"}, "10.0.0.2", {"GLOO_SOCKET_IFNAME": "eth10"}),
        ({"NCCL_SOCKET_IFNAME": "eth1"}, "10.0.0.2", {"GLOO_SOCKET_IFNAME": "eth10"}),
        ({"NCCL_SOCKET_IFNAME": "=eth1"}, "10.0.0.2", {"GLOO_SOCKET_IFNAME": "eth1"}),
        ({"NCCL_SOCKET_IFNAME": "^=eth1"}, "10.0.0.1", {"GLOO_SOCKET_IFNAME": "eth10"}),
        ({"NCCL_SOCKET_IFNAME": "ib"}, "10.0.0.1", None),
    ],
)
def test_the_choice_of_interface(monkeypatch, env, address, expected):
    known = {"eth1": "10.0.0.1", "eth10": "10.0.0.2", "docker0": "172.17.0.1", "lo": "127.0.0.1"}
    monkeypatch.setattr(network, "find_interfaces", lambda: [network.Interface(n, [a], 0) for n, a in known.items()])
    if expected is None:
        with pytest.raises(UsageError, match="are eth1, eth10, docker0, lo"):
            network.interface_variables(address, env)
    else:
        assert network.interface_variables(address, env) == expected
