"""MkDocs hooks, which add the pages that do not lie in docs/: the README, the examples and the API reference."""

import posixpath
import re
import sys
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from tools import api_reference  # noqa: E402

# A file of the repository, and its page.
OUTSIDE = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md", "LICENSE": "license.md"}
OUTSIDE |= {f"examples/{each.name}": f"examples/{each.stem}.md" for each in ROOT.glob("examples/*.py")}
SOURCES = {page: source for source, page in OUTSIDE.items()}
REFERENCE = api_reference.pages()


def on_config(config):
    modules = [{title: path} for path, (title, _) in REFERENCE.items() if path != api_reference.COMMANDS]
    (look_up,) = (each["Look up"] for each in config.nav if "Look up" in each)
    look_up += [{"Commands": api_reference.COMMANDS}, {"API reference": modules}]


def _page_of(source):
    text, language = (ROOT / source).read_text(), "python" if source.endswith(".py") else "text"
    return text if source.endswith(".md") else f"# {source}\n\n```{language}\n{text}```\n"


def on_files(files, config):
    made = {page: _page_of(source) for page, source in SOURCES.items()}
    for page, text in (made | {path: text for path, (_, text) in REFERENCE.items()}).items():
        files.append(File.generated(config, page, content=text))


def on_page_markdown(markdown, page, **_):
    """Links are written for the repository, and here lead to the same file's page."""
    path = page.file.src_uri
    source = SOURCES.get(path, f"docs/{path}")

    def moved(link):
        target = posixpath.normpath(posixpath.join(posixpath.dirname(source), link[0]))
        return posixpath.relpath(OUTSIDE.get(target, target.removeprefix("docs/")), posixpath.dirname(path) or ".")

    return re.sub(r"(?<=\]\()[\w./-]+(?=[#)])", moved, markdown) if source.endswith(".md") else markdown
