"""The kinds of parallelism with their options, and a layout: how many ranks each kind gets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from dtf.errors import UsageError, require_int


class LayoutError(UsageError):
    """A layout that does not suit the model or the ranks. Others might."""


@dataclass(frozen=True)
class Kind:
    """The options of one kind of parallelism."""

    #: Its ranks. None is all that the other kinds leave.
    size: int | None = None


@dataclass(frozen=True)
class Data(Kind):
    """Data parallelism: every rank holds the whole model."""

    _: KW_ONLY
    #: Gradients travel in buckets of this many MiB. Default: 25, and under a codec at most an eighth of the model.
    bucket_mb: float | None = None
    #: Send them while the backward pass still runs.
    overlap: bool = True
    #: In a Run, give all ranks rank 0's value of a buffer that each changes by its own samples, rather than refuse it.
    broadcast_buffers: bool = False

    def __post_init__(self) -> None:
        if self.bucket_mb is not None and not self.bucket_mb > 0:
            raise UsageError(f"bucket_mb must be above 0, not {self.bucket_mb!r}.")


@dataclass(frozen=True)
class Sharded(Kind):
    """Each rank holds a share of the weights, gradients and optimizer state, and gathers one block at a time."""

    _: KW_ONLY
    #: Gather and compute in bf16. The shards and the reduced gradients keep the model's own type.
    #: Default: on a GPU with precision="bf16", unless the model has batch norms.
    mixed_precision: bool | None = None
    #: Keep only each block's input, and run the block again in the backward pass.
    activation_checkpointing: bool = False
    #: Keep the shards, and so step the optimizer, on the CPU.
    offload: bool = False
    #: False keeps blocks gathered until their backward pass: a third less traffic, for the whole model's memory.
    reshard_after_forward: bool = True
    #: Patterns for the names of the modules that are gathered one at a time. Default: the repeated blocks.
    blocks: Sequence[str] | None = None


@dataclass(frozen=True)
class Tensor(Kind):
    """Each rank holds, and multiplies by, a slice of every large matrix."""

    _: KW_ONLY
    #: Patterns for layers' names, each with "column", "row", "replicate", or the widths of a fused column's parts.
    plan: Mapping[str, str | Sequence[int]] = field(default_factory=dict)
    #: Between the matrices of the blocks, split the sequence. Default: in Transformers' blocks, where it can.
    sequence: bool | None = None
    #: Split any language model's vocabulary, and in training leave its logits split, as a DTensor.
    loss: bool = False


@dataclass(frozen=True)
class Pipeline(Kind):
    """Each rank holds some of the blocks, and micro-batches flow through them."""

    _: KW_ONLY
    #: Or "gpipe" or "interleaved".
    schedule: str = "1f1b"
    #: The names of the blocks that begin the second and later stages. Default: balanced.
    cuts: Sequence[str] | None = None
    #: Patterns for the names of layers that every stage needs.
    shared: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.schedule not in ("1f1b", "gpipe", "interleaved"):
            raise UsageError(f'schedule must be "1f1b", "gpipe" or "interleaved", not {self.schedule!r}.')


@dataclass(frozen=True)
class Context(Kind):
    """Each rank runs the blocks on a part of every sequence."""


@dataclass(frozen=True)
class Expert(Kind):
    """Each rank has its own samples and some of every layer's experts, to which all ranks send their tokens."""

    _: KW_ONLY
    #: Patterns for the names of the modules that hold a layer's experts. Default: those called "experts".
    modules: Sequence[str] | None = None


@dataclass(frozen=True, kw_only=True)
class Auto:
    """The layout that is estimated to be the fastest of those that fit."""

    #: The model's arguments for one micro-batch. Default, for a language model: one sequence of its full length.
    example: Any = None
    #: Samples in a step. Default: one example's for each rank.
    batch_size: int | None = None
    #: Of each device, in GiB. Default: what it has.
    memory_gib: float | None = None
    #: Whether the loss is `dtf.CausalLMLoss()`, which never holds all logits.
    chunked_loss: bool = False
    #: Those that it may use.
    kinds: Sequence[str] = ("data", "sharded", "tensor", "pipeline", "context", "expert")


KINDS: dict[str, type[Kind]] = {
    kind.__name__.lower(): kind for kind in (Data, Sharded, Tensor, Pipeline, Context, Expert)
}
Parallelism = str | Kind | Auto | Mapping[str, int | Kind | None] | Sequence[Kind]


@dataclass(frozen=True)
class Layout:
    """The options of every kind of parallelism, each with its size decided."""

    data: Data = Data(1)
    sharded: Sharded = Sharded(1)
    tensor: Tensor = Tensor(1)
    pipeline: Pipeline = Pipeline(1)
    context: Context = Context(1)
    expert: Expert = Expert(1)

    @property
    def sizes(self) -> dict[str, int]:
        """The number of ranks of each kind."""
        return {name: getattr(self, name).size for name in KINDS}

    @property
    def is_split(self) -> bool:
        """Whether anything but the data is divided."""
        return math.prod(self.sizes.values()) > self.sizes["data"]

    @property
    def splits_passes(self) -> bool:
        """Whether several ranks take part in one sample's forward pass."""
        return math.prod(self.sizes.values()) > self.sizes["data"] * self.sizes["sharded"]

    def __str__(self) -> str:
        used = {name: size for name, size in self.sizes.items() if size > 1}
        if len(used) < 2:
            return f'"{next(iter(used), "data")}"'
        return "{" + ", ".join(f'"{name}": {size}' for name, size in used.items()) + "}"


def kinds_of(parallelism: Any) -> dict[str, Kind]:
    """Any spelling of `parallelism=`, as the options of each kind that it names."""
    if isinstance(parallelism, str | Kind):
        parallelism = [parallelism]
    if isinstance(parallelism, list | tuple):
        by_name = dict(map(_name_and_options, parallelism))
        if len(by_name) < len(parallelism):
            raise UsageError("parallelism names a kind twice. Give each once.")
        parallelism = by_name
    if not isinstance(parallelism, Mapping) or not parallelism:
        raise UsageError(
            f'parallelism must be a name or a dict of sizes, such as {{"sharded": 2}}, not {parallelism!r}.'
        )
    return {name: _kind(name, value) for name, value in parallelism.items()}


def resolve(parallelism: Any, ranks: int) -> Layout:
    """The layout that `parallelism=` means on so many ranks. A kind without a size gets the ranks that are left."""
    kinds = kinds_of(parallelism)
    free = [name for name, kind in kinds.items() if kind.size is None]
    given = math.prod(kind.size or 1 for kind in kinds.values())
    if len(free) > 1 and ranks > given:
        raise LayoutError(f"Only one kind can take the ranks that are left. Give {free[0]} or {free[1]} a size.")
    if ranks % given or (given != ranks and not free):
        raise LayoutError(f"The sizes in parallelism multiply to {given}, but the job has {ranks} rank(s).")
    sized: dict[str, Any] = {name: replace(kind, size=kind.size or ranks // given) for name, kind in kinds.items()}
    layout = Layout(**sized)
    if layout.sizes["context"] > 1 and layout.sizes["pipeline"] > 1:
        raise LayoutError("Context parallelism combines with data, sharded and tensor, but not with a pipeline.")
    if layout.sizes["expert"] > 1 and layout.sizes["tensor"] * layout.sizes["context"] > 1:
        raise LayoutError(
            "Expert parallelism combines with data, sharded and pipeline, but not with tensor or context."
        )
    return layout


def _name_and_options(entry: Any) -> tuple[str, Any]:
    return (entry, None) if isinstance(entry, str) else (type(entry).__name__.lower(), entry)


def _kind(name: str, value: Any) -> Kind:
    if name not in KINDS:
        raise UsageError(f"There is no parallelism {name!r}. Use {', '.join(KINDS)} or, by itself, auto.")
    if isinstance(value, Kind) and not isinstance(value, KINDS[name]):
        raise UsageError(f"The options for {name} must be a dtf.{name.title()}, not a {type(value).__name__}.")
    kind = value if isinstance(value, Kind) else KINDS[name](value)
    return replace(kind, size=None if kind.size in (None, -1) else require_int(f"The size of {name}", kind.size))
