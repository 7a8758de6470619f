"""Dealing, blobs and their checks, drift, and the size of micro-batches."""

import itertools
import math
import random
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from dtf.compress.builtin import BF16, Int4, Int8, Sparse
from dtf.compress.codec_state import CodecState, FlatGradients, Slot
from dtf.compress.kernels import awkward_values
from dtf.compress.powersgd import PowerSGD
from dtf.rpc.island import Seat
from dtf.wan import blobs
from dtf.wan.estimators import MicroBatchSizer, SpeedEstimator
from dtf.wan.membership import MemberStats
from dtf.wan.report import Fingerprint, drifted
from dtf.wan.running_stats import RunningStats

SLOTS = (Slot("bias", (70,), 70), Slot("weight", (70, 90), 6300))


def test_a_deal_covers_every_place_once_and_ends_as_soon_as_any_could():
    chance = random.Random(0)
    for _ in range(500):
        seats = [Seat(island, "", chance.randint(1, 4)) for island in range(chance.randint(1, 3))]
        speeds = {seat.island: 10 ** chance.uniform(-1, 3) for seat in seats if chance.random() < 0.8}
        places, grain = range(5, 5 + chance.randint(0, 40)), chance.randint(1, 4)
        dealt = MemberStats(speeds).assign(places, grain, seats)
        assert [place for part in dealt.values() for place in part] == list(places)
        assert all((part.start - 5) % grain == 0 for part in dealt.values() if part)
        if len(speeds) == len(seats):
            grains = math.ceil(len(places) / grain)
            ways = (way for way in itertools.product(range(grains + 1), repeat=len(seats) - 1) if sum(way) <= grains)
            best = min(max(n / speeds[at] for at, n in enumerate([*way, grains - sum(way)])) for way in ways)
            assert max(math.ceil(len(part) / grain) / speeds[at] for at, part in dealt.items()) <= best * (1 + 1e-5)


def test_an_island_without_samples_is_measured_again_at_little_cost():
    speed = SpeedEstimator()
    assert (
        speed.update(10, 2.0, now=0) == 5
        and speed.update(0, 0.1, now=99) == 5
        and speed.update(0, 0.1, now=101) is None
    )
    dealt = MemberStats({0: 1000.0}).assign(range(64), 2, [Seat(0, "", 1), Seat(1, "", 2)])
    assert dealt == {0: range(60), 1: range(60, 64)}


def test_a_garbled_blob_raises_nothing_else_and_one_of_another_length_is_refused():
    value = {"x": torch.arange(6.0).view(2, 3), "none": torch.empty(0, 2), "more": [torch.tensor(True), 1.5, None]}
    blob, chance = blobs.pack(value), random.Random(0)
    torch.testing.assert_close(blobs.unpack(blob), value, rtol=0, atol=0)
    for other in [*(blob[:length] for length in range(len(blob))), blob + b"\0"]:
        with pytest.raises(blobs.BadBlob):
            blobs.unpack(other)
    refused = 0
    for _ in range(2000):
        garbled = bytearray(blob)
        garbled[chance.randrange(len(blob))] = chance.choice(b'0129-[]{}",e\xff')
        try:
            blobs.unpack(garbled)
        except blobs.BadBlob:
            refused += 1
    assert refused > 1000


@pytest.mark.parametrize("codec", [BF16(), Int8(), Int4(), PowerSGD(4), Sparse(decay=1)], ids=str)
def test_what_a_payload_lacks_stays_in_its_residual_and_its_largest_value_is_seen(codec):
    values, memory, total = (
        torch.randn(6370, generator=torch.Generator().manual_seed(0)),
        CodecState(),
        torch.zeros(6370),
    )
    payload = codec.pack(FlatGradients(values.clone(), 0.5, SLOTS, memory))
    codec.add_to(payload, SLOTS, total)
    owed = memory.flat_residual(SLOTS, values.device)
    torch.testing.assert_close(total + owed, values / 2, rtol=0, atol=1e-5 if codec.error_feedback else 0.01)
    assert 0.2 < codec.largest(payload, SLOTS) / total.abs().max() < 5
    with pytest.raises(ValueError, match="wrong size"):
        codec.largest(payload[1:], SLOTS)
    for place in 3, 6369:
        spoilt = values.index_fill(0, torch.tensor(place), torch.inf)
        assert not math.isfinite(codec.largest(codec.pack(FlatGradients(spoilt, 1.0, SLOTS, CodecState())), SLOTS))


def test_a_sparse_payload_means_the_same_in_a_round_as_to_the_kernels():
    values = awkward_values(6370).nan_to_num(0, 0, 0)
    for codec in Sparse(), Sparse(density=1 / 4096), Sparse(density=0.25), Sparse(density=0.003):
        payload = codec.pack(FlatGradients(values.clone(), 1.0, SLOTS, CodecState()))
        codec.add_to(payload, SLOTS, total := torch.zeros(6370))
        assert total.any() and torch.equal(total, codec.decode(payload).flatten()[:6370])


def test_a_sparse_index_beyond_the_weights_is_refused():
    for count in 4097, 5000, 8191:
        longer, slots = (Slot("x", (count + 1,), count + 1),), (Slot("x", (count,), count),)
        payload = Sparse().pack(FlatGradients(torch.arange(count + 1.0) ** 8, 1.0, longer, CodecState()))
        assert Sparse().largest(payload, longer) > 0
        with pytest.raises(ValueError, match="index out of range"):
            Sparse().largest(payload, slots)


def test_rounding_is_no_drift_between_kinds_of_device_and_most_islands_are_right():
    weights = torch.randn(10_000, generator=torch.Generator().manual_seed(0))
    same, rounded, far, spoilt = (Fingerprint.take("", [weights * factor]) for factor in (1, 1 + 1e-6, 1.01, torch.nan))
    assert drifted({0: rounded, 1: same, 2: same}, by_digest=True) == {0}
    assert drifted({0: spoilt, 1: far, 2: same, 3: rounded}, by_digest=False) == {0, 1}
    assert drifted({5: far, 1: same}, by_digest=False) == {1}


@pytest.mark.parametrize("momentum", [0.1, None])
def test_running_statistics_merge_into_those_of_one_process(momentum):
    one, own = (nn.BatchNorm1d(3, momentum=momentum).double() for _ in range(2))
    statistics, batches = RunningStats(own), iter(torch.randn(12, 4, 3, dtype=torch.float64))
    for _ in range(2):
        statistics.remember()
        sent = []
        for count in 2, 0, 3:
            statistics.rewind()
            for batch in itertools.islice(batches, count):
                one(batch), own(batch)
            sent.append({name: buffer.clone() for name, buffer in statistics.take().items()})
        statistics.load(statistics.merge(sent))
        torch.testing.assert_close(own.state_dict(), one.state_dict(), rtol=0, atol=1e-12)


@pytest.mark.slow
def test_micro_batches_grow_to_what_the_memory_allows():
    program = """if True:
        import os, psutil, torch
        from dtf.wan.estimators import MicroBatchSizer
        allowed = psutil.Process().memory_info().rss + (400 << 20)
        os.environ["DTF_LENT_BYTES"] = str(allowed)
        capacity = MicroBatchSizer(torch.device("cpu"), 1, 0)
        for _ in range(6):
            capacity.begin(largest := max(map(len, capacity.cut(range(1000)))))
            torch.ones(largest, 1 << 20).sum()
            capacity.end()
        assert 40 < largest < 100 and capacity._peak() < allowed, largest
    """
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(("allowed_gib", "least_gib", "most_gib"), [(None, 16, 24), (8, 4, 7)])
def test_micro_batches_keep_to_what_is_lent_of_a_gpu(monkeypatch, allowed_gib, least_gib, most_gib):
    """On a stand-in for a card of 24 GiB, where a sample takes 100 MiB."""
    card = SimpleNamespace(
        mem_get_info=lambda: (24 << 30, 24 << 30),
        memory_reserved=lambda: 0,
        memory_allocated=lambda: 0,
        reset_peak_memory_stats=lambda: None,
        max_memory_allocated=lambda: largest * 100 << 20,
    )
    monkeypatch.setattr(torch, "get_device_module", lambda _: card)
    if allowed_gib:
        monkeypatch.setenv("DTF_LENT_BYTES", str(allowed_gib << 30))
    capacity = MicroBatchSizer(torch.device("cuda"), 1, 0)
    for _ in range(6):
        capacity.begin(largest := max(map(len, capacity.cut(range(1000)))))
        capacity.end()
    assert least_gib << 30 < card.max_memory_allocated() < most_gib << 30
