import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab.commands import dtf, script
from tests.lab.pool import server
from tests.lab.pretrained import distilgpt2
from tests.lab.ranks import alone, on_ranks

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
PRETRAINED = "distilbert/distilgpt2"
SAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}", marks=[pytest.mark.long] * (PRETRAINED in code))
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.slow
@pytest.mark.parametrize("code", SAMPLES)
def test_samples_run(code):
    if "dtf.Pool(" in code or "ZWDX(" in code:
        script("import dtf\nwith dtf.History() as history: history.log(0, loss=1.0)", "train.py")
        with server() as made, (room := made.room()).worker("w", "--cpu-ranks", 2):
            env = {**os.environ, "DTF_SERVER": room.url, "DTF_TOKEN": room.submitter}
            subprocess.run([sys.executable, script(code)], env=env, check=True)
        return
    if "dtf.jax" in code:
        pytest.importorskip("jax")
        assert (done := dtf("launch", "-n", 2, script(code))).returncode == 0, done.stderr
        return
    if PRETRAINED in code:
        code = code.replace(PRETRAINED, distilgpt2()) + "assert after < before - 0.1, (before, after)"
        assert (done := dtf("launch", "-n", 2, script(code), timeout=900)).returncode == 0, done.stderr
        return
    on_ranks(1 if "dtf.spawn" in code else 2, exec, code, {"__name__": "__main__"})


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], (page, anchor)


def test_the_contents_list_every_page_once():
    """The site's menu is made from the same rows."""
    contents = ROOT / "docs/README.md"
    rows = re.findall(r"^\| \[.+?\]\((.+?)\) \|", contents.read_text(), re.MULTILINE)
    listed = [(contents.parent / path).resolve() for path in rows]
    at_root = [ROOT / name for name in ("CHANGELOG.md", "CONTRIBUTING.md", "SECURITY.md")]
    assert sorted(listed) == sorted(page.resolve() for page in [*ROOT.glob("docs/*.md"), *at_root] if page != contents)


def test_the_architecture_names_only_files_that_exist():
    paths = re.findall(r"`([\w/]+(?:/|\.py|\.js))`", (ROOT / "docs/architecture.md").read_text())
    assert len(paths) > 50
    assert [path for path in paths if not (ROOT / "src/dtf" / path).exists()] == ["src/dtf/"]


def test_the_plots_show_the_tables_as_they_are():
    plots = runpy.run_path(str(ROOT / "benchmarks/plots.py"))
    found = {path: plots["checksum"](*shown) for path, *shown in plots["plots"]()}
    assert set(found) == set(ROOT.glob("docs/plots/*"))
    assert all(checksum in path.read_text() for path, checksum in found.items()), "Run: make bench-plots"


@pytest.mark.slow
def test_the_reference_lists_the_public_names_flags_and_routes_as_they_are():
    """Once released, a line may be added to it, but none may go or change its meaning."""
    pytest.importorskip("jax")
    now = alone(lambda: runpy.run_path(str(ROOT / "docs/tools/reference.py"))["page"]())
    assert now.splitlines() == (ROOT / "docs/reference.md").read_text().splitlines(), "Run: make docs"


def test_every_variable_is_in_the_manual_or_is_dtfs_own():
    own = "ADDED CHANNEL ELASTIC ISLAND ISLAND_RANK LAUNCHED_AT METRICS_COPY POOL_JOB SHARES_GPUS SNAPSHOTS SPAWNED"
    own += " HAS_SPARES LENT_BYTES ODD_NAMES POOL_SHARES RANK_SECRET RENAMED RESUME_FROM TERMINAL TICKET TRACE_NCCL"
    used = {name for file in ROOT.glob("src/**/*.py") for name in re.findall(r'"DTF_(\w+)"', file.read_text())}
    pages = "".join((ROOT / f"docs/{name}.md").read_text() for name in ("configuration", "reference"))
    assert used - set(re.findall(r"`DTF_(\w+)`", pages)) == set(own.split())


@pytest.mark.slow
def test_the_manual_builds():
    command = [sys.executable, "-m", "mkdocs", "build", "-f", ROOT / "mkdocs.yml", "-d", Path("site").absolute()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and Path("site/tutorial/index.html").exists(), done.stderr


def test_the_shell_completes_commands_and_flags():
    def completed(*words):
        typed = {"COMP_WORDS": " ".join(["dtf", *words]), "COMP_CWORD": str(len(words))}
        env = {**os.environ, **typed, "_DTF_COMPLETE": "bash_complete"}
        return subprocess.check_output([Path(sys.executable).with_name("dtf")], env=env, text=True).split()

    assert completed("benchmark", "sc") == ["plain,scaling"]
    assert completed("launch", "--max-r") == ["plain,--max-restarts"]
    for words in (["launch", "-n", "2"], ["submit"], ["plot"], ["checkpoint", "list"], ["plan"]):
        assert completed(*words, "t") == ["file,t"]
