"""Runs every row of the op sample table compiled, with its gradients, against eager mode."""

from dataclasses import replace

import braidflow as flow
from tests.graph.support import assert_close
from tests.ops.test_table import accepted, build, derivatives, differentiable, flat, rows


def compiled(row):
    function = flow.compile(lambda *tensors: row.function(flow, *tensors), fullgraph=True)
    return replace(row, function=lambda _, *tensors: function(*tensors))


def outcome(row, layout):
    flow.manual_seed(0)
    inputs = build(flow, row, row.dtypes[0], layout)
    results = flat(row.function(flow, *inputs))
    flow.synchronize()
    return results, inputs


def attempt(row):
    try:
        return outcome(row, "plain")
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        return type(error)


def needs_values(row):
    """A row that the meta device can run needs none."""
    return not row.meta or row.name.startswith(("as_strided", "bincount"))


@rows(lambda row: accepted(row, row.dtypes[0]))
def test_row(row):
    for layout in ("plain", "strided", "private"):
        if accepted(row, row.dtypes[0], layout):
            try:
                assert_close(outcome(compiled(row), layout), outcome(row, layout))
            except flow.TraceError:
                assert needs_values(row)
                return
    if differentiable(row):
        arguments = row.dtypes[0], "plain", 1
        assert_close(derivatives(flow, compiled(row), *arguments), derivatives(flow, row, *arguments))


@rows(lambda row: row.empty and any(each.shape for each in row.inputs))
def test_empty(row):
    for emptied in row.emptied():
        actual, expected = attempt(compiled(emptied)), attempt(emptied)
        if actual is flow.TraceError:
            assert needs_values(row)
        else:
            assert_close(actual, expected)
