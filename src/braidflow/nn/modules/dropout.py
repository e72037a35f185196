"""Layers that zero random parts of their input in training, and do nothing in evaluation."""

from __future__ import annotations

from typing import Any

from braidflow.nn import functional as F
from braidflow.nn.modules.function_layer import FunctionLayer, calls
from braidflow.tensor import Tensor

__all__ = ["AlphaDropout", "Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "FeatureAlphaDropout"]


class _DropoutNd(FunctionLayer):
    p: float = 0.5
    inplace: bool = False

    def _configure(self, **options: Any) -> None:
        super()._configure(**options)
        if not 0 <= self.p <= 1:
            raise ValueError(f"{type(self).__name__}: the probability must be between 0 and 1, not {self.p}")

    def forward(self, input: Tensor) -> Tensor:
        return getattr(F, self._function)(input, self.p, self.training, self.inplace)

    def extra_repr(self) -> str:
        return f"p={self.p}, inplace={self.inplace}"


@calls("dropout")
class Dropout(_DropoutNd):
    """Zeroes single elements, and scales the rest by 1 / (1 - p)."""


@calls("dropout1d")
class Dropout1d(_DropoutNd):
    """Zeroes whole channels of (N, C, L)."""


@calls("dropout2d")
class Dropout2d(_DropoutNd):
    """Zeroes whole channels of (N, C, H, W)."""


@calls("dropout3d")
class Dropout3d(_DropoutNd):
    """Zeroes whole channels of (N, C, D, H, W)."""


@calls("alpha_dropout")
class AlphaDropout(_DropoutNd):
    """Keeps the mean and variance that SELU produces."""


@calls("feature_alpha_dropout")
class FeatureAlphaDropout(_DropoutNd):
    """AlphaDropout on whole channels."""
