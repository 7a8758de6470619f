"""Errors for a script that uses a weight or a result of which this rank has only a part.

Blocks can hand a result to the loss through a list, a global or an attribute. Whichever way it took, the loss's graph
then reaches into the blocks past their output.
"""

import gc
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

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
from dtf.parallel.tensor.layers import ParallelLayer

#: In the metadata of a node that made the last block's output: which outputs, and the numbers of the blocks' nodes.
_BLOCKS = "dtf blocks"
#: Behind these nodes all ranks have whole tensors, or the graph cannot be read. The last two are torch.compile's.
_OPAQUE = ("_ExchangeBackward", compat.FROM_LOCAL_NODE, compat.COMPILED_NODE, compat.TRACED_FUNCTION_NODE)
#: What a model may do between two blocks with a part of a sequence.
_HARMLESS = ("to", "contiguous", "detach", "requires_grad_", "view_as", "__get__")
_FIX = 'Detach it if it is not part of the loss. Else use parallelism="data" or "sharded".'
#: The outputs of FSDP's passes through skipped blocks, which look like auxiliary losses and are none.
dummy_outputs: Any = WeakIdKeyDictionary()


class SplitChecks:
    """Hooks a model whose forward pass spans several ranks, and checks its losses and gradients.

    Make this last, so that its hooks are outermost. `splits_sequence(block)` says whether the running call does so.
    """

    def __init__(
        self,
        module: nn.Module,
        plan: ParallelPlan,
        stage: int,
        tensor_layers: dict[str, ParallelLayer],
        splits_sequence: Callable[[nn.Module], bool],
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
        for run in plan.sequence_runs:
            _guard_split_outputs(run, splits_sequence)
        if plan.sequence_runs or plan.pipeline:
            module.register_forward_pre_hook(_refuse_collected, prepend=True, with_kwargs=True)
        if plan.pipeline:
            for run in plan.pipeline.runs(stage):
                _BlockRun(run, is_stage=True, is_before_last=run[-1] is not plan.pipeline.stack[-1])
        else:
            for run in plan.sequence_runs:
                _BlockRun(run, is_stage=False, is_before_last=False)

    def check_loss(self, loss: Tensor) -> None:
        """Refuse a loss that uses results or weights of which this rank has only a part."""
        leaves = _leaves_outside_blocks(loss)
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


def _leaves_outside_blocks(loss: Tensor) -> list[Tensor]:
    """The leaves that `loss` reaches outside the `_BlockRun`s and split layers. Raises if it uses an inner result."""
    numbers: list[range] = []

    def is_boundary(node: Any, output: int) -> bool:
        outputs, made = node.metadata.get(_BLOCKS, ((), None))
        if output in outputs:
            numbers.append(made)
        return output in outputs

    reached = list(edges_behind([loss], is_boundary, _OPAQUE))
    # Autocast makes a weight's cast where it is first used, and uses it again later.
    made = (compat.node_number(node) for node, _ in reached if node.name() != "ToCopyBackward0")
    if any(number in inside for number in made for inside in numbers):
        raise UsageError(
            "The loss uses a result from inside the model's blocks, such as an auxiliary loss, which would cover "
            f"only this rank's blocks or positions. {_FIX}"
        )
    return list(leaves_of(reached))


class _BlockRun:
    """Marks the output of consecutive blocks with the nodes that they made."""

    def __init__(self, run: Sequence[blocks.Block], *, is_stage: bool, is_before_last: bool) -> None:
        self._names, self._is_stage = f"{run[0].name} to {run[-1].name}", is_stage
        self._is_before_last = is_before_last
        self._first_node, self._has_searched = 0, False
        run[0].module.register_forward_pre_hook(self._begin, prepend=True)
        run[-1].module.register_forward_hook(self._end)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begin(self, *_: Any) -> None:
        self._first_node = compat.next_node_number()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _end(self, _: nn.Module, __: Any, output: Any) -> Any:
        if not torch.is_grad_enabled() or compat.in_backward():
            return None
        output = map_tensors(blocks.unviewed, output)
        made = range(self._first_node, compat.next_node_number())
        # Of a split sequence, only the first output is joined.
        for tensor in tensors_in(output)[: None if self._is_stage else 1]:
            node: Any = tensor.grad_fn
            if node is not None:
                node.metadata.setdefault(_BLOCKS, ([], made))[0].append(tensor.output_nr)
        if not self._has_searched:
            self._has_searched = True
            self._refuse_kept_losses(made, tensors_in(output))
        return output

    def _refuse_kept_losses(self, made: range, outputs: list[Tensor]) -> None:
        """Raise if a block has kept a result that looks like an auxiliary loss. This runs once, in the first step.

        `check_loss` cannot find those of a stage before the last, since that stage never sees the loss: the term
        would silently be left out of training. A block may put the tensor in any list, global or attribute, and only
        the garbage collector knows them all. Watching tensors as they are made would miss those of compiled blocks.
        """
        used, objects = set(edges_behind(outputs)), gc.get_objects()

        def is_of_blocks(value: Any) -> bool:
            is_result = type(value) is Tensor and value.grad_fn is not None and value not in dummy_outputs
            return is_result and compat.node_number(value.grad_fn) in made and all(value is not own for own in outputs)

        scalars = [value for value in objects if is_of_blocks(value) and value.numel() == 1]
        lists = [value for value in objects if type(value) is list and value] if self._is_before_last else []
        # Keys, values and attention maps have four dimensions, and are kept for other ends.
        is_listed = any(is_of_blocks(held[-1]) and held[-1].dim() != 4 for held in lists)
        if is_listed or any((scalar.grad_fn, scalar.output_nr) not in used for scalar in scalars):
            raise UsageError(
                f"One of the blocks {self._names} keeps a result that looks like an auxiliary loss, which would "
                f"cover only this rank's blocks or positions. {_FIX}"
            )


class _PartialSequence(Tensor):
    """A block's output, of which only the next block can make sense."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        try:
            result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        except RuntimeError:  # It has met a whole sequence.
            _refuse_use(name)
        if name not in _HARMLESS and not compat.in_backward():
            map_tensors(lambda _: _refuse_use(name), result)
        return result


def _guard_split_outputs(run: Sequence[blocks.Block], is_split: Callable[[nn.Module], bool]) -> None:
    """Make any use of a split output between the blocks of `run` raise."""

    def as_partial(hidden: Tensor) -> Tensor:
        return hidden.as_subclass(_PartialSequence) if hidden.dim() else hidden

    def wrap(block: nn.Module, _: Any, output: Any) -> Any:
        return blocks.map_first_output(as_partial, output) if is_split(block) else None

    def unwrap(_: nn.Module, args: Any, kwargs: Any) -> Any:
        if isinstance(hidden := blocks.first_input(args, kwargs), _PartialSequence):
            return blocks.with_first_input(hidden.as_subclass(Tensor), args, kwargs)
        return None

    for block in run[:-1]:
        block.module.register_forward_hook(wrap)
    for block in run[1:]:
        block.module.register_forward_pre_hook(unwrap, prepend=True, with_kwargs=True)


def _refuse_collected(module: nn.Module, _: Any, kwargs: dict[str, Any]) -> None:
    """A forward pre-hook that refuses Transformers' options for collecting the outputs of the blocks that ran here."""
    for name in ("output_router_logits", "output_hidden_states", "output_attentions"):
        if kwargs.get(name, getattr(getattr(module, "config", None), name, False)):
            raise UsageError(
                f'{name} would cover only this rank\'s blocks or positions. Turn it off, or use "data" or "sharded".'
            )


def _refuse_use(name: str) -> NoReturn:
    raise UsageError(
        f"The model calls {name} on a block's output before the next block has it, but that holds only a part of each "
        "sequence. Move that code into the block, or use a layout that splits no sequence."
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
