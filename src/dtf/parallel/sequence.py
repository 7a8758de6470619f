"""Splits sequences on their way into a model's blocks, for context and sequence parallelism, and joins them after.

The model's own code sees whole sequences, so positions, masks and labels need no care. Between two blocks that is a
`SplitSequence`. Each call of a block is told by keywords how it is split, which a checkpoint then repeats.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dtf.comm import compat
from dtf.comm.batches import map_tensors, tensors_in
from dtf.comm.mesh import Mesh
from dtf.errors import UsageError
from dtf.log import get_logger
from dtf.parallel import blocks, dropout
from dtf.parallel.context import ContextBlock, ContextCall, PartCopies, context_sharding, join_context, split_context
from dtf.parallel.mappings import even_sharding
from dtf.parallel.parallel_plan import ParallelPlan
from dtf.parallel.parity_check import CallKind, Parity, signature
from dtf.parallel.pipeline.auxiliary import ROUTER_LOGITS
from dtf.parallel.split_checks import BlockNodes, collected, router_collector
from dtf.parallel.split_sequence import Split, SplitSequence
from dtf.parallel.tensor.regions import TensorBlock

#: The keyword by which a Transformers model hands its blocks the `Documents` of a packed batch.
DOCUMENTS = "dtf_documents"
_LIBRARY_HOOKS = ("dtf.", "torch.distributed.", "transformers.")
_CONTEXT_RULES = (
    "Under context parallelism, positions may meet only in F.scaled_dot_product_attention, so not in BatchNorm or in a "
    "buffer's statistics. A block must get rotary angles as an argument, and may draw random numbers for each position "
    'only as dropout. Change it so, or use "sharded" with activation checkpointing.'
)
#: So many changes between the options of a model's calls are remembered for their backward passes.
_REMEMBERED_CALLS = 1024


def apply_sequence_split(
    module: nn.Module,
    plan: ParallelPlan,
    mesh: Mesh,
    tensor: Mapping[str, TensorBlock],
    context: Mapping[str, ContextBlock],
) -> "SequenceSplitter":
    """Split the sequences along the plan's runs of blocks. Call this after FSDP, whose hooks need plain tensors."""
    splitter = SequenceSplitter(module, mesh, plan.sequence)
    kinds: defaultdict[Any, _BlockKind] = defaultdict(_BlockKind)
    for run in plan.sequence_runs:
        for name, block in run:
            splitter.add(_Block(name, block, kinds[signature(block)], run, tensor.get(name), context.get(name)))
    return splitter


class _CallOptions(NamedTuple):
    """What a call of the model asks of its blocks."""

    #: Whether Transformers collects results from inside them.
    is_collecting: bool = False
    #: Whether the last block leaves its output split.
    keeps_split: bool = False


@dataclass
class _BlockKind:
    """What the parity checks have found for blocks of the same structure."""

    #: The calls for which their regions have been checked.
    checked: list[CallKind] = field(default_factory=list)
    #: The results on sequences that tensor and that context parallelism have split.
    tensor: dict[CallKind, Parity] = field(default_factory=dict)
    context: dict[tuple[bool, ...], Parity] = field(default_factory=dict)


@dataclass
class _Block:
    """A block, with the consecutive blocks that it is one of."""

    name: str
    module: nn.Module
    kind: _BlockKind
    run: Sequence[blocks.Block]
    tensor: TensorBlock | None
    context: ContextBlock | None
    #: That of its running call, or None if the call is on whole sequences.
    split: Split | None = None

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
        self._is_paused = self._keeps_split = self._has_searched = False
        self._blocks: list[_Block] = []
        #: Each change of the options, with the number of the first autograd node that was made under the new ones.
        self._options = deque([(0, _CallOptions())], _REMEMBERED_CALLS)
        #: None outside a call of the model.
        self._copies: PartCopies | None = None
        self._nodes = BlockNodes()
        #: The number of rows in the last block's last call, and how that was split.
        self._last_split: tuple[int, Split] | None = None
        blocks.intercept(module, self._forward)
        if self.context.size > 1 and (collector := router_collector(module)) is not None:
            collector.register_forward_hook(self._join_router_logits, with_kwargs=True)

    def add(self, block: _Block) -> None:
        """Split the sequences for this block too."""
        self._blocks.append(block)
        dropout.vary_along_sequence(block.module, partial(self._part_rank, block))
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
        forwards = {norm: partial(self._on_part, norm.forward) for norm in self._outer_norms}
        table: Any = getattr(self._module, "get_input_embeddings", lambda: None)()
        if _looks_up_each_token(table):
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

    @cached_property
    def _outer_norms(self) -> list[nn.Module]:
        inner = {layer for block in self._blocks for layer in block.module.modules()}
        return [layer for layer in self._module.modules() if layer not in inner and _is_norm_of_a_token(layer)]

    def _part_rank(self, block: _Block) -> int | None:
        """A number that only the ranks with the same positions share, or None if the block has whole sequences now."""
        if block.tensor is not None and block.tensor.sequence.is_split():
            return self._rank
        return self.context.rank if block.context is not None and block.context.is_split() else None

    def _splits_context(self, length: int) -> bool:
        # Attention on one position is taken for a step of decoding, which has no causal mask.
        return self.context.size > 1 and length >= 2 * self.context.size and not self._is_paused

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._nodes, self._copies = BlockNodes(), PartCopies()
        self._set_options(_CallOptions(collected(self._module, kwargs) is not None, self._keeps_split))
        try:
            return map_tensors(SplitSequence.whole, forward(*args, **kwargs))
        finally:
            self._copies = None
            self._set_options(_CallOptions())

    def _set_options(self, options: _CallOptions) -> None:
        if options != self._options[-1][1]:
            self._options.append((compat.next_node_number(), options))

    def _current_options(self) -> _CallOptions:
        """A checkpoint around a block runs its hooks again in the backward pass, after other calls of the model."""
        running = compat.running_node_number()
        made_before = (options for first, options in reversed(self._options) if running is None or first <= running)
        return next(made_before, self._options[0][1])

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
        call = CallKind.of(block.module, *for_checks)
        by_tensor = self._split_by_tensor(block, call, held.length, for_checks)
        by_context = self._split_by_context(block, call, held.length, for_checks)
        split = Split(held.length, by_context is not None, by_tensor is not None)
        args, kwargs = blocks.with_first_input(self._convert(hidden, held, split), args, dict(kwargs))
        if block.context and split.context:
            args, kwargs = block.context.own_arguments((args, kwargs), split.length, self._copies)
        if split.context or documents:
            kwargs["dtf_context"] = ContextCall(split.length if split.context else None, documents)
        if by_tensor is not None:
            kwargs["dtf_partial_gradients"] = by_tensor.partial_gradients
        if (parity := by_tensor or by_context) and parity.has_dropout:
            if not parity.draws_others and (split.tensor or self._tensor.size == 1):
                kwargs["dtf_seed_rank"] = self._rank
            elif parity.repeats_masks:
                raise UsageError(
                    f"{block.name} would draw the same dropout masks for all parts of a split sequence. Use nn.Dropout "
                    "and not F.dropout, on tensors of the shape (batch, sequence, ...)."
                )
        block.split = split if split.context or split.tensor else None
        if block.module is block.run[-1].module:
            self._last_split = len(hidden), split
        return args, kwargs

    def _split_by_context(
        self, block: _Block, call: CallKind, length: int, arguments: blocks.Arguments
    ) -> Parity | None:
        """The result of the block's check, if context parallelism is to split this call's sequences."""
        if block.context is None or not self._splits_context(length):
            return None
        if call.modes not in block.kind.context:
            block.kind.context[call.modes] = block.context.check(arguments)
        parity = block.kind.context[call.modes]
        if parity.problem is not None:
            raise UsageError(f"{block.name} {parity.problem} on a split sequence. {_CONTEXT_RULES}") from parity.error
        return parity

    def _split_by_tensor(
        self, block: _Block, call: CallKind, length: int, arguments: blocks.Arguments
    ) -> Parity | None:
        """The result of the block's check, if the tensor-parallel ranks are to split this call's sequences."""
        if block.tensor is None or self._is_paused:
            return None
        parts = self._tensor.size * (self.context.size if self._splits_context(length) else 1)
        is_training = block.module.training or torch.is_grad_enabled()
        if self._sequence and is_training and length % parts:
            raise UsageError(
                f"Tensor(sequence=True) needs a length that divides by {parts}, but {block.name} got {length}. "
                "Pad the sequences, or leave out sequence=True."
            )
        # The script may have called a module inside the model, whose options only the block's keywords show.
        is_collecting = self._current_options().is_collecting or collected(self._module, arguments[1]) is not None
        if self._sequence is False or not is_training or length % parts or is_collecting:
            if not any(checked.covers(call) for checked in block.kind.checked):
                block.tensor.check_regions(arguments)
                block.kind.checked.append(call)
            return None
        if call not in block.kind.tensor:
            block.kind.tensor[call] = self._check_sequence(block, arguments)
            block.kind.checked.append(call)
        parity = block.kind.tensor[call]
        if parity.problem is not None and self._sequence:
            message = f"{block.name} {parity.problem} on a split sequence. Leave out sequence=True."
            raise UsageError(message) from parity.error
        return parity if parity.problem is None else None

    def _check_sequence(self, block: _Block, arguments: blocks.Arguments) -> Parity:
        assert block.tensor is not None
        hooks = [hook for other in self._blocks for layer in other.module.modules() for hook in compat.hooks_on(layer)]
        sources = (str(getattr(getattr(hook, "func", hook), "__module__", "")) for hook in hooks)
        has_hooks = not all(source.startswith(_LIBRARY_HOOKS) for source in sources)
        parity = block.tensor.check_sequence(arguments, is_required=bool(self._sequence), has_hooks=has_hooks)
        if parity.repeats_masks and parity.draws_others:
            parity = Parity("would repeat the masks of F.dropout")
        if parity.problem is not None and not self._sequence:
            get_logger().info(
                "%s %s on a split sequence, so it and its like keep whole sequences between their matrices.",
                block.name,
                parity.problem,
            )
        return parity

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
        if self._current_options().keeps_split and split.context:
            return blocks.map_first_output(lambda part: self._join_tensor_parts(part, split), output)
        return blocks.map_first_output(lambda part: self._join(self._nodes, part, split), output)

    def _join_router_logits(self, collector: nn.Module, _: Any, kwargs: dict[str, Any], output: Any) -> None:
        """Give the model the logits of all positions, from which it computes its load-balancing loss."""
        if not collected(collector, kwargs, [ROUTER_LOGITS]) or self._last_split is None:
            return
        rows, split = self._last_split
        if (own := self.own_positions(split.length)) is None:
            return
        length, parts = own.stop - own.start, getattr(output, "router_logits", None)
        if parts is None or any(part.shape[:-1] not in ((rows * length,), (rows, length)) for part in parts):
            raise UsageError(
                f"{ROUTER_LOGITS} would cover only this rank's positions, as the model does not return a dict with "
                'logits for each token. Turn it off, or use "data" or "sharded".'
            )
        wholes = (self._join(self._nodes, part.reshape(rows, length, -1), split) for part in parts)
        output["router_logits"] = tuple(
            whole.flatten(0, 1) if part.dim() == 2 else whole for part, whole in zip(parts, wholes, strict=True)
        )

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


def _looks_up_each_token(table: Any) -> bool:
    """Whether an embedding's rows and gradients do not depend on the other tokens, or on their positions."""
    if not isinstance(table, nn.Embedding) or table.max_norm is not None or table.scale_grad_by_freq:
        return False
    return type(table).forward is nn.Embedding.forward or type(table).__name__.endswith("ScaledWordEmbedding")


def _is_norm_of_a_token(layer: nn.Module) -> bool:
    return type(layer).__name__.endswith(("RMSNorm", "LayerNorm"))
