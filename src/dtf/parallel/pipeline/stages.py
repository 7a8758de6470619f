"""Running one stage of a model through the model's own forward, with no tracing.

Every stage has the batch and starts the forward from its top, so it makes its own masks and positions. Earlier
stages' blocks are skipped, the stage's first block gets the activation that was received, and the next stage's first
block ends the call. Whatever another stage holds or computes is NaN here, and raises if a gradient reaches it. So a
model that passes anything else across a cut gets an error, never a wrong result.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from dtf.comm import compat
from dtf.comm.mesh import Mesh
from dtf.errors import UsageError
from dtf.parallel import blocks
from dtf.parallel.pipeline import schedules
from dtf.parallel.pipeline.p2p import PipelineP2P
from dtf.parallel.pipeline.plan import PipelinePlan


def apply_pipeline(module: nn.Module, plan: PipelinePlan, schedule: str, mesh: Mesh) -> "Stages":
    """Make a call of `module` run only one of this rank's stages."""
    return Stages(module, plan, schedule, mesh)


@dataclass
class Pass:
    """One micro-batch in one stage."""

    stage: int
    received: Tensor | None = None
    #: What its blocks return: 0 for a tensor, and else a bit for each item of the tuple that is one, after a 1.
    form: int = 0
    #: The last stage's is the model's own.
    output: Any = None
    #: To call at the stage's first block. Until then, all stages must draw the same random numbers.
    reseed: Callable[[], None] | None = None
    has_gradients: bool = field(default_factory=torch.is_grad_enabled)
    entered: bool = False


class _StageEnd(BaseException):
    """Raised at the next stage's first block, to end the call. Not an Exception, which the model might catch."""


class Stages:
    """Runs this rank's pipeline stages, and passes activations and gradients to their neighbours."""

    def __init__(self, module: nn.Module, plan: PipelinePlan, schedule: str, mesh: Mesh) -> None:
        self.count, self.ranks, self._rank = plan.stages, plan.ranks, mesh.rank("pipeline")
        self.own = range(self._rank, self.count, self.ranks)
        self._plan, self._schedule, self._p2p = plan, schedule, PipelineP2P(mesh, plan.stages)
        self._pass: Pass | None = None
        self._proxies = {stage: self._make_proxies(module, stage) for stage in self.own}
        inner = {id(layer) for block in plan.stack for layer in block.module.modules()}
        self._outer_norms = [
            layer for layer in module.modules() if hasattr(layer, "running_mean") and id(layer) not in inner
        ]
        self._statistics: list[tuple[Tensor, Tensor]] = []
        #: The placeholders that `_skip` has returned, and passes on if it gets them back.
        self._skipped_outputs: Any = WeakIdKeyDictionary()
        blocks.intercept(module, self._forward)

    def begin(self, micro_batches: int, *, weight_dtype: torch.dtype | None) -> list[schedules.Action]:
        """This rank's work for one step. With a `weight_dtype`, each micro-batch's weight follows its gradient."""
        self._p2p.weight_dtype = weight_dtype
        return schedules.actions(self._schedule, self._rank, self.ranks, self.count, micro_batches)

    def is_last(self, stage: int) -> bool:
        return stage == self.count - 1

    def forward(self, stage: int, call_model: Callable[[], Any], reseed: Callable[[], None] | None = None) -> Pass:
        """Run one micro-batch through `stage`: receive its input, call the model, and send its output on."""
        self._pass = run = Pass(stage, *self._p2p.receive(), reseed=reseed) if stage else Pass(stage)
        try:
            output = call_model()
            # Mixed precision widens a model's outputs, but the gradient will come in the type that was sent.
            run.output = output if self.is_last(stage) else output.to(run.output.dtype)
        finally:
            self._pass = None
        return run

    def receive_gradient(self, run: Pass) -> tuple[Tensor, Tensor | None]:
        """The gradient of the pass's output from the next stage, and the micro-batch's weight or None."""
        return self._p2p.receive_gradient(run.output)

    def send_gradient(self, run: Pass, weight: float | Tensor) -> None:
        """After the pass's backward: send the gradient of its input to the previous stage."""
        if run.received is not None and run.received.requires_grad:
            gradient = run.received.grad
            self._p2p.send_gradient(torch.zeros_like(run.received) if gradient is None else gradient, weight)

    def flush(self) -> None:
        """Wait for all pending sends, at the end of a step."""
        self._p2p.flush()

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (run := self._pass) is None:
            refuse_call()
        norms = self._outer_norms if run.stage else ()
        self._statistics = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers()]
        with ExitStack() as stack:
            for container, key, proxy in self._proxies[run.stage]:
                stack.callback(container.__setitem__, key, container[key])
                container[key] = proxy
            try:
                output = forward(*args, **kwargs)
            except _StageEnd as reached:
                self._p2p.send(reached.args[0], run.form)
                run.output = reached.args[0]
                return run.output
        if not self.is_last(run.stage):
            name = self._plan.stack[self._plan.bounds[run.stage + 1]].name
            raise UsageError(f"The model returned without calling {name}, where its next stage begins. Cut elsewhere.")
        return output

    def _make_proxies(self, module: nn.Module, stage: int) -> list[tuple[Any, str, nn.Module]]:
        start, stop = self._plan.bounds[stage : stage + 2]
        found: list[tuple[Any, str, nn.Module]] = []
        for place, block in enumerate(self._plan.stack[: stop + 1]):
            if place < start:
                act = partial(self._skip, block.name)
            elif place == stop:
                act = partial(self._leave, block.name)
            elif place in (start, stop - 1):
                act = partial(self._enter, block.module, place == start and stage > 0)
            else:
                continue
            parent, _, key = block.name.rpartition(".")
            found.append((compat.child_table(module.get_submodule(parent)), key, _BlockProxy(block.module, act)))
        return found

    def _current(self) -> Pass:
        if self._pass is None or (self._pass.has_gradients and not torch.is_grad_enabled()):
            raise UsageError(
                "A pipeline's blocks cannot be called through checkpoint() or under no_grad. Call them directly, "
                "and use [dtf.Pipeline(), dtf.Sharded(1, activation_checkpointing=True)]."
            )
        return self._pass

    def _skip(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        run = self._current()
        assert run.received is not None
        if run.entered:
            raise UsageError(f"The model runs {name} more than once, which a pipeline cannot. Use another layout.")
        hidden, received = blocks.first_input(args, kwargs), run.received
        if hidden not in self._skipped_outputs:
            like = hidden if isinstance(hidden, Tensor) and hidden.is_floating_point() else received
            hidden = nan_placeholder(like.shape, like.dtype, like.device, f"the output of {name}").clone()
            self._skipped_outputs[hidden] = True
        bits = f"{run.form:b}"[1:]
        return tuple(hidden if bit == "1" else None for bit in bits) if bits else hidden

    def _enter(self, block: nn.Module, is_first: bool, /, *args: Any, **kwargs: Any) -> Any:
        run = self._current()
        if is_first and (received := run.received) is not None:
            run.entered = True
            if run.reseed is not None:
                run.reseed()
            while self._statistics:  # The code before the blocks has run again, which must not count twice.
                buffer, before = self._statistics.pop()
                buffer.data.copy_(before)
            # Autograd lets no layer work in place on a leaf.
            given = received.clone() if getattr(block, "inplace", False) else received
            args, kwargs = blocks.with_first_input(given, args, kwargs)
        output = block(*args, **kwargs)
        if isinstance(output, tuple):
            run.form = int("1" + "".join(str(int(item is not None)) for item in output), 2)
        return output

    def _leave(self, name: str, /, *args: Any, **kwargs: Any) -> NoReturn:
        if not isinstance(hidden := blocks.first_input(args, kwargs), Tensor):
            raise UsageError(f"A stage begins at {name}, whose first argument must therefore be one tensor.")
        raise _StageEnd(hidden)


class _BlockProxy(nn.Module):
    """Takes a block's place during a stage's call. It has the block's attributes, and runs `act` as its forward."""

    def __init__(self, block: nn.Module, act: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(_block=block, forward=act)
        compat.share_tables(self, block)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_block"], name)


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
