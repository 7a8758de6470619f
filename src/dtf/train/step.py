"""Step: one update of a run."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from dtf.comm import generators
from dtf.comm.batches import to_device
from dtf.comm.world import World
from dtf.errors import UsageError
from dtf.metrics.values import Entry, capture
from dtf.parallel.flops import sequence_length
from dtf.parallel.pipeline.stages import Pass, Stages, refuse_call
from dtf.sampling.seeds import derive
from dtf.train import filler
from dtf.train.across import Across
from dtf.train.data import MicroBatch, Share
from dtf.train.sweep import Sweep
from dtf.train.trainees import Trainees

OfBatch = Callable[[Any], Any]


def model_arguments(batch: Any, inputs: OfBatch | None) -> Any:
    """What `inputs` gives, or else the batch; of a tuple, its first item."""
    return inputs(batch) if inputs else (batch[0],) if isinstance(batch, list | tuple) else batch


def call_model(model: torch.nn.Module, arguments: Any) -> Any:
    """A dict is keywords, and a tuple is positional arguments."""
    if isinstance(arguments, Mapping):
        return model(**arguments)
    return model(*arguments) if isinstance(arguments, list | tuple) else model(arguments)


def _overridden(entries: list[Entry], by: list[Entry]) -> list[Entry]:
    """The script's own names win."""
    names = {name for name, _, _ in by}
    return [entry for entry in entries if entry[0] not in names] + by


class Step:
    """Iterate over it for this rank's micro-batches. When that loop ends, the gradients are whole."""

    def __init__(
        self,
        number: int,
        share: Share,
        trainees: Trainees,
        world: World,
        seed: int,
        has_data: bool,
        across: Across | None = None,
    ) -> None:
        #: Counts from 0.
        self.number = number
        #: The pass over the data set, from 0.
        self.epoch = share.epoch
        #: The size of the global batch, which is smaller at the end of an epoch.
        self.samples = share.samples
        #: Whether the micro-batch at hand only keeps this rank in step with others. Its loss counts for nothing.
        self.is_filler = False
        self._share, self._trainees, self._world, self._seed = share, trainees, world, seed
        self._has_data, self._across = has_data, across
        self._sweep: Sweep | None = None
        self._sweeps = 0
        self._over = False
        self._logged: list[Entry] = []
        self._measured: list[Entry] = []
        self._own: list[Entry] = []
        if world.rank == 0:
            self._own = [("epoch", share.epoch, 1), ("samples", share.samples, 1)]
            self._own += [
                ("lr", capture(optimizer.param_groups[0].get("lr")), 1) for optimizer in trainees.optimizers[:1]
            ]
        self._reseed("between")

    def __len__(self) -> int:
        """This rank's micro-batches. It can be 0 when there are fewer of them than ranks."""
        return len(self._share.micro_batches)

    def __iter__(self) -> Iterator[Any]:
        if self._trainees.parts.stages is not None:
            refuse_call()
        sweep = self._begin(self.samples)
        batches: list[MicroBatch] | None = self._micro_batches()
        while batches is not None:
            for batch in batches:
                self._reseed(batch.place)
                self._count(batch)
                sweep.begin_micro_batch(batch, last=batch is batches[-1])
                self.is_filler = not batch.samples
                with filler.traceless(batch, self._trainees.replicas):
                    yield to_device(batch.data, self._world.device)
                sweep.end_micro_batch()
            batches = self._finish(sweep)

    def backward(self, loss: torch.Tensor, weight: float | torch.Tensor | None = None) -> None:
        """Add a micro-batch's mean `loss`. `weight` is what it is a mean of: a cross-entropy's labels, else samples."""
        if self._sweep is not None:
            self._sweep.backward(loss, weight)
            return
        if self._has_data:
            raise UsageError("step.backward belongs inside `for batch in step`, once for each micro-batch.")
        sweep = self._begin(self._trainees.models[0].data_size)
        if self._across:
            self._across.begin_sweep(is_dealt=False)
        sweep.begin_micro_batch(MicroBatch(0, 1, None), last=True)
        sweep.backward(loss, weight)
        self._finish(sweep)

    def forward_backward(
        self,
        loss_fn: Callable[[Any, Any], torch.Tensor],
        *,
        inputs: OfBatch | None = None,
        weight: OfBatch | None = None,
    ) -> None:
        """The whole inner loop for the run's first model: `loss_fn(output, batch)`, weighted by `weight(batch)`."""
        if (stages := self._trainees.parts.stages) is not None:
            self._through_pipeline(stages, loss_fn, inputs, weight)
            return
        for batch in self:
            # A variable that held the output would keep its logits alive through the backward pass.
            loss = loss_fn(call_model(self._trainees.models[0], model_arguments(batch, inputs)), batch)
            self.backward(loss, weight(batch) if weight else None)
            del loss

    def log(self, **values: Any) -> None:
        """Add values to this step's record. They are averaged over ranks, and inside the inner loop over samples."""
        self._check_current()
        weight = 1 if self._sweep is None else self._sweep.micro_samples
        self._logged += [(name, capture(value), weight) for name, value in values.items()]

    def _through_pipeline(self, stages: Stages, loss_fn: Any, inputs: OfBatch | None, weight: OfBatch | None) -> None:
        sweep, batches = self._begin(self.samples), self._micro_batches()
        # In fp16 every stage applies the weight itself, and only the last can infer it from the loss.
        sends_weights = weight is None and self._trainees.loss_scales
        actions = stages.begin(len(batches), weight_dtype=sweep.weight_dtype if sends_weights else None)
        waiting: dict[tuple[int, int], tuple[Pass, Any]] = {}
        for action in actions:
            batch, is_last = batches[action.micro_batch], stages.is_last(action.stage)
            sweep.begin_micro_batch(batch, last=action is actions[-1])
            self.is_filler = not batch.samples
            if action.forward:
                self._reseed(batch.place)
                self._count(batch)
                reseed = partial(self._reseed, f"{batch.place} in stage {action.stage}")
                data = to_device(batch.data, self._world.device)
                with filler.traceless(batch, self._trainees.replicas):
                    call = partial(call_model, self._trainees.models[0], model_arguments(data, inputs))
                    run = stages.forward(action.stage, call, reseed)
                run.output = loss_fn(run.output, data) if is_last else run.output
                waiting[action[1:]] = run, weight(data) if weight else None
                continue
            run, count = waiting.pop(action[1:])
            if is_last:
                sweep.backward(run.output, count)
                count = sweep.losses[-1][1]
            elif run.output.requires_grad:
                gradient, inferred = stages.receive_gradient(run)
                count = count if inferred is None else inferred
                sweep.pass_back(run.output, gradient, count)
            stages.send_gradient(run, count)
        stages.flush()
        self._finish(sweep)

    def _count(self, batch: MicroBatch) -> None:
        """As if the whole step were like it, so that the mean over all samples is the step's own count."""
        cost = self._trainees.models[0]._token_cost
        if cost and not self._sweeps and (length := sequence_length(batch.data)):
            tokens = self.samples * length
            flops = tokens * (cost.flops + cost.pair_flops * length)
            self._measured += [("tokens", tokens, batch.samples), ("flops", float(flops), batch.samples)]

    def _micro_batches(self) -> list[MicroBatch]:
        return self._filled(self._across.begin_sweep(is_dealt=True) if self._across else self._share.micro_batches)

    def _filled(self, batches: list[MicroBatch]) -> list[MicroBatch]:
        return filler.filled(batches) if self._trainees.in_lockstep else batches

    def _begin(self, samples: int) -> Sweep:
        self._check_current()
        self._check_not_left()
        self._sweep = Sweep(self._trainees, self._world, samples)
        return self._sweep

    def _finish(self, sweep: Sweep) -> list[MicroBatch] | None:
        """Returns more micro-batches instead, if an island's have come to this one."""
        suffix = f"_{self._sweeps + 1}" if self._sweeps else ""
        used, total = sweep.reduce(f"the end of inner loop {self._sweeps + 1} of step {self.number}")
        self._measured += [(f"loss{suffix}", capture(loss), capture(weight)) for loss, weight in sweep.losses]
        if self._across:
            what = f"inner loop {self._sweeps + 1} of " * bool(self._sweeps) + f"step {self.number}"
            if isinstance(sums := self._across.end_leg(what, used, float(total)), list):
                sweep.begin_again()
                return self._filled(sums)
            used, total = sums
            if self._across.is_spoilt:
                sweep.drop_earlier_gradients()
        norm = sweep.finish(used, total)
        self._sweep, self.is_filler = None, False
        self._sweeps += 1
        if norm is not None and self._world.rank == 0:
            self._own.append((f"grad_norm{suffix}", capture(norm), 1))
        self._reseed("between")
        return None

    def _hand_over(self) -> list[Entry]:
        """What only this rank can know, for a round to carry."""
        entries, self._measured, self._logged = _overridden(self._measured, self._logged), [], []
        return entries

    def _end(self) -> list[Entry]:
        """This rank's entries for the step's record."""
        self._over = True
        if self._sweep is not None:
            self._sweep.release()
        own = _overridden(self._own + self._measured, self._across.entries if self._across else [])
        return _overridden(own, self._logged)

    def _was_trained(self) -> bool:
        return self._sweeps > 0 and self._sweep is None

    def _reseed(self, place: int | str) -> None:
        generators.seed(derive(self._seed, "step", self.number, self._sweeps, place), self._world.device)

    def _check_current(self) -> None:
        if self._over:
            raise UsageError(f"Step {self.number} is over. Use a step only inside its own turn of `for step in run`.")

    def _check_not_left(self) -> None:
        if self._sweep is not None:
            raise UsageError(
                f"The inner loop of step {self.number} was left early, so its gradients are not reduced. Let "
                "`for batch in step` run to its end: skip a micro-batch with continue, and end the run with run.stop()."
            )
