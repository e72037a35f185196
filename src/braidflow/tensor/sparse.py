"""Row-sparse tensors: ordinary tensors whose storage lists some rows. A table's gradient is one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from braidflow._native import Handle, new_tensor, owns_storage
from braidflow.core.dtypes import can_cast
from braidflow.core.meta import SparseLayout, TensorMeta
from braidflow.core.op import Op

# The row of an entry that does not count, such as padding. Keeping those entries keeps shapes free of the data.
ABSENT = -(2**63)

# By op name: its arguments to its result, or to NotImplemented. The second table's rules take a destination first.
RULES: dict[str, Callable[..., Any]] = {}
WRITE_RULES: dict[str, Callable[..., Any]] = {}


class Rows:
    """The tensor is zero but for `values[k]` added into row `rows[k]`. Its aliases share this record.

    Records share their parts freely, and never write into them, until one is `exposed`. That one shares nothing.
    """

    __slots__ = ("rows", "values", "has_gaps", "is_coalesced", "is_exposed")
    aliases = None
    shared = borrowed = False

    def __init__(self, rows: Any, values: Any, has_gaps: bool = False, is_coalesced: bool = False) -> None:
        self.rows, self.values, self.is_exposed = rows, values, False
        # Whether a row may be ABSENT, and whether the others are known to rise strictly.
        self.has_gaps, self.is_coalesced = has_gaps, is_coalesced

    def having(self, values: Any) -> Rows:
        rows = self.rows.clone() if self.is_exposed else self.rows
        values = values.clone() if self.is_exposed and values is self.values else values
        return Rows(rows, values, self.has_gaps, self.is_coalesced)

    def present(self) -> tuple[Any, Any]:
        """The rows and values of the entries that count, to be read only."""
        if not self.has_gaps or self.rows.is_meta:
            return self.rows, self.values
        kept = (self.rows != ABSENT).nonzero().flatten()
        return self.rows.index_select(0, kept), self.values.index_select(0, kept)

    def exposed(self) -> Rows:
        """With parts that the user may hold and change."""
        if not self.is_exposed:
            self.rows, self.values = [each.clone() for each in self.present()]
            self.has_gaps, self.is_exposed = False, True
        return self

    def filled(self, value: Any) -> Any:
        """The values, with this one in the absent entries."""
        if not self.has_gaps:
            return self.values
        return self.values.masked_fill((self.rows == ABSENT).reshape(-1, *[1] * (self.values.ndim - 1)), value)

    def become(self, other: Rows) -> None:
        if self.is_exposed and not other.has_gaps and other.values._layout.meta is self.values._layout.meta:
            # What `_values()` has handed out follows the change.
            self.rows.copy_(other.rows)
            self.values.copy_(other.values)
            self.is_coalesced = other.is_coalesced
            return
        for name in self.__slots__:
            setattr(self, name, getattr(other, name))

    def wait(self, *arguments: Any) -> NoReturn:
        raise TypeError("a sparse tensor has no memory of its own; use to_dense(), or its indices and values")

    bytes = to_dlpack = read = read_later = wait
    address = nbytes = whole = local = property(wait)
    pinned = property(lambda self: False, wait)


def wrap(meta: TensorMeta, rows: Rows) -> Any:
    return new_tensor(rows, SparseLayout(meta))  # type: ignore[arg-type]


def is_among(values: Sequence[Any]) -> bool:
    return any(isinstance(each, Handle) and type(each._layout) is SparseLayout for each in values)


def parts(tensor: Any) -> list[Any]:
    """The dense tensors that stand for it."""
    return [tensor._storage.rows, tensor._storage.values] if tensor.is_sparse else [tensor]


def rebuilt(meta: TensorMeta, is_sparse: bool, given: Iterator[Any]) -> Any:
    """The inverse of `parts`. Without values there is no tensor."""
    rows, values = next(given) if is_sparse else None, next(given)
    return wrap(meta, Rows(rows, values, has_gaps=True)) if is_sparse and values is not None else values


def owned(gradient: Any) -> Any:
    """A gradient to keep. Its values are copied if another tensor shows their memory."""
    rows = gradient._storage
    is_free = owns_storage(rows.values) and rows.values.is_contiguous()
    return wrap(gradient._layout.meta, rows.having(rows.values if is_free else rows.values.clone()))


def _refusal(op: Op) -> NotImplementedError:
    return NotImplementedError(f"{op.name} does not take these sparse tensors; use to_dense(), or coalesce().values()")


def compute(op: Op, inputs: Sequence[Any], attributes: Sequence[Any]) -> Any:
    result = RULES[op.name](*inputs, *attributes) if op.name in RULES and is_among(inputs) else NotImplemented
    if result is NotImplemented:
        raise _refusal(op)
    return result


def write(op: Op, destination: Any, inputs: Sequence[Any], attributes: Sequence[Any]) -> tuple[()]:
    if op.name in WRITE_RULES and WRITE_RULES[op.name](destination, *inputs, *attributes) is not NotImplemented:
        return ()
    result = compute(op, inputs, attributes)
    if result.shape != destination.shape or result.is_sparse != destination.is_sparse:
        raise _refusal(op)
    if op.name != "copy" and not can_cast(result.dtype, destination.dtype):
        raise RuntimeError(
            f"{op.name}: result type {result.dtype} can't be cast to the output type {destination.dtype}"
        )
    if destination.is_sparse:
        destination._storage.become(result._storage.having(result._storage.values.to(destination.dtype)))
    else:
        destination.copy_(result)
    return ()
