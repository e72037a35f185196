"""The manual's first examples run as they are written."""

import re

from tests.distributed.ranks import ROOT, run_ranks


def run_examples():
    section = (ROOT / "docs/distributed.md").read_text().split("## Global tensors")[1].split("\n## ")[0]
    exec("\n".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL)), {})


def test_global_tensors():
    assert run_ranks(2, run_examples).stdout.count("global tensor(size=(4, 3)") == 2
