"""The benchmarks' networks, written once for either library, the way that users write them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


def resnet50(library, depth=1):
    """With torchvision's key names. It has `depth` times the usual number of blocks."""
    nn = library.nn

    class Bottleneck(nn.Module):
        def __init__(self, inputs, width, stride):
            super().__init__()
            self.conv1, self.bn1 = nn.Conv2d(inputs, width, 1, bias=False), nn.BatchNorm2d(width)
            self.conv2, self.bn2 = nn.Conv2d(width, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
            self.conv3, self.bn3 = nn.Conv2d(width, 4 * width, 1, bias=False), nn.BatchNorm2d(4 * width)
            self.relu = nn.ReLU(inplace=True)
            self.downsample = None
            if inputs != 4 * width:
                shortcut = nn.Conv2d(inputs, 4 * width, 1, stride, bias=False)
                self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(4 * width))

        def forward(self, x):
            out = self.relu(self.bn1(self.conv1(x)))
            out = self.relu(self.bn2(self.conv2(out)))
            out = self.bn3(self.conv3(out))
            out += x if self.downsample is None else self.downsample(x)
            return self.relu(out)

    model = nn.Sequential()
    model.conv1, model.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
    model.relu, model.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    inputs = 64
    for number, (width, count, stride) in enumerate([(64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)], 1):
        blocks = [Bottleneck(inputs, width, stride)]
        blocks += [Bottleneck(4 * width, width, 1) for _ in range(count * depth - 1)]
        model.add_module(f"layer{number}", nn.Sequential(*blocks))
        inputs = 4 * width
    model.avgpool, model.flatten, model.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 1000)
    return model


def irregular(library):
    """Shapes unlike ResNet's: odd channel counts, 5x5, groups, depthwise, dilation and biases."""
    nn = library.nn

    def block(*arguments, **options):
        return nn.Conv2d(*arguments, **options), nn.BatchNorm2d(arguments[1]), nn.ReLU()

    return nn.Sequential(
        *block(3, 27, 5, padding=2),
        nn.MaxPool2d(2),
        *block(27, 45, 5, padding=2),
        *block(45, 75, 3, stride=2, padding=1, groups=3),
        *block(75, 75, 5, padding=2, groups=75),
        *block(75, 110, 1),
        *block(110, 130, (3, 5), padding=(2, 4), dilation=2, groups=5),
        nn.AvgPool2d(2),
        *block(130, 203, 3, padding=1),
        nn.AdaptiveAvgPool2d((2, 3)),
        nn.Flatten(),
        nn.Linear(203 * 6, 1000),
    )


def gpt(library, layers=6, width=384, heads=6, tokens=256, vocabulary=96):
    """A character-level GPT without dropout, so that the libraries' losses can be compared."""
    nn = library.nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
            self.attend, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

        def forward(self, x):
            parts = self.attend(self.norm1(x)).split(width, 2)
            query, key, value = (each.view(len(x), tokens, heads, -1).transpose(1, 2) for each in parts)
            mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
            x = x + self.project(mixed.transpose(1, 2).reshape(x.shape))
            return x + self.mlp(self.norm2(x))

    class GPT(nn.Module):
        def __init__(self):
            super().__init__()
            self.characters, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(tokens, width)
            self.blocks = nn.Sequential(*(Block() for _ in range(layers)))
            self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

        def forward(self, text):
            x = self.characters(text) + self.positions(library.arange(tokens, device=text.device))
            return self.head(self.norm(self.blocks(x))).flatten(0, 1)

    return GPT()


def mobilenet(library):
    """MobileNetV2, without its dropout."""
    nn = library.nn

    def unit(inputs, outputs, size=1, stride=1, groups=1):
        convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU6(inplace=True)]

    class InvertedResidual(nn.Module):
        def __init__(self, inputs, outputs, stride, expansion):
            super().__init__()
            wide, self.adds = inputs * expansion, stride == 1 and inputs == outputs
            expand = unit(inputs, wide) if expansion > 1 else []
            self.conv = nn.Sequential(*expand, *unit(wide, wide, 3, stride, wide), *unit(wide, outputs)[:2])

        def forward(self, x):
            return x + self.conv(x) if self.adds else self.conv(x)

    layers, inputs = unit(3, 32, 3, 2), 32
    for outputs, count, stride in zip((16, 24, 32, 64, 96, 160, 320), (1, 2, 3, 4, 3, 3, 1), (1, 2, 2, 2, 1, 2, 1)):
        for index in range(count):
            layers.append(InvertedResidual(inputs, outputs, 1 if index else stride, 1 if outputs == 16 else 6))
            inputs = outputs
    return nn.Sequential(*layers, *unit(inputs, 1280), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000))


def vit(library, layers=12, width=384, heads=6):
    """ViT-Small/16."""
    nn = library.nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
            self.attend, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

        def forward(self, x):
            parts = self.attend(self.norm1(x)).reshape(*x.shape[:2], 3, heads, -1).permute(2, 0, 3, 1, 4)
            mixed = nn.functional.scaled_dot_product_attention(*parts.unbind(0))
            x = x + self.project(mixed.transpose(1, 2).reshape(x.shape))
            return x + self.mlp(self.norm2(x))

    class ViT(nn.Module):
        def __init__(self):
            super().__init__()
            self.token, self.positions = (nn.Parameter(library.zeros(1, count, width)) for count in (1, 197))
            self.patches = nn.Conv2d(3, width, 16, 16)
            self.blocks = nn.Sequential(*(Block() for _ in range(layers)))
            self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 1000)

        def forward(self, images):
            x = self.patches(images).flatten(2).transpose(1, 2)
            x = library.cat([self.token.expand(len(x), -1, -1), x], 1) + self.positions
            return self.head(self.norm(self.blocks(x))[:, 0])

    return ViT()


def densenet(library, growth=32):
    """DenseNet-121. As in torchvision, each layer joins all the earlier ones' features anew."""
    nn = library.nn

    def unit(inputs, outputs, size):
        return nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), nn.Conv2d(inputs, outputs, size, 1, size // 2, bias=False)

    class Dense(nn.ModuleList):
        def forward(self, x):
            features = [x]
            for layer in self:
                features.append(layer(library.cat(features, 1)))
            return library.cat(features, 1)

    width = 2 * growth
    layers = [nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    for stage, count in enumerate((6, 12, 24, 16)):
        if stage:
            layers += [*unit(width, width // 2, 1), nn.AvgPool2d(2)]
            width //= 2
        widths = range(width, width + count * growth, growth)
        layers.append(Dense(nn.Sequential(*unit(each, 4 * growth, 1), *unit(4 * growth, growth, 3)) for each in widths))
        width += count * growth
    head = nn.BatchNorm2d(width), nn.ReLU(True), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)
    return nn.Sequential(*layers, *head)


def unet(library, width=32, levels=4, classes=4):
    nn = library.nn

    def pair(inputs, outputs):
        sizes = (inputs, outputs), (outputs, outputs)
        units = [(nn.Conv2d(*each, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True)) for each in sizes]
        return nn.Sequential(*units[0], *units[1])

    class Level(nn.Module):
        def __init__(self, inputs, own, deeper):
            super().__init__()
            below = Level(own, 2 * own, deeper - 1) if deeper else pair(own, 2 * own)
            self.down, self.up = pair(inputs, own), pair(2 * own, own)
            self.below = nn.Sequential(nn.MaxPool2d(2), below, nn.ConvTranspose2d(2 * own, own, 2, 2))

        def forward(self, x):
            x = self.down(x)
            return self.up(library.cat([x, self.below(x)], 1))

    return nn.Sequential(Level(3, width, levels - 1), nn.Conv2d(width, classes, 1))


def lstm(library, width=256, vocabulary=96):
    """A character-level language model of two layers."""
    nn = library.nn

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.characters, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
            self.lstm = nn.LSTM(width, width, 2, batch_first=True)

        def forward(self, text):
            return self.head(self.lstm(self.characters(text))[0]).flatten(0, 1)

    return Recurrent()


def mlp(library):
    nn = library.nn
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))


class Network(NamedTuple):
    build: Callable[..., Any]
    # Of one sample.
    shape: tuple[int, ...]
    classes: int
    optimizer: str = "SGD"
    is_text: bool = False
    labels_pixels: bool = False

    def data(self, library, batch):
        random = np.random.default_rng(1)
        if self.is_text:
            inputs = random.integers(0, self.classes, (batch, *self.shape))
        else:
            inputs = random.standard_normal((batch, *self.shape), np.float32)
        shape = inputs.size if self.is_text else (batch, *self.shape[1:]) if self.labels_pixels else batch
        labels = random.integers(0, self.classes, shape)
        return library.tensor(inputs), library.tensor(labels)


NETWORKS = {
    "resnet50": Network(resnet50, (3, 224, 224), 1000),
    "irregular": Network(irregular, (3, 120, 168), 1000),
    "gpt": Network(gpt, (256,), 96, "AdamW", is_text=True),
    "mobilenet": Network(mobilenet, (3, 224, 224), 1000),
    "vit": Network(vit, (3, 224, 224), 1000, "AdamW"),
    "densenet": Network(densenet, (3, 224, 224), 1000),
    "unet": Network(unet, (3, 128, 128), 4, labels_pixels=True),
    "lstm": Network(lstm, (64,), 96, "Adam", is_text=True),
    "mlp": Network(mlp, (64,), 64, "Adam"),
}


def initialize(library, model):
    """The same weights in either library."""
    random = np.random.default_rng(0)
    with library.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1:
                deviation = (2 * len(parameter) / parameter.numel()) ** 0.5
                parameter.copy_(library.tensor(random.standard_normal(tuple(parameter.shape), np.float32) * deviation))
            elif "bias" in name:
                parameter.zero_()
    return model
