"""A rank's memory under a layout, for training with AdamW."""

from typing import NamedTuple

from dtf.parallel.options import Layout
from dtf.parallel.planner.costs import ByUse, Cost, Use, by_use
from dtf.parallel.planner.stages import Stage, attention_heads, shard_count


class Memory(NamedTuple):
    """A rank's bytes."""

    peak: float
    #: The peak of the forward and backward passes alone.
    in_passes: float
    #: Weights, gradients and the optimizer's state.
    state: float


class _Part(NamedTuple):
    """The bytes of one `Cost` under a layout."""

    name: str
    #: What it keeps for the backward pass, and what autocast keeps besides until the model returns.
    kept: float
    cached: float
    in_model: bool
    #: Its peaks. Those of the backward pass are without and with its own gradients.
    forward: float
    backward: float
    backward_with_gradients: float
    #: When its backward pass begins.
    before_backward: float
    gradients: float


def memory(layout: Layout, stage: Stage, turns: int, on_gpu: bool) -> Memory:
    """The stage's memory in a step in which it runs `turns` micro-batches."""
    sizes, total, shards = layout.sizes, stage.total, shard_count(layout)
    gradients = total.shard("trained", layout)
    resident = total.shard("held", layout) + 2 * gradients
    parts = [_part(layout, stage, cost) for cost in stage.costs]
    one_pass = sum(part.kept for part in parts)
    # A stage keeps what it has received and what it sends, for each micro-batch that is under way.
    crossing = 2 * max((cost.hidden for cost in stage.costs), default=0) if sizes["pipeline"] > 1 else 0
    depth = min(turns, sizes["pipeline"] - stage.number)

    def peak_with(micro_batches: int, existing: float) -> float:
        waiting = (micro_batches - 1) * (one_pass + crossing) + crossing
        if shards > 1 and sizes["pipeline"] > 1:
            return waiting + _gathered_peak(layout, stage, parts)
        if shards > 1:
            return _sharded_peak(layout, stage, parts, has_gradients=existing > 0)
        return waiting + _plain_peak(stage, parts, existing)

    # Buckets keep their memory between steps, and later micro-batches find the gradients of earlier ones.
    has_buckets = shards == 1 and sizes["data"] * sizes["expert"] * sizes["context"] > 1
    in_passes = peak_with(depth, total.dense("trained") if has_buckets else 0)
    if turns > 1:
        in_passes = max(in_passes, peak_with(min(depth, turns - 1), gradients))
    # On a GPU, torch's optimizers update all tensors at once, through a copy of their size.
    at_update = gradients + (gradients if on_gpu else 2 * total.largest / shards)
    return Memory(resident + max(in_passes, at_update), resident + in_passes, resident + gradients)


def _part(layout: Layout, stage: Stage, cost: Cost) -> _Part:
    tensor, context, weights = layout.sizes["tensor"], stage.context(layout, cost), stage.weights[cost.name]
    is_repeated = cost.name in stage.repeated
    splits_sequence = is_repeated and stage.splits_sequences and cost.length and not cost.length % (tensor * context)
    between = 1 / context / (tensor if splits_sequence else 1)
    factors = by_use(
        whole=1,
        output=1 if layout.sizes["pipeline"] == 1 else 0,
        between=between,
        inside=1 / context / tensor,
        gathered=1 / context,
        repeated=1 / context if tensor == 1 else 0,
        cast=weights.share,
        scratch=weights.share,
    )
    # Attention keeps its output as it is before the all-to-all too, and any heads that were repeated for it.
    extra = 0.0
    for call in cost.attention if context > 1 else ():
        heads, key_heads = attention_heads(layout, call.heads, call.key_heads)
        extra += call.head_bytes * (2 * heads + 2 * key_heads - (call.heads + 2 * call.key_heads) / tensor / context)
    # A collective between the matrices has its input and its output. The embedding's output is not split.
    moving = 2 * cost.hidden / context if tensor > 1 else 0
    embedded = cost.hidden / (context if stage.chunked_loss else 1) if tensor * context > 1 else 0

    def peak(moments: ByUse, gradient: float = 0) -> float:
        return float((moments @ (factors + by_use(gradient=gradient))).max()) + extra + moving

    kept, cached, forward = float(cost.saved @ factors) + extra, 0.0, peak(cost.forward)
    backward, gradients = [peak(cost.backward), peak(cost.backward, weights.share)], cost.gradients * weights.share
    if layout.sharded.activation_checkpointing and cost.name in stage.checkpointed:
        kept = cost.hidden * between
        backward = [kept + max(size, forward + kept) for size in backward]
        if shard_count(layout) == 1 and weights.held:  # Autocast keeps its copies of trained weights.
            cached = cost.saved[Use.CAST] * weights.dense("trained") / weights.unsplit
    before = kept + float((cost.backward[0] - cost.saved) @ factors)
    peaks = forward + embedded, backward[0], backward[1]
    return _Part(cost.name, kept, cached, cost.in_model, *peaks, before, gradients)


def _plain_peak(stage: Stage, parts: list[_Part], existing: float) -> float:
    """Without FSDP, where `existing` bytes of the gradients are there before the pass."""
    peak, earlier, cached = stage.total.trained, 0.0, 0.0
    new = 1 - existing / stage.total.trained if existing else 1
    later = sum(part.gradients for part in parts)
    for part in parts:
        later -= part.gradients
        forward = part.forward + (cached if part.in_model else 0)
        backward = new * (later + part.backward_with_gradients) + (1 - new) * part.backward
        peak = max(peak, existing + earlier + max(forward, backward))
        earlier, cached = earlier + part.kept, cached + part.cached
    return peak


def _sharded_peak(layout: Layout, stage: Stage, parts: list[_Part], *, has_gradients: bool) -> float:
    """FSDP keeps what is outside the blocks gathered, and its gradients whole, until the backward pass ends."""
    root, gradients = stage.weights[""], stage.total.shard("trained", layout)
    units = [stage.weights[part.name] for part in parts if part.name]
    whole = later = sum(part.gradients for part in parts if not part.name)
    peak, earlier, passed = 0.0, 0.0, 0
    for part in parts:
        # An all-gather's buffer lasts until the next has run, and a reduce-scatter's likewise. Going backward, the
        # previous block is gathered ahead of time, but not its experts.
        previous = units[passed - 1] if passed else root
        prefetched = previous.dense("gathered") if passed else 0
        passed += 1 if part.name else 0
        leaving = units[passed].dense("reduced") if passed < len(units) else 0
        in_backward = part.backward_with_gradients + leaving
        if part.name:
            unit = units[passed - 1]
            forward = unit.gathered + max(previous.gathered, unit.gathered + part.forward)
            reducing = part.gradients + unit.reduced + unit.shard("reduced", layout)
            gathering = 2 * unit.gathered + leaving + part.before_backward
            backward = max(gathering, prefetched + max(unit.gathered + in_backward, reducing))
        else:
            later -= part.gradients
            forward, backward = part.forward + (previous.gathered if part.in_model else 0), prefetched + in_backward
        if has_gradients:
            forward, backward = forward + gradients, backward + gradients
        else:
            backward += sum(unit.shard("trained", layout) for unit in units[passed:])
        peak = max(peak, root.gathered + earlier + max(forward, later + backward))
        earlier += part.kept
    output = sum(float(cost.saved[Use.OUTPUT]) for cost in stage.costs)
    at_end = whole + root.reduced + (root.shard("reduced", layout) if has_gradients else 0)
    return max(peak, output + gradients + at_end)


def _gathered_peak(layout: Layout, stage: Stage, parts: list[_Part]) -> float:
    """A sharded pipeline stage is gathered for the whole step, and sums whole gradients."""
    peak = max(weights.reduced + weights.shard("reduced", layout) for weights in stage.weights.values())
    earlier, later = 0.0, sum(part.gradients for part in parts if not part.name)
    for part in parts:
        later -= 0 if part.name else part.gradients
        peak = max(peak, earlier + max(part.forward, later + part.backward_with_gradients))
        earlier += part.kept
    return stage.total.gathered + stage.total.reduced + peak
