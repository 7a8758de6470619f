"""Experts in a plain ModuleList, which the model's own code calls one by one.

That code needs each result at once, and a rank may skip any expert or call it twice. So the ranks take turns: each says
which expert it wants next, and all take part in the lowest one's turn, with or without tokens. Shapes are known on the
host, where these messages travel. The expert runs on each rank's tensor by itself, as it would in one process.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dtf.comm import compat
from dtf.comm.batches import map_tensors, tensors_in
from dtf.comm.mesh import Mesh
from dtf.comm.world import island
from dtf.errors import UsageError
from dtf.parallel import blocks
from dtf.parallel.expert.dispatcher import END_OF_PASS, Dispatcher, with_gradient_if_trained
from dtf.parallel.pipeline.proxies import BlockProxy

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_MOST_DIMENSIONS = 6
#: In place of a turn: this rank's layer has returned.
_FINISHED = 1 << 30


class _Form(NamedTuple):
    """What a rank must know of a tensor to receive it."""

    dtype: torch.dtype
    requires_grad: bool
    shape: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor) -> "_Form":
        return _Form(tensor.dtype, tensor.requires_grad and torch.is_grad_enabled(), tuple(tensor.shape))

    @staticmethod
    def decode(numbers: Sequence[int]) -> "_Form":
        return _Form(_DTYPES[numbers[0]], bool(numbers[1]), tuple(length for length in numbers[2:] if length >= 0))

    def encode(self) -> list[int]:
        padding = [-1] * (_MOST_DIMENSIONS - len(self.shape))
        return [_DTYPES.index(self.dtype), int(self.requires_grad), *self.shape, *padding]


_NOTHING = _Form(torch.float32, False, (0,))


class _ExpertProxy(BlockProxy):
    """Takes an expert's place while its layer runs. That of a Sequential can be indexed too."""

    def __getitem__(self, key: Any) -> Any:
        return vars(self)["_block"][key]


class LoopedExperts:
    """Intercepts the forward of a module, such as a layer with a router, that has one or more lists of experts."""

    def __init__(self, layer: nn.Module, numbers: Sequence[int], dispatcher: Dispatcher, mesh: Mesh) -> None:
        """`numbers` are those of its lists in the plan."""
        self.number, self._layer, self._dispatcher = numbers[0], layer, dispatcher
        self._sets = sets = dispatcher.plan.sets
        #: Each expert with the number of its list and its place there.
        self._experts = [(expert, number, at) for number in numbers for at, expert in enumerate(sets[number].module)]
        self._proxies = [
            _ExpertProxy(expert, partial(self._call, index)) for index, (expert, *_) in enumerate(self._experts)
        ]
        self._expert_hosts = mesh.axis("expert", on_host=True)
        # The ranks that share an expert's shards must gather it together, and in training reduce it with its copies.
        self._hosts = mesh.axis("sharded", "expert", on_host=True)
        is_sharded = mesh.size("sharded") > 1
        self._training_hosts = mesh.axis("data", "sharded", "expert", on_host=True) if is_sharded else self._hosts
        self._is_training = self._is_in_forward = self._has_called = False
        #: Of the running forward: an input that has a gradient, and what each turn has brought back.
        self._input: Tensor | None = None
        self._results: list[Tensor] = []
        blocks.intercept(layer, self._forward)

    def serve(self) -> None:
        """Take part in the other ranks' turns, with no tokens of this rank's own."""
        self._is_training = False
        self._take_turns(_FINISHED, None)

    def end_pass(self) -> None:
        """Raise if another rank still runs a layer."""
        self._is_training = torch.is_grad_enabled()
        self._exchange(END_OF_PASS, _FINISHED, _NOTHING)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._dispatcher.await_turn(self.number)
        self._is_training, self._is_in_forward, self._has_called = torch.is_grad_enabled(), True, False
        self._input = next((tensor for tensor in tensors_in((args, kwargs)) if tensor.requires_grad), None)
        try:
            with ExitStack() as stack:
                for proxy, (expert, number, at) in zip(self._proxies, self._experts, strict=True):
                    table = compat.child_table(self._sets[number].module)
                    stack.callback(table.__setitem__, str(at), expert)
                    table[str(at)], proxy.training = proxy, expert.training
                output = forward(*args, **kwargs)
            self._take_turns(_FINISHED, None)
            return self._depending_on_results(output) if self._results else output
        finally:
            self._is_in_forward, self._input, self._results = False, None, []

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _call(self, index: int, /, *args: Any, **kwargs: Any) -> Any:
        """In place of an expert's forward."""
        _, number, at = self._experts[index]
        name = self._sets[number].name
        if not self._is_in_forward:
            raise UsageError(
                f"An expert in {name} was called after its layer had returned, as checkpoint(expert, x) does. "
                "Put the whole layer in the checkpoint, or use dtf.Sharded(activation_checkpointing=True)."
            )
        if kwargs or len(args) != 1 or not _can_travel(args[0]):
            raise UsageError(
                f"An expert in {name} must be called with one floating-point tensor, as experts[i](tokens). "
                "Apply the routing weights to its result."
            )
        self._has_called = True
        self._dispatcher.count(self._layer, number, at, [math.prod(args[0].shape[:-1])])
        return self._take_turns(2 * index + int(torch.is_grad_enabled()), args[0])

    def _take_turns(self, turn: int, tokens: Tensor | None) -> Tensor | None:
        """Take part in all turns up to `turn`, which stands for an expert and for whether autograd is on."""
        while True:
            requests = self._exchange(self.number, turn, _NOTHING if tokens is None else _Form.of(tokens))
            first = min(wanted for wanted, _ in requests)
            if first == _FINISHED:
                return None
            index, has_gradients = divmod(first, 2)
            forms = [form if wanted == first else None for wanted, form in requests]
            with torch.set_grad_enabled(bool(has_gradients)):
                result = self._run_turn(index, forms, tokens if first == turn else None)
            if first == turn:
                return result

    def _exchange(self, number: int, turn: int, form: _Form) -> list[tuple[int, _Form]]:
        """Each rank's next turn, and the form of its tokens."""
        hosts = self._training_hosts if self._is_training else self._hosts
        message = torch.tensor([number, turn, *form.encode()], device="cpu")
        messages = message.new_empty(hosts.size, len(message))
        compat.all_gather_into(messages.view(-1), message, hosts.group)
        requests = []
        for other, wanted, *numbers in messages.tolist():
            if other != number:
                self._dispatcher.refuse_other_layer(number, other)
            requests.append((wanted, _Form.decode(numbers)))
        return requests

    def _run_turn(self, index: int, all_forms: list[_Form | None], tokens: Tensor | None) -> Tensor:
        """Send `tokens` to an expert, and return its result. `all_forms` has None for a rank that sends nothing."""
        (expert, number, at), dispatcher = self._experts[index], self._dispatcher
        rank, size = dispatcher.axis.rank, dispatcher.axis.size
        owner = at // (self._sets[number].size // size)
        start = (self._training_hosts if self._is_training else self._hosts).rank - rank
        forms = all_forms[start : start + size]
        flat = self._outgoing(tokens, [form for form in all_forms if form is not None], self._sets[number].name)
        lengths = [math.prod(form.shape) if form else 0 for form in forms]
        arrived = dispatcher.dispatch(flat, *_sizes_to(owner, rank, lengths))
        results = [_NOTHING._replace(dtype=arrived.dtype)] * size
        if rank == owner:
            run = partial(_run_on_each, expert, expert.forward, self._sets[number].name, forms, results)
            with blocks.replacing_forwards({expert: run}):  # One call, for which FSDP gathers the expert once.
                arrived = dispatcher.run_expert(expert, arrived)
            results = [form._replace(dtype=arrived.dtype) for form in results]
        table = torch.tensor([form.encode() for form in results], device="cpu")
        dist.broadcast(table, self._expert_hosts.ranks[owner], self._expert_hosts.group)
        results = list(map(_Form.decode, table.tolist()))
        received, sent = _sizes_to(owner, rank, [math.prod(form.shape) for form in results])
        result = dispatcher.combine(arrived.to(results[rank].dtype), sent, received, expert)
        if result.requires_grad:
            self._results.append(result)
        return result.view(results[rank].shape).clone()  # The model may change it in place.

    def _outgoing(self, tokens: Tensor | None, forms: list[_Form], name: str) -> Tensor:
        """What this rank sends, as a flat tensor that requires a gradient if any rank's does."""
        dtype, requires_grad = forms[0].dtype, any(form.requires_grad for form in forms)
        if any(form.dtype != dtype for form in forms):
            raise UsageError(f"The ranks call an expert in {name} with different dtypes. Give it one.")
        if tokens is not None:
            flat = tokens.reshape(-1)
        elif requires_grad and self._input is not None:  # So that autograd.grad for an input comes by here too.
            flat = self._input.reshape(-1)[:0].to(dtype)
        else:
            flat = torch.empty(0, dtype=dtype, device=island().device)
        return flat.detach().requires_grad_() if requires_grad and not flat.requires_grad else flat

    def _depending_on_results(self, output: Any) -> Any:
        """`output`, whose backward pass now goes through every turn, even those in which this rank had no tokens."""
        floats = [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]
        if not floats:
            raise UsageError(
                f"The module that has {self._sets[self.number].name} must return what it makes of the experts' "
                "results: a tensor, or a tuple or dict of them."
            )
        # With no tokens, the output may be zeros that have no graph.
        used = [tensor for tensor in floats if tensor.requires_grad and self._has_called] or floats
        # The inference of a loss's weight ignores a term times 0.
        zero = _Join.apply(*self._results) * 0  # type: ignore[no-untyped-call]
        return map_tensors(lambda x: x + zero.to(x.dtype) if any(x is tensor for tensor in used) else x, output)


def _can_travel(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in _DTYPES and value.dim() <= _MOST_DIMENSIONS


def _sizes_to(owner: int, rank: int, lengths: list[int]) -> tuple[list[int], list[int]]:
    """What `rank` sends to each rank and receives from each, if every rank r sends `lengths[r]` values to `owner`."""
    sent = [lengths[rank] if other == owner else 0 for other in range(len(lengths))]
    return sent, lengths if rank == owner else [0] * len(lengths)


def _run_on_each(
    expert: nn.Module,
    forward: Callable[[Tensor], Any],
    name: str,
    forms: list[_Form | None],
    results: list[_Form],
    flat: Tensor,
) -> Tensor:
    """Run an expert on each rank's part of `flat`. Returns the outputs end to end, and notes them in `results`."""
    outputs = []
    parts = flat.split([math.prod(form.shape) if form else 0 for form in forms])
    for rank, (form, part) in enumerate(zip(forms, parts, strict=True)):
        if form is not None:
            if not _can_travel(output := forward(part.view(form.shape).clone())):
                raise UsageError(f"An expert in {name} must return one floating-point tensor.")
            results[rank] = _Form.of(output)
            outputs.append(output.reshape(-1))
    # The last term takes the backward pass to the other ranks' tokens, whatever the expert has done with them.
    joined = torch.cat([*outputs, flat[:0].to(outputs[0].dtype if outputs else flat.dtype)])
    # FSDP's backward pass must run here too if only the other shards' ranks have had tokens.
    return with_gradient_if_trained(joined, expert)


class _Join(torch.autograd.Function):
    """A zero that depends on some tensors, and adds nothing to their gradients.

    It saves a tensor for activation checkpointing, which runs a block again when its first saved tensor is needed, and
    stops at its last. So all ranks repeat all turns, before any of them begins the turns' backward passes.
    """

    @staticmethod
    def forward(ctx: Any, *results: Tensor) -> Any:
        ctx.save_for_backward(results[0].new_empty(0))
        return results[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        _ = ctx.saved_tensors
        return (None,) * len(ctx.needs_input_grad)
