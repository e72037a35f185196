"""The record of an op that NumPy computes on batches of matrices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from braidflow.core import dtypes
from braidflow.core.meta import TensorMeta
from braidflow.core.op import Op, Rule
from braidflow.ops.labels import letters
from braidflow.tensor import Tensor

Gradients = Sequence[Tensor | None]


class LinAlgError(RuntimeError):
    """A matrix lacks the property that its factorization needs."""


def matrix_op(
    name: str,
    sizes: Rule,
    reference: Rule,
    gradient: Rule | None,
    *,
    square: bool = True,
    inputs: Sequence[str] = ("A",),
    attributes: Sequence[str] = (),
    integers: int = 0,
) -> Op:
    """`sizes` takes the first input's rows and columns, and the other arguments, to each output's last sizes.

    The last `integers` outputs are int32.
    """

    def infer(matrix: TensorMeta, *rest: Any) -> list[TensorMeta]:
        if matrix.ndim < 2 or (square and matrix.shape[-1] != matrix.shape[-2]):
            raise RuntimeError(f"{name}: A must be batches of {'square ' * square}matrices, not {list(matrix.shape)}")
        if matrix.dtype not in (dtypes.float32, dtypes.float64):
            raise RuntimeError(f"{name}: Expected a float32 or float64 tensor, but got {matrix.dtype}")
        lasts = sizes(*matrix.shape[-2:], *rest)
        types = [matrix.dtype] * (len(lasts) - integers) + [dtypes.int32] * integers
        return [matrix.like((*matrix.shape[:-2], *each), own) for each, own in zip(lasts, types)]

    def compute(*arguments: Any) -> Any:
        try:
            return reference(*arguments)
        except np.linalg.LinAlgError as error:
            raise LinAlgError(f"{name}: {error}; the input has shape {list(arguments[0].shape)}") from None

    def rule(grads: Gradients, A: Tensor, results: Sequence[Tensor]) -> list[Tensor]:
        assert gradient is not None
        return [gradient(A, *results, *grads)]

    def labels(matrix: TensorMeta, *rest: Any) -> str:
        batch = letters(matrix.ndim - 2)
        return f"{batch}__->{','.join(batch.ljust(each.ndim, '_') for each in infer(matrix, *rest))}"

    rules: dict[str, Any] = (
        {"gradient": gradient and rule, "labels": labels} if len(inputs) == 1 else {"gradient": gradient}
    )
    return Op(name, inputs, attributes, infer=infer, reference=compute, **rules)


def each_matrix(function: Rule, A: np.ndarray, otherwise: Rule) -> np.ndarray:
    """NumPy refuses a whole batch for one matrix."""
    try:
        return function(A)
    except np.linalg.LinAlgError:
        return otherwise(A) if A.ndim == 2 else np.stack([each_matrix(function, each, otherwise) for each in A])
