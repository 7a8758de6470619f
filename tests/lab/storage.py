"""Saves to and searches one checkpoint storage, in a single process and without a model."""

import safetensors.numpy

from dtf.checkpoint.destination import Destination
from dtf.checkpoint.format.shard_spec import ShardSpec
from dtf.checkpoint.format.tensors import TensorHeader
from dtf.checkpoint.save import Save, Snapshot
from dtf.checkpoint.search import search
from dtf.checkpoint.shares.plan import HeldPiece, agree_on_plan
from dtf.checkpoint.shares.together import RankFailed
from dtf.checkpoint.shares.volumes import Volumes
from dtf.rpc.control import Control

FILE = "weights.safetensors"
ONE_VOLUME = Volumes([0], ["here"])


def save(storage, step, text, meanwhile=lambda: None):
    """`text` is both the checkpoint's state and its one tensor. `meanwhile` runs while that tensor is written."""

    def data(_):
        meanwhile()
        yield text.encode()

    job, size = Control(0, 1, {}, 0), len(text)
    piece = HeldPiece("text", TensorHeader("U8", (size,), size), ShardSpec.whole([size]), "weights", False)
    snapshot = Snapshot(agree_on_plan(job, [piece], ONE_VOLUME, "none"), {}, data)
    try:
        Save(job, Destination(storage, ONE_VOLUME, 0), step, snapshot, text, {}).run()
    except RankFailed as failure:
        raise failure.kind(failure.reason) from None


def newest(storage):
    return search(Destination(storage, ONE_VOLUME, 0))


def text_in(folder):
    return safetensors.numpy.load_file(folder / FILE)["text"].tobytes().decode()
