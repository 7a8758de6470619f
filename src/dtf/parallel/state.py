"""ParallelState: the record of which part of a model this rank holds."""

from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from dtf.comm.mesh import Mesh
from dtf.parallel.expert.experts import Experts
from dtf.parallel.mappings import DimSharding
from dtf.parallel.options import Layout
from dtf.parallel.pipeline.stages import Stages
from dtf.parallel.sequence import SequenceSplitter
from dtf.parallel.split_checks import SplitChecks
from dtf.parallel.tensor.layers import ParallelLayer

if TYPE_CHECKING:
    from dtf.parallel.fsdp import ShardedModel


class ParallelState:
    """This rank's place in a layout, and what `parallelize` has applied to its model. Unused kinds are None."""

    def __init__(self, module: nn.Module, layout: Layout) -> None:
        """The state before any parallelism is applied. It makes process groups, so all ranks call this together."""
        self.layout = layout
        self.mesh = mesh = Mesh(layout.sizes)
        #: Wide enough for sums of weights and of norms.
        self.dtype = torch.float64 if any(p.dtype == torch.float64 for p in module.parameters()) else torch.float32
        self.is_split, self.splits_passes = layout.is_split, layout.splits_passes  # Read in every step.
        #: The ranks that hold the same layers, apart from experts, and whose gradients are added up.
        self.peers = mesh.axis("data", "sharded", "expert", "context")
        #: The ranks that hold the very same parameters.
        self.copies = mesh.axis("data") if mesh.size("sharded") > 1 else self.peers
        #: The ranks that hold other slices of the same layers.
        self.tensor_ranks = mesh.axis("tensor")
        #: Which share of the data this rank takes, and the number of shares.
        self.data_rank, self.data_size = mesh.rank("data", "sharded", "expert"), mesh.size("data", "sharded", "expert")
        #: Whether this is the one rank that reports the loss of its share of the data.
        self.leads = mesh.rank("context", "tensor") == 0 and mesh.rank("pipeline") == mesh.size("pipeline") - 1

        self.tensor_layers: dict[nn.Module, ParallelLayer] = {}
        self.sequences: SequenceSplitter | None = None
        self.stages: Stages | None = None
        self.experts: Experts | None = None
        self.shards: ShardedModel | None = None
        self.checks: SplitChecks | None = None
        #: Parameters that several pipeline stages hold, each with the process group of those stages.
        self.tied: list[tuple[nn.Parameter, Any]] = []
        #: The ids of the parameters that another rank counts in a norm.
        self.duplicates: set[int] = set()
        #: By their ids, how tensor parallelism has cut parameters, and expert parallelism those that stack experts.
        self.cuts: dict[int, DimSharding] = {}

    @property
    def in_lockstep(self) -> bool:
        """Whether a rank's pass through the model needs ranks with other samples to run one of their own meanwhile."""
        return self.shards is not None or self.experts is not None

    def is_expert(self, key: int) -> bool:
        """Whether the parameter with the id `key` belongs to experts that the ranks divide among them."""
        return self.experts is not None and key in self.experts.parameter_ids

    def check_loss(self, loss: torch.Tensor) -> None:
        """Refuse a loss that uses results or weights of which this rank has only a part."""
        if self.checks is not None:
            self.checks.check_loss(loss)
