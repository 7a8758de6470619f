"""Trees like /sys and /dev, written from the kernel's documentation."""

from pathlib import Path

from dtf.cluster.devices import Gpu


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


def adapter(name, *, state="4: ACTIVE", layer="InfiniBand", rate="200 Gb/sec (4X HDR)", vendor="0x15b3", verbs=2):
    """`verbs` is 0 without ib_uverbs, and 1 where its device file is missing, as in a container."""
    device = Path("sys/class/infiniband", name)
    for file, text in {"state": state, "link_layer": layer, "rate": rate}.items():
        write(device / "ports/1" / file, text)
    write(device / "device/vendor", vendor)
    number = len(list(device.parent.iterdir())) - 1
    if verbs:
        write(Path(f"sys/class/infiniband_verbs/uverbs{number}/ibdev"), name)
    if verbs == 2:
        write(Path(f"dev/infiniband/uverbs{number}"), "")


def gpus(*cpulists):
    made = [Gpu("cuda", f"0000:{bus:02x}:00.0") for bus in range(len(cpulists))]
    for gpu, cpulist in zip(made, cpulists, strict=True):
        write(Path("sys/bus/pci/devices", gpu.pci, "local_cpulist"), cpulist)
    return made
