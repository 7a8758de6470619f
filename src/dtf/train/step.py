"""Step: one update of a run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dtf.comm import generators
from dtf.comm.batches import tensors_in, to_device
from dtf.comm.coordinator import RunCoordinator
from dtf.comm.world import World
from dtf.data.sources import MicroBatch, RankBatch
from dtf.errors import UsageError
from dtf.metrics.columns import EVENT
from dtf.metrics.values import Entry, capture
from dtf.parallel.ddp import norm_trace
from dtf.parallel.flops import sequence_length
from dtf.parallel.pipeline.schedules import Action
from dtf.parallel.pipeline.stages import Pass, Stages, refuse_call
from dtf.seeds import derive
from dtf.train import filler
from dtf.train.bad_steps import BadStepMonitor
from dtf.train.causal_lm import CausalLMLoss, last_label_count
from dtf.train.grad_accumulator import GradAccumulator
from dtf.train.gradient_cache import GradientCache
from dtf.train.replay import CheckedLoop
from dtf.train.step_result import LossTerms, StepResult
from dtf.train.step_samples import StepSamples
from dtf.train.train_state import TrainState

OfBatch = Callable[[Any], Any]


def model_arguments(batch: Any, inputs: OfBatch | None) -> Any:
    """The model's arguments: `inputs(batch)`, or else the first item of a tuple, or else the batch."""
    return inputs(batch) if inputs else (batch[0],) if isinstance(batch, list | tuple) else batch


def call_model(model: torch.nn.Module, arguments: Any) -> Any:
    """Call `model` with a dict as keywords, a tuple as positional arguments, or else a single argument."""
    if isinstance(arguments, Mapping):
        return model(**arguments)
    return model(*arguments) if isinstance(arguments, list | tuple) else model(arguments)


def _overridden(entries: list[Entry], by: Sequence[Entry]) -> list[Entry]:
    """`entries` and `by` together. Where both have a name, `by` wins."""
    names = {name for name, _, _ in by}
    return [*[entry for entry in entries if entry[0] not in names], *by]


def _trace_forward(stage_pass: Pass) -> None:
    if norm_trace.current is not None:
        norm_trace.add_norms("received", "the activations from the stage before", tensors_in(stage_pass.received))
        norm_trace.add_norms("result", "the activations for the next stage", tensors_in(stage_pass.sent))


def _trace_backward(stage_pass: Pass) -> None:
    if norm_trace.current is not None and stage_pass.received is not None:
        gradients = [leaf.grad for leaf in stage_pass.received.with_gradients()]
        norm_trace.add_norms("result", "the gradient for the stage before", gradients)


class Step:
    """One update. Iterate over it for this rank's micro-batches, after which the gradients are the global batch's."""

    def __init__(self, state: "StepState", has_data: bool) -> None:
        #: Counts from 0.
        self.number = state.number
        #: The pass over the data set, from 0.
        self.epoch = state.batch.epoch
        #: The size of the global batch, which is smaller at the end of an epoch.
        self.samples = state.batch.samples
        #: Whether the micro-batch at hand only keeps this rank in step with others. Its loss counts for nothing.
        self.is_filler = False
        self._state, self._train_state, self._has_data = state, state.train_state, has_data

    @property
    def loss(self) -> torch.Tensor:
        """The mean loss of the global batch in the last inner loop, on the device. Read it on every rank."""
        return self._state.result("step.loss").loss

    @property
    def grad_norm(self) -> torch.Tensor:
        """The global norm of the gradients after the last inner loop, before clipping. Read it on every rank."""
        return self._state.result("step.grad_norm").grad_norm

    @property
    def is_replay(self) -> bool:
        """Whether the micro-batch at hand has run before, as those of a bad step do under `on_bad_step`."""
        return self._state.checked is not None and self._state.checked.is_replay

    @property
    def is_skipped(self) -> bool:
        """Whether the last inner loop has left no gradients, because of `skip_steps` or `on_bad_step="skip"`."""
        return self._state.is_skipped

    def __len__(self) -> int:
        """This rank's micro-batches. It can be 0 when there are fewer of them than ranks."""
        return 0 if self._state.is_left_out else len(self._state.batch.micro_batches)

    def __iter__(self) -> Iterator[Any]:
        if self._train_state.parallel_state.stages is not None:
            refuse_call()
        for batch in self._inner_loop():
            yield to_device(batch, self._state.world.device)

    def _inner_loop(self) -> Iterator[Any]:
        """The micro-batches as they were loaded."""
        if self._state.skip_if_left_out():
            return
        accumulator = self._state.begin_inner_loop(self.samples)
        batches: list[MicroBatch] | None = self._state.micro_batches()
        while batches is not None:
            for batch in batches:
                self._state.reseed(batch.place)
                self._state.count_tokens(batch)
                accumulator.begin_micro_batch(batch, last=batch is batches[-1])
                self.is_filler = not batch.samples
                with filler.preserving_buffers(batch, self._train_state.grad_syncs):
                    yield batch.data
                accumulator.end_micro_batch()
            batches = self._state.finish_inner_loop(accumulator)
        self.is_filler = False

    def backward(self, loss: torch.Tensor, weight: float | torch.Tensor | None = None) -> None:
        """Add a micro-batch's mean `loss`. `weight` is what it is a mean of: a cross-entropy's labels, else samples."""
        if self._state.accumulator is not None:
            self._state.accumulator.backward(loss, weight)
            return
        if self._has_data:
            raise UsageError("step.backward belongs inside `for batch in step`, once for each micro-batch.")
        if self._state.monitor.mode != "warn":
            raise UsageError(
                f'on_bad_step="{self._state.monitor.mode}" must be able to compute the loss again. '
                "Put that, and step.backward, inside `for places in step`."
            )
        if self._state.skip_if_left_out():
            return
        accumulator = self._state.begin_inner_loop(self._train_state.models[0].data_size)
        self._state.coordinator.begin_without_data()
        accumulator.begin_micro_batch(MicroBatch(0, 1, None), last=True)
        accumulator.backward(loss, weight)
        self._state.finish_inner_loop(accumulator)

    def forward_backward(
        self,
        loss_fn: Callable[[Any, Any], torch.Tensor],
        *,
        inputs: OfBatch | None = None,
        weight: OfBatch | None = None,
    ) -> None:
        """The whole inner loop for the run's first model: `loss_fn(output, batch)`, weighted by `weight(batch)`."""
        if (stages := self._train_state.parallel_state.stages) is not None:
            if not self._state.skip_if_left_out():
                self._through_pipeline(stages, loss_fn, inputs, weight)
            return
        if isinstance(loss_fn, CausalLMLoss):
            for batch in self._inner_loop():  # On the host, where the labels can be counted without waiting.
                given = inputs(batch) if inputs else batch
                loss = loss_fn(self._train_state.models[0], given)
                self.backward(loss, weight(batch) if weight else last_label_count(self._train_state.models[0]))
            return
        for batch in self:
            # A variable that held the output would keep its logits alive through the backward pass.
            loss = loss_fn(call_model(self._train_state.models[0], model_arguments(batch, inputs)), batch)
            self.backward(loss, weight(batch) if weight else None)
            del loss

    def contrastive_backward(self, encode: OfBatch, loss_fn: Callable[[Any, torch.Tensor], torch.Tensor]) -> None:
        """The whole inner loop for a loss that compares each sample with all of the global batch.

        `encode(batch)` returns tensors with a row for each sample. `loss_fn(features, rows)` gets those of the global
        batch, and returns the mean loss of the samples whose indices are `rows`.
        """
        if not self._state.skip_if_left_out():
            GradientCache(self._state, encode, loss_fn).run()

    def log(self, **values: Any) -> None:
        """Add values to this step's record. They are averaged over ranks, and inside the inner loop over samples."""
        self._state.log(values)

    def _through_pipeline(self, stages: Stages, loss_fn: Any, inputs: OfBatch | None, weight: OfBatch | None) -> None:
        accumulator = self._state.begin_inner_loop(self.samples)
        batches: list[MicroBatch] | None = self._state.micro_batches()
        while batches is not None:
            self._run_schedule(stages, accumulator, batches, loss_fn, inputs, weight)
            batches = self._state.finish_inner_loop(accumulator)

    def _run_schedule(
        self,
        stages: Stages,
        accumulator: GradAccumulator,
        batches: list[MicroBatch],
        loss_fn: Any,
        inputs: OfBatch | None,
        weight: OfBatch | None,
    ) -> None:
        # In fp16 every stage applies the weight itself, and only the last can infer it from the loss.
        sends_weights = weight is None and self._train_state.loss_scales and not isinstance(loss_fn, CausalLMLoss)
        actions = stages.actions(len(batches), weight_dtype=accumulator.weight_dtype if sends_weights else None)
        waiting: dict[tuple[int, int], tuple[Pass, Any]] = {}
        with accumulator.reducing_shards_once():
            for batch in batches:
                self._train_state.models[0]._document_masks.check_for_pipeline(batch.data)
            for action, is_final in actions:
                batch, is_last = batches[action.micro_batch], stages.is_last(action.stage)
                accumulator.begin_micro_batch(batch, last=is_final)
                self.is_filler = not batch.samples
                if action.forward:
                    waiting[action[1:]] = self._forward_in_stage(stages, action, batch, loss_fn, inputs, weight)
                    _trace_forward(waiting[action[1:]][0])
                    continue
                stage_pass, count = waiting.pop(action[1:])
                if is_last:
                    accumulator.backward(stage_pass.output, count)
                    count = accumulator.losses[-1][1]
                elif outputs := stage_pass.sent.with_gradients() if stage_pass.sent else []:
                    gradients, inferred = stages.take_gradients(stage_pass)
                    norm_trace.add_norms("received", "the gradient from the next stage", gradients)
                    count = count if inferred is None else inferred
                    accumulator.backward_from_stage(outputs, gradients, count)
                    del outputs, gradients
                _trace_backward(stage_pass)
                stages.put_gradients(stage_pass, count)
                del stage_pass  # Its input and output would stay in memory through the next pass.
        self.is_filler = False

    def _forward_in_stage(
        self,
        stages: Stages,
        action: Action,
        batch: MicroBatch,
        loss_fn: Any,
        inputs: OfBatch | None,
        weight: OfBatch | None,
    ) -> tuple[Pass, Any]:
        """The pass, whose output is the loss on the last stage, and the micro-batch's weight if that is known."""
        self._state.reseed(batch.place)
        self._state.count_tokens(batch)
        reseed = partial(self._state.reseed, f"{batch.place} in stage {action.stage}")
        model, is_chunked = self._train_state.models[0], isinstance(loss_fn, CausalLMLoss)
        data = batch.data if is_chunked else to_device(batch.data, self._state.world.device)
        with filler.preserving_buffers(batch, self._train_state.grad_syncs):
            if is_chunked:
                given = inputs(data) if inputs else data
                stage_pass = stages.forward(action, partial(loss_fn, model, given), reseed)
                return stage_pass, weight(data) if weight else last_label_count(model)
            stage_pass = stages.forward(action, partial(call_model, model, model_arguments(data, inputs)), reseed)
        if stages.is_last(action.stage):
            stage_pass.output = loss_fn(stage_pass.output, data)
        return stage_pass, weight(data) if weight else None


@dataclass(eq=False)
class StepState:
    """A running step's inner loop, seeds and metrics. `Run` makes and ends it, and the script's `Step` drives it."""

    number: int
    batch: RankBatch
    train_state: TrainState
    world: World
    seed: int
    coordinator: RunCoordinator
    monitor: BadStepMonitor
    samples: StepSamples
    #: Gives the run's directory, which can move.
    directory: Callable[[], Path]

    def __post_init__(self) -> None:
        #: That of the running inner loop, if there is one.
        self.accumulator: GradAccumulator | None = None
        #: Decides about the running inner loop, in a run that replays bad steps.
        self.checked: CheckedLoop | None = None
        #: Whether the step is among `skip_steps`, and whether it is that or its last inner loop was undone.
        self.is_left_out = self.is_skipped = self.number in self.monitor.skip_steps
        self.inner_loops, self._is_over = 0, False
        self._result: StepResult | None = None
        self._logged, self._measured, self._rank_0_entries = list[Entry](), list[Entry](), list[Entry]()
        if self.world.rank == 0:
            self._rank_0_entries = [("epoch", self.batch.epoch, 1), ("samples", self.batch.samples, 1)]
            for optimizer in self.train_state.optimizers[:1]:
                self._rank_0_entries.append(("lr", capture(optimizer.param_groups[0].get("lr")), 1))
        self.reseed("between")

    def log(self, values: dict[str, Any]) -> None:
        self._require_current()
        weight = 1 if self.accumulator is None else self.accumulator.micro_samples
        self._logged += [(name, capture(value), weight) for name, value in values.items()]

    def count_tokens(self, batch: MicroBatch) -> None:
        """Record tokens and FLOPs as if the whole step were like `batch`: the mean over samples is then the step's."""
        cost = self.train_state.models[0]._token_cost
        if cost and not self.inner_loops and (length := sequence_length(batch.data)):
            tokens = self.batch.samples * length
            flops = tokens * (cost.flops + cost.pair_flops * length)
            self._measured += [("tokens", tokens, batch.samples), ("flops", float(flops), batch.samples)]

    def micro_batches(self) -> list[MicroBatch]:
        batches = self._padded(self.coordinator.micro_batches(self.batch))
        return batches if self.checked is None else self.checked.begin_pass(batches)

    def _padded(self, batches: list[MicroBatch]) -> list[MicroBatch]:
        return filler.pad(batches, self.batch) if self.train_state.in_lockstep else batches

    def begin_inner_loop(self, samples: int) -> GradAccumulator:
        self._require_current()
        self.require_inner_loop_ended()
        is_checked = self.monitor.mode != "warn" and self.world.device.type != "meta"
        self.accumulator = GradAccumulator(self.train_state, self.world, samples, can_undo=is_checked)
        if is_checked:
            self.checked = CheckedLoop(self.monitor, self.train_state, self.samples, self._suffix, self.directory)
        self._entries_before = len(self._logged), len(self._measured)
        return self.accumulator

    def skip_if_left_out(self) -> bool:
        """In a step of `skip_steps`: count an inner loop that has no micro-batch, and return True."""
        if self.is_left_out:
            self._require_current()
            dtype = self.train_state.parallel_state.dtype
            self._add_event("Skipped")
            self.train_state.drop_zero_gradients()
            self._end_inner_loop(StepResult(LossTerms(0.0, None, 0.0, dtype), None, []))
        return self.is_left_out

    @property
    def _suffix(self) -> str:
        """What follows the names of the running inner loop's metrics."""
        return f"_{self.inner_loops + 1}" if self.inner_loops else ""

    def finish_inner_loop(self, accumulator: GradAccumulator) -> list[MicroBatch] | None:
        """Sum and clip the gradients; or return more micro-batches, from the coordinator or for a replay."""
        suffix = self._suffix
        used, total = accumulator.reduce(f"the end of inner loop {self.inner_loops + 1} of step {self.number}")
        self._measured += [(f"loss{suffix}", capture(loss), capture(weight)) for loss, weight in accumulator.losses]
        if isinstance(sums := self.coordinator.sum_gradients(self.inner_loops, used, total), list):
            accumulator.begin_again()
            return self._padded(sums)
        if self.coordinator.must_skip_update:
            accumulator.drop_earlier_gradients()
        if (experts := self.train_state.parallel_state.experts) is not None:
            self._measured += experts.dispatcher.load.take_metrics()
        accumulator.correct(*sums)
        if self.checked is not None:
            return self._finish_checked(accumulator, self.checked)
        self._end_inner_loop(accumulator.finish())
        return None

    def _finish_checked(self, accumulator: GradAccumulator, checked: CheckedLoop) -> list[MicroBatch] | None:
        norm = accumulator.gradient_norm()
        action = checked.end_pass(accumulator.loss_terms, norm)
        if action != "keep":
            accumulator.undo()
        if action == "replay":
            logged, measured = self._entries_before
            del self._logged[logged:], self._measured[measured:]
            accumulator.begin_again()
            return checked.begin_pass()
        if checked.event:
            self._add_event(checked.event)
        self.is_skipped = action == "skip"
        self._end_inner_loop(accumulator.finish_undone(norm) if self.is_skipped else accumulator.finish())
        if self.is_skipped:
            self.train_state.drop_zero_gradients()
        return None

    def _end_inner_loop(self, result: StepResult) -> None:
        if result.clipped_norm is not None and self.world.rank == 0:
            self._rank_0_entries.append((f"grad_norm{self._suffix}", capture(result.clipped_norm), 1))
        self._result, self.accumulator, self.checked = result, None, None
        self.inner_loops += 1
        self.reseed("between")

    def _add_event(self, event: str) -> None:
        if self.world.rank == 0:
            self._rank_0_entries.append((EVENT, event, 1))

    def result(self, name: str) -> StepResult:
        """The global values of the last inner loop, of which the script reads the one called `name`."""
        if self._result is None or self.accumulator is not None:
            raise UsageError(f"{name} is known only after the step's inner loop. Read it there.")
        if not self.coordinator.decides_alone:
            raise UsageError(f"{name} is not available across islands. run.history has the loss and the norm.")
        return self._result

    def take_metrics(self) -> list[Entry]:
        """Remove and return the metrics that only this rank can know."""
        entries, self._measured, self._logged = _overridden(self._measured, self._logged), [], []
        return entries

    def end(self) -> list[Entry]:
        """End the step, and return this rank's entries for its record."""
        self._is_over = True
        if self.accumulator is not None:
            self.accumulator.release()
        own = _overridden(self._rank_0_entries + self._measured, self.coordinator.metrics)
        return _overridden(own, self._logged)

    def reseed(self, place: int | str) -> None:
        """Seed the generators for a place in the step, the same on any number of ranks."""
        generators.seed(derive(self.seed, "step", self.number, self.inner_loops, place), self.world.device)

    def _require_current(self) -> None:
        if self._is_over:
            raise UsageError(f"Step {self.number} is over. Use a step only inside its own turn of `for step in run`.")

    def require_inner_loop_ended(self) -> None:
        if self.accumulator is not None:
            raise UsageError(
                f"The inner loop of step {self.number} was left early, so its gradients are not reduced. Let "
                "`for batch in step` run to its end: skip a micro-batch with continue, and end the run with run.stop()."
            )
