import os
import pickle
import random
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from dtf.pool.trees import check_path
from dtf.pool.worker import outbox as module
from dtf.pool.worker.outbox import Outbox


def put(name, text="", age_s=10):
    path = Path("job", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    os.utime(path, (time.time() - age_s,) * 2)


def checkpoint(step, whole=True):
    for name in ["model.safetensors", *["manifest.json"] * whole]:
        put(f"run/checkpoints/step-{step:08}/{name}", str(step), age_s=0)


def seen(outbox):
    return {name: path.read_text() for name, path in outbox.files.items()}


@pytest.fixture
def outbox():
    put("train.py", "code")
    put("earlier.pt", "restored")
    put("corpus/a", "data")
    return Outbox(Path("job").absolute(), Path("outbox"), data={"corpus"}, restored={"earlier.pt"})


def test_it_holds_what_the_job_wrote_and_the_newest_whole_checkpoint(outbox):
    put("run/metrics.jsonl", "1", age_s=0)
    assert not outbox.refresh()  # Logs alone are not worth an upload.
    for step, whole in ((9, True), (10, True), (11, False)):
        checkpoint(step, whole)
    put("run/.lock")
    put("corpus/b")
    assert outbox.refresh()
    last = {f"run/checkpoints/step-00000010/{name}": "10" for name in ("model.safetensors", "manifest.json")}
    assert seen(outbox) == {**last, "run/metrics.jsonl": "1", "earlier.pt": "restored"}
    shutil.rmtree("job/run/checkpoints/step-00000010")  # While it is being uploaded.
    assert last.items() <= seen(outbox).items()
    outbox.note_upload()
    put("train.py", "changed")
    outbox.finish(cut_at=None, every_checkpoint=True)
    assert {name.split("/")[2] for name in outbox.files if "step" in name} == {"step-00000009", "step-00000011"}
    assert seen(outbox)["train.py"] == "changed"


def test_a_half_written_file_never_takes_the_place_of_a_whole_one(outbox):
    put("last.pt", "whole")
    put("theirs-1/weights", "one")
    assert outbox.refresh()
    outbox.note_upload()
    before = seen(outbox)
    put("last.pt", "ha", age_s=0)
    put("earlier.pt", "ha", age_s=0)
    put("theirs-2/weights", "two")
    put("theirs-2/optimizer", "t", age_s=0)
    shutil.rmtree("job/theirs-1")
    put("other", "news")
    assert outbox.refresh() and seen(outbox) == {**before, "other": "news"}
    for name in ("last.pt", "earlier.pt", "theirs-2/optimizer"):
        put(name, "two")
    assert outbox.refresh()
    assert set(seen(outbox).values()) == {"two", "news"} and len(outbox.files) == 5


def test_a_file_that_never_rests_holds_up_no_other(outbox, monkeypatch):
    put("out/model.pt", "whole")
    put("out/progress", age_s=0)
    put("checkpoints/step-00000001/own.pt", "not dtf's")
    put("try-1/model.pt", "whole")
    put("try-1/progress", age_s=0)
    Path("job/earlier.pt").unlink()
    assert outbox.refresh() and {*outbox.files} == {"out/model.pt", "checkpoints/step-00000001/own.pt", "earlier.pt"}
    monkeypatch.setattr(module, "_RESTLESS_S", 0)
    assert outbox.refresh() and {*outbox.files} == {
        "out/model.pt",
        "checkpoints/step-00000001/own.pt",
        "try-1/model.pt",
    }
    assert not outbox.has_progress  # It may write all that at every start.
    checkpoint(1)
    assert outbox.refresh() and outbox.has_progress


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors", "a.npz", "a.pickle"])
def test_a_job_that_is_cut_short_keeps_its_last_whole_file(outbox, name):
    def save(value, share=1):
        state, path = {"w": torch.full((1000,), value)}, Path("job", name)
        writers = {
            "pt": torch.save,
            "safetensors": safetensors.torch.save_file,
            "npz": lambda arrays, to: np.savez(to, **arrays),
        }
        writers.get(path.suffix[1:], lambda arrays, to: to.write_bytes(pickle.dumps(arrays)))(state, path)
        os.truncate(path, int(path.stat().st_size * share))
        return path.read_bytes()

    first = save(1.0)
    assert outbox.refresh() == (name != "a.pickle")  # The others' formats show that they are whole.
    os.utime(f"job/{name}", (time.time() - 5,) * 2)
    assert outbox.refresh()
    for share in (0, 0.5):
        save(2.0, share)
        outbox.finish(cut_at=time.time(), every_checkpoint=False)
        assert outbox.files[name].read_bytes() == first and outbox.left_out == [name]
    last = save(3.0)
    outbox.finish(cut_at=time.time(), every_checkpoint=False)
    assert outbox.files[name].read_bytes() == last


def test_links_are_never_followed_even_in_a_race(outbox, monkeypatch):
    monkeypatch.setattr(module, "_SETTLE_S", 0)
    Path("lender").mkdir()
    Path("lender/f").write_text("secret")
    os.mkfifo("job/pipe")
    Path("job/link").symlink_to(Path("lender/f").absolute())
    Path("job/folder").symlink_to(Path("lender").absolute())
    put("real/f", "own")
    put("plain", "own")
    is_over, taken = threading.Event(), set()

    def swap():
        while not is_over.is_set():
            for own, link in (("real", "folder"), ("plain", "link")):
                for old, new in ((own, "aside"), (link, own), ("aside", link)):
                    Path("job", old).rename(Path("job", new))

    (swapper := threading.Thread(target=swap)).start()
    try:
        for at in range(1500):
            outbox.refresh() if at % 2 else outbox.finish(cut_at=time.time(), every_checkpoint=True)
            taken |= set(seen(outbox).values())
    finally:
        is_over.set()
        swapper.join()
    assert taken == {"own", "restored"}
    outbox.finish(cut_at=None, every_checkpoint=True)
    assert len(outbox.left_out) == 3


def test_whatever_is_sent_of_a_run_that_saves_all_the_time_is_whole(outbox):
    is_over, rng, sent = threading.Event(), random.Random(0), 0

    def train():
        step = 0
        while not is_over.wait(rng.random() / 1000):
            checkpoint(step := step + 1)
            if step > 1:
                old = Path(f"job/run/checkpoints/step-{step - 1:08}")
                (old / "manifest.json").unlink()
                shutil.rmtree(old)

    (trainer := threading.Thread(target=train)).start()
    try:
        while sent < 200:
            if outbox.refresh():
                outbox.note_upload()
                sent += 1
                names = [Path(name) for name in outbox.files if "step" in name]
                assert sorted(entry.name for entry in names) == ["manifest.json", "model.safetensors"]
                assert names[0].parent == names[1].parent
    finally:
        is_over.set()
        trainer.join()


def test_files_with_names_that_a_tree_cannot_hold_are_renamed_and_kept(outbox):
    odd = [
        "caf\udce9.txt",
        "caf\udce8.txt",
        "repo/.git/HEAD",
        "\udcff" * 200,
        *(("d" * 200 + "/") * 6 + x for x in "ab"),
    ]
    for index, name in enumerate(odd):
        put(name, str(index))
    put("dtf-renamed/repo/%2Egit/HEAD", "from an earlier attempt")
    outbox.finish(cut_at=None, every_checkpoint=True)
    kept = {check_path(name): text for name, text in seen(outbox).items() if name != "earlier.pt"}
    assert sorted(kept.values()) == [*"012345"] and not outbox.left_out
    assert (kept["dtf-renamed/caf%E9.txt"], kept["dtf-renamed/repo/%2Egit/HEAD"]) == ("0", "2")


def test_links_to_the_jobs_own_files_come_back_as_copies_once_it_has_ended(outbox):
    put("epochs/3.pt", "third")
    links = {"best.pt": "epochs/3.pt", "epochs/inside": "/dtf/job/best.pt", "last": "epochs", "through": "last/3.pt"}
    for name, target in (links | {"loop": "loop", "out": "../outbox", "data": "corpus/a"}).items():
        Path("job", name).symlink_to(target)
    outbox.finish(cut_at=None, every_checkpoint=False)
    assert {*outbox.files} == {"earlier.pt", "epochs/3.pt"}
    outbox.finish(cut_at=None, every_checkpoint=True)
    copies = dict.fromkeys(["epochs/3.pt", "best.pt", "epochs/inside", "through"], "third")
    assert seen(outbox) == {"earlier.pt": "restored", **copies}
    assert sorted(outbox.left_out) == ["data -> corpus/a", "last -> epochs", "loop -> loop", "out -> ../outbox"]
