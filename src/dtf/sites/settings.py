"""Settings in layers: a site's profile, the user's config file, and `[tool.dtf]` in the project's pyproject.toml."""

import datetime
import difflib
import os
import re
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dtf.errors import UsageError
from dtf.textfiles import decode

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_TEXT, _TEXTS, _COUNT = "a string", "a list of strings", "a whole number"
_KINDS = {
    **dict.fromkeys(("site", "hosts", "scheduler", "queue", "qos", "account", "time", "setup"), _TEXT),
    **dict.fromkeys(("modules", "directives", "qos_queues"), _TEXTS),
    **dict.fromkeys(("gpus", "cpus"), _COUNT),
    "mpi": "true or false",
}


@dataclass(frozen=True)
class Settings:
    """What `dtf submit` and `dtf launch` need to know about a site and the user's account there."""

    site: str | None = None
    #: A regular expression for the site's host names.
    hosts: str | None = None
    scheduler: str | None = None
    queue: str | None = None
    qos: str | None = None
    #: The queues that are, to Slurm, a quality of service and not a partition.
    qos_queues: list[str] = field(default_factory=list)
    account: str | None = None
    time: str | None = None
    #: For each node.
    gpus: int | None = None
    #: For each rank.
    cpus: int | None = None
    #: Lines for bash.
    setup: str = ""
    modules: list[str] = field(default_factory=list)
    directives: list[str] = field(default_factory=list)
    #: Whether ranks have to be MPI processes.
    mpi: bool = False


def user_file(env: Mapping[str, str]) -> Path:
    """The path of the user's config file."""
    return Path(env.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "dtf/config.toml"


def load(env: Mapping[str, str], flags: Mapping[str, Any] | None = None) -> Settings:
    """Merges the layers, with `flags` last. A later layer replaces values, but adds to lists and to `setup`."""
    sites = {path.stem: _check(_read(path), path) for path in sorted(Path(__file__).parent.glob("*.toml"))}
    tables = [(user_file(env), _read(user_file(env)))]
    candidates = (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents))
    if project := next(filter(Path.is_file, candidates), None):
        tables.append((project, _read_project(project)))
    layers = []
    for path, table in tables:
        own = table.pop("sites", {})
        if not isinstance(own, dict) or not all(isinstance(profile, dict) for profile in own.values()):
            raise UsageError(f"In {path}, each site is a table: [sites.NAME].")
        own = {name: sites.get(name, {}) | _check(profile, path) for name, profile in own.items()}
        sites = {name: own[name] for name in own if name not in sites} | sites | own  # New ones are tried first.
        layers.append(_check(table, path))
    layers.append({"site": env["DTF_SITE"]} if env.get("DTF_SITE") else {})
    layers.append({key: value for key, value in (flags or {}).items() if value is not None})
    name = next((layer["site"] for layer in reversed(layers) if "site" in layer), None) or _recognise(sites, env)
    if name not in (*sites, None, "none"):
        raise UsageError(f"There is no site {name!r}. Use {', '.join(sites)} or none, or add [sites.{name}].")
    merged: dict[str, Any] = {}
    for layer in (sites.get(name or "", {}), *layers):
        for key, value in layer.items():
            if key == "setup":
                value = f"{merged.get(key, '')}\n{value}".strip()
            merged[key] = [*merged.get(key, []), *value] if _KINDS[key] == _TEXTS else value
    return Settings(**{**merged, "site": name if name in sites else None})


def _recognise(sites: Mapping[str, dict[str, Any]], env: Mapping[str, str]) -> str | None:
    """The first site whose `hosts` pattern matches this machine."""
    # Compute nodes' own names often say nothing, but a PBS job's id ends in the name of its server.
    names = [socket.gethostname(), env.get("PBS_JOBID", "").partition(".")[2], env.get("NERSC_HOST", "")]
    with suppress(OSError):
        names.append(socket.getaddrinfo(names[0], None, flags=socket.AI_CANONNAME)[0][3])
    for site, profile in sites.items():
        if profile.get("hosts") and any(name and re.search(profile["hosts"], name) for name in names):
            return site
    return None


def _read_project(project: Path) -> dict[str, Any]:
    """The `[tool.dtf]` table of a pyproject.toml; empty if it has none."""
    match _read(project):
        case {"tool": {"dtf": dict(table)}}:
            # Its `setup` is run, and anyone can put a file in a folder such as /tmp or /scratch.
            if project.lstat().st_uid not in (0, os.getuid(), Path.cwd().stat().st_uid):
                raise UsageError(
                    f"{project} has settings for dtf, but belongs neither to you nor to the owner of this folder. "
                    "Put a pyproject.toml of your own in this folder, with those settings that you want."
                )
            return table
        case {"tool": {"dtf": _}}:
            raise UsageError(f"In {project}, dtf's settings are a table: [tool.dtf].")
    return {}


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(decode(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} cannot be read: {error}. It must be TOML, in UTF-8.") from None


def _check(table: dict[str, Any], path: Path) -> dict[str, Any]:
    """The table with its keys and values normalised. An unknown key or a wrong type is an error."""
    checked = {}
    for written, value in table.items():
        key = written.replace("-", "_")
        if key not in _KINDS:
            close = difflib.get_close_matches("queue" if key == "partition" else key, _KINDS, 1)
            hint = f"Did you mean {close[0]}?" if close else f"They are: {', '.join(_KINDS)}."
            raise UsageError(f"In {path}, {written} is not one of dtf's settings. {hint}")
        if _KINDS[key] == _TEXTS and isinstance(value, str):
            value = [value]
        elif key in ("account", "time") and type(value) in (int, datetime.time):
            value = str(value)
        fits = {
            _TEXT: isinstance(value, str),
            _TEXTS: isinstance(value, list) and all(isinstance(item, str) for item in value),
            _COUNT: type(value) is int and value >= 0,
        }
        if not fits.get(_KINDS[key], isinstance(value, bool)):
            raise UsageError(f"In {path}, {written} must be {_KINDS[key]}, not {value!r}.")
        if key == "hosts":
            try:
                re.compile(value)
            except re.error as error:
                raise UsageError(f"In {path}, hosts must be a regular expression: {error}.") from None
        checked[key] = value
    return checked
