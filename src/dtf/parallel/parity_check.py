"""Running one block twice on the same input, split and whole, to prove that a split keeps its function.

A block's code is the user's, and no rule about names can tell what it does between its layers. Its weights and
first input are replaced by random ones for the check, since zeros in either would hide mistakes. It runs in
float32, on a few tokens, and with its layers in the mode that they have, but without dropout on split activations.
"""

import copy
import gc
import itertools
import re
import statistics
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dtf.comm import compat, generators, marks
from dtf.comm.batches import tensors_in
from dtf.comm.mesh import Axis
from dtf.comm.world import island
from dtf.parallel.blocks import Arguments, first_input, put, slots, with_first_input
from dtf.parallel.dropout import DropoutProbe
from dtf.parallel.graph import edges_behind, leaves_of
from dtf.parallel.mappings import all_reduced
from dtf.parallel.sequence_dims import shorten
from dtf.parallel.tensor.plan import HEAD_COUNT, WIDTH
from dtf.seeds import derive

#: Outputs and, by their parameters' names, gradients.
Results = dict[str, Tensor]
_TOLERANCE = 1e-3
#: It is no power of two, so that the length of a check's sequence is seldom that of another dimension.
_TOKENS_PER_RANK = 12
_NO_SETTING = re.compile(r"_.*|training|layer_(idx|id|index|number)")


def signature(block: nn.Module) -> Any:
    """A key that is equal for blocks of the same structure and settings, which can share one parity check."""
    layers = [(type(layer), _settings(layer)) for layer in block.modules()]
    return *layers, *((name, parameter.shape) for name, parameter in block.named_parameters())


class CallKind(NamedTuple):
    """What can differ between the calls of one block, and change the result of a parity check."""

    #: Which tensors among the arguments require a gradient, apart from the first.
    gradients: frozenset[int]
    #: For each layer, whether it is in training mode.
    modes: tuple[bool, ...]

    @staticmethod
    def of(block: nn.Module, args: Any, kwargs: Any) -> "CallKind":
        """The kind of a call with these arguments."""
        tensors = tensors_in(with_first_input(None, args, kwargs)) if args or kwargs else []
        gradients = frozenset(number for number, tensor in enumerate(tensors) if tensor.requires_grad)
        return CallKind(gradients, tuple(layer.training for layer in block.modules()))

    def covers(self, other: "CallKind") -> bool:
        """Whether a check of this call holds for the other too."""
        return other.gradients <= self.gradients and other.modes == self.modes


def _settings(layer: nn.Module) -> tuple[tuple[str, Any], ...]:
    """Of a float, only whether it is 0: a rate of stochastic depth grows from 0 in the first block."""
    plain = ((key, value) for key, value in vars(layer).items() if type(value) in (bool, int, str, float))
    named = ((key, value) for key, value in plain if not _NO_SETTING.fullmatch(key))
    return tuple((key, bool(value) if type(value) is float else value) for key, value in named)


@dataclass
class _Run:
    """One run of a block."""

    is_in_eval_mode: bool
    probe: DropoutProbe
    results: Results = field(default_factory=dict)
    #: As the run has left them.
    buffers: dict[str, Tensor] = field(default_factory=dict)
    #: The weights and inputs.
    leaves: list[weakref.ref[Tensor]] = field(default_factory=list)
    error: Exception | None = None
    uses_other_tensors: bool = False
    keeps_results: bool = False


@dataclass
class Reference:
    """What a whole block does with some arguments."""

    arguments: Arguments
    runs: list[_Run]
    #: What the block raised.
    error: Exception | None
    #: Whether every replicated parameter got a gradient. A gradient of zero cannot show if it needs a sum.
    reaches_all: bool
    #: Whether the block has kept one of its results, as it may for an auxiliary loss.
    keeps_results: bool
    #: Whether it used a tensor with a gradient that is neither its own nor an argument.
    uses_other_tensors: bool


@dataclass(frozen=True)
class Parity:
    """How a split block compares with the whole one."""

    #: What the split block does wrong, to follow its name in a message. None if it is right.
    problem: str | None = None
    #: What the block raised.
    error: Exception | None = None
    #: The parameters whose gradients are right only once they are summed over the ranks.
    partial_gradients: frozenset[str] = frozenset()
    #: As in `DropoutProbe`.
    has_dropout: bool = False
    repeats_masks: bool = False
    draws_others: bool = False


class ParityCheck:
    """Runs a block on random weights and a random input: whole for a `reference`, and then split, to `compare`.

    All ranks of the axis call its methods together.
    """

    def __init__(
        self,
        block: nn.Module,
        axis: Axis,
        own: frozenset[str] = frozenset(),
        *,
        splits_sequence: bool,
        compares_gradients: bool = True,
    ) -> None:
        """`own` names the parameters that differ between the ranks."""
        self._block, self._axis, self._device, self._own = block, axis, island().device, own
        self._splits_sequence, self._compares_gradients = splits_sequence, compares_gradients

    def reference(self, forward: Callable[..., Any], arguments: Arguments) -> Reference:
        """Run the whole block on a few of the tokens, or on all if it refuses those or leaves a weight unused."""
        short = self._reference_on(forward, shorten(arguments, _TOKENS_PER_RANK * self._axis.size))
        return short if short.reaches_all else self._reference_on(forward, arguments)

    def compare(self, forward: Callable[..., Any], reference: Reference) -> Parity:
        """Run the split block as the whole one was run."""
        probes, partial_gradients = [], frozenset[str]()
        for expected in reference.runs:
            found = self._run(forward, reference.arguments, in_eval_mode=expected.is_in_eval_mode)
            if error := expected.error or found.error:  # The ranks run the same code, so all have raised.
                return Parity(f"raises {error!r}", error)
            if buffer := self._differing_buffer(found, expected):
                return Parity(f"gives its buffer {buffer} other values")
            if (needing_sum := self._needing_sum(found.results, expected.results)) is None:
                return Parity("gives another result")
            partial_gradients |= needing_sum
            probes.append(found.probe)
        # A block that routes its tokens may run other layers on each rank.
        flags = zip(*((probe.has_dropout, probe.repeats_masks, probe.draws_others) for probe in probes), strict=True)
        return Parity(None, None, partial_gradients, *self.on_any_rank(list(map(any, flags))))

    def on_any_rank(self, flags: list[bool]) -> list[bool]:
        """For each flag, whether any rank has it set. All ranks call this together."""
        counts = torch.tensor(flags, dtype=torch.int32, device=self._device)
        dist.all_reduce(counts, group=self._axis.group)
        return list(map(bool, counts.tolist()))

    def _reference_on(self, forward: Callable[..., Any], arguments: Arguments) -> Reference:
        runs = [self._run(forward, arguments, in_eval_mode=False)]
        if runs[0].probe.draws_others:  # Stochastic depth may have left out what needs the check.
            runs.append(self._run(forward, arguments, in_eval_mode=True))
        error = runs[0].error or runs[-1].error
        return Reference(
            arguments,
            runs,
            error,
            reaches_all=error is None and any(self._reaches_all(run.results) for run in runs),
            keeps_results=any(run.keeps_results for run in runs),
            uses_other_tensors=any(run.uses_other_tensors for run in runs),
        )

    def _reaches_all(self, results: Results) -> bool:
        floor = 1e-4 * _floor(results)
        shared = [name for name, _ in self._block.named_parameters() if name in results and name not in self._own]
        return not self.on_any_rank([any(float(results[name].norm()) < floor for name in shared)])[0]

    def _needing_sum(self, found: Results, expected: Results) -> frozenset[str] | None:
        """The parameters whose gradients are right only once they are summed; None if anything else is wrong."""
        wrong = self._differing(found, expected)
        if not wrong <= dict(self._block.named_parameters()).keys() - self._own:
            return None
        found = found | {name: all_reduced(found[name], self._axis) for name in sorted(wrong)}
        return None if wrong and self._differing(found, expected) else frozenset(wrong)

    def _differing(self, found: Results, expected: Results) -> set[str]:
        """The names of the results that are not as expected on some rank."""
        floor = _floor(expected)
        wrong = [
            name not in found
            or found[name].shape != value.shape
            or not (found[name] - value).norm() <= _TOLERANCE * max(float(value.norm()), floor)
            for name, value in expected.items()
        ]
        return {name for name, is_wrong in zip(expected, self.on_any_rank(wrong), strict=True) if is_wrong}

    def _differing_buffer(self, found: _Run, expected: _Run) -> str | None:
        """The name of a buffer that the two runs have changed differently on some rank."""
        if not expected.buffers:
            return None
        before = dict(self._block.named_buffers(remove_duplicate=False))
        wrong = [
            name not in found.buffers or not _is_same_change(before.get(name), found.buffers[name], value)
            for name, value in expected.buffers.items()
        ]
        return next(itertools.compress(expected.buffers, self.on_any_rank(wrong)), None)

    def _run(self, forward: Callable[..., Any], arguments: Arguments, *, in_eval_mode: bool) -> _Run:
        first_node = compat.next_node_number()
        with torch.inference_mode(False), _preserving_attributes(self._block):
            for layer in self._block.modules() if in_eval_mode else ():
                layer.training = False
            run = self._run_on_random_values(forward, arguments, in_eval_mode)
            self._drop_kept_results(run, range(first_node, compat.next_node_number()))
        return run

    def _run_on_random_values(self, forward: Callable[..., Any], arguments: Arguments, in_eval_mode: bool) -> _Run:
        with self._random_weights() as weights:
            # Copied, as the block may add to a cache among them.
            with _Detached(first_input(*arguments), lambda like: self._random(like, "input")) as inputs:
                args, kwargs = copy.deepcopy(arguments)
            leaves = weights | {f"input {number}": leaf for number, leaf in enumerate(inputs.leaves)}
            # What does not come from the hidden states is whole on every rank, if only the sequence is split.
            source = weakref.ref(inputs.hidden) if self._splits_sequence and inputs.hidden is not None else None
            run = _Run(in_eval_mode, DropoutProbe(partial(_comes_from, source)))
            run.leaves = list(map(weakref.ref, leaves.values()))
            try:
                with run.probe.watching():
                    outputs = tensors_in(forward(*args, **kwargs))
                run.results = self._results(outputs, leaves)
                run.uses_other_tensors = not set(leaves_of(edges_behind(outputs))) <= set(leaves.values())
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError, TypeError, AssertionError, IndexError) as error:
                run.error = error
            buffers = self._block.named_buffers(remove_duplicate=False)
            run.buffers = {name: buffer.detach() for name, buffer in buffers if buffer.layout == torch.strided}
        return run

    def _results(self, outputs: list[Tensor], leaves: dict[str, Tensor]) -> Results:
        results = {f"output {n}": output.detach() for n, output in enumerate(outputs) if output.is_floating_point()}
        if self._compares_gradients and (outputs := [output for output in outputs if output.requires_grad]):
            noise = [(output * self._random(output, "output")).sum() for output in outputs]
            found = torch.autograd.grad(noise, list(leaves.values()), allow_unused=True, materialize_grads=True)
            results |= dict(zip(leaves, found, strict=True))
        return results

    def _drop_kept_results(self, run: _Run, nodes: range) -> None:
        """Take the check's results out of the lists in which the block collects its own, as for an auxiliary loss.

        Such a list may be anywhere, and only the garbage collector knows them all.
        """
        if run.error is not None:
            traceback.clear_frames(run.error.__traceback__)
        if any(leaf() is not None for leaf in run.leaves):
            gc.collect()
        if all(leaf() is None for leaf in run.leaves):
            return
        run.keeps_results = True

        def is_from_check(value: Any) -> bool:
            return type(value) is Tensor and value.grad_fn is not None and compat.node_number(value.grad_fn) in nodes

        for held in gc.get_objects():
            while type(held) is list and held and is_from_check(held[-1]):
                held.pop()

    @contextmanager
    def _random_weights(self) -> Iterator[Results]:
        keep: Any = Tensor.detach if self._compares_gradients else lambda _: None
        with ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.autocast(self._device.type, enabled=False))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            # Else activation checkpointing would count these tensors, and miss them when it runs the block again.
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(keep, lambda saved: saved))
            stack.enter_context(compat.checkpoints_skipped())  # They would run their layers again with dropout.
            stack.enter_context(generators.preserved(self._device))
            stack.enter_context(compat.without_tf32())
            generators.seed(derive("trial"), self._device)
            weights = {}
            for name, layer, key, tensor in list(slots(self._block)):
                stack.callback(put, layer, key, tensor)
                if key in compat.parameter_table(layer) and tensor.is_floating_point():
                    like = _widened(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))  # It may be sharded.
                    values = self._random(like, name, self._axis.rank if name in self._own else 0)
                    values = values * tensor.numel() ** -0.25 if tensor.dim() > 1 else 0.7 + 0.3 * values
                    substitute = weights[name] = values.requires_grad_()
                    vars(substitute)[marks.PARITY_WEIGHT] = True
                else:
                    substitute = _widened(tensor.detach()).clone()
                put(layer, key, substitute)
            yield weights

    def _random(self, like: Tensor, *key: int | str) -> Tensor:
        # Drawn on the CPU, because different kinds of GPU give different numbers for the same seed.
        generator = torch.Generator("cpu").manual_seed(derive("trial", *key))
        return torch.randn(like.shape, generator=generator, dtype=like.dtype, device="cpu").to(self._device)


@contextmanager
def _preserving_attributes(block: nn.Module) -> Iterator[None]:
    """Undo what a run does to the layers' counters, flags and plain tensors.

    The numbers of heads and the widths stay, since the check of a region inside the block divides them.
    """
    before = [
        (layer, key, value)
        for layer in block.modules()
        for key, value in vars(layer).items()
        if type(value) in (bool, int, float, Tensor) and not (HEAD_COUNT.fullmatch(key) or WIDTH.fullmatch(key))
    ]
    for layer, key, value in before:
        if type(value) is Tensor and not value.requires_grad:
            vars(layer)[key] = value.clone()
    try:
        yield
    finally:
        for layer, key, value in before:
            vars(layer)[key] = value


def _comes_from(source: weakref.ref[Tensor] | None, tensor: Tensor) -> bool:
    return source is None or any(leaf is source() for leaf in leaves_of(edges_behind([tensor])))


def _is_same_change(before: Tensor | None, found: Tensor, expected: Tensor) -> bool:
    """The tolerance is a share of the change, which in a running mean is far smaller than the value."""
    if found.shape != expected.shape:
        return False
    if not ((found != expected) & ~expected.isnan()).any():
        return True
    if not expected.is_floating_point():
        return False
    change = expected - before if before is not None and before.shape == expected.shape else expected
    rounding = 4 * torch.finfo(expected.dtype).eps * expected.norm()
    return bool((found - expected).norm() <= _TOLERANCE * change.nan_to_num(0, 0, 0).norm() + rounding)


def _floor(results: Mapping[str, Tensor]) -> float:
    """The norm below which a result may be nothing but rounding."""
    return 1e-2 * statistics.median([norm for value in results.values() if (norm := float(value.norm()))] or [0.0])


class _Detached(TorchFunctionMode):
    """Under it, a deep copy of a tensor is a new leaf, in float32 at least."""

    def __init__(self, first: Any, replace_first: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._first, self._replace_first = first, replace_first
        self.leaves: list[Tensor] = []
        #: The leaf that replaces the first input.
        self.hidden: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__deepcopy__:
            return func(*args, **kwargs or {})
        clone = _widened(args[0].detach()).clone()
        is_first = args[0] is self._first and clone.is_floating_point()
        if is_first:
            clone = self.hidden = self._replace_first(clone)
        if is_first or args[0].requires_grad:  # Another block of this kind may have a gradient where this one has none.
            self.leaves.append(clone.requires_grad_())
            return clone.clone()
        return clone


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
