"""Splits sequences on their way into a model's blocks, for context and sequence parallelism, and joins them after.

The model's own code sees whole sequences, so positions, masks and labels need no care. Between two blocks that is a
`SplitSequence`. Each call of a block is told by keywords how it is split, which a checkpoint then repeats.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dtf.comm import compat
from dtf.comm.batches import map_tensors, tensors_in
from dtf.comm.mesh import Mesh
from dtf.errors import UsageError
from dtf.log import get_logger
from dtf.parallel import blocks, dropout
from dtf.parallel.context import ContextBlock, ContextCall, context_sharding, join_context, split_context
from dtf.parallel.mappings import even_sharding
from dtf.parallel.parallel_plan import ParallelPlan
from dtf.parallel.parity_check import signature, with_gradients
from dtf.parallel.split_checks import BlockNodes, collected
from dtf.parallel.split_sequence import Split, SplitSequence
from dtf.parallel.tensor.regions import TensorBlock

#: The keyword by which a Transformers model hands its blocks the `Documents` of a packed batch.
DOCUMENTS = "dtf_documents"
_LIBRARY_HOOKS = ("dtf.", "torch.distributed.", "transformers.")


def apply_sequence_split(
    module: nn.Module,
    plan: ParallelPlan,
    mesh: Mesh,
    tensor: Mapping[str, TensorBlock],
    context: Mapping[str, ContextBlock],
) -> "SequenceSplitter":
    """Split the sequences along the plan's runs of blocks. Call this after FSDP, whose hooks need plain tensors."""
    splitter = SequenceSplitter(module, mesh, plan.sequence)
    for run in plan.sequence_runs:
        for name, block in run:
            splitter.add(_Block(name, block, signature(block), run, tensor.get(name), context.get(name)))
    return splitter


@dataclass
class _Block:
    """A block, with the consecutive blocks that it is one of."""

    name: str
    module: nn.Module
    kind: Any
    run: Sequence[blocks.Block]
    tensor: TensorBlock | None
    context: ContextBlock | None
    #: That of its running call, or None if the call is on whole sequences.
    split: Split | None = None

    def is_split(self) -> bool:
        """Whether its layers have a part of each sequence now."""
        by_tensor = self.tensor is not None and self.tensor.sequence.is_split()
        return by_tensor or (self.context is not None and self.context.is_split())

    def restorer(self) -> Callable[[Any], None]:
        """A hook that brings back how the last call was split, for checkpoints inside the block to run it again."""
        was_split = self.tensor is not None and self.tensor.sequence.was_split
        attention = self.context.attention if self.context else None

        def restore(_: Any) -> None:
            if self.tensor is not None:
                self.tensor.sequence.was_split = was_split
            if self.context is not None:
                self.context.attention = attention

        return restore


class SequenceSplitter:
    """Decides for each call of a block how its sequences are split. `sequence` is the option of `dtf.Tensor`."""

    def __init__(self, module: nn.Module, mesh: Mesh, sequence: bool | None) -> None:
        self._module, self._sequence, self._rank = module, sequence, mesh.rank("context", "tensor")
        self.context, self._tensor = mesh.axis("context"), mesh.axis("tensor")
        self._is_paused = self._is_collecting = self._keeps_split = self._has_searched = False
        self._blocks: list[_Block] = []
        #: The results of `TensorBlock.check_sequence`, by the kind of block, its arguments that had gradients, and
        #: whether it was in training mode. That is None where only its regions were checked.
        self._summed: dict[tuple[Any, frozenset[int], bool | None], frozenset[str] | None] = {}
        self._nodes = BlockNodes()
        blocks.intercept(module, self._forward)

    def add(self, block: _Block) -> None:
        """Split the sequences for this block too."""
        self._blocks.append(block)
        dropout.vary_along_sequence(block.module, self._rank, block.is_split)
        blocks.intercept(block.module, partial(self._call_block, block))
        block.module.register_forward_pre_hook(partial(self._enter, block), prepend=True, with_kwargs=True)
        block.module.register_forward_hook(partial(self._leave, block))

    @contextmanager
    def whole(self) -> Iterator[None]:
        """Split no sequence in this context, as generation needs."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    @contextmanager
    def split_throughout(self) -> Iterator[None]:
        """In this context, a causal language model's embedding and last norm also run on the context's parts."""
        inner = {id(layer) for block in self._blocks for layer in block.module.modules()}
        outer = [layer for layer in self._module.modules() if id(layer) not in inner]
        forwards = {norm: partial(self._on_part, norm.forward) for norm in outer if _is_norm_of_a_token(norm)}
        table = getattr(self._module, "get_input_embeddings", lambda: None)()
        if isinstance(table, nn.Embedding) and table.max_norm is None:
            forwards[table] = partial(self._embed_part, table.forward)
        self._keeps_split = True
        try:
            with blocks.replacing_forwards(forwards):
                yield
        finally:
            self._keeps_split = False

    def own_positions(self, length: int) -> slice | None:
        """This rank's part of the context, or None if such a sequence is not split."""
        if not self._splits_context(length):
            return None
        return slice(*context_sharding(length, self.context).spans[self.context.rank][0])

    def context_part(self, hidden: Tensor) -> Tensor:
        """The hidden states at `own_positions`."""
        return self._convert(*SplitSequence.unwrap(hidden), Split(hidden.shape[1], context=True))

    def _splits_context(self, length: int) -> bool:
        # Attention on one position is taken for a step of decoding, which has no causal mask.
        return self.context.size > 1 and length >= 2 * self.context.size and not self._is_paused

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._nodes, self._is_collecting = BlockNodes(), collected(self._module, kwargs) is not None
        return map_tensors(SplitSequence.whole, forward(*args, **kwargs))

    def _embed_part(self, forward: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
        if tokens.dim() != 2 or (own := self.own_positions(tokens.shape[1])) is None:
            return forward(tokens)
        return self._wrap(forward(tokens[:, own]), Split(tokens.shape[1], context=True))

    def _on_part(self, forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        if not isinstance(hidden, SplitSequence):
            return forward(hidden)
        return self._wrap(forward(self.context_part(hidden)), Split(hidden.shape[1], context=True))

    def _enter(self, block: _Block, _: nn.Module, args: Any, kwargs: Any) -> Any:
        kwargs, block.split = dict(kwargs), None
        documents, hidden = kwargs.pop(DOCUMENTS, None), blocks.first_input(args, kwargs)
        if not isinstance(hidden, Tensor) or hidden.dim() < 3:
            is_skipped = isinstance(hidden, Tensor) and hidden.dim() == 0  # FSDP's pass through a skipped block.
            if not is_skipped and (block.context or (block.tensor and self._sequence)):
                raise UsageError(f"To split sequences, {block.name} must take (batch, sequence, features) first.")
            return args, kwargs
        hidden, held = SplitSequence.unwrap(hidden)
        like_whole = hidden.detach()[:, :1].expand(-1, held.length, *hidden.shape[2:])
        for_checks = blocks.with_first_input(like_whole, args, kwargs)
        summed = self._summed_in_sequence(block, held.length, for_checks)
        split = Split(held.length, self._splits_context(held.length), summed is not None)
        args, kwargs = blocks.with_first_input(self._convert(hidden, held, split), args, dict(kwargs))
        if block.context and split.context:
            block.context.check(for_checks)
        if split.context or documents:
            kwargs["dtf_context"] = ContextCall(split.length if split.context else None, documents)
        if split.tensor:
            kwargs["dtf_summed"] = summed
        block.split = split if split.context or split.tensor else None
        return args, kwargs

    def _summed_in_sequence(self, block: _Block, length: int, arguments: blocks.Arguments) -> frozenset[str] | None:
        """If the tensor-parallel ranks are to split this call's sequences: the parameters that then need a sum."""
        if block.tensor is None or self._is_paused:
            return None
        parts = self._tensor.size * (self.context.size if self._splits_context(length) else 1)
        is_training = block.module.training or torch.is_grad_enabled()
        if self._sequence and is_training and length % parts:
            raise UsageError(
                f"Tensor(sequence=True) needs a length that divides by {parts}, but {block.name} got {length}. "
                "Pad the sequences, or leave out sequence=True."
            )
        is_wanted = self._sequence is not False and is_training and not length % parts and not self._is_collecting
        gradients = with_gradients(*arguments)
        if not is_wanted:
            if not any(key[0] == block.kind and gradients <= key[1] for key in self._summed):
                block.tensor.check_regions(arguments)
                self._summed[block.kind, gradients, None] = None
            return None
        if (key := (block.kind, gradients, block.module.training)) not in self._summed:
            self._summed[key] = self._check_sequence(block, arguments)
        return self._summed[key]

    def _check_sequence(self, block: _Block, arguments: blocks.Arguments) -> frozenset[str] | None:
        assert block.tensor is not None
        hooks = [hook for other in self._blocks for layer in other.module.modules() for hook in compat.hooks_on(layer)]
        sources = (str(getattr(getattr(hook, "func", hook), "__module__", "")) for hook in hooks)
        has_hooks = not all(source.startswith(_LIBRARY_HOOKS) for source in sources)
        summed = block.tensor.check_sequence(arguments, is_required=bool(self._sequence), has_hooks=has_hooks)
        if summed is None and self._sequence:
            raise UsageError(f"{block.name} gives another result on a split sequence. Leave out sequence=True.")
        if summed is None:
            get_logger().info("%s and its like need whole sequences between their matrices.", block.name)
        return summed

    def _call_block(self, block: _Block, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if block.split is None:
            output = forward(*args, **kwargs)
        else:
            # A reentrant checkpoint inside the block would build its graph without the sums of gradients.
            with compat.checkpoints_not_reentrant(lambda: True):
                output = self._nodes.noting(forward, *args, **kwargs)
        restore = block.restorer()
        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(restore)
        return output

    def _leave(self, block: _Block, _: nn.Module, __: Any, output: Any) -> Any:
        if (split := block.split) is None:
            return None
        if block.module is not block.run[-1].module:
            return blocks.map_first_output(lambda part: self._wrap(part, split), output)
        is_forced = split.context or self._sequence
        if is_forced and torch.is_grad_enabled() and not self._has_searched:
            self._has_searched = True
            self._nodes.refuse_kept_losses(block.run, tensors_in(output), is_before_last=False)
        if self._keeps_split and split.context:
            return blocks.map_first_output(lambda part: self._join_tensor_parts(part, split), output)
        return blocks.map_first_output(lambda part: self._join(self._nodes, part, split), output)

    def _wrap(self, part: Tensor, split: Split) -> Tensor:
        return SplitSequence.of(part, split, partial(self._join, self._nodes))

    def _join_tensor_parts(self, part: Tensor, split: Split) -> Tensor:
        kept = Split(split.length, context=True)
        self._nodes.mark_output(part := self._convert(part, split, kept))
        return self._wrap(part, kept)

    def _join(self, nodes: BlockNodes, part: Tensor, split: Split) -> Tensor:
        whole = self._convert(part, split, Split(split.length))
        nodes.mark_output(whole)
        return whole

    def _convert(self, hidden: Tensor, held: Split, wanted: Split) -> Tensor:
        if held.tensor and not wanted.tensor:
            hidden = even_sharding(hidden.shape[1], 1, self._tensor).join(hidden)
        if held.context and not wanted.context:
            hidden = join_context(hidden, held.length, self.context)
        if wanted.context and not held.context:
            hidden = split_context(hidden, self.context)
        if wanted.tensor and not held.tensor:
            hidden = even_sharding(hidden.shape[1] // self._tensor.size, 1, self._tensor).split(hidden)
        return hidden


def _is_norm_of_a_token(layer: nn.Module) -> bool:
    return type(layer).__name__.endswith(("RMSNorm", "LayerNorm"))
