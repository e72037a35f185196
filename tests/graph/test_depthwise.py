"""Depthwise convolutions joined with their neighbours, against the same steps in eager mode."""

import copy
import math
import random

import pytest

import braidflow as flow
from braidflow import nn
from braidflow.backends.cpu.depthwise import launch
from tests.graph.support import Wrapped, assert_close, compiled

F = nn.functional
JOINED = "convolution_weight_grad"


class Scaled(nn.Module):
    """Its factors are `step` elements apart."""

    def __init__(self, channels, rank, step):
        super().__init__()
        self.register_buffer("factors", flow.randn(channels * step, *[1] * rank))
        self.step = step

    def forward(self, x):
        return F.leaky_relu(x * self.factors[:: self.step] + 0.5)


def random_block(seed):
    choose = random.Random(seed).choice
    rank, channels = choose([1, 2, 2, 2, 3]), choose([2, 8, 19, 48])
    convolution, norm = (getattr(nn, f"{name}{rank}d") for name in ("Conv", "BatchNorm"))
    kernel, stride, padding, dilation = (
        [choose(values) for _ in range(rank)] for values in ([1, 2, 3, 3], [1, 1, 2, 3], [0, 1, 1, 3], [1, 1, 1, 2])
    )
    kernel[-1], stride[-1] = choose([kernel[-1]] * 3 + [5, 9]), choose([stride[-1]] * 5 + [5])
    size = [(extent - 1) * step + choose([1, 2, 7, 19 // rank]) for extent, step in zip(kernel, dilation)]
    before = choose([[norm(channels), nn.ReLU6()], [Scaled(channels, rank, choose([1, 2]))], [nn.SiLU()]])
    depthwise = convolution(channels, channels, kernel, stride, padding, dilation, channels, choose([False, True]))
    layers = convolution(3, channels, 1, bias=False), *before, depthwise, choose([nn.Identity(), nn.Tanh()])
    return nn.Sequential(*layers).to(choose([flow.float32, flow.float64])), (3, 3, *size)


def step_in_graph(model, x, loss=lambda y: y.sin().mean()):
    """The names of the graph's kernels."""
    graph = Wrapped(lambda x: loss(model(x)).backward(), flow.optim.SGD(model.parameters(), 0.5))
    graph.model = model
    graph(x)
    return [node.name for node in graph._Graph__cache.latest.plan.computation.nodes]


def step_eagerly(model, x, loss=lambda y: y.sin().mean()):
    loss(model(x)).backward()
    flow.optim.SGD(model.parameters(), 0.5).step()


@pytest.mark.parametrize("smallest_tasks", [False, True])
@pytest.mark.parametrize("seed", range(40))
def test_a_random_block(seed, smallest_tasks, monkeypatch):
    if smallest_tasks:
        monkeypatch.setattr(launch, "_STAGED_SHARE", 0)
    model, shape = random_block(seed)
    twin, x = copy.deepcopy(model), flow.randn(shape, dtype=model[0].weight.dtype)
    names = step_in_graph(model, x)
    step_eagerly(twin, x)
    assert_close(model.state_dict(), twin.state_dict())
    assert any(JOINED in name and "transposed_convolution" in name for name in names)


def block(channels=16, stride=1):
    depthwise = nn.Conv2d(channels, channels, 3, stride, 1, groups=channels, bias=False)
    return nn.Sequential(nn.Conv2d(3, channels, 1, bias=False), nn.BatchNorm2d(channels), nn.ReLU6(), depthwise)


@pytest.mark.parametrize("stride", [1, 2])
def test_the_normalized_image_is_never_stored(stride):
    model, x = block(96, stride), flow.randn(4, 3, 40, 42)
    twin = copy.deepcopy(model)
    assert "batch_norm_apply+hardtanh" not in step_in_graph(model, x)
    step_eagerly(twin, x)
    assert_close(model.state_dict(), twin.state_dict())


def test_an_image_with_another_reader_is_stored():
    model, x = block(), flow.randn(2, 3, 9, 9)
    twin = copy.deepcopy(model)

    def function(model):
        image = model[:3](x)
        return model[3](image) @ image

    assert_close(compiled(function)(model), function(twin))


def test_the_halves_of_a_compiled_function():
    model, x = block(), flow.randn(2, 3, 9, 9)
    found = [flow.autograd.grad(each(x).sin().mean(), [*model.parameters()]) for each in (compiled(model), model)]
    assert_close(*found)


@pytest.mark.parametrize("stride", [1, 2])
def test_bfloat16(stride):
    model, x = block(24, stride).bfloat16(), flow.randn(2, 3, 12, 12).bfloat16()
    twin = copy.deepcopy(model)
    step_in_graph(model, x)
    step_eagerly(twin, x)
    assert_close(model.state_dict(), twin.state_dict())


def test_an_infinite_pixel_reaches_only_the_taps_that_meet_it():
    x, weight = flow.ones(1, 8, 8, 8), flow.ones(8, 1, 3, 3, requires_grad=True)
    x[0, 0, 0, 0] = math.inf
    x.requires_grad_()

    def function(x, weight):
        return F.conv2d(x, weight, padding=1, groups=8)

    found = [flow.autograd.grad(each(x, weight).sum(), (x, weight)) for each in (compiled(function), function)]
    assert_close(*found)
    assert found[0][1].isinf().sum() == 4 and not found[0][1].isnan().any()
