"""Every example on two ranks and real data, and `dtf benchmark`."""

import json
import re
from pathlib import Path
from statistics import fmean

import pytest

from dtf.examples import mnist, text
from tests.lab.commands import dtf
from tests.lab.models import metrics
from tests.lab.pretrained import distilgpt2

pytestmark = pytest.mark.slow

needs_images = pytest.mark.skipif(not mnist.FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")


def example(name, *words, ranks=2, timeout=500):
    done = dtf(
        "launch", "-n", ranks, "python", "-m", f"dtf.examples.{name}", "--directory", "run", *words, timeout=timeout
    )
    assert done.returncode == 0, done.stderr
    return done


def fall(run, count=5):
    losses = [record["loss"] for record in metrics(run) if "loss" in record]
    return fmean(losses[-count:]) / fmean(losses[:count])


@needs_images
@pytest.mark.long
def test_the_benchmark_runs_examples_that_learn_and_compares():
    before = {"format": "dtf-benchmark", "version": 1, "settings": {"steps": 9}, "results": {"vit": {"loss": 100}}}
    Path("before.json").write_text(json.dumps(before), "utf-8-sig")
    names = ["cnn", "vit", "diffusion", "jax_gpt"]
    done = dtf("benchmark", *names, "--steps", 30, "--compare", "before.json", "-o", "now.json", timeout=500)
    assert done.returncode == 0, done.stderr
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["EXAMPLE", *names]
    assert re.search(r"vit .* \(-9\d\.\d%\)", done.stdout) and "steps was 9 and is 30" in done.stderr
    now, (folder,) = json.loads(Path("now.json").read_text()), Path("runs").iterdir()
    assert now["settings"]["ranks"] == 2 and now["hardware"]["cores"] and "torch" in now["versions"]
    for name in names:
        assert fall(folder / name) < 0.85, name
        assert now["results"][name]["loss"] == fmean(record["loss"] for record in metrics(folder / name)[-5:])
    assert done.stderr.count("sample:\n") == 3
    for words, error in [(["cat"], "no example"), (["--compare", folder / "vit/metrics.jsonl"], "not a file that")]:
        assert (done := dtf("benchmark", *words)).returncode == 2 and error in done.stderr


@pytest.mark.long
def test_gpt_is_cut_over_two_ranks_on_a_hugging_face_data_set(monkeypatch):
    Path("corpus").mkdir()
    lines = text.read([])[:100_000].decode().splitlines()
    Path("corpus/train.jsonl").write_text("".join(json.dumps({"code": line}) + "\n" for line in lines))
    monkeypatch.setenv("HF_HOME", str(Path("home").absolute()))
    done = example("gpt", "--dataset", "corpus", "--column", "code", "--tp", 2, "--steps", 20, "--batch-size", 8)
    assert fall("run") < 0.85 and "0.1 MB of corpus" in done.stderr
    (manifest,) = Path("run").glob("checkpoints/*/manifest.json")
    assert json.loads(manifest.read_text())["state"]["values"]["parallelism"][0]["tensor"] == 2


@pytest.mark.long
def test_hf_trainer_fine_tunes_distilgpt2():
    Path("short.txt").write_bytes(text.read([Path(json.decoder.__file__)])[:200])
    example(
        "hf_trainer",
        "short.txt",
        "--model",
        distilgpt2(),
        "--steps",
        4,
        "--context",
        32,
        "--batch-size",
        1,
        "--lr",
        3e-4,
    )
    assert fall("run", 1) < 0.8 and [record["samples"] for record in metrics("run")] == [2] * 4
    assert Path("run/model/model.safetensors").exists() and Path("run/checkpoint-4").is_dir()


@pytest.mark.long
@needs_images
@pytest.mark.parametrize(("name", "percent"), [("mlp", 87), ("cnn", 90), ("vit", 85)])
def test_a_full_run_on_fashion_mnist(name, percent):
    said = example(name, "--data", mnist.FASHION, timeout=1800).stdout
    print(said)
    assert float(re.search(r"test accuracy: (.*)%", said)[1]) >= percent
    again = example(name, "--data", mnist.FASHION)
    assert "no step left" in again.stderr and again.stdout.splitlines()[-1] == said.splitlines()[-1]
