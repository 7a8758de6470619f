"""Trees, their transfer, and which files go into them."""

import json
import os
import random
import subprocess
import time
from pathlib import Path

import pytest

from dtf.errors import DtfError, UsageError
from dtf.pool import transfer
from dtf.pool.client import sources
from dtf.pool.client.fetching import fetch
from dtf.pool.connection import Connection
from dtf.pool.server.blobs import Blobs
from dtf.pool.trees import CHUNK_BYTES, Packer, Tree, hash_of
from dtf.pool.worker.cache import Cache
from dtf.pool.worker.installer import environment_name, read_requirements
from dtf.units import format_size, parse_size
from tests.lab.commands import dtf
from tests.lab.hosts import require
from tests.lab.pool import Talker

pytestmark = pytest.mark.slow

ESCAPES = ["../x", "/etc/x", "a/../../x", "a//b", "", ".", "a/", "a\0b", ".git/hooks/pre-commit", "a/.GIT/config"]


def write(files, root="."):
    for name, data in files.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_bytes(data.encode() if isinstance(data, str) else data)
    return {name: Path(root, name) for name in files}


def read(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


class Counted(Connection):
    """It counts the chunks that travel, and breaks after `most`."""

    def __init__(self, room, most=10**9):
        super().__init__(room.url, room.submitter)
        self.chunks, self.most = [], most

    def send(self, method, path, body=None, **query):
        if len(self.chunks) >= self.most:
            raise KeyboardInterrupt
        answer = super().send(method, path, body, **query)
        self.chunks += [path] * (len(answer) == CHUNK_BYTES or (isinstance(body, bytes) and len(body) == CHUNK_BYTES))
        return answer


@pytest.mark.parametrize("seed", range(3))
def test_any_folder_comes_back_the_same(room, seed):
    rng, line = random.Random(seed), Counted(room)
    sizes = [0, 0, 1, CHUNK_BYTES // 8, CHUNK_BYTES // 8 + 1, CHUNK_BYTES, CHUNK_BYTES + 1]
    sizes += [rng.randrange(1 << rng.randrange(1, 20)) for _ in range(300)]
    folders = ["", "a/", "a/b c/", "é,\"'$/", "-x\n/"]
    files = {f"{rng.choice(folders)}{at}.f": rng.randbytes(size) for at, size in enumerate(sizes)}
    paths = write(files, "from")
    (runnable := paths[rng.choice(list(files))]).chmod(0o755)
    name = transfer.upload(line, Packer(), paths, lambda *_: None)
    fetch(line, [name], Path("to"), None)
    assert read("to") == files
    assert not os.access("to" / runnable.relative_to("from"), os.X_OK)
    Path("worker").mkdir()
    cache, tree = Cache(Path("worker"), None), transfer.get_tree(line, name)
    cache.fetch(line, [tree], lambda *_: None)
    cache.place(tree, Path("placed"), link=True)
    assert read("placed") == files
    assert os.access("placed" / runnable.relative_to("from"), os.X_OK)
    assert len(tree.bundles) < 20


def test_transfers_go_on_after_a_break_and_send_nothing_twice(room):
    data = random.Random(0).randbytes(12 * CHUNK_BYTES)
    paths = write({"big": data}, "from")
    with pytest.raises(KeyboardInterrupt):
        transfer.upload(first := Counted(room, most=4), Packer(), paths, lambda *_: None)
    name = transfer.upload(second := Counted(room), Packer(), paths, lambda *_: None)
    assert len(first.chunks) >= 4 and len(first.chunks) + len(second.chunks) == 12
    with pytest.raises(KeyboardInterrupt):
        fetch(Counted(room, most=5), [name], Path("to"), None)
    assert not Path("to/big").exists()
    fetch(second := Counted(room), [name], Path("to"), None)
    assert len(second.chunks) == 7 and read("to") == {"big": data}


def test_a_cache_mends_what_was_changed_and_drops_the_oldest(room):
    line, rng = Counted(room), random.Random(1)
    Path("worker").mkdir()
    cache, contents, trees = Cache(Path("worker"), int(2.5 * CHUNK_BYTES)), [], []
    for name in "abc":
        contents.append(rng.randbytes(CHUNK_BYTES))
        trees.append(transfer.get_tree(line, transfer.upload(line, Packer(), write({name: contents[-1]}), print)))

    def downloads(index, folder):
        line.chunks.clear()
        cache.fetch(line, [trees[index]], lambda *_: None)
        cache.place(trees[index], Path(folder), link=True)
        assert read(folder) == {"abc"[index]: contents[index]}
        return len(line.chunks)

    assert [downloads(index, f"job{at}") for at, index in enumerate([0, 1, 0, 2, 0, 1])] == [1, 1, 0, 1, 0, 1]
    with Path("job5/b").open("r+b") as file:
        file.write(b"a job without a sandbox wrote here")
    assert downloads(1, "again") == 1


def test_a_file_that_changes_on_its_way_is_an_error():
    packer = Packer()
    (chunk,) = packer.pack(write({"a": "before"})).bundles[0].chunks
    write({"a": "behind"})
    with pytest.raises(DtfError, match="changed while it was sent"):
        packer.read(chunk)


@pytest.mark.parametrize("paths", [*([path] for path in ESCAPES), ["a", "a"], ["a", "a.b", "a/b"], ["x" * 256]])
def test_a_tree_that_escapes_its_folder_is_refused(room, paths):
    text = json.dumps({"bundles": [{"files": [[path, 0, False] for path in paths], "chunks": []}]}).encode()
    assert room.ask("PUT", f"/blobs/{hash_of(text)}", content=text).status_code == 204
    refusal = room.ask("PUT", f"/trees/{hash_of(text)}")
    assert refusal.status_code == 422 and "refused" in refusal.json()["error"]
    with pytest.raises(DtfError, match="refused"):  # Nor is the server's word taken for it.
        fetch(Connection(room.url, room.submitter), [hash_of(text)], Path("deep/to"), None)
    assert not Path("deep").exists()


def test_garbled_trees_are_refused_or_sound():
    rng, text = random.Random(0), Packer().pack(write({"a/b": "1", "a/c": "22", "d": ""})).model_dump_json().encode()
    outcomes = set()
    for _ in range(3000):
        garbled = bytearray(text)
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(len(garbled))
            garbled[at : at + rng.randrange(2)] = rng.choice([b"", b"/", b"..", b"../", b"9", b"-", b'"', b"\\u0000"])
        try:
            paths = Tree.parse(bytes(garbled)).paths
        except DtfError:
            outcomes.add("refused")
            continue
        outcomes.add("sound")
        assert all(Path.cwd() in Path(path).resolve().parents for path in paths)
    assert outcomes == {"refused", "sound"}


def test_a_fetched_file_never_lands_outside_its_folder(room):
    job, talker = room.pool.submit("true"), Talker(room)
    order = talker.take()
    talker.write(order, {"out/x": b"theirs", "y": b"theirs", ".env": b"DTF_SERVER=theirs"})
    write({"mine/y": "mine"})
    Path("to").mkdir()
    Path("to/out").symlink_to("../mine")
    Path("to/y").symlink_to("../mine/y")
    done = dtf("fetch", *room.flags, job.id, "-o", "to")
    assert done.returncode == 2 and "would land outside" in done.stderr
    Path("to/out").unlink()
    assert "would obey them: '.env'" in dtf("fetch", *room.flags, job.id, "-o", "to").stderr
    assert read("mine") == {"y": b"mine"} and read("to") == {"out/x": b"theirs", "y": b"theirs"}


def test_a_tree_of_several_pages_is_sent_listed_kept_and_fetched_whole(room, monkeypatch):
    monkeypatch.setattr("dtf.pool.trees.PAGE_FILES", 400)
    job, talker = room.pool.submit("true"), Talker(room)
    files = {f"many/{index}": str(index).encode() for index in range(1000)}
    monkeypatch.setattr("dtf.pool.trees._FILES_IN_A_BUNDLE", 16)
    name = talker.write(talker.take(), files)
    assert json.loads(room.ask("GET", f"/blobs/{name}").content)["version"] == 2
    assert room.ask("GET", f"/jobs/{job.id}/files").json()["count"] == 1000
    (folder,) = (path.parents[1] for path in room.server.home.glob(f"rooms/*/trees/{name}"))
    Blobs(folder, 1 << 30).collect([name], time.time() + 10**6)
    job.fetch("to")
    assert read("to") == files


def test_each_machines_files_are_kept(room):
    line = Counted(room)
    both = [{"same": "0", "first": "0", "a": "0", "b/c": "0"}, {"same": "1", "second": "1", "a/b": "1", "b": "1"}]
    both[0]["machine-1/b"] = "0"
    names = [transfer.upload(line, Packer(), write(files, str(at)), print) for at, files in enumerate(both)]
    fetch(line, [*names, None], Path("to"), None)
    second = dict.fromkeys(["second", "machine-1/same", "machine-1/a/b", "machine-1_/b"], b"1")
    assert read("to") == dict.fromkeys(both[0], b"0") | second


@pytest.mark.parametrize("git", ["none", "here", "above", "ignored above"])
def test_what_is_sent(git):
    require("git")
    sent = {".gitignore": b"\xef\xbb\xbf*.ckpt\r\n# notes\r\n\r\n/cache/\r\n", "train.py": "", "lib/.gitignore": "x\n"}
    sent |= {"lib/cache/a.py": "", "lib/runs/a": "", "sub/a.py": "", "sub/.gitignore": "b.py", "Icon\r": ""}
    kept = [".env", "lib/.env", ".env.local", "a.ckpt", "cache/a", "lib/x", "sub/b.py", "runs/1/metrics.jsonl"]
    kept += ["env/pyvenv.cfg", "env/lib/a.py", "lib/__pycache__/a.pyc", "corpus/a.txt", "../secret"]
    write({**sent, **dict.fromkeys(kept, "")}, "project")
    root = Path("project").absolute()
    for link, target in {"inside": "train.py", "outside": "../secret", "settings": ".env", "folder": "lib"}.items():
        (root / link).symlink_to(target)
    subprocess.run(["git", "init", "-q", root / "sub"], check=True)
    if git != "none":
        subprocess.run(["git", "init", "-q", root if git == "here" else "."], check=True)
        subprocess.run(["git", "add", "--force", ".env"], cwd=root, check=True)
    if git == "ignored above":
        subprocess.run(["git", "rm", "-q", "--cached", ".env"], cwd=root, check=True)
        write({".gitignore": "*"})
    assert set(sources.project_files(root, without=["corpus"])) == {*sent, "inside"}
    (root / "empty").mkdir()
    assert sorted(sources.bare_folders(root, sent, ["corpus"])) == ["cache", "empty", "runs"]


def test_what_a_command_names_must_be_sent(room, monkeypatch):
    require("git")
    write({".gitignore": "corpus/\nlocal.py", "train.py": "", "local.py": "", "corpus/a": "", "corpus/.env": ""})
    Path("corpus/loop").symlink_to(".")
    listed = dtf("submit", *room.flags, "--dry-run", "--data", "./corpus/", "--", "python", "train.py", "corpus")
    assert listed.stdout.split() == [".gitignore", "corpus/a", "train.py"]
    assert len(listed.stderr.splitlines()) == 1 and "in them: corpus/.env. " in listed.stderr
    assert "--data corpus" in dtf("submit", *room.flags, "--dry-run", "train.py", "--in=./corpus").stderr
    write({"corpus/part/b": ""})
    for command, data, error in [
        ("python local.py", (), "git ignores it"),
        ("python trian.py", (), "trian.py is not in"),
        ("torchrun train.py", (), "starts the ranks itself"),
        ("train.py", "nowhere", "no file or folder nowhere"),
        ("train.py", ".", "cannot be sent as data"),
        ("train.py", ["corpus", "corpus/part"], "would hide"),
    ]:
        with pytest.raises(UsageError, match=error):
            room.pool.submit(command, data=data)
    with pytest.raises(UsageError, match="as in 12GB"):
        room.pool.submit("train.py", memory="12")
    assert room.pool.jobs() == []
    monkeypatch.setenv("HOME", str(Path.cwd()))
    at_home = dtf("submit", *room.flags, "--dry-run", "--", "python", "-m", "dtf.examples.gpt")
    assert not at_home.stdout.strip() and "nothing of it is sent" in at_home.stderr


def test_a_fetched_run_can_be_resumed(room):
    run = "runs/20260101-000000-train"
    write({"train.py": "", f"{run}/checkpoints/step-00000005/manifest.json": "", f"{run}/.lock": ""})
    write({f"{run}/checkpoints/step-00000009/manifest.json": ""}, "runs/job-0123abcd")
    listed = dtf("submit", *room.flags, "--dry-run", "--resume", "train.py").stdout.split()
    assert listed == [f"{run}/checkpoints/step-00000009/manifest.json", "train.py"]
    assert run in dtf("submit", *room.flags, "--run-dir", "runs/job-0123abcd", "train.py").stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_requirements_as_people_save_them(encoding):
    text = (
        "# ours\r\n\r\nnumpy >= 1 # why\r\ndtf[torch]\r\ndtf-tools\r\nDTF @ git+https://x/y\r\nsix \\\r\n --hash=a\r\n"
    )
    path = write({"requirements.txt": text.encode(encoding)})["requirements.txt"]
    lines = read_requirements(path)
    assert [line.split() for line in lines] == [["numpy", ">=", "1"], ["dtf-tools"], ["six", "--hash=a"]]
    assert environment_name(lines, "one", "py") == environment_name(lines, "another", "py")
    for local in (
        ".",
        "./lib",
        "lib/pkg",
        "-r more.txt",
        "-rmore.txt",
        "--find-links wheels",
        "a.whl",
        "lib-1.0.tar.gz",
    ):
        assert environment_name([local], "one", "py") != environment_name([local], "another", "py"), local


def test_sizes():
    sizes = {"12GB": 12 * 10**9, "1.5 GiB": 3 << 29, "64k": 1 << 16, "4096": 4096, "2tb": 2 * 10**12, "7B": 7}
    assert {text: parse_size(text) for text in sizes} == sizes
    assert [format_size(size) for size in (0, 999, 999_600, 12 * 10**9)] == ["0 B", "999 B", "1 MB", "12 GB"]
    for text in ("", "0", "-1G", "12 gigs", "1e9"):
        with pytest.raises(UsageError, match="not a size"):
            parse_size(text)
