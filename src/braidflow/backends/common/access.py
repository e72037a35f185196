"""How the generic kernels reach an operand along their vector dimension."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from braidflow.backends.common.operand import POSITION, Operand
from braidflow.core import dtypes
from braidflow.core.dtypes import dtype
from braidflow.core.meta import number_meta
from braidflow.kernel import Builder, Value

Kind = Literal["unit", "reversed", "broadcast", "strided", "number", "position"]
_KINDS: dict[int, Kind] = {1: "unit", -1: "reversed", 0: "broadcast"}


class Access(NamedTuple):
    """The part of an operand that a kernel is specialised on."""

    kind: Kind
    dtype: dtype


def as_operand(source: Operand | float, shape: Sequence[int]) -> Operand:
    """`source` broadcast to the shape. A constant gets a stand-in: see `sources_by_name`."""
    if not isinstance(source, Operand):
        meta = number_meta(source)
        assert meta is not None
        source = Operand(POSITION, meta.dtype, (), (), is_number=True)
    return source.expand(shape)


def positions(shape: Sequence[int], strides: Sequence[int]) -> Operand:
    """An int64 operand whose value at each element is the sum of its coordinates times `strides`."""
    return Operand(POSITION, dtypes.int64, tuple(shape), tuple(strides))


def describe(operand: Operand, stride: int) -> Access:
    if operand.is_number or operand.slot == POSITION:
        return Access("number" if operand.is_number else "position", operand.dtype)
    return Access(_KINDS.get(stride, "strided"), operand.dtype)


def sources_by_name(sources: Sequence[Operand | float]) -> dict[str, Any]:
    """The launch arguments that `Cursor` declares."""
    return {f"operand{index}": source for index, source in enumerate(sources)}


class Cursor:
    """One operand inside a kernel. `start` is an element offset; `column` counts along the vector dimension."""

    def __init__(self, builder: Builder, index: int, access: Access, column_stride: Value) -> None:
        self.builder, self.kind, self.stride = builder, access.kind, column_stride
        self.streams: Value | None = None
        name = f"operand{index}"
        if access.kind == "number":
            self.number = builder.real(name) if access.dtype.is_floating_point else builder.integer(name)
            self.number = self.number.cast(access.dtype)
        elif access.kind != "position":
            self.pointer = builder.buffer(name, access.dtype)

    def stream_unless_among(self, inputs: Sequence[Cursor], wanted: Value) -> None:
        """Stores then pass the caches by. In place that would cost time, since the lines are there already."""
        self.streams = wanted & self.pointer.is_apart_from([each.pointer for each in inputs if each.kind == "unit"])

    def uniform(self, start: Any) -> Value | None:
        """The value, if it is the same in every column."""
        if self.kind == "number":
            return self.number
        return self.pointer[start] if self.kind == "broadcast" else None

    def load(self, start: Any, column: Value, mask: Value | None) -> Value:
        lanes = self.builder.lanes
        if self.kind == "unit":
            return (self.pointer + start + column).load(lanes, mask)
        if self.kind == "reversed" and mask is None:
            return (self.pointer + (start - column - (lanes - 1))).load(lanes).shuffle(range(lanes)[::-1])
        if self.kind in ("strided", "reversed"):
            return (self.pointer + (start + column * self.stride)).gather(self._steps(), mask)
        if self.kind == "position":
            return self._steps() + (start + column * self.stride)
        value = self.uniform(start)
        assert value is not None
        return value.splat(lanes)

    def store(self, start: Any, column: Value, value: Value, mask: Value | None) -> None:
        if self.kind == "unit" and self.streams is not None:
            (self.pointer + start + column).stream(value.splat(self.builder.lanes), mask, self.streams)
        elif self.kind == "unit":
            (self.pointer + start + column).store(value.splat(self.builder.lanes), mask)
        else:
            (self.pointer + (start + column * self.stride)).scatter(self._steps(), value, mask)

    def _steps(self) -> Value:
        return self.builder.iota(self.builder.lanes) * self.stride
