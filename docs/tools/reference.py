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
from dtf.compress.codec import Compressor
from dtf.pool.protocol.jobs import JobInfo
from dtf.pool.protocol.workers import Build, Device, Link, WorkerInfo
from dtf.pool.server.main import make_app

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
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in found.parameters.values()
        if parameter.name != "self"
    ]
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
    made = [node for statement in body if getattr(statement, "name", "") == "__init__" for node in ast.walk(statement)]
    found = [(statement.target.id, statement.lineno) for statement in body if isinstance(statement, ast.AnnAssign)]
    stores = (node for node in made if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    found += sorted(
        ((node.attr, node.lineno) for node in stores if ast.unparse(node.value) == "self"), key=lambda pair: pair[1]
    )
    for key, number in found:
        above = itertools.takewhile(lambda line: line.startswith("#:"), map(str.strip, reversed(lines[: number - 1])))
        yield key, cell(" ".join(line[2:] for line in reversed(list(above))))


def members(kind):
    """Less what it has from a public class, whose own rows say it, unless it has something to add."""
    public = [
        base for base in kind.__mro__[1:] if not base.__module__.startswith("dtf") or base.__name__ in dtf.__all__
    ]
    for base in reversed(
        [ancestor for ancestor in kind.__mro__ if not any(issubclass(other, ancestor) for other in public)]
    ):
        methods = ((key, getattr(member, "__func__", member)) for key, member in vars(base).items())
        rows = [(key, "", text) for key, text in attributes(base)]
        rows += [
            (key, "", summary(member))
            for key, member in vars(base).items()
            if isinstance(member, property | cached_property)
        ]
        rows += [(key, signature(method), summary(method)) for key, method in methods if inspect.isfunction(method)]
        if issubclass(base, Compressor):  # A built-in codec's methods are for dtf's own use.
            rows = [row for row in rows if row[0] in kind.__dataclass_fields__]
        for key, shown, text in rows:
            if not key.startswith("_") and (text or not any(hasattr(ancestor, key) for ancestor in public)):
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
            for key, member in vars(module).items()
            if getattr(member, "__module__", "") == name and key[0] != "_" and callable(member)
        ]
        yield f"\n### {name}\n\n{cell(module.__doc__)}\n\n| Name | Meaning |\n| --- | --- |"
        for key in getattr(module, "__all__", own):
            yield from python_rows(key, getattr(module, key))
    yield "\n### Objects that dtf returns\n\n| Name | Meaning |\n| --- | --- |"
    for name, _, key in (path.rpartition(".") for path in RESULTS):
        yield from list(python_rows(key, getattr(importlib.import_module(name), key)))[1:]
    for kind, text in ANSWERS.items():
        yield f"| `{kind.__name__}` | {text}: {', '.join(f'`{field}`' for field in kind.model_fields)}. |"


def commands(words, command):
    if isinstance(command, click.Group):
        for name, inner in sorted(command.commands.items()):
            yield from commands(f"{words} {name}", inner)
        return
    context = click.Context(command)
    yield f"\n### {words}\n\n`{words} {' '.join(command.collect_usage_pieces(context))}`"
    yield f"\n{cell(command.help.partition(chr(10) * 2)[0])}"
    options = [
        option for option in command.params if isinstance(option, click.Option) and option.name not in INTERNAL_FLAGS
    ]
    yield from ["\n| Flag | Variable | Meaning |\n| --- | --- | --- |"] * bool(options)
    for option in options:
        variables = [option.envvar] if isinstance(option.envvar, str) else option.envvar or []
        flags, names = (
            ", ".join(f"`{word}`" for word in words) for words in (option.opts + option.secondary_opts, variables)
        )
        choices = ", ".join(f"`{choice}`" for choice in getattr(option.type, "choices", ()))
        meaning = cell((f"One of {choices}. " if choices else "") + (option.help or ""))
        yield f"| {flags} | {names} | {meaning} |".replace("|  |", "| |").replace("|  |", "| |")


def routes():
    yield "\n| Route | For |\n| --- | --- |"
    for path, methods in sorted(make_app(None).openapi()["paths"].items()):
        yield from (
            f"| `{method.upper()} {path}` | {', '.join(route.get('tags', []))} |" for method, route in methods.items()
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
