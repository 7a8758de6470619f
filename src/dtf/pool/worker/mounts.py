"""What a job sees of the lender's machine. All kinds of sandbox are built from these lists."""

import re
import site
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import dtf
from dtf.pool.protocol.base import JOB_DIRECTORY

ENVIRONMENT, LIBRARY = "/dtf/.env", "/dtf/.lib"
PACKAGE = Path(dtf.__file__).resolve().parent

#: These may be links into /usr.
ROOTS = ("/bin", "/sbin", "/lib", "/lib32", "/lib64")
_SYSTEM = (
    *("/usr", "/etc/alternatives", "/etc/ld.so.cache", "/etc/localtime", "/etc/nsswitch.conf", "/etc/os-release"),
    *("/etc/ssl/certs", "/etc/ssl/cert.pem", "/etc/ca-certificates", "/etc/pki/tls/certs", "/etc/pki/ca-trust"),
)
#: The parts to mount of a Python's prefix, which may also be a home or a project.
_OF_PYTHON = ("bin", "lib", "lib64", "include", "ssl", "pyvenv.cfg")
_RESERVED = ("/usr", "/etc", "/proc", "/sys", "/dev", "/run", *ROOTS, ENVIRONMENT, LIBRARY)


@dataclass(frozen=True)
class Mount:
    """A file or folder of the lender's machine, and the path at which a job sees it."""

    source: Path
    target: str
    is_writable: bool = False


@dataclass(frozen=True)
class SandboxSpec:
    """What one sandbox is given. Its `folder` holds job/ and tmp/, which alone can be written."""

    folder: Path
    has_network: bool = False
    #: The UUIDs of its GPUs.
    gpus: Sequence[str] = ()
    #: A virtual environment, to run in or, if `installs`, to fill.
    environment: Path | None = None
    installs: bool = False
    #: Each file or folder with its path in job/, and further absolute ones less their first slash.
    data: Sequence[tuple[Path, str, Sequence[str]]] = ()
    variables: Mapping[str, str] = field(default_factory=dict)


def own_mounts(spec: SandboxSpec, hostname: str, user: str, system: Sequence[Mount]) -> list[Mount]:
    """The `system` mounts and those of this sandbox, outermost first. It also writes the sandbox's /etc files."""
    (etc := spec.folder / "etc").mkdir(exist_ok=True)
    (etc / "hosts").write_text(f"127.0.0.1 localhost {hostname}\n::ffff:127.0.0.1 localhost\n")
    (etc / "passwd").write_text(f"dtf:x:{user}::/tmp:/bin/sh\n")
    mounts = [*system, Mount(PACKAGE, f"{LIBRARY}/dtf"), Mount(spec.folder / "job", JOB_DIRECTORY, True)]
    mounts += [Mount(path, f"/etc/{path.name}") for path in etc.iterdir()]
    if spec.environment:
        mounts.append(Mount(spec.environment, ENVIRONMENT, spec.installs))
    for source, path, aliases in spec.data:
        (spec.folder / "job" / path).parent.mkdir(parents=True, exist_ok=True)  # Docker would make it root's.
        mounts.append(Mount(source, f"{JOB_DIRECTORY}/{path}"))
        for at in (PurePosixPath("/", alias) for alias in aliases if alias != "tmp"):
            taken = map(PurePosixPath, (*_RESERVED, *(mount.target for mount in mounts)))
            if not any(at.is_relative_to(other) or other.is_relative_to(at) for other in taken):
                mounts.append(Mount(source, str(at)))
    mounts.append(Mount(spec.folder / "tmp", "/tmp", True))
    return sorted(mounts, key=lambda mount: mount.target.count("/"))


def system_mounts() -> list[Mount]:
    """The system's programs and libraries, and the worker's own Python with its packages."""
    pythons = Path(getattr(sys, "_base_executable", sys.executable)), Path(sys.executable).resolve()
    prefixes = [Path(sys.prefix), Path(sys.base_prefix), *(python.parent.parent for python in pythons)]
    paths = {Path(prefix, part) for prefix in prefixes for part in _OF_PYTHON}
    paths |= {Path(name) for name in (*_SYSTEM, *ROOTS, *site.getsitepackages())}
    # `uv run --with` lays its environment over others.
    paths |= {path for entry in sys.path if (path := Path(entry)).is_absolute() and path.name == "site-packages"}
    paths |= {Path(site.getusersitepackages())} if site.ENABLE_USER_SITE else set()
    links = root_links()
    paths = {path for path in paths if path.exists() and not any(path.is_relative_to(root) for root in links)}
    return [Mount(path.resolve(), str(path)) for path in sorted(paths) if not paths.intersection(path.parents)]


def root_links() -> dict[str, str]:
    """The folders such as /bin that are symbolic links on this machine, with their targets."""
    return {root: str(Path(root).readlink()) for root in ROOTS if Path(root).is_symlink()}


def gpu_nodes(uuids: Sequence[str]) -> list[Path]:
    """The device files of those GPUs alone. WSL2 has one for all."""
    names = ["dxg", "nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"] if uuids else []
    for path in Path("/proc/driver/nvidia/gpus").glob("*/information"):
        facts = dict(re.findall(r"(?m)^([^:\n]+):\s*(\S+)", path.read_text()))
        if facts.get("GPU UUID") in uuids:
            names.append(f"nvidia{facts.get('Device Minor')}")
    return [Path("/dev", name) for name in names if Path("/dev", name).exists()]
