"""Activation checkpointing: a block keeps only its inputs, and runs again in the backward pass.

Transformers' own switch is not used. It does nothing in evaluation mode, in which `from_pretrained` leaves a model.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dtf.log import get_logger
from dtf.parallel import blocks
from dtf.parallel.blocks import inherits

Result = TypeVar("Result")


class _Run:
    """A context around a block's first run, which adds to `results`, or around a repetition, which reads them."""

    #: The innermost that is open.
    current: "_Run | None" = None

    def __init__(self, results: list[Any], *, is_repetition: bool) -> None:
        self._results, self._is_repetition = results, is_repetition

    def __enter__(self) -> None:
        self._outer, _Run.current = _Run.current, self
        self._unread: Iterator[Any] = iter(self._results)

    def __exit__(self, *_: Any) -> None:
        _Run.current = self._outer

    def result(self, compute: Callable[[], Any]) -> Any:
        if self._is_repetition:
            return next(self._unread)
        self._results.append(compute())
        return self._results[-1]


def computed_once(compute: Callable[[], Result]) -> Result:
    """`compute()`, which has no gradient. When its block runs again, this gives the result of the first run."""
    return compute() if _Run.current is None else _Run.current.result(compute)


def apply_activation_checkpointing(module: nn.Module) -> None:
    """Make each repeated block recompute its activations in the backward pass (Chen et al., 2016)."""
    # Transformers marks its blocks, those of a second stack such as a vision tower too.
    marked = {name: layer for name, layer in module.named_modules() if inherits(layer, "GradientCheckpointingLayer")}
    for layer in marked.values():
        vars(layer)["gradient_checkpointing"] = False  # Or it would run three times.
    chosen = dict(blocks.repeated(blocks.main_stack(module))) | marked
    for name, block in chosen.items():
        if blocks.enclosing(name, chosen) == name:  # One that lies in another runs again with that one.
            blocks.intercept(block, _checkpointed)
    turn_off_default_cache(module)  # A block that ran twice would add to it twice.


def turn_off_default_cache(module: nn.Module) -> None:
    """Have a Transformers model keep no keys and values in calls with gradients, unless the call asks for them."""
    configs = [getattr(layer, "config", None) for layer in module.modules()]
    if caching := {id(config): config for config in configs if hasattr(config, "use_cache")}:
        blocks.intercept(module, functools.partial(_without_cache, list(caching.values())))


def _checkpointed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if any(inherits(value, "Cache") for value in (*args, *kwargs.values())):
        _warn_of_cache()
        return forward(*args, **kwargs)
    # Torch replays the generator of a GPU only if a positional argument is on it.
    first = blocks.first_input(args, kwargs)
    options: dict[str, Any] = {} if torch.compiler.is_compiling() else {"context_fn": _runs}  # It cannot be traced.
    return checkpoint(lambda _, *rest: forward(*rest, **kwargs), first, *args, use_reentrant=False, **options)


def _runs() -> tuple[_Run, _Run]:
    results: list[Any] = []
    return _Run(results, is_repetition=False), _Run(results, is_repetition=True)


def _without_cache(configs: list[Any], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    caching = [config for config in configs if config.use_cache and torch.is_grad_enabled()]
    for config in caching:
        config.use_cache = False
    try:
        return forward(*args, **kwargs)
    finally:
        for config in caching:
            config.use_cache = True


@functools.cache
def _warn_of_cache() -> None:
    get_logger().warning(
        "This call uses a cache of keys and values, so its blocks cannot be run again and keep their activations. "
        "For activation checkpointing, leave out use_cache=True and past_key_values."
    )
