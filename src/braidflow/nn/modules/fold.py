"""Conversions between an image and its sliding blocks."""

from __future__ import annotations

from braidflow.nn.modules.function_layer import FunctionLayer, calls
from braidflow.nn.modules.utils import Sizes

__all__ = ["Fold", "Unfold"]


@calls("unfold")
class Unfold(FunctionLayer):
    """(N, C, H, W) -> (N, C * kernel elements, blocks)."""

    kernel_size: Sizes
    dilation: Sizes = 1
    padding: Sizes = 0
    stride: Sizes = 1


@calls("fold")
class Fold(FunctionLayer):
    """(N, C * kernel elements, blocks) -> (N, C, *output_size), summing where blocks overlap."""

    output_size: Sizes
    kernel_size: Sizes
    dilation: Sizes = 1
    padding: Sizes = 0
    stride: Sizes = 1
