"""What all commands share: `.env`, options with variables, and how errors end."""

import importlib.util
import signal
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import click
from click.shell_completion import CompletionItem

from dtf import envfile
from dtf.errors import POOL_ADVICE, POOL_PACKAGES, DtfError, UsageError
from dtf.launch.batch.environment import restore_odd_names

Function = TypeVar("Function", bound=Callable[..., Any])
COUNT = click.IntRange(min=1)
HELP = {"help_option_names": ["-h", "--help"]}
#: For a command whose last arguments are the user's own command line.
WRAPPING = {**HELP, "allow_interspersed_args": False}


class Command(click.Command):
    """A command that reads `.env` first, and reports dtf's errors in one line, with no traceback."""

    def make_context(self, *args: Any, **options: Any) -> click.Context:
        restore_odd_names()
        try:
            envfile.export_settings()
        except UsageError as error:
            raise click.UsageError(str(error)) from None
        return super().make_context(*args, **options)

    def invoke(self, ctx: click.Context) -> Any:
        from dtf.log import speak_as_launcher

        speak_as_launcher()
        try:
            if "server" in (flags := ctx.params):
                flags["server"], flags["token"] = envfile.server_and_token(flags["server"], flags["token"])
            return super().invoke(ctx)
        except DtfError as error:
            click.echo(f"dtf error: {error}", err=True)
            sys.exit(2 if isinstance(error, UsageError) else 1)
        except ModuleNotFoundError as error:
            if error.name not in POOL_PACKAGES:
                raise
            click.echo(f"dtf error: This needs {error.name}: {POOL_ADVICE}", err=True)
            sys.exit(2)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)


def files(_: click.Context, __: click.Parameter, typed: str) -> list[CompletionItem]:
    """For `shell_complete`: has the shell complete the names of files."""
    return [CompletionItem(typed, type="file")]


def require_torch() -> None:
    """Fails at once if torch is not installed, rather than in every rank."""
    if importlib.util.find_spec("torch") is None:
        raise UsageError("This needs PyTorch: pip install 'torch>=2.11'")


def option(*names: str, env: str = "", **settings: Any) -> Callable[[Function], Function]:
    """An option that may also be spelled with underscores. `env` lists the prefixes of its variables."""

    class BothSpellings(click.Option):
        """An option that also accepts underscores for its hyphens."""

        def add_to_parser(self, parser: Any, ctx: click.Context) -> None:
            listed = self.opts
            self.opts = [*listed, *(f"--{name[2:].replace('-', '_')}" for name in listed if name.startswith("--"))]
            super().add_to_parser(parser, ctx)
            self.opts = listed

    stem = next((name[2:] for name in names if name.startswith("--")), "").partition("/")[0].replace("-", "_").upper()
    variables = [f"{prefix}_{stem}" for prefix in env.split()]
    return click.option(*names, cls=BothSpellings, envvar=variables or None, **settings)


def options(*decorators: Callable[[Any], Any]) -> Callable[[Function], Function]:
    """Several options as one decorator."""

    def apply(command: Function) -> Function:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply
