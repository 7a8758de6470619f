"""Checks of Python, torch, the devices and their driver, and the collective backend."""

import importlib.util
import json
import os
import platform
import re
import shutil
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from dtf.cluster import network
from dtf.cluster.builds import build_of
from dtf.cluster.devices import wants_no_gpu
from dtf.cluster.programs import ask, exception_in, last_line
from dtf.doctor.findings import Finding, error, ok, warning

Facts = dict[str, Any]

_OLDEST_TORCH = (2, 11)
#: The oldest NVIDIA driver for each major version of CUDA.
_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}
_MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")


def gather_facts(env: Mapping[str, str], root: Path = Path("/")) -> Facts:
    """This host's versions, driver and devices. Torch is tried in a child process, since it may crash."""
    facts: Facts = {"python": platform.python_version(), "dtf": build_of()}
    if shutil.which("nvidia-smi", path=env.get("PATH")):
        smi = ask(["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"], env, timeout_s=60)
        if smi.returncode == 0 and smi.stdout.strip():
            facts |= {"vendor": "NVIDIA", "driver": smi.stdout.split()[0]}
        else:
            facts["driver_failure"] = (smi.stdout + smi.stderr).strip().partition("\n")[0] or "it printed nothing"
    elif (root / "dev/kfd").exists():
        facts |= {"vendor": "AMD", "kfd_denied": not os.access(root / "dev/kfd", os.R_OK | os.W_OK)}
        with suppress(OSError):
            facts["driver"] = (root / "sys/module/amdgpu/version").read_text().strip()
    if importlib.util.find_spec("torch") is not None:
        on_loopback = {**network.interface_variables(network.LOOPBACK, {}), **env}
        probe = ask([sys.executable, "-m", "dtf.comm.probe"], on_loopback, timeout_s=240)
        for line in re.findall(r"^dtf-probe (.*)$", probe.stdout, re.MULTILINE):
            facts |= json.loads(line)
        if "backend" not in facts:
            crash = f"Python was killed by signal {-probe.returncode}" if probe.returncode < 0 else ""
            facts["failure"] = crash or exception_in(probe.stderr) or last_line(probe.stderr) or "it gave no answer"
    return facts


def check_compute(facts: Facts, env: Mapping[str, str]) -> Iterator[Finding]:
    """The findings about Python, torch, the driver, the devices and the backend."""
    yield ok("python", f"{facts['python']} at {sys.executable}, with dtf {facts['dtf']}")
    yield _torch(facts)
    yield from _driver(facts)
    if "torch" not in facts:
        return
    yield _devices(facts, env)
    if "backend" in facts:
        yield ok("backend", f"{facts['backend']} works")
    elif "devices" in facts:
        fix = "Install a torch with torch.distributed."
        if "NCCL error" in facts["failure"]:
            fix = f"NCCL says why with: NCCL_DEBUG=INFO {sys.executable} -m dtf.comm.probe"
        yield error("backend", f"A collective fails: {facts['failure']}", fix)


def _torch(facts: Facts) -> Finding:
    install = f"{sys.executable} -m pip install"
    if "torch" not in facts and "failure" not in facts:
        return error("torch", "It is not installed.", f"Load the site's module, or: {install} 'torch>=2.11'")
    if "torch" not in facts:
        fix = f"Load the modules that it was built with, or: {install} --force-reinstall torch"
        return error("torch", f"It does not import: {facts['failure']}", fix)
    if tuple(map(int, re.findall(r"\d+", facts["torch"])[:2])) < _OLDEST_TORCH:
        return error("torch", f"{facts['torch']} is too old for dtf.", f"{install} --upgrade 'torch>=2.11'")
    return ok("torch", f"{facts['torch']}, built for {' '.join(facts['build'] or ['the CPU'])}")


def _driver(facts: Facts) -> Iterator[Finding]:
    name, version = facts.get("build") or ("", "")
    oldest = _OLDEST_DRIVER.get(int(version.partition(".")[0]), 0) if name == "CUDA" else 0
    works = facts.get("kind") == "cuda"  # As it can on an older driver, with NVIDIA's compatibility package.
    if "mismatch" in facts.get("driver_failure", ""):
        yield error("driver", facts["driver_failure"], "The driver was updated while it ran. Reboot this host.")
    elif "driver_failure" in facts:
        fix = "On a host with no GPU, ignore this. Else reinstall the driver, or start the container with --gpus all."
        yield warning("driver", f"nvidia-smi fails: {facts['driver_failure']}", fix)
    elif facts.get("kfd_denied"):
        yield error("driver", "/dev/kfd cannot be opened.", "Join the group that owns it, usually render.")
    elif facts.get("vendor") == "NVIDIA" and int(facts["driver"].partition(".")[0]) < oldest and not works:
        fix = f"Update it to {oldest} or later, or install a torch for an older CUDA."
        yield error("driver", f"{facts['driver']} is too old for torch's CUDA {version}.", fix)
    elif "driver" in facts:
        yield ok("driver", f"{facts['vendor']} {facts['driver']}")


def _devices(facts: Facts, env: Mapping[str, str]) -> Finding:
    if "devices" not in facts:
        fix = "Check the driver, that no other job fills the GPU, and that this torch was built for its model."
        return error("devices", f"A device does not work: {facts['failure']}", fix)
    if facts["kind"] != "cpu":
        return ok("devices", describe_devices(facts))
    vendor, build = facts.get("vendor"), (facts["build"] or [None])[0]
    if wants_no_gpu(env) or vendor is None:
        return ok("devices", "The CPU, as TORCH_DEVICE says" if wants_no_gpu(env) else "No GPU, so ranks use the CPU")
    wanted = {"NVIDIA": "CUDA", "AMD": "ROCm"}[vendor]
    if build != wanted:
        problem = f"This host has an {vendor} GPU, but torch was not built for {wanted}."
        # AMD's driver also serves the graphics of laptops, on which nobody means to train.
        return (error if vendor == "NVIDIA" else warning)("devices", problem, f"Install torch's {wanted} build.")
    if masks := [f"{name}={env[name]}" for name in _MASKS if name in env]:
        return error("devices", f"Torch sees no GPU, with {' and '.join(masks)}.", "Correct or unset that.")
    return error("devices", f"This host has an {vendor} GPU, but torch sees none.", "Ask the scheduler for GPUs.")


def describe_devices(facts: Facts) -> str:
    """A host's devices as text, such as `8 x NVIDIA H100 (79 GiB)`."""
    devices = facts.get("devices", [])
    models = Counter(device["name"] + (f" ({device['gib']} GiB)" if "gib" in device else "") for device in devices)
    return ", ".join(f"{count} x {model}" for model, count in models.items())
