"""Pools and resizes on seeded random arguments, and the layouts that they keep."""

import random

import numpy as np
import pytest
import torch

import braidflow as flow
import braidflow.nn.functional as F
from braidflow.core.interpolation import Interpolated
from braidflow.core.windows import Adaptive, Sliding
from braidflow.ops.windows import MAX_POOL, MAX_POOL_ROUTE, RESAMPLE
from braidflow.tensor import apply, layouts
from tests.support import assert_matches, to_array


def compare(name, shape, dtype="float64", **keywords):
    values = np.random.default_rng(0).standard_normal(shape).astype(dtype)

    def run(library):
        x = library.tensor(values, requires_grad=True)
        results = getattr(library.nn.functional, name)(x, **keywords)
        y = results[0] if isinstance(results, tuple) else results
        weights = np.random.default_rng(1).standard_normal(tuple(y.shape)).astype(dtype)
        return results, library.autograd.grad(y, x, library.tensor(weights))

    print(name, shape, keywords)
    try:
        expected = run(torch)
    except RuntimeError:
        with pytest.raises(RuntimeError):
            run(flow)
    else:
        assert_matches(run(flow), expected)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_pools_on_random_arguments(rank):
    source = random.Random(rank)

    def numbers(low, high):
        return [source.randint(low, high) for _ in range(rank)]

    def flag():
        return source.random() < 0.5

    for _ in range(60):
        shape, kernel = (2, 3, *numbers(5, 13)), numbers(1, 5)
        padding = [source.randint(0, each // 2) for each in kernel]
        window = {"kernel_size": kernel, "stride": numbers(1, 4), "padding": padding, "ceil_mode": flag()}
        compare(f"max_pool{rank}d", shape, dilation=numbers(1, 4), return_indices=flag(), **window)
        compare(f"avg_pool{rank}d", shape, count_include_pad=flag(), **window)
        compare(f"adaptive_avg_pool{rank}d", shape, output_size=numbers(1, 15))
        compare(f"adaptive_max_pool{rank}d", shape, output_size=numbers(1, 15), return_indices=True)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_resizes_on_random_arguments(mode):
    source = random.Random(0)
    for _ in range(60):
        shape, keywords = (1, 2, source.randint(3, 30), source.randint(3, 30)), {"mode": mode}
        if source.random() < 0.5:
            keywords["size"] = (source.randint(1, 50), source.randint(2, 50))
        else:
            # Just above 1 and 2, PyTorch's own forward and backward passes can disagree.
            keywords["scale_factor"] = [source.choice([0.7, 1.4, 2.4]) + source.uniform(0, 0.29) for _ in range(2)]
        if mode.startswith("bi"):
            keywords |= {"align_corners": source.random() < 0.3, "antialias": source.random() < 0.4}
        compare("interpolate", shape, "float32", **keywords)


def test_work_spread_over_many_tasks():
    compare("max_pool2d", (2, 64, 40, 41), "float32", kernel_size=3, stride=2, padding=1)
    compare("avg_pool1d", (1, 64, 3000), "float32", kernel_size=5, stride=2)


@pytest.mark.parametrize("pool", [lambda x: F.max_pool2d(x, 3, 2, 1), lambda x: F.adaptive_avg_pool2d(x, 1)])
def test_channels_stay_last(pool):
    x = flow.randn(2, 64, 12, 12)
    layouts.rearrange(x, (0, 2, 3, 1))
    before = layouts.counts.copy()
    y = pool(x.requires_grad_())
    (grad,) = flow.autograd.grad(y, x, y.detach())
    assert y.is_contiguous() and y._layout.physical[1] == 1
    assert grad._layout is x._layout
    assert layouts.counts == before


def test_long_averages_stay_accurate():
    assert F.adaptive_avg_pool1d(flow.full((1, 1, 50_000), 1000.1), 1).item() == pytest.approx(1000.1, rel=1e-7)


def test_an_absurd_size_is_refused_at_once():
    with pytest.raises(flow.OutOfMemoryError):
        F.interpolate(flow.ones(1, 1, 2), 2**45)


def test_references_agree_with_kernels():
    def both(op, inputs, attributes):
        results, expected = apply(op, inputs, attributes), op.reference(*map(to_array, inputs), *attributes)
        for one, other in zip(results, expected) if isinstance(results, tuple) else [(results, expected)]:
            np.testing.assert_allclose(to_array(one), other, atol=1e-12)
        return results

    x = flow.tensor(np.random.default_rng(0).standard_normal((2, 3, 7, 6)))
    sliding = (Sliding(7, 4, 3, 2, 1), Sliding(6, 4, 2, 1, 0, 2))
    for axes, tag_type in [(sliding, flow.uint8), ((Adaptive(7, 3), Adaptive(6, 8)), flow.int64)]:
        pooled, winners = both(MAX_POOL, (x,), (axes, tag_type))
        both(MAX_POOL_ROUTE, (x, winners), (axes, False))
        both(MAX_POOL_ROUTE, (pooled, winners), (axes, True))
    axes = (sliding[0], Interpolated(6, 9, "cubic", 6 / 9, False, False, flow.float64))
    both(RESAMPLE, (both(RESAMPLE, (x,), (axes, False)),), (axes, True))


def test_backward_frees_the_winners():
    total = F.max_pool2d(flow.ones(1, 1, 4, 4, requires_grad=True), 2).sum()
    total.backward()
    with pytest.raises(RuntimeError, match="second time"):
        total.backward()
