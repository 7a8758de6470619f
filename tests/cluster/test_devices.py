import json
import os
from pathlib import Path

import pytest

from dtf.cluster.devices import visible_cuda
from tests.lab.commands import dtf

FOUR = "".join(
    f"GPU {n}: NVIDIA A100-SXM4-40GB (UUID: GPU-{uuid}-0000)\n" for n, uuid in enumerate(["aa1", "aa2", "b", "c"])
)
MIG = FOUR + "  MIG 3g.20gb     Device  0: (UUID: MIG-d-0000)\n  MIG 3g.20gb     Device  1: (UUID: MIG-e-0000)\n"


@pytest.mark.parametrize(
    ("listing", "visible", "count"),
    [
        (FOUR, None, 4),
        (FOUR, "", 0),
        (FOUR, "3, 1", 2),
        (FOUR, "0,2,-1,1", 2),
        (FOUR, "0,7,1", 1),
        (FOUR, "1,1", 0),
        (FOUR, "NoDevFiles", 0),
        (FOUR, "GPU-aa1-0000,GPU-b", 2),
        (FOUR, "GPU-aa", 0),
        (MIG, "MIG-e-0000", 1),
        (MIG, None, 1),
        ("", "0,1", 0),
    ],
)
def test_devices_are_counted_as_cuda_reads_them(listing, visible, count):
    assert len(visible_cuda(listing, visible)) == count


def test_a_machine_with_gpus(monkeypatch):
    Path("nvidia-smi").write_text(f"#!/bin/sh\necho '{FOUR}'\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-b,GPU-c")
    assert json.loads(dtf("launch", "--dry-run", "--json", "true").stdout)["world_size"] == 1  # TORCH_DEVICE=cpu
    monkeypatch.delenv("TORCH_DEVICE")
    assert dtf("launch", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES").stdout == "GPU-b,GPU-c\n" * 2
    refused = dtf("launch", "-n", 3, "echo", "started")
    assert (refused.returncode, refused.stdout) == (2, "") and "--oversubscribe" in refused.stderr
    assert len(set(dtf("launch", "-n", 3, "--oversubscribe", "sh", "-c", "echo $NCCL_HOSTID").stdout.split())) == 3
