"""torch.compile for a model that is split over the ranks: each block, and then the head with the loss.

No graph can span the blocks, between which FSDP and a pipeline have to act. Dynamo compiles no part of a function
whose loop has such a break, so the module that calls the blocks stays eager.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from dtf.comm import compat
from dtf.comm.batches import map_tensors
from dtf.log import get_logger
from dtf.parallel import blocks
from dtf.parallel.activation_checkpointing import turn_off_default_cache
from dtf.parallel.options import Layout

#: Keyword arguments of torch.compile.
Options = dict[str, Any]


def apply_compile(module: nn.Module, options: Options, layout: Layout) -> None:
    """Compile each block, and the head with the loss.

    Call this before anything else intercepts a forward, so that only the model's own code is compiled.
    """
    if layout.sizes["pipeline"] > 1 or layout.sharded.activation_checkpointing:
        options = _without_cuda_graphs(options)
    compiled = functools.cache(functools.partial(torch.compile, **options))
    stack = blocks.main_stack(module)
    layers = blocks.repeated(stack) or [block for block in stack if blocks.count_parameters(block.module)]
    for block in layers:
        _compile_forward(block.module, compiled)
    callers = {_caller(module, block) for found in blocks.block_lists(module) for block in found}
    # Under context parallelism, the code after the blocks may get a SplitSequence, which cannot be compiled.
    if module in callers or layout.sizes["context"] > 1:
        _CompiledLoss(module, layers[-1].module, compiled(_cross_entropy))
    else:
        for caller in callers:
            blocks.intercept(caller, _eagerly)
        _compile_forward(module, compiled)
    turn_off_default_cache(module)  # Each block has its own place in it, and so would need its own graph.


def _without_cuda_graphs(options: Options) -> Options:
    if not options.get("options", {}).get("triton.cudagraphs"):
        return options
    get_logger().warning(
        "A pipeline and activation checkpointing run a block again while its last results are still needed, which a "
        "CUDA graph would overwrite. The model is compiled with its other options, and without CUDA graphs."
    )
    return {**options, "options": {**options["options"], "triton.cudagraphs": False}}


def _copy_out_of_cuda_graph(output: torch.Tensor) -> torch.Tensor:
    """With no backward pass to come, the next block's CUDA graph would overwrite its own input."""
    return output.clone() if not output.requires_grad and compat.uses_cuda_graphs(output.device) else output


def _compile_forward(layer: nn.Module, compiled: Callable[[Any], Any]) -> None:
    def forward(*args: Any, **kwargs: Any) -> Any:
        # Mostly the class's own, so that all blocks of a kind share one compilation.
        output = compiled(own)(*args, **kwargs) if own else compiled(type(layer).forward)(layer, *args, **kwargs)
        return map_tensors(_copy_out_of_cuda_graph, output)

    own = vars(layer).get("forward")
    vars(layer)["forward"] = functools.update_wrapper(forward, layer.forward)


def _caller(module: nn.Module, block: blocks.Block) -> nn.Module:
    """The nearest module around `block` that has a forward."""
    name = block.name
    while name:
        name = name.rpartition(".")[0]
        if type(found := module.get_submodule(name)).forward is not nn.Module.forward:
            return found
    return module


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _eagerly(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _cross_entropy(*args: Any, **kwargs: Any) -> torch.Tensor:
    return F.cross_entropy(*args, **kwargs)


class _CompiledLoss(TorchFunctionMode):
    """For a model that calls its blocks, its head and its loss from one forward, as nanoGPT does.

    The cross-entropy after its last block is compiled by itself. Eager, it would make float32 copies of the logits.
    """

    def __init__(self, module: nn.Module, last_block: nn.Module, cross_entropy: Callable[..., Any]) -> None:
        super().__init__()
        self._cross_entropy = cross_entropy
        self._call: ExitStack | None = None
        blocks.intercept(module, self._forward)
        last_block.register_forward_hook(self._begin)

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as self._call:
            self._call.callback(setattr, self, "_call", None)
            return forward(*args, **kwargs)

    def _begin(self, *_: Any) -> None:
        if (call := self._call) is not None:
            self._call = None
            call.enter_context(self)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Logits that tensor parallelism has left split have a cross-entropy of their own.
        is_plain_loss = func is F.cross_entropy and type(args[0]) is torch.Tensor
        return (self._cross_entropy if is_plain_loss else func)(*args, **kwargs or {})
