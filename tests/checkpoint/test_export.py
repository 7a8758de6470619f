"""`dtf checkpoint export`, against what `dtf.save` writes of the same model."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import safetensors.torch
import torch

import dtf
from dtf.checkpoint.format.manifest import Manifest
from dtf.checkpoint.storage.object_store import ObjectStore
from dtf.checkpoint.weights import export as exporting
from dtf.checkpoint.weights.export import export
from tests.checkpoint import test_adapters as adapters
from tests.checkpoint.test_across_layouts import under
from tests.checkpoint.test_commands import checkpoint, flip_a_bit
from tests.checkpoint.test_parallel_weights import contents
from tests.checkpoint.test_pretrained import FAMILIES, assert_equal, build
from tests.lab import layouts, marks
from tests.lab.models import mlp
from tests.lab.ranks import alone, on_ranks


def save_both_ways(net, sizes, name, **options):
    model = dtf.DistributedModel(net, sizes, **options)
    with dtf.Checkpointer(model, directory=f"run {name}") as checkpointer:
        checkpointer.save(1)
    dtf.save(model, f"saved {name}")


def assert_same_folders(name):
    export(f"run {name}", f"exported {name}", "0")
    ours, theirs = contents(f"exported {name}"), contents(f"saved {name}")
    for files in (ours, theirs):
        if settings := files.get("adapter_config.json"):  # PEFT writes a set in any order.
            settings = files["adapter_config.json"] = json.loads(settings)
            settings["target_modules"] = sorted(settings.get("target_modules") or ())
    assert ours == theirs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kinds", "families"),
    [
        ("sharded", ["gpt2", "mixtral"]),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [("sharded", [*FAMILIES]), ("tensor pipeline", ["gpt2"])]
        ),
    ],
)
def test_a_transformers_folder(kinds, families):
    def job(sizes):
        import transformers

        for family in families:
            make = layouts.build if family == "gpt2" else build
            save_both_ways(make(family), sizes, family)
            if dtf.init().rank == 0:
                assert_same_folders(family)
                kind = getattr(transformers, type(make(family)).__name__)
                assert_equal(kind.from_pretrained(f"exported {family}").state_dict(), make(family).state_dict())

    under(kinds, job)


@pytest.mark.slow
@pytest.mark.parametrize(
    "methods", ["lora,head", *marks.long("dora,embedding,tokens,conv1d,tied head,ia3,loha,vera,prompt,p-tuning")]
)
def test_an_adapter_folder(methods):
    def job():
        for method in methods.split(","):
            model = adapters.trained(method)
            if method == "lora":
                model.base_model.model.model.norm.requires_grad_(True)
            save_both_ways(model, "data", method)
            assert_same_folders(method)

    alone(job)


@pytest.mark.long
def test_a_4_bit_base_and_several_adapters():
    def job():
        import peft

        model = peft.get_peft_model(adapters.base().float(), adapters.config_of("lora"))
        save_both_ways(model, "data", "packed", quantize="nf4")
        assert_same_folders("packed")
        (model := adapters.base()).add_adapter(adapters.config_of("lora"))
        save_both_ways(model, "data", "inside")
        assert_same_folders("inside")
        (model := adapters.trained("lora")).add_adapter("second", adapters.config_of("embedding"))
        save_both_ways(model, "data", "two")
        export("run two", "exported two", "0")
        for file in ("adapter_model.safetensors", "second/adapter_model.safetensors"):
            assert contents(f"exported two/{file}") == contents(f"saved two/{file}")

    alone(job)


@pytest.mark.slow
def test_secrets_stay_out_and_what_cannot_be_rebuilt_is_refused():
    def job():
        model = layouts.build("llama", 1)
        secrets = {"token": "s3cr3t", "extra": {"wandb_api_key": "s3cr3t"}, "note": f"hf_{'s3cr3t' * 6}"}
        model.config.update({**secrets, "source": "https://me:s3cr3t@example.org/a?key=s3cr3t", "image_token": "<i>"})
        changed, odd = layouts.build("llama", 1), layouts.build("llama", 1)
        changed.extra, odd.config.thing = torch.nn.Linear(1, 1), object()
        own = type("Own", (type(model),), {"__module__": __name__})(model.config)
        with dtf.Checkpointer([model, changed, odd, own], directory="run") as checkpointer:
            checkpointer.save(1)
        export("run", "out", "0")
        for number, message in [(1, "changed since.*extra.bias"), (2, "could not be recorded"), (3, "class, Own,")]:
            with pytest.raises(dtf.DtfError, match=message):
                export("run", "never", str(number))

    alone(job)
    recorded = Manifest.read(Path("run/checkpoints/step-00000001")).state["values"][exporting.CONFIGS]
    assert "s3cr3t" not in f"{recorded} {Path('out/config.json').read_text()}"
    assert json.loads(Path("out/config.json").read_text())["image_token"] == "<i>"
    assert "needs torch and Transformers" in checkpoint("export", "run", "-o", "never").stderr
    assert checkpoint("export", "run", "-o", "plain.safetensors").returncode == 0 and not Path("never").exists()


def test_only_the_models_files_are_fetched_and_verified(monkeypatch):
    def job():
        model = dtf.DistributedModel(mlp(), "sharded")
        optimizer = torch.optim.Adam(model.parameters())
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        optimizer.zero_grad()
        with dtf.Checkpointer(model, optimizer, directory="run") as checkpointer:
            checkpointer.save(1)
        dtf.save(model, "saved.safetensors")

    on_ranks(2, job)
    monkeypatch.setattr(exporting, "_BLOCK_BYTES", 100)
    folder = Path("run/checkpoints/step-00000001")
    flip_a_bit(folder / "optimizer-00000.safetensors")
    with patch.object(ObjectStore, "download", autospec=True, side_effect=ObjectStore.download) as download:
        export(f"file://{Path.cwd()}/run", "remote.safetensors", "0")
    fetched = {Path(call.args[1]).name for call in download.call_args_list}
    assert fetched == {"manifest.json", "model-00000.safetensors", "model-00001.safetensors"}
    export("run", "plain/", "0")
    assert contents("remote.safetensors") == contents("plain/model.safetensors") == contents("saved.safetensors")
    flip_a_bit(folder / "model-00001.safetensors")
    with pytest.raises(dtf.DtfError, match="is whole"):
        export("run", "never", "0")


def test_format_1():
    shutil.copytree(Path(__file__).parents[1] / "samples/v1/run", "run")
    folder = max(Path("run/checkpoints").glob("step-*"))
    (folder / "optimizer.safetensors").unlink()
    export("run", "out.safetensors", "0")
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    stored |= safetensors.torch.load_file(folder / "frozen.safetensors")
    expected = {name.removeprefix("model/0/"): tensor for name, tensor in stored.items()}
    assert_equal(safetensors.torch.load_file("out.safetensors"), expected)
