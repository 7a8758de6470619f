"""Hosts as people and schedulers write them: Slurm's lists, host files and `--hosts`."""

import ipaddress
import itertools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from dtf.errors import UsageError
from dtf.textfiles import decode

MOST_HOSTS = 1_000_000

# A name never starts with a dash, so no launcher can take it for an option.
_NAME = re.compile(r"(?:\w[\w.-]*@)?\w[\w.-]*", re.ASCII)
_ENTRY = re.compile(r"(?:\[[^\[\]]*\]|[^\s,])+")
_RANGES = re.compile(r"\[([^\[\]]*)\]")
_LINE = re.compile(r"(\S+)(?:\s+(?:slots|cpu|count)\s*=\s*(\d+))?(?:\s+max[_-]slots\s*=\s*\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Host:
    """A machine that a job may use."""

    name: str
    #: The ranks that the user wrote beside its name.
    slots: int | None = None
    #: Its GPUs, where a scheduler tells them.
    gpus: int | None = None
    #: The processes that a scheduler expects on it. They count only where it has no GPU.
    tasks: int | None = None


def expand(nodelist: str) -> list[str]:
    """The names in a list such as `a,b[001,003],r[1-2]n[01-02]`, in order and with their zeros."""
    names: list[str] = []
    for entry in _ENTRY.findall(nodelist):
        pieces = _RANGES.split(entry)
        if any(bracket in text for text in pieces[::2] for bracket in "[]"):
            raise UsageError(f"The host list {nodelist!r} has a bracket that is not closed. Write it as n[1-4].")
        choices = [_numbers(piece, nodelist) if index % 2 else [piece] for index, piece in enumerate(pieces)]
        _check_size(len(names) + math.prod(map(len, choices)), nodelist)
        names += map("".join, itertools.product(*choices))
    return names


def _numbers(ranges: str, nodelist: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        match = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", part, re.ASCII)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise UsageError(f"The host list {nodelist!r} has the range {part!r}. Write it as n[1-4,7].")
        span = range(int(match[1]), int(match[2] or match[1]) + 1)
        _check_size(len(numbers) + len(span), nodelist)
        numbers += (str(number).zfill(len(match[1])) for number in span)
    return numbers


def _check_size(count: int, nodelist: str) -> None:
    if count > MOST_HOSTS:
        raise UsageError(f"The host list {nodelist!r} has more than {MOST_HOSTS:,} names. Check its ranges.")


def expand_counts(text: str) -> list[int]:
    """Slurm's counts for each node: `2(x3),1` is 2, 2, 2, 1."""
    counts: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"(\d+)(?:\(x(\d{1,6})\))?", part.strip())
        if not match:
            raise UsageError(f"Slurm's count of tasks, {text!r}, is not of the form 2(x3),1. Unset the variable.")
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


def parse_hosts(text: str) -> list[Host]:
    """The value of `--hosts`, such as `a,b:4,n[1-2]`."""
    hosts = _merge(host for entry in _ENTRY.findall(text) for host in _hosts_in(entry, None))
    if not hosts:
        raise UsageError("--hosts names no host. Write it as a,b or a:4,b:2 or n[1-4].")
    return hosts


def read_hostfile(path: Path) -> list[Host]:
    """One host a line, as `host`, `host slots=4` or `host:4`."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"The host file {path} cannot be read: {error.strerror}. Check its path.") from None
    found: list[Host] = []
    for number, line in enumerate(decode(data, "replace").splitlines(), 1):
        if not (text := line.partition("#")[0].strip()):
            continue
        try:
            if not (match := _LINE.fullmatch(text)):
                raise UsageError(f"{text[:80]!r} is not a host. Write `host`, `host slots=4` or `host:4`.")
            found += (host for entry in _ENTRY.findall(match[1]) or [text] for host in _hosts_in(entry, match[2]))
        except UsageError as error:
            raise UsageError(f"{path}, line {number}: {error}") from None
    if not found:
        raise UsageError(f"The host file {path} names no host. Write one on each line.")
    return _merge(found)


def _hosts_in(entry: str, slots: str | None) -> list[Host]:
    name, colon, count = entry.rpartition(":")
    if colon and slots is None and count.isdecimal() and not _is_ipv6(entry):
        entry, slots = name, count
    if _is_ipv6(entry):
        names = [entry.strip("[]")]
    else:
        names = expand(entry) if "[" in entry else [entry]
        if not all(map(_NAME.fullmatch, names)):
            raise UsageError(f"{entry[:80]!r} is not a host. Write `host`, or `host:4` for four ranks.")
    if slots is not None and int(slots) < 1:
        raise UsageError(f"{entry} has 0 slots. Give it at least one, or leave it out.")
    return [Host(name, None if slots is None else int(slots)) for name in names]


def _is_ipv6(text: str) -> bool:
    try:
        return ":" in text and bool(ipaddress.IPv6Address(text.removeprefix("[").removesuffix("]")))
    except ValueError:
        return False


def _merge(entries: Iterable[Host]) -> list[Host]:
    """Each host once, in order. Its slots add up, and bare repeats are tasks, as in PBS's node file."""
    groups: dict[str, list[Host]] = {}
    for entry in entries:
        groups.setdefault(entry.name, []).append(entry)
    return [
        Host(name, sum(entry.slots or 0 for entry in group) or None, tasks=len(group) if len(group) > 1 else None)
        for name, group in groups.items()
    ]


def short_name(name: str) -> str:
    """A host's name without user and domain, for comparing two spellings. An address stays whole."""
    name = name.rpartition("@")[2].lower()
    return name if name.replace(".", "").isdecimal() else name.partition(".")[0]


def list_some(items: Iterable[object], most: int = 8) -> str:
    """The first few items as text for a message, such as `a, b, c and 5 more`."""
    texts = [str(item) for item in items]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")
