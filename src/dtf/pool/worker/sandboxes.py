"""The kinds of isolation, each as a command line."""

import csv
import ctypes
import hashlib
import io
import os
import shutil
import signal
import site
import struct
import subprocess
import sys
import tarfile
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import psutil

from dtf.cluster.programs import ask, last_line
from dtf.errors import UsageError
from dtf.pool.worker import mounts
from dtf.pool.worker.mounts import Mount, SandboxSpec

_ENTRYPOINT = ("-m", "dtf.pool.worker.entrypoint")
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/cuda/bin:/usr/lib/wsl/lib"
#: Linux's numbers for Landlock and prctl.
_CREATE_RULESET, _RESTRICT_SELF = 444, 446
_NO_NEW_PRIVILEGES = 38
_SCOPE_ABSTRACT_SOCKETS = 1


@dataclass
class Sandbox:
    """A kind of isolation. A subclass builds the command line that runs `entrypoint.py` under it."""

    kind: str
    hostname: str
    memory_bytes: int | None
    #: What the lender gives every job.
    variables: dict[str, str] = field(default_factory=dict)
    image: str | None = None

    def prepare(self) -> None:
        """Set up, once, before the first job. Raises UsageError if this isolation cannot work here."""

    def command(self, spec: SandboxSpec) -> tuple[list[str], dict[str, str]]:
        """The command that starts the sandbox, and the environment in which to start it."""
        raise NotImplementedError

    def path(self, outside: Path, inside: str) -> str:
        """The path under which a job sees `outside`, when that is mounted at `inside`."""
        return inside

    def root_pid(self, spec: SandboxSpec, started: int) -> int | None:
        """The pid from which all the job's processes descend, given the pid that was `started`."""
        return started

    def kill(self, started: int) -> None:
        """End the process that was started, and with it all of the job's."""
        os.killpg(started, signal.SIGKILL)

    def remove(self, spec: SandboxSpec) -> None:
        """Clean up after a sandbox that failed or was killed."""

    def _python(self, spec: SandboxSpec) -> str:
        if spec.environment and not spec.installs:
            return f"{self.path(spec.environment, mounts.ENVIRONMENT)}/bin/python"
        return "python3" if self.image else sys.executable

    def _environment(self, spec: SandboxSpec) -> dict[str, str]:
        """The job's environment variables. They include none of the worker's own, which hold its token."""
        scratch = self.path(spec.folder / "tmp", "/tmp")
        own = {"HOME": scratch, "TMPDIR": scratch, "USER": "dtf", "LANG": "C.UTF-8", "PYTHONUNBUFFERED": "1"}
        own["PYTHONPATH"] = self.path(spec.folder / "lib", mounts.LIBRARY)
        if not self.image:
            own["PATH"] = f"{Path(self._python(spec)).parent}:{Path(sys.executable).parent}:{_PATH}"
            own["PYTHONUSERBASE"] = site.getuserbase()
        own |= {"CUDA_VISIBLE_DEVICES": ",".join(spec.gpus), "TORCH_DEVICE": "cuda" if spec.gpus else "cpu"}
        return {**own, **spec.variables, **self.variables}

    @cached_property
    def _user(self) -> str:
        """The lender's UID:GID inside the sandbox. Rootless Docker gives root's ids to whoever runs it."""
        query = ["docker", "info", "--format={{.SecurityOptions}}"]
        is_rootless = self.kind == "docker" and "rootless" in ask(query, timeout_s=30).stdout
        return "0:0" if is_rootless else f"{os.getuid()}:{os.getgid()}"

    @property
    def _shm_bytes(self) -> int:
        return (self.memory_bytes or int(psutil.virtual_memory().total)) // 2


class Bare(Sandbox):
    """No isolation: the job runs as the lender. Links stand in for mounts, and a subreaper ends its processes."""

    def command(self, spec: SandboxSpec) -> tuple[list[str], dict[str, str]]:
        links = {spec.folder / "job" / at: path for path, at, _ in spec.data}
        links[spec.folder / "lib/dtf"] = mounts.PACKAGE
        for link, source in links.items():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(source)
        libraries = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
        subreaper = [sys.executable, "-m", "dtf.pool.worker.subreaper"]
        return [*subreaper, self._python(spec), *_ENTRYPOINT], {**libraries, **self._environment(spec)}

    def kill(self, started: int) -> None:
        os.kill(started, signal.SIGTERM)  # The subreaper must live to end the rest.

    def path(self, outside: Path, inside: str) -> str:
        return str(outside)


class Bubblewrap(Sandbox):
    """Isolation in Linux namespaces, through `bwrap`."""

    def prepare(self) -> None:
        if not shutil.which("bwrap"):
            raise UsageError("bwrap is not installed")

    @cached_property
    def _help(self) -> str:
        return ask(["bwrap", "--help"]).stdout

    def command(self, spec: SandboxSpec) -> tuple[list[str], dict[str, str]]:
        if spec.has_network:
            shut_abstract_sockets()
        words = [str(shutil.which("bwrap")), "--unshare-all", "--unshare-user", "--cap-drop", "ALL"]
        words += ["--die-with-parent", "--new-session", "--hostname", self.hostname]
        if "--disable-userns" in self._help:
            words.append("--disable-userns")
        if spec.has_network:
            words.append("--share-net")
        words += ["--proc", "/proc", "--dev", "/dev", "--ro-bind", "/sys", "/sys"]
        if "--size" in self._help:
            words += ["--size", str(self._shm_bytes)]
        words += ["--tmpfs", "/dev/shm"]
        for root, target in mounts.root_links().items():
            words += ["--symlink", target, root]
        for mount in mounts.own_mounts(spec, self.hostname, self._user, mounts.system_mounts()):
            words += ["--bind" if mount.is_writable else "--ro-bind", str(mount.source), mount.target]
        if spec.has_network:
            words += ["--ro-bind-try", "/etc/resolv.conf", "/etc/resolv.conf"]
        for node in mounts.gpu_nodes(spec.gpus):
            words += ["--dev-bind", str(node), str(node)]
        words += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/"]
        return [*words, "--", self._python(spec), *_ENTRYPOINT], self._environment(spec)


class Container(Sandbox):
    """Isolation through podman or docker. With no image named, bubblewrap's mounts go into an empty image."""

    def prepare(self) -> None:
        if not shutil.which(self.kind):
            raise UsageError(f"{self.kind} is not installed")
        if ask([self.kind, "image", "inspect", self._image], timeout_s=30).returncode == 0:
            return
        if self.image:
            raise UsageError(f"{self.kind} has no image {self.image}, or does not run. Pull or build it first")
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for root, target in mounts.root_links().items():
                link = tarfile.TarInfo(root[1:])
                link.type, link.linkname = tarfile.SYMTYPE, target
                tar.addfile(link)
        made = subprocess.run([self.kind, "import", "-", self._image], input=archive.getvalue(), capture_output=True)
        if made.returncode:
            raise UsageError(last_line(made.stderr.decode(errors="replace")))

    @property
    def _image(self) -> str:
        return self.image or f"localhost/dtf-empty:{hashlib.sha256(repr(mounts.root_links()).encode()).hexdigest()[:8]}"

    def command(self, spec: SandboxSpec) -> tuple[list[str], dict[str, str]]:
        is_podman = self.kind == "podman"
        words = [self.kind, "run", "--rm", "--interactive", "--pull=never", f"--name={_name(spec)}", "--read-only"]
        words += ["--cap-drop=ALL", "--security-opt=no-new-privileges", "--log-driver=none", "--workdir=/"]
        words += [f"--hostname={self.hostname}", f"--network={'host' if spec.has_network else 'none'}"]
        words += [f"--user={self._user}", f"--shm-size={self._shm_bytes}"]
        if self.memory_bytes:
            words.append(f"--memory={self.memory_bytes}")
        if is_podman:  # Relabelling the system's own files for SELinux would harm the machine.
            words += ["--http-proxy=false", "--read-only-tmpfs=false", "--security-opt=label=disable", "--no-hosts"]
            if os.getuid() != 0:
                words.append("--userns=keep-id")
        for mount in mounts.own_mounts(spec, self.hostname, self._user, [] if self.image else mounts.system_mounts()):
            words.append(f"--mount={_mount(mount)}")
        if not self.image:  # The driver's libraries have come with /usr.
            words += [f"--device={node}" for node in mounts.gpu_nodes(spec.gpus)]
        elif is_podman:
            words += [f"--device=nvidia.com/gpu={uuid}" for uuid in spec.gpus]
        elif spec.gpus:
            words.append(f'--gpus="device={",".join(spec.gpus)}"')
        words += [f"--env={name}={value}" for name, value in self._environment(spec).items()]
        # The shell stays, as the first process, to collect orphans.
        words += ["--entrypoint=/bin/sh", self._image, "-c", '"$@"; exit', "sh", self._python(spec), *_ENTRYPOINT]
        return words, {name: value for name, value in os.environ.items() if not name.startswith("DTF_")}

    def root_pid(self, spec: SandboxSpec, started: int) -> int | None:
        found = ask([self.kind, "inspect", "--format={{.State.Pid}}", _name(spec)], timeout_s=10).stdout.strip()
        return int(found) or None if found.isdecimal() else None

    def remove(self, spec: SandboxSpec) -> None:
        flags = ["--force", "--time=0"] if self.kind == "podman" else ["--force"]
        ask([self.kind, "rm", *flags, _name(spec)], timeout_s=30)


def shut_abstract_sockets() -> bool:
    """Use Landlock to keep a job that shares the lender's network from abstract Unix sockets, such as X11's.

    This holds for good, for this thread and all that it starts. Returns False before Linux 6.12, or without Landlock.
    """
    libc, rules = ctypes.CDLL(None), struct.pack("QQQ", 0, 0, _SCOPE_ABSTRACT_SOCKETS)
    if (ruleset := libc.syscall(_CREATE_RULESET, rules, ctypes.c_size_t(len(rules)), 0)) < 0:
        return False
    try:
        zero = ctypes.c_ulong(0)
        failed = libc.prctl(_NO_NEW_PRIVILEGES, ctypes.c_ulong(1), zero, zero, zero)
        return not failed and not libc.syscall(_RESTRICT_SELF, ruleset, 0)
    finally:
        libc.close(ruleset)


def _name(spec: SandboxSpec) -> str:
    return f"dtf-{hashlib.sha256(bytes(spec.folder)).hexdigest()[:16]}"


def _mount(mount: Mount) -> str:
    """The value of `--mount`. Both engines read it as a line of CSV, and a data set's name may hold commas."""
    fields = ["type=bind", f"source={mount.source}", f"target={mount.target}"]
    if not mount.is_writable:
        fields.append("readonly")
    csv.writer(line := io.StringIO()).writerow(fields)
    return line.getvalue().removesuffix("\r\n")


KINDS = {"bubblewrap": Bubblewrap, "podman": Container, "docker": Container, "none": Bare}
