import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab.commands import dtf, script
from tests.lab.pool import server
from tests.lab.ranks import on_ranks

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
SAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", SAMPLES)
def test_samples_run(code):
    if "dtf.Pool(" in code or "ZWDX(" in code:
        script("import dtf\nwith dtf.History() as history: history.log(0, loss=1.0)", "train.py")
        with server() as made, (room := made.room()).worker("w", "--cpu-ranks", 2):
            env = {**os.environ, "DTF_SERVER": room.url, "DTF_TOKEN": room.submitter}
            subprocess.run([sys.executable, script(code)], env=env, check=True)
        return
    if "dtf.jax" in code:
        assert (done := dtf("launch", "-n", 2, script(code))).returncode == 0, done.stderr
        return
    on_ranks(1 if "dtf.spawn" in code else 2, exec, code, {"__name__": "__main__"})


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], (page, anchor)
