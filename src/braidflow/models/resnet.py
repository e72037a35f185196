"""Residual networks (He et al., 2015), with the state-dict keys of torchvision's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from braidflow import nn
from braidflow.tensor import Tensor

__all__ = ["BasicBlock", "Bottleneck", "ResNet", "resnet18", "resnet34", "resnet50", "resnet101", "resnet152"]

NormLayer = Callable[[int], nn.Module]


def _convolution(
    inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1, dilation: int = 1
) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, dilation * (size // 2), dilation, groups, bias=False)


class BasicBlock(nn.Module):
    """Two 3x3 convolutions beside a shortcut."""

    expansion = 1

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        downsample: nn.Module | None = None,
        groups: int = 1,
        base_width: int = 64,
        dilation: int = 1,
        norm_layer: NormLayer | None = None,
    ) -> None:
        super().__init__()
        if (groups, base_width) != (1, 64):
            raise ValueError(f"BasicBlock needs groups=1 and base_width=64, not {groups} and {base_width}")
        norm_layer = norm_layer or nn.BatchNorm2d
        self.conv1 = _convolution(inplanes, planes, 3, stride, dilation=dilation)
        self.bn1 = norm_layer(planes)
        self.relu = nn.ReLU(inplace=True)
        self.conv2 = _convolution(planes, planes, 3, dilation=dilation)
        self.bn2 = norm_layer(planes)
        self.downsample = downsample
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.bn2(self.conv2(out))
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


class Bottleneck(nn.Module):
    """1x1, 3x3 and 1x1 convolutions beside a shortcut. The stride is on the 3x3 one ("v1.5")."""

    expansion = 4

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        downsample: nn.Module | None = None,
        groups: int = 1,
        base_width: int = 64,
        dilation: int = 1,
        norm_layer: NormLayer | None = None,
    ) -> None:
        super().__init__()
        norm_layer = norm_layer or nn.BatchNorm2d
        width = planes * base_width // 64 * groups
        self.conv1 = _convolution(inplanes, width, 1)
        self.bn1 = norm_layer(width)
        self.conv2 = _convolution(width, width, 3, stride, groups, dilation)
        self.bn2 = norm_layer(width)
        self.conv3 = _convolution(width, planes * self.expansion, 1)
        self.bn3 = norm_layer(planes * self.expansion)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = downsample
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.relu(self.bn2(self.conv2(out)))
        out = self.bn3(self.conv3(out))
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


class ResNet(nn.Module):
    """Images (N, 3, H, W) -> logits (N, num_classes). `layers` counts the blocks of the four stages."""

    def __init__(
        self,
        block: type[BasicBlock] | type[Bottleneck],
        layers: Sequence[int],
        num_classes: int = 1000,
        zero_init_residual: bool = False,
        groups: int = 1,
        width_per_group: int = 64,
        replace_stride_with_dilation: Sequence[bool] | None = None,
        norm_layer: NormLayer | None = None,
    ) -> None:
        super().__init__()
        dilated = (False, *(replace_stride_with_dilation or (False,) * 3))
        if len(layers) != 4 or len(dilated) != 4:
            raise ValueError(
                f"ResNet needs 4 entries in layers and 3 in replace_stride_with_dilation, but got {layers} and "
                f"{replace_stride_with_dilation}"
            )
        norm_layer = norm_layer or nn.BatchNorm2d
        self.conv1 = _convolution(3, 64, 7, stride=2)
        self.bn1 = norm_layer(64)
        self.relu = nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(kernel_size=3, stride=2, padding=1)
        channels, dilation = 64, 1
        for stage, count in enumerate(layers):
            planes, stride = 64 << stage, 1 if stage == 0 or dilated[stage] else 2
            outputs = planes * block.expansion
            shortcut = None
            if stride != 1 or channels != outputs:
                shortcut = nn.Sequential(_convolution(channels, outputs, 1, stride), norm_layer(outputs))
            first = block(channels, planes, stride, shortcut, groups, width_per_group, dilation, norm_layer)
            channels, dilation = outputs, dilation * (2 if dilated[stage] else 1)
            rest = [
                block(channels, planes, 1, None, groups, width_per_group, dilation, norm_layer)
                for _ in range(count - 1)
            ]
            self.add_module(f"layer{stage + 1}", nn.Sequential(first, *rest))
        self.avgpool = nn.AdaptiveAvgPool2d((1, 1))
        self.fc = nn.Linear(channels, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
            elif zero_init_residual and isinstance(module, block):
                # Each block then starts as the identity.
                scale = (module.bn3 if isinstance(module, Bottleneck) else module.bn2).weight
                if scale is not None:
                    nn.init.zeros_(scale)

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(self.avgpool(x).flatten(1))


def _untrained(block: Any, layers: Sequence[int], weights: Any = None, progress: bool = True, **options: Any) -> ResNet:
    if weights is not None:
        raise ValueError(f"weights={weights!r}: nothing is downloaded; pass a checkpoint to load_state_dict() instead")
    return ResNet(block, layers, **options)


def resnet18(**options: Any) -> ResNet:
    return _untrained(BasicBlock, (2, 2, 2, 2), **options)


def resnet34(**options: Any) -> ResNet:
    return _untrained(BasicBlock, (3, 4, 6, 3), **options)


def resnet50(**options: Any) -> ResNet:
    return _untrained(Bottleneck, (3, 4, 6, 3), **options)


def resnet101(**options: Any) -> ResNet:
    return _untrained(Bottleneck, (3, 4, 23, 3), **options)


def resnet152(**options: Any) -> ResNet:
    return _untrained(Bottleneck, (3, 8, 36, 3), **options)
