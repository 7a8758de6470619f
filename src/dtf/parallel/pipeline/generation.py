"""Calls of a pipelined model that return its real output on every rank, as `generate` needs.

Every rank runs the same `generate`. In each call of the model it runs its own blocks and skips the others, and then
takes the last rank's output. So all ranks choose the same tokens, and each caches only its own blocks' keys and values.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dtf.comm import compat, generators, messages
from dtf.comm.batches import fingerprint, map_tensors, tensors_in
from dtf.comm.world import island
from dtf.errors import UsageError
from dtf.parallel import blocks
from dtf.parallel.pipeline.p2p import Activation, PipelineP2P
from dtf.parallel.pipeline.plan import PipelinePlan
from dtf.parallel.pipeline.proxies import BlockProxy, form_of, in_form, stage_input, with_received
from dtf.parallel.pipeline.schedules import Action

#: Transformers' layers of a cache of which other layers need only the length.
_PLAIN_CACHE_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_CPU = torch.device("cpu")


class Generation:
    """Runs all of a rank's stages in one call of the model, with no gradients."""

    def __init__(self, module: nn.Module, plan: PipelinePlan, rank: int, p2p: PipelineP2P) -> None:
        self._module, self._plan, self._rank, self._p2p = module, plan, rank, p2p
        self.is_active = self._in_call = False
        #: The input of this rank's next stage, if it has arrived.
        self._received: Tensor | None = None
        #: What the blocks return, as in `Pass`.
        self._form = 0
        #: The later stages whose first block the running call has not reached.
        self._unreached: set[int] = set()

    @contextmanager
    def active(self) -> Iterator[None]:
        """A context in which all ranks of a pipeline call the model with the same arguments, any number of times."""
        if self.is_active:
            yield
            return
        self._share_generators()
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            self._prepare_outer_layers(stack)
            self._install_proxies(stack)
            self.is_active = True
            try:
                yield
            finally:
                self.is_active = False

    def require_same(self, value: Any, *, is_result: bool) -> None:
        """Raise unless all ranks of the pipeline have the same arguments for a call, or all have the same result."""
        found = messages.all_gather([is_result, fingerprint(value)], self._p2p.host_group, _CPU)
        if found.count(found[0]) != len(found):
            raise UsageError(
                "The stages of a pipeline must generate from the same prompt and choose the same tokens, but theirs "
                "differ. Divide prompts by model.data_rank, and seed a torch.Generator alike on all ranks."
            )

    def _share_generators(self) -> None:
        """Give every rank the first rank's random state, so that all sample alike."""
        device, group = island().device, self._p2p.host_group
        state = generators.get_state(device) if self._rank == 0 else None
        generators.set_state(messages.broadcast(state, dist.get_global_rank(group, 0), group, _CPU), device)

    def _prepare_outer_layers(self, stack: ExitStack) -> None:
        """Wrap the modules around the blocks, and guard the layers beside them."""
        plan, names = self._plan, {block.name for block in self._plan.stack}
        holders = {name.rpartition(".")[0]: ranks for name, ranks in plan.holders.items() if len(ranks) < plan.ranks}
        forwards: dict[nn.Module, Callable[..., Any]] = {}
        for name, layer in self._module.named_modules():
            if blocks.enclosing(name, names):
                continue
            # PEFT's generate calls the model inside it, and not the outermost module.
            if all(blocks.within(block, name) for block in names):
                forwards[layer] = functools.update_wrapper(functools.partial(self._call, layer.forward), layer.forward)
            elif name in holders:
                stack.enter_context(layer.register_forward_pre_hook(functools.partial(self._require_call, name)))
                if isinstance(layer, nn.Linear) and self._rank not in holders[name]:
                    forwards[layer] = functools.partial(_skip_linear, layer)
            if hasattr(layer, "running_mean"):  # Most ranks would collect statistics of placeholders.
                for buffer in layer.buffers():
                    stack.callback(buffer.copy_, buffer.clone())
        stack.enter_context(blocks.replacing_forwards(forwards))

    def _install_proxies(self, stack: ExitStack) -> None:
        for stage, run in enumerate(self._plan.runs()):
            for block in run:
                parent, _, key = block.name.rpartition(".")
                children = compat.child_table(self._module.get_submodule(parent))
                stack.callback(children.__setitem__, key, children[key])
                children[key] = BlockProxy(block.module, functools.partial(self._block, block, stage, block is run[0]))

    def _require_call(self, name: str, *_: Any) -> None:
        if not self._in_call:
            raise UsageError(
                f"{name} is called outside the model's forward, but only some stages of the pipeline hold it. "
                "Call the model itself, or for a layer outside the blocks use dtf.Pipeline(shared=[NAME])."
            )

    def _call(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._in_call:
            return forward(*args, **kwargs)
        self.require_same((args, kwargs), is_result=False)
        self._in_call, self._received, self._unreached = True, None, set(range(1, self._plan.stages))
        try:
            output = forward(*args, **kwargs)
        finally:
            self._in_call = False
        if self._unreached:
            name = self._plan.runs()[min(self._unreached)][0].name
            raise UsageError(f"The model returned without calling {name}, where a stage begins. Cut elsewhere.")
        output = map_tensors(lambda own: self._p2p.broadcast_from_last(own, 0)[0], output)
        if any(tensor.isnan().any() for tensor in tensors_in(output)):
            raise UsageError(
                "The model's output has a NaN. If its weights are finite, it uses or returns something from another "
                "pipeline stage, such as a block's keys and values. Keep a cache inside its block, or use none."
            )
        if self._module.training:  # Each stage's dropout has drawn numbers of its own.
            self._share_generators()
        return output

    def _block(self, block: blocks.Block, stage: int, begins_stage: bool, /, *args: Any, **kwargs: Any) -> Any:
        self._require_call(block.name)
        is_own = stage % self._plan.ranks == self._rank
        if begins_stage:
            self._unreached.discard(stage)
            if stage == 0 and not is_own:  # Early, since its header tells what the skipped blocks must return.
                self._receive(self._rank)
            elif stage and is_own:
                args, kwargs = with_received(block.module, self._take_input(stage), args, kwargs)
            if stage and (stage - 1) % self._plan.ranks == self._rank:
                source = Action(True, stage - 1, 0)
                self._p2p.put_activation(
                    source, Activation(stage_input(block.name, args, kwargs).detach(), self._form, {})
                )
                self._p2p.send(source)
        if is_own:
            output = block.module(*args, **kwargs)
            self._form = form_of(output)
        else:
            output = self._skip(block.module, args, kwargs)
        if block is self._plan.stack[-1]:  # The code after the blocks needs the real shape.
            hidden, form = self._p2p.broadcast_from_last(tensors_in(output)[0], self._form)
            return output if is_own else in_form(hidden, form)
        return output

    def _receive(self, stage: int) -> Tensor:
        self._p2p.receive(action := Action(True, stage, 0))
        activation = self._p2p.take_activation(action)
        self._received, self._form = activation.hidden, activation.form
        return activation.hidden

    def _take_input(self, stage: int) -> Tensor:
        received = self._receive(stage) if self._received is None else self._received
        self._received = None
        return received

    def _skip(self, block: nn.Module, args: Any, kwargs: Any) -> Any:
        like = blocks.first_input(args, kwargs)
        if not (isinstance(like, Tensor) and like.is_floating_point()):
            like = torch.empty((), device=island().device) if self._received is None else self._received
        for value in (*args, *kwargs.values()):
            if blocks.inherits(value, "Cache"):
                _extend_cache(value, block, like)
        return in_form(torch.full_like(like, torch.nan), self._form)


def _extend_cache(cache: Any, block: nn.Module, hidden: Tensor) -> None:
    """Add one number a token to a skipped block's cache. Transformers makes masks and positions from its length."""
    indices = {index for layer in block.modules() if (index := getattr(layer, "layer_idx", None)) is not None}
    if not indices or any(type(layer).__name__ not in _PLAIN_CACHE_LAYERS for layer in cache.layers):
        raise UsageError(
            "A pipeline generates only with Transformers' default cache of keys and values, in blocks that have a "
            "layer_idx. Leave out cache_implementation, or pass use_cache=False."
        )
    placeholder = hidden.new_full((hidden.shape[0], 1, hidden.shape[1], 1), torch.nan)
    for index in sorted(indices):
        cache.update(placeholder, placeholder, index)


def _skip_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    """In place of another stage's layer, whose kernel would first make the placeholder of its weight contiguous."""
    return x.new_full((), torch.nan).expand(*x.shape[:-1], layer.out_features).clone()
