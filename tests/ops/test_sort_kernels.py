import numpy as np
import pytest
import torch

import braidflow as flow
from braidflow.ops.sampling import RANDPERM
from braidflow.tensor import apply


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int64", "int8", "uint8", "bool"])
@pytest.mark.parametrize("descending", [False, True])
def test_long_lines_sort_stably(dtype, descending):
    random = np.random.default_rng(0)
    values = (random.integers(-300, 300, (3, 700, 5)) * 1.5).astype(dtype if "float" in dtype else "int64")
    values = values.astype(dtype)
    if "float" in dtype:
        values.flat[::7] = random.choice([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0], len(values.flat[::7]))
    expected = torch.tensor(values).sort(dim=1, descending=descending, stable=True)
    ours = flow.tensor(values)
    for found in (ours.sort(1, descending), *(ours.topk(k, 1, descending) for k in (1, 64, 65))):
        for own, theirs in zip(found, expected):
            np.testing.assert_array_equal(own.numpy(), theirs[:, : own.shape[1]].numpy())


@pytest.mark.parametrize("count", [1000, 600_000])
@pytest.mark.parametrize("shift", [40, 54])
def test_randperm_orders_keys_that_differ_only_in_low_bits(count, shift):
    random = np.random.default_rng(0)
    keys = (random.integers(0, 300, count) << shift) + random.permutation(count)
    np.testing.assert_array_equal(apply(RANDPERM, (flow.tensor(keys),), (flow.int64,)).numpy(), np.argsort(keys))
