"""Depthwise convolution: each channel has a filter of its own, so vectors run along the channels."""

from braidflow.backends.cpu.depthwise.launch import FilterSums, can_spread, convolve, weight_gradient
from braidflow.backends.cpu.depthwise.prologue import Prologue

__all__ = ["FilterSums", "Prologue", "can_spread", "convolve", "weight_gradient"]
