"""MkDocs hooks that add the pages at the repository's root to the site, and build its menu from docs/README.md."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
CONTENTS = "docs/README.md"
#: Both READMEs would become the site's front page, so they get other names there.
RENAMED = {"README.md": "index.md", CONTENTS: "contents.md"}
ADDED = ("README.md", CONTENTS, "CHANGELOG.md", "CONTRIBUTING.md", "SECURITY.md", "LICENSE")


def name_on_site(path):
    """The site is one flat folder, with both the files of docs/ and those of the root."""
    return RENAMED.get(path, path.removeprefix("docs/"))


def on_config(config):
    """Each heading of the contents page becomes a section of the menu, and each row of its tables an entry."""
    config.nav = [{"dtf": "index.md"}, {"Contents": "contents.md"}]
    for line in (ROOT / CONTENTS).read_text().splitlines():
        if line.startswith("## "):
            section = entries = []
            config.nav.append({line.removeprefix("## "): section})
        elif line.startswith("### "):
            entries = []
            section.append({line.removeprefix("### "): entries})
        elif row := re.match(r"\| \[(.+?)\]\((?:\.\./)?(.+?)\) \|", line):
            entries.append({row[1]: row[2]})


def on_files(files, config):
    files.remove(files.get_file_from_path("README.md"))
    for path in ADDED:
        files.append(File.generated(config, name_on_site(path), abs_src_path=str(ROOT / path)))


def on_page_markdown(markdown, page, **_):
    """Rewrite links, which are written for the repository, for the site."""
    folder = Path(page.file.abs_src_path).parent

    def relink(link):
        path = (folder / link[1]).resolve().relative_to(ROOT.resolve())
        return f"]({name_on_site(path.as_posix())}"

    markdown = re.sub(r"\[([^]]+)\]\(\.\./(?:src|deploy)[^)]*\)", r"\1", markdown)  # The site holds no source.
    return re.sub(r"\]\(([\w./-]+)(?=[#)])", relink, markdown)
