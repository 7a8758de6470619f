"""DistributedModel."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dtf.comm import compat, generators
from dtf.comm.batches import fingerprint, map_tensors, to_device
from dtf.comm.world import init
from dtf.errors import UsageError
from dtf.parallel.buckets import Data
from dtf.parallel.loader import ShardedLoader
from dtf.parallel.optimizer import Guard, parameters_of
from dtf.parallel.precision import LossScale, ScaledTensor, autocast_dtype, widen
from dtf.parallel.replica import Replica

# The first optimizer would import it anyway, but by then the garbage collector is running again.
compat.import_compiler()


class DistributedModel(nn.Module):
    """Moves `module` to this rank's device and trains it on all ranks. Its own attributes stay reachable."""

    module: nn.Module

    def __init__(
        self,
        module: nn.Module,
        parallelism: str | Data | Mapping[str, int] = "data",
        gradient_compression: Any = None,
        precision: str | None = None,
        compile: bool = False,
    ) -> None:
        super().__init__()
        world = init()
        if not isinstance(module, nn.Module) or isinstance(module, DistributedModel | DistributedDataParallel):
            raise UsageError(f"DistributedModel takes a plain torch module, not a {type(module).__name__}.")
        if not isinstance(parallelism, Data) and parallelism not in ("data", {"data": world.size}):
            raise UsageError(f'parallelism must be "data" or dtf.Data(...); this dtf has no {parallelism!r}.')
        if gradient_compression:
            raise UsageError("This dtf has no gradient compression. Leave out gradient_compression=.")
        options = parallelism if isinstance(parallelism, Data) else Data()
        autocast_dtype(precision, world.device)
        plain = compat.uncompiled(module)
        plain.to(world.device)
        self._set_up(plain, torch.compile(plain) if compile and plain is module else module, options, precision)

    def _set_up(
        self, module: nn.Module, call: Any, options: Data, precision: str | None, is_copy: bool = False
    ) -> None:
        world = init()
        self.module = module
        self.training = module.training
        vars(self).update(  # Not by assignment, which would make a compiled module a child.
            _world=world,
            _call=call,
            _precision=precision,
            _autocast=autocast_dtype(precision, world.device),
            _loss_scale=LossScale(world.device) if precision == "fp16" else None,
            _replica=Replica(module, world, options, is_copy=is_copy),
        )
        self._replica.wrapper = self
        self.register_load_state_dict_pre_hook(_add_module_prefix)  # type: ignore[no-untyped-call]

    @property
    def data_rank(self) -> int:
        """Which share of the data this rank takes, out of `data_size`."""
        return init().rank

    @property
    def data_size(self) -> int:
        return init().size

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        world, replica = self._world, self._replica
        plain_loop = replica.driver is None
        if plain_loop:
            self._before_plain_forward(args, kwargs)
        if self._loss_scale is not None:
            args, kwargs = map_tensors(ScaledTensor.unmark, (args, kwargs))
        args = to_device(args, world.device)
        kwargs = kwargs and to_device(kwargs, world.device)
        if self._autocast is None and self._call is self.module:
            return self._call(*args, **kwargs)
        with ExitStack() as stack:
            if self._autocast is not None and world.device.type != "meta":
                stack.enter_context(torch.autocast(world.device.type, self._autocast))
            if self._call is not self.module and replica.buckets is not None and torch.is_grad_enabled():
                stack.enter_context(compat.graphs_cut_every(int(self._replica.options.bucket_mb * 2**20)))
            output = self._call(*args, **kwargs)
        if self._autocast is not None:
            output = map_tensors(widen, output)
        return map_tensors(ScaledTensor.mark, output) if plain_loop and self._loss_scale is not None else output

    def _before_plain_forward(self, args: Any, kwargs: Any) -> None:
        replica = self._replica
        generators.part(self._world.rank, self._world.device)
        if not torch.is_grad_enabled():
            return
        replica.refresh()
        if self._loss_scale is not None and not replica.attached and self.training and replica.parameters:
            raise UsageError(
                'precision="fp16" must be able to skip a step that overflows. Call model.attach(optimizer) first.'
            )
        # The second step, since a random first batch is drawn before the generators part.
        if replica.reductions == 1:
            replica.inputs_fingerprint = fingerprint((args, kwargs))

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside only add to this rank's gradients. The next one outside reduces them all."""
        before, self._replica.syncing = self._replica.syncing, False
        try:
            yield
        finally:
            self._replica.syncing = before

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Clip the gradients by their global norm, and return that norm."""
        return nn.utils.clip_grad_norm_(self.module.parameters(), max_norm, norm_type)

    def attach(self, optimizer: torch.optim.Optimizer) -> None:
        """Let `optimizer.step()` skip fp16 overflows, and refuse gradients that are not reduced."""
        self._replica.refresh()
        parameters = parameters_of(optimizer)
        strays = [p for p in parameters if p.requires_grad and not any(r.owns(p) for r in Replica.live)]
        if strays or not any(map(self._replica.owns, parameters)):
            raise UsageError(
                f"The optimizer has a parameter of shape {list((strays or parameters)[0].shape)} that is not in the "
                "model. Make it a part of the model, and build the optimizer from model.parameters()."
            )
        Guard.of(optimizer).replicas.add(self._replica)
        self._replica.attached = True

    def shard(self, loader: Iterable[Any]) -> ShardedLoader:
        """This rank's part of each of `loader`'s batches, so that the model is the same on any number of ranks."""
        return ShardedLoader(loader, self._world)

    # What follows makes the wrapper invisible: names, attributes and copies are those of the module.

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return self.module.named_parameters(*args, **kwargs)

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
        return module if name == "module" else getattr(module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_replica" not in vars(self) or name in vars(self) or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> "DistributedModel":
        module = copy.deepcopy(self.module, memo)
        twin = memo[id(self)] = DistributedModel.__new__(DistributedModel)
        nn.Module.__init__(twin)
        call = module if self._call is self.module else torch.compile(module)
        twin._set_up(module, call, self._replica.options, self._precision, is_copy=True)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        raise UsageError("A DistributedModel cannot be pickled. Use dtf.save(model, path), or pickle model.module.")


def _add_module_prefix(_: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """For a wrapper inside another module, such as an AveragedModel, whose state has the plain names."""
    for name in [name for name in state if name.startswith(prefix)]:
        state[f"{prefix}module.{name.removeprefix(prefix)}"] = state.pop(name)
