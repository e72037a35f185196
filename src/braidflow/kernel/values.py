"""What kernel functions compute with. Python's operators on these emit instructions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from braidflow.core import dtypes
from braidflow.core.dtypes import dtype

if TYPE_CHECKING:
    from braidflow.kernel.builder import Builder


class Node:
    """The result of an instruction."""

    __slots__ = ("builder", "number", "dtype", "lanes")

    def __init__(self, builder: Builder, element: dtype, lanes: int = 1) -> None:
        self.builder, self.dtype, self.lanes = builder, element, lanes
        self.number = next(builder.numbers)


def _binary(opcode: str, reflected: bool = False, compares: bool = False) -> Callable[[Value, Any], Value]:
    def operator(self: Value, other: Any) -> Value:
        left, right = self.builder.align(*((other, self) if reflected else (self, other)))
        return self.builder.value(opcode, dtypes.bool if compares else left.dtype, left.lanes, left, right)

    return operator


class Value(Node):
    """A scalar, or a vector of `lanes` elements.

    Operands must have one dtype; Python numbers adopt it, and scalars spread over the lanes. As in C, integer `//`
    and `%` round toward zero and must not divide by zero.
    """

    __slots__ = ()

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __floordiv__, __rfloordiv__ = _binary("quotient"), _binary("quotient", True)
    __mod__, __rmod__ = _binary("remainder"), _binary("remainder", True)
    __and__, __rand__ = _binary("and"), _binary("and", True)
    __or__, __ror__ = _binary("or"), _binary("or", True)
    __xor__, __rxor__ = _binary("xor"), _binary("xor", True)
    __lshift__, __rlshift__ = _binary("shift_left"), _binary("shift_left", True)
    __rshift__ = _binary("shift_right")
    __lt__, __le__ = _binary("less", compares=True), _binary("less_equal", compares=True)
    __gt__, __ge__ = _binary("less", True, True), _binary("less_equal", True, True)
    __eq__ = _binary("equal", compares=True)  # type: ignore[assignment]
    __ne__ = _binary("not_equal", compares=True)  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return self.builder.value("negate", self.dtype, self.lanes, self) if self.dtype.is_floating_point else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __divmod__(self, other: Any) -> tuple[Value, Value]:
        return self // other, self % other

    def __bool__(self) -> bool:
        raise TypeError("a kernel value is unknown while the kernel is built: use `select`, or `when` for a branch")

    def __index__(self) -> int:
        raise TypeError("a kernel value is unknown while the kernel is built: loop over it with the block's `range`")

    def cast(self, target: dtype) -> Value:
        """Converts the value. The 16-bit floats exist only in memory, so they mean float32 here."""
        target = dtypes.arithmetic_type(target)
        if target is self.dtype:
            return self
        if target is dtypes.bool:
            return self.__ne__(0)
        return self.builder.value("cast", target, self.lanes, self)

    def rounded(self, target: dtype) -> Value:
        """What storing the value as this type and loading it again would give."""
        value = self.cast(target)
        if value.dtype is target:
            return value
        return self.builder.value("round", value.dtype, value.lanes, value, detail=target)

    def bitcast(self, target: dtype) -> Value:
        """The same bits as another type; the lane count changes with the item size."""
        return self.builder.value("bitcast", target, self.lanes * self.dtype.itemsize // target.itemsize, self)

    def splat(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        if self.lanes != 1:
            raise TypeError(f"a vector of {self.lanes} lanes cannot be used as one of {lanes}")
        return self.builder.value("splat", self.dtype, lanes, self)

    def lane(self, index: int | Value) -> Value:
        if self.lanes == 1:
            return self
        return self.builder.value("extract", self.dtype, 1, self, self.builder.coerce(index, dtypes.int64))

    def shuffle(self, indices: Sequence[int], other: Value | None = None) -> Value:
        """Picks lanes from this vector followed by `other`."""
        if len(indices) == 1 and other is None:
            return self.lane(indices[0])
        second = self if other is None else other
        return self.builder.value("shuffle", self.dtype, len(indices), self, second, detail=tuple(indices))

    def halves(self) -> tuple[Value, Value]:
        middle = self.lanes // 2
        return self.shuffle(range(middle)), self.shuffle(range(middle, self.lanes))

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Combines the lanes pairwise, in a fixed order."""
        return self if self.lanes == 1 else combine(*self.halves()).reduce(combine)


class Variable(Node):
    """A value that loops and branches can change."""

    __slots__ = ()

    @property
    def value(self) -> Value:
        return self.builder.value("read", self.dtype, self.lanes, self)

    @value.setter
    def value(self, new: Any) -> None:
        self.builder.effect("write", self, self.builder.coerce(new, self.dtype).splat(self.lanes))


class Pointer(Node):
    """An address of elements. Loads give the arithmetic type, and stores convert to the stored one."""

    __slots__ = ()

    def __add__(self, offset: int | Value) -> Pointer:
        if type(offset) is int and offset == 0:
            return self
        return self.builder.pointer("offset", self.dtype, self, self.builder.coerce(offset, dtypes.int64))

    def __getitem__(self, offset: int | Value) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: int | Value, value: Any) -> None:
        (self + offset).store(value)

    def load(self, lanes: int = 1, mask: Value | None = None) -> Value:
        """Consecutive elements. Lanes outside the mask touch no memory and read as zero."""
        return self.builder.value("load", dtypes.arithmetic_type(self.dtype), lanes, self, mask)

    def store(self, value: Any, mask: Value | None = None) -> None:
        self.builder.effect("store", self, self._converted(value), mask)

    def stream(self, value: Value, mask: Value | None, wanted: Value) -> None:
        """CPU only: a store that passes the caches by, if it is `wanted`, whole and aligned. No line is read for it."""
        if mask is not None:
            return self.store(value, mask)
        passes = wanted & (self.address() & (min(value.lanes * self.dtype.itemsize, 64) - 1) == 0)
        with self.builder.when(passes):
            self.builder.effect("stream", self, self._converted(value))
        with self.builder.when(~passes):
            self.store(value)

    def is_apart_from(self, others: Sequence[Pointer]) -> Value:
        """CPU only: whether none of the others is the same address."""
        apart = (self.address() != other.address() for other in others)
        return functools.reduce(Value.__and__, apart, self.builder.constant(True, dtypes.bool))

    def gather(self, offsets: Value, mask: Value | None = None) -> Value:
        return self.builder.value("gather", dtypes.arithmetic_type(self.dtype), offsets.lanes, self, offsets, mask)

    def scatter(self, offsets: Value, value: Any, mask: Value | None = None) -> None:
        """Where offsets repeat, the last lane wins."""
        self.builder.effect("scatter", self, offsets, self._converted(value).splat(offsets.lanes), mask)

    def as_type(self, element: dtype) -> Pointer:
        return self.builder.pointer("offset", element, self, self.builder.constant(0, dtypes.int64))

    def address(self) -> Value:
        """CPU only: the address as an integer, for tables of rows."""
        return self.builder.value("address", dtypes.int64, 1, self)

    def prefetch(self, write: bool = False, level: int = 1) -> None:
        """CPU only: asks for the line in the given cache level. Any address is allowed."""
        self.builder.effect("prefetch", self, detail=(write, level))

    def _converted(self, value: Any) -> Value:
        return value.cast(self.dtype) if isinstance(value, Value) else self.builder.constant(value, self.dtype)
