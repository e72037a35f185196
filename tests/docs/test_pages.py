"""The code and the commands of every page run, and print what the page shows."""

import pytest

from tests.distributed.ranks import program_of, run_job, run_ranks
from tests.docs.pages import PAGES, blocks_of, read
from tests.docs.running import run_python, run_shell

RANKS = {"docs/distributed.md": 2, "docs/fine-tuning.md": 2}


def run_page(page, folder):
    if page in RANKS:
        run_ranks(RANKS[page], run_python, page, str(folder), timeout=600)
    else:
        run_job(program_of(run_python, page, str(folder)), timeout=600)
    run_shell(page, folder)


@pytest.mark.parametrize("page", [each for each in PAGES if "```" in read(each) or "~~~" in read(each)])
def test_page(page, tmp_path):
    run_page(page, tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "```py\nx = 1\n```\n",
        "```\nx = 1\n```\n",
        "~~~python3\nx = 1\n~~~\n",
        "> ```python\n> x = 1\n> ```\n",
        "```text\nimport braidflow\n```\n",
        "<!-- not run: slow -->\n```python\nx = 1\n```\n",
    ],
)
def test_python_that_would_not_run_is_refused(text):
    with pytest.raises(ValueError):
        blocks_of(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- In a list:\n\n  ```python\n  1 / 0\n  ```\n", "ZeroDivisionError"),
        ("```python\nprint(2)\n```\n\n```text\n3\n```\n", "but prints"),
        ("```console\n$ echo 2\n3\n```\n", "but prints"),
        ("```sh\nfalse\n```\n", "false"),
        ('```python title="idle.py"\nx = 1\n```\n', "nothing runs the file"),
    ],
)
def test_a_wrong_page_fails(text, message, tmp_path):
    (tmp_path / "page.md").write_text(text)
    with pytest.raises(AssertionError, match=message):
        run_page(str(tmp_path / "page.md"), tmp_path)
