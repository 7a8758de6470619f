"""Data parallelism: the hooks that send a model's gradients to the other ranks as the backward pass makes them.

The hooks are on the parameters, so it does not matter by which method or how often the model is called.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, ClassVar

import torch
from torch import nn

from dtf.comm import compat, differentiable, marks
from dtf.comm.world import coordinator, island
from dtf.compress.builtin import Sparse
from dtf.compress.reducer import Reducer
from dtf.compress.updates import NOT_ATTACHED
from dtf.errors import DtfError, UsageError
from dtf.log import get_logger
from dtf.parallel import scaling
from dtf.parallel.ddp import drift, max_norm, norm_trace
from dtf.parallel.ddp.buckets import Buckets
from dtf.parallel.ddp.buffers import Buffers, copy_from_first
from dtf.parallel.ddp.reduction import reduce_gradients
from dtf.parallel.materialize import require_same, require_supported
from dtf.parallel.norms import HandScaling
from dtf.parallel.precision import LossScale
from dtf.parallel.scaling import Factor
from dtf.parallel.state import ParallelState
from dtf.parallel.zero_weight import GradientFilter

log = get_logger()


def apply_ddp(module: nn.Module, state: ParallelState, reducer: Reducer, *, is_copy: bool = False) -> "GradSync":
    """Sum the module's gradients over the ranks that hold the same layers. Every layout ends with this.

    With `is_copy`, the module is a deep copy of a wrapped model, and so already equal on all ranks.
    """
    return GradSync(module, state, reducer, is_copy=is_copy)


class GradSync:
    """Hooks a model's parameters, and passes each gradient to the buckets. Under FSDP it only notes them.

    In a plain loop it also starts the reduction, when the backward pass ends. In a `Run`, the step does that.
    """

    #: All of this process's, since one backward pass can run through several models.
    live: ClassVar["weakref.WeakSet[GradSync]"] = scaling.models
    _numbers = itertools.count()

    def __init__(self, module: nn.Module, parallel_state: ParallelState, reducer: Reducer, *, is_copy: bool) -> None:
        self.module, self.reducer = module, reducer
        self.parallel_state, self.shards = parallel_state, parallel_state.shards
        self.world, self.job_coordinator = island(), coordinator()
        #: Counts the models in the order of their making.
        self.number = next(self._numbers)
        #: The parameters that are trained.
        self.parameters: list[nn.Parameter] = []
        #: Those of them whose gradients come from this rank's samples alone: all but experts.
        self._dense: list[nn.Parameter] = []
        self.buckets: Buckets | None = None
        self.buffers = Buffers(module, parallel_state.peers)
        #: The ids of the parameters that have had a gradient here since the last reduction.
        self.touched: set[int] = set()
        #: While a step of a `Run` is in charge: what to call for each gradient. None in a plain loop.
        self.driver: Callable[[], None] | None = None
        #: The DistributedModel around the module.
        self.wrapper: Any = None
        #: None unless the model computes in fp16.
        self.loss_scale: LossScale | None = None
        #: While a closure runs: for each inner loop of a `Run` in it, the micro-batches' losses and weights.
        self.closure_losses: list[list[tuple[torch.Tensor, Factor]]] | None = None
        #: Whether `model.attach(optimizer)` has been called.
        self.attached = False
        #: False inside `no_sync()`.
        self.syncing = True
        #: In a plain loop: the reductions so far, and whether the running backward pass will end with another.
        self.reductions, self.awaits_reduction = 0, False
        #: Of one batch, for the warning that all ranks train on the same data.
        self.inputs_fingerprint: int | None = None
        #: A weight on the device by which the running backward pass counts.
        self.device_weight: torch.Tensor | None = None
        self.hand_scaling = HandScaling(is_needed=parallel_state.mesh.size("tensor", "pipeline", "expert") > 1)
        #: Under `backward(create_graph=True)`: this rank's own gradients, with their graphs, until they are reduced.
        self._graphs: dict[torch.Tensor, torch.Tensor] = {}
        self._alignments = 0
        self._max_norm_layers: list[nn.Module] = []
        self._filter: GradientFilter | None = None
        #: All parameters by their ids, and the names of those that are trained.
        self._known: dict[int, nn.Parameter] = {id(p): p for p in module.parameters()} if is_copy else {}
        self._trained: dict[int, str] = {}
        #: Fixed, since FSDP swaps them for gathered ones in the module.
        self._named_shards = list(module.named_parameters()) if self.shards else []
        #: What `refresh` saw last: the layers, their `_summary`, and what the buckets were made for.
        self._layers: list[nn.Module] = []
        self._last_summary: Any = None
        self._bucket_layout: tuple[Any, ...] = ()
        self._hooks: list[Any] = []
        self._hooked: set[int] = set()
        self._scaling = False
        self._replace_earlier()
        self.refresh()
        if parallel_state.peers.size > 1 and not is_copy:
            self.buffers.align()
        if self.shards is not None:
            self.shards.on_gathered = self._hook_one
        if parallel_state.experts is not None:
            parallel_state.experts.dispatcher.weights.grad_sync = self
        self.coordinator = self.job_coordinator.for_model(self)
        GradSync.live.add(self)
        vars(module)[marks.GRAD_SYNC] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the module is a plain module."""
        return type(None), ()

    @staticmethod
    def of(model: nn.Module) -> "GradSync | None":
        """The GradSync of a module, or of the module inside a DistributedModel or a torch.compile wrapper."""
        return getattr(model, marks.GRAD_SYNC, None)

    def owns(self, parameter: torch.Tensor) -> bool:
        """Whether the parameter, trained or frozen, is in this model."""
        return id(parameter) in self._known

    def refresh(self) -> None:
        """Follow parameters that were added, frozen, unfrozen or cast since the last call."""
        if self.awaits_reduction and not compat.in_backward():
            self._abandon_backward()
        if self._summary() == self._last_summary:
            return
        self._layers = list(self.module.modules())
        if self.parallel_state.peers.size > 1:
            self._max_norm_layers = max_norm.watch_lookups(self.module)
        everything = [parameter for _, parameter in self.named_parameters()]
        if new := [parameter for parameter in everything if id(parameter) not in self._known]:
            self._add_parameters(new)
            self._known = {id(parameter): parameter for parameter in everything}
        layout = [(id(p), p.dtype, p.stride()) for p in everything if p.requires_grad]
        # A model that is frozen whole, as a GAN's critic is half the time, keeps its buckets.
        if layout and (layout, self.reducer.codec) != self._bucket_layout:
            named = [(name, parameter) for name, parameter in self.named_parameters() if parameter.requires_grad]
            self._bucket_layout, self.parameters = (layout, self.reducer.codec), [parameter for _, parameter in named]
            self._trained = {id(parameter): name for name, parameter in named}
            self.touched.intersection_update(self._trained)
            named = [(name, parameter) for name, parameter in named if not self.parallel_state.is_expert(id(parameter))]
            self._dense = [parameter for _, parameter in named]
            if self.parallel_state.peers.size > 1 and self.shards is None:
                self.buckets = Buckets(named, self.parallel_state.layout.data, self.reducer)
            self._hook()
        self._last_summary = self._summary()

    def named_parameters(self) -> list[tuple[str, nn.Parameter]]:
        """The module's parameters; under FSDP always the shards, even while a block is gathered."""
        return self._named_shards or list(self.module.named_parameters())

    @contextmanager
    def dropping_if_zero(self, weight: torch.Tensor) -> Iterator[None]:
        """Around a backward pass, whose gradients count as zeros if `weight`, on the device, is 0."""
        self.device_weight = weight
        self._filter = None if self.shards else GradientFilter(self._dense, self.buckets, weight)
        try:
            with self.shards.dropping_if_zero(weight) if self.shards else nullcontext():
                yield
        finally:
            gradient_filter, self._filter, self.device_weight = self._filter, None, None
            if gradient_filter is not None:
                gradient_filter.finish()

    def has_hooks_on(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor` is one of this model's parameters, as autograd sees them."""
        return id(tensor) in self._hooked

    def start_scaling(self) -> None:
        """From now on, multiply each arriving gradient by `scaling.total_factor()`."""
        if not self._scaling:
            self._scaling = True
            self._hook()

    def note_gradient(self) -> None:
        """Remember the gradients as dtf leaves them, to tell later whether the script has scaled them."""
        self.hand_scaling.remember(self.parameters)

    def align(self) -> None:
        """After a reduction: make the copies of the model equal, and now and then check that they are."""
        is_due = drift.is_due(self._alignments)
        self._alignments += 1
        if self.parallel_state.peers.size > 1:
            is_strict = self.driver is not None and not self.parallel_state.layout.data.broadcast_buffers
            self.buffers.align(check=is_due and is_strict)
        if is_due:
            self.require_equal_copies()
        else:
            max_norm.shrink_rows(self._max_norm_layers, self.parallel_state.peers)

    def require_equal_copies(self) -> None:
        """Raise if a parameter differs between ranks that should hold the same. All ranks call it together."""
        max_norm.shrink_rows(self._max_norm_layers, self.parallel_state.peers)
        drift.require_equal(self.named_parameters(), list(self.module.named_buffers()), self.parallel_state)

    def _summary(self) -> Any:
        """A cheap value that changes when `refresh` has work to do. Loading a checkpoint can change the codec."""
        outline = [p.requires_grad for _, p in self._named_shards] if self.shards else compat.outline(self._layers)
        return outline, self.reducer.codec

    def used_mask(self) -> int:
        """A bit for each parameter that has a gradient to contribute."""
        for key, parameter in self._known.items():
            if parameter.requires_grad and key not in self._trained and parameter.grad is not None:
                raise UsageError(
                    "A parameter was thawed after its step had begun, so its gradient would not be reduced. "
                    "Set requires_grad before the inner loop; in a plain loop, before calling the model itself."
                )
        return sum(1 << bit for bit, p in enumerate(self.parameters) if id(p) in self.touched and p.grad is not None)

    def _replace_earlier(self) -> None:
        """Retire any earlier GradSync of these parameters."""
        mine = {id(parameter) for parameter in self.module.parameters()}
        for other in list(GradSync.live):
            if other._trained.keys() & mine and not other._known.keys() <= mine:
                raise UsageError(
                    "This module shares trainable parameters with another DistributedModel. Put both in one "
                    "module, such as an nn.ModuleDict, and wrap that."
                )
            if other._known and other._known.keys() <= mine:  # Wrapped again, as when a notebook's cell is rerun.
                other._unhook()
                other.buckets, other.parameters = None, []
                GradSync.live.discard(other)

    def _add_parameters(self, parameters: list[nn.Parameter]) -> None:
        """Check new parameters, and give them rank 0's values."""
        require_supported(self.module)
        self.buffers = Buffers(self.module, self.parallel_state.peers)
        if self.parallel_state.is_split and self._known:
            raise UsageError("A parameter was added to a model that is split over the ranks. Add it before wrapping.")
        if self.world.size > 1 and not self.parallel_state.is_split:
            require_same(parameters)
            copy_from_first(parameters, self.parallel_state.peers)

    def _hook(self) -> None:
        self._unhook()
        for pair in self.shards.gathered if self.shards else zip(self.parameters, self.parameters, strict=True):
            self._hook_one(*pair)

    def _hook_one(self, parameter: nn.Parameter, live: nn.Parameter) -> None:
        """`live` is what autograd sees of `parameter`: itself, unless it is a shard."""
        if not live.is_floating_point() and not live.is_complex():
            return
        was_trained = live.requires_grad  # Torch takes no hook on a frozen tensor, but keeps one.
        live.requires_grad_(True)
        # Weakly, since the garbage collector cannot see through a tensor's hooks.
        hook = partial(_pass_gradient_on, weakref.ref(self), id(parameter))
        self._hooks.append(live.register_post_accumulate_grad_hook(hook))
        if self._scaling and not self.parallel_state.is_expert(id(parameter)):  # See expert/gradient_weights.py.
            self._hooks.append(live.register_hook(scaling.scale_gradient))
        self._hooked.add(id(live))
        live.requires_grad_(was_trained)

    def _unhook(self) -> None:
        self._hooked.clear()
        while self._hooks:
            self._hooks.pop().remove()

    def on_gradient(self, key: int, parameter: torch.Tensor) -> None:
        """The hook that runs when a gradient has been accumulated. `key` is the id of the parameter or its shard."""
        gradient = parameter.grad
        if gradient is None:
            return
        self._note_backward()
        self.touched.add(key)
        if (trace := norm_trace.current) is not None:
            label, is_expert = f"the gradient of {self._trained.get(key)}", self.parallel_state.is_expert(key)
            trace.add_norm("gradient", label, gradient, is_of_micro_batch=not is_expert)
        if gradient.requires_grad and self.world.size > 1:
            self._keep_graph(parameter, gradient)
        if self.parallel_state.is_expert(key):
            return
        if self.buckets is not None:
            self.buckets.note_arrival(parameter)
        if self._filter is not None:
            self._filter.take(parameter, gradient)
        elif self.buckets is not None:
            self.buckets.take(parameter, gradient)

    def note_expert_backward(self) -> None:
        """A backward pass has reached some experts. If only experts are trained, this rank may get no gradient."""
        if self.parameters and not self._dense:
            self._note_backward()

    def _note_backward(self) -> None:
        """Refuse a backward pass that cannot be right, and in a plain loop have it end with a reduction."""
        if self.driver is not None:
            self.driver()
        elif scaling.has_loss_scale() and not self.attached:
            raise UsageError(
                "A loss with an fp16 model in it can overflow the gradients of every model that it reaches. "
                "Call model.attach(optimizer) for each of them first."
            )
        elif not self.attached and isinstance(self.reducer.asked, Sparse):
            raise UsageError(NOT_ATTACHED)
        elif self.syncing and not self.awaits_reduction and self.coordinator.has_peers:
            self.awaits_reduction = True
            if self.buckets is not None:
                self.buckets.expect_last(overlap=self.is_only_model(), mean=True)
            compat.after_backward(_end_plain_backward)

    def _keep_graph(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        if self.parallel_state.is_split:
            raise UsageError(
                'backward(create_graph=True) needs parallelism="data", as no rank has whole gradients. '
                "For a penalty on the gradient of an input, use torch.autograd.grad(..., create_graph=True)."
            )
        earlier = self._graphs.get(parameter)
        self._graphs[parameter] = gradient if earlier is None else earlier + gradient

    def restore_graphs(self) -> None:
        """Make the mean gradients differentiable. Each rank follows its own term, and the next reduction adds those."""
        with torch.enable_grad():
            while self._graphs:
                parameter, own = self._graphs.popitem()
                parameter.grad = own - own.detach() + parameter.grad  # type: ignore[operator]

    def is_only_model(self) -> bool:
        """Whether no other model is trained. If one is, buckets wait, or ranks could send them in different orders."""
        return not any(other.reductions or other.awaits_reduction for other in GradSync.live if other is not self)

    def _abandon_backward(self) -> None:
        self.awaits_reduction = False
        if self.buckets is not None and self.buckets.in_flight:
            raise DtfError(
                f"A backward pass on rank {self.world.rank} failed after it had sent some gradients, "
                "so the replicas cannot go on together. Resume from a checkpoint."
            )


def _pass_gradient_on(reference: "weakref.ref[GradSync]", key: int, parameter: torch.Tensor) -> None:
    if (grad_sync := reference()) is not None:
        grad_sync.on_gradient(key, parameter)


def in_order(grad_syncs: Iterable[GradSync]) -> list[GradSync]:
    """In the order of their making, which is the same on every rank."""
    return sorted(grad_syncs, key=lambda grad_sync: grad_sync.number)


def finish_backward() -> None:
    """After a backward pass: let every sharded model reduce and free what it kept for a double backward."""
    for grad_sync in in_order(GradSync.live):
        if grad_sync.shards is not None:
            grad_sync.shards.finish_backward()


def _factor_for_collective(what: str, is_whole_job: bool) -> float:
    """The factor by which this rank's gradients will be scaled, which a differentiable collective must allow for."""
    repeats = any(sync.parallel_state.mesh.size("tensor", "pipeline", "context") > 1 for sync in GradSync.live)
    if repeats and is_whole_job and not what.startswith("all_reduce"):
        raise UsageError(
            f"The loss goes through {what}, but ranks that split one model or sequence hold the same samples, which "
            'would count several times. Use parallelism="data" or "sharded".'
        )
    weights = [grad_sync.device_weight for grad_sync in GradSync.live if grad_sync.device_weight is not None]
    if not (factor := float(scaling.total_factor())) or not all(weights):
        raise UsageError(
            f"The loss goes through {what}, to which this rank has given filler, or samples of weight 0. "
            "Leave out batches that have fewer samples than there are ranks."
        )
    if norm_trace.current is not None:
        norm_trace.current.has_collective = True
    return factor


differentiable.late_factor = _factor_for_collective


def _end_plain_backward() -> None:
    """At the end of a plain loop's backward pass: average the gradients of every model that it reached."""
    due = [grad_sync for grad_sync in GradSync.live if grad_sync.awaits_reduction]
    # A model that may have sent some buckets sends the rest first, since ranks differ in how many.
    due.sort(key=lambda grad_sync: (grad_sync.buckets is None or not grad_sync.buckets.overlaps, grad_sync.number))
    if not due:
        return
    finish_backward()
    fingerprint = due[0].inputs_fingerprint if due[0].parallel_state.data_size > 1 else None
    for grad_sync in due:
        grad_sync.awaits_reduction, grad_sync.inputs_fingerprint = False, None
        grad_sync.reductions += 1
    used, _ = reduce_gradients(
        due, "backward()", fingerprint, _common, _warn_of_equal_batches, mean=True, overlaps=due[0].is_only_model()
    )
    due[0].job_coordinator.finish_plain_backward(due, used)
    for grad_sync in due:
        grad_sync.restore_graphs()
        grad_sync.note_gradient()
    scaling.use_newest_batch()


def _common(fingerprints: list[int | None]) -> int | None:
    return fingerprints[0] if len(set(fingerprints)) == 1 else None


def _warn_of_equal_batches(common_fingerprint: int | None) -> None:
    if common_fingerprint is not None:
        log.warning(
            "Every rank is training on the same batch, so more ranks add nothing. "
            "Give each its share: for batch in model.shard(loader)."
        )
