"""Telling the variables that dtf gave a rank from the user's own, so that they stay out of jobs that it starts."""

import os
from collections.abc import Mapping

_LIST = "DTF_ADDED"


def with_added(env: Mapping[str, str], added: Mapping[str, str]) -> dict[str, str]:
    names = {*env.get(_LIST, "").split(), *(name for name, value in added.items() if env.get(name) != value)}
    return {**env, **added, _LIST: " ".join(sorted(names))}


def without_added(env: Mapping[str, str]) -> dict[str, str]:
    names = {_LIST, *env.get(_LIST, "").split()}
    return {name: value for name, value in env.items() if name not in names}


def export(added: Mapping[str, str]) -> None:
    os.environ.update(with_added(os.environ, added))


def is_on(name: str, env: Mapping[str, str] = os.environ) -> bool:
    """As the command line reads a switch's variable."""
    return env.get(name, "").strip().lower() in ("1", "true", "t", "yes", "y", "on")
