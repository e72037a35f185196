"""The static check: a graph takes only inputs like those of its first call."""

from __future__ import annotations

from collections.abc import Sequence

from braidflow.core.meta import TensorMeta
from braidflow.graph.python.arguments import Signature, by_path, structure

_DYNAMIC = "decorate __init__ with @nn.Graph.with_dynamic_input_shape() to compile for each kind of input"


def check_inputs(name: str, parameters: Sequence[str], expected: Signature, actual: Signature) -> None:
    """The signatures may differ in Python values, or in the order of keys."""
    old, new = by_path(expected, parameters), by_path(actual, parameters)
    for path in old | new:
        before, after = old.get(path), new.get(path)
        if structure(before) == structure(after):
            continue
        if not (isinstance(before, TensorMeta) and isinstance(after, TensorMeta)):
            remedy = "Pass the same arguments, nested alike"
        elif before.shape != after.shape:
            remedy = "Give the DataLoader drop_last=True, or pad the input to the expected shape"
        else:
            remedy = "Convert the input with to()"
        raise RuntimeError(
            f"{name}: argument `{path}` differs from the first call's, for which the graph is compiled.\n"
            f"  expected: {structure(before)}\n"
            f"  actual:   {structure(after)}\n"
            f"{remedy}, or {_DYNAMIC}."
        )
