"""Two test hosts in network namespaces, joined by a cable."""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

ADDRESSES = ["10.213.0.1", "10.213.0.2"]


@contextmanager
def two_hosts():
    """A command prefix for each of alpha and beta. As on Debian, each resolves its own name to 127.0.1.1."""
    if not (shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("needs ip and unshare, from iproute2 and util-linux")
    spaces = [f"dtf-{os.getpid()}-{name}" for name in ("alpha", "beta")]
    with ExitStack() as stack:
        for space in spaces:
            if subprocess.run(["ip", "netns", "add", space], capture_output=True).returncode:
                pytest.skip("needs the right to make network namespaces, which root has")
            stack.callback(subprocess.run, ["ip", "netns", "delete", space])
        ends = f"wire0 netns {spaces[0]} type veth peer name wire0 netns {spaces[1]}"
        subprocess.run(["ip", "link", "add", *ends.split()], check=True)
        prefixes = []
        for space, name, address in zip(spaces, ("alpha", "beta"), ADDRESSES, strict=True):
            for words in (f"address add {address}/24 dev wire0", "link set wire0 up", "link set lo up"):
                subprocess.run(["ip", "-n", space, *words.split()], check=True)
            hosts = Path(f"hosts-{name}").absolute()
            hosts.write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n" + f"{ADDRESSES[0]} alpha\n" * (name == "beta"))
            enter = 'hostname "$1" && mount --bind "$2" /etc/hosts && shift 2 && exec "$@"'
            prefixes.append(["ip", "netns", "exec", space, "unshare", "--uts", "sh", "-c", enter, "sh", name, hosts])
        yield prefixes
