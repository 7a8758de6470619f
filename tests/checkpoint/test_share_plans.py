"""Plans for random tensors, cuts and hosts, carried out in one process."""

import io
import json
import math
import random
from collections import Counter
from functools import partial

import numpy as np
import pytest
import safetensors.numpy

from dtf.checkpoint.format import slices, tensors
from dtf.checkpoint.format.index import Index
from dtf.checkpoint.format.shard_spec import ShardSpec, chunk
from dtf.checkpoint.format.tensors import TensorHeader
from dtf.checkpoint.shares import plan as planning
from dtf.checkpoint.shares.plan import HeldPiece, Offer, make_plan
from dtf.checkpoint.shares.volumes import Volumes
from dtf.errors import UsageError

DTYPES = {"U8": np.uint8, "I16": np.int16, "I64": np.int64}


def values_at(whole, spec):
    indices = ([index for run in runs for index in range(*run)] for runs in spec.spans)
    return np.array(whole[np.ix_(*indices)])


def any_cut(draw, shape, count):
    """`count` pieces that make up the shape. Some are cut like a fused layer, in two runs."""
    if not shape:
        return [ShardSpec.whole(shape)] * count
    dim, halves = draw.randrange(len(shape)), draw.random() < 0.3
    parts = [(0, shape[dim] // 2), (shape[dim] // 2, shape[dim])] if halves else [(0, shape[dim])]
    return [
        ShardSpec.whole(shape).narrowed(
            dim, [tuple(start + edge for edge in chunk(stop - start, part, count)) for start, stop in parts]
        )
        for part in range(count)
    ]


def offers_of(held):
    """As rank 0 has them: through JSON, and with one list for equal tables."""
    tables, sent = {}, [json.loads(json.dumps(Offer.of(pieces))) for pieces in held]
    return [Offer(tables.setdefault(json.dumps(table), table), spans) for table, spans in sent]


def any_job(draw):
    size = draw.choice([1, 2, 3, 4, 6, 8])
    wholes, held = {}, [[] for _ in range(size)]
    for kind in range(draw.randint(1, 4)):
        shape, dtype = tuple(draw.randint(0, 9) for _ in range(draw.randint(0, 3))), draw.choice(list(DTYPES))
        ranks = draw.choice([list(range(size)), sorted(draw.sample(range(size), draw.randint(1, size)))])
        cut, is_replica = any_cut(draw, shape, draw.randint(1, len(ranks))), draw.random() < 0.7
        header = TensorHeader(dtype, shape, math.prod(shape) * DTYPES[dtype]().itemsize)
        for name in (f"{kind}.{layer}" for layer in range(draw.randint(1, 3))):
            wholes[name] = np.random.default_rng(draw.randrange(999)).integers(0, 200, shape).astype(DTYPES[dtype])
            for place, rank in enumerate(ranks):
                held[rank].append(HeldPiece(name, header, cut[place % len(cut)], draw.choice("aab"), is_replica))
    per_host = draw.choice([1, 2, size])
    labels = [None if rank and draw.random() < 0.1 else rank // per_host for rank in range(size)]
    return wholes, held, Volumes.by_label(labels, [f"host{rank // per_host}" for rank in range(size)])


def test_any_piece_comes_back_from_any_plan(monkeypatch):
    seen = Counter()
    for seed in range(300):
        draw = random.Random(seed)
        monkeypatch.setattr(planning, "SMALLEST_PART_BYTES", draw.choice([8, 100, 1 << 25]))
        monkeypatch.setattr(slices, "_SHORTEST_READ", draw.choice([1, 16, 1 << 16]))
        monkeypatch.setattr(slices, "_BATCH_BYTES", draw.choice([1, 64, 1 << 24]))
        (wholes, held, volumes), copies = any_job(draw), draw.choice(["none", "partner", "first", "holders"])
        plan = make_plan(offers_of(held), volumes, copies)
        index, files = Index.from_json(json.loads(json.dumps(plan.index.to_json()))), {}
        for file, source in plan.sources.items():
            for rank in {source, *index.files[file].ranks}:
                own = {piece.name: piece.spec for piece in held[rank]}
                data = [
                    values_at(wholes[name], own[name])[own[name].box_of(part)] for name, part in index.contents(file)
                ]
                content = tensors.beginning(index.headers_in(file)) + b"".join(part.tobytes() for part in data)
                assert files.setdefault(file, content) == content, seed
            assert safetensors.numpy.load(content).keys() == index.headers_in(file).keys()
            kept_on = [volumes.of_rank[rank] for rank in plan.writers(file)]
            assert None not in kept_on and len(set(kept_on)) == len(kept_on), seed
            assert len(kept_on) >= (1 if copies == "none" else min(2, len(volumes.members))), seed
            seen["received"] += len(plan.receivers[file])
        assert sum(map(index.tensor_bytes, files)) <= sum(whole.nbytes for whole in wholes.values()), seed
        sizes = {file: tensors.checksum_of([content]) for file, content in files.items()}
        for name, whole in wholes.items():
            for spec in [ShardSpec.whole(whole.shape), *any_cut(draw, whole.shape, 3)]:
                found = np.full((*spec.local_shape, whole.itemsize), 255, np.uint8)
                for block, box in index.slices(name, spec, sizes):
                    slices.fill(found, box, partial(slices.read, io.BytesIO(files[block.file]), block))
                    sent = b"".join(map(bytes, slices.in_batches(io.BytesIO(files[block.file]), block)))
                    assert sent == found[box].tobytes(), seed
                    seen["blocks"] += 1
                assert found.tobytes() == values_at(whole, spec).tobytes(), seed
    assert seen["received"] > 100 and seen["blocks"] > 2000


def layers(spec_of, is_replica=True):
    header = TensorHeader("F32", (4096, 4096), 4 * 4096**2)
    return [
        HeldPiece(f"layer{n}", header, spec_of(ShardSpec.whole(header.shape)), "model", is_replica) for n in range(32)
    ]


def four_hosts():
    return Volumes.by_label([rank // 4 for rank in range(16)], [f"host{rank // 4}" for rank in range(16)])


def written_by_rank(plan):
    written = Counter()
    for file in plan.sources:
        written.update(dict.fromkeys(plan.writers(file), plan.index.tensor_bytes(file)))
    return written


@pytest.mark.parametrize("shards", [1, 4, 16])
def test_each_rank_writes_twice_its_share_and_replicas_send_nothing(shards):
    held = [
        layers(lambda whole, rank=rank: whole.narrowed(0, [chunk(4096, rank % shards, shards)])) for rank in range(16)
    ]
    plan = make_plan(offers_of(held), four_hosts(), "partner")
    assert written_by_rank(plan) == dict.fromkeys(range(16), 2 * 32 * 4 * 4096**2 // 16)
    assert any(plan.receivers.values()) == (shards == 16)


def test_a_tensor_that_may_differ_between_ranks_is_the_first_rank_s():
    plan = make_plan(offers_of([layers(lambda whole: whole, is_replica=False)] * 16), four_hosts(), "partner")
    assert plan.sources == {"model.safetensors": 0} and plan.writers("model.safetensors") == [0, 8]


def test_pieces_that_do_not_make_up_their_tensor_are_refused():
    with pytest.raises(UsageError, match="Only a part of layer0"):
        make_plan(offers_of([layers(lambda whole: whole.narrowed(0, [(0, 9)]))] * 16), four_hosts(), "partner")
