"""docs/graphs.md shows real output: this runs its examples again and compares."""

import re
from pathlib import Path

from tests.support import run_program

GUIDE = Path(__file__).parents[3] / "docs" / "graphs.md"
RUNNER = """
import warnings
warnings.showwarning = lambda message, category, *rest: print(f"{{category.__name__}}: {{message}}")
scope = {{"__name__": "__main__"}}
for example in {examples!r}:
    try:
        exec(compile(example, "example.py", "exec"), scope)
    except RuntimeError as error:
        print(f"{{type(error).__name__}}: {{error}}")
    print("---")
"""


def outputs(examples):
    return run_program(RUNNER.format(examples=examples)).stdout.split("---\n")[:-1]


def test_the_examples_are_real():
    examples, shown = (re.findall(f"```{kind}\n(.*?)```", GUIDE.read_text(), re.DOTALL) for kind in ("python", "text"))
    assert examples and outputs(examples) == shown
