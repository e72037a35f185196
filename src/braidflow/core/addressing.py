"""How index tensors pick elements out of a tensor: the one description behind every gather and scatter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from braidflow.core import shapes
from braidflow.core.shapes import Shape


class Addressing(NamedTuple):
    # The function that users called, for messages.
    name: str
    # The dimension that each index tensor selects from.
    dims: Shape
    # Where the indices' broadcast shape stands among the other dimensions. None: the one index has the tensor's rank
    # and is the whole selection's shape, as in `gather`.
    position: int | None
    # Whether negative indices count from the end.
    wraps: bool = False
    error: type[Exception] = IndexError
    # Whether results keep the input's order of strides; otherwise they are contiguous.
    keeps_order: bool = False

    def selection(self, shape: Sequence[int], index_shapes: Sequence[Sequence[int]]) -> Shape:
        """The shape of the picked elements."""
        if self.position is None:
            return tuple(index_shapes[0])
        try:
            common = shapes.broadcast(self.name, *index_shapes)
        except RuntimeError:
            listed = ", ".join(str(list(each)) for each in index_shapes)
            message = f"shape mismatch: indexing tensors could not be broadcast together with shapes {listed}"
            raise IndexError(f"{self.name}: {message}") from None
        return self._around(shape, common)

    def walked_strides(self, strides: Sequence[int], rank: int) -> Shape:
        """The tensor's stride along each of the selection's `rank` dimensions; zero where only an index moves."""
        if self.position is None:
            return shapes.replaced(strides, self.dims[0], 0)
        return self._around(strides, (0,) * (rank - len(strides) + len(self.dims)))

    def aligned(self, index: Sequence[int], rank: int, filler: int) -> Shape:
        """An index's shape or strides, extended so that it broadcasts to the selection from a tensor of `rank`."""
        return (*index, *[filler] * (0 if self.position is None else rank - len(self.dims) - self.position))

    def _around(self, values: Sequence[int], middle: Sequence[int]) -> Shape:
        others = [value for dim, value in enumerate(values) if dim not in self.dims]
        return (*others[: self.position], *middle, *others[self.position :])
