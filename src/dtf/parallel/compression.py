"""`gradient_compression=`: which codec suits which layout, and where it acts."""

from typing import Any, NamedTuple

import torch
from torch import nn

from dtf.comm import compat
from dtf.comm.coordinator import Coordinator
from dtf.comm.world import island
from dtf.compress import autotune, formats, hierarchy
from dtf.compress.builtin import BF16, Int4, Int8, Sparse
from dtf.compress.codec import Codec, Compressor, CustomCodec
from dtf.compress.powersgd import PowerSGD
from dtf.compress.reducer import Reducer
from dtf.errors import UsageError
from dtf.log import get_logger
from dtf.parallel.ddp.buckets import bucket_bytes
from dtf.parallel.options import Layout
from dtf.parallel.state import ParallelState
from dtf.rpc import control

Compression = bool | str | Codec | None

_NAMED: dict[str, Codec] = {str(codec): codec for codec in (BF16(), Int8(), Int4(), PowerSGD(), Sparse())}

log = get_logger()


class Codecs(NamedTuple):
    """The codecs that `gradient_compression=` stands for. They differ if the model also trains across islands."""

    #: For the layout's own reductions. True: dtf is to choose. False: none.
    of_layout: Compressor | bool
    #: What `model.gradient_compression` reports, if that is known yet.
    of_model: Compressor | None


def resolve_codecs(asked: Any, layout: Layout, coordinator: Coordinator) -> Codecs:
    """Check `gradient_compression=` against the layout. Call this first, so that an error leaves the model whole."""
    codec = False if asked is None else asked
    if isinstance(asked, str):
        codec = _NAMED.get(asked.lower(), asked)
    if not isinstance(codec, Codec | bool):
        call = f" Call it: {asked.__name__}()." if isinstance(asked, type) else ""
        raise UsageError(
            f"gradient_compression must be True, {', '.join(map(repr, _NAMED))} or a dtf.Codec, not {asked!r}.{call}"
        )
    if not isinstance(codec, Compressor | bool):
        codec = CustomCodec(codec)
    if codec and layout.sizes["expert"] > 1:
        raise UsageError(
            "gradient_compression does not go with expert parallelism, whose tokens need a fast link. Leave it out."
        )
    codec, named = coordinator.assign_codec(codec)
    if isinstance(codec, Compressor):
        if island().size > 1 and (objection := _objection(codec, layout)):
            raise UsageError(f'gradient_compression="{codec}" does not go with parallelism={layout}: {objection}')
        codec.prepare(island().device)
    return Codecs(codec, named)


def _objection(codec: Codec, layout: Layout) -> str | None:
    """Why the codec does not work under the layout, or None if it does."""
    data, sharded, tensor, pipeline, context, _ = layout.sizes.values()
    if data * sharded * context == 1:
        return "no two ranks hold the same weights, so no gradient travels. Leave it out."
    if isinstance(codec, Sparse | PowerSGD) and sharded > 1 and data == 1:
        return 'it works between copies of the model. Use sizes such as {"data": 2, "sharded": 4}, or "int8".'
    if isinstance(codec, Sparse) and (tensor * pipeline * context > 1 or (layout.sharded.offload and sharded > 1)):
        return 'sparse updates take only "data", alone or with "sharded" and no offload. Use "int8".'
    if sharded > 1 and tensor > 1 and not isinstance(codec, BF16):
        return 'weights that the tensor ranks have in common would be rounded differently on each. Use "bf16".'
    return None


def build_reducer(module: nn.Module, parallel_state: ParallelState, codecs: Codecs) -> Reducer:
    """The Reducer that sums the module's gradients, with its codec. All ranks call this together."""
    mesh, (codec, named) = parallel_state.mesh, codecs
    # Under FSDP the codec acts on the reduce-scatter, and under HSDP on the all-reduce between the replicas.
    in_reduce_scatter = parallel_state.shards is not None and mesh.size("data") == 1
    names = ("data",) if parallel_state.shards and not in_reduce_scatter else ("data", "sharded", "context")
    if not codec or mesh.size(*names) == 1:
        if isinstance(codec, Compressor):
            log.info('One rank sends nothing, so gradient_compression="%s" has no effect.', named)
        return Reducer(parallel_state.peers, asked=named)
    settings = f"{codec.describe() if isinstance(codec, Compressor) else codec} in format {formats.VERSION}"
    rule = "gradient_compression must be the same on every rank"
    control.current().require_same("the set-up of compression", f"given {settings}", rule)
    lines, rank = mesh.lines(*names), island().rank
    groups = hierarchy.arrange(lines, by_machine=not in_reduce_scatter, alike=mesh.size("tensor") > 1)
    reducer = Reducer(mesh.axis(*names), groups, named)
    sizes = [f"{name}={size}" for name, size in mesh.sizes.items() if size > 1 and name != "data"]
    part = next(number for number, line in enumerate(lines) if rank in line)
    reducer.place = " ".join([f"part {part}", *sizes])
    if in_reduce_scatter:
        reducer.place += " alone"
    among = f"between {groups.workers} {'ranks' if groups.workers == reducer.peers.size else 'machines'}"
    if reducer.is_sparse:
        log.info("Sparse updates travel %s. The optimizer's momentum is off: unsent changes take its place.", among)
    elif named is not None:
        log.info("Gradients travel as %s %s.", named, among)
    elif island().device.type != "meta":
        # A residual for the whole model would undo what sharding saves.
        candidates = [BF16()] if in_reduce_scatter else [BF16(), Int8()]
        reducer.candidates = [candidate for candidate in candidates if not _objection(candidate, parallel_state.layout)]
        _autotune(reducer, module, parallel_state.layout, among)
    if parallel_state.shards is not None:
        parallel_state.shards.reduce_through(reducer)
    return reducer


def _autotune(reducer: Reducer, module: nn.Module, layout: Layout, among: str) -> None:
    """Time the reducer's candidates on the real link, and give it the fastest."""
    trained = [p for p in module.parameters() if p.requires_grad and p.is_floating_point()]
    sent = [compat.local(p) for p in trained] if layout.sizes["data"] > 1 else trained
    dtype = max(sent, key=torch.numel).dtype if sent else torch.float32
    size_and_dtype = [sum(part.nbytes for part in sent), str(dtype)]
    # Pipeline stages differ in size, but must take the same measurements.
    total_bytes, dtype_name = control.current().gather_and_broadcast("the choice of a codec", size_and_dtype, max)
    if total_bytes:
        dtype = getattr(torch, dtype_name.removeprefix("torch."))
        # The share of the traffic that the backward pass cannot hide: with overlap, the last bucket.
        last_bucket = bucket_bytes(layout.data, total_bytes, compressed=False)
        exposed = min(1, last_bucket / total_bytes) if layout.data.overlap else 1
        reducer.codec, bytes_per_s = autotune.measure(reducer, total_bytes // dtype.itemsize, dtype, exposed)
        how = f"as {reducer.codec}" if reducer.codec else "uncompressed"
        log.info("Gradients travel %s %s, on a link of %s Mbit/s.", how, among, f"{8 * bytes_per_s / 1e6:,.0f}")
