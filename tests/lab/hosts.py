"""Test hosts: each has its own network, name and processes, and all share this machine's files.

They have the faults of real ones. Each resolves its own name to 127.0.1.1, as Debian does, and its first interface
is a docker0 with the same address as everyone's. They have no route to anywhere but each other.
"""

import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

from tests.lab.commands import DTF, wait_until

# The shell is the host's first process. When its input closes, as it does when pytest dies, the whole host goes.
_BOOT = """
set -e
hostname "$1"
mount --bind "$2" /etc/hosts
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
ip link set lo up
ip link add docker0 type veth peer name container0
ip address add 172.17.0.1/16 dev docker0
ip link set container0 up
ip link set docker0 up
echo up
cat
exit
"""


#: Set for each test. One that `make test` runs must need no root and no system package.
is_quick_test = False


def require(*programs):
    if is_quick_test:
        pytest.fail(f"A test that needs {', '.join(programs)} must be marked slow.")
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}; .ci/run lists the packages")
    if "bwrap" in programs and subprocess.run(["bwrap", "--unshare-all", "--bind", "/", "/", "true"]).returncode:
        pytest.skip("needs the right to make a sandbox, which a container or AppArmor may withhold")


class Host:
    def __init__(self, name, address, folder, stack):
        self.name, self.address, self.folder = name, address, folder
        self.etc_hosts = folder / f"hosts-{name}"
        self.etc_hosts.write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
        unshare = ["unshare", "--net", "--uts", "--ipc", "--pid", "--fork", "--mount-proc", "--kill-child"]
        boot = [*unshare, "sh", "-c", _BOOT, "sh", name, self.etc_hosts]
        first = stack.enter_context(subprocess.Popen(boot, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        stack.callback(first.kill)
        if not first.stdout.readline():
            pytest.skip("needs the right to make namespaces, which root has")
        self.pid = int(Path(f"/proc/{first.pid}/task/{first.pid}/children").read_text())

    def prefix(self, cwd=None):
        """What goes before a command to run it on this host."""
        return ["nsenter", f"--target={self.pid}", "--all", "env", f"--chdir={Path(cwd or '.').absolute()}"]

    def run(self, *words, cwd=None, timeout=240, **options):
        command = [*self.prefix(cwd), *map(str, words)]
        options = {"stdin": subprocess.DEVNULL, **options} if "input" not in options else options
        return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)

    def dtf(self, *words, **options):
        return self.run(*DTF, *words, **options)

    def sh(self, script, *arguments):
        done = self.run("sh", "-ec", script, "sh", *arguments, cwd="/")
        assert done.returncode == 0, done.stderr
        return done.stdout

    def serve(self, *words, port=None):
        """Start a service, which ends with the host, and wait until it listens on `port`."""
        log = self.folder / f"{self.name}-{Path(words[0]).name}.log"
        bare = ["env", "-i", "PATH=/usr/sbin:/usr/bin:/sbin:/bin"]
        self.sh('log=$1; shift; setsid "$@" >>"$log" 2>&1 &', log, *bare, *words)
        if port:
            wait_until(lambda: self.sh(f"ss -Hltn sport = {port}"))

    def shape(self, mbit=None, link="wire0"):
        """Limit what this host sends, with bursts of 2 ms or 16 kB. None lifts the limit."""
        limit = mbit and f"tbf rate {mbit}mbit burst {max(16_000, mbit * 250)} latency 100ms"
        self.sh(f"tc qdisc replace dev {link} root {limit or 'noqueue'}")

    def switch_off(self):
        """For good, and without a word to its peers. The signal reaches only the processes of its own namespace."""
        self.run("sh", "-c", "ip link set wire0 down; kill -9 -1")

    def child(self, process):
        """The command itself, of a process that was started with `prefix()`."""
        return psutil.Process(process.pid).children()[0]

    def processes(self):
        return self.sh("cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' ' '")

    @contextmanager
    def changed(self, do, undo):
        self.sh(do)
        try:
            yield
        finally:
            self.sh(undo)


@contextmanager
def hosts(*names, ipv6=False, names_resolve=True):
    """Hosts on one switch, each with an interface wire0."""
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    require("ip", "ss", "unshare", "nsenter")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="dtf-lab-")))
        switch = Host("switch", None, folder, stack)
        switch.sh("ip link add switch type bridge; ip link set switch up")
        made = []
        for number, name in enumerate(names, 1):
            host = Host(name, f"fd00:213::{number}" if ipv6 else f"10.213.0.{number}", folder, stack)
            ends = f"wire0 netns {host.pid} type veth peer name {name} netns {switch.pid}"
            subprocess.run(["ip", "link", "add", *ends.split()], check=True)
            switch.sh(f"ip link set {name} master switch up")
            address = f"{host.address}/64 nodad" if ipv6 else f"{host.address}/24"
            host.sh(f"ip address add {address} dev wire0; ip link set wire0 up")
            host.switch = switch
            made.append(host)
        for host in made if names_resolve else ():
            with host.etc_hosts.open("a") as file:
                file.writelines(f"{other.address} {other.name}\n" for other in made if other is not host)
        yield made
