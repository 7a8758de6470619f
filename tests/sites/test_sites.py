import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import dtf.sites
from dtf.errors import UsageError
from dtf.sites.settings import load, user_file
from tests.lab import commands
from tests.lab.hosts import hosts

FOLDER = Path(dtf.sites.__file__).parent
NAMES = {
    "polaris-login-01": "polaris",
    "x3004c0s1b0n0.hsn.cm.polaris.alcf.anl.gov": "polaris",
    "aurora-uan-0009": "aurora",
    "login01.frontier.olcf.ornl.gov": "frontier",
    "frontier05084": "frontier",
    "login07.chn.perlmutter.nersc.gov": "perlmutter",
    "login01": None,
    "aurora": None,
}


@pytest.fixture
def named(monkeypatch):
    def name(text):
        monkeypatch.setattr(socket, "gethostname", lambda: text.partition(".")[0])
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [(0, 0, 0, text)])

    name("laptop")
    return name


def test_sites_are_recognised(named):
    for name, site in NAMES.items():
        named(name)
        assert load(os.environ).site == site
    assert load({**os.environ, "PBS_JOBID": "5.aurora-pbs-0001.hostmgmt"}).mpi
    named("polaris-login-02")
    assert load({**os.environ, "DTF_SITE": "none"}).directives == []


@pytest.mark.parametrize(
    ("site", "flags", "wanted"),
    [
        ("polaris", [], ["#PBS -l select=2\n", "-l filesystems=home:eagle", "-q debug", "conda activate base"]),
        ("aurora", [], ["#PBS -l walltime=01:00:00", "flare", "module load frameworks"]),
        ("frontier", ["-q", "debug"], ["--qos=debug", "module load rccl-net-plugin"]),
        ("frontier", ["-q", "extended"], ["--partition=extended"]),
        ("perlmutter", ["-q", "regular"], ["--qos=regular", "--constraint=gpu", "--gpus-per-node=4", "load pytorch"]),
    ],
)
def test_profiles(site, flags, wanted):
    text = commands.dtf("submit", "--dry-run", "--site", site, "-N", 2, *flags, "true").stdout
    assert all(piece in text for piece in wanted) and not ("--qos" in text and "--partition" in text)
    subprocess.run(["bash", "-n"], input=text, text=True, check=True)


def test_layers(named):
    user_file(os.environ).parent.mkdir(parents=True)
    user_file(os.environ).write_bytes(
        b"\xef\xbb\xbfaccount = 123\r\ntime = 02:00:00\r\nmodules = 'a'\r\n[sites.polaris]\r\ndirectives = ['-l x']\r\n"
        b"[sites.lab]\r\nhosts = 'login-09$'\r\nqueue = 'ours'\r\n"
    )
    Path("pyproject.toml").write_text("[tool.dtf]\naccount = 'project'\nmodules = ['b']\nsetup = 'echo hi'\n")
    Path("deep").mkdir()
    os.chdir("deep")
    named("polaris-login-01")
    settings = load(os.environ, {"queue": "prod", "time": None, "modules": ("c",)})
    assert (settings.account, settings.time, settings.queue) == ("project", "02:00:00", "prod")
    assert (settings.modules, settings.directives) == (["a", "b", "c"], ["-l x"])
    assert settings.setup.startswith("module use") and settings.setup.endswith("\necho hi")
    named("polaris-login-09")
    assert load(os.environ).queue == "ours"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("acount = 'a'", "Did you mean account?"),
        ("partition = 'a'", "Did you mean queue?"),
        ("gpus = '4'", "must be a whole number"),
        ("sites = 3", "each site is a table"),
        ("sites.a.hosts = '('", "regular expression"),
        ("queue = debug", "line 2"),
    ],
)
def test_mistakes(named, text, message):
    Path("pyproject.toml").write_text(f"[tool.dtf]\n{text}\n")
    with pytest.raises(UsageError, match="pyproject.toml") as caught:  # noqa: RUF043
        load(os.environ)
    assert message in str(caught.value)


@pytest.mark.slow
def test_the_script_knows_the_same_sites():
    spy = 'module() { echo "module $*"; }; conda() { :; }; python3() { false; }; hostname "$1"; . "$2"'
    with hosts("alpha") as (host,):
        for name, site in NAMES.items():
            done = host.run("bash", "-c", spy, "bash", name, FOLDER / "activate.sh")
            assert (f"{site}.toml" if site else "no profile") in done.stderr and ("module load" in done.stdout) == bool(
                site
            )
            assert done.returncode == 1 and "3.10 or later" in done.stderr


@pytest.mark.slow
def test_the_script_makes_an_environment_on_top_of_the_sites_torch():
    Path("modules").mkdir()
    Path("modules/pytorch").write_text(f"#%Module\nprepend-path PATH {Path(sys.executable).parent}\n")
    Path("site.toml").write_bytes(b"setup = '''\r\nmodule use modules\r\nmodule load pytorch\r\n'''\r\n")
    # A copy that is in no checkout, so that it installs nothing from the network.
    Path("activate.sh").write_text((FOLDER / "activate.sh").read_text())
    if not Path("/usr/share/modules/init/bash").exists():
        pytest.skip("needs environment-modules")
    show = "import sys, importlib.util as u; print(sys.prefix, u.find_spec('torch').origin)"
    shell = f'. /usr/share/modules/init/bash; . ./activate.sh "my env" && python -c "{show}"'
    for _ in range(2):
        done = subprocess.run(
            ["bash", "-c", shell],
            env={"PATH": "/usr/bin:/bin", "DTF_SITE": "site.toml"},
            capture_output=True,
            text=True,
        )
        assert done.stdout.startswith(f"{Path.cwd()}/my env {sys.prefix}/"), done.stderr
    assert subprocess.run(["bash", "activate.sh"], capture_output=True).returncode == 2
