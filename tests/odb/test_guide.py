"""docs/debugging.md shows real sessions: this runs them again and compares the output."""

import re
from pathlib import Path

from tests.support import run_program

GUIDE = Path(__file__).parents[2] / "docs" / "debugging.md"
# As a prompt does, but each statement's line number is its place in the page's sessions.
PROMPT = """
scope = {{}}
for number, statement in enumerate({statements!r}):
    print(">>>", statement)
    statement = statement.replace("\\n... ", "\\n")
    try:
        exec(compile("\\n" * number + statement + "\\n", "<stdin>", "single"), scope)
    except (RuntimeError, IndexError) as error:
        print(f"{{type(error).__name__}}: {{error}}")
"""


def transcript(shown):
    return run_program(PROMPT.format(statements=re.findall(r"^>>> (.*(?:\n\.\.\. .*)*)", shown, re.MULTILINE))).stdout


def test_the_sessions_are_real():
    shown = "".join(re.findall(r"```pycon\n(.*?)```", GUIDE.read_text(), re.DOTALL))
    assert "flow.odb.pending()" in shown
    assert transcript(shown).split() == shown.split()
