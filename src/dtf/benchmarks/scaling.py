"""What `dtf benchmark scaling` runs, and the table that it makes of the results."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dtf.benchmarks.scores import NOT_HERE, Result
from dtf.errors import UsageError
from dtf.units import format_size


class Model(NamedTuple):
    """How a model is benchmarked, and the packages that it needs."""

    #: Chosen for a device of 80 GB.
    micro_batch_size: int
    packages: tuple[str, ...] = ("torch",)


MODELS = {"tiny": Model(8), "gpt2": Model(32), "gpt2-xl": Model(8), "llama-7b": Model(2, ("torch", "transformers"))}
FORMAT, VERSION = "dtf-scaling", 1
#: In a run's directory.
RESULT = "result.json"
HEADER = "MODEL", "RANKS", "SAMPLES/S", "TOKENS/S", "EFFICIENCY", "MFU", "MEMORY", "PARALLELISM"


def sizes(asked: str | None, per_host: int, most: int) -> list[int]:
    """The numbers of ranks to measure: by default 1, and doubling up to all; with several hosts, from one host on."""
    if asked is None:
        first = per_host if most > per_host else 1
        return sorted({1, most, *(first << power for power in range(most.bit_length()) if first << power < most)})
    words = asked.replace(",", " ").split()
    if not words or not all(word.isdecimal() and 0 < int(word) <= most for word in words):
        raise UsageError(
            f"--sizes takes numbers of ranks from 1 to this job's {most}, such as 1,{most}, not {asked!r}."
        )
    return sorted(set(map(int, words)))


def read(run: Path) -> Result:
    """The result that `timed_run` has left in a run's directory."""
    return json.loads((run / RESULT).read_text()) if (run / RESULT).exists() else {"problem": NOT_HERE}


def with_efficiency(results: Sequence[Result]) -> list[Result]:
    """The results, each with its speed per rank as a share of that in the model's smallest job that ran."""
    first: dict[str, Result] = {}
    rated = []
    for result in results:
        if "problem" not in result:
            base = first.setdefault(result["model"], result)
            share = result["samples_per_second"] / base["samples_per_second"] * base["ranks"] / result["ranks"]
            result = {**result, "efficiency": share, "beside_ranks": base["ranks"]}
        rated.append(result)
    return rated


def row(result: dict[str, Any]) -> tuple[str, ...]:
    """One result as the cells under `HEADER`."""
    if "problem" in result:
        return result["model"], str(result["ranks"]), *"-" * 5, result["problem"]
    baseline = f" of {result['beside_ranks']}" if result["beside_ranks"] > 1 else ""
    return (
        result["model"],
        str(result["ranks"]),
        f"{result['samples_per_second']:,.1f}",
        f"{result['tokens_per_second']:,.0f}",
        f"{result['efficiency']:.0%}{baseline}",
        "-" if result["mfu"] is None else f"{result['mfu']:.0%}",
        format_size(result["memory_bytes"]),
        result["parallelism"],
    )
