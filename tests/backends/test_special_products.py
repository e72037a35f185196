"""Depthwise strips and streamed matrices, exactly, at the edges of their blocks."""

import dataclasses
import random

import numpy as np
import pytest
import torch

import braidflow as flow
from braidflow.kernel.targets.processor import host_target
from tests.backends.support import compare_exactly, planning_for
from tests.backends.test_products import compare
from tests.support import to_array


@pytest.mark.parametrize("seed", range(24))
def test_random_depthwise_convolution(seed):
    draw = random.Random(seed)
    rank, channels = draw.choice([1, 2, 2, 3]), draw.choice([5, 16, 43])
    kernel = [draw.randint(1, 3) for _ in range(rank - 1)] + [draw.choice([1, 3, 4, 7, 9])]
    stride, dilation = [draw.choice([1, 1, 2, 3, 5]) for _ in kernel], [draw.choice([1, 1, 2]) for _ in kernel]
    padding = [draw.randint(0, size) for size in kernel]
    image = [size * step + draw.randint(0, 30 // rank) for size, step in zip(kernel, dilation)]

    def convolve(m, x, w, b):
        return getattr(m.nn.functional, f"conv{rank}d")(x, w, b, stride, padding, dilation, channels)

    compare_exactly(convolve, [(2, channels, *image), (channels, 1, *kernel), (channels,)], seed, "float32")


def test_a_strip_that_overhangs_the_image_meets_no_infinity():
    grads = []
    for library in (flow, torch):
        image, weight = library.ones(1, 8, 3, 13), library.ones(8, 1, 3, 3, requires_grad=True)
        image[..., -1] = np.inf
        library.nn.functional.conv2d(image, weight, groups=8).sum().backward()
        grads.append(to_array(weight.grad))
    np.testing.assert_array_equal(*grads)


@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise_epilogues(stride):
    def gradients(library, compiles):
        nn, generator = library.nn, np.random.default_rng(0)
        depthwise = nn.Conv2d(44, 44, 3, stride, 1, groups=44, bias=False)
        model = nn.Sequential(nn.BatchNorm2d(44), nn.Tanh(), depthwise, nn.BatchNorm2d(44), nn.Tanh())
        for parameter in model.parameters():
            parameter.data = library.tensor(generator.standard_normal(tuple(parameter.shape), np.float32))
        image = library.tensor(generator.standard_normal((3, 44, 37, 41), np.float32))
        image = image.contiguous(memory_format=library.channels_last)
        (library.compile(model) if compiles else model)(image).square().sum().backward()
        return [to_array(each.grad) for each in model.parameters()]

    for ours, theirs in zip(gradients(flow, True), gradients(torch, False)):
        np.testing.assert_allclose(ours, theirs, 0, 1e-3 * np.abs(theirs).max())


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("rows", [1, 2, 3, 4])
@pytest.mark.parametrize("depth, columns", [(131, 333), (7, 5001), (20001, 1), (1, 17000)])
def test_few_rows_against_a_large_matrix(rows, depth, columns, dtype):
    """The input's gradient reads the matrix along its other dimension."""
    shapes = [(rows, depth), (columns, depth), (columns,)]
    compare_exactly(lambda m, x, w, b: m.nn.functional.linear(x, w, b), shapes, dtype=dtype)


@pytest.mark.parametrize("seed", range(30))
def test_convolutions_of_tiny_images_with_many_channels(seed):
    """Each phase of their gradient may be a product of few rows, with one tap's weights."""
    choose = random.Random(seed).choice
    kernel, stride, groups = choose([1, 2, 3, 3]), choose([1, 2, 2, 3]), choose([1, 1, 1, 2])
    padding = choose([0, kernel // 2, kernel // 2])
    image = [max(kernel - 2 * padding, 1) + choose([0, 1, 1, 2]) for _ in range(2)]
    shapes = [(choose([1, 2, 3]), 136 * groups, *image), (150 * groups, 136, kernel, kernel), (150 * groups,)]
    compare_exactly(lambda m, *each: m.nn.functional.conv2d(*each, stride, padding, 1, groups), shapes, seed, "float32")


def test_a_streamed_product_with_an_epilogue():
    x, weight = flow.randn(3, 200), flow.randn(150, 200)

    def function(x):
        result = flow.relu(flow.nn.functional.linear(x, weight) + 1)
        return result, result.sum(0)

    for ours, eager in zip(flow.compile(function)(x), function(x)):
        np.testing.assert_allclose(ours.numpy(), eager.numpy(), 1e-6, 1e-5)


def test_the_kernels_for_wider_vectors():
    """LLVM splits the vectors, so any processor can run the tiles that AVX-512 would get."""
    with planning_for(dataclasses.replace(host_target(), vector_bytes=64, registers=32, quad_instruction=None)):
        compare(lambda m, x, w: m.nn.functional.conv2d(x, w, None, 1, 1), [(3, 75, 31, 13), (90, 75, 3, 3)], 0)
        compare(lambda m, x, w: m.nn.functional.conv2d(x, w, None, 2, 1, 1, 43), [(2, 43, 19, 23), (43, 1, 3, 3)], 0)
        compare(lambda m, x, w: m.nn.functional.linear(x, w), [(3, 131), (333, 131)], 0)
        compare(lambda m, x, w: m.nn.functional.linear(x, w), [(700, 131), (333, 131)], 0)


@pytest.mark.parametrize("channels", [3, 4])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_images_of_few_channels_move_to_channels_last(channels, dtype):
    array = np.arange(2 * channels * 11 * 27).astype(dtype).reshape(2, channels, 11, 27)
    np.testing.assert_array_equal(flow.tensor(array).contiguous(memory_format=flow.channels_last).numpy(), array)
