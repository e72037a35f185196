"""Complex tensors hold interleaved pairs. An op that meets one is computed by a rule, from real ops on the pairs.

Rules run in the caller's grad mode, and differentiating their real ops gives PyTorch's complex gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from braidflow._native import Handle
from braidflow.core.meta import Layout, TensorMeta, number_meta
from braidflow.core.op import Op
from braidflow.tensor.state import Scope

# By op name: the op and its arguments to its result, or to NotImplemented.
RULES: dict[str, Callable[..., Any]] = {}
# These only move elements between ranks.
_CARRIERS = ("to_global", "exchange", "all_reduce")


def _is_complex(value: Any) -> bool:
    value = value._layout if isinstance(value, Handle) else value
    meta = value.meta if isinstance(value, Layout) else value if isinstance(value, TensorMeta) else number_meta(value)
    return meta is not None and meta.dtype.is_complex


def is_among(values: Sequence[Any]) -> bool:
    return any(map(_is_complex, values))


def needs_rule(op: Op, *arguments: Any) -> bool:
    return op.geometry is None and op.name not in _CARRIERS and is_among(arguments)


def compute(op: Op, inputs: Sequence[Any], attributes: Sequence[Any]) -> Any:
    # Autocast has had its say on the op itself, and must not narrow the parts.
    with Scope("autocast", None):
        result = RULES[op.name](op, *inputs, *attributes) if op.name in RULES else NotImplemented
    if result is NotImplemented:
        raise NotImplementedError(
            f"{op.name} is not implemented for complex numbers; apply it to .real and .imag, or to abs()"
        )
    if isinstance(result, Handle):
        # It is no view of the rule's working values.
        result._base = result._derivation = None
    return result


def write(op: Op, destination: Any, inputs: Sequence[Any], attributes: Sequence[Any]) -> tuple[()]:
    """The caller records the history and counts the version."""
    with Scope("grad_enabled", False):
        RULES["write"](op, destination.data, inputs, attributes)
    return ()
