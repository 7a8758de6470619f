"""DistributedModel, the wrapper that a script puts around its module to train it on all ranks."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dtf.checkpoint.torch import names, pieces
from dtf.checkpoint.torch.weights import whole
from dtf.comm import compat, generators, marks
from dtf.comm.batches import fingerprint, map_tensors, to_device
from dtf.comm.world import coordinator, init, island
from dtf.compress import updates
from dtf.compress.builtin import Sparse
from dtf.compress.codec import Codec
from dtf.errors import UsageError, require_int
from dtf.parallel import compression, loss_weight, norms, scaling
from dtf.parallel.ddp.grad_sync import GradSync, apply_ddp
from dtf.parallel.document_masks import DocumentMasks
from dtf.parallel.flops import TokenCost, token_cost
from dtf.parallel.loader import ShardedLoader
from dtf.parallel.optimizer import OptimizerGuard, check_parameters, parameters_of, watch_all_optimizers
from dtf.parallel.options import Parallelism
from dtf.parallel.parallelize import make_plan, parallelize
from dtf.parallel.pipeline.stages import refuse_call
from dtf.parallel.plain_backward import mark_fp16, watch_backward
from dtf.parallel.precision import LossScale, autocast_dtype, widen_output
from dtf.parallel.quantization import apply_quantization
from dtf.parallel.state import ParallelState
from dtf.rpc import control

# The first optimizer would import it anyway, but by then the garbage collector is running again.
compat.import_compiler()


class DistributedModel(nn.Module):
    """Moves `module` to this rank's device and trains it on all ranks. Its own attributes stay reachable."""

    #: The model that was wrapped.
    module: nn.Module
    _parallel_state: ParallelState
    _grad_sync: GradSync
    _token_cost: TokenCost | None = None
    #: The arguments of torch.compile, if the model is compiled.
    _compile_options: dict[str, Any] | None = None
    #: What CausalLMLoss has learnt about this model.
    _loss_runner: Any = None

    def __init__(
        self,
        module: nn.Module,
        parallelism: Parallelism = "data",
        gradient_compression: compression.Compression = None,
        precision: str | None = None,
        compile: bool = False,
        quantize: str | None = None,
    ) -> None:
        super().__init__()
        world = island()
        if not isinstance(module, nn.Module) or isinstance(module, DistributedModel | DistributedDataParallel):
            raise UsageError(f"DistributedModel takes a plain torch module, not a {type(module).__name__}.")
        plain = compat.uncompiled(module)
        plan = make_plan(plain, parallelism, autocast_dtype(precision, world.device), coordinator())
        if plan.layout.sharded.mixed_precision:
            if precision not in (None, "bf16"):
                raise UsageError(f"Sharded(mixed_precision=True) computes in bf16. Leave out precision={precision!r}.")
            precision = "bf16"
            autocast_dtype(precision, world.device)  # Raises if the device cannot.
        codecs = compression.resolve_codecs(gradient_compression, plan.layout, coordinator())
        cost = token_cost(plain)
        if quantize is not None:
            apply_quantization(plain, quantize, plan.layout, coordinator())
        options = compat.compile_options(module) if plain is not module else None
        if compile and options is None:
            options = {}
        grad_sync = parallelize(plain, plan, codecs, options)
        if init().size > 1 or marks.UNSET in vars(plain) or isinstance(codecs.of_model, Sparse):
            watch_all_optimizers()
        call: Any = module
        if plan.layout.is_split:  # Its blocks are compiled one by one.
            call = plain
        elif compile and plain is module:
            call = torch.compile(plain)
        self._set_up(grad_sync, call, precision)
        grad_sync.coordinator.sync_initial_weights()
        vars(self).update(_token_cost=cost, _compile_options=options)

    def _set_up(self, grad_sync: GradSync, call: Any, precision: str | None) -> None:
        """What a new model and a deep copy have in common. `call` is the module, or its compiled wrapper."""
        world = island()
        self.module = grad_sync.module
        self.training = grad_sync.module.training
        self.register_load_state_dict_pre_hook(_add_module_prefix)  # type: ignore[no-untyped-call]
        vars(self).update(  # Not by assignment, which would make a compiled module a child.
            _world=world,
            _parallel_state=grad_sync.parallel_state,
            _call=call,
            _precision=precision,
            _autocast=autocast_dtype(precision, world.device),
            _grad_sync=grad_sync,
            _document_masks=DocumentMasks(grad_sync.module, grad_sync.parallel_state, self._call_module),
        )
        grad_sync.wrapper = self
        grad_sync.loss_scale = LossScale(world.device) if precision == "fp16" else None
        if grad_sync.loss_scale or grad_sync.parallel_state.splits_passes:
            watch_backward()

    @property
    def data_rank(self) -> int:
        """Which share of the data this rank takes, out of `data_size`."""
        return coordinator().data_rank(self._parallel_state.data_rank)

    @property
    def data_size(self) -> int:
        """Into how many shares the data is divided: fewer than the ranks, where several split one model."""
        return coordinator().data_size(self._parallel_state.data_size)

    @property
    def gradient_compression(self) -> Codec | None:
        """The codec in use."""
        codec = self._grad_sync.coordinator.codec
        return None if codec is None else codec.original

    @property
    def parallelism(self) -> dict[str, int]:
        """The ranks of each kind of parallelism."""
        return self._parallel_state.layout.sizes

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        is_plain_loop, device = self._grad_sync.driver is None, self._world.device
        self._require_values()
        if is_plain_loop:
            self._before_plain_forward(args, kwargs)
        output = self._call_module(args, kwargs and self._document_masks.arguments(kwargs))
        if is_plain_loop and self._grad_sync.loss_scale:
            mark_fp16(output)
        return output if self._autocast is None else widen_output(output, device)

    def _call_module(self, args: Any, kwargs: Any) -> Any:
        args, kwargs = to_device(args, self._world.device), kwargs and to_device(kwargs, self._world.device)
        if self._autocast is None and self._call is self.module:
            output = self._call(*args, **kwargs)
        else:
            with ExitStack() as stack:
                if self._autocast is not None and self._world.device.type != "meta":
                    stack.enter_context(self._autocasting())
                buckets = self._grad_sync.buckets
                if self._call is not self.module and buckets is not None and torch.is_grad_enabled():
                    stack.enter_context(compat.graphs_cut_every(buckets.bucket_bytes))
                output = self._call(*args, **kwargs)
        if self._parallel_state.layout.tensor.loss:
            output = map_tensors(compat.plain_if_scalar, output)
        loss_weight.note_own_losses(self.module, kwargs, output)
        return output

    def _before_plain_forward(self, args: Any, kwargs: Any) -> None:
        grad_sync = self._grad_sync
        generators.seed_per_rank(self.data_rank, self._world.device)
        if not torch.is_grad_enabled():
            return
        grad_sync.refresh()
        scaling.use_batch_of((args, kwargs))
        if grad_sync.loss_scale and not grad_sync.attached and self.training and grad_sync.parameters:
            raise UsageError(
                'precision="fp16" must be able to skip a step that overflows. Call model.attach(optimizer) first.'
            )
        if self._parallel_state.stages is not None:
            refuse_call()
        if grad_sync.reductions < 2 and self._parallel_state.mesh.size("tensor", "context") > 1:
            batch = [self.data_rank, fingerprint((args, kwargs))]
            control.current().gather_and_broadcast("the model's call", batch, _require_same_batch)
        # The second step, since a random first batch is drawn before each rank has a seed of its own.
        if grad_sync.reductions == 1:
            grad_sync.inputs_fingerprint = fingerprint((args, kwargs))

    def _require_values(self) -> None:
        if unset := pieces.unset(self.module):
            raise UsageError(
                f"{min(unset)} was built on the meta device or a dtf.load of it failed, so its values are not known. "
                'Load them with dtf.load, or set them inside `with torch.device("meta")`, after importing dtf.'
            )

    def _autocasting(self) -> torch.autocast:
        may_cache = not self._parallel_state.shards  # The cache would keep a copy of every gathered block.
        return torch.autocast(self._world.device.type, self._autocast, self._autocast is not None, may_cache)

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        self._require_values()
        device = self._world.device
        control.current().gather_and_broadcast("model.generate")
        state = self._parallel_state
        if state.experts is not None and state.stages is not None:
            raise UsageError("A pipeline with expert parallelism cannot generate. Load the model under another layout.")
        with ExitStack() as stack:
            if state.sequences is not None:
                stack.enter_context(state.sequences.whole())
            if state.shards is not None:
                stack.enter_context(state.shards.keeping_gathered() if state.stages else state.shards.generating())
            if state.stages is not None:
                stack.enter_context(state.stages.generation.active())
            stack.enter_context(self._autocasting())
            if state.experts is not None:
                stack.enter_context(state.experts.generating(state.shards.turns if state.shards else None))
            result = self.module.generate(*to_device(args, device), **to_device(kwargs, device))  # type: ignore[operator]
            if state.stages is not None:
                state.stages.generation.require_same(result, is_result=True)
            return result

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside only add to this rank's gradients. The next one outside reduces them all."""
        # Shards are reduced in every pass all the same: else each rank would hold all gradients whole.
        before, self._grad_sync.syncing = self._grad_sync.syncing, self._parallel_state.shards is not None
        try:
            yield
        finally:
            self._grad_sync.syncing = before

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Clip the gradients by their global norm, and return that norm."""
        return norms.clip([self._grad_sync], max_norm, float(norm_type))

    def attach(self, optimizer: torch.optim.Optimizer) -> None:
        """Let `optimizer.step()` skip fp16 overflows, send sparse updates, and refuse unreduced gradients."""
        check_parameters(optimizer)
        self._grad_sync.refresh()
        parameters = parameters_of(optimizer)
        strays = [p for p in parameters if p.requires_grad and not any(sync.owns(p) for sync in GradSync.live)]
        if strays or not any(map(self._grad_sync.owns, parameters)):
            raise UsageError(
                f"The optimizer has a parameter of shape {list((strays or parameters)[0].shape)} that is not in the "
                "model. Make it a part of the model, and build the optimizer from model.parameters()."
            )
        if isinstance(self._grad_sync.reducer.asked, Sparse):
            updates.require_supported(optimizer)
            if not all(self._grad_sync.owns(p) for p in parameters if p.requires_grad):
                raise UsageError(
                    "A model with sparse updates cannot share its optimizer. Give each model its own, or wrap them "
                    "together in an nn.ModuleDict."
                )
        OptimizerGuard.of(optimizer).grad_syncs.add(self._grad_sync)
        self._grad_sync.attached = True

    def shard(self, loader: Iterable[Any], *, batch_dim: int | None = None) -> ShardedLoader:
        """This rank's part of each of `loader`'s batches, so that the model is the same on any number of ranks.

        `batch_dim` holds the samples of ready-made batches. Default: 0, unless a layer has `batch_first=False`.
        """
        if batch_dim is not None:
            require_int("batch_dim", batch_dim, 0)
        is_time_first = not all(getattr(layer, "batch_first", True) for layer in self.module.modules())
        return ShardedLoader(loader, self.data_rank, self.data_size, batch_dim, is_time_first)

    # The wrapper is invisible: its state, names and attributes are those of the module.

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Under a split layout every rank must call this, and gets a copy of the whole model on its CPU."""
        if not self._parallel_state.is_split:
            return self.module.state_dict(*args, **kwargs)
        if kwargs.get("keep_vars") and "destination" in kwargs:  # How dtf asks a module around this one for its pieces.
            return self.module.state_dict(*args, **kwargs)
        if args or kwargs:
            raise UsageError(
                "A split model has no state_dict as a part of another module. On every rank, call its own "
                "state_dict(), or give the outer module to dtf.save."
            )
        return whole.WholeState(self.module).on_every_rank()

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        if not self._parallel_state.is_split:
            result = self.module.load_state_dict(state_dict, strict, assign)
            pieces.unset(self.module).difference_update(state_dict)
            names.drop_residuals(self.module)
            return result
        names.check_fit(self, state_dict, "The state", partial=not strict)
        return names.load_module(self, state_dict.items())

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        named = self.module.named_parameters(*args, **kwargs)
        if self._parallel_state.shards is None:
            return named
        shards = {id(whole): shard for shard, whole in self._parallel_state.shards.gathered}
        return ((name, shards.get(id(parameter), parameter)) for name, parameter in named)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.Tensor]]:
        return self.module.named_buffers(*args, **kwargs)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.named_modules(*args, **kwargs)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        return self.module.named_children()

    def children(self) -> Iterator[nn.Module]:
        yield self.module  # train(), to() and apply() recurse through this, and must reach the module itself.

    def __getitem__(self, key: Any) -> Any:
        container: Any = self.module
        return container[key]

    def __getattr__(self, name: str) -> Any:
        module = vars(self).get("_modules", {}).get("module")
        if module is None or name.startswith("__"):
            return super().__getattr__(name)
        if name == "generate" and (self._parallel_state.is_split or pieces.unset(module)) and hasattr(module, name):
            return self._generate
        return module if name == "module" else getattr(module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_grad_sync" not in vars(self) or name in vars(self) or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)

    def __getstate__(self) -> dict[str, Any]:
        raise UsageError("A DistributedModel cannot be pickled. Use dtf.save(model, path), or pickle model.module.")

    def __deepcopy__(self, memo: dict[int, Any]) -> "DistributedModel":
        if self._parallel_state.is_split:
            raise UsageError("A model that is split over the ranks cannot be copied. Copy the module, and wrap each.")
        module = copy.deepcopy(self.module, memo)
        clone = memo[id(self)] = DistributedModel.__new__(DistributedModel)
        nn.Module.__init__(clone)
        call = module if self._call is self.module else torch.compile(module, **compat.compile_options(self._call))
        grad_sync = apply_ddp(module, self._parallel_state, self._grad_sync.reducer.for_copy(), is_copy=True)
        clone._set_up(grad_sync, call, self._precision)
        vars(clone).update(_token_cost=self._token_cost, _compile_options=self._compile_options)
        return clone


def _require_same_batch(sent: list[Any]) -> None:
    """`sent` has each rank's `data_rank` and batch fingerprint. A `data_rank` must have only one fingerprint."""
    if len(set(map(tuple, sent))) > len(dict(sent)):
        raise UsageError(
            "Ranks that split one model or one sequence must have the same batch, but theirs differ. "
            "Use model.shard(loader), or divide the data by model.data_rank and model.data_size."
        )


def _add_module_prefix(_: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """For a wrapper inside another module, such as an AveragedModel, whose state has the plain names."""
    for name in [name for name in state if name.startswith(prefix)]:
        state[f"{prefix}module.{name.removeprefix(prefix)}"] = state.pop(name)
