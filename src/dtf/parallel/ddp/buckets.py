"""Gradients as views into a few flat buffers, which are all-reduced while the backward pass still runs.

The layout depends on the model alone, never on the order in which gradients arrived. So every sum has the
same order in every step, and a resumed run is bit-identical.
"""

import functools
import itertools
import math
import sys
import zlib
from collections import Counter
from collections.abc import Sequence

import torch

from dtf.checkpoint.torch.pieces import piece_of, whole_shape
from dtf.comm import compat, differentiable
from dtf.comm.world import island
from dtf.compress import async_ops
from dtf.compress.codec_state import Slot
from dtf.compress.reducer import Reducer
from dtf.errors import DtfError
from dtf.parallel.ddp import norm_trace
from dtf.parallel.options import Data

DEFAULT_BUCKET_BYTES = 25 << 20
_ALIGNMENT = 16  # Fused optimizers are slower on gradients that start at odd addresses.
_LAST_BUCKET_BYTES = 1 << 18  # Small, since no computation is left to hide its transfer.
#: Their kernels spin until every rank has begun its own. Whatever waits for the whole device, as a new kernel's loading
#: does, waits for that too.
SPINNING_BACKENDS = ("nccl", "xccl")


def bucket_bytes(options: Data, model_bytes: int, *, compressed: bool) -> int:
    """The size of a gradient bucket: `options.bucket_mb`, or a default."""
    if options.bucket_mb is not None:
        return int(options.bucket_mb * 2**20)
    # A codec means a slow link, which should not lie idle until a small model's backward pass has ended.
    return min(DEFAULT_BUCKET_BYTES, max(1 << 19, model_bytes // 8)) if compressed else DEFAULT_BUCKET_BYTES


class _Bucket:
    """One flat buffer, with a view for the gradient of each of its parameters."""

    def __init__(self, parameters: list[torch.Tensor], names: dict[int, str]) -> None:
        self.parameters = parameters
        self.slots = tuple(
            Slot(names[id(p)], tuple(p.shape), -(-p.numel() // _ALIGNMENT) * _ALIGNMENT) for p in parameters
        )
        #: How many gradients it still waits for, and how many it did when they were last checked for being unused.
        self.waiting = self.checked_at = 0
        self.is_sent = self.filling = False
        self._allocate()
        self._holders = self._count_holders()

    def start_filling(self) -> None:
        """Move to new memory if the script has kept a gradient from before, which it would not expect to change."""
        self.filling = True
        sharing, references = self._count_holders()
        counts = zip(self.parameters, self.views, references, self._holders[1], strict=True)
        if sharing > self._holders[0] or any(now > ours and p.grad is not view for p, view, now, ours in counts):
            self._allocate()

    @functools.cached_property
    def padding(self) -> torch.Tensor:
        """The indices in `flat` that belong to no gradient."""
        ends = itertools.accumulate(slot.length for slot in self.slots)
        spans = zip(ends, self.slots, self.parameters, strict=True)
        places = [place for end, slot, p in spans for place in range(end - slot.length + p.numel(), end)]
        return torch.tensor(places, dtype=torch.long, device=self.flat.device)

    def _allocate(self) -> None:
        sizes = [slot.length for slot in self.slots]
        self.flat = self.parameters[0].new_zeros(sum(sizes))
        # Each view has its parameter's strides, as autograd's own gradient would.
        self.views: list[torch.Tensor] = [
            part.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
            for parameter, part in zip(self.parameters, self.flat.split(sizes), strict=True)
        ]

    def _count_holders(self) -> tuple[int, list[int]]:
        return compat.tensors_sharing(self.flat), list(map(sys.getrefcount, self.views))


class Buckets:
    """A model's gradient buckets, each all-reduced when it is full, as in PyTorch's DDP (Li et al., 2020)."""

    def __init__(self, named: Sequence[tuple[str, torch.Tensor]], options: Data, reducer: Reducer) -> None:
        self._reducer = reducer
        parameters, is_lossy = [parameter for _, parameter in named], bool(reducer.codec) and not reducer.is_sparse
        # By whole shapes, here and in the signature: tensor ranks can hold slices of different sizes.
        model_bytes = sum(math.prod(whole_shape(p)) * p.element_size() for p in parameters)
        self.bucket_bytes = bucket_bytes(options, model_bytes, compressed=is_lossy)
        self._names = {id(parameter): name for name, parameter in named}
        self._buckets = [_Bucket(group, self._names) for group in _group(parameters, self.bucket_bytes, is_lossy)]
        self._slots = {id(p): (bucket, place) for bucket in self._buckets for place, p in enumerate(bucket.parameters)}
        self._may_overlap = options.overlap
        #: Equal on two ranks if their layouts are.
        self.signature = zlib.crc32(
            repr([(n, whole_shape(p), p.dtype, piece_of(p) is None and p.stride()) for n, p in named]).encode(),
            self.bucket_bytes & 0xFFFFFFFF,
        )
        self._arrived: dict[int, int] | None = None
        self._expected: Counter[int] = Counter()
        self._overlap = False
        self._mean = False
        self._launched = 0
        #: Those that were sent with some gradients missing.
        self._unfilled: list[_Bucket] = []
        #: The backward pass that brought the first gradient since `expect_last`.
        self._backward_id: int | None = None
        #: The ids of the parameters that have ever got a gradient from a further pass. Buckets always wait for those.
        self._awaited: set[int] = set()
        #: The ids of those that have got a gradient since `reduce`, and of those that were sent as zeros.
        self._reached: set[int] = set()
        self._skipped: set[int] = set()
        #: The ids of the skipped ones that got a gradient after all.
        self.late: set[int] = set()

    def __len__(self) -> int:
        return len(self._buckets)

    @property
    def in_flight(self) -> bool:
        return self._launched > 0

    @property
    def overlaps(self) -> bool:
        return self._arrived is not None and self._overlap

    def expect_last(self, *, overlap: bool, mean: bool) -> None:
        """The gradients that come now are the last before `reduce`, so with `overlap` buckets leave when full.

        A parameter can get several: from two losses, or under reentrant checkpointing. The first time
        therefore only counts them.
        """
        self._arrived, self._backward_id = {}, None
        self._overlap = overlap and self._may_overlap and bool(self._expected)
        self._mean = mean
        for bucket in self._buckets:
            bucket.waiting, bucket.checked_at = len(bucket.parameters), 0

    def note_arrival(self, parameter: torch.Tensor) -> None:
        """Call it from the gradient's hook. `take` may follow later."""
        self._reached.add(id(parameter))
        if self._arrived is not None and self._backward_id is None:
            self._backward_id = compat.backward_id()
        elif self._arrived is not None and self._backward_id != compat.backward_id():
            self._awaited.add(id(parameter))

    def view_for(self, parameter: torch.Tensor) -> torch.Tensor | None:
        """The view in which the parameter's gradient belongs; None if its bucket has been sent."""
        bucket, place = self._slots[id(parameter)]
        if bucket.is_sent:
            return None
        if not bucket.filling:
            bucket.start_filling()
        return bucket.views[place]

    def take(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        """Move a gradient into its bucket, and with overlap start to reduce the buckets that are full."""
        key = id(parameter)
        if key in self._skipped:
            self.late.add(key)
            return
        if (view := self.view_for(parameter)) is None:
            raise DtfError(
                f"{self._names[key]} got another gradient after its own had been sent, which earlier steps did not "
                "do. Add up the losses and call backward once, or use parallelism=dtf.Data(overlap=False)."
            )
        if gradient is not view:
            view.copy_(gradient.detach())
            parameter.grad = view
        if self._arrived is None:
            return
        count = self._arrived[key] = self._arrived.get(key, 0) + 1
        if self._overlap and count == (self._expected[key] or 1):
            bucket = self._slots[key][0]
            bucket.waiting -= 1
            # Ranks fill their buckets at different times, and must start all collectives in one order.
            if not differentiable.is_still_to_come():
                self._launch_in_order(bucket)
        self._reducer.advance()

    def _launch_in_order(self, reached: _Bucket) -> None:
        """Send the next buckets, as far as they are full. Those before `reached` may lack unused parameters."""
        while self._launched < len(self._buckets):
            bucket = self._buckets[self._launched]
            if bucket.waiting and not (self._launched < self._buckets.index(reached) and self._skip_unused(bucket)):
                return
            self._launch(bucket)
            self._launched += 1

    def _skip_unused(self, bucket: _Bucket) -> bool:
        """If the backward pass reaches none of the parameters that `bucket` waits for, fill in zeros for them."""
        if bucket.checked_at == bucket.waiting:
            return False
        bucket.checked_at = bucket.waiting
        missing = [p for p in bucket.parameters if id(p) not in self._reached]
        if len(missing) != bucket.waiting or compat.backward_id() != self._backward_id:
            return False
        if any(id(p) in self._awaited or p.grad is not None or compat.backward_reaches(p) for p in missing):
            return False
        compat.zero_all([self.view_for(parameter) for parameter in missing])
        self._skipped.update(map(id, missing))
        self._unfilled.append(bucket)
        return True

    def catch_up(self, *, mean: bool) -> None:
        """On NCCL, send the remaining buckets before the ranks exchange their control messages.

        A rank that has sent more buckets than this rank may be blocked by them, and would never send its message.
        """
        if self._may_overlap and island().backend in SPINNING_BACKENDS:
            self._mean = mean
            for bucket in self._buckets[self._launched :]:
                self._launch_as_it_is(bucket)
            self._launched = len(self._buckets)

    def reduce(self, used: set[int], late: Sequence[torch.Tensor], *, mean: bool, overlaps: bool) -> None:
        """Reduce the gradients of the parameters whose ids are in `used`. `late` ones are late on some rank.

        All ranks agree on both. `overlaps` says whether any rank may have sent buckets already.
        """
        self._mean = mean
        # A rank sends an unused bucket when a later one has a gradient, and so all must.
        sends_unused = overlaps and self._may_overlap
        rest = self._buckets[self._launched :]
        is_used = [not used.isdisjoint(map(id, bucket.parameters)) for bucket in rest]
        extras = [p.grad if id(p) in self.late and p.grad is not None else torch.zeros_like(p) for p in late]
        for place, bucket in enumerate(rest):
            if is_used[place] or (sends_unused and any(is_used[place:])):
                self._launch_as_it_is(bucket)
        for bucket in self._unfilled:
            for parameter, view in zip(bucket.parameters, bucket.views, strict=True):
                if id(parameter) in used:  # The others keep None, so that the optimizer passes over them.
                    parameter.grad = view
        if self._arrived is not None and self._arrived != self._expected:
            self._expected |= Counter(self._arrived)
        sent = [bucket for bucket in self._buckets if bucket.is_sent and self._reducer.has_residuals]
        self._settle()
        for parameter, extra in zip(late, extras, strict=True):
            async_ops.all_reduce(extra := extra.contiguous(), self._reducer.peers).wait()
            bucket, place = self._slots[id(parameter)]
            bucket.views[place].add_(extra, alpha=1 / self._reducer.peers.size if mean else 1)
        for bucket in sent if len(used) < len(self._slots) else ():
            parts = bucket.flat.split([slot.length for slot in bucket.slots])
            for parameter, slot, part in zip(bucket.parameters, bucket.slots, parts, strict=True):
                if id(parameter) not in used and parameter.grad is None:
                    self._reducer.take_back(slot.name, part)

    def _settle(self) -> None:
        self._arrived, self._launched, self._unfilled = None, 0, []
        self._reached, self._skipped, self.late = set(), set(), set()
        for bucket in self._buckets:
            bucket.is_sent = bucket.filling = False
        self._reducer.finish()

    def _launch_as_it_is(self, bucket: _Bucket) -> None:
        if not bucket.filling:
            bucket.start_filling()
        missing = [(p, view) for p, view in zip(bucket.parameters, bucket.views, strict=True) if p.grad is not view]
        if missing:
            self._unfilled.append(bucket)
        for parameter, view in missing:
            view.zero_() if parameter.grad is None else view.copy_(parameter.grad.detach())
        self._launch(bucket)

    def _launch(self, bucket: _Bucket) -> None:
        if self._reducer.codec is not None and len(bucket.padding):
            bucket.flat.index_fill_(0, bucket.padding, 0)  # A NaN that a codec spread there would stay for good.
        bucket.is_sent = True
        if (trace := norm_trace.current) is not None:
            label = f"the gradient bucket of {bucket.slots[0].name}"
            trace.add_norm("gradient", label, bucket.flat, is_of_micro_batch=False)
        self._reducer.start(bucket.flat, bucket.slots, 1 / self._reducer.peers.size if self._mean else 1.0)


def _group(parameters: list[torch.Tensor], bucket_bytes: int, is_lossy: bool) -> list[list[torch.Tensor]]:
    """Buckets of one dtype each, in the order in which a backward pass usually fills them."""
    groups: list[list[torch.Tensor]] = []
    filling: dict[object, list[torch.Tensor]] = {}
    room: dict[object, int] = {}
    for parameter in parameters:
        # Weights that tensor ranks have in common stay equal only if a codec rounds them apart from those that differ.
        kind = parameter.dtype, is_lossy and (piece := piece_of(parameter)) and piece.local_shape != piece.shape
        if room.get(kind, 0) <= 0:
            room[kind] = bucket_bytes if kind in room else min(bucket_bytes, _LAST_BUCKET_BYTES)
            filling[kind] = []
            groups.append(filling[kind])
        filling[kind].append(parameter)
        room[kind] -= parameter.nbytes
    return groups[::-1]
