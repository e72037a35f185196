"""Helpers for comparing compiled code with eager code."""

import numpy as np

import braidflow as flow
from braidflow import nn
from tests.support import TOLERANCES, dtype_name, to_array


class Trainer(nn.Graph):
    def __init__(self, model, optimizer, scheduler=None):
        super().__init__()
        self.model = model
        self.add_optimizer(optimizer, lr_sch=scheduler)

    def build(self, inputs, labels):
        loss = nn.functional.cross_entropy(self.model(inputs), labels)
        loss.backward()
        return loss


def eager_step(model, optimizer, inputs, labels):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(inputs), labels)
    loss.backward()
    optimizer.step()
    return loss


def assert_close(actual, expected):
    """Compares tensors, Python values, or nested tuples, lists and dicts of them."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, tuple | list):
        for one, other in zip(actual, expected, strict=True):
            assert_close(one, other)
    elif isinstance(expected, flow.Tensor):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if expected.is_floating_point():
            np.testing.assert_allclose(to_array(actual), to_array(expected), *TOLERANCES[dtype_name(expected)])
        else:
            np.testing.assert_array_equal(to_array(actual), to_array(expected))
    else:
        assert actual == expected
