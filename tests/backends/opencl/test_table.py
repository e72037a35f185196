"""The op sample table on OpenCL. Each new kernel takes the driver 0.3 s, so most variants are drawn by a seed.

OPENCL_TABLE=all runs every variant, and any other value is another seed. SAMPLES selects files.
"""

import os
import random
import re
from pathlib import Path

import pytest

from tests.backends.opencl.rows import compare
from tests.ops import test_table as table
from tests.support import run_program

CHOICE = os.environ.get("OPENCL_TABLE", "0")
DRAWN = 60
PAGE = (Path(__file__).parents[3] / "docs" / "opencl.md").read_text()
FALLBACKS = set(re.findall(r"`([\w.]+)`", PAGE.split("These ops have no kernel:")[1].split("\n\n")[0]))


def variants(row):
    """Each is a dtype, a layout, and the order of gradients."""
    first = row.dtypes[0]
    yield from ((dtype, "plain", 0) for dtype in row.dtypes[1:])
    if row.inputs:
        yield from ((first, layout, 1) for layout in ("strided", "private"))
    if row.special and row.inputs and first in table.FLOATS:
        yield first, "special", 0
    if row.empty and any(each.shape for each in row.inputs):
        yield first, "empty", 1
    if row.order > 1 and "float64" in row.dtypes:
        yield "float64", "plain", 2


VARIANTS = EVERY_VARIANT = [(name, *variant) for name, row in table.ROWS.items() for variant in variants(row)]
if CHOICE != "all":
    VARIANTS = random.Random(CHOICE).sample(VARIANTS, min(DRAWN, len(VARIANTS)))


@pytest.fixture
def device():
    return "opencl"


@table.rows()
def test_row(row, device):
    assert compare(row, row.dtypes[0], "plain", device=device) <= FALLBACKS


@pytest.mark.parametrize("name, dtype, layout, order", VARIANTS)
def test_variant(name, dtype, layout, order, device):
    for row in table.ROWS[name].emptied() if layout == "empty" else [table.ROWS[name]]:
        assert compare(row, dtype, layout, order, device) <= FALLBACKS


def test_the_documented_fallbacks_are_exact():
    # In a child, where other tests have registered no op.
    child = run_program("""
        from braidflow.backends.common.program import schedules_for
        from braidflow.core.op import REGISTRY
        # Only global tensors reach the last two.
        claimed = {*schedules_for(flow.empty(1, device="opencl").device), "to_global", "outer_sum"}
        for name, op in REGISTRY.items():
            ways = op.expression, op.reducer, op.kernel, op.decomposition, op.geometry, op.communication
            if op.reference and name not in claimed and not any(ways):
                print(name)
    """)
    assert set(child.stdout.split()) == FALLBACKS, child.stderr
