import json
import os
from pathlib import Path

import pytest

from dtf.cluster.devices import Gpu, find_gpus, parse_torch_devices, visible_cuda
from tests.lab.commands import dtf, program, with_programs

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
    program("nvidia-smi", f"echo '{FOUR}'")
    monkeypatch.setenv("PATH", with_programs()["PATH"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-b,GPU-c")
    assert json.loads(dtf("launch", "--dry-run", "--json", "true").stdout)["world_size"] == 1  # TORCH_DEVICE=cpu
    monkeypatch.delenv("TORCH_DEVICE")
    assert dtf("launch", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES").stdout == "GPU-b,GPU-c\n" * 2
    refused = dtf("launch", "-n", 3, "echo", "started")
    assert (refused.returncode, refused.stdout) == (2, "") and "--oversubscribe" in refused.stderr
    assert len(set(dtf("launch", "-n", 3, "--oversubscribe", "sh", "-c", "echo $NCCL_HOSTID").stdout.split())) == 3


def test_pci_addresses_follow_the_mask_and_are_left_out_where_the_order_is_uncertain():
    rows = "GPU-aa1-0000, 00000000:07:00.0\nGPU-c-0000, 00000001:C7:00.0"

    def addresses(listing, **variables):
        program("nvidia-smi", f"""[ "$1" = -L ] && echo '{listing}' || echo '{rows}'""")
        return [gpu.pci for gpu in find_gpus(with_programs(TORCH_DEVICE="", **variables))]

    mixed = FOUR.replace("A100", "T4", 1)
    assert addresses(FOUR, CUDA_VISIBLE_DEVICES="3,0") == ["0001:c7:00.0", "0000:07:00.0"]
    assert addresses(mixed, CUDA_VISIBLE_DEVICES="3") == [None]
    assert addresses(mixed, CUDA_VISIBLE_DEVICES="3", CUDA_DEVICE_ORDER="PCI_BUS_ID") == ["0001:c7:00.0"]
    assert addresses(mixed, CUDA_VISIBLE_DEVICES="GPU-c") == ["0001:c7:00.0"]


@pytest.mark.parametrize(("build", "kind"), [("hip", "cuda"), ("xpu", "xpu")])
def test_amd_and_intel_gpus_are_counted_by_torch(build, kind):
    Path("torch").mkdir()
    Path("torch/version.py").write_text(f"cuda: Optional[str] = None\n{build}: Optional[str] = '7.1'\n")
    Path("torch/__init__.py").write_text(
        "from types import SimpleNamespace as S\n"
        f"cuda = xpu = S(is_available=lambda: {kind == 'xpu'}, device_count=lambda: 3)\n"
        "cuda.get_device_properties = lambda index: S(uuid='u')\n"
    )
    env = {**os.environ, "TORCH_DEVICE": "", "PYTHONPATH": f"{Path.cwd()}{os.pathsep}{os.environ['PYTHONPATH']}"}
    assert dtf("launch", "sh", "-c", "echo $CCL_PROCESS_LAUNCHER", env=env).stdout == "torchrun\n" * 3
    Path("torch/__init__.py").write_text(r"raise OSError('no runtime\nFor debugging, set a variable')")
    said = dtf("launch", "true", env=env).stderr
    assert "could not count the GPUs" in said and "OSError: no runtime" in said


def test_where_amd_and_intel_gpus_sit():
    lines = ["a warning", "device cuda 6238 0 193 0", "device xpu 8680da0b-2f00-0000-ad00-000000000002 -1 -1 -1"]
    lines.append("device xpu 00000000-2f00-0000-ad00-000000000002 -1 -1 -1")
    assert parse_torch_devices("\n".join(lines)) == [
        Gpu("cuda", "0000:c1:00.0"),
        Gpu("xpu", "0000:ad:00.0"),
        Gpu("xpu"),
    ]
