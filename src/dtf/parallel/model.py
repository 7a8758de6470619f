"""DistributedModel."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dtf.comm import compat, generators, islands
from dtf.comm.batches import fingerprint, map_tensors, to_device
from dtf.comm.world import init, island
from dtf.compress import updates
from dtf.compress.builtin import Sparse
from dtf.compress.codec import Codec
from dtf.compress.reducer import Reducer
from dtf.errors import UsageError, require_int
from dtf.link import control
from dtf.parallel import compression, loss_weight, norms, scaling
from dtf.parallel.crossing import Crossing
from dtf.parallel.facade import Facade, prepare_layers
from dtf.parallel.flops import TokenCost, token_cost
from dtf.parallel.loader import ShardedLoader
from dtf.parallel.optimizer import Guard, check_parameters, parameters_of, watch_all_optimizers
from dtf.parallel.options import Parallelism
from dtf.parallel.parts import Parts, draw_up
from dtf.parallel.pipeline.stages import refuse_call
from dtf.parallel.plain_backward import mark_fp16, watch_backward
from dtf.parallel.precision import LossScale, autocast_dtype, widen_output
from dtf.parallel.replica import Replica

# The first optimizer would import it anyway, but by then the garbage collector is running again.
compat.import_compiler()


class DistributedModel(Facade):
    """Moves `module` to this rank's device and trains it on all ranks. Its own attributes stay reachable."""

    _token_cost: TokenCost | None = None
    _is_compiled = False

    def __init__(
        self,
        module: nn.Module,
        parallelism: Parallelism = "data",
        gradient_compression: compression.Compression = None,
        precision: str | None = None,
        compile: bool = False,
    ) -> None:
        super().__init__()
        world = island()
        if not isinstance(module, nn.Module) or isinstance(module, DistributedModel | DistributedDataParallel):
            raise UsageError(f"DistributedModel takes a plain torch module, not a {type(module).__name__}.")
        plain = compat.uncompiled(module)
        blueprint = draw_up(plain, parallelism, autocast_dtype(precision, world.device))
        if blueprint.layout.sharded.mixed_precision:
            if precision not in (None, "bf16"):
                raise UsageError(f"Sharded(mixed_precision=True) computes in bf16. Leave out precision={precision!r}.")
            autocast_dtype(precision := "bf16", world.device)
        codec = compression.settle(gradient_compression, blueprint.layout)
        cost = token_cost(plain)
        options = compat.compile_options(module) if plain is not module else None
        if compile and options is None:
            options = {}
        parts = Parts(plain, blueprint, compile=options)
        if init().size > 1 or "_dtf_unset" in vars(plain) or isinstance(codec, Sparse):
            watch_all_optimizers()
        call = plain if parts.is_split else torch.compile(plain) if compile and plain is module else module
        self._set_up(plain, call, parts, compression.build_reducer(plain, parts, codec), precision)
        vars(self).update(_token_cost=cost, _is_compiled=options is not None)

    def _set_up(
        self, module: nn.Module, call: Any, parts: Parts, reducer: Reducer, precision: str | None, is_copy: bool = False
    ) -> None:
        world = island()
        prepare_layers(module)
        self.module = module
        self.training = module.training
        vars(self).update(  # Not by assignment, which would make a compiled module a child.
            _world=world,
            _parts=parts,
            _call=call,
            _precision=precision,
            _autocast=autocast_dtype(precision, world.device),
            _loss_scale=LossScale(world.device) if precision == "fp16" else None,
            _replica=Replica(module, world, parts, reducer, is_copy=is_copy),
        )
        self._replica.wrapper = self
        if self._loss_scale is not None or parts.splits_passes:
            watch_backward()
        if (across := islands.current()) is not None:
            self._replica.crossing = Crossing(module, reducer.asked, is_split=parts.is_split)
            if not is_copy:
                self._replica.crossing.equalise(across)

    @property
    def data_rank(self) -> int:
        """Which share of the data this rank takes, out of `data_size`."""
        return init().rank if islands.current() else self._parts.data_rank

    @property
    def data_size(self) -> int:
        """Into how many shares the data is divided: fewer than the ranks, where several split one model."""
        return init().size if islands.current() else self._parts.data_size

    @property
    def gradient_compression(self) -> Codec | None:
        """The codec in use."""
        return (self._replica.crossing or self._replica.reducer).codec  # type: ignore[no-any-return]

    @property
    def parallelism(self) -> dict[str, int]:
        """The ranks of each kind of parallelism."""
        return self._parts.layout.sizes

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        is_plain_loop, device = self._replica.driver is None, self._world.device
        self._require_values()
        if is_plain_loop:
            self._before_plain_forward(args, kwargs)
        output = self._call_module(to_device(args, device), kwargs and to_device(kwargs, device))
        if is_plain_loop and self._loss_scale is not None:
            mark_fp16(output)
        return output if self._autocast is None else widen_output(output, device)

    def _call_module(self, args: Any, kwargs: Any) -> Any:
        if self._autocast is None and self._call is self.module:
            output = self._call(*args, **kwargs)
        else:
            with ExitStack() as stack:
                if self._autocast is not None and self._world.device.type != "meta":
                    stack.enter_context(self._autocasting())
                buckets = self._replica.buckets
                if self._call is not self.module and buckets is not None and torch.is_grad_enabled():
                    stack.enter_context(compat.graphs_cut_every(buckets.bucket_bytes))
                output = self._call(*args, **kwargs)
        if self._parts.layout.tensor.loss:
            output = map_tensors(compat.plain_if_scalar, output)
        loss_weight.note_own_losses(self.module, kwargs, output)
        return output

    def _before_plain_forward(self, args: Any, kwargs: Any) -> None:
        replica = self._replica
        generators.part(self.data_rank, self._world.device)
        if not torch.is_grad_enabled():
            return
        replica.refresh()
        scaling.use_batch_of((args, kwargs))
        if self._loss_scale is not None and not replica.attached and self.training and replica.parameters:
            raise UsageError(
                'precision="fp16" must be able to skip a step that overflows. Call model.attach(optimizer) first.'
            )
        if self._parts.stages is not None:
            refuse_call()
        if replica.reductions < 2 and self._parts.mesh.size("tensor", "context") > 1:
            control.current().meet(
                "the model's call", [self.data_rank, fingerprint((args, kwargs))], _require_same_batch
            )
        # The second step, since a random first batch is drawn before the generators part.
        if replica.reductions == 1:
            replica.inputs_fingerprint = fingerprint((args, kwargs))

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside only add to this rank's gradients. The next one outside reduces them all."""
        # Shards are reduced in every pass all the same: else each rank would hold all gradients whole.
        before, self._replica.syncing = self._replica.syncing, self._parts.shards is not None
        try:
            yield
        finally:
            self._replica.syncing = before

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Clip the gradients by their global norm, and return that norm."""
        return norms.clip([self._replica], max_norm, float(norm_type))

    def attach(self, optimizer: torch.optim.Optimizer) -> None:
        """Let `optimizer.step()` skip fp16 overflows, send sparse updates, and refuse unreduced gradients."""
        check_parameters(optimizer)
        self._replica.refresh()
        parameters = parameters_of(optimizer)
        strays = [p for p in parameters if p.requires_grad and not any(r.owns(p) for r in Replica.live)]
        if strays or not any(map(self._replica.owns, parameters)):
            raise UsageError(
                f"The optimizer has a parameter of shape {list((strays or parameters)[0].shape)} that is not in the "
                "model. Make it a part of the model, and build the optimizer from model.parameters()."
            )
        if isinstance(self._replica.reducer.asked, Sparse):
            updates.require_supported(optimizer)
            if not all(self._replica.owns(p) for p in parameters if p.requires_grad):
                raise UsageError(
                    "A model with sparse updates cannot share its optimizer. Give each model its own, or wrap them "
                    "together in an nn.ModuleDict."
                )
        Guard.of(optimizer).replicas.add(self._replica)
        self._replica.attached = True

    def shard(self, loader: Iterable[Any], *, batch_dim: int | None = None) -> ShardedLoader:
        """This rank's part of each of `loader`'s batches, so that the model is the same on any number of ranks.

        `batch_dim` holds the samples of ready-made batches. Default: 0, unless a layer has `batch_first=False`.
        """
        if batch_dim is not None:
            require_int("batch_dim", batch_dim, 0)
        is_time_first = not all(getattr(layer, "batch_first", True) for layer in self.module.modules())
        return ShardedLoader(loader, self._world.device, self.data_rank, self.data_size, batch_dim, is_time_first)

    def __deepcopy__(self, memo: dict[int, Any]) -> "DistributedModel":
        if self._parts.is_split:
            raise UsageError("A model that is split over the ranks cannot be copied. Copy the module, and wrap each.")
        module = copy.deepcopy(self.module, memo)
        twin = memo[id(self)] = DistributedModel.__new__(DistributedModel)
        Facade.__init__(twin)
        call = module if self._call is self.module else torch.compile(module, **compat.compile_options(self._call))
        twin._set_up(module, call, self._parts, self._replica.reducer.twin(), self._precision, is_copy=True)
        return twin


def _require_same_batch(sent: list[Any]) -> None:
    if len(set(map(tuple, sent))) > len(dict(sent)):
        raise UsageError(
            "Ranks that split one model or one sequence must have the same batch, but theirs differ. "
            "Use model.shard(loader), or divide the data by model.data_rank and model.data_size."
        )
