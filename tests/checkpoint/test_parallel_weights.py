"""`dtf.save` and `dtf.load` with several ranks at the disk. A rank with a host name of its own stands for a machine."""

import errno
import os
import random
import shutil
import socket
from pathlib import Path
from unittest.mock import patch

import pytest
import safetensors.torch
import torch
from torch import nn

import dtf
from dtf.checkpoint.format.tensors import TensorHeader
from dtf.checkpoint.shares import plan
from dtf.checkpoint.torch import tensor_file
from dtf.checkpoint.weights import folders, writers
from dtf.checkpoint.weights.output import Filler, Group, Output
from dtf.errors import DiskFull
from tests.checkpoint.test_across_layouts import under
from tests.checkpoint.test_pretrained import assert_equal, build
from tests.lab import layouts, marks
from tests.lab.models import mlp
from tests.lab.ranks import on_ranks


def contents(path):
    path = Path(path)
    return {file.name: file.read_bytes() for file in path.iterdir()} if path.is_dir() else path.read_bytes()


def become(host):
    """Returns this rank's number. Even a tiny model is then shared out."""
    rank = dtf.init().rank
    socket.gethostname = lambda: host(rank)
    plan.SMALLEST_PART_BYTES, folders._FILE_BYTES = 1, 20_000
    return rank


def files_written_in(action):
    written, put = set(), Filler.put

    def noting(filler, name, *rest):
        written.add(filler._output.places[name].file)
        put(filler, name, *rest)

    with patch.object(Filler, "put", noting):
        action()
    return written


def bytes_read_in(action):
    counts = []

    def counting(method):
        def read(*args):
            counts.append((tensor := method(*args)).nbytes)
            return tensor

        return read

    reader = tensor_file.Reader
    with patch.multiple(reader, read=counting(reader.read), read_piece=counting(reader.read_piece)):
        action()
    return sum(counts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        ("mixtral", "sharded"),
        ("gpt2", "tensor pipeline"),
        pytest.param("gpt2", "sharded tensor", marks=pytest.mark.long),
        pytest.param("gpt2", "data sharded", marks=pytest.mark.long),
        pytest.param("mixtral", "sharded pipeline", marks=pytest.mark.long),
    ],
)
def test_all_ranks_write_the_bytes_of_one_process_and_all_read(family, kinds):
    def make():
        return layouts.build(family) if family == "gpt2" else build(family)

    def job(sizes):
        rank = become(lambda rank: f"host{rank % 2}")
        dtf.save(make(), "one")
        dtf.save(make(), "one.safetensors")
        model = dtf.DistributedModel(make(), sizes)
        in_folder = files_written_in(lambda: dtf.save(model, "all"))
        in_file = files_written_in(lambda: dtf.save(model, "all.safetensors"))
        assert bool(in_file) == (rank % 2 == 0)
        for parameter in model.parameters():
            parameter.detach().zero_()
        read = bytes_read_in(lambda: dtf.load(model, "all"))
        assert_equal(model.state_dict(), make().state_dict())
        return in_folder, read

    written, read = zip(*under(kinds, job), strict=True)
    assert contents("all") == contents("one") and contents("all.safetensors") == contents("one.safetensors")
    assert all(written) and set().union(*written[::2]).isdisjoint(set().union(*written[1::2]))
    assert all(0 < count < 0.75 * Path("all.safetensors").stat().st_size for count in read)
    assert not list(Path().rglob(".*partial*"))


@pytest.mark.parametrize("stale", ["none", "another", *marks.long("same times")])
def test_hosts_with_their_own_disks_take_rank_0s_file(stale):
    def job():
        rank = become("host{}".format)
        Path(str(rank)).mkdir()
        os.chdir(str(rank))
        dtf.save(dtf.DistributedModel(mlp(1), "sharded"), "out/model.safetensors")
        if rank == 1:
            assert not os.listdir()  # noqa: PTH208
            if stale != "none":
                shutil.copytree("../0/out", "out")
                with Path("out/model.safetensors").open("r+b") as file:
                    file.seek(-8, os.SEEK_END)
                    file.write(bytes(8))
        model = dtf.DistributedModel(mlp(2), "sharded")
        fstat = (lambda _: os.stat_result((0,) * 6 + (size,) + (0,) * 3)) if stale == "same times" else os.fstat
        size = Path("../0/out/model.safetensors").stat().st_size
        with patch.object(os, "fstat", fstat):
            assert bool(bytes_read_in(lambda: dtf.load(model, "out/model.safetensors"))) == (rank == 0)
        assert_equal(model.state_dict(), mlp(1).state_dict())

    on_ranks(2, job)


def test_one_ranks_full_disk_or_nan_fails_on_all_and_leaves_the_old_files():
    def job():
        rank = become("host{}".format)
        folders._FILE_BYTES = 100
        model = dtf.DistributedModel(mlp(1), "sharded")
        dtf.save(model, "out/")
        before = contents("out")
        full = patch.object(os, "pwrite", side_effect=OSError(errno.ENOSPC, "No space") if rank else os.pwrite)
        with full, pytest.raises(DiskFull, match="Cannot write out, on host1"):
            dtf.save(model, "out/")
        for parameter in model.parameters():
            kept = parameter.detach().clone()
            parameter.detach().fill_(torch.nan)
            with pytest.raises(dtf.DtfError, match="holds NaN"):
                dtf.save(model, "out/")
            parameter.detach().copy_(kept)
        return before

    assert on_ranks(2, job)[0] == contents("out")


@pytest.mark.parametrize(("fault", "message"), [("error", "Rank 1 cannot read"), ("replaced", "was changed while")])
def test_a_load_that_fails_on_one_rank_fails_on_all(fault, message):
    def job():
        rank, read_piece = dtf.init().rank, tensor_file.Reader.read_piece
        dtf.save(mlp(1), "model.safetensors")
        model = dtf.DistributedModel(mlp(2), "sharded")

        def faulty(*args):
            if rank == 1 and fault == "error":
                raise OSError(errno.EIO, "Input/output error")
            if rank == 1:
                Path(shutil.copy("model.safetensors", "new")).replace("model.safetensors")
            return read_piece(*args)

        with patch.object(tensor_file.Reader, "read_piece", faulty), pytest.raises(dtf.DtfError, match=message):
            dtf.load(model, "model.safetensors")
        with pytest.raises(dtf.DtfError, match="load of it failed"):
            dtf.save(model, "never")

    on_ranks(2, job)


def test_scalars_empty_tensors_and_ranks_without_rows():
    def make(value):
        net = nn.Linear(3, 1)
        net.register_buffer("count", torch.tensor(value))
        net.register_buffer("nothing", torch.empty(0, 2))
        net.register_buffer("flags", torch.tensor([value == 1, False]))
        for parameter in net.parameters():
            parameter.data.fill_(value)
        return net

    def job():
        become(lambda _: "host")
        dtf.save(dtf.DistributedModel(make(1), "sharded"), "model.safetensors")
        dtf.load(model := dtf.DistributedModel(make(2), "sharded"), "model.safetensors")
        assert_equal(model.state_dict(), make(1).state_dict())
        dtf.save(nn.ReLU(), "empty.safetensors")

    on_ranks(3, job)
    assert safetensors.torch.load_file("model.safetensors")["count"] == 1
    assert safetensors.torch.load_file("empty.safetensors") == {}


@pytest.mark.parametrize("seed", range(5))
def test_each_tensor_has_one_writer_and_each_file_one_machine(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(folders, "_FILE_BYTES", 10**9)

    def group(number):
        sizes = [draw.randrange(10**8) for _ in range(draw.randint(1, 9))]
        return Group([], {f"{number}.{part}": TensorHeader("U8", (size,), size) for part, size in enumerate(sizes)})

    output = Output(Path("out"), [group(number) for number in range(200)], {}, is_folder=True)
    machines = [range(first, first + 8) for first in range(0, 8 * draw.randint(2, 100), 8)]
    assigned = writers.assign(output, machines)
    pairs = [(rank, name) for rank, groups in assigned.items() for group in groups for name in group.results]
    assert sorted(name for _, name in pairs) == sorted(output.places)
    assert len({(rank // 8, output.places[name].file) for rank, name in pairs}) == len(output.files)
    assert 16 <= len(assigned) <= 64
