"""The static check: a graph takes only inputs like those of its first call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from braidflow.core.meta import TensorMeta
from braidflow.graph.python.arguments import Signature, by_path, structure

_DYNAMIC = "decorate __init__ with @nn.Graph.with_dynamic_input_shape() to compile for each kind of input"


def _conversion(expected: TensorMeta, actual: TensorMeta) -> str:
    old: Any = expected.device
    new: Any = actual.device
    if old is new or old.sbp is new.sbp is None:
        return "Convert the input with to()"
    if old.sbp is None:
        return "Make the input local with to_local()"
    arguments = [] if new.sbp and new.placement is old.placement else [f"placement={old.placement}"]
    arguments += [] if new.sbp == old.sbp else [f"sbp={list(old.sbp)}"]
    return f"{'Convert the input' if new.sbp else 'Make the input global'} with to_global({', '.join(arguments)})"


def check_inputs(name: str, parameters: Sequence[str], expected: Signature, actual: Signature) -> None:
    """The signatures may differ in Python values, or in the order of keys."""
    old, new = by_path(expected, parameters), by_path(actual, parameters)
    for path in old | new:
        before, after = old.get(path), new.get(path)
        # The text of a large placement leaves out most of its ranks.
        if before is after if isinstance(before, TensorMeta) else structure(before) == structure(after):
            continue
        if not (isinstance(before, TensorMeta) and isinstance(after, TensorMeta)):
            remedy = "Pass the same arguments, nested alike"
        elif before.shape != after.shape and (before.device.sbp is None) == (after.device.sbp is None):
            remedy = "Give the DataLoader drop_last=True, or pad the input to the expected shape"
        else:
            remedy = _conversion(before, after)
        raise RuntimeError(
            f"{name}: argument `{path}` differs from the first call's, for which the graph is compiled.\n"
            f"  expected: {structure(before)}\n"
            f"  actual:   {structure(after)}\n"
            f"{remedy}, or {_DYNAMIC}."
        )
