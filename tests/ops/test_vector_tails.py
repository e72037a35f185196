"""Kernels with a vector path of their own, at every length around a vector's."""

import numpy as np
import pytest

import braidflow as flow


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8", "int64"])
def test_flip_at_every_length(dtype):
    for length in range(1, 140):
        array = np.arange(3 * length).astype(dtype).reshape(3, length)
        np.testing.assert_array_equal(flow.tensor(array).flip(1).numpy(), array[:, ::-1])


def test_masks_at_every_length():
    random = np.random.default_rng(0)
    for length in range(1, 140):
        first, second = random.random((2, length)) < 0.5
        np.testing.assert_array_equal((flow.tensor(first) & flow.tensor(second)).numpy(), first & second)


@pytest.mark.parametrize("shape", [(2, 3, 1, 1), (2, 5, 9, 7), (1, 17, 40, 33)])
def test_global_average_of_a_row_major_image(shape):
    array = np.random.default_rng(0).standard_normal(shape, np.float32)
    result = flow.nn.functional.adaptive_avg_pool2d(flow.tensor(array), 1)
    np.testing.assert_allclose(result.numpy(), array.mean((2, 3), np.float64, keepdims=True), 1e-6)
