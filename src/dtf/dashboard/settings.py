"""A run's record as the pages show it: one flat list of settings."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from dtf.dashboard.protocol import Setting
from dtf.record.masking import mask_command
from dtf.record.settings import plain

_MOST_SETTINGS, _LONGEST_TEXT, _LONGEST_COMMAND = 300, 300, 1000
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})?(\.[0-9]+)?(?<=[0-9])([eE][-+]?[0-9]{1,2})?")


def settings_in(setup: Mapping[str, Any]) -> dict[str, Setting]:
    """The config, the command's options that it does not repeat, dtf's settings, the commit and the versions."""
    config, arguments, own, git, versions = (
        part if isinstance(part := setup.get(name), dict) else {}
        for name in ("config", "arguments", "settings", "git", "versions")
    )
    commit = f"{git['commit']!s:.10}{' with changes' if git.get('is_dirty') else ''}" if "commit" in git else None
    found = dict(_flatten(config))
    for name, value in _flatten(arguments):
        if name.lstrip("-").replace("-", "_") not in found:
            found.setdefault(name, _as_number(value))
    for name, value in _flatten({**own, **({"commit": commit} if commit else {}), "versions": versions}):
        found.setdefault(name, value)
    return dict(islice(found.items(), _MOST_SETTINGS))


def settings_of_trial(params: Mapping[str, Any]) -> dict[str, Setting]:
    """A trial's parameters, masked. They come from a command line, so numbers may be text."""
    return {name: _as_number(value) for name, value in _flatten(plain(params))}


def command_text(words: Any) -> str | None:
    """A command as one masked line, or None if `words` is not one."""
    if not isinstance(words, list) or not words:
        return None
    beginning = "\0".join(map(str, words))[: 2 * _LONGEST_COMMAND].split("\0")
    return _printable(shlex.join(mask_command(beginning)), _LONGEST_COMMAND)


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Setting]]:
    for key, value in values.items():
        name = _printable(f"{prefix}{key}")
        if isinstance(value, dict):
            yield from _flatten(value, f"{name}.")
        elif value is None or (isinstance(value, int | float) and abs(value) < 1 << 53):  # JavaScript's limit.
            yield name, value
        else:
            yield name, _printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _printable(text: str, longest: int = _LONGEST_TEXT) -> str:
    return (text if len(text) <= longest else f"{text[:longest]}…").encode(errors="replace").decode()


def _as_number(value: Setting) -> Setting:
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        return int(value) if value.lstrip("-").isdecimal() else float(value)
    return value
