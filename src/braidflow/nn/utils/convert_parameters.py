"""All of a model's parameters as one vector, and back."""

from __future__ import annotations

from collections.abc import Iterable

from braidflow.ops import namespace as ops
from braidflow.tensor import Tensor


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    return ops.cat([parameter.reshape(-1) for parameter in parameters])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Makes the parameters consecutive pieces of `vec`, with which they then share memory."""
    if not isinstance(vec, Tensor):
        raise TypeError(f"vector_to_parameters: expected a Tensor, not {type(vec).__name__}")
    parameters = list(parameters)
    sizes = [parameter.numel() for parameter in parameters]
    if sum(sizes) > vec.numel():
        raise RuntimeError(f"vector_to_parameters: the parameters have {sum(sizes)} elements, the vector {vec.numel()}")
    for parameter, piece in zip(parameters, vec.detach()[: sum(sizes)].split(sizes)):
        parameter.data = piece.view(parameter.shape)
