"""What each rank of a zwdx job does: it calls the program's functions as zwdx would."""

import inspect
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import dtf
from dtf import rundir
from dtf.comm.batches import count_samples
from dtf.compat.optimizer_spec import OptimizerSpec
from dtf.errors import UsageError
from dtf.metrics import jsonl
from dtf.metrics.values import average, capture, resolve

WEIGHTS = "model.safetensors"
#: A program that reports rarely still shows its speed this often.
_REPORT_EVERY_S = 10.0
_BY_NAME = {"optim": "optimizer", "opt": "optimizer", "eval_fn": "eval_func"}


@dataclass(frozen=True)
class Program:
    """A zwdx program's functions and settings, as they are sent to the ranks."""

    layout: str
    optimizer: OptimizerSpec
    load: Callable[..., Any]
    train: Callable[..., Any]
    evaluate: Callable[..., Any] | None
    fetch: Callable[..., Any] | None
    epochs: int | None

    def check(self) -> None:
        """Check the functions' signatures on the submitter's machine, so that an error need not wait in the queue."""
        if self.optimizer.state and self.layout == "sharded":
            raise UsageError("An optimizer that has taken steps cannot be sharded. Give FSDP a new one.")
        for name, function, (args, kwargs) in (
            ("train_func", self.train, self.arguments([None] * 6, None)),
            ("data_loader_func", self.load, ([None] * (3 if self.fetch else 2), {})),
        ):
            try:
                inspect.signature(function).bind(*args, **kwargs)
            except TypeError as error:
                raise UsageError(
                    f"{name} cannot be called as zwdx would ({error}). See its form in dtf's docs."
                ) from None

    def arguments(self, values: list[Any], reporter: Any) -> tuple[list[Any], dict[str, Any]]:
        """The arguments for `train`: by name if it uses zwdx's names, in whatever order, and else by position."""
        given = dict(zip(("model", "loader", "optimizer", "eval_func", "rank", "world_size"), values, strict=True))
        parameters = inspect.signature(self.train).parameters
        takes_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        extras = {"reporter": reporter} if takes_kwargs or "reporter" in parameters else {}
        extras |= {} if self.epochs is None else {"epochs": self.epochs}
        named = {name: _BY_NAME.get(name, name) for name in parameters if _BY_NAME.get(name, name) in given}
        first = [
            name
            for name, parameter in parameters.items()
            if parameter.kind is not parameter.VAR_KEYWORD and name not in ("epochs", "reporter")
        ]
        if set(first[:6]) <= named.keys():
            rest = {name: value for name, value in given.items() if takes_kwargs and name not in named.values()}
            return [], {**{name: given[ours] for name, ours in named.items()}, **rest, **extras}
        return values, extras


class Reporter:
    """zwdx's `reporter`. Rank 0's reports reach the submitter, with the count of samples that the model has seen."""

    def __init__(self, model: dtf.DistributedModel, world: dtf.World) -> None:
        self._world, self._writer = world, jsonl.Writer(rundir.claim(None, "metrics") / jsonl.NAME)
        self._step = self._samples = 0
        self._since: float | None = None
        model.module.register_forward_pre_hook(self._count, with_kwargs=True)

    def log(self, *words: object) -> None:
        """Print to the job's log."""
        print(*words)

    def log_metrics(self, **values: Any) -> dict[str, Any]:
        """Print `values`, and record them as the next step, on rank 0. Returns `values`."""
        if self._world.rank == 0:
            record = average(resolve([(name, capture(value), 1) for name, value in values.items()]))
            if record:
                print(
                    "  ".join(
                        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
                        for name, value in record.items()
                    )
                )
            if self._samples and self._since is not None:
                record = {
                    "samples": self._samples * self._world.size,
                    "seconds": time.monotonic() - self._since,
                    **record,
                }
            if record:
                self._writer.write({**record, "step": self._step})
                self._step += 1
        self._samples, self._since = 0, self._since and time.monotonic()
        return values

    def _count(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if model.training and torch.is_grad_enabled():
            self._since = self._since or time.monotonic()
            if time.monotonic() - self._since > _REPORT_EVERY_S:
                self.log_metrics()
            self._samples += count_samples((args, kwargs)) or 0


def train(module: nn.Module, program: Program) -> dict[str, Any]:
    """Wrap the model, run the program's training function, and save the weights."""
    world = dtf.init()
    model = dtf.DistributedModel(module, parallelism=program.layout)
    optimizer = program.optimizer.build(model.module)
    fetched = [program.fetch(world.rank, world.size)] if program.fetch else []
    loader, reporter = program.load(world.rank, world.size, *fetched), Reporter(model, world)
    args, kwargs = program.arguments([model, loader, optimizer, program.evaluate, world.rank, world.size], reporter)
    loss = program.train(*args, **kwargs)
    reporter.log_metrics()
    dtf.save(model, WEIGHTS)
    return {"final_loss": resolve([("loss", capture(loss), 1)])[0][1]}
