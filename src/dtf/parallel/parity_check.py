"""Running one block twice on the same input, split and whole, to prove that a split keeps its function.

A block's code is the user's, and no rule about names can tell what it does between its layers. Its weights and
first input are replaced by random ones for the check, since zeros in either would hide mistakes.
"""

import copy
import re
import statistics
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
from dtf.parallel.blocks import first_input, put, slots
from dtf.seeds import derive

#: Outputs and, by their parameters' names, gradients.
Results = dict[str, Tensor]
_TOLERANCE = 1e-3
_NO_SETTING = re.compile(r"_.*|training|layer_(idx|id|index|number)")


def signature(block: nn.Module) -> Any:
    """A key that is equal for blocks of the same structure and settings, which can share one parity check."""
    layers = [(type(layer), _settings(layer)) for layer in block.modules()]
    return *layers, *((name, parameter.shape) for name, parameter in block.named_parameters())


def _settings(layer: nn.Module) -> tuple[tuple[str, Any], ...]:
    plain = ((key, value) for key, value in vars(layer).items() if type(value) in (bool, int, str))
    return tuple((key, value) for key, value in plain if not _NO_SETTING.fullmatch(key))


class ParityCheck:
    """Runs a block on random weights and a random input, and compares the results of a split and a whole run."""

    def __init__(self, block: nn.Module, axis: Axis, device: torch.device, own: frozenset[str] = frozenset()) -> None:
        """`own` names the parameters that differ between the ranks."""
        self._block, self._axis, self._device, self._own = block, axis, device, own

    def run(self, forward: Callable[..., Any], args: Any, kwargs: Any, *, gradients: bool) -> Results:
        """The outputs of `forward`, and with `gradients` also the gradients of its weights and inputs."""
        with self._random_weights() as weights, torch.set_grad_enabled(gradients):
            # Copied, as the block may add to a cache among them.
            with _Detached(first_input(args, kwargs), lambda like: self._random(like, "input")) as inputs:
                args, kwargs = copy.deepcopy((args, kwargs))
            outputs = tensors_in(forward(*args, **kwargs))
            results = {f"output {n}": output.detach() for n, output in enumerate(outputs) if output.is_floating_point()}
            if gradients:
                noise = [(output * self._random(output, "output")).sum() for output in outputs if output.requires_grad]
                leaves = weights | {f"input {number}": leaf for number, leaf in enumerate(inputs.leaves)}
                found = torch.autograd.grad(noise, list(leaves.values()), allow_unused=True, materialize_grads=True)
                results |= dict(zip(leaves, found, strict=True))
            return results

    def attempt(self, forward: Callable[..., Any], args: Any, kwargs: Any, *, gradients: bool) -> Results:
        """As `run`, but with no results if the block's code raises on the split, as it then does on every rank."""
        try:
            return self.run(forward, args, kwargs, gradients=gradients)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, AssertionError, IndexError):
            return {}

    def differing(self, found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> set[str]:
        """The names of the results that are not as expected on some rank. All ranks call this together."""
        norms = [norm for value in expected.values() if (norm := float(value.norm()))]
        floor = 1e-2 * statistics.median(norms or [0.0])  # Some gradients are nothing but rounding.
        wrong = [
            name not in found
            or found[name].shape != value.shape
            or not (found[name] - value).norm() <= _TOLERANCE * max(float(value.norm()), floor)
            for name, value in expected.items()
        ]
        counts = torch.tensor(wrong, dtype=torch.int32, device=self._device)
        dist.all_reduce(counts, group=self._axis.group)
        return {name for name, count in zip(expected, counts.tolist(), strict=True) if count}

    @contextmanager
    def _random_weights(self) -> Iterator[Results]:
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
                layer.training = False
            weights = {}
            for name, layer, key, tensor in list(slots(self._block)):
                stack.callback(put, layer, key, tensor)
                substitute = _widened(tensor.detach()).clone()
                if key in compat.parameter_table(layer) and tensor.is_floating_point():
                    values = self._random(substitute, name, self._axis.rank if name in self._own else 0)
                    values = values * tensor.numel() ** -0.25 if tensor.dim() > 1 else 0.7 + 0.3 * values
                    substitute = weights[name] = values.requires_grad_()
                    vars(substitute)[marks.PARITY_WEIGHT] = True
                put(layer, key, substitute)
            yield weights

    def _random(self, like: Tensor, *key: int | str) -> Tensor:
        generator = torch.Generator("cpu").manual_seed(derive("trial", *key))  # Unlike GPUs would draw differently.
        return torch.randn(like.shape, generator=generator, dtype=like.dtype, device="cpu").to(like.device)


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
        if args[0] is self._first and clone.is_floating_point():
            clone = self._replace_first(clone)
        if args[0].requires_grad:
            self.leaves.append(clone.requires_grad_())
            return clone.clone()
        return clone


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
