"""Eigenvalues and eigenvectors of real matrices that need not be symmetric."""

from __future__ import annotations

from typing import Any

import numpy as np

from braidflow.core import dtypes
from braidflow.ops import namespace, return_types
from braidflow.ops.matrix_inverses import solve
from braidflow.ops.matrix_records import matrix_op
from braidflow.tensor import Tensor, apply
from braidflow.tensor.autocast import full_precision


def _parts(A: np.ndarray) -> tuple[np.ndarray, ...]:
    return tuple(part for each in np.linalg.eig(A) for part in (each.real, each.imag))


def _gradient(A: Tensor, *parts: Any) -> Tensor:
    """`parts` are the real and imaginary ones of the values and the vectors, and then their gradients."""
    filled = [
        parts[index % 4].new_zeros(parts[index % 4].shape) if each is None else each for index, each in enumerate(parts)
    ]
    values, vectors, of_values, of_vectors = map(namespace.complex, filled[::2], filled[1::2])
    adjoint, size = vectors.mT.conj(), A.shape[-1]
    inner = of_values.unsqueeze(-1) * adjoint
    if parts[6] is not None or parts[7] is not None:
        # The vectors have unit length, so a gradient along one of them has no effect.
        across = of_vectors - vectors * (vectors.conj() * of_vectors).real.sum(-2, True)
        diagonal = namespace.eye(size, dtype=dtypes.bool, device=A.device)
        gaps = (values.unsqueeze(-2) - values.unsqueeze(-1)).conj() + diagonal
        inner = inner + (adjoint @ across / gaps * ~diagonal) @ adjoint
    # A complex system is a real one of twice the size.
    rows = [namespace.cat(each, -1) for each in ([adjoint.real, -adjoint.imag], [adjoint.imag, adjoint.real])]
    return solve(namespace.cat(rows, -2), namespace.cat([inner.real, inner.imag], -2))[..., :size, :]


EIG = matrix_op("linalg.eig", lambda rows, columns: [(rows,), (rows,), (rows, rows), (rows, rows)], _parts, _gradient)


@full_precision
def eig(A: Tensor) -> return_types.linalg_eig:
    parts = apply(EIG, (A,))
    return return_types.linalg_eig(*map(namespace.complex, parts[::2], parts[1::2]))


def eigvals(A: Tensor) -> Tensor:
    return namespace.complex(*apply(EIG, (A,))[:2])
