"""What all commands share: `.env`, options with variables, and how errors end."""

import importlib.util
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import click
from click.shell_completion import CompletionItem

from dtf.errors import POOL_ADVICE, POOL_PACKAGES, DtfError, UsageError
from dtf.textfiles import read_dotenv

Function = TypeVar("Function", bound=Callable[..., Any])
COUNT = click.IntRange(min=1)
HELP = {"help_option_names": ["-h", "--help"]}
#: For a command that ends in the user's own.
WRAPPING = {**HELP, "allow_interspersed_args": False}


class Command(click.Command):
    def make_context(self, *args: Any, **options: Any) -> click.Context:
        try:
            os.environ.update({**read_dotenv(), **os.environ})
        except UsageError as error:
            raise click.UsageError(str(error)) from None
        return super().make_context(*args, **options)

    def invoke(self, ctx: click.Context) -> Any:
        from dtf.log import speak_as_launcher

        speak_as_launcher()
        try:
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
    """For `shell_complete`: what the shell would have offered by itself."""
    return [CompletionItem(typed, type="file")]


def require_torch() -> None:
    """For a command whose ranks would each fail without it."""
    if importlib.util.find_spec("torch") is None:
        raise UsageError("This needs PyTorch: pip install 'torch>=2.11'")


def option(*names: str, env: str = "", **settings: Any) -> Callable[[Function], Function]:
    """An option that may also be spelled with underscores. `env` lists the prefixes of its variables."""

    class BothSpellings(click.Option):
        def add_to_parser(self, parser: Any, ctx: click.Context) -> None:
            listed = self.opts
            self.opts = [*listed, *(f"--{name[2:].replace('-', '_')}" for name in listed if name.startswith("--"))]
            super().add_to_parser(parser, ctx)
            self.opts = listed

    stem = next((name[2:] for name in names if name.startswith("--")), "").partition("/")[0].replace("-", "_").upper()
    return click.option(*names, cls=BothSpellings, envvar=[f"{it}_{stem}" for it in env.split()] or None, **settings)


def options(*decorators: Callable[[Any], Any]) -> Callable[[Function], Function]:
    def apply(command: Function) -> Function:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply
