"""How much memory this process may still take."""

from contextlib import suppress
from pathlib import Path

import psutil


def free_memory(groups: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> int:
    """The machine's available bytes, within the limits of this process's control groups."""
    free = [int(psutil.virtual_memory().available)]
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, limit = (groups / "memory", "memory.limit_in_bytes") if controllers else (groups, "memory.max")
        for inner in (Path(path), *Path(path).parents):
            with suppress(OSError, ValueError, KeyError):
                folder = root / inner.relative_to("/")
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                held = ("total_rss", "total_shmem") if controllers else ("anon", "shmem")  # The file cache gives way.
                free.append(int((folder / limit).read_text()) - sum(int(counts[name]) for name in held))
    return min(free)
