"""Experts that are called with all tokens and their routes: Transformers' stacked experts, and ExpertList.

One all-to-all takes all tokens to their experts, and another brings the results back. Their sizes must be on the host,
which waits for the device once.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dtf.comm import duplex
from dtf.comm.mesh import Axis
from dtf.comm.world import island
from dtf.errors import UsageError
from dtf.parallel import blocks
from dtf.parallel.activation_checkpointing import computed_once
from dtf.parallel.expert.dispatcher import END_OF_PASS, Dispatcher
from dtf.parallel.expert.expert_list import count_tokens, sort_tokens, weighted_sum
from dtf.parallel.expert.plan import stacked_names
from dtf.parallel.mappings import as_autocast


class _Routes(NamedTuple):
    """Where the tokens of one call go."""

    #: Sorts this rank's tokens by their experts.
    order: Tensor
    #: By rank and then by expert, the number of tokens.
    counts: list[list[int]]


class RoutedExperts:
    """Replaces the forward of one set of experts."""

    def __init__(self, number: int, dispatcher: Dispatcher) -> None:
        self.number, self._dispatcher, self._set = number, dispatcher, dispatcher.plan.sets[number]
        self._own = dispatcher.plan.own(self._set, dispatcher.axis.rank)
        #: Arguments like those of the last call, with no tokens.
        self._no_tokens: tuple[Tensor, ...] = ()
        self._is_serving = False
        blocks.intercept_inside_block(self._set.module, self._forward)

    def take_turns(self) -> None:
        """Call this after FSDP has hooked the module, since the ranks must agree before it gathers."""
        self._set.module.register_forward_pre_hook(self._await_turn, prepend=True)

    def serve(self) -> None:
        """Run this rank's experts on the other ranks' tokens, with none of its own."""
        if not self._no_tokens:
            raise UsageError(f"Other ranks generate with {self._set.name}, which this rank has never run.")
        self._is_serving = True
        try:
            self._set.module(*self._no_tokens)
        finally:
            self._is_serving = False

    def end_pass(self) -> None:
        """Send what a rank that still runs a layer would receive, so that it raises. Nobody waits for the answer."""
        _gather_counts(self._message(END_OF_PASS, torch.zeros(0, dtype=torch.long, device=island().device)), self._axis)

    @property
    def _axis(self) -> Axis:
        return self._dispatcher.axis

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _await_turn(self, *_: Any) -> None:
        if not self._is_serving:
            self._dispatcher.await_turn(self.number)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _forward(self, _: Any, /, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        arguments, dispatcher, own = (hidden_states, top_k_index, top_k_weights), self._dispatcher, self._own
        if hidden_states.dim() != 2 or top_k_index.shape != top_k_weights.shape or top_k_index.dim() != 2:
            shapes = ", ".join(str(list(argument.shape)) for argument in arguments)
            raise UsageError(f"{self._set.name} takes (tokens, width), (tokens, k) and (tokens, k), not {shapes}.")
        self._no_tokens = tuple(argument.new_empty(0, argument.shape[1]) for argument in arguments)
        order, counts = computed_once(partial(self._find_routes, top_k_index))
        mine = counts[self._axis.rank]
        dispatcher.count(self._set.module, self.number, 0, mine)
        sent = [sum(mine[start : start + len(own)]) for start in range(0, len(mine), len(own))]
        arriving = [theirs[own.start : own.stop] for theirs in counts]
        received = list(map(sum, arriving))
        # Stacked experts begin with a matrix product, for which autocast would cast the tokens anyway.
        rows = sort_tokens(as_autocast(hidden_states) if self._set.is_stacked else hidden_states, top_k_index, order)
        arrived = dispatcher.dispatch(rows, sent, received)
        rows = self._run_own(arrived, arriving)
        if not self._set.is_stacked:  # Whatever their experts do, all ranks must send one dtype, and get gradients.
            rows = (rows + arrived[:0].sum()).to(hidden_states.dtype)
        rows = dispatcher.combine(rows, received, sent, self._set.module)
        return weighted_sum(rows, order, top_k_weights).to(hidden_states.dtype)

    def _find_routes(self, top_k_index: Tensor) -> _Routes:
        order = top_k_index.flatten().argsort(stable=True).int()  # Even a checkpointed block keeps it.
        message = self._message(self.number, count_tokens(top_k_index, self._set.size))
        messages = _gather_counts(message, self._axis).tolist()
        for other, *_ in messages:
            if other != self.number:
                self._dispatcher.refuse_other_layer(self.number, other)
        return _Routes(order, [theirs[1 : 1 + self._set.size] for theirs in messages])

    def _message(self, number: int, counts: Tensor) -> Tensor:
        """The number of a set and then its counts, of one length for all sets."""
        longest = max(experts.size for experts in self._dispatcher.plan.sets)
        return F.pad(counts, (1, longest - len(counts)), value=number)

    def _run_own(self, rows: Tensor, counts: list[list[int]]) -> Tensor:
        """The results of this rank's experts. `rows` are sorted by rank and then by expert, as `counts` is."""
        module, dispatcher, size = self._set.module, self._dispatcher, len(self._own)
        if self._set.is_stacked:
            experts = [partial(_stacked_expert, module, weights) for weights in _unstack(module)]
        else:
            experts = [partial(dispatcher.run_expert, module[number]) for number in self._own]
        if size == 1:
            return experts[0](rows)
        parts = rows.split([count for of_rank in counts for count in of_rank])
        results = [
            expert(torch.cat(parts[place::size])).split([of_rank[place] for of_rank in counts])
            for place, expert in enumerate(experts)
        ]
        return torch.cat([part for of_rank in zip(*results, strict=True) for part in of_rank])


def _gather_counts(message: Tensor, axis: Axis) -> Tensor:
    messages = message.new_empty(axis.size, len(message))
    duplex.gather_into(messages.view(-1), message, axis.group)
    return messages


def _unstack(module: Any) -> list[dict[str, Tensor]]:
    """Each expert's parameters. Indexing would make a gradient of the whole stack's size for each."""
    stacks = {key: parameter.unbind() for key, parameter in module.named_parameters()}
    return [dict(zip(stacks, weights, strict=True)) for weights in zip(*stacks.values(), strict=True)]


def _stacked_expert(module: Any, weights: dict[str, Tensor], rows: Tensor) -> Tensor:
    """One expert, as every implementation in Transformers' `ExpertsInterface` computes it."""

    def project(x: Tensor, key: str) -> Tensor:
        return F.linear(x, weights[key].T if module.is_transposed else weights[key], weights.get(f"{key}_bias"))

    up, down = stacked_names(module)
    inner = project(rows, up)
    return project(module._apply_gate(inner) if module.has_gate else module.act_fn(inner), down)
