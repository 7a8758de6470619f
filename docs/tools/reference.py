"""Prints docs/reference.md from the code: `make docs`."""

import dataclasses
import importlib
import inspect

import click

from dtf.cli.main import main
from dtf.pool.server.app import make_app

MODULES = ["dtf", "dtf.jax", "dtf.compat.ezpz", "dtf.compat.zwdx", "dtf.compat.transformers"]
#: Users meet them as results, and do not import them.
RESULTS = ["dtf.metrics.records.Records", "dtf.pool.client.job.Job", "dtf.parallel.loader.ShardedLoader"]
NEVER_MADE = {"Step", "World"}


def signature(function):
    """Without annotations, which Python's versions print differently."""
    found = inspect.signature(function)
    bare = [it.replace(annotation=it.empty) for it in found.parameters.values() if it.name != "self"]
    return str(inspect.Signature(bare))


def summary(thing):
    text = "" if dataclasses.is_dataclass(thing) and thing.__doc__.startswith(f"{thing.__name__}(") else thing.__doc__
    return cell((text or "").strip().partition("\n\n")[0])


def cell(text):
    return " ".join(text.split()).replace("|", "\\|").replace("<", "&lt;")


def python_rows(name, thing):
    is_called = inspect.isfunction(thing.__init__ if inspect.isclass(thing) else thing) and name not in NEVER_MADE
    yield f"| `{name}{signature(thing) if is_called else ''}` | {summary(thing)} |"
    bases = [it for it in reversed(getattr(thing, "__mro__", [])) if it.__module__.startswith("dtf")]
    for key, member in {key: it for base in bases for key, it in vars(base).items()}.items():
        function = getattr(member, "__func__", member)
        if not key.startswith("_") and (inspect.isfunction(function) or isinstance(member, property)):
            shown = "" if isinstance(member, property) else signature(function)
            yield f"| `{name}.{key}{shown}` | {summary(function)} |"


def python():
    for name in MODULES:
        module = importlib.import_module(name)
        own = [
            key
            for key, it in vars(module).items()
            if getattr(it, "__module__", "") == name and key[0] != "_" and callable(it)
        ]
        yield f"\n### {name}\n\n| Name | Meaning |\n| --- | --- |"
        for key in getattr(module, "__all__", own):
            yield from python_rows(key, getattr(module, key))
    yield "\n### Objects that dtf returns\n\n| Name | Meaning |\n| --- | --- |"
    for name, _, key in (it.rpartition(".") for it in RESULTS):
        yield from list(python_rows(key, getattr(importlib.import_module(name), key)))[1:]


def commands(words, command):
    if isinstance(command, click.Group):
        for name, inner in sorted(command.commands.items()):
            yield from commands(f"{words} {name}", inner)
        return
    context = click.Context(command)
    yield f"\n### {words}\n\n`{words} {' '.join(command.collect_usage_pieces(context))}`"
    yield f"\n{cell(command.help.partition(chr(10) * 2)[0])}"
    options = [it for it in command.params if isinstance(it, click.Option)]
    yield from ["\n| Flag | Variable | Meaning |\n| --- | --- | --- |"] * bool(options)
    for it in options:
        variables = [it.envvar] if isinstance(it.envvar, str) else it.envvar or []
        flags, names = (", ".join(f"`{word}`" for word in words) for words in (it.opts + it.secondary_opts, variables))
        yield f"| {flags} | {names} | {cell(it.help or '')} |".replace("|  |", "| |").replace("|  |", "| |")


def routes():
    yield "\n| Route | For |\n| --- | --- |"
    for path, methods in sorted(make_app(None).openapi()["paths"].items()):
        yield from (
            f"| `{method.upper()} {path}` | {', '.join(it.get('tags', []))} |" for method, it in methods.items()
        )


def page():
    lines = ["# Reference\n\nThe public names, flags and routes. `make docs` writes this page from the code."]
    lines += ["\n## Python", *python()]
    lines += ["\n## Commands\n\nA setting comes from its flag, then from its variable, then from `.env`."]
    lines += ["There are also [variables with no flag](configuration.md), and [settings for batch jobs](batch.md)."]
    lines += [*commands("dtf", main), "\n## Routes\n\nA server describes each in `/openapi.json`.", *routes()]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
