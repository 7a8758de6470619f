"""One rank's copy of a model, and the hooks that keep it equal to the others.

The hooks are on the parameters, so it does not matter by which method or how often the model is called.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from operator import or_
from typing import Any, ClassVar

import torch
from torch import nn

from dtf.comm import compat
from dtf.comm.world import World
from dtf.errors import DtfError, UsageError
from dtf.link import control
from dtf.log import get_logger
from dtf.parallel.buckets import Buckets, Data
from dtf.parallel.buffers import Buffers, copy_from_first

Factor = float | torch.Tensor

log = get_logger()


class Replica:
    #: One backward pass can run through several models, so some things concern all that this process has.
    live: ClassVar["weakref.WeakSet[Replica]"] = weakref.WeakSet()
    _numbers = itertools.count()
    _factor: ClassVar[Factor | None] = None

    def __init__(self, module: nn.Module, world: World, options: Data, *, is_copy: bool = False) -> None:
        self.module, self.world, self.options = module, world, options
        self.parameters: list[nn.Parameter] = []
        self.buckets: Buckets | None = None
        self.buffers = Buffers(module, world)
        #: The ids of the parameters that have had a gradient here since the last reduction.
        self.touched: set[int] = set()
        #: While a step of a `Run` is in charge: what to call for each gradient, in place of the plain loop's ways.
        self.driver: Callable[[], None] | None = None
        self.wrapper: Any = None
        self.attached = False
        self.syncing = True
        self.reductions = 0
        self.inputs_fingerprint: int | None = None
        self._number = next(self._numbers)
        self._known: dict[int, nn.Parameter] = {id(p): p for p in module.parameters()} if is_copy else {}
        self._layout: list[tuple[int, torch.dtype, tuple[int, ...]]] = []
        self._layers: list[nn.Module] = []
        self._outline: Any = None
        self._trained: set[int] = set()
        self._hooks: list[Any] = []
        self._scaling = False
        self._due = False
        self._take_over()
        self.refresh()
        if world.size > 1 and not is_copy:
            self.buffers.align()
        Replica.live.add(self)
        vars(module)["_dtf_replica"] = self  # It lives as long as its module does, and no longer.

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the module is a plain module."""
        return type(None), ()

    def owns(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._known

    def refresh(self) -> None:
        """Follow parameters that were added, frozen, thawed or cast since the last call."""
        if self._due and not compat.in_backward():
            self._abandon_backward()
        if compat.outline(self._layers) == self._outline:
            return
        self._layers = list(self.module.modules())
        everything = list(self.module.parameters())
        if new := [parameter for parameter in everything if id(parameter) not in self._known]:
            self._admit(new)
            self._known = {id(parameter): parameter for parameter in everything}
        layout = [(id(p), p.dtype, p.stride()) for p in everything if p.requires_grad]
        # A model that is frozen whole, as a GAN's critic is half the time, keeps its buckets.
        if layout and layout != self._layout:
            named = [(name, parameter) for name, parameter in self.module.named_parameters() if parameter.requires_grad]
            self._layout, self.parameters = layout, [parameter for _, parameter in named]
            self._trained = {key for key, _, _ in layout}
            self.touched &= self._trained
            if self.world.size > 1:
                self.buckets = Buckets(named, self.options, self.world.size)
            self._hook()
        self._outline = compat.outline(self._layers)

    def used_mask(self) -> int:
        """A bit for each parameter that has a gradient to contribute."""
        for key, parameter in self._known.items():
            if parameter.requires_grad and key not in self._trained and parameter.grad is not None:
                raise UsageError(
                    "A parameter was thawed after its step had begun, so its gradient would not be reduced. "
                    "Set requires_grad before the inner loop; in a plain loop, before calling the model itself."
                )
        touched = self.touched
        return sum(1 << bit for bit, p in enumerate(self.parameters) if id(p) in touched and p.grad is not None)

    def _take_over(self) -> None:
        mine = {id(parameter) for parameter in self.module.parameters()}
        for other in list(Replica.live):
            if other._trained & mine and not other._known.keys() <= mine:
                raise UsageError(
                    "This module shares trainable parameters with another DistributedModel. Put both in one "
                    "module, such as an nn.ModuleDict, and wrap that."
                )
            if other._known and other._known.keys() <= mine:  # Wrapped again, as when a notebook's cell is rerun.
                other._unhook()
                other.buckets, other.parameters = None, []
                Replica.live.discard(other)

    def _admit(self, parameters: list[nn.Parameter]) -> None:
        for name, layer in self.module.named_modules():
            if any(map(nn.parameter.is_lazy, layer.parameters(recurse=False))):
                raise UsageError(f"{name or 'The model'} is lazy. Run one batch through the model before wrapping it.")
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse and layer.weight.requires_grad:
                raise UsageError(
                    f"{name or 'The model'} has sparse gradients, which dtf cannot reduce. Set sparse=False."
                )
        self.buffers = Buffers(self.module, self.world)
        if self.world.size == 1:
            return

        def compare(sent: list[str]) -> None:
            if len(set(sent)) > 1:
                raise UsageError(f"Every rank must build the same model, but {control.describe_ranks(sent)}.")

        shapes = hash(tuple(tuple(parameter.shape) for parameter in parameters)) & 0xFFFFFF
        summary = f"wrapping {sum(p.numel() for p in parameters):,} values in {len(parameters)} tensors ({shapes:06x})"
        control.current().meet("DistributedModel", summary, compare)
        copy_from_first(parameters)

    def _hook(self) -> None:
        self._unhook()
        # Weakly, since the garbage collector cannot see through a tensor's hooks.
        hook = partial(_pass_gradient_on, weakref.ref(self))
        for parameter in self.parameters:
            thawed = parameter.requires_grad  # Torch takes no hook on a frozen tensor, but keeps one.
            parameter.requires_grad_(True)
            self._hooks.append(parameter.register_post_accumulate_grad_hook(hook))
            if self._scaling:
                self._hooks.append(parameter.register_hook(_scale_gradient))
            parameter.requires_grad_(thawed)

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        gradient = parameter.grad
        if gradient is None:
            return
        if self.driver is not None:
            self.driver()
        elif isinstance(Replica._factor, torch.Tensor) and not self.attached:  # In a plain loop, a loss scale.
            raise UsageError(
                "A loss with an fp16 model in it can overflow the gradients of every model that it reaches. "
                "Call model.attach(optimizer) for each of them first."
            )
        elif self.syncing and not self._due and self.buckets is not None:
            self._due = True
            # Two models' buckets could leave in a different order on each rank, so those wait for the end.
            alone = not any(other.reductions or other._due for other in Replica.live if other is not self)
            self.buckets.expect_last(overlap=alone, mean=True)
            compat.after_backward(_end_plain_backward)
        self.touched.add(id(parameter))
        if self.buckets is not None:
            self.buckets.take(parameter, gradient)

    def _abandon_backward(self) -> None:
        self._due = False
        if self.buckets is not None and self.buckets.in_flight:
            raise DtfError(
                f"A backward pass on rank {self.world.rank} failed after it had sent some gradients, "
                "so the replicas cannot go on together. Resume from a checkpoint."
            )


def _pass_gradient_on(reference: "weakref.ref[Replica]", parameter: torch.Tensor) -> None:
    if (replica := reference()) is not None:
        replica._on_gradient(parameter)


def set_gradient_factor(factor: Factor | None) -> None:
    """Multiply every model's gradients by `factor` as they arrive. Zero wipes out even a NaN."""
    Replica._factor = factor
    for replica in Replica.live if factor is not None else ():
        if not replica._scaling:  # Most runs never need these hooks.
            replica._scaling = True
            replica._hook()


@contextmanager
def gradients_times(factor: Factor) -> Iterator[None]:
    before = Replica._factor
    set_gradient_factor(factor if before is None else factor * before)
    try:
        yield
    finally:
        set_gradient_factor(before)


def _scale_gradient(gradient: torch.Tensor | None) -> torch.Tensor | None:
    factor = Replica._factor
    if factor is None or gradient is None:
        return None
    if isinstance(factor, torch.Tensor):
        return torch.where(factor != 0, gradient * factor, 0)
    return gradient * factor if factor else torch.zeros_like(gradient)


def reduce_gradients(
    replicas: Sequence[Replica], what: str, value: Any, decide: Callable[[list[Any]], Any], *, mean: bool
) -> tuple[list[list[nn.Parameter]], Any]:
    """Reduce the gradients and align the buffers. `value` and `decide` ride along in the ranks' meeting.

    Returns each replica's parameters that got a gradient on any rank, and the decision.
    """

    def agree(sent: list[Any]) -> list[Any]:
        if any(layouts != sent[0][0] for layouts, _, _ in sent):
            states = (f"training set {hash(tuple(layouts)) & 0xFFFF:04x}" for layouts, _, _ in sent)
            raise UsageError(
                f"The ranks train different parameters: {control.describe_ranks(states)}. Freeze and thaw alike on "
                "all ranks, and let each backward pass reach the same models."
            )
        masks = zip(*(masks for _, masks, _ in sent), strict=True)
        return [
            [f"{reduce(or_, (int(m, 16) for m in column)):x}" for column in masks],
            decide([v for _, _, v in sent]),
        ]

    layouts = [0 if replica.buckets is None else replica.buckets.signature for replica in replicas]
    masks = [f"{replica.used_mask():x}" for replica in replicas]
    masks, decision = control.current().meet(what, [layouts, masks, value], agree)
    all_used = []
    for replica, mask in zip(replicas, masks, strict=True):
        bits = f"{int(mask, 16):b}"[::-1]
        used = [parameter for parameter, bit in zip(replica.parameters, bits, strict=False) if bit == "1"]
        all_used.append(used)
        replica.touched.clear()
        if replica.buckets is not None:
            replica.buckets.reduce(set(map(id, used)), mean=mean)
        if replica.world.size > 1:
            replica.buffers.align()
    return all_used, decision


def _end_plain_backward() -> None:
    due = sorted((replica for replica in Replica.live if replica._due), key=lambda replica: replica._number)
    if not due:
        return
    fingerprint = due[0].inputs_fingerprint
    for replica in due:
        replica._due, replica.inputs_fingerprint = False, None
        replica.reductions += 1
    reduce_gradients(due, "backward()", fingerprint, _warn_of_equal_batches, mean=True)


def _warn_of_equal_batches(fingerprints: list[int | None]) -> None:
    if fingerprints[0] is not None and len(set(fingerprints)) == 1:
        log.warning(
            "Every rank is training on the same batch, so more ranks add nothing. "
            "Give each its share: for batch in model.shard(loader)."
        )
