"""The kinds of isolation, each as a command line."""

import csv
import hashlib
import io
import os
import shutil
import site
import subprocess
import sys
import tarfile
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import psutil

from dtf.cluster.programs import ask, last_line
from dtf.errors import UsageError
from dtf.pool.worker import view
from dtf.pool.worker.landlock import shut_abstract_sockets
from dtf.pool.worker.view import Mount, SandboxSpec

_INSIDE = ("-m", "dtf.pool.worker.inside")
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/cuda/bin:/usr/lib/wsl/lib"


@dataclass
class Sandbox:
    kind: str
    hostname: str
    memory_bytes: int | None
    #: What the lender gives every job.
    variables: dict[str, str] = field(default_factory=dict)
    image: str | None = None

    def prepare(self) -> None:
        """Once, before the first job. Raises UsageError if it cannot work here."""

    def command(self, spec: SandboxSpec) -> tuple[list[str], dict[str, str]]:
        """With the environment in which to start it."""
        raise NotImplementedError

    def path(self, outside: Path, inside: str) -> str:
        """What a job calls something that is mounted."""
        return inside

    def root_pid(self, spec: SandboxSpec, started: int) -> int | None:
        """The process from which all of the job's descend."""
        return started

    def remove(self, spec: SandboxSpec) -> None:
        """After the process that was started has ended, or has been killed."""

    def _python(self, spec: SandboxSpec) -> str:
        if spec.environment and not spec.installs:
            return f"{self.path(spec.environment, view.ENVIRONMENT)}/bin/python"
        return "python3" if self.image else sys.executable

    def _environment(self, spec: SandboxSpec) -> dict[str, str]:
        """Nothing of the worker's own, which holds its token."""
        scratch = self.path(spec.folder / "tmp", "/tmp")
        own = {"HOME": scratch, "TMPDIR": scratch, "USER": "dtf", "LANG": "C.UTF-8", "PYTHONUNBUFFERED": "1"}
        own["PYTHONPATH"] = self.path(spec.folder / "lib", view.LIBRARY)
        if not self.image:
            own["PATH"] = f"{Path(self._python(spec)).parent}:{Path(sys.executable).parent}:{_PATH}"
            own["PYTHONUSERBASE"] = site.getuserbase()
        own |= {"CUDA_VISIBLE_DEVICES": ",".join(spec.gpus), "TORCH_DEVICE": "cuda" if spec.gpus else "cpu"}
        return {**own, **spec.variables, **self.variables}

    @cached_property
    def _user(self) -> str:
        """The lender, by the ids inside. Rootless Docker gives those of root to whoever runs it."""
        query = ["docker", "info", "--format={{.SecurityOptions}}"]
        is_rootless = self.kind == "docker" and "rootless" in ask(query, timeout_s=30).stdout
        return "0:0" if is_rootless else f"{os.getuid()}:{os.getgid()}"

    @property
    def _shm_bytes(self) -> int:
        return (self.memory_bytes or int(psutil.virtual_memory().total)) // 2


class Bare(Sandbox):
    def command(self, spec: SandboxSpec) -> tuple[list[str], dict[str, str]]:
        links = {spec.folder / "lib/dtf": view.PACKAGE} | {spec.folder / "job" / at: it for it, at, _ in spec.data}
        for link, source in links.items():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(source)
        libraries = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
        return [self._python(spec), *_INSIDE], {**libraries, **self._environment(spec)}

    def path(self, outside: Path, inside: str) -> str:
        return str(outside)


class Bubblewrap(Sandbox):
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
        words += ["--disable-userns"] * ("--disable-userns" in self._help) + ["--share-net"] * spec.has_network
        words += ["--proc", "/proc", "--dev", "/dev", "--ro-bind", "/sys", "/sys"]
        words += ["--size", str(self._shm_bytes)] * ("--size" in self._help) + ["--tmpfs", "/dev/shm"]
        for root, target in view.root_links().items():
            words += ["--symlink", target, root]
        for mount in view.own_mounts(spec, self.hostname, self._user, view.system_mounts()):
            words += ["--bind" if mount.is_writable else "--ro-bind", str(mount.source), mount.target]
        words += ["--ro-bind-try", "/etc/resolv.conf", "/etc/resolv.conf"] * spec.has_network
        for node in view.gpu_nodes(spec.gpus):
            words += ["--dev-bind", str(node), str(node)]
        words += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/"]
        return [*words, "--", self._python(spec), *_INSIDE], self._environment(spec)


class Container(Sandbox):
    """With no image named, an empty one, into which the same things are mounted as under bubblewrap."""

    def prepare(self) -> None:
        if not shutil.which(self.kind):
            raise UsageError(f"{self.kind} is not installed")
        if ask([self.kind, "image", "inspect", self._image], timeout_s=30).returncode == 0:
            return
        if self.image:
            raise UsageError(f"{self.kind} has no image {self.image}, or does not run. Pull or build it first")
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for root, target in view.root_links().items():
                link = tarfile.TarInfo(root[1:])
                link.type, link.linkname = tarfile.SYMTYPE, target
                tar.addfile(link)
        made = subprocess.run([self.kind, "import", "-", self._image], input=archive.getvalue(), capture_output=True)
        if made.returncode:
            raise UsageError(last_line(made.stderr.decode(errors="replace")))

    @property
    def _image(self) -> str:
        return self.image or f"localhost/dtf-empty:{hashlib.sha256(repr(view.root_links()).encode()).hexdigest()[:8]}"

    def command(self, spec: SandboxSpec) -> tuple[list[str], dict[str, str]]:
        is_podman = self.kind == "podman"
        words = [self.kind, "run", "--rm", "--interactive", "--pull=never", f"--name={_name(spec)}", "--read-only"]
        words += ["--cap-drop=ALL", "--security-opt=no-new-privileges", "--log-driver=none", "--workdir=/"]
        words += [f"--hostname={self.hostname}"]
        if not spec.installs:  # For that, the engine's own network will do.
            words.append(f"--network={'host' if spec.has_network else 'none'}")
        words += [f"--user={self._user}", f"--shm-size={self._shm_bytes}"]
        words += [f"--memory={self.memory_bytes}"] * bool(self.memory_bytes)
        if is_podman:  # Relabelling the system's own files for SELinux would harm the machine.
            words += ["--http-proxy=false", "--read-only-tmpfs=false", "--security-opt=label=disable", "--no-hosts"]
            words += ["--userns=keep-id"] * (os.getuid() != 0)
        for mount in view.own_mounts(spec, self.hostname, self._user, [] if self.image else view.system_mounts()):
            words.append(f"--mount={_mount(mount)}")
        if not self.image:  # The driver's libraries have come with /usr.
            words += [f"--device={node}" for node in view.gpu_nodes(spec.gpus)]
        elif is_podman:
            words += [f"--device=nvidia.com/gpu={uuid}" for uuid in spec.gpus]
        elif spec.gpus:
            words.append(f'--gpus="device={",".join(spec.gpus)}"')
        words += [f"--env={name}={value}" for name, value in self._environment(spec).items()]
        # The shell stays, as the first process, to collect orphans.
        words += ["--entrypoint=/bin/sh", self._image, "-c", '"$@"; exit', "sh", self._python(spec), *_INSIDE]
        return words, {name: value for name, value in os.environ.items() if not name.startswith("DTF_")}

    def root_pid(self, spec: SandboxSpec, started: int) -> int | None:
        found = ask([self.kind, "inspect", "--format={{.State.Pid}}", _name(spec)], timeout_s=10).stdout.strip()
        return int(found) or None if found.isdecimal() else None

    def remove(self, spec: SandboxSpec) -> None:
        ask([self.kind, "rm", "--force", *["--time=0"] * (self.kind == "podman"), _name(spec)], timeout_s=30)


def _name(spec: SandboxSpec) -> str:
    return f"dtf-{hashlib.sha256(bytes(spec.folder)).hexdigest()[:16]}"


def _mount(mount: Mount) -> str:
    """Both engines read it as a line of CSV, and a data set's name may hold commas."""
    fields = ["type=bind", f"source={mount.source}", f"target={mount.target}", *["readonly"] * (not mount.is_writable)]
    csv.writer(line := io.StringIO()).writerow(fields)
    return line.getvalue().removesuffix("\r\n")


KINDS = {"bubblewrap": Bubblewrap, "podman": Container, "docker": Container, "none": Bare}
