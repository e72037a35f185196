"""Tests written once as `scenario(m)`, where `m` is the library, with PyTorch as the judge."""

import gc
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import braidflow as flow
from tests.support import assert_matches

# For tests that state their own expectation: running them on PyTorch too shows that it is the right one.
both = pytest.mark.parametrize("m", [flow, torch], ids=["braidflow", "torch"])


def like_pytorch(scenario):
    """The test that `scenario` returns the same from both libraries."""

    def test():
        theirs = scenario(torch)
        assert theirs is not None
        assert_matches(scenario(flow), theirs, strides=True)

    return test


def values(m, *shape, seed=0):
    return m.tensor(np.random.default_rng(seed).uniform(0.5, 2, shape))


def leaf(m, *shape, seed=0):
    return values(m, *shape, seed=seed).requires_grad_()


@contextmanager
def without_collector():
    """Inside, only reference counts free memory."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
