"""This machine's GPUs, found without importing torch."""

import importlib.util
import re
import socket
import struct
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from dtf.cluster.programs import ask, exception_in, last_line, output_of
from dtf.errors import DtfError

_LIST_DEVICES = """
import torch
kind = "xpu" if torch.xpu.is_available() else "cuda"
for index in range(getattr(torch, kind).device_count()):
    properties = getattr(torch, kind).get_device_properties(index)
    pci = [getattr(properties, f"pci_{part}_id", -1) for part in ("domain", "bus", "device")]
    print("device", kind, getattr(properties, "uuid", "-"), *pci)
"""


@dataclass(frozen=True)
class Gpu:
    """One GPU of this machine."""

    #: Torch's name for the kind of device: "cuda" (AMD's too) or "xpu".
    kind: str
    #: Its address in sysfs, such as 0000:1a:00.0, where that is certain.
    pci: str | None = None


def find_gpus(env: Mapping[str, str], *, strict: bool = False) -> list[Gpu]:
    """The GPUs of ranks started with `env`, in torch's order. A Mac's counts as none: ranks cannot share it.

    With `strict`, a failure to count them is an error, and not taken for a machine with none.
    """
    if wants_no_gpu(env):
        return []
    if _torch_is_for_amd_or_intel():
        # Tiles, partitions and three kinds of mask: only the runtime itself counts these reliably.
        answer = ask([sys.executable, "-c", _LIST_DEVICES], env)
        if answer.returncode and strict:
            cause = exception_in(answer.stderr) or last_line(answer.stderr)
            raise DtfError(
                f"Torch could not count the GPUs of {socket.gethostname()}: {cause}. "
                "Run `dtf doctor` there, or set TORCH_DEVICE=cpu."
            )
        return parse_torch_devices(answer.stdout)
    listing = output_of(["nvidia-smi", "-L"], env)
    visible = env.get("CUDA_VISIBLE_DEVICES")
    uuids = visible_cuda(listing, visible)
    # CUDA numbers the fastest model first, and nvidia-smi goes by the bus. With one model the two agree.
    one_model = len(set(re.findall(r"^GPU \d+: (.*) \(UUID", listing, re.MULTILINE))) == 1
    certain = one_model or env.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or (visible or "").startswith("GPU-")
    query = ["nvidia-smi", "--query-gpu=uuid,pci.bus_id", "--format=csv,noheader"]
    rows = re.findall(r"^(GPU-\S+), (\w+):(\w\w:\w\w\.\d)", output_of(query, env) if uuids and certain else "", re.M)
    addresses = {uuid: f"{int(domain, 16):04x}:{rest.lower()}" for uuid, domain, rest in rows}
    return [Gpu("cuda", addresses.get(uuid)) for uuid in uuids]


def wants_no_gpu(env: Mapping[str, str]) -> bool:
    """Whether TORCH_DEVICE names a device other than a GPU that ranks can be given."""
    return env.get("TORCH_DEVICE", "").partition(":")[0] in ("cpu", "mps", "meta")


def visible_cuda(listing: str, visible: str | None) -> list[str]:
    """The UUIDs of the devices that CUDA finds, given the output of `nvidia-smi -L` and CUDA_VISIBLE_DEVICES."""
    gpus = re.findall(r"UUID: (GPU-[^)\s]+)", listing)
    instances = re.findall(r"UUID: (MIG-[^)\s]+)", listing)
    if visible is None:
        return instances[:1] or gpus  # Where there are MIG instances, a process sees just one.
    chosen: list[str] = []
    for entry in (entry.strip() for entry in visible.split(",")):
        if entry.startswith(("GPU-", "MIG-")):
            matches = [uuid for uuid in gpus + instances if uuid.startswith(entry)]
        else:
            index = re.match(r"\+?\d+", entry)
            matches = gpus[int(index[0]) :][:1] if index else []
        if len(matches) != 1:
            break  # CUDA keeps what stands before the first entry that it cannot resolve.
        if matches[0] in chosen:
            return []  # A repeated entry voids the whole list.
        chosen += matches
    return [uuid for uuid in chosen if uuid in instances][:1] or chosen


def whole_gpus(visible: str | None) -> list[str]:
    """The UUIDs of the NVIDIA GPUs that a mask leaves, without MIG instances."""
    return [uuid for uuid in visible_cuda(output_of(["nvidia-smi", "-L"]), visible) if uuid.startswith("GPU-")]


def parse_torch_devices(output: str) -> list[Gpu]:
    """The GPUs in the output of the `_LIST_DEVICES` script."""
    gpus = []
    for kind, uuid, *numbers in re.findall(r"^device (\w+) (\S+) (\S+) (\S+) (\S+)$", output, re.MULTILINE):
        address = [*map(int, numbers), 0]
        if kind == "xpu" and re.fullmatch(r"8680[0-9a-f-]{32}", uuid):  # Intel's driver builds it from the address.
            address = [*struct.unpack_from("<HBBB", bytes.fromhex(uuid.replace("-", "")), 6)]
        gpus.append(Gpu(kind, None if -1 in address else "{:04x}:{:02x}:{:02x}.{:x}".format(*address)))
    return gpus


def _torch_is_for_amd_or_intel() -> bool:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    try:
        version = Path(spec.origin).with_name("version.py").read_text()
    except OSError:
        return False
    return re.search(r"""^(hip|xpu)\b.*= *['"]\w""", version, re.MULTILINE) is not None
