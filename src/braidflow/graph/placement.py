"""Where a value lies while a plan runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from braidflow.core import strides
from braidflow.core.frames import Frame, lie_alike
from braidflow.core.meta import Layout
from braidflow.graph.ir import Value


@dataclass(eq=False)
class Buffer:
    """A run of memory: an input's or a constant's, if it has a `source`, and otherwise the plan's own."""

    size: int
    # Of the tensor that stands for it, if it is passed in or out.
    layout: Layout | None = None
    source: Value | None = None
    # The position of the last node that reads what it holds now.
    needed_until: float = -1


class Place(NamedTuple):
    buffer: Buffer
    layout: Layout
    # In bytes.
    offset: int = 0

    @staticmethod
    def fresh(layout: Layout, source: Value | None = None) -> Place:
        return Place(Buffer(layout.span * layout.meta.dtype.itemsize, layout, source), layout)

    @property
    def is_dense(self) -> bool:
        return strides.is_dense(self.layout.meta.shape, self.layout.physical)

    @property
    def fills_buffer(self) -> bool:
        return self.is_dense and self.layout.meta.numel * self.layout.meta.dtype.itemsize == self.buffer.size

    def matches(self, layout: Layout) -> bool:
        """Whether its elements lie as this layout's would."""
        return lie_alike(self.layout, layout)

    def through(self, frame: Frame) -> Place | None:
        """None when strides cannot reach the frame's elements."""
        found = frame.within(self.layout)
        return found and Place(self.buffer, found[0], self.offset + found[1])
