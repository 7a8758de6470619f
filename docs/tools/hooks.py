"""MkDocs' hooks. They take in the pages at the repository's root, and order the menu as the README does."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
PAGES = {"README.md": "index.md", **{name: name for name in ("CHANGELOG.md", "CONTRIBUTING.md", "SECURITY.md")}}


def on_config(config):
    table = re.findall(r"^\| \[(.+?)\]\((?:docs/)?(.+?)\) \|", (ROOT / "README.md").read_text(), re.MULTILINE)
    config.nav = [{"dtf": "index.md"}, *({title: path} for title, path in table)]


def on_files(files, config):
    for name, path in {**PAGES, "LICENSE": "LICENSE"}.items():
        files.append(File.generated(config, path, abs_src_path=str(ROOT / name)))


def on_page_markdown(markdown, **_):
    markdown = re.sub(r"\[([^]]+)\]\(\.\./(?:src|deploy)[^)]*\)", r"\1", markdown)  # The site holds no source.
    return re.sub(r"\]\((docs/|\.\./)", "](", markdown)
