"""Errors for a script that uses a weight or a result of which this rank has only a part.

Blocks can hand a result to the loss through a list, a global or an attribute. Whichever way it took, the loss's graph
then reaches into the blocks past their output.
"""

import gc
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from dtf.checkpoint.torch import pieces
from dtf.checkpoint.torch.weights import adapters, whole
from dtf.comm import compat, marks
from dtf.comm.batches import map_tensors, tensors_in
from dtf.errors import UsageError
from dtf.parallel import blocks
from dtf.parallel.graph import edges_behind, leaves_of
from dtf.parallel.parallel_plan import ParallelPlan
from dtf.parallel.pipeline.auxiliary import ROUTER_LOGITS, AuxiliaryOutputs
from dtf.parallel.pipeline.stages import Stages
from dtf.parallel.tensor.layers import ParallelLayer

#: In the metadata of a node that made an output of some blocks: for each such output, its number and their nodes.
_BLOCKS = "dtf blocks"
#: Behind these nodes, split weights are used as the layout intends, or the graph cannot be read.
_OPAQUE = (
    *("_ExchangeBackward", "_PrecomputedGradientsBackward", compat.FROM_LOCAL_NODE),
    *(compat.COMPILED_NODE, compat.TRACED_FUNCTION_NODE),
)
_FIX = (
    "Detach it if it is not part of the loss. In a pipeline, let the block return it as a scalar, after its hidden "
    'states. Else use "data", "sharded" or dtf.Tensor(sequence=False).'
)
#: Transformers' options for collecting results from inside the blocks.
_COLLECTING = (ROUTER_LOGITS, "output_hidden_states", "output_attentions")
#: The outputs of FSDP's passes through skipped blocks, which look like auxiliary losses and are none.
dummy_outputs: Any = WeakIdKeyDictionary()


class SplitChecks:
    """Hooks a model whose forward pass spans several ranks, and checks its losses and gradients.

    Make this last, so that its hooks are outermost.
    """

    def __init__(
        self, module: nn.Module, plan: ParallelPlan, stages: Stages | None, tensor_layers: dict[str, ParallelLayer]
    ) -> None:
        self._tensor_layers = tensor_layers
        weights = {name: compat.parameter_table(module.get_submodule(name)).get("weight") for name in tensor_layers}
        uses = Counter(map(id, weights.values()))
        #: By the ids of their weights, the names of the tensor-parallel layers that have had no gradient yet.
        self._unchecked = {
            id(weight): name for name, weight in weights.items() if weight is not None and uses[id(weight)] == 1
        }
        #: By their ids, the names of the parameters that are a part of what other ranks hold.
        self._partial = {id(p): name for name, p in module.named_parameters() if plan.is_partial(name)}
        splits_sequence = plan.layout.sizes["context"] > 1 or bool(plan.tensor and plan.layout.tensor.sequence)
        refused = list(_COLLECTING if splits_sequence or stages else ())
        if plan.layout.sizes["context"] > 1 and not plan.layout.tensor.sequence and router_collector(module):
            refused.remove(ROUTER_LOGITS)
        if stages and plan.pipeline:
            if stages.auxiliary.has_routers and not splits_sequence:
                refused.remove(ROUTER_LOGITS)
            for stage in stages.own:
                _StageMarks(plan.pipeline.runs()[stage], stages.auxiliary, is_before_last=not stages.is_last(stage))
        if refused:
            module.register_forward_pre_hook(partial(_refuse_collected, refused), prepend=True, with_kwargs=True)

    def check_loss(self, loss: Tensor) -> None:
        """Refuse a loss that uses results or weights of which this rank has only a part."""
        if BlockNodes.live:
            _refuse_inner_results(loss)
        leaves = list(leaves_of(edges_behind([loss], lambda node, output: bool(_blocks_behind(node, output)), _OPAQUE)))
        if any(hasattr(leaf, marks.PARITY_WEIGHT) for leaf in leaves):
            raise UsageError(f"The loss uses a result that a layer has kept from dtf's check of its split. {_FIX}")
        reached = set(map(id, leaves))
        self.check_gradients(reached)
        if names := sorted(self._partial[key] for key in reached & self._partial.keys()):
            raise UsageError(
                f"The loss uses {names[0]}, or a result from inside its block, but a rank has only a part of "
                'the model. For a penalty on weights, use weight_decay in the optimizer. Else use parallelism="data".'
            )

    def check_gradients(self, touched: set[int]) -> None:
        """Refuse a split weight whose id is in `touched` though its layer has never run."""
        for name in [self._unchecked.pop(key) for key in touched & self._unchecked.keys()]:
            if not self._tensor_layers[name].has_run:
                raise UsageError(
                    f"The model reads the weight of {name} without calling it, and so gets only this rank's slice. "
                    f'Use dtf.Tensor(plan={{"{name}": "replicate"}}).'
                )


def _blocks_behind(node: Any, output: int) -> list["BlockNodes"]:
    return [nodes for number, nodes in node.metadata.get(_BLOCKS, ()) if number == output]


def _refuse_inner_results(loss: Tensor) -> None:
    """Raise if `loss` reaches a node of some blocks by another way than through their marked outputs."""
    found: set[BlockNodes] = set()

    def is_marked(node: Any, output: int) -> bool:
        found.update(behind := _blocks_behind(node, output))
        return bool(behind)

    # Autocast makes a weight's cast where it is first used, and uses it again later.
    reached = [node for node, _ in edges_behind([loss], is_marked) if node.name() != "ToCopyBackward0"]
    if any(node in nodes for node in reached for nodes in found):
        raise UsageError(
            "The loss uses a result from inside the model's blocks, such as an auxiliary loss, which would cover "
            f"only this rank's blocks or positions. {_FIX}"
        )


class BlockNodes:
    """The autograd nodes that some blocks have made in one call, and which cover only this rank's part."""

    #: Those that a graph still refers to.
    live: ClassVar["weakref.WeakSet[BlockNodes]"] = weakref.WeakSet()

    def __init__(self) -> None:
        self._numbers: list[range] = []

    def __contains__(self, node: Any) -> bool:
        number = compat.node_number(node)
        return any(number in made for made in self._numbers)

    def noting(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a block's `forward`, and add the nodes that it makes."""
        first = compat.next_node_number()
        output = forward(*args, **kwargs)
        self._numbers.append(range(first, compat.next_node_number()))
        return output

    def mark_output(self, tensor: Tensor) -> None:
        """Allow a loss to use the nodes through `tensor`."""
        node: Any = tensor.grad_fn
        if node is not None:
            node.metadata.setdefault(_BLOCKS, []).append((tensor.output_nr, self))
            BlockNodes.live.add(self)

    def refuse_kept_losses(self, run: Sequence[blocks.Block], outputs: list[Tensor], *, is_before_last: bool) -> None:
        """Raise if a block has kept a result that looks like an auxiliary loss. This runs once, in the first step.

        `check_loss` cannot find those of a stage before the last, since that stage never sees the loss: the term
        would silently be left out of training. A block may put the tensor in any list, global or attribute, and only
        the garbage collector knows them all. Watching tensors as they are made would miss those of compiled blocks.
        """
        used, objects = set(edges_behind(outputs)), gc.get_objects()

        def is_of_blocks(value: Any) -> bool:
            # The collector also lists tensors that it has emptied already, whose `grad_fn` raises.
            if type(value) is not Tensor or not value.requires_grad:
                return False
            is_result = value.grad_fn is not None and value not in dummy_outputs
            return is_result and value.grad_fn in self and all(value is not own for own in outputs)

        scalars = [value for value in objects if is_of_blocks(value) and value.numel() == 1]
        lists = [value for value in objects if type(value) is list and value] if is_before_last else []
        # Keys, values and attention maps have four dimensions, and are kept for other ends.
        is_listed = any(is_of_blocks(held[-1]) and held[-1].dim() != 4 for held in lists)
        if is_listed or any((scalar.grad_fn, scalar.output_nr) not in used for scalar in scalars):
            raise UsageError(
                f"One of the blocks {run[0].name} to {run[-1].name} keeps a result that looks like an auxiliary "
                f"loss, which would cover only this rank's blocks or positions. {_FIX}"
            )


class _StageMarks:
    """Marks the outputs of a pipeline stage's blocks, and their extras, with the nodes that the blocks made."""

    def __init__(self, run: Sequence[blocks.Block], auxiliary: AuxiliaryOutputs, *, is_before_last: bool) -> None:
        self._run, self._auxiliary, self._is_before_last = run, auxiliary, is_before_last
        self._nodes, self._has_searched = BlockNodes(), False
        for block in run:
            blocks.intercept(block.module, self._note_nodes)
        run[-1].module.register_forward_hook(self._end)

    def _note_nodes(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._nodes.noting(forward, *args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _end(self, _: nn.Module, __: Any, output: Any) -> Any:
        nodes, self._nodes = self._nodes, BlockNodes()
        if not torch.is_grad_enabled() or compat.in_backward():
            return None
        output = map_tensors(blocks.unviewed, output)
        outputs = tensors_in([output, self._auxiliary.extras])
        for tensor in outputs:
            nodes.mark_output(tensor)
        if not self._has_searched:
            self._has_searched = True
            nodes.refuse_kept_losses(self._run, outputs, is_before_last=self._is_before_last)
        return output


def collected(module: nn.Module, kwargs: dict[str, Any], options: Sequence[str] = _COLLECTING) -> str | None:
    """The option, if this call has one, by which Transformers collects results from inside the blocks."""
    config = getattr(module, "config", None)
    return next((name for name in options if kwargs.get(name, getattr(config, name, False))), None)


def router_collector(module: nn.Module) -> nn.Module | None:
    """The innermost Transformers model around the blocks, if it can return the logits of their routers."""
    stack = blocks.main_stack(module)
    around = [
        layer
        for name, layer in module.named_modules()
        if "router_logits" in getattr(layer, "can_record_outputs", ())
        if all(blocks.within(block.name, name) for block in stack)
    ]
    return around[-1] if around else None


def _refuse_collected(options: Sequence[str], module: nn.Module, _: Any, kwargs: dict[str, Any]) -> None:
    if name := collected(module, kwargs, options):
        raise UsageError(
            f'{name} would cover only this rank\'s blocks or positions. Turn it off, or use "data" or "sharded".'
        )


def guard_whole_weight_methods(module: nn.Module) -> None:
    """Guard `save_pretrained` and PEFT's `merge` on a split model's layers, which assume whole tensors.

    A script can reach any layer without going through the wrapper.
    """
    for layer in module.modules() if pieces.is_split(module) else ():
        if hasattr(type(layer), "save_pretrained"):
            vars(layer)["save_pretrained"] = partial(_save_pretrained, layer)
        if adapters.is_adapter_layer(layer):
            for method in ("merge", "unmerge"):
                vars(layer)[method] = partial(whole.call_on_whole, layer, method)


def _save_pretrained(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("state_dict") is None:
        raise UsageError(
            'save_pretrained would write only this rank\'s part. On every rank, call dtf.save(model, "folder/").'
        )
    return whole.unsplit_copy(layer, kwargs["state_dict"]).save_pretrained(*args, **kwargs)
