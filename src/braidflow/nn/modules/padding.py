"""Layers that pad the last dimensions. Sizes go in pairs, before and after, the last dimension first."""

from __future__ import annotations

from braidflow.nn import functional as F
from braidflow.nn.modules.module import Module
from braidflow.nn.modules.utils import Sizes, _ntuple
from braidflow.tensor import Tensor

__all__ = [
    "CircularPad1d",
    "CircularPad2d",
    "CircularPad3d",
    "ConstantPad1d",
    "ConstantPad2d",
    "ConstantPad3d",
    "ReflectionPad1d",
    "ReflectionPad2d",
    "ReflectionPad3d",
    "ReplicationPad1d",
    "ReplicationPad2d",
    "ReplicationPad3d",
    "ZeroPad1d",
    "ZeroPad2d",
    "ZeroPad3d",
]


class _PadNd(Module):
    _dimensions: int
    _mode: str

    def __init__(self, padding: Sizes) -> None:
        super().__init__()
        self.padding = _ntuple(2 * self._dimensions)(padding)

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, self._mode)

    def extra_repr(self) -> str:
        return str(self.padding)


class _ConstantPadNd(_PadNd):
    def __init__(self, padding: Sizes, value: float) -> None:
        super().__init__(padding)
        self.value = value

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, "constant", self.value)

    def extra_repr(self) -> str:
        return f"padding={self.padding}, value={self.value}"


class _ZeroPadNd(_ConstantPadNd):
    def __init__(self, padding: Sizes) -> None:
        super().__init__(padding, 0.0)

    extra_repr = _PadNd.extra_repr


class ConstantPad1d(_ConstantPadNd):
    _dimensions = 1


class ConstantPad2d(_ConstantPadNd):
    _dimensions = 2


class ConstantPad3d(_ConstantPadNd):
    _dimensions = 3


class ZeroPad1d(_ZeroPadNd, ConstantPad1d):
    """Zeros around (N, C, L)."""


class ZeroPad2d(_ZeroPadNd, ConstantPad2d):
    """Zeros around (N, C, H, W)."""


class ZeroPad3d(_ZeroPadNd, ConstantPad3d):
    """Zeros around (N, C, D, H, W)."""


class ReflectionPad1d(_PadNd):
    _dimensions, _mode = 1, "reflect"


class ReflectionPad2d(_PadNd):
    _dimensions, _mode = 2, "reflect"


class ReflectionPad3d(_PadNd):
    _dimensions, _mode = 3, "reflect"


class ReplicationPad1d(_PadNd):
    _dimensions, _mode = 1, "replicate"


class ReplicationPad2d(_PadNd):
    _dimensions, _mode = 2, "replicate"


class ReplicationPad3d(_PadNd):
    _dimensions, _mode = 3, "replicate"


class CircularPad1d(_PadNd):
    _dimensions, _mode = 1, "circular"


class CircularPad2d(_PadNd):
    _dimensions, _mode = 2, "circular"


class CircularPad3d(_PadNd):
    _dimensions, _mode = 3, "circular"
