"""torchrun's flags, and what they mean to dtf."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from dtf.errors import UsageError

Command = TypeVar("Command", bound=Callable[..., Any])

#: Flags that tune torchrun's own agent. They are accepted, so that its command lines run unchanged.
WITHOUT_EFFECT = (
    "monitor-interval",
    "start-method",
    "event-log-handler",
    "logs-specs",
    "numa-binding",
    "signals-to-handle",
    "duplicate-stdout-filters",
    "duplicate-stderr-filters",
)
_STREAMS = {"0": (), "1": ("stdout",), "2": ("stderr",), "3": ("stdout", "stderr")}


def option(*names: str, **settings: Any) -> Callable[[Command], Command]:
    """An option under its own spelling and, unlisted, with underscores for its dashes."""

    class BothSpellings(click.Option):
        def add_to_parser(self, parser: Any, ctx: click.Context) -> None:
            listed = self.opts
            self.opts = [
                *listed,
                *(f"--{name[2:].replace('-', '_')}" for name in listed if name.startswith("--")),
            ]
            super().add_to_parser(parser, ctx)
            self.opts = listed

    return click.option(*names, cls=BothSpellings, **settings)


def unlisted_options(command: Command) -> Command:
    for names in (
        ["--rdzv-backend"],
        ["--rdzv-conf"],
        ["--role"],
        ["--local-ranks-filter"],
        ["-r", "--redirects"],
    ):
        command = option(*names, hidden=True)(command)
    command = option("-t", "--tee", hidden=True)(command)
    for name in WITHOUT_EFFECT:
        command = option(f"--{name}", hidden=True)(command)
    for name in ("standalone", "run-path", "virtual-local-rank"):
        command = option(f"--{name}", is_flag=True, hidden=True)(command)
    return command


def parse_nodes(text: str) -> int:
    match = re.fullmatch(r"([1-9]\d*)(?::([1-9]\d*))?", text)
    if not match:
        raise UsageError(f"--nnodes takes a number of machines, such as 4, not {text!r}.")
    if match[2] not in (None, match[1]):
        raise UsageError(f"--nnodes {text} asks for a job that changes size, which dtf cannot run. Give one number.")
    return int(match[1])


def parse_endpoint(text: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"(?:\[([^\]]+)\]|([^:\s]+))(?::(\d{1,5}))?", text.strip())
    if not match or int(match[3] or 0) > 65535:
        raise UsageError(f"--rdzv-endpoint takes HOST, HOST:PORT or [IPV6]:PORT, not {text!r}.")
    return match[1] or match[2], int(match[3] or 0) or None


def parse_join_timeout(conf: str) -> float | None:
    match = re.search(r"(?:^|[,;])\s*(?:join_)?timeout\s*=\s*(\d+)", conf)
    return float(match[1]) if match else None


def hidden_streams(ranks: int, redirects: str | None, tee: str | None, only: str | None) -> frozenset[tuple[int, str]]:
    """The (local rank, stream) pairs that -r, -t and --local-ranks-filter keep off the terminal."""
    hidden = _parse_streams("--redirects", redirects, ranks) - _parse_streams("--tee", tee, ranks)
    if only:
        if not re.fullmatch(r"\d+(,\d+)*", only):
            raise UsageError(f"--local-ranks-filter takes ranks such as 0,1, not {only!r}.")
        others = set(range(ranks)) - {int(rank) for rank in only.split(",")}
        hidden |= {(rank, stream) for rank in others for stream in _STREAMS["3"]}
    return frozenset(hidden)


def _parse_streams(flag: str, text: str | None, ranks: int) -> set[tuple[int, str]]:
    if not text or text in _STREAMS:
        return {(rank, stream) for rank in range(ranks) for stream in _STREAMS[text or "0"]}
    if not re.fullmatch(r"\d+:[0-3](,\d+:[0-3])*", text):
        raise UsageError(f"{flag} takes 0 to 3, or a value for each local rank such as 0:1,1:3, not {text!r}.")
    pairs = (pair.split(":") for pair in text.split(","))
    return {(int(rank), stream) for rank, value in pairs for stream in _STREAMS[value]}
