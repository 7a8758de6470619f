"""`gradient_compression=`: which codec suits which layout, and where it acts."""

from dataclasses import is_dataclass
from typing import Any

import torch
from torch import nn

from dtf.comm import compat, islands
from dtf.comm.world import island
from dtf.compress import choice, formats, tiers
from dtf.compress.builtin import BF16, Int4, Int8, Sparse
from dtf.compress.codec import Codec
from dtf.compress.powersgd import PowerSGD
from dtf.compress.reducer import Reducer
from dtf.errors import UsageError
from dtf.link import control
from dtf.log import get_logger
from dtf.parallel.buckets import bucket_bytes
from dtf.parallel.options import Layout
from dtf.parallel.parts import Parts

Compression = bool | str | Codec | None

_NAMED: dict[str, Codec] = {str(codec): codec for codec in (BF16(), Int8(), Int4(), PowerSGD(), Sparse())}

log = get_logger()


def settle(asked: Any, layout: Layout) -> Codec | bool:
    """The codec, or whether dtf is to choose one. It changes nothing, so that errors come first."""
    codec = _NAMED.get(asked.lower(), asked) if isinstance(asked, str) else False if asked is None else asked
    if not isinstance(codec, Codec | bool):
        call = f" Call it: {asked.__name__}()." if isinstance(asked, type) else ""
        raise UsageError(
            f"gradient_compression must be True, {', '.join(map(repr, _NAMED))} or a dtf.Codec, not {asked!r}.{call}"
        )
    if codec is True and islands.current():
        log.info("Rounds cross the internet, so gradients travel as int8.")
        codec = Int8()
    if isinstance(codec, Codec):
        if island().size > 1 and not islands.current() and (objection := _objection(codec, layout)):
            raise UsageError(f'gradient_compression="{codec}" does not go with parallelism={layout}: {objection}')
        codec._prepare(island().device)
        if islands.current():  # Blobs are checked on the host.
            codec._prepare(torch.device("cpu"))
    return codec


def _objection(codec: Codec, layout: Layout) -> str | None:
    data, sharded, tensor, pipeline, context = layout.sizes.values()
    if data * sharded * context == 1:
        return "no two ranks hold the same weights, so no gradient travels. Leave it out."
    if isinstance(codec, Sparse | PowerSGD) and sharded > 1 and data == 1:
        return 'it works between copies of the model. Use sizes such as {"data": 2, "sharded": 4}, or "int8".'
    if isinstance(codec, Sparse) and (tensor * pipeline * context > 1 or (layout.sharded.offload and sharded > 1)):
        return 'sparse updates take only "data", alone or with "sharded" and no offload. Use "int8".'
    if sharded > 1 and tensor > 1 and not isinstance(codec, BF16):
        return 'weights that the tensor ranks have in common would be rounded differently on each. Use "bf16".'
    return None


def build_reducer(module: nn.Module, parts: Parts, codec: Codec | bool) -> Reducer:
    """All ranks call it together."""
    mesh, named = parts.mesh, codec if isinstance(codec, Codec) else None
    if islands.current():  # An island adds up exactly. The codec is for rounds.
        return Reducer(parts.peers, asked=named)
    # Sharded ranks share their gradients out among themselves, and then add each share up with its copies.
    shares_out = parts.shards is not None and mesh.size("data") == 1
    names = ("data",) if parts.shards and not shares_out else ("data", "sharded", "context")
    if not codec or mesh.size(*names) == 1:
        if named is not None:
            log.info('One rank sends nothing, so gradient_compression="%s" has no effect.', named)
        return Reducer(parts.peers, asked=named)
    settings = f"{repr(codec) if is_dataclass(codec) else codec} in format {formats.VERSION}"
    rule = "gradient_compression must be the same on every rank"
    control.current().require_same("the set-up of compression", f"given {settings}", rule)
    lines, rank = mesh.lines(*names), island().rank
    found = tiers.arrange(lines, by_machine=not shares_out, alike=mesh.size("tensor") > 1)
    reducer = Reducer(mesh.axis(*names), found, named)
    sizes = [f"{name}={size}" for name, size in mesh.sizes.items() if size > 1 and name != "data"]
    part = next(number for number, line in enumerate(lines) if rank in line)
    reducer.place = " ".join([f"part {part}", *sizes, *["alone"] * shares_out])
    among = f"between {found.workers} {'ranks' if found.workers == reducer.peers.size else 'machines'}"
    if reducer.is_sparse:
        log.info("Sparse updates travel %s. The optimizer's momentum is off: unsent changes take its place.", among)
    elif named is not None:
        log.info("Gradients travel as %s %s.", named, among)
    elif island().device.type != "meta":
        # A residual for the whole model would undo what sharding saves.
        candidates = [BF16()] if shares_out else [BF16(), Int8()]
        reducer.candidates = [it for it in candidates if not _objection(it, parts.layout)]
        _choose(reducer, module, parts.layout, among)
    if parts.shards is not None:
        parts.shards.reduce_through(reducer)
    return reducer


def _choose(reducer: Reducer, module: nn.Module, layout: Layout, among: str) -> None:
    trained = [p for p in module.parameters() if p.requires_grad and p.is_floating_point()]
    sent = [compat.local(p) for p in trained] if layout.sizes["data"] > 1 else trained
    mine = [sum(it.nbytes for it in sent), str(max(sent, key=torch.numel).dtype if sent else torch.float32)]
    # Pipeline stages differ in size, but must take the same measurements.
    total, name = control.current().meet("the choice of a codec", mine, max)
    if total:
        dtype: torch.dtype = getattr(torch, name.removeprefix("torch."))
        exposed = min(1, bucket_bytes(layout.data, total, compressed=False) / total) if layout.data.overlap else 1
        reducer.codec, bytes_a_second = choice.measure(reducer, total // dtype.itemsize, dtype, exposed)
        how = f"as {reducer.codec}" if reducer.codec else "uncompressed"
        log.info("Gradients travel %s %s, on a link of %s Mbit/s.", how, among, f"{8 * bytes_a_second / 1e6:,.0f}")
