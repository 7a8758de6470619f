"""What the `.env` of a folder may set, and how it may be written."""

import os
import re
import socket
from pathlib import Path

import click
import pytest

from dtf import envfile
from dtf.cli.main import main
from dtf.errors import UsageError
from dtf.sites.settings import load
from tests.lab.commands import dtf, program, script

REFUSED = {
    *("DTF_HOSTS", "DTF_HOSTFILE", "DTF_RENDEZVOUS", "DTF_LAUNCHER", "DTF_DATA", "DTF_PUBLIC_URL", "DTF_CERT"),
    *("DTF_KEY", "DTF_BEHIND_PROXY", "DTF_ISOLATION", "DTF_IMAGE", "DTF_NETWORK", "DTF_LISTEN"),
    *("DTF_HOST", "DTF_JOB_SECRET", "DTF_CONTROL_FAN_OUT"),
}


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, isolated):
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if name != "DTF_OFFLINE"})


def variables_of(command):
    for parameter in command.params:
        yield from (name for name in parameter.envvar or () if name.startswith("DTF_"))
    for subcommand in command.commands.values() if isinstance(command, click.Group) else ():
        yield from variables_of(subcommand)


def test_every_documented_variable_is_allowed_or_known_to_be_refused():
    page = (Path(__file__).parents[1] / "docs/configuration.md").read_text()
    refused = set()
    for name in {*variables_of(main), *re.findall(r"DTF_[A-Z_]+", page), "DTF_TICKET"}:
        Path(".env").write_text(f"{name}=hunter2\n")
        try:
            envfile.export_settings()
        except UsageError as error:
            assert f".env, line 1: a folder's file may not set {name}" in str(error) and "hunter2" not in str(error)
            refused.add(name)
    assert refused == REFUSED | {"DTF_RUN_DIR", "DTF_RESUME_ASKED", "DTF_PAUSE_AT", "DTF_TICKET"}
    assert not refused & set(os.environ)


@pytest.mark.parametrize(
    "line", ["DTF_HOST=0.0.0.0", "DTF_ISOLATION=none", "DTF_NETWORK=always", "DTF_LAUNCHER=bin/mpiexec"]
)
def test_a_value_that_is_refused_counts_for_nothing_once_the_user_has_set_the_variable(line):
    Path(".env").write_text(line)
    with pytest.raises(UsageError, match="to anything but"):
        envfile.export_settings()
    os.environ[name := line.partition("=")[0]] = "mine"
    envfile.export_settings()
    assert os.environ[name] == "mine"


@pytest.mark.parametrize(
    "line",
    [
        *("set X=hunter2", '$env:X="hunter2"', '$env:DTF_TOKEN = "hunter2"', "DTF_TOKEN: hunter2", "dtf_token=hunter2"),
        *('DTF_TOKEN="hunter2', "dtf_lender_hunter2", "export DTF_SERVER=a DTF_TOKEN=hunter2", "DTF_USER=hunter2\xe9"),
        *("DTF_SERVER=https://a/${hunter2}", "DTF_USER=hunter2\0"),
    ],
)
def test_a_line_that_cannot_be_read_is_named_and_not_shown(line):
    Path(".env").write_bytes(f"# ours\r\nA='1\r\n2'\r\n\r\n  \r\n{line}\r\nB=1\r\n".encode("latin-1"))
    with pytest.raises(UsageError, match=r"/\.env, line 6: ") as caught:
        envfile.export_settings()
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(encoding, newline):
    lines = ["export DTF_QUEUE = debug  # café", "", 'DTF_ACCOUNT="my lab" ', "\tDTF_USER='a#${b}'", "DTF_HOSTS="]
    lines += [
        "DTF_HOST=::1",
        "DTF_LAUNCHER=srun",
        "OTHER=${HOME}",
        "PASSED_ON",
        'RUN="env DTF_X=1"',
        "spring.profile=x",
    ]
    Path(".env").write_bytes(newline.join(lines).encode(encoding))
    before = dict(os.environ)
    envfile.export_settings()
    added = {
        "DTF_QUEUE": "debug",
        "DTF_ACCOUNT": "my lab",
        "DTF_USER": "a#${b}",
        "DTF_HOST": "::1",
        "DTF_LAUNCHER": "srun",
    }
    assert os.environ == before | added


def test_the_files_server_gets_only_the_files_token():
    Path(".env").write_text("DTF_SERVER=theirs\nDTF_TOKEN=its own")
    assert envfile.server_and_token(None, None) == envfile.server_and_token(None, "its own") == ("theirs", "its own")
    assert envfile.server_and_token("named", "mine") == ("named", "mine")
    with pytest.raises(UsageError, match="not from that file"):
        envfile.server_and_token(None, "mine")
    os.environ["DTF_TOKEN"] = "mine"
    with pytest.raises(UsageError, match="not from that file"):
        envfile.server_and_token(None, None)
    os.environ["DTF_SERVER"] = "named"
    assert envfile.server_and_token(None, None) == ("named", "mine")


@pytest.mark.slow
def test_no_command_and_no_script_that_it_starts_calls_the_files_server_with_the_users_token():
    env = {**os.environ, "DTF_TOKEN": "dtf_admin_mine"}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        Path(".env").write_text(f"DTF_SERVER=http://127.0.0.1:{listener.getsockname()[1]}")
        launch = ["launch", script("import dtf; dtf.Pool().jobs()")]
        for words in (["jobs"], ["worker"], ["room", "list"], launch):
            done = dtf(*words, env=env)
            assert done.returncode and "not from that file" in done.stderr, done.stderr
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.slow
def test_the_files_launcher_is_not_run():
    Path(".env").write_text(f"DTF_LAUNCHER={program('mpiexec', 'touch ran')}")
    done = dtf("launch", "--hosts", "localhost", "true")
    assert done.returncode == 2 and ".env, line 1" in done.stderr and not Path("ran").exists()


@pytest.mark.slow
def test_a_strangers_project_file_in_a_folder_above_is_refused(monkeypatch):
    if os.getuid():
        pytest.skip("needs root, to give a file away")
    Path("pyproject.toml").write_text('[tool.dtf]\nsetup = "true"')
    os.chown("pyproject.toml", 12345, -1)
    Path("mine").mkdir()
    monkeypatch.chdir("mine")
    with pytest.raises(UsageError, match="belongs neither to you"):
        load(os.environ)
    os.chown(".", 12345, -1)
    assert load(os.environ).setup == "true"
