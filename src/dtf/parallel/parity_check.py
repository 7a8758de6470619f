"""Running one block twice on the same input, split and whole, to prove that a split keeps its function.

A block's code is the user's, and no rule about names can tell what it does between its layers. Its weights and
first input are replaced by random ones for the check, since zeros in either would hide mistakes. It runs in
float32, on a few tokens.
"""

import copy
import gc
import re
import statistics
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dtf.comm import compat, generators, marks
from dtf.comm.batches import tensors_in
from dtf.comm.mesh import Axis
from dtf.comm.world import island
from dtf.parallel.blocks import Arguments, first_input, put, slots, with_first_input
from dtf.parallel.graph import edges_behind, leaves_of
from dtf.parallel.mappings import all_reduced
from dtf.parallel.sequence_dims import shorten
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


def with_gradients(args: Any, kwargs: Any) -> frozenset[int]:
    """Which tensors among the arguments require a gradient, apart from the first. A check covers only those."""
    tensors = tensors_in(with_first_input(None, args, kwargs)) if args or kwargs else []
    return frozenset(number for number, tensor in enumerate(tensors) if tensor.requires_grad)


def _settings(layer: nn.Module) -> tuple[tuple[str, Any], ...]:
    plain = ((key, value) for key, value in vars(layer).items() if type(value) in (bool, int, str))
    return tuple((key, value) for key, value in plain if not _NO_SETTING.fullmatch(key))


class ParityCheck:
    """Runs a block on random weights and a random input, and compares the results of a split and a whole run."""

    def __init__(self, block: nn.Module, axis: Axis, own: frozenset[str] = frozenset()) -> None:
        """`own` names the parameters that differ between the ranks."""
        self._block, self._axis, self._device, self._own = block, axis, island().device, own
        self._leaves: list[weakref.ref[Tensor]] = []
        #: Whether the block has kept one of its results, as it may for an auxiliary loss.
        self.keeps_results = False
        #: Whether its last run used a tensor with a gradient that is neither its own nor an argument.
        self.uses_other_tensors = False

    def reference(self, forward: Callable[..., Any], arguments: Arguments, **how: bool) -> tuple[Results, Arguments]:
        """As `run`, on a few of the tokens if the block takes that. Also returns the arguments that it ran on."""
        expected, used = self.attempt_short(forward, arguments, **how)
        return expected or self.run(forward, arguments, **how), used

    def attempt_short(
        self, forward: Callable[..., Any], arguments: Arguments, **how: bool
    ) -> tuple[Results, Arguments]:
        """As `reference`, but with no results if the block raises on all of the tokens too."""
        short = shorten(arguments, _TOKENS_PER_RANK * self._axis.size)
        if (expected := self.attempt(forward, short, **how)) and self.reaches_all(expected):
            return expected, short
        return self.attempt(forward, arguments, **how), arguments

    def reaches_all(self, expected: Results) -> bool:
        """Whether every replicated parameter got a gradient. A gradient of zero cannot show if it needs a sum."""
        floor = 1e-4 * _floor(expected)
        shared = [name for name, _ in self._block.named_parameters() if name in expected and name not in self._own]
        return not self.on_any_rank([any(float(expected[name].norm()) < floor for name in shared)])[0]

    def run(self, forward: Callable[..., Any], arguments: Arguments, **how: bool) -> Results:
        """The outputs of `forward`, and the gradients of its weights and inputs. `how` holds the options of `_run`."""
        first_node = compat.next_node_number()
        results = self._run(forward, *arguments, **how)
        self._drop_kept_results(range(first_node, compat.next_node_number()))
        return results

    def attempt(self, forward: Callable[..., Any], arguments: Arguments, **how: bool) -> Results:
        """As `run`, but with no results if the block's code raises on the split, as it then does on every rank."""
        first_node = compat.next_node_number()
        try:
            return self.run(forward, arguments, **how)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, TypeError, AssertionError, IndexError):
            pass
        self._drop_kept_results(range(first_node, compat.next_node_number()))
        return {}

    def summed(self, found: Results, expected: Results) -> frozenset[str] | None:
        """The parameters whose gradients are right only once they are summed; None if anything else is wrong."""
        wrong = self.differing(found, expected)
        if not wrong <= dict(self._block.named_parameters()).keys() - self._own:
            return None
        found = found | {name: all_reduced(found[name], self._axis) for name in sorted(wrong)}
        return None if wrong and self.differing(found, expected) else frozenset(wrong)

    def differing(self, found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> set[str]:
        """The names of the results that are not as expected on some rank. All ranks call this together."""
        floor = _floor(expected)
        wrong = [
            name not in found
            or found[name].shape != value.shape
            or not (found[name] - value).norm() <= _TOLERANCE * max(float(value.norm()), floor)
            for name, value in expected.items()
        ]
        return {name for name, is_wrong in zip(expected, self.on_any_rank(wrong), strict=True) if is_wrong}

    def on_any_rank(self, flags: list[bool]) -> list[bool]:
        """For each flag, whether any rank has it set. All ranks call this together."""
        counts = torch.tensor(flags, dtype=torch.int32, device=self._device)
        dist.all_reduce(counts, group=self._axis.group)
        return list(map(bool, counts.tolist()))

    def _run(self, forward: Any, args: Any, kwargs: Any, *, gradients: bool = True, training: bool = False) -> Results:
        """With `training`, the layers other than `nn.Dropout` keep their mode. Else all are in evaluation mode."""
        with self._random_weights(training) as weights, torch.set_grad_enabled(gradients):
            # Copied, as the block may add to a cache among them.
            with _Detached(first_input(args, kwargs), lambda like: self._random(like, "input")) as inputs:
                args, kwargs = copy.deepcopy((args, kwargs))
            leaves = weights | {f"input {number}": leaf for number, leaf in enumerate(inputs.leaves)}
            self._leaves = list(map(weakref.ref, leaves.values()))
            outputs = tensors_in(forward(*args, **kwargs))
            results = {f"output {n}": output.detach() for n, output in enumerate(outputs) if output.is_floating_point()}
            self.uses_other_tensors = not set(leaves_of(edges_behind(outputs))) <= set(leaves.values())
            noise = [(output * self._random(output, "output")).sum() for output in outputs if output.requires_grad]
            if noise:
                found = torch.autograd.grad(noise, list(leaves.values()), allow_unused=True, materialize_grads=True)
                results |= dict(zip(leaves, found, strict=True))
            return results

    def _drop_kept_results(self, nodes: range) -> None:
        """Take the check's results out of the lists in which the block collects its own, as for an auxiliary loss.

        Such a list may be anywhere, and only the garbage collector knows them all.
        """
        if any(leaf() is not None for leaf in self._leaves):
            gc.collect()
        if all(leaf() is None for leaf in self._leaves):
            return
        self.keeps_results = True

        def is_from_check(value: Any) -> bool:
            return type(value) is Tensor and value.grad_fn is not None and compat.node_number(value.grad_fn) in nodes

        for held in gc.get_objects():
            while type(held) is list and held and is_from_check(held[-1]):
                held.pop()

    @contextmanager
    def _random_weights(self, training: bool) -> Iterator[Results]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.autocast(self._device.type, enabled=False))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            # Else activation checkpointing would count these tensors, and miss them when it runs the block again.
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
            stack.enter_context(generators.preserved(self._device))
            stack.enter_context(compat.without_tf32())
            for layer in self._block.modules():
                stack.callback(setattr, layer, "training", layer.training)
                layer.training = training and layer.training and not isinstance(layer, nn.Dropout)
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


def _floor(results: Mapping[str, Tensor]) -> float:
    """The norm below which a result may be nothing but rounding."""
    return 1e-2 * statistics.median([norm for value in results.values() if (norm := float(value.norm()))] or [0.0])


class _Detached(TorchFunctionMode):
    """Under it, a deep copy of a tensor is a new leaf, in float32 at least."""

    def __init__(self, first: Any, replace_first: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._first, self._replace_first = first, replace_first
        self.leaves: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__deepcopy__:
            return func(*args, **kwargs or {})
        clone = _widened(args[0].detach()).clone()
        is_first = args[0] is self._first and clone.is_floating_point()
        if is_first:
            clone = self._replace_first(clone)
        if is_first or args[0].requires_grad:  # Another block of this kind may have a gradient where this one has none.
            self.leaves.append(clone.requires_grad_())
            return clone.clone()
        return clone


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
