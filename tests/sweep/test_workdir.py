"""A trial's working directory, and what is read from its folder."""

import json
import math
import os
import shutil
import subprocess
from pathlib import Path
from unittest.mock import patch

import pytest

from dtf.sweep import results, workdir
from dtf.sweep.runners import local
from dtf.sweep.workdir import Project
from tests.lab.commands import program, with_programs


def write(root, files):
    for name, text in files.items():
        (path := Path(root, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def read(root):
    return {str(path.relative_to(root)): path.read_text() for path in Path(root).rglob("*") if path.is_file()}


@pytest.fixture
def root(monkeypatch):
    monkeypatch.setattr(workdir, "_COPIED_BYTES", 100)
    monkeypatch.setattr(workdir, "_MOST_IN_FOLDER", 6)
    files = {"train.py": "code", "model.pt": "w" * 500, "out/notes.txt": "old", "data/big.bin": "x" * 500}
    write("home/project", files | {f"images/{number}": "image" for number in range(9)})
    write(".", {"home/beside.txt": "beside", "above.txt": "above", "scratch/results/old": "old"})
    Path("home/project/results").symlink_to(Path("scratch/results").absolute())
    Path("home/project/out/loop").symlink_to("..")
    return Path("home/project").absolute()


def test_trials_read_the_project_and_write_only_their_own_files(root):
    before, project, folders = read("."), Project(root, ()), [Path(f"sweep/trial-{n}").absolute() for n in "01"]
    written = ["model.pt", "model.safetensors", "out/notes.txt", "data/cache", "results/new", "new/file"]
    places = [project.mirror(folder, []) for folder in folders]
    for place in places:
        inputs = ["train.py", "data/big.bin", "images/8", "../beside.txt", "../../above.txt", "results/old"]
        assert [(place / name).read_text() for name in inputs] == [(root / name).read_text() for name in inputs]
        assert (place / "data/big.bin").is_symlink() and (place / "images").is_symlink()
        write(place, dict.fromkeys(written, place.name))
    for folder in folders:
        project.collect(folder)
        assert read(folder) == dict.fromkeys((f"work/{name}" for name in written), folder.name)

    place = project.mirror(folders[0], [])  # A promoted trial finds what it has written.
    assert (place / "model.pt").read_text() == "trial-0" and (place / "train.py").read_text() == "code"
    project.collect(folders[0])
    workdir.remove_mirrors(Path("sweep"))
    assert sorted(os.listdir("sweep")) == ["trial-0", "trial-1"] and len(read(folders[0])) == len(written)  # noqa: PTH208
    assert {name: text for name, text in read(".").items() if not name.startswith("sweep/")} == before


def test_an_earlier_run_is_not_resumed_but_can_be_read(root):
    run = {"metrics.jsonl": "", ".lock": "", "checkpoints/step-00000009/manifest.json": "", "model.safetensors": ""}
    write(root / "runs/base", run)
    folder = Path("sweep/trial-0").absolute()
    assert set(read(Project(root, ()).mirror(folder, ["--directory", "runs/base"]) / "runs/base")) == {
        "model.safetensors"
    }
    for project, command in (
        (Project(root, ()), ["--from=runs/base/checkpoints/step-00000009"]),
        (Project(root, [root / "runs/base"]), []),
    ):
        assert (project.mirror(folder, command) / "runs/base/checkpoints/step-00000009/manifest.json").exists()


def test_a_write_to_a_shared_file_is_reported(root, capsys):
    project, folder = Project(root, ()), Path("sweep/trial-0").absolute()
    (project.mirror(folder, []) / "data/big.bin").write_text("changed")
    project.collect(folder)
    assert "data/big.bin has changed while trial-0 ran" in capsys.readouterr().err


def test_a_trial_that_links_a_folder_to_the_real_one_loses_no_file_of_the_project(root):
    before, project, folder = read(root), Project(root, ()), Path("sweep/trial-0").absolute()
    place = project.mirror(folder, [])
    for name in ("out", "data"):
        shutil.rmtree(place / name)
        (place / name).symlink_to(root / name)
    project.collect(folder)
    assert read(root) == before and (root / "out/loop").is_symlink()


def test_an_interrupted_mirror_leaves_no_stale_copy(root):
    def copy(source, target):
        if source.name == "model.pt":
            raise KeyboardInterrupt
        shutil.copy(source, target)

    project, folder = Project(root, ()), Path("sweep/trial-0").absolute()
    with patch.object(shutil, "copy2", copy), pytest.raises(KeyboardInterrupt):
        project.mirror(folder, [])
    write(root, {"train.py": "mended"})
    assert (project.mirror(folder, []) / "train.py").read_text() == "mended"
    project.collect(folder)
    assert not list(folder.iterdir())


def test_no_link_is_left_after_the_project_has_moved(root):
    folder = Path("sweep/trial-0").absolute()
    Project(root, ()).mirror(folder, [])
    Project(root.rename("moved").absolute(), ()).collect(folder)
    assert not list(folder.iterdir())


def test_git_sees_the_project_itself(root):
    subprocess.run(["git", "init", "--quiet", root], check=True)
    place = Project(root, ()).mirror(root / "runs/20260101-000000-sweep/trial-0", [])
    assert subprocess.check_output(["git", "rev-parse", "--show-toplevel"], cwd=place, text=True) == f"{root}\n"


def test_only_code_changes_the_digest(root):
    digest = Project(root, ()).code_digest()
    write(root, {"out/notes.txt": "new", "runs/20260101-000000-a/config.yaml": ""})
    assert Project(root, ()).code_digest() == digest
    write(root, {"out/helper.py": ""})
    assert Project(root, ()).code_digest() != digest


def log(folder, records):
    write(
        folder,
        {"metrics.jsonl": "".join(json.dumps({"step": at, **record}) + "\n" for at, record in enumerate(records))},
    )


def test_a_trials_value():
    log("a", [{"loss": step, **({"val": -step} if step % 20 == 0 else {})} for step in range(100)])
    assert [results.read(Path("a"), name).value for name in ("loss", "val", "other")] == [97, -80, None]
    log("b", [{"loss": 1, "val": 1}, {"loss": None}])
    assert math.isnan(results.read(Path("b"), "loss").value) and math.isnan(results.read(Path("b"), "val").value)
    log("c/work/out", [{"loss": 3}, {"loss": 2}])
    Path("c/work/previous").symlink_to(Path("a").absolute())
    assert results.read(Path("c"), "loss") == results.Reading(Path("c/work/out"), False, 2, 2, ["loss"])


def test_the_model_is_what_the_script_saved():
    log("t", [{}])
    write("t/checkpoints/step-00000004", {"manifest.json": "", "model-00000.safetensors": "large"})
    assert results.find_model(Path("t")) == Path("t/checkpoints/step-00000004")
    write("t/work", {"model.pt": "w", "optimizer.pt": "larger", "tokens.bin": "larger", "cache.pt": "larger"})
    assert results.find_model(Path("t")) == Path("t/work/model.pt")
    write("t/work/adapter", {"adapter_config.json": "", "adapter_model.safetensors": "ww"})
    assert results.find_model(Path("t")) == Path("t/work/adapter")


@pytest.mark.parametrize(
    ("mask", "ranks", "expected"),
    [(None, 1, "0 1 2 3 4"), (None, 2, "0,1 2,3"), ("GPU-d,GPU-b", 1, "GPU-d GPU-b"), ("4,1", 3, "4,1"), ("", 1, "")],
)
def test_the_gpus_are_divided(mask, ranks, expected, monkeypatch):
    monkeypatch.delenv("TORCH_DEVICE")
    program("nvidia-smi", "\n".join(f"echo 'GPU {at}: T (UUID: GPU-{name})'" for at, name in enumerate("abcde")))
    env = {name: value for name, value in with_programs(CUDA_VISIBLE_DEVICES=mask).items() if value is not None}
    assert [own["CUDA_VISIBLE_DEVICES"] for own in local._divide_gpus(env, ranks)] == expected.split()
