"""Functions of kernel values that every target has as an instruction, or nearly."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from braidflow.core import dtypes
from braidflow.kernel.builder import Builder
from braidflow.kernel.values import Value


def _builder(operands: Sequence[Any]) -> Builder:
    return next(operand.builder for operand in operands if isinstance(operand, Value))


def _emit(opcode: str, name: str, operands: Sequence[Any]) -> Value:
    aligned = _builder(operands).align(*operands)
    return aligned[0].builder.value(opcode, aligned[0].dtype, aligned[0].lanes, *aligned, detail=name)


def library(name: str, *operands: Any) -> Value:
    """A function of C's math library, called lane by lane: exact, but not for hot paths."""
    return _emit("library", name, operands)


def select(condition: Any, if_true: Any, if_false: Any) -> Value:
    """At least one of the two choices must be a kernel value."""
    builder = _builder((if_true, if_false))
    choices = builder.align(if_true, if_false)
    lanes = max(condition.lanes, choices[0].lanes)
    operands = (each.splat(lanes) for each in (builder.coerce(condition, dtypes.bool), *choices))
    return builder.value("select", choices[0].dtype, lanes, *operands)


def fma(first: Any, second: Any, addend: Any) -> Value:
    """`first * second + addend`, rounded once where the processor can."""
    first, second, addend = _builder((first, second, addend)).align(first, second, addend)
    if not first.dtype.is_floating_point:
        return first * second + addend
    return _emit("intrinsic", "fmuladd", (first, second, addend))


def pair_dot(first: Value, second: Value, addend: Value) -> Value:
    """Each int32 lane holds two bfloat16 values: adds the product of the low halves and that of the high halves.

    The instructions treat subnormal numbers as zero, and differ in how they round the float32 sums.
    """
    builder = addend.builder
    first, second = (builder.coerce(each, dtypes.int32).splat(addend.lanes) for each in (first, second))
    instruction = builder.target.pair_instruction
    if instruction is not None and addend.lanes == builder.lanes:
        return builder.value("pair_dot", dtypes.float32, addend.lanes, addend, first, second, detail=instruction)
    for halves in ((first & -0x10000, second & -0x10000), (first << 16, second << 16)):
        addend = fma(halves[0].bitcast(dtypes.float32), halves[1].bitcast(dtypes.float32), addend)
    return addend


def quad_dot(unsigned: Value, signed: Value, addend: Value) -> Value:
    """Each int32 lane holds four bytes: adds the products of the first's, without signs, and the second's."""
    builder = addend.builder
    unsigned, signed = (builder.coerce(each, dtypes.int32).splat(addend.lanes) for each in (unsigned, signed))
    instruction = builder.target.quad_instruction
    if instruction is not None and addend.lanes == builder.lanes:
        return builder.value("quad_dot", dtypes.int32, addend.lanes, addend, unsigned, signed, detail=instruction)
    for shift in (0, 8, 16, 24):
        addend += ((unsigned >> shift) & 255) * ((signed << (24 - shift)) >> 24)
    return addend


def is_nan(value: Value) -> Value:
    return value.__ne__(value)


def maximum(first: Any, second: Any) -> Value:
    """NaN if either is NaN; `first` on a tie."""
    first, second = _builder((first, second)).align(first, second)
    return select(is_nan(second), second, select(first < second, second, first))


def minimum(first: Any, second: Any) -> Value:
    """NaN if either is NaN; `first` on a tie."""
    first, second = _builder((first, second)).align(first, second)
    return select(is_nan(second), second, select(second < first, second, first))


def absolute(value: Value) -> Value:
    if value.dtype.is_floating_point:
        return _emit("intrinsic", "fabs", (value,))
    return select(value < 0, -value, value) if value.dtype.is_signed else value


def copysign(magnitude: Any, sign: Any) -> Value:
    return _emit("intrinsic", "copysign", (magnitude, sign))


def sqrt(value: Value) -> Value:
    return _emit("intrinsic", "sqrt", (value,))


def _rounded(name: str, value: Value) -> Value:
    return _emit("intrinsic", name, (value,)) if value.dtype.is_floating_point else value


def floor(value: Value) -> Value:
    return _rounded("floor", value)


def ceil(value: Value) -> Value:
    return _rounded("ceil", value)


def trunc(value: Value) -> Value:
    return _rounded("trunc", value)


def round_even(value: Value) -> Value:
    return _rounded("nearbyint", value)


def dot(first: Sequence[Any], second: Sequence[Any]) -> Any:
    """The sum of products, as for an index and its strides."""
    return sum(one * other for one, other in zip(first, second))


def unravel(index: Value, sizes: Sequence[Any]) -> list[Value]:
    """Coordinates of a row-major index. The first size is not used, so the index must be in range."""
    coordinates = []
    for size in reversed(sizes[1:]):
        index, coordinate = divmod(index, size)
        coordinates.append(coordinate)
    return [index, *reversed(coordinates)][: len(sizes)]
