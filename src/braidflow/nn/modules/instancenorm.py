"""Instance normalization."""

from __future__ import annotations

import warnings
from typing import Any

from braidflow.nn import functional as F
from braidflow.nn.modules.batchnorm import _NormBase
from braidflow.tensor import Tensor

__all__ = ["InstanceNorm1d", "InstanceNorm2d", "InstanceNorm3d"]


class _InstanceNorm(_NormBase):
    """Normalizes each channel of each sample of (N, C, *). The batch dimension is optional."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        batch = input if input.ndim == self._ranks[-1] else input.unsqueeze(0)
        if batch.shape[1] != self.num_features:
            problem = f"{type(self).__name__}: expected {self.num_features} channels (got shape {list(input.shape)})"
            if self.affine:
                raise ValueError(problem)
            warnings.warn(problem, stacklevel=3)
        from_input = self.training or not self.track_running_stats
        output = F.instance_norm(
            batch,
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            from_input,
            self.momentum or 0.0,
            self.eps,
        )
        return output if batch is input else output.squeeze(0)


class InstanceNorm1d(_InstanceNorm):
    _ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    _ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    _ranks = (4, 5)
