import json
import math
import os
import random
from collections import Counter, deque
from pathlib import Path

import numpy as np
import pytest
import torch

from dtf import DtfError
from dtf.checkpoint.format import tensors
from dtf.checkpoint.format.manifest import FileChecksum, Manifest
from dtf.files import sha256
from dtf.rpc import serialization

KEYS = ["a", "$", "1", 1, "a/b", (1, "x"), None, 2.5, ""]
LEAVES = [
    *(None, True, 0, -(2**80), 0.1, -0.0, math.inf, math.nan, "", "é\n\ud800", b"\x00\xff", Path("a/b")),
    *(np.float32(0.1), np.int64(3), np.bool_(True), np.float64(2), np.arange(6).reshape(2, 3).T, np.array(2.0)),
    *(np.array(["a", "bc"]), np.zeros((0, 2), np.uint32), torch.bfloat16, torch.device("cpu")),
    *(torch.tensor(3), torch.arange(6.0).view(2, 3).t(), torch.ones(2, dtype=torch.bfloat16), torch.zeros(0)),
    *({1, 2}, frozenset("a"), Counter([3, 3, 8]), deque([1, 2], maxlen=5)),
]


def any_value(draw, depth=0):
    kind = draw.choice(["leaf", list, tuple, dict] if depth < 4 else ["leaf"])
    if kind == "leaf":
        return draw.choice(LEAVES)
    if kind is dict:
        return {key: any_value(draw, depth + 1) for key in draw.sample(KEYS, draw.randint(0, 4))}
    return kind(any_value(draw, depth + 1) for _ in range(draw.randint(0, 3)))


def test_any_state_comes_back_with_its_types():
    for seed in range(400):
        value = any_value(random.Random(seed))
        json.dumps(serialization.flatten(value, "state", {}), allow_nan=False)
        assert repr(serialization.unpack(serialization.pack(value, "state"))) == repr(value), seed


def test_what_would_need_pickle_is_named():
    with pytest.raises(DtfError, match="state/a/1 is a Linear"):
        serialization.pack({"a": [0, torch.nn.Linear(1, 1)]}, "state")


@pytest.mark.parametrize("node", [{"$": "dtype", "value": "load"}, {"$": "later kind"}])
def test_unknown_values_are_refused(node):
    with pytest.raises(DtfError, match="cannot read"):
        serialization.restore(node, {})


def test_a_changed_manifest_is_never_misread(tmp_path):
    (tmp_path / "a").write_bytes(b"data")
    manifest = Manifest(
        7, {"a": FileChecksum((tmp_path / "a").stat().st_size, sha256(tmp_path / "a"))}, {"lr": 0.125, "names": ["é"]}
    )
    (tmp_path / "manifest.json").write_bytes(manifest.to_bytes())
    whole = (tmp_path / "manifest.json").read_bytes()
    assert Manifest.read(tmp_path) == manifest
    draw, refused = random.Random(0), 0
    for _ in range(1000):
        at = draw.randrange(len(whole))
        (tmp_path / "manifest.json").write_bytes(
            whole[:at] + draw.choice([b"", bytes([draw.randrange(256)]) + whole[at + 1 :]])
        )
        try:
            assert Manifest.read(tmp_path) == manifest
        except DtfError:
            refused += 1
    assert refused > 950


def test_a_large_file_reaches_the_disk_bit_by_bit_so_that_its_save_shows_progress(tmp_path, monkeypatch):
    synced_at = []
    monkeypatch.setattr(tensors, "_SYNC_EVERY_BYTES", 250)
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced_at.append(os.fstat(descriptor).st_size))
    assert tensors.write_pieces(tmp_path / "file", [bytes(100)] * 10).bytes == 1000
    assert synced_at[:4] == [300, 600, 900, 1000]
