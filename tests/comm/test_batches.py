from collections import UserDict, namedtuple
from dataclasses import dataclass

import torch

from dtf.comm.batches import fingerprint, to_device

Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Box:
    x: object
    label: str


def test_containers_keep_their_types_and_the_original_stays():
    one = torch.ones(2)
    batch = {"pair": Pair(one, [one, "text"]), "box": Box(one, "a"), "user": UserDict(x=one)}
    moved = to_device(batch, torch.device("meta"))
    assert (
        moved["pair"].x.is_meta and moved["pair"].y[0].is_meta and moved["box"].x.is_meta and moved["user"]["x"].is_meta
    )
    assert (moved["pair"].y[1], moved["box"].label, type(moved["user"])) == ("text", "a", UserDict)
    assert batch["box"].x is batch["user"]["x"] is one
    assert to_device(batch, torch.device("cpu")) is batch


def test_fingerprints_see_every_kind_of_data():
    values = [torch.ones(2), torch.zeros(2), torch.ones(2).bfloat16(), torch.arange(2).numpy(), {"a": "x"}, {"a": "y"}]
    assert len({fingerprint(value) for value in values}) == len(values)
    assert fingerprint(torch.ones(2)) == fingerprint(torch.ones(2))
    assert fingerprint(object()) is None


def test_a_packed_sequence_keeps_its_sizes_on_the_cpu():
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False)
    moved = to_device(packed, torch.device("meta"))
    assert moved.data.is_meta and moved.sorted_indices.is_meta and moved.batch_sizes.tolist() == [2, 1]
