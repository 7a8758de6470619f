"""What the pool's commands share."""

import json
import re
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dtf.cli.common import option, options
from dtf.errors import UsageError

if TYPE_CHECKING:
    from pydantic import BaseModel

    from dtf.pool.client.pool import Pool

ISOLATIONS = click.Choice(["auto", "bubblewrap", "podman", "docker", "none"])
#: An option that can also be given as a `DTF_` variable.
setting = partial(option, env="DTF")

pool_options = options(
    option("--server", env="DTF", metavar="URL", help="The pool's address. Or DTF_SERVER."),
    option("-rt", "--token", "--room-token", "token", env="DTF", metavar="TOKEN", help="Yours. Or DTF_TOKEN."),
)


def data_dir_option(program: str) -> Callable[[Any], Any]:
    """The `--data` option of `program`, which is "server" or "worker"."""
    text = f"The {program}'s folder: ~/.local/share/dtf/{program}."
    return option("--data", "data_dir", env="DTF", type=click.Path(file_okay=False, path_type=Path), help=text)


def is_typed(name: str) -> bool:
    """Whether the parameter `name` came from the command line, and not from an environment variable."""
    return click.get_current_context().get_parameter_source(name) == click.core.ParameterSource.COMMANDLINE


def find_pool(server: str | None, token: str | None) -> "Pool | None":
    """The pool that the flags name, or None if the command is meant for Slurm or PBS."""
    if not server and (not token or is_typed("server")):
        return None
    from dtf.pool.client.pool import Pool

    return Pool(server, token)


def parse_variables(words: Sequence[str]) -> dict[str, str]:
    """Parse the NAME=VALUE words of `--env`."""
    if wrong := [word for word in words if not re.match(r"[A-Za-z_]\w*=", word, re.ASCII)]:
        raise UsageError(f"--env takes NAME=VALUE, not {wrong[0].partition('=')[0]!r}.")
    return dict(word.split("=", 1) for word in words)


def as_json(found: "BaseModel | Sequence[BaseModel]") -> str:
    """One message, or a list of them, as JSON."""
    if isinstance(found, Sequence):
        return json.dumps([each.model_dump(mode="json") for each in found])
    return json.dumps(found.model_dump(mode="json"))


def when(seconds: float) -> str:
    """Format a Unix time as the local date and time."""
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
