"""Dispatcher: what all of a model's layers of experts share, to send tokens to the experts and back."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from dtf.comm import compat
from dtf.comm.mesh import Mesh, axis_among
from dtf.errors import UsageError
from dtf.parallel.expert.gradient_weights import GradientWeights
from dtf.parallel.expert.load import ExpertLoad
from dtf.parallel.expert.plan import ExpertPlan
from dtf.parallel.mappings import all_to_all
from dtf.parallel.turns import Turns

#: In place of a set's number, in the message with which a rank ends its forward pass.
END_OF_PASS = -1


class Dispatcher:
    """The process groups of expert parallelism, and its two all-to-alls. All ranks make one together."""

    def __init__(self, plan: ExpertPlan, mesh: Mesh) -> None:
        # A group of its own, since the other layers' gradients are reduced between its collectives.
        axis = axis_among(mesh.lines("expert"), "experts")
        assert axis is not None
        self.plan, self.axis, self.weights = plan, axis, GradientWeights(axis.size)
        self.load = ExpertLoad([experts.size for experts in plan.sets], mesh.axis("data", "sharded", "expert"))
        #: While the model generates: how the ranks agree on the layer that is next.
        self.turns: Turns | None = None
        #: Whether an expert's layers may run, because tokens have been sent to it.
        self.is_running_expert = False
        for experts in plan.sets:
            for layer in () if experts.is_stacked else experts.module.modules():
                if layer is not experts.module and compat.parameter_table(layer):
                    layer.register_forward_pre_hook(_CallGuard(self, experts.name))

    def dispatch(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send the next `sent[r]` rows to the experts of each rank r, and return the rows for this rank's."""
        return all_to_all(self.weights.on_input(rows), sent, received, self.axis)

    def combine(self, rows: Tensor, sent: list[int], received: list[int], experts: nn.Module) -> Tensor:
        """Send the results of this rank's experts back, and return those of its own tokens."""
        rows = with_gradient_if_trained(rows, experts)  # Another rank's results may have one.
        return self.weights.on_output(all_to_all(rows, sent, received, self.axis))

    def run_expert(self, expert: nn.Module, rows: Tensor) -> Any:
        """Call one of this rank's experts."""
        self.is_running_expert = True
        try:
            return expert(rows)
        finally:
            self.is_running_expert = False

    def count(self, layer: nn.Module, number: int, first: int, tokens: list[int]) -> None:
        """Add to the load, unless this pass of `layer` is a repetition or an evaluation."""
        if (layer.training or torch.is_grad_enabled()) and not compat.in_backward():
            self.load.add(number, first, tokens)

    def await_turn(self, number: int) -> None:
        """While the model generates: wait until all ranks are ready for the set `number`."""
        if self.turns is not None:
            self.turns.wait(self.turn_of(number))

    def turn_of(self, number: int) -> int:
        """Below FSDP's numbers, so that a rank finishes the block that it has gathered before another's turn comes."""
        return number - len(self.plan.sets)

    def refuse_other_layer(self, number: int, other: int) -> NoReturn:
        """Raise the error for ranks that have reached different sets of experts."""
        names = ["the end of the model" if at == END_OF_PASS else self.plan.sets[at].name for at in (number, other)]
        raise UsageError(
            f"This rank is at {names[0]}, while another is at {names[1]}. Under expert parallelism all ranks must run "
            "the same layers of experts in the same order. Give a layer no tokens instead of skipping it."
        )


def with_gradient_if_trained(result: Tensor, experts: nn.Module) -> Tensor:
    """`result`, which requires a gradient if any parameter of `experts` does, whether or not it depends on that."""
    if result.requires_grad or not torch.is_grad_enabled():
        return result
    return result.detach().requires_grad_(any(parameter.requires_grad for parameter in experts.parameters()))


class _CallGuard:
    """A hook on an expert's layers, which only one rank holds. It refuses calls that go round the dispatcher."""

    def __init__(self, dispatcher: Dispatcher, name: str) -> None:
        self._dispatcher, self._name = dispatcher, name

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *_: Any) -> None:
        if not self._dispatcher.is_running_expert and not compat.in_backward():
            raise UsageError(
                f"The model calls a layer in {self._name} that only one rank holds. Call a whole expert, as "
                "experts[i](tokens), from the forward of the module that has the list. Call a dtf.ExpertList itself."
            )
