"""One rank's copy of a model, and the hooks that keep it equal to the others.

The hooks are on the parameters, so it does not matter by which method or how often the model is called.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, ClassVar

import torch
from torch import nn

from dtf.comm import compat, differentiable
from dtf.comm.world import World
from dtf.compress.builtin import Sparse
from dtf.compress.reducer import Reducer
from dtf.compress.updates import NOT_ATTACHED
from dtf.errors import DtfError, UsageError
from dtf.log import get_logger
from dtf.parallel import drift, max_norm, scaling
from dtf.parallel.across import average_gradients
from dtf.parallel.admission import require_same, require_supported
from dtf.parallel.buckets import Buckets
from dtf.parallel.buffers import Buffers, copy_from_first
from dtf.parallel.clipping import HandScaling
from dtf.parallel.crossing import Crossing
from dtf.parallel.parts import Parts
from dtf.parallel.reduction import reduce_gradients
from dtf.parallel.scaling import Factor
from dtf.parallel.zero_weight import GradientFilter

log = get_logger()


class Replica:
    #: One backward pass can run through several models, so some things concern all that this process has.
    live: ClassVar["weakref.WeakSet[Replica]"] = weakref.WeakSet()
    _numbers = itertools.count()

    def __init__(
        self, module: nn.Module, world: World, parts: Parts, reducer: Reducer, *, is_copy: bool = False
    ) -> None:
        self.reducer = reducer
        self.module, self.world, self.parts, self.shards = module, world, parts, parts.shards
        self.parameters: list[nn.Parameter] = []
        self.buckets: Buckets | None = None
        self.buffers = Buffers(module, parts.peers)
        #: The ids of the parameters that have had a gradient here since the last reduction.
        self.touched: set[int] = set()
        #: While a step of a `Run` is in charge: what to call for each gradient, in place of the plain loop's ways.
        self.driver: Callable[[], None] | None = None
        self.wrapper: Any = None
        #: In a job that has rounds.
        self.crossing: Crossing | None = None
        #: While a closure runs: for each inner loop of a `Run` in it, the micro-batches' losses and weights.
        self.closure_losses: list[list[tuple[torch.Tensor, Factor]]] | None = None
        self.attached = False
        self.syncing = True
        self.reductions = 0
        self.inputs_fingerprint: int | None = None
        self._number = next(self._numbers)
        self._known: dict[int, nn.Parameter] = {id(p): p for p in module.parameters()} if is_copy else {}
        self._layout: tuple[Any, ...] = ()
        self._layers: list[nn.Module] = []
        self._outline: Any = None
        self._trained: set[int] = set()
        self._hooks: list[Any] = []
        self._hooked: set[int] = set()
        self._scaling = False
        self._filter: GradientFilter | None = None
        self._due = False
        self.hand_scaling = HandScaling(is_needed=parts.mesh.size("tensor", "pipeline") > 1)
        #: A weight on the device by which the running backward pass counts.
        self._device_weight: torch.Tensor | None = None
        #: After `backward(create_graph=True)`, this rank's own gradients, by their parameters.
        self._graphs: dict[torch.Tensor, torch.Tensor] = {}
        self._max_norm_layers: list[nn.Module] = []
        self._steps = 0
        #: Fixed, since FSDP swaps them for gathered ones in the module.
        self._shards = list(module.named_parameters()) if self.shards else []
        self._take_over()
        self.refresh()
        if parts.peers.size > 1 and not is_copy:
            self.buffers.align()
        if self.shards is not None:
            self.shards.on_gathered = self._hook_one
        Replica.live.add(self)
        scaling.models.add(self)
        vars(module)["_dtf_replica"] = self  # It lives as long as its module does, and no longer.

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the module is a plain module."""
        return type(None), ()

    @staticmethod
    def of(model: nn.Module) -> "Replica | None":
        """Of a module. DistributedModel and torch.compile both pass the question on to theirs."""
        return getattr(model, "_dtf_replica", None)

    def owns(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._known

    def refresh(self) -> None:
        """Follow parameters that were added, frozen, thawed or cast since the last call."""
        if self._due and not compat.in_backward():
            self._abandon_backward()
        if self._sketch() == self._outline:
            return
        self._layers = list(self.module.modules())
        self._max_norm_layers = max_norm.watch_lookups(self.module) if self.parts.peers.size > 1 else []
        everything = [parameter for _, parameter in self.named_parameters()]
        if new := [parameter for parameter in everything if id(parameter) not in self._known]:
            self._admit(new)
            self._known = {id(parameter): parameter for parameter in everything}
        layout = [(id(p), p.dtype, p.stride()) for p in everything if p.requires_grad]
        # A model that is frozen whole, as a GAN's critic is half the time, keeps its buckets.
        if layout and (layout, self.reducer.codec) != self._layout:
            named = [(name, parameter) for name, parameter in self.named_parameters() if parameter.requires_grad]
            self._layout, self.parameters = (layout, self.reducer.codec), [parameter for _, parameter in named]
            self._trained = {key for key, _, _ in layout}
            self.touched &= self._trained
            if self.parts.peers.size > 1 and self.shards is None:
                self.buckets = Buckets(named, self.parts.layout.data, self.reducer)
            self._hook()
        self._outline = self._sketch()

    def named_parameters(self) -> list[tuple[str, nn.Parameter]]:
        return self._shards or list(self.module.named_parameters())

    @contextmanager
    def dropping_if_zero(self, weight: torch.Tensor) -> Iterator[None]:
        """Around a backward pass, whose gradients count as zeros if `weight`, on the device, is 0."""
        self._device_weight = weight
        self._filter = None if self.shards else GradientFilter(self.parameters, self.buckets, weight)
        try:
            with self.shards.dropping_if_zero(weight) if self.shards else nullcontext():
                yield
        finally:
            gradient_filter, self._filter, self._device_weight = self._filter, None, None
            if gradient_filter is not None:
                gradient_filter.finish()

    def has_hooks_on(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._hooked

    def start_scaling(self) -> None:
        if not self._scaling:
            self._scaling = True
            self._hook()

    def note_gradient(self) -> None:
        """Remember the gradients as dtf leaves them."""
        self.hand_scaling.remember(self.parameters)

    def align(self) -> None:
        """After a reduction: make the copies of the model equal, and now and then check that they are."""
        is_due, self._steps = drift.is_due(self._steps), self._steps + 1
        if self.parts.peers.size > 1:
            is_strict = self.driver is not None and not self.parts.layout.data.broadcast_buffers
            self.buffers.align(check=is_due and is_strict)
        if is_due:
            self.require_equal_copies()
        else:
            self._shrink_rows()

    def require_equal_copies(self) -> None:
        """Raise if a parameter differs between ranks that should hold the same. All ranks call it together."""
        self._shrink_rows()
        parts, named = self.parts, self.named_parameters()
        uncut = [(name, parameter) for name, parameter in named if id(parameter) not in parts.cut_dims]
        for some, axis in ((named, parts.copies), (uncut, parts.tensor_ranks)):
            if self.world.device.type != "meta" and (name := drift.first_unequal(some, axis)):
                raise UsageError(
                    f"{name} differs between the ranks' copies of the model. Something changes it by one rank's own "
                    "samples or random numbers: a layer in its forward pass, or the script. Make that change alike on "
                    "all ranks, with dtf.all_reduce. A layer that sets itself up from data must do so before wrapping."
                )

    def _shrink_rows(self) -> None:
        for layer in self._max_norm_layers:
            max_norm.shrink_rows(layer, self.parts.peers)

    def _sketch(self) -> Any:
        """A checkpoint can change the codec."""
        outline = [p.requires_grad for _, p in self._shards] if self.shards else compat.outline(self._layers)
        return outline, self.reducer.codec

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
                scaling.models.discard(other)

    def _admit(self, parameters: list[nn.Parameter]) -> None:
        require_supported(self.module)
        self.buffers = Buffers(self.module, self.parts.peers)
        if self.parts.is_split and self._known:
            raise UsageError("A parameter was added to a model that is split over the ranks. Add it before wrapping.")
        if self.world.size > 1 and not self.parts.is_split:
            require_same(parameters)
            copy_from_first(parameters, self.parts.peers)

    def _hook(self) -> None:
        self._unhook()
        for pair in self.shards.gathered if self.shards else zip(self.parameters, self.parameters, strict=True):
            self._hook_one(*pair)

    def _hook_one(self, parameter: nn.Parameter, live: nn.Parameter) -> None:
        """`live` is what autograd sees of `parameter`: itself, unless it is a shard."""
        if not live.is_floating_point() and not live.is_complex():
            return
        thawed = live.requires_grad  # Torch takes no hook on a frozen tensor, but keeps one.
        live.requires_grad_(True)
        # Weakly, since the garbage collector cannot see through a tensor's hooks.
        hook = partial(_pass_gradient_on, weakref.ref(self), id(parameter))
        self._hooks.append(live.register_post_accumulate_grad_hook(hook))
        if self._scaling:
            self._hooks.append(live.register_hook(scaling.scale_gradient))
        self._hooked.add(id(live))
        live.requires_grad_(thawed)

    def _unhook(self) -> None:
        self._hooked.clear()
        while self._hooks:
            self._hooks.pop().remove()

    def _on_gradient(self, key: int, parameter: torch.Tensor) -> None:
        gradient = parameter.grad
        if gradient is None:
            return
        if self.driver is not None:
            self.driver()
        elif scaling.has_loss_scale() and not self.attached:
            raise UsageError(
                "A loss with an fp16 model in it can overflow the gradients of every model that it reaches. "
                "Call model.attach(optimizer) for each of them first."
            )
        elif not self.attached and isinstance(self.reducer.asked, Sparse):
            raise UsageError(NOT_ATTACHED)
        elif self.syncing and not self._due and (self.world.size > 1 or self.crossing):
            self._due = True
            if self.buckets is not None:
                self.buckets.expect_last(overlap=self._is_alone(), mean=True)
            compat.after_backward(_end_plain_backward)
        self.touched.add(key)
        if gradient.requires_grad and self.world.size > 1:
            self._keep_graph(parameter, gradient)
        if self.buckets is not None:
            self.buckets.note_arrival(parameter)
        if self._filter is not None:
            self._filter.take(parameter, gradient)
        elif self.buckets is not None:
            self.buckets.take(parameter, gradient)

    def _keep_graph(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        if self.parts.is_split:
            raise UsageError(
                'backward(create_graph=True) needs parallelism="data", as no rank has whole gradients. '
                "For a penalty on the gradient of an input, use torch.autograd.grad(..., create_graph=True)."
            )
        earlier = self._graphs.get(parameter)
        self._graphs[parameter] = gradient if earlier is None else earlier + gradient

    def _restore_graphs(self) -> None:
        """Make the mean gradients differentiable. Each rank follows its own term, and the next reduction adds those."""
        with torch.enable_grad():
            while self._graphs:
                parameter, own = self._graphs.popitem()
                parameter.grad = own - own.detach() + parameter.grad  # type: ignore[operator]

    def _is_alone(self) -> bool:
        """Two models' buckets could leave in a different order on each rank, so those wait for the end."""
        return not any(other.reductions or other._due for other in Replica.live if other is not self)

    def _abandon_backward(self) -> None:
        self._due = False
        if self.buckets is not None and self.buckets.in_flight:
            raise DtfError(
                f"A backward pass on rank {self.world.rank} failed after it had sent some gradients, "
                "so the replicas cannot go on together. Resume from a checkpoint."
            )


def _pass_gradient_on(reference: "weakref.ref[Replica]", key: int, parameter: torch.Tensor) -> None:
    if (replica := reference()) is not None:
        replica._on_gradient(key, parameter)


def finish_backward() -> None:
    """After a backward pass: let every sharded model reduce and free what it kept for a double backward."""
    for replica in sorted(Replica.live, key=lambda replica: replica._number):
        if replica.shards is not None:
            replica.shards.finish_backward()


def _factor_for_collective(what: str, is_whole_job: bool) -> float:
    """See `differentiable.late_factor`."""
    repeats = any(replica.parts.splits_passes for replica in Replica.live)
    if repeats and is_whole_job and not what.startswith("all_reduce"):
        raise UsageError(
            f"The loss goes through {what}, but ranks that split one model or sequence hold the same samples, which "
            'would count several times. Use parallelism="data" or "sharded".'
        )
    weights = [replica._device_weight for replica in Replica.live if replica._device_weight is not None]
    if not (factor := float(scaling.total_factor())) or not all(weights):
        raise UsageError(
            f"The loss goes through {what}, to which this rank has given filler, or samples of weight 0. "
            "Leave out batches that have fewer samples than there are ranks."
        )
    return factor


differentiable.late_factor = _factor_for_collective


def _end_plain_backward() -> None:
    due = [replica for replica in Replica.live if replica._due]
    # One that may have sent some buckets sends the rest first, since ranks differ in how many.
    due.sort(key=lambda replica: (replica.buckets is None or not replica.buckets.overlaps, replica._number))
    if not due:
        return
    finish_backward()
    fingerprint = due[0].inputs_fingerprint if due[0].parts.data_size > 1 else None
    for replica in due:
        replica._due, replica.inputs_fingerprint = False, None
        replica.reductions += 1
    used, _ = reduce_gradients(
        due, "backward()", fingerprint, _warn_of_equal_batches, mean=True, overlaps=due[0]._is_alone()
    )
    if due[0].crossing:
        average_gradients(due, used)
    for replica in due:
        replica._restore_graphs()
        replica.note_gradient()
    scaling.use_newest_batch()


def _warn_of_equal_batches(fingerprints: list[int | None]) -> None:
    if fingerprints[0] is not None and len(set(fingerprints)) == 1:
        log.warning(
            "Every rank is training on the same batch, so more ranks add nothing. "
            "Give each its share: for batch in model.shard(loader)."
        )
