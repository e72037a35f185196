"""Seeded random convolutions and products, at sizes that cross every block, panel and tile boundary."""

import contextlib
import random

import numpy as np
import pytest
import torch

import braidflow as flow
from tests.backends.support import plain_sums
from tests.support import to_array


def compare(function, shapes, seed):
    """Results and gradients in float32, against PyTorch's float64, relative to each one's typical size."""
    generator = np.random.default_rng(seed)
    arrays = [generator.standard_normal(shape).astype(np.float32) for shape in shapes]
    found, weights = [], None
    for library, dtype in ((flow, flow.float32), (torch, torch.float64)):
        inputs = [library.tensor(array, dtype=dtype, requires_grad=True) for array in arrays]
        result = function(library, *inputs)
        if weights is None:
            weights = generator.standard_normal(tuple(result.shape)).astype(np.float32)
        result.backward(library.tensor(weights, dtype=dtype))
        found.append([to_array(each) for each in (result, *(leaf.grad for leaf in inputs))])
    for ours, theirs in zip(*found):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5 * max(1, np.sqrt(np.mean(theirs**2))))


def random_convolution(seed):
    choose = random.Random(seed).choice
    groups = choose([1, 1, 1, 2, 3, 19])
    inputs, outputs = (choose([1, 2, 3, 7, 16, 33, 64, 70] if groups < 19 else [1, 1, 2]) * groups for _ in range(2))
    kernel, stride, padding, dilation = (
        (choose(values), choose(values)) for values in ([1, 2, 3, 3, 5], [1, 1, 2, 3], [0, 1, 2, 4], [1, 1, 2])
    )
    size = [(extent - 1) * step + choose([1, 2, 7, 18]) for extent, step in zip(kernel, dilation)]
    shapes = [(choose([1, 2, 5]), inputs, *size), (outputs, inputs // groups, *kernel), (outputs,)]
    return lambda m, *tensors: m.nn.functional.conv2d(*tensors, stride, padding, dilation, groups), shapes


@pytest.mark.parametrize("seed", range(60))
def test_random_convolution(seed):
    compare(*random_convolution(seed), seed)


@pytest.mark.parametrize(
    ("image", "weight", "stride", "padding"),
    [
        ((2, 3, 96, 100), (64, 3, 7, 7), 2, 3),
        ((3, 64, 30, 29), (64, 64, 3, 3), 1, 1),
        ((3, 130, 13, 15), (150, 130, 3, 3), 1, 1),
        ((5, 512, 7, 7), (256, 512, 3, 3), 1, 1),
        ((2, 256, 14, 14), (256, 256, 3, 3), 2, 1),
        ((4, 64, 28, 28), (256, 64, 1, 1), 1, 0),
        ((9, 1300, 7, 7), (600, 1300, 1, 1), 1, 0),
        ((2, 256, 15, 14), (512, 256, 1, 1), 2, 0),
    ],
)
@pytest.mark.parametrize("setting", [contextlib.nullcontext, plain_sums])
def test_large_convolution(image, weight, stride, padding, setting):
    with setting():
        compare(lambda m, x, w: m.nn.functional.conv2d(x, w, None, stride, padding), [image, weight], 0)


def test_large_depthwise_convolution():
    compare(lambda m, x, w: m.nn.functional.conv2d(x, w, None, 1, 1, 1, 40), [(3, 40, 61, 57), (40, 1, 3, 3)], 0)


def random_matmul(seed):
    choose = random.Random(seed).choice
    rows, depth, columns = (choose([1, 2, 5, 16, 47, 64, 130, 421, 1500]) for _ in range(3))
    batch = choose([(), (3,)]) if rows * depth * columns < 1e7 else ()
    turn_left, turn_right = choose([False, True]), choose([False, True])
    shapes = [
        (*batch, *[rows, depth][:: -1 if turn_left else 1]),
        (*batch, *[depth, columns][:: -1 if turn_right else 1]),
    ]
    return lambda m, x, y: (x.mT if turn_left else x) @ (y.mT if turn_right else y), shapes


@pytest.mark.parametrize("seed", range(30))
def test_random_matmul(seed):
    compare(*random_matmul(seed), seed)


def test_product_over_nothing_is_zero_in_reused_memory():
    flow.full((4, 3), float("nan"))
    assert (flow.ones(4, 0) @ flow.ones(0, 3)).tolist() == [[0.0] * 3] * 4


def test_batch_norm_statistics_far_from_zero():
    values = np.random.default_rng(0).normal(1e4, 0.1, (64, 3, 40, 40)).astype(np.float32)
    mean, variance = flow.zeros(3), flow.zeros(3)
    flow.nn.functional.batch_norm(flow.tensor(values), mean, variance, training=True, momentum=1)
    np.testing.assert_allclose(mean.numpy(), values.mean((0, 2, 3), np.float64), rtol=1e-7)
    np.testing.assert_allclose(variance.numpy(), values.var((0, 2, 3), np.float64, ddof=1), rtol=1e-6)
