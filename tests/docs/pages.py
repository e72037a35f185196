"""Reads the fenced blocks of the README and the manual.

| A block | The tests |
|---|---|
| `python`, `pycon` | run it, in one interpreter for the page; nothing excuses it |
| `sh`, `console` | then run each command in the same folder; it must succeed, unless it ends in `# fails` |
| with `title="name"` | write it to that file; one of the page's commands must run a Python file |
| `text`, straight after code | compare it with the output, as in `pycon` and `console`; `...` is anything |

On the line before a shell block, `<!-- not run: reason -->` leaves only its flags to be checked, and
`<!-- output varies -->` leaves its output uncompared.
"""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", "CONTRIBUTING.md", *sorted(str(each.relative_to(ROOT)) for each in ROOT.glob("docs/**/*.md"))]
PYTHON, SHELL, DATA = ("python", "pycon"), ("sh", "console"), ("text", "json", "toml")
FENCE = re.compile(
    r"^(?:<!-- (?P<note>[^\n]*) -->\n)?(?P<fence> *(?:```+|~~~+))(?P<header>[^\n]*)\n(?P<code>.*?)^(?P=fence)$",
    re.MULTILINE | re.DOTALL,
)


@dataclass
class Block:
    line: int
    language: str
    code: str
    file: str | None
    note: str
    output: str | None = None

    @property
    def is_excused(self):
        return self.note.startswith("not run: ")


def blocks_of(text):
    blocks, end = [], 0
    for found in FENCE.finditer(text):
        line = text.count("\n", 0, found.start("fence")) + 1
        header = re.fullmatch(r'(\w+)(?: title="(.+)")?', found["header"])
        if not header or header[1] not in PYTHON + SHELL + DATA:
            raise ValueError(f"line {line}: nothing runs a block of {found['header']!r}")
        block = Block(line, header[1], textwrap.dedent(found["code"]), header[2], found["note"] or "")
        if block.note and not (block.language in SHELL and (block.is_excused or block.note == "output varies")):
            raise ValueError(f"line {line}: a {block.language} block cannot have the note {block.note!r}")
        if block.language in DATA and re.search(r"^(>>> |import \w|from [\w.]+ import )", block.code, re.MULTILINE):
            raise ValueError(f"line {line}: nothing runs Python in a {block.language} block")
        if block.language == "text" and blocks and not text[end : found.start()].strip():
            blocks[-1].output = block.code
        else:
            blocks.append(block)
        end = found.end()
    if "```" in FENCE.sub("", text):
        raise ValueError("a fence is unclosed, or does not start its line")
    return blocks


def read(page):
    return (ROOT / page).read_text()


def commands_of(block):
    """Each command, with the output that the block shows for it, or None."""
    code = block.code.replace("\\\n", "")
    if block.language == "sh":
        *others, last = code.splitlines()
        return [*((each, None) for each in others), (last, block.output)]
    found = re.findall(r"^\$ (.*<<END\n(?s:.*?)\nEND|.*)\n((?:(?!\$ ).*\n)*)", code, re.MULTILINE)
    return [(command, None if block.note else shown) for command, shown in found]


def assert_shows(shown, printed, where):
    pattern = ".*".join(re.escape(part) for part in " ".join(shown.split()).split("..."))
    assert re.fullmatch(pattern, " ".join(printed.split())), f"{where} shows:\n{shown}\nbut prints:\n{printed}"
