"""What each op does with complex numbers, in real ops on their parts. See `tensor.complexes`."""

from __future__ import annotations

import functools
import math
import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from braidflow.core import dtypes, shapes
from braidflow.core.meta import Layout, TensorMeta, common_device, result_type
from braidflow.core.op import Op
from braidflow.core.shapes import Shape
from braidflow.kernel import random as distributions
from braidflow.ops import namespace
from braidflow.ops.complex_parts import angle, joined, packed, pairs_of, view_as_real
from braidflow.ops.copying import COPY
from braidflow.ops.families import meta_of
from braidflow.ops.reductions import reduced_count, reduced_shape
from braidflow.tensor import Tensor, apply, complexes
from braidflow.tensor.execution import check_destination

Rule = Callable[..., Any]


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        complexes.RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _formula(name: str, function: Rule) -> None:
    complexes.RULES[name] = lambda op, *arguments: function(*arguments)


def _is_complex(value: Any) -> bool:
    return meta_of(value).dtype.is_complex


def _common(*values: Any) -> dtypes.dtype:
    return result_type(*map(meta_of, values))


def _parts(value: Any, element: dtypes.dtype | None = None) -> tuple[Any, Any]:
    """Tensors of the complex `element`'s real type, or numbers. A real value's second part is the number zero."""
    if not isinstance(value, Tensor):
        return (float(value.real), float(value.imag)) if _is_complex(value) else (value, 0.0)
    own = (element or value.dtype).to_real()
    return pairs_of(value).to(own).unbind(-1) if value.is_complex() else (value.to(own), 0.0)  # type: ignore[return-value]


def _tensors(*values: Any) -> list[Tensor]:
    """All as complex tensors of their common type."""
    element = _common(*values)
    device = next((each.device for each in values if isinstance(each, Tensor)), None)
    return [
        each.to(element) if isinstance(each, Tensor) else namespace.full((), each, dtype=element, device=device)
        for each in values
    ]


# Copies


def _paired(layout: Layout) -> Layout:
    meta = TensorMeta((*layout.meta.shape, 2), layout.meta.dtype.to_real(), layout.meta.device)
    return Layout(meta, (*(2 * stride for stride in layout.strides), 1))


def _source_for(source: Any, target: TensorMeta) -> Any:
    """What to copy into the target, or into its pairs if it is complex."""
    if target.dtype is dtypes.bool:
        return source != 0
    if not target.dtype.is_complex:
        if not isinstance(source, Tensor):
            if source.imag:
                raise RuntimeError(f"value {source} cannot be converted to type {target.dtype.name} without overflow")
            return float(source.real)
        warnings.warn("Casting complex values to real discards the imaginary part", stacklevel=2)
        return _parts(source)[0]
    if isinstance(source, Tensor):
        return pairs_of(source if source.is_complex() else joined(*_parts(source, target.dtype)))
    if type(source) in (int, float) and source == 0:
        return source
    device = target.device if target.device.sbp is None else target.device.whole  # type: ignore[attr-defined]
    layout = Layout(TensorMeta((), target.dtype.to_real(), device))
    return namespace.stack([apply(COPY, (each,), (layout,)) for each in _parts(source)])


@_rule("copy", "zeros", "ones", "full")
def _copy(op: Op, source: Any, layout: Layout) -> Tensor:
    op.infer(meta_of(source), layout)
    source = _source_for(source, layout.meta)
    if not layout.meta.dtype.is_complex:
        return apply(COPY, (source,), (layout,))
    return packed(apply(COPY, (source,), (_paired(layout),)))


@_rule("assign")
def _assign(op: Op, input: Tensor, source: Any) -> Tensor:
    return _copy(COPY, source, Layout(input._layout.meta))


@_rule("write")
def _write(op: Op, destination: Tensor, inputs: Sequence[Any], attributes: Sequence[Any]) -> None:
    meta = destination._layout.meta
    if op.name in ("copy", "assign"):
        source = inputs[-1]
        check_destination(op, COPY.infer(meta_of(source), destination._layout), destination._layout)
    else:
        source = complexes.compute(op, inputs, attributes) if op.name != "random" else _redrawn(op, inputs, attributes)
        check_destination(op, source._layout.meta, destination._layout)
    if meta.dtype.is_complex:
        view_as_real(destination).copy_(_source_for(source, meta))
    else:
        destination.copy_(_source_for(source, meta) if _is_complex(source) else source)


def _redrawn(op: Op, inputs: Sequence[Any], attributes: Sequence[Any]) -> Tensor:
    """The destination's own layout may have gaps."""
    return complexes.compute(op, inputs, (*attributes[:-1], Layout(attributes[-1].meta)))


@_rule("random")
def _random(op: Op, seed: Any, counter: Any, *arguments: Any) -> Any:
    *parameters, distribution, numbering, layout = arguments
    if distribution not in (distributions.normal, distributions.uniform) or any(map(_is_complex, parameters)):
        return NotImplemented
    if distribution is distributions.normal:
        # The two parts share the variance.
        mean, deviation = (each.unsqueeze(-1) if isinstance(each, Tensor) else each for each in parameters)
        parameters = [mean, deviation * math.sqrt(0.5)]
    return packed(apply(op, (seed, counter, *parameters), (distribution, numbering, _paired(layout))))


@_rule("fused_update")
def _update(op: Op, *arguments: Any) -> Any:
    """As in PyTorch, an optimizer sees a complex number as two parameters."""
    *values, rule, constants, width, count = arguments
    inputs = [view_as_real(each.data) if isinstance(each, Tensor) and each.is_complex() else each for each in values]
    return apply(op, tuple(inputs), (rule, constants, width, count))


# Ops that treat the two parts alike


def _on_each_part(op: Op, arguments: Sequence[Any], positions: Sequence[int], element: dtypes.dtype) -> list[Any]:
    split = {position: _parts(arguments[position], element) for position in positions}
    count = len(arguments) - len(op.attributes)
    calls = [[split[at][part] if at in split else each for at, each in enumerate(arguments)] for part in (0, 1)]
    if any(isinstance(each, Tensor | numbers.Number) and _is_complex(each) for each in calls[0]):
        raise NotImplementedError(f"{op.name}: a mask, an index or a factor cannot be complex here")
    return [apply(op, tuple(each[:count]), tuple(each[count:])) for each in calls]


def _partwise(names: str, positions: Sequence[int], promoted: Sequence[int] | None = None) -> None:
    @_rule(*names.split())
    def compute(op: Op, *arguments: Any) -> Any:
        element = _common(*(arguments[position] for position in promoted or positions))
        if not element.is_complex:
            return NotImplemented
        return joined(*(each.to(element.to_real()) for each in _on_each_part(op, arguments, positions, element)))


_partwise("sum mean cumsum flip triangle regroup repeat check index index_select gather nan_to_num", [0])
_partwise("where", [1, 2])
_partwise("masked_fill", [0, 2], [0])
_partwise("pad", [0, 1], [0])


@_rule("index_put", "index_put_")
def _put(op: Op, input: Tensor, values: Any, *arguments: Any) -> Any:
    *indices, addressing, action = arguments
    op.infer(*map(meta_of, (input, values, *indices)), addressing, action)
    if action not in ("replace", "sum") or not input.is_complex():
        return NotImplemented
    if op.updates is None:
        return joined(*_on_each_part(op, (input, values, *arguments), [0, 1], input.dtype))
    for target, source in zip(view_as_real(input.data).unbind(-1), _parts(values, input.dtype)):
        apply(op, (target, source, *indices), (addressing, action))
    return ()


@_rule("cat")
def _cat(op: Op, *arguments: Any) -> Tensor:
    *tensors, dim, stacks = arguments
    result = op.infer(*map(meta_of, tensors), dim, stacks)
    kept = [each for each in tensors if stacks or each.shape != (0,)] or tensors
    return packed(apply(op, tuple(pairs_of(each.to(result.dtype)) for each in kept), (dim, stacks)))


# Arithmetic


@_rule("add", "sub", "neg")
def _sum(op: Op, *operands: Any) -> Tensor:
    shapes.broadcast(op.name, *(meta_of(each).shape for each in operands))
    if all(isinstance(each, Tensor) and each.dtype is operands[0].dtype for each in operands):
        return packed(apply(op, tuple(map(pairs_of, operands))))
    return joined(*_on_each_part(op, operands, [0, 1], element := _common(*operands))).to(element)


def _product(left: Any, right: Any) -> Tensor:
    element = _common(left, right)
    if not any(isinstance(each, Tensor) for each in (left, right)):
        left, right = _tensors(left, right)
    (a, b), (c, d) = _parts(left, element), _parts(right, element)
    return joined(a * c - b * d, a * d + b * c)


def _quotient(left: Any, right: Any) -> Tensor:
    if isinstance(left, Tensor) and not _is_complex(right):
        element = _common(left, right)
        (a, b), (c, _) = _parts(left, element), _parts(right, element)
        return joined(a / c, b / c)
    (a, b), (c, d) = map(_parts, _tensors(left, right))
    # Scaling keeps the divisor's square from overflowing.
    scale = c.detach().abs().maximum(d.detach().abs())
    zero = scale == 0
    c, d = (c / scale).masked_fill(zero, 1), (d / scale).masked_fill(zero, 0)
    size = (c * c + d * d) * scale
    return joined((a * c + b * d) / size, (b * c - a * d) / size)


def _magnitude(input: Tensor) -> Tensor:
    a, b = _parts(input)
    # The gradient at zero is zero.
    zero = (a == 0) & (b == 0)
    return a.masked_fill(zero, 1).hypot(b).masked_fill(zero, 0)


def _direction(input: Tensor) -> Tensor:
    size = _magnitude(input)
    return input / size.masked_fill(size == 0, math.inf)


def _root(input: Tensor) -> Tensor:
    a, b = _parts(input)
    right, side = a >= 0, namespace.ones_like(b).copysign(b.detach())
    larger = (_magnitude(input) / 2 + a.where(right, -a) / 2).sqrt()
    smaller = b / (2 * larger.masked_fill(larger == 0, 1))
    return joined(larger.where(right, smaller * side), smaller.where(right, larger * side))


def _exp(input: Tensor) -> Tensor:
    a, b = _parts(input)
    size = a.exp()
    return joined(size * b.cos(), size.masked_fill((b == 0) & size.isinf(), 0) * b.sin())


def _log(input: Tensor) -> Tensor:
    return joined(_magnitude(input).log(), angle(input))


def _power(base: Any, exponent: Any, shortcut: Any) -> Tensor:
    if isinstance(base, Tensor) and base.is_complex() and isinstance(exponent, int | float):
        if exponent == 0:
            return base.masked_fill(namespace.ones_like(base, dtype=dtypes.bool), 1)
        if exponent in (0.5, 1, 2, 3, 4):
            return _root(base) if exponent == 0.5 else functools.reduce(_product, [base] * int(exponent)).clone()
        if exponent in (-0.5, -1, -2):
            return 1 / base**-exponent
    base, exponent = _tensors(base, exponent)
    vanishes = (base == 0) & (_parts(exponent)[0] > 0)
    is_one = (base == 0) & (exponent == 0)
    return _exp(exponent * _log(namespace.where(vanishes | is_one, 1, base))).masked_fill(vanishes, 0)


def _of_parts(function: Rule) -> Rule:
    return lambda input: joined(*function(*_parts(input)))


def _tanh(input: Tensor) -> Tensor:
    a, b = _parts(input)
    # In this form nothing overflows.
    flat, steep = a.tanh(), b.tan()
    size = 1 + (flat * steep).square()
    return joined(flat * (1 + steep * steep) / size, steep * (1 - flat * flat) / size)


_FORMULAS: dict[str, Rule] = {
    "mul": _product,
    "true_divide": _quotient,
    "reciprocal": lambda input: _quotient(1, input),
    "add_scaled": lambda input, other, alpha: _weakly(input + other * alpha, input, other),
    "addcmul": lambda input, first, second, value: _weakly(input + first * second * value, input, first, second),
    "addcdiv": lambda input, first, second, value: _weakly(input + first / second * value, input, first, second),
    "lerp": lambda input, end, weight: _weakly(input + weight * (end - input), input, end),
    "abs": _magnitude,
    "sign": _direction,
    "sqrt": _root,
    "rsqrt": lambda input: 1 / _root(input),
    "pow": _power,
    "exp": _exp,
    "exp2": lambda input: _exp(input * math.log(2)),
    "log": _log,
    "log2": lambda input: _log(input) / math.log(2),
    "log10": lambda input: _log(input) / math.log(10),
    "sin": _of_parts(lambda a, b: (a.sin() * b.cosh(), a.cos() * b.sinh())),
    "cos": _of_parts(lambda a, b: (a.cos() * b.cosh(), -a.sin() * b.sinh())),
    "sinh": _of_parts(lambda a, b: (a.sinh() * b.cos(), a.cosh() * b.sin())),
    "cosh": _of_parts(lambda a, b: (a.cosh() * b.cos(), a.sinh() * b.sin())),
    "tanh": _tanh,
    "tan": lambda input: _tanh(input * 1j) * -1j,
    "sigmoid": lambda input: (_tanh(input / 2) + 1) / 2,
}
for _name, _function in _FORMULAS.items():
    _formula(_name, _function)


def _weakly(result: Tensor, *operands: Any) -> Any:
    """A complex factor does not make real operands complex."""
    return result if _common(*operands).is_complex else NotImplemented


# Tests


@_rule("eq", "ne", "isnan", "isinf", "isfinite")
def _test(op: Op, *operands: Any) -> Tensor:
    first, second = _on_each_part(op, operands, range(len(operands)), _common(*operands))
    return first & second if op.name in ("eq", "isfinite") else first | second


@_rule("logical_not", "logical_and", "logical_or", "logical_xor", "any", "all")
def _truth(op: Op, *arguments: Any) -> Tensor:
    count = len(op.inputs)
    return apply(op, tuple(each != 0 for each in arguments[:count]), arguments[count:])


@_rule("isclose")
def _is_close(op: Op, input: Tensor, other: Tensor, rtol: float, atol: float, equal_nan: bool) -> Tensor:
    op.infer(meta_of(input), meta_of(other), meta_of(rtol), meta_of(atol), equal_nan)
    distance = (input - other).abs()
    close = (input == other) | ((distance <= atol + rtol * other.abs()) & distance.isfinite())
    return close | (input.isnan() & other.isnan()) if equal_nan else close


_formula("nonzero", lambda input: (input != 0).nonzero())


# Products


@_rule("prod")
def _prod(op: Op, input: Tensor, dims: Shape, keepdim: bool) -> Tensor:
    """Halves are multiplied until one factor is left."""
    shape, count = reduced_shape(input.shape, dims, keepdim), reduced_count(input.shape, dims)
    rows = input.movedim(dims, tuple(range(len(dims)))).reshape(count, *shape)
    rows = namespace.cat([rows, rows.new_ones((2 ** (count - 1).bit_length() - count, *shape))])
    while len(rows) > 1:
        rows = _product(*rows.chunk(2))
    return rows[0]


@_rule("cumprod")
def _cumprod(op: Op, input: Tensor, dim: int) -> Tensor:
    result, size, reach = input.clone(), input.shape[dim], 1
    while reach < size:
        later = result.narrow(dim, reach, size - reach) * result.narrow(dim, 0, size - reach)
        result, reach = namespace.cat([result.narrow(dim, 0, reach), later], dim), 2 * reach
    return result


@_rule("matmul", "linear", "convolution", "transposed_convolution")
def _bilinear(op: Op, left: Tensor, right: Tensor, *rest: Any) -> Any:
    inputs, attributes = (left, right, *rest[: len(op.inputs) - 2]), rest[len(op.inputs) - 2 :]
    metas = [each if each is None else meta_of(each) for each in inputs]
    common_device(op.name, *metas)
    if len({meta.dtype for meta in metas if meta is not None}) > 1:
        found = " and ".join(str(meta.dtype) for meta in metas if meta is not None)
        raise RuntimeError(f"{op.name}: the operands must have the same dtype, but got {found}; convert with .to()")
    (a, b), (c, d) = _parts(left), _parts(right)
    biases = [(None, None) if each is None else _parts(each) for each in inputs[2:]]

    def product(first: Tensor, second: Tensor, part: int | None = None) -> Tensor:
        return apply(op, (first, second, *(None if part is None else each[part] for each in biases)), attributes)

    return joined(product(a, c, 0) - product(b, d), product(a, d, 1) + product(b, c))
