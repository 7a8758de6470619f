import http.server
import json
import os
import threading
from pathlib import Path

import pytest

from dtf.cluster import rdma
from dtf.doctor import services
from dtf.doctor.compute import check_compute, gather_facts
from dtf.doctor.machine import check_rdma
from tests.lab import sysfs
from tests.lab.commands import DTF, free_port, program, with_programs

pytestmark = pytest.mark.slow

CHECKS = "python torch devices backend mpi mpi4py scheduler interfaces rdma limits disk wandb"


def examine(host, *before, **options):
    done = host.run(*before, *DTF, "doctor", "--json", **options)
    report = json.loads(done.stdout)
    assert done.returncode == (not report["ok"]) == any(finding["status"] == "error" for finding in report["findings"])
    assert all(bool(finding["fix"]) == (finding["status"] != "ok") for finding in report["findings"])
    return {finding["check"]: finding for finding in report["findings"]}


def test_a_healthy_host(cluster):
    found = examine(cluster[0])
    assert {*CHECKS.split(), "shared memory"} == found.keys()
    assert not any(finding["status"] == "error" for finding in found.values())
    assert found["interfaces"]["message"].startswith("wire0 10.213.0.1") and found["scheduler"]["status"] == "ok"


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("sitecustomize.py", "import sys; sys.modules['torch'] = None", "not installed"),
        ("torch.py", "raise OSError('libcudnn.so.9: no such file')", "OSError: libcudnn.so.9"),
        ("torch.py", r"raise OSError('CUDA error: busy\nCompile with TORCH_USE_CUDA_DSA')", "CUDA error: busy"),
        ("torch.py", "import os; os.abort()", "killed by signal 6"),
    ],
)
def test_torch_missing_or_broken(cluster, file, text, message):
    Path(file).write_text(text)
    found = examine(cluster[0], env={**os.environ, "PYTHONPATH": f"{Path.cwd()}:{os.environ['PYTHONPATH']}"})
    assert found["torch"]["status"] == "error" and message in found["torch"]["message"] and "disk" in found


def test_a_container_with_everything_wrong(cluster):
    program("nvidia-smi", "echo 990.54")  # New enough for any build of torch.
    program("mpiexec", "echo HYDRA build details")
    spoil = 'mount -t tmpfs -o size=64m x /dev/shm; mount -t tmpfs -o ro x /mnt; cd /mnt; ulimit -n 1024; exec "$@"'
    env = with_programs(TORCH_DEVICE="", NCCL_SOCKET_IFNAME="ib0", CUDA_VISIBLE_DEVICES="", MPI4PY_MPIABI="openmpi")
    env["NETRC"] = "absent"
    before = ["unshare", "--mount", "sh", "-c", spoil, "sh"]
    found = examine(cluster[0], *before, env=env)
    wrong = {check: finding["status"] for check, finding in found.items() if finding["status"] != "ok"}
    errors, warnings = ["devices", "interfaces", "disk"], ["mpi4py", "shared memory", "limits", "wandb"]
    assert wrong == {**dict.fromkeys(errors, "error"), **dict.fromkeys(warnings, "warning")}
    text = cluster[0].run(*before, *DTF, "doctor", env=env).stdout
    assert "Fix: Give the container more: --shm-size" in text and text.endswith("3 error(s) and 4 warning(s).\n")


WORKING = {
    "python": "3.12",
    "dtf": "1",
    "torch": "2.13.0",
    "kind": "cpu",
    "devices": [{"name": "CPU"}],
    "backend": "gloo",
}
NVIDIA = {"vendor": "NVIDIA", "driver": "535.1", "build": ["CUDA", "12.8"]}


@pytest.mark.parametrize(
    ("facts", "env", "expected"),
    [
        ({**NVIDIA, "kind": "cuda"}, {}, None),
        ({"build": ["ROCm", "7.1"], "vendor": "AMD", "kind": "cuda"}, {}, None),
        ({"build": ["XPU", "2025"], "kind": "xpu"}, {}, None),
        ({"build": None, "kind": "mps"}, {}, None),
        ({"build": None, "torch": "2.10.0a0+git"}, {}, "too old for dtf"),
        ({**NVIDIA, "build": ["CUDA", "13.0"]}, {}, "too old for torch's CUDA 13.0"),
        ({**NVIDIA}, {"CUDA_VISIBLE_DEVICES": "7"}, "with CUDA_VISIBLE_DEVICES=7"),
        ({**NVIDIA, "build": None}, {}, "not built for CUDA"),
        ({"build": None, "driver_failure": "NVML: Driver/library version mismatch"}, {}, "mismatch"),
        ({"build": ["ROCm", "7.1"], "vendor": "AMD", "kfd_denied": True}, {}, "/dev/kfd"),
    ],
)
def test_gpus_and_drivers(facts, env, expected):
    problems = [finding.message for finding in check_compute(WORKING | facts, env) if finding.status != "ok"]
    assert expected in problems[0] if expected else not problems


@pytest.mark.parametrize(
    ("failure", "fix"),
    [("DistBackendError: NCCL error in: NCCLUtils.cpp:77", "NCCL_DEBUG=INFO"), ("ImportError", "Install a torch")],
)
def test_a_collective_that_fails(failure, fix):
    facts = {name: value for name, value in WORKING.items() if name != "backend"} | NVIDIA
    (found,) = [
        finding for finding in check_compute(facts | {"kind": "cuda", "failure": failure}, {}) if finding.status != "ok"
    ]
    assert found.check == "backend" and failure in found.message and fix in found.fix


def test_an_amd_driver_is_found(monkeypatch):
    sysfs.write(Path("dev/kfd"), "")
    sysfs.write(Path("sys/module/amdgpu/version"), "6.10.5")
    facts = gather_facts({**os.environ, "PATH": ""}, Path())
    assert (facts["vendor"], facts["driver"], facts["backend"]) == ("AMD", "6.10.5", "gloo")


def test_rdma(monkeypatch):
    def said(**env):
        return [(finding.status, finding.message) for finding in check_rdma(rdma.find_ports(Path()), env)]

    monkeypatch.setattr(rdma, "has_libibverbs", lambda: True)
    sysfs.adapter("mlx5_0", state="1: DOWN")
    assert said() == [("warning", "mlx5_0:1 is down, so NCCL would fall back to TCP.")]
    sysfs.adapter("mlx5_1")
    assert said() == [("ok", "InfiniBand on mlx5_1:1 (200 Gbit/s); mlx5_0:1 is down")]
    assert said(NCCL_IB_DISABLE="1")[0][0] == "warning"


def test_wandb(monkeypatch):
    def said(**env):
        finding = services.check_wandb({"NETRC": "netrc", "WANDB_BASE_URL": url, **env})
        return f"{finding.status} {finding.message}"

    Path("wandb.py").touch()
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setenv("no_proxy", "*")
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        assert said().startswith("warning Nobody is logged in") and said(WANDB_MODE="offline").startswith("ok")
        Path("netrc").write_text(f"machine 127.0.0.1:{server.server_port} login user password key")
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert said() == f"ok Logged in, and {url} answers"
    assert "cannot be reached" in said(WANDB_API_KEY="key", WANDB_BASE_URL=f"http://127.0.0.1:{free_port()}")
