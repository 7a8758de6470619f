"""Running one stage of a model through the model's own forward, with no tracing.

Every stage has the batch and starts the forward from its top, so it makes its own masks and positions. Earlier
stages' blocks are skipped, the stage's first block gets the activation that was received, and the next stage's first
block ends the call. Whatever another stage holds or computes is NaN here, and raises if a gradient reaches it. A mask
or an index that is computed from such a value has no NaN and no gradient, so at first the stages compare theirs.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from dtf.comm import compat, generators
from dtf.comm.batches import fingerprint, tensors_in
from dtf.comm.mesh import Mesh
from dtf.errors import UsageError
from dtf.log import get_logger
from dtf.parallel import blocks
from dtf.parallel.pipeline import schedules
from dtf.parallel.pipeline.auxiliary import ROUTER_LOGITS, AuxiliaryOutputs
from dtf.parallel.pipeline.generation import Generation
from dtf.parallel.pipeline.p2p import Activation, PipelineP2P
from dtf.parallel.pipeline.plan import PipelinePlan
from dtf.parallel.pipeline.proxies import BlockProxy, form_of, in_form, stage_input, with_received
from dtf.parallel.pipeline.schedules import Action, Exchange
from dtf.rpc import serialization

#: Comparing masks makes the host wait, so it ends with the first step, or after so many passes.
_COMPARED_PASSES = 16


def apply_pipeline(module: nn.Module, plan: PipelinePlan, schedule: str, mesh: Mesh) -> "Stages":
    """Make a call of `module` run only one of this rank's stages."""
    return Stages(module, plan, schedule, mesh)


@dataclass
class Pass:
    """One micro-batch in one stage."""

    action: Action
    #: From the previous stage, and for the next.
    received: Activation | None = None
    sent: Activation | None = None
    #: What its blocks return, as `form_of` encodes it.
    form: int = 0
    #: The model's output, on the last stage.
    output: Any = None
    #: To call at the stage's first block. Until then, all stages must draw the same random numbers.
    reseed: Callable[[], None] | None = None
    has_gradients: bool = field(default_factory=torch.is_grad_enabled)
    entered: bool = False
    #: The random generators as the call found them, if its masks are to be compared with the previous stage's.
    generators: bytes = b""


class _StageEnd(BaseException):
    """Raised at the next stage's first block, to end the call. Not an Exception, which the model might catch."""


class Stages:
    """Runs this rank's pipeline stages, and passes activations and gradients to their neighbours."""

    def __init__(self, module: nn.Module, plan: PipelinePlan, schedule: str, mesh: Mesh) -> None:
        self.count, self.ranks, self._rank = plan.stages, plan.ranks, mesh.rank("pipeline")
        self.own = range(self._rank, self.count, self.ranks)
        self._plan, self._schedule, self._p2p = plan, schedule, PipelineP2P(mesh)
        self.generation = Generation(module, plan, self._rank, self._p2p)
        self.auxiliary, self._module = AuxiliaryOutputs(module, plan.stack), module
        self._pass: Pass | None = None
        self._proxies = {stage: self._make_proxies(module, stage) for stage in self.own}
        inner = {id(layer) for block in plan.stack for layer in block.module.modules()}
        self._outer_norms = [
            layer for layer in module.modules() if hasattr(layer, "running_mean") and id(layer) not in inner
        ]
        self._statistics: list[tuple[Tensor, Tensor]] = []
        #: The placeholders that `_skip` has returned, and passes on if it gets them back.
        self._skipped_outputs: Any = WeakIdKeyDictionary()
        self._passes_to_compare, self._has_warned = _COMPARED_PASSES, False
        _warn_of_frozen_ranks(module, plan)
        blocks.intercept(module, self._forward)

    def actions(self, micro_batches: int, *, weight_dtype: torch.dtype | None) -> Iterator[tuple[Action, bool]]:
        """This rank's passes for one step, each with whether it is the last. The transfers happen between them.

        With a `weight_dtype`, each micro-batch's weight follows its gradient.
        """
        self._p2p.weight_dtype = weight_dtype
        program = schedules.program(self._schedule, self._rank, self.ranks, self.count, micro_batches)
        last = next((step for step in reversed(program) if isinstance(step, Action)), None)
        for step in program:
            if isinstance(step, Exchange):
                self._p2p.exchange(step)
            else:
                yield step, step is last
        self._passes_to_compare = 0
        self.flush()

    def is_last(self, stage: int) -> bool:
        return stage == self.count - 1

    def forward(self, action: Action, call_model: Callable[[], Any], reseed: Callable[[], None] | None = None) -> Pass:
        """Run one micro-batch through one stage, whose input has been received."""
        self._pass = run = Pass(action, reseed=reseed)
        if action.stage:
            run.received = self._p2p.take_activation(action)
            run.form = run.received.form
        self.auxiliary.extras = dict(run.received.extras) if run.received else {}
        try:
            output = call_model()
        finally:
            self._pass = self.auxiliary.extras = None
        if run.sent is None:
            run.output = output
        else:  # Mixed precision widens a model's outputs, but the gradient will come in the type that was sent.
            run.sent = run.sent._replace(hidden=output.to(run.sent.hidden.dtype))
        return run

    def is_before_last(self) -> bool:
        """Whether the running call of the model ends at a cut, and so does not give the model's output."""
        return self._pass is not None and not self.is_last(self._pass.action.stage)

    def evaluate(self, call_model: Callable[[], Any]) -> Any:
        """Run one micro-batch through all of this rank's stages, with no backward pass. The last rank gets its output.

        All ranks order their transfers by micro-batch and then by stage, so they cannot deadlock.
        """
        for stage in self.own:
            action = Action(True, stage, 0)
            if stage:
                self._p2p.receive(action)
            output = self.forward(action, call_model).output
            if not self.is_last(stage):
                self._p2p.send(action)
        return output

    def from_last(self, tensor: Tensor | None, label: int) -> tuple[Tensor, int]:
        """The last rank's `tensor` and `label`, on all ranks of the pipeline."""
        return self._p2p.broadcast_from_last(tensor, label)

    def take_gradients(self, run: Pass) -> tuple[list[Tensor], Tensor | None]:
        """From the next stage: the gradients of what the pass has sent, and the micro-batch's weight or None."""
        return self._p2p.take_gradients(run.action._replace(forward=False))

    def put_gradients(self, run: Pass, weight: float | Tensor) -> None:
        """After the pass's backward: store the gradients of its inputs, for the next exchange to send."""
        if inputs := run.received.with_gradients() if run.received else []:
            gradients = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in inputs]
            self._p2p.put_gradients(run.action._replace(forward=False), gradients, weight)

    def flush(self) -> None:
        """Wait for the last transfer of a step or an evaluation."""
        self._p2p.flush()

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.generation.is_active:
            return forward(*args, **kwargs)
        if (run := self._pass) is None:
            refuse_call()
        stage, config = run.action.stage, getattr(self._module, "config", None)
        self.auxiliary.wants_router_logits = bool(kwargs.get(ROUTER_LOGITS, getattr(config, ROUTER_LOGITS, False)))
        norms = self._outer_norms if stage else ()
        self._statistics = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers()]
        if run.received and run.received.checksum:
            run.generators = _generators(run.received.hidden.device)
        with ExitStack() as stack:
            for container, key, proxy in self._proxies[stage]:
                stack.callback(container.__setitem__, key, container[key])
                container[key] = proxy
            try:
                output = forward(*args, **kwargs)
            except _StageEnd as reached:
                hidden, checksum = reached.args
                run.sent = Activation(hidden, run.form, self.auxiliary.extras or {}, checksum)
                self._p2p.put_activation(run.action, run.sent)
                return run.sent.hidden
        if not self.is_last(stage):
            name = self._plan.stack[self._plan.bounds[stage + 1]].name
            raise UsageError(f"The model returned without calling {name}, where its next stage begins. Cut elsewhere.")
        return output

    def _make_proxies(self, module: nn.Module, stage: int) -> list[tuple[Any, str, nn.Module]]:
        start, stop = self._plan.bounds[stage : stage + 2]
        found: list[tuple[Any, str, nn.Module]] = []
        for place, block in enumerate(self._plan.stack[: stop + 1]):
            if place < start:
                act = partial(self._skip, place, block.name)
            elif place == stop:
                act = partial(self._leave, block.name)
            elif place in (start, stop - 1):
                act = partial(self._enter, block, place == start and stage > 0)
            else:
                continue
            parent, _, key = block.name.rpartition(".")
            found.append((compat.child_table(module.get_submodule(parent)), key, BlockProxy(block.module, act)))
        return found

    def _current(self) -> Pass:
        if self._pass is None or (self._pass.has_gradients and not torch.is_grad_enabled()):
            raise UsageError(
                "A pipeline's blocks cannot be called through checkpoint() or under no_grad. Call them directly, "
                "and use [dtf.Pipeline(), dtf.Sharded(1, activation_checkpointing=True)]."
            )
        return self._pass

    def _skip(self, place: int, name: str, /, *args: Any, **kwargs: Any) -> Any:
        run = self._current()
        assert run.received is not None
        if run.entered:
            raise UsageError(f"The model runs {name} more than once, which a pipeline cannot. Use another layout.")
        hidden, received = blocks.first_input(args, kwargs), run.received.hidden
        if hidden not in self._skipped_outputs:
            like = hidden if isinstance(hidden, Tensor) and hidden.is_floating_point() else received
            hidden = nan_placeholder(like.shape, like.dtype, like.device, f"the output of {name}").clone()
            self._skipped_outputs[hidden] = True
        return self.auxiliary.restore(place, in_form(hidden, run.form))

    def _enter(self, block: blocks.Block, is_first: bool, /, *args: Any, **kwargs: Any) -> Any:
        run = self._current()
        if is_first and (received := run.received) is not None:
            run.entered = True
            has_drawn = bool(received.checksum) and run.generators != _generators(received.hidden.device)
            if run.reseed is not None:
                run.reseed()
            while self._statistics:  # The code before the blocks has run again, which must not count twice.
                buffer, before = self._statistics.pop()
                buffer.data.copy_(before)
            args, kwargs = with_received(block.module, received.hidden, args, kwargs)
            if received.checksum and not self._has_warned and received.checksum != _checksum(args, kwargs):
                self._has_warned = True
                _report_other_masks(block.name, has_drawn)
        output = block.module(*args, **kwargs)
        if isinstance(output, tuple):
            run.form = form_of(output)
        return output

    def _leave(self, name: str, /, *args: Any, **kwargs: Any) -> NoReturn:
        checksum = 0
        if self._passes_to_compare:
            self._passes_to_compare -= 1
            checksum = _checksum(args, kwargs)
        raise _StageEnd(stage_input(name, args, kwargs), checksum)


def _checksum(args: Any, kwargs: Any) -> int:
    """Of a block's masks and indices, or 0 if it has none."""
    return fingerprint([tensor for tensor in tensors_in((args, kwargs)) if not tensor.is_floating_point()]) or 0


def _generators(device: torch.device) -> bytes:
    return serialization.pack(generators.get_state(device), "generators")


def _report_other_masks(name: str, has_drawn: bool) -> None:
    """Raise, unless the model's code has drawn random numbers: it may draw a mask for each block, which is right."""
    problem = f"The stage that begins at {name} gives it another mask or index than the previous stage would"
    fix = "Compute it from the model's inputs, or name the layers that it comes from in dtf.Pipeline(shared=[NAME])."
    if not has_drawn:
        raise UsageError(f"{problem}. {fix}")
    get_logger("dtf.pipeline", all_ranks=True).warning(
        "%s. Unless it is random, the results are wrong. %s", problem, fix
    )


def _warn_of_frozen_ranks(module: nn.Module, plan: PipelinePlan) -> None:
    trained = [plan.holders[name] for name, parameter in module.named_parameters() if parameter.requires_grad]
    if trained and (frozen := set(range(plan.ranks)).difference(*trained)):
        get_logger().warning(
            "Stage %d of the pipeline has nothing to train, and torch's optimizers refuse an empty list. Give the "
            "optimizer all of model.parameters(), with the frozen ones.",
            min(frozen),
        )


def refuse_call() -> NoReturn:
    """Raise the error for calling a pipelined model outside its schedule."""
    raise UsageError(
        "No rank of a pipeline can run the whole model. In a dtf.Run, replace the inner loop by "
        "step.forward_backward(lambda output, batch: loss), and evaluate with run.evaluate or run.predict."
    )


def replace_with_placeholder(name: str, layer: nn.Module, key: str, device: torch.device) -> None:
    """Replace a tensor that only other stages hold by a placeholder of its shape, which takes no memory."""
    tensor: Any = blocks.table_of(layer, key).pop(key)
    vars(layer)[key] = nan_placeholder(tensor.shape, tensor.dtype, device, name)
    if isinstance(layer, nn.Embedding):  # Its kernel would first make the table contiguous, at its full size.
        vars(layer)["forward"] = lambda tokens, *_, **__: layer.weight[0].expand(*tokens.shape, -1).clone()


def nan_placeholder(shape: torch.Size, dtype: torch.dtype, device: torch.device, what: str) -> Tensor:
    """A tensor of NaNs (zeros for integers) in place of another stage's `what`. It raises if it gets a gradient."""

    def complain(_: Tensor) -> None:
        raise UsageError(
            f"A pipeline stage uses {what}, which is on another stage. Only a block's first argument crosses a cut. "
            "For a layer that several stages need, use dtf.Pipeline(shared=[NAME]); else choose other cuts."
        )

    if not dtype.is_floating_point:
        return torch.zeros((), dtype=dtype, device=device).expand(shape)
    source = torch.full((), torch.nan, dtype=dtype, device=device, requires_grad=True)
    source.register_hook(complain)
    with torch.enable_grad():
        return source.expand(shape)
