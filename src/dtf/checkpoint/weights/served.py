"""A split model's whole tensors, which any rank can fetch from the ranks that hold their pieces."""

import socket
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np

from dtf.checkpoint.format import slices
from dtf.checkpoint.format.shard_spec import ShardSpec
from dtf.checkpoint.format.slices import Bytes
from dtf.checkpoint.shares import transport
from dtf.checkpoint.shares.plan import HeldPiece, SavePlan, agree_on_plan
from dtf.checkpoint.shares.together import on_all_ranks
from dtf.checkpoint.shares.volumes import Volumes
from dtf.errors import DtfError
from dtf.rpc.connection import allow_connections
from dtf.rpc.control import Control

_WHAT = "the saving of weights"

#: Gives the bytes of one of this rank's pieces, in buffers of any size. Any thread may call it.
PieceBytes = Callable[[str, ShardSpec], Iterable[Any]]


@contextmanager
def serving(job: Control, held: Iterable[HeldPiece], data: PieceBytes) -> Iterator["ServedTensors"]:
    """On all ranks together: offer the pieces `held` to the others. The block must end with a collective."""
    plan = agree_on_plan(job, held, Volumes([0] * job.size, [""] * job.size), "none")

    def answer(request: list[Any]) -> Iterator[Any]:
        for name, spans in request:
            yield from data(name, ShardSpec.from_json(plan.index.headers[name].shape, spans))

    with ExitStack() as stack:

        def serve() -> list[Any] | None:
            if job.size == 1 or job.rank not in plan.sources.values():
                return None
            return [stack.enter_context(transport.serving(answer)), socket.gethostname()]

        yield ServedTensors(job.rank, plan, on_all_ranks(job, _WHAT, serve), data)


class ServedTensors:
    """Implements `WholeTensors`. Each distinct piece comes from the first rank that has it."""

    def __init__(self, rank: int, plan: SavePlan, servers: list[Any], data: PieceBytes) -> None:
        self._rank, self._servers, self._data = rank, servers, data
        self.headers = plan.index.headers
        by_group: list[list[tuple[int, ShardSpec]]] = [[] for _ in plan.index.groups]
        for file, entry in plan.index.files.items():
            for group, spans in entry.pieces:
                spec = ShardSpec.from_json(plan.index.groups[group].header.shape, spans)
                by_group[group].append((plan.sources[file], spec))
        #: By tensor, each piece with the rank that provides it.
        self._pieces = {
            name: pieces for group, pieces in zip(plan.index.groups, by_group, strict=True) for name in group.names
        }

    def read(self, names: Sequence[str]) -> Generator[Bytes, None, None]:
        """These tensors, one at a time. Each other rank is asked once, and sends as fast as they are taken."""
        requests: defaultdict[int, list[Any]] = defaultdict(list)
        for name in names:
            for rank, spec in self._pieces[name]:
                if rank != self._rank:
                    requests[rank].append([name, spec.spans])
        allow_connections(2 * len(requests))
        try:
            with ExitStack() as stack:
                downloads = {}
                for rank, request in requests.items():
                    address, host = self._servers[rank]
                    downloads[rank] = stack.enter_context(closing(transport.Download(address, host, request)))
                for name in names:
                    yield self._assemble(name, downloads)
        except OSError as error:
            raise DtfError(
                f"Rank {self._rank} lost contact with ranks whose tensors it was gathering: {error}. If one has "
                "failed, see its own error. Else allow connections between the job's machines on all ports."
            ) from None

    def _assemble(self, name: str, downloads: dict[int, transport.Download]) -> Bytes:
        header = self.headers[name]
        whole = np.empty((*header.shape, header.item_bytes), np.uint8)
        for rank, spec in self._pieces[name]:
            read_into = self._copier(name, spec) if rank == self._rank else downloads[rank].read_into
            blocks = ShardSpec.whole(header.shape).overlap(spec)
            if len(blocks) == 1:
                slices.fill(whole, blocks[0][0], read_into)
            else:
                read_into(piece := np.empty((*spec.local_shape, header.item_bytes), np.uint8))
                for in_whole, in_piece in blocks:
                    whole[in_whole] = piece[in_piece]
        return whole

    def _copier(self, name: str, spec: ShardSpec) -> Callable[[Bytes], None]:
        def read_into(array: Bytes) -> None:
            rest = array.reshape(-1)
            for chunk in transport.in_chunks(self._data(name, spec)):
                rest[: len(chunk)] = np.frombuffer(chunk, np.uint8)
                rest = rest[len(chunk) :]

        return read_into
