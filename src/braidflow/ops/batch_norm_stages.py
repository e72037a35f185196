"""Batch norm as sums and elementwise ops, which a graph can fuse and between which ranks can add up their sums."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from braidflow.core import dtypes
from braidflow.core.meta import TensorMeta
from braidflow.core.op import Op, Rule
from braidflow.core.shapes import Shape
from braidflow.kernel import batch_norm as formulas
from braidflow.kernel.reducer import Reducer
from braidflow.ops import namespace
from braidflow.ops.families import elementwise
from braidflow.ops.labels import broadcast_labels, letters
from braidflow.ops.spreading import settled
from braidflow.tensor import Tensor, apply
from braidflow.tensor.execution import elementwise_strides, execute_into


def other_dims(tensor: Tensor | TensorMeta) -> Shape:
    return (0, *range(2, tensor.ndim))


def along_channels(vector: Tensor, like: Tensor) -> Tensor:
    return vector.view(vector.shape[0], *[1] * (like.ndim - 2))


def checked_statistic(input: TensorMeta, **vectors: TensorMeta | None) -> TensorMeta:
    """Checks the per-channel inputs, and describes a per-channel result."""
    if not input.dtype.is_floating_point:
        raise NotImplementedError(f"batch_norm is not implemented for {input.dtype}; convert it with .float()")
    wide = dtypes.arithmetic_type(input.dtype)
    for name, vector in vectors.items():
        if vector is not None and vector.shape != input.shape[1:2]:
            raise RuntimeError(
                f"batch_norm: {name} should contain {input.shape[1]} elements for an input of shape "
                f"{list(input.shape)}, but its shape is {list(vector.shape)}"
            )
        if vector is not None and vector.dtype not in (input.dtype, wide):
            raise RuntimeError(f"batch_norm: the input is {input.dtype} but {name} is {vector.dtype}; convert one")
    return input.like(input.shape[1:2], wide)


def _sums(name: str, inputs: Sequence[str], reducer: Reducer) -> Op:
    def infer(first: TensorMeta, *rest: Any) -> list[TensorMeta]:
        return [first.like(first.shape[1:2], dtypes.float64)] * 2

    def labels(*arguments: Any) -> str:
        return f"{broadcast_labels(*arguments).split('->')[0]}->{letters(2)[1]}"

    return Op(name, inputs, ["dims"], infer=infer, labels=labels, reducer=reducer)


def _totals(op: Op, *inputs: Tensor) -> Sequence[Tensor]:
    """Ranks that share a batch add up both sums in one all-reduce."""
    sums = apply(op, inputs, (other_dims(inputs[0]),))
    return sums if sums[0].is_local else settled(namespace.stack(sums)).unbind()


def _formula(name: str, expression: Rule, results: int = 1, read_as: dtypes.dtype | None = None) -> Op:
    """Its results have the shape of the first input, and the dtype that is its attribute."""
    return Op(
        name,
        ["*operands"],
        ["element"],
        infer=lambda first, *rest: [first.like(dtype=rest[-1])] * results,
        strides=elementwise_strides,
        labels=broadcast_labels,
        expression=lambda *values: expression(*values[:-1]),
        operand_types=lambda *metas: [read_as or metas[-1]] * (len(metas) - 1),
    )


MOMENTS = _sums("batch_norm_moments", ["input"], formulas.MOMENTS)
GRADIENT_SUMS = _sums("batch_norm_gradient_sums", ["incoming", "input", "mean"], formulas.GRADIENT_SUMS)
STATISTICS = _formula("batch_norm_statistics", formulas.statistics, 4, dtypes.float64)
_SCALE = _formula("batch_norm_scale", formulas.scale, 1, dtypes.float64)
FACTORS = _formula("batch_norm_gradient_factors", formulas.gradient_factors, 5, dtypes.float64)
_NORMALIZED = _formula("batch_norm_apply", formulas.normalized)
INPUT_GRADIENT = _formula("batch_norm_input_gradient", formulas.input_gradient)


def normalized(input: Tensor, mean: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    vectors = (0.0 if each is None else along_channels(each, input) for each in (mean, scale, bias))
    return apply(_NORMALIZED, (input, *vectors), (input.dtype,))


def training(input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    if input.dtype is dtypes.float64:
        return NotImplemented
    sums, count = _totals(MOMENTS, input), float(input.numel() // input.shape[1])
    inputs = (*sums, 0.0, 1.0 if weight is None else weight, count, eps)
    mean, inverse_deviation, variance, scale = apply(STATISTICS, inputs, (dtypes.float32,))
    return normalized(input, mean, scale, bias), mean, inverse_deviation, variance


def inference(
    input: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    scale = apply(_SCALE, (variance, 1.0 if weight is None else weight, eps), (dtypes.arithmetic_type(input.dtype),))
    return normalized(input, mean, scale, bias)


def backward(
    incoming: Tensor, input: Tensor, weight: Tensor | None, mean: Tensor, inverse_deviation: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    sums = _totals(GRADIENT_SUMS, incoming, input, along_channels(mean, input))
    inputs = (*sums, inverse_deviation, 1.0 if weight is None else weight, float(input.numel() // input.shape[1]))
    weight_grad, bias_grad, *factors = apply(FACTORS, inputs, (mean.dtype,))
    vectors = (along_channels(each, input) for each in (mean, *factors))
    return apply(INPUT_GRADIENT, (incoming, input, *vectors), (input.dtype,)), weight_grad, bias_grad


MOVING_AVERAGE = elementwise(
    "moving_average",
    ["average", "value", "momentum"],
    lambda average, value, momentum: (1 - momentum) * average + momentum * value,
    None,
    lambda average, value, momentum: (1 - momentum) * average + momentum * value,
)


def track(average: Tensor | None, value: Tensor, momentum: float) -> None:
    # As in PyTorch, this does not count as an in-place change of a saved tensor.
    if average is not None:
        execute_into(MOVING_AVERAGE, average, (average, value, momentum))
