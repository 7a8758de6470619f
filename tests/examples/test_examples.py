import functools
import gzip
import hashlib
import http.server
import re
import struct
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch

from dtf.examples import mlp, mnist, text
from dtf.examples.transformer import GPT, SIZES
from tests.lab.commands import dtf
from tests.lab.models import metrics
from tests.lab.ranks import run_ranks

pytestmark = pytest.mark.slow


def test_gpt_learns_the_standard_library():
    done = dtf("launch", "-n", 2, "-m", "dtf.examples.gpt", "--steps", 40, "--batch-size", 8, "--directory", "run")
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"held-out loss: (\S+)", done.stdout)[1]) < 0.7 * metrics("run")[0]["loss"]
    assert "sample:\ndef " in done.stdout
    GPT(SIZES["tiny"]).load_state_dict(safetensors.torch.load_file("run/model.safetensors"))


@pytest.mark.parametrize(("size", "count"), [("gpt2", 124_439_808), ("gpt2-xl", 1_557_611_200)])
def test_the_sizes_are_gpt2s_but_for_the_vocabulary(size, count):
    with torch.device("meta"):
        parameters = sum(parameter.numel() for parameter in GPT(SIZES[size]).parameters())
    assert parameters + (50257 - 256) * SIZES[size].width == count


def test_the_users_text_as_editors_save_it():
    Path("folder/.git").mkdir(parents=True)
    Path("folder/.git/index").write_text("hidden")
    Path("folder/a.txt").write_text("é\r\n1", encoding="utf-8-sig", newline="")
    Path("b.txt").write_text("é\r\n2", encoding="utf-16", newline="")
    assert text.read([Path("folder"), Path("b.txt")]).decode() == "é\n1\né\n2"
    with pytest.raises(FileNotFoundError, match="absent"):
        text.read([Path("absent")])
    with pytest.raises(ValueError, match="needs 129"):
        text.windows(b"short", 64)


def test_held_out_bytes_are_never_trained_on():
    train, held_out = text.windows(bytes(range(201)), 5)
    assert train.tensors[1].flatten().tolist() + held_out.tensors[1].flatten().tolist() == list(range(1, 201))
    assert torch.equal(train.tensors[0] + 1, train.tensors[1])


@pytest.mark.long
def test_the_smoke_test_passes_on_real_images():
    if not mnist.FASHION.exists():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    done = dtf("test", "--steps", 50)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("passed on Fashion-MNIST") and "all 2 rank(s)" in done.stdout


@pytest.mark.parametrize(("fault", "message"), [(None, ""), ("no learning", "did not fall"), ("drift", "different")])
def test_the_smoke_test_on_text_fails_when_it_should(fault, message):
    def job():
        import os
        import sys

        from torch.optim.optimizer import register_optimizer_step_post_hook

        torch.set_default_dtype(torch.float32)
        mnist.FASHION = Path("absent")
        sys.argv = ["mlp", "--offline", "--steps", "60", "--lr", "0" if fault == "no learning" else "0.002"]
        # Too little for a Run's own check, which allows for unlike GPUs.
        if fault == "drift" and os.environ["RANK"] == "1":
            register_optimizer_step_post_hook(
                lambda optimizer, *_: optimizer.param_groups[0]["params"][1].data[:1].add_(1e-6)
            )
        mlp.main()

    ends = run_ranks(2, job)
    assert [end.code for end in ends] == [1 if fault else 0] * 2
    assert "standard library as text" in ends[0].stderr and message in ends[0].stderr


@pytest.fixture
def mirror(monkeypatch):
    """A server on loopback with three images in MNIST's format."""
    Path("served").mkdir()
    contents = [struct.pack(">4I", 2051, 3, 2, 2) + bytes(range(12)), struct.pack(">2I", 2049, 3) + bytes([4, 5, 6])]
    for name, data in zip(list(mnist.MD5), map(gzip.compress, 2 * contents), strict=True):
        Path(f"served/{name}.gz").write_bytes(data)
        monkeypatch.setitem(mnist.MD5, name, hashlib.md5(data).hexdigest())
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory="served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("DTF_MNIST_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.delenv("DTF_OFFLINE")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(mnist, "FASHION", Path("absent"))
        yield Path("served")
        server.shutdown()


def test_mnist_is_downloaded_once(mirror):
    with pytest.raises(mnist.Unavailable, match=r"Put train-images.* in .*\.cache/dtf/mnist"):
        mnist.find(None, offline=True)
    name, folder = mnist.find(None, offline=False)
    images, labels = mnist.read(folder, "t10k")
    assert ("downloaded" in name, images.shape, labels.tolist()) == (True, (3, 4), [4, 5, 6])
    assert mnist.find(None, offline=True)[0].startswith("MNIST, from")
    assert torch.equal(mnist.read(mirror)[0], images)


def test_broken_mnist_files_are_never_used(mirror):
    path = mirror / "train-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(mnist.Unavailable, match="wrong checksum"):
        mnist.find(None, offline=False)
    with pytest.raises(ValueError, match="cut short"):
        mnist.read(mirror)
