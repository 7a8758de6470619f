"""The results of `dtf benchmark examples`: measuring a run, reading an earlier output, and the table."""

import importlib.metadata
import importlib.util
import json
import os
import platform
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean, median
from typing import Any

from dtf import __version__
from dtf.cluster.cores import count_cores
from dtf.cluster.programs import output_of
from dtf.errors import UsageError
from dtf.metrics import jsonl
from dtf.metrics.columns import number_in
from dtf.units import format_size

#: The examples, with the packages that each needs.
EXAMPLES = {
    **dict.fromkeys(("mlp", "cnn", "vit", "gpt", "diffusion"), ("torch",)),
    "hf_trainer": ("torch", "transformers", "accelerate"),
    "jax_gpt": ("jax", "optax"),
}
FORMAT, VERSION = "dtf-benchmark", 1
NOT_HERE = "no metrics here: start the benchmark on the first host, or in a shared folder"
Result = dict[str, Any]


def missing(packages: Sequence[str]) -> list[str]:
    """Those of the packages that are not installed."""
    return [name for name in packages if importlib.util.find_spec(name) is None]


def measure(run: Path) -> Result:
    """A run's speed, memory and loss. Speed is the median of the second half, as the first steps compile."""
    if not (records := list(jsonl.read(run / jsonl.NAME))):
        return {"problem": NOT_HERE}

    def values(name: str, last: int) -> list[float]:
        return [value for record in records[-last:] if (value := number_in(record, name)) is not None]

    rates = {name: values(name, -(-len(records) // 2)) for name in ("samples_per_second", "tokens_per_second")}
    return {
        **{name: median(series) if series else None for name, series in rates.items()},
        "memory_bytes": max(values("memory_bytes", 0), default=None),
        "loss": fmean(losses) if (losses := values("loss", 5)) else None,
    }


def describe_machine(hosts: int) -> dict[str, Any]:
    """The hardware and the versions of this machine, which stands for all the job's hosts."""
    cpu = platform.processor() or platform.machine()
    versions = {"python": platform.python_version(), "dtf": __version__}
    with suppress(OSError):
        cpu = next(iter(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())), cpu)
    for name in {name: None for names in EXAMPLES.values() for name in names}:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    gpus = output_of(query, os.environ).splitlines()
    hardware = {"hosts": hosts, "system": platform.platform(), "cpu": cpu, "cores": count_cores(), "gpus": gpus}
    return {"hardware": hardware, "versions": versions}


def read(path: Path) -> dict[str, Any]:
    """An earlier output of `dtf benchmark examples`."""
    try:
        found = json.loads(path.read_bytes())
        if found["format"] == FORMAT and found["version"] > VERSION:
            raise UsageError(f"A later dtf wrote {path}. Upgrade dtf to compare with it.")
        if found["format"] == FORMAT and all(isinstance(result, dict) for result in found["results"].values()):
            return dict(found)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UsageError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    raise UsageError(f"{path} is not a file that `dtf benchmark` wrote.")


def differences(now: Mapping[str, Any], before: Mapping[str, Any]) -> list[str]:
    """How two outputs differ in hardware, versions and settings."""

    def flat(report: Mapping[str, Any]) -> dict[str, Any]:
        return {**report.get("hardware", {}), **report.get("versions", {}), **report.get("settings", {})}

    was = flat(before)
    return [f"{name} was {was.get(name)} and is {value}" for name, value in flat(now).items() if was.get(name) != value]


def rows(results: Mapping[str, Result], before: Mapping[str, Result]) -> list[Sequence[str]]:
    """The table's rows, with each number's change since `before`."""
    formats: dict[str, Callable[[float], str]] = {
        "samples_per_second": "{:,.1f}".format,
        "tokens_per_second": "{:,.0f}".format,
        "memory_bytes": lambda size: format_size(int(size)),
        "loss": "{:.4f}".format,
    }

    def cell(example: str, name: str) -> str:
        now, was = number_in(results[example], name), number_in(before.get(example, {}), name)
        return "-" if now is None else formats[name](now) + (f" ({now / was - 1:+.1%})" if was else "")

    return [
        (example, *(cell(example, name) for name in formats), result.get("problem", ""))
        for example, result in results.items()
    ]
