"""NCCL's logs here are written from the format strings in its source, and RCCL's and aws-ofi-nccl's."""

import os
from pathlib import Path

import pytest

from dtf.comm import transport
from dtf.errors import DtfError

RING = "Pattern 4, crossNic 0, nChannels 12, bw 20.000000/20.000000, type {}/PIX, sameChannels 1"
PEER = "Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read"
NET = "Channel 00/0 : 3[1] -> 0[0] [receive] via NET/{}/0"
PORTS = "NET/IB : Using [0]mlx5_0:1/{0} [1]mlx5_1:1/{0} [RO]; OOB ib0:10.0.0.1<0>"


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([PORTS.format("IB"), "Using network IB", RING.format("NVL"), PEER], ["NVLink"]),
        ([RING.format("PHB"), PEER, "Channel 01 : 1[1] -> 2[2] via SHM/direct/direct"], ["PCIe", "shared memory"]),
        ([PORTS.format("IB"), RING.format("NVL"), PEER, NET.format("IB") + "/GDRDMA"], ["InfiniBand", "NVLink"]),
        ([PORTS.format("RoCE"), NET.format("IBext_v10")], ["RoCE"]),
        (["NET/IB : No device found.", "NET/IB : Using ; OOB eth0", NET.format("Socket")], ["sockets"]),
        (["NET/OFI Selected Provider is cxi (found 2 nics)", NET.format("AWS Libfabric")], ["Slingshot"]),
        (["NET/OFI Selected provider is tcp;ofi_rxm", NET.format("Libfabric")], ["sockets"]),
        ([RING.format("XGMI"), "Channel 00/0 : 0[c1000] -> 1[c6000] via P2P/IPC comm 0x5 nRanks 02"], ["xGMI"]),
    ],
)
def test_logs(monkeypatch, lines, expected):
    monkeypatch.setenv("NCCL_DEBUG", "VERSION")
    with transport.nccl_log(True) as found:
        Path(os.environ["NCCL_DEBUG_FILE"]).write_text("".join(f"a:7:7 [0] NCCL INFO {line}\n" for line in lines))
    assert found == expected and os.environ["NCCL_DEBUG"] == "VERSION" and "NCCL_DEBUG_FILE" not in os.environ


def test_the_log_of_a_failed_start_is_shown(capsys):
    with pytest.raises(RuntimeError), transport.nccl_log(True):
        Path(os.environ["NCCL_DEBUG_FILE"]).write_text("NCCL WARN no route")
        raise RuntimeError
    assert "NCCL WARN no route" in capsys.readouterr().err


def test_a_users_own_log_is_taken_only_where_the_answer_is_needed(monkeypatch):
    monkeypatch.setenv("NCCL_DEBUG", "WARN")
    with transport.nccl_log(True):
        assert os.environ["NCCL_DEBUG"] == "WARN"
    monkeypatch.setenv("DTF_REQUIRE_RDMA", "1")
    with transport.nccl_log(True):
        assert os.environ["NCCL_DEBUG"] == "INFO"


def test_a_fallback_is_reported_and_refused_where_rdma_is_required(capsys):
    def judge(names, *, backend="nccl", other="b", ports=False, required=False):
        return transport._check_transports(backend, [["a", names, ports, False], [other, names, False, required]])

    assert judge(["sockets"]) == judge(["sockets"], other="a", required=True) == ["sockets"]
    assert judge(["RoCE"], ports=True, required=True) == ["RoCE"] and not capsys.readouterr().err
    judge(["sockets"], ports=True)
    assert "NCCL uses TCP sockets, not RDMA, on a, b" in capsys.readouterr().err
    for names, backend, message in [(["sockets"], "nccl", "uses TCP"), ([], "nccl", "no network"), ([], "mpi", "mpi")]:
        with pytest.raises(DtfError, match=message):
            judge(names, backend=backend, required=True)
