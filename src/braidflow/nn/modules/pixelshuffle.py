"""Layers that trade channels for resolution."""

from __future__ import annotations

from braidflow.nn.modules.function_layer import FunctionLayer, calls

__all__ = ["PixelShuffle", "PixelUnshuffle"]


@calls("pixel_shuffle")
class PixelShuffle(FunctionLayer):
    """(*, C * r * r, H, W) -> (*, C, H * r, W * r)."""

    upscale_factor: int


@calls("pixel_unshuffle")
class PixelUnshuffle(FunctionLayer):
    """(*, C, H * r, W * r) -> (*, C * r * r, H, W)."""

    downscale_factor: int
