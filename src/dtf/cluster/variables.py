"""Telling the variables that dtf gave a rank from the user's own, so that they stay out of jobs that it starts."""

import os
from collections.abc import Mapping

_LIST = "DTF_ADDED"


def with_added(env: Mapping[str, str], added: Mapping[str, str]) -> dict[str, str]:
    """`env` with the variables `added`, whose names are noted in DTF_ADDED."""
    names = {*env.get(_LIST, "").split(), *(name for name, value in added.items() if env.get(name) != value)}
    return {**env, **added, _LIST: " ".join(sorted(names))}


def without_added(env: Mapping[str, str]) -> dict[str, str]:
    """`env` without the variables that `with_added` has noted."""
    names = {_LIST, *env.get(_LIST, "").split()}
    return {name: value for name, value in env.items() if name not in names}


def export(added: Mapping[str, str]) -> None:
    """Sets variables in this process, and notes them as dtf's."""
    os.environ.update(with_added(os.environ, added))


def is_on(name: str, env: Mapping[str, str] = os.environ) -> bool:
    """Whether a variable is set to true, in any spelling that the command line accepts."""
    return env.get(name, "").strip().lower() in ("1", "true", "t", "yes", "y", "on")
