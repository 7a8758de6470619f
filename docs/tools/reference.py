"""Prints docs/reference.md from the code: `make docs`."""

import ast
import dataclasses
import importlib
import inspect
import itertools
from functools import cached_property

import click

import dtf
from dtf.cli.main import main
from dtf.pool.protocol.jobs import JobInfo
from dtf.pool.protocol.workers import Build, Device, Link, WorkerInfo
from dtf.pool.server.app import make_app

MODULES = ["dtf", "dtf.jax", "dtf.compat.ezpz", "dtf.compat.zwdx", "dtf.compat.transformers"]
#: Users meet them as results, and do not import them.
RESULTS = ["dtf.metrics.records.Records", "dtf.pool.client.job.Job", "dtf.parallel.loader.ShardedLoader"]
ANSWERS = {
    JobInfo: "From `Job.status`, `Pool.jobs` and `dtf jobs --json`",
    WorkerInfo: "From `Pool.workers` and `dtf workers --json`",
    **dict.fromkeys((Device, Build, Link), "In a `WorkerInfo`"),
}
INTERNAL_FLAGS = {"until_stdin_closes"}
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


def attributes(kind):
    """Those that its body declares or its `__init__` sets, each with the `#:` comment above it."""
    lines = inspect.getsourcelines(kind)[0]
    body = ast.parse("".join(lines)).body[0].body
    made = [node for it in body if getattr(it, "name", "") == "__init__" for node in ast.walk(it)]
    found = [(it.target.id, it.lineno) for it in body if isinstance(it, ast.AnnAssign)]
    stores = (it for it in made if isinstance(it, ast.Attribute) and isinstance(it.ctx, ast.Store))
    found += sorted(((it.attr, it.lineno) for it in stores if ast.unparse(it.value) == "self"), key=lambda it: it[1])
    for key, number in found:
        above = itertools.takewhile(lambda it: it.startswith("#:"), map(str.strip, reversed(lines[: number - 1])))
        yield key, cell(" ".join(it[2:] for it in reversed(list(above))))


def members(kind):
    """Less what it has from a public class, whose own rows say it, unless it has something to add."""
    public = [it for it in kind.__mro__[1:] if not it.__module__.startswith("dtf") or it.__name__ in dtf.__all__]
    for base in reversed([it for it in kind.__mro__ if not any(issubclass(other, it) for other in public)]):
        methods = ((key, getattr(it, "__func__", it)) for key, it in vars(base).items())
        rows = [(key, "", text) for key, text in attributes(base)]
        rows += [(key, "", summary(it)) for key, it in vars(base).items() if isinstance(it, property | cached_property)]
        rows += [(key, signature(it), summary(it)) for key, it in methods if inspect.isfunction(it)]
        for key, shown, text in rows:
            if not key.startswith("_") and (text or not any(hasattr(it, key) for it in public)):
                yield key, shown, text


def python_rows(name, thing):
    is_called = inspect.isfunction(thing.__init__ if inspect.isclass(thing) else thing) and name not in NEVER_MADE
    yield f"| `{name}{signature(thing) if is_called else ''}` | {summary(thing)} |"
    found = {key: (shown, text) for key, shown, text in members(thing)} if inspect.isclass(thing) else {}
    yield from (f"| `{name}.{key}{shown}` | {text} |" for key, (shown, text) in found.items())


def python():
    for name in MODULES:
        module = importlib.import_module(name)
        own = [
            key
            for key, it in vars(module).items()
            if getattr(it, "__module__", "") == name and key[0] != "_" and callable(it)
        ]
        yield f"\n### {name}\n\n{cell(module.__doc__)}\n\n| Name | Meaning |\n| --- | --- |"
        for key in getattr(module, "__all__", own):
            yield from python_rows(key, getattr(module, key))
    yield "\n### Objects that dtf returns\n\n| Name | Meaning |\n| --- | --- |"
    for name, _, key in (it.rpartition(".") for it in RESULTS):
        yield from list(python_rows(key, getattr(importlib.import_module(name), key)))[1:]
    for kind, text in ANSWERS.items():
        yield f"| `{kind.__name__}` | {text}: {', '.join(f'`{it}`' for it in kind.model_fields)}. |"


def commands(words, command):
    if isinstance(command, click.Group):
        for name, inner in sorted(command.commands.items()):
            yield from commands(f"{words} {name}", inner)
        return
    context = click.Context(command)
    yield f"\n### {words}\n\n`{words} {' '.join(command.collect_usage_pieces(context))}`"
    yield f"\n{cell(command.help.partition(chr(10) * 2)[0])}"
    options = [it for it in command.params if isinstance(it, click.Option) and it.name not in INTERNAL_FLAGS]
    yield from ["\n| Flag | Variable | Meaning |\n| --- | --- | --- |"] * bool(options)
    for it in options:
        variables = [it.envvar] if isinstance(it.envvar, str) else it.envvar or []
        flags, names = (", ".join(f"`{word}`" for word in words) for words in (it.opts + it.secondary_opts, variables))
        choices = ", ".join(f"`{choice}`" for choice in getattr(it.type, "choices", ()))
        meaning = cell(f"One of {choices}. " * bool(choices) + (it.help or ""))
        yield f"| {flags} | {names} | {meaning} |".replace("|  |", "| |").replace("|  |", "| |")


def routes():
    yield "\n| Route | For |\n| --- | --- |"
    for path, methods in sorted(make_app(None).openapi()["paths"].items()):
        yield from (
            f"| `{method.upper()} {path}` | {', '.join(it.get('tags', []))} |" for method, it in methods.items()
        )


def page():
    lines = ["# Reference\n\nThe public names, flags and routes. `make docs` writes this page from the code."]
    lines += ["A class also has what it inherits. All else in the package is dtf's own, and may change in any release."]
    lines += ["\n## Python", *python()]
    lines += ["\n## Commands\n\nA setting comes from its flag, then from its variable, then from `.env`."]
    lines += ["There are also [variables with no flag](configuration.md), and [settings for batch jobs](batch.md)."]
    lines += [*commands("dtf", main), "\n## Routes\n\nA server describes each in `/openapi.json`.", *routes()]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
