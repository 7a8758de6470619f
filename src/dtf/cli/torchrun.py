"""torchrun's flags, and what they mean to dtf."""

import re

from dtf.cli.common import option, options
from dtf.errors import UsageError

#: Flags that tune torchrun's own agent. They are accepted, so that its command lines run unchanged.
WITHOUT_EFFECT = (
    "monitor-interval",
    "start-method",
    "event-log-handler",
    "logs-specs",
    "signals-to-handle",
    "duplicate-stdout-filters",
    "duplicate-stderr-filters",
)
_STREAMS = {"0": (), "1": ("stdout",), "2": ("stderr",), "3": ("stdout", "stderr")}
#: More than any host has. A host's own number is known only when the job starts there.
_LOCAL_RANKS = range(512)

rendezvous_options = options(
    *(option(f"--rdzv-{name}", env="PET", hidden=True) for name in ("endpoint", "id", "backend", "conf")),
    option("--standalone", env="PET", is_flag=True, hidden=True),
)
unlisted_options = options(
    *(option(f"--{name}", hidden=True) for name in ("role", "local-ranks-filter", "numa-binding", *WITHOUT_EFFECT)),
    *(option(f"--{name}", is_flag=True, hidden=True) for name in ("run-path", "virtual-local-rank")),
    option("-r", "--redirects", hidden=True),
    option("-t", "--tee", hidden=True),
)


def parse_nodes(text: str | None) -> tuple[int | None, int | None]:
    """The fewest machines, if a range is given, and the most."""
    if text is None:
        return None, None
    match = re.fullmatch(r"(?:([1-9]\d*):)?([1-9]\d*)", text)
    if not match or int(match[1] or 0) > int(match[2]):
        raise UsageError(f"--nnodes takes a number of machines, such as 4, or MIN:MAX, such as 2:4, not {text!r}.")
    return int(match[1] or 0) or None, int(match[2])


def parse_endpoint(text: str) -> tuple[str, int | None]:
    """The host in --rdzv-endpoint, and its port if it names one."""
    match = re.fullmatch(r"(?:\[([^\]]+)\]|([^:\s]+))(?::(\d{1,5}))?", text.strip())
    if not match or int(match[3] or 0) > 65535:
        raise UsageError(f"--rdzv-endpoint takes HOST, HOST:PORT or [IPV6]:PORT, not {text!r}.")
    return match[1] or match[2], int(match[3] or 0) or None


def parse_join_timeout(conf: str) -> float | None:
    """The seconds of `join_timeout` or `timeout` in --rdzv-conf."""
    match = re.search(r"(?:^|[,;])\s*(?:join_)?timeout\s*=\s*(\d+)", conf)
    return float(match[1]) if match else None


def hidden_streams(redirects: str | None, tee: str | None, only: str | None) -> dict[str, list[int]]:
    """For each stream, the local ranks that -r, -t and --local-ranks-filter keep off the terminal."""
    hidden = _parse_streams("--redirects", redirects) - _parse_streams("--tee", tee)
    if only:
        if not re.fullmatch(r"\d+(,\d+)*", only):
            raise UsageError(f"--local-ranks-filter takes ranks such as 0,1, not {only!r}.")
        others = set(_LOCAL_RANKS) - {int(rank) for rank in only.split(",")}
        hidden |= {(rank, stream) for rank in others for stream in _STREAMS["3"]}
    return {name: [rank for rank, stream in hidden if stream == name] for name in _STREAMS["3"]}


def _parse_streams(flag: str, text: str | None) -> set[tuple[int, str]]:
    if not text or text in _STREAMS:
        return {(rank, stream) for rank in _LOCAL_RANKS for stream in _STREAMS[text or "0"]}
    if not re.fullmatch(r"\d+:[0-3](,\d+:[0-3])*", text):
        raise UsageError(f"{flag} takes 0 to 3, or a value for each local rank such as 0:1,1:3, not {text!r}.")
    pairs = (pair.split(":") for pair in text.split(","))
    return {(int(rank), stream) for rank, value in pairs for stream in _STREAMS[value]}
