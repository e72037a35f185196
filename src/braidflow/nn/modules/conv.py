"""Convolutions and transposed convolutions over one, two or three dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from braidflow.nn import functional as F
from braidflow.nn.modules.linear import reset_uniformly
from braidflow.nn.modules.module import Module
from braidflow.nn.modules.utils import Sizes, _ntuple
from braidflow.nn.parameter import empty_parameter
from braidflow.tensor import Tensor

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class _ConvNd(Module):
    """(N, in_channels, *size) -> (N, out_channels, *new size); the batch dimension is optional."""

    _dimensions: int
    _function: str
    transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        expand = _ntuple(self._dimensions)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.dilation = expand(kernel_size), expand(stride), expand(dilation)
        self.padding: Any = padding if isinstance(padding, str) else expand(padding)
        self.output_padding, self.padding_mode = expand(0), padding_mode
        self._check_options()
        rows, columns = (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        self.weight = empty_parameter(rows, columns // groups, *self.kernel_size, device=device, dtype=dtype)
        self.register_parameter("bias", empty_parameter(out_channels, device=device, dtype=dtype, wanted=bias))
        self.reset_parameters()

    def _check_options(self) -> None:
        name = type(self).__name__
        if self.groups <= 0 or self.in_channels % self.groups or self.out_channels % self.groups:
            raise ValueError(
                f"{name}: groups={self.groups} must be positive and divide both in_channels={self.in_channels} "
                f"and out_channels={self.out_channels}"
            )
        modes = _PADDING_MODES[:1] if self.transposed else _PADDING_MODES
        if self.padding_mode not in modes:
            raise ValueError(f"{name}: padding_mode must be one of {modes}, not {self.padding_mode!r}")
        if isinstance(self.padding, str) and (self.transposed or self.padding not in ("same", "valid")):
            expected = "sizes" if self.transposed else "sizes, 'same' or 'valid'"
            raise ValueError(f"{name}: padding must be {expected}, not {self.padding!r}")
        if self.padding == "same" and set(self.stride) != {1}:
            raise ValueError(f"{name}: padding='same' needs a stride of 1, not {self.stride}; give the padding's size")

    def reset_parameters(self) -> None:
        reset_uniformly(math.prod(self.weight.shape[1:]), self.weight, self.bias)

    def _edges(self) -> list[int]:
        """The padding as `F.pad` takes it: before and after each dimension, the last one first."""
        if self.padding == "same":
            totals = [spacing * (size - 1) for spacing, size in zip(self.dilation, self.kernel_size)]
        else:
            totals = [0] * self._dimensions if self.padding == "valid" else [2 * each for each in self.padding]
        return [edge for total in reversed(totals) for edge in (total // 2, total - total // 2)]

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input, padding = F.pad(input, self._edges(), mode=self.padding_mode), 0
        return getattr(F, self._function)(input, weight, bias, self.stride, padding, self.dilation, self.groups)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        parts = [f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}"]
        for name, default in (("padding", 0), ("dilation", 1), ("output_padding", 0)):
            if set(getattr(self, name)) != {default}:
                parts.append(f"{name}={getattr(self, name)}")
        if self.groups != 1:
            parts.append(f"groups={self.groups}")
        if self.bias is None:
            parts.append("bias=False")
        if self.padding_mode != "zeros":
            parts.append(f"padding_mode={self.padding_mode}")
        return ", ".join(parts)


class Conv1d(_ConvNd):
    _dimensions, _function = 1, "conv1d"


class Conv2d(_ConvNd):
    _dimensions, _function = 2, "conv2d"


class Conv3d(_ConvNd):
    _dimensions, _function = 3, "conv3d"


class _ConvTransposeNd(_ConvNd):
    """The gradient of a convolution with respect to its input, as a layer."""

    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, padding_mode, device, dtype
        )
        self.output_padding = _ntuple(self._dimensions)(output_padding)

    def _padding_for(self, input: Tensor, output_size: Sequence[int]) -> tuple[int, ...]:
        name, count = type(self).__name__, self._dimensions
        if len(output_size) not in (count, input.ndim):
            raise ValueError(f"{name}: output_size must have {count} or {input.ndim} sizes, not {list(output_size)}")
        geometry = zip(input.shape[-count:], self.stride, self.padding, self.dilation, self.kernel_size)
        smallest = [(size - 1) * step - 2 * edge + gap * (taps - 1) + 1 for size, step, edge, gap, taps in geometry]
        extra = tuple(wanted - least for wanted, least in zip(output_size[-count:], smallest))
        if not all(0 <= each < step for each, step in zip(extra, self.stride)):
            largest = [least + step - 1 for least, step in zip(smallest, self.stride)]
            raise ValueError(
                f"{name}: output_size {list(output_size)} is out of reach; an input of {list(input.shape)} gives "
                f"sizes from {smallest} to {largest}"
            )
        return extra

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extra = self.output_padding if output_size is None else self._padding_for(input, output_size)
        function = getattr(F, self._function)
        return function(input, self.weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation)


class ConvTranspose1d(_ConvTransposeNd):
    _dimensions, _function = 1, "conv_transpose1d"


class ConvTranspose2d(_ConvTransposeNd):
    _dimensions, _function = 2, "conv_transpose2d"


class ConvTranspose3d(_ConvTransposeNd):
    _dimensions, _function = 3, "conv_transpose3d"
