"""A live module's tensors, split or not, as the source of the files that `dtf.save` writes."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from dtf.checkpoint.format.shard_spec import ShardSpec
from dtf.checkpoint.format.slices import Bytes
from dtf.checkpoint.shares.plan import HeldPiece
from dtf.checkpoint.shares.together import on_all_ranks
from dtf.checkpoint.torch import pieces, snapshot
from dtf.checkpoint.torch.weights import whole
from dtf.checkpoint.weights import served, writers
from dtf.checkpoint.weights.output import Output
from dtf.comm import compat, marks
from dtf.comm.batches import raw_bytes
from dtf.rpc import control

#: Training changes these as well, though they have no gradient.
STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
#: A rank sends to many at once, so it copies only this many values of a piece to the host at a time.
_CHUNK_VALUES = 1 << 20


class ModuleTensors:
    """Implements `WholeTensors` for a module. `tensors_of` makes it."""

    def __init__(self, module: nn.Module, live: dict[str, torch.Tensor], source: served.ServedTensors) -> None:
        self._source, self._is_split, self.headers = source, pieces.is_split(module), source.headers
        trained = [name for name, value in live.items() if value.requires_grad or name.endswith(STATISTICS)]
        #: The names of the tensors that training changes.
        self.trained = set(whole.of_all_stages(module, dict.fromkeys(trained)))
        self._without_values = whole.without_values(module)

    def read(self, names: Sequence[str]) -> Generator[Bytes, None, None]:
        """These tensors, one at a time. Any rank may call it alone."""
        whole.require_values(names, self._without_values)
        return self._source.read(names)

    def write(self, describe: Callable[[], Output], *, only_rank_0: bool = False) -> None:
        """On all ranks together: write what `describe` returns. It is called on each rank that may write."""

        def checked() -> Output | None:
            if control.current().rank != 0 and (only_rank_0 or not self._is_split):
                return None
            output = describe()
            whole.require_values((name for group in output.groups for name in group.sources), self._without_values)
            return output

        writers.write(checked, self)


@contextmanager
def tensors_of(module: nn.Module) -> Iterator[ModuleTensors]:
    """On all ranks together: a block in which any rank can read the module's whole tensors. End it with a `write`."""
    live = whole.tensor_state(module)
    job = control.current() if pieces.is_split(module) else control.Control(0, 1, {}, 0)
    held: list[HeldPiece] = []
    local: dict[str, torch.Tensor] = {}

    def describe() -> None:
        for name, tensor in live.items():
            if not hasattr(tensor, marks.SPARE):
                held.append(snapshot.describe(name, tensor, is_replica=False)._replace(section="weights"))
                local[name] = compat.local(tensor.detach())
        # Other threads read the tensors, and they do not wait for this thread's stream.
        for device in {tensor.device for tensor in local.values() if tensor.device.type in ("cuda", "xpu")}:
            torch.accelerator.synchronize(device)

    def data(name: str, _: ShardSpec) -> Iterator[Any]:
        return (raw_bytes(chunk) for chunk in local[name].reshape(-1).split(_CHUNK_VALUES))

    on_all_ranks(job, "dtf.save", describe)
    with served.serving(job, held, data) as source:
        yield ModuleTensors(module, live, source)
