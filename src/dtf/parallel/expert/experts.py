"""Applies expert parallelism to a model, and sums the gradients of experts that have copies."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from dtf.comm import compat
from dtf.comm.mesh import Mesh
from dtf.parallel.expert.dispatcher import Dispatcher
from dtf.parallel.expert.looped import LoopedExperts
from dtf.parallel.expert.plan import ExpertPlan
from dtf.parallel.expert.routed import RoutedExperts
from dtf.parallel.turns import Turns


def apply_expert(module: nn.Module, plan: ExpertPlan, mesh: Mesh) -> "Experts":
    """Make the model send its tokens to the ranks that hold their experts. `materialize` cuts the parameters."""
    return Experts(module, plan, mesh)


class Experts:
    """A model's layers of experts, on one rank."""

    def __init__(self, module: nn.Module, plan: ExpertPlan, mesh: Mesh) -> None:
        self.dispatcher = dispatcher = Dispatcher(plan, mesh)
        #: The ranks that hold the very same parts of the same experts.
        self.copies = mesh.axis("data")
        #: The ids of the experts' parameters, once they are cut and sharded.
        self.parameter_ids: set[int] = set()
        self._is_sharded, self._hosts = mesh.size("sharded") > 1, mesh.axis("sharded", "expert", on_host=True)
        self._routed: list[RoutedExperts] = []
        lists: dict[nn.Module, list[int]] = {}
        for number, experts in enumerate(plan.sets):
            if experts.is_looped:
                lists.setdefault(_caller(module, experts.name), []).append(number)
            else:
                self._routed.append(RoutedExperts(number, dispatcher))
        self._looped = [LoopedExperts(layer, numbers, dispatcher, mesh) for layer, numbers in lists.items()]
        module.register_forward_hook(self._end_pass)

    def finish_set_up(self, module: nn.Module) -> None:
        """Call it once the parameters are cut and sharded."""
        self.parameter_ids = {id(p) for name, p in module.named_parameters() if name in self.dispatcher.plan.owners}
        for layer in self._routed:
            layer.take_turns()

    def reduce(self, used: Sequence[nn.Parameter], *, mean: bool) -> None:
        """Sum the gradients of the experts' parameters among `used` over their copies, unless FSDP has."""
        works = []
        for parameter in used:
            if id(parameter) not in self.parameter_ids:
                continue
            # Even a parameter with no rows gets one, so that its optimizer counts the same steps on every rank.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            if self.copies.size > 1 and not self._is_sharded and parameter.numel():
                gradient = parameter.grad.div_(self.copies.size) if mean else parameter.grad
                works.append(dist.all_reduce(gradient, group=self.copies.group, async_op=True))
        for work in works:
            work.wait()

    @contextmanager
    def generating(self, turns: Turns | None) -> Iterator[None]:
        """A context in which ranks may call the model any number of times. `turns` are FSDP's, if it is sharded.

        A rank that has finished goes on running its experts on the others' tokens until all have finished.
        """
        self.dispatcher.turns = turns = turns or Turns(self._hosts)
        layers: list[RoutedExperts | LoopedExperts] = [*self._routed, *self._looped]
        turns.jobs |= {self.dispatcher.turn_of(layer.number): layer.serve for layer in layers}
        try:
            with torch.no_grad():
                yield
                turns.finish()
        finally:
            self.dispatcher.turns = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _end_pass(self, *_: Any) -> None:
        """A rank that has skipped the last layers of experts would else leave the others waiting for good."""
        if self.dispatcher.turns is None and not compat.in_backward():
            for routed in self._routed[:1]:
                routed.end_pass()
            for looped in self._looped[:1]:
                looped.end_pass()


def _caller(module: nn.Module, name: str) -> nn.Module:
    """The list `name` itself if it has a forward, or else the nearest module around it that has one."""
    while name and type(module.get_submodule(name)).forward is nn.Module.forward:
        name = name.rpartition(".")[0]
    return module.get_submodule(name)
