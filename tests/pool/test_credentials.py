"""Keys and logins stay on the submitter's machine, and a job's limits are checked before its upload."""

import json
import os
from pathlib import Path

import pytest

from dtf.errors import UsageError
from dtf.pool import transfer
from dtf.pool.client.credentials import holds_credentials
from dtf.pool.client.sources import all_data
from tests.lab.commands import dtf
from tests.lab.pool import PATIENT, Talker, server
from tests.pool.test_files import write

# Put together here, so that no scanner takes this file for a leak.
HEADER = "-----BEGIN OPENSSH PRIVATE " + "KEY-----"
KEY = f"{HEADER}\n{'b3Bl' * 16}\n"
TOKEN = "hf_" + "aB" * 17
CERTIFICATE = "# Issuer: us\n-----BEGIN CERTIFICATE-----\nabc\n-----END CERTIFICATE-----\n"
NAMES = """
    id_rsa keys/id_ed25519 tls/server.pem prod.env .env.local .envrc .netrc .npmrc .pypirc .git-credentials
    .aws/credentials .ssh/config .kube/config .docker/config.json .cache/huggingface/token hf_token.txt .wandb_key
    kaggle.json .streamlit/secrets.toml credentials.json .config/gcloud/credentials.db
    .env-prod .env_local .env~ .envrc.local env.local prod.env.bak .git-credentials.bak git-credentials .netrc.bak netrc
"""
SECRETS = dict.fromkeys(NAMES.split(), "x") | {
    "deploy": KEY,
    "site.KEY": "0a" * 16,
    "raw.key": bytes(range(200, 232)),
    "both.pem": CERTIFICATE + KEY,
    "pip.conf": "[global]\nindex-url = https://user:password@example.org/simple",
    "clone.sh": f"git clone https://me:{'a1' * 12}@example.org/a",
    "setup.sh": f"export DTF_JOB_SECRET={'a1' * 16}",
    "openai.py": f"KEY = 'sk-proj-{'aB3' * 16}'",
    "anthropic.py": f"KEY = 'sk-ant-api03-{'aB3' * 30}'",
    "large.ipynb": json.dumps({"outputs": "x" * 70_000, "source": f"login('{TOKEN}')"}),
    "short": f"{HEADER}\nabc\n",
    "bundle.crt": f"-----BEGIN CERTIFICATE-----\nabc\n-----END CERTIFICATE-----\n{KEY}",
    "windows.txt": KEY.encode("utf-16"),
    "binary": bytes.fromhex("308204bd020100300d06092a864886f70d"),
    "project-1234.json": json.dumps({"type": "service_account", "private_key": "x"}),
    "nested.json": json.dumps({"key": KEY}),
    "hub.py": f"TOKEN = '{TOKEN}'",
    "login.sh": f"export WANDB_API_KEY={'0a' * 20}",
    "invitation.txt": f"dtf_submitter_{'a' * 32}",
}
SOURCE = "env.py credentials.py lib/secrets.py tokenizer.json tokens.txt config.json id_rsa.pub env/config keys.csv"
ORDINARY = dict.fromkeys(SOURCE.split(), "x") | {
    "pem.py": f'if text.startswith(\'{HEADER}\'):\n    info = {{"type": "service_account", "private_key": text}}',
    "README.md": f"export HF_TOKEN=hf_{'x' * 34} WANDB_API_KEY=...\ncommit {'0a' * 20}",
    "model.py": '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(f"https://{user}:{password}@host")',
    "INSTALL.md": f"https://user:password@host DTF_JOB_SECRET=$(openssl rand -hex 16) sk-ant-api03-{'X' * 40}",
    "ci/pip.conf": "index-url = https://me:${PASSWORD}@example.org",
    "words.key": "neural networks",
    "ca.pem": CERTIFICATE * 2,
    "corpus.jsonl": json.dumps({"text": KEY}) + "\n{}" * 50_000,
}


def test_credentials_are_told_from_ordinary_files():
    files = write(SECRETS | ORDINARY)
    assert {name for name, path in files.items() if holds_credentials(path)} == {*SECRETS}


def test_a_named_file_is_merged_into_its_data_folder():
    write({"corpus/a.txt": "x", "corpus/keys/1.key": KEY, "corpus/keys/2.key": KEY})
    ((path, _, files),) = all_data(["corpus/keys/1.key", "corpus"], Path.cwd())
    assert (path, {*files}) == ("corpus", {"corpus/a.txt", "corpus/keys/1.key"})


def received(room):
    """The paths that a lender gets of the next job."""
    work = (talker := Talker(room)).take().work
    trees = [work.code, *(data.tree for data in work.data)]
    return {path for tree in trees for path in transfer.get_tree(talker.connection, tree).paths}


@pytest.mark.slow
def test_credentials_are_left_out_and_listed_unless_they_are_named(room, monkeypatch):
    for folder in ("project", "corpus"):
        write(SECRETS | ORDINARY, folder)
        Path(folder, "settings").symlink_to(".aws/credentials")
    write({"other/.git/config": "x", "other/.git/annex/objects/a": "x"})
    Path("corpus/remote").symlink_to("../other/.git/config")
    Path("corpus/annexed").symlink_to("../other/.git/annex/objects/a")
    monkeypatch.chdir("project")
    named = ["--data", "../corpus", "--data", ".netrc", "--data", "../corpus/tls/server.pem"]
    done = dtf("submit", *room.flags, *named, "--", "python", "env.py")
    assert done.returncode == 0, done.stderr
    assert received(room) == {
        *ORDINARY,
        ".netrc",
        *(f"corpus/{name}" for name in [*ORDINARY, "annexed", "tls/server.pem"]),
    }
    listed = {word.rstrip(",.") for word in done.stderr.split()}
    assert listed >= {*SECRETS, "settings"} - {".netrc"}
    assert {f"../corpus/{name}" for name in [*SECRETS, "remote"]} - listed == {"../corpus/tls/server.pem"}
    with pytest.raises(UsageError, match="holds a key"):
        room.pool.submit("python hub.py")


@pytest.mark.slow
def test_a_function_and_a_resumed_run_take_no_credentials_along(room):
    run = {"runs/a/checkpoints/step-00000001/manifest.json": "", "runs/a/id_rsa": ""}
    write({"env.py": "", "hub.py": SECRETS["hub.py"], "requirements.txt": f"# {TOKEN}", **run})
    job = room.pool.submit(eval("lambda: 1", {"__name__": "__main__"}), run_dir="runs/a", data="requirements.txt")
    paths = received(room)
    assert {"env.py", "requirements.txt", next(iter(run))} <= paths and not paths & {"hub.py", "runs/a/id_rsa"}
    assert job.status().state == "running"


@pytest.mark.slow
def test_every_limit_is_checked_before_anything_is_uploaded(monkeypatch):
    long = ("d" * 200 + "/") * 6 + "far"
    write({"project/train.py": "x", long: "x", "large": bytes(200_000), **{f"data/{at}": "x" for at in range(17)}})
    monkeypatch.chdir("project")
    with server(*PATIENT, "--room-quota", "100kB") as made:
        room = made.room()
        for arguments, error in [
            ({"name": "n" * 101}, "at most 100 characters.*-J"),
            ({"name": "two\nlines"}, "no control character"),
            ({"data": [f"../data/{at}" for at in range(17)]}, "at most 16 --data"),
            ({"data": f"../{long}"}, "longer than 1,024 bytes"),
            ({"data": "../large"}, "more than the room's 100 kB"),
            ({"env": {f"V{at}": "x" * 100_000 for at in range(11)}}, "may take 1 MiB"),
        ]:
            with pytest.raises(UsageError, match=error):
                room.pool.submit("train.py", **arguments)
        done = dtf("submit", *room.flags, "--dry-run", "train.py", env={**os.environ, "DTF_USER": "u" * 101})
        assert done.returncode == 2 and "DTF_USER" in done.stderr
        assert not list(made.home.glob("rooms/*/blobs/*/*"))
        room.pool.submit("train.py")
        assert room.ask("GET", "/me").json()["jobs_left"] == 999
