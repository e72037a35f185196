"""Helpers for testing products on a chosen target."""

import contextlib

import numpy as np
import pytest
import torch

import braidflow as flow
from braidflow.core.op import REGISTRY
from braidflow.kernel.targets.processor import cross_compiling, current_target
from tests.support import to_array


@contextlib.contextmanager
def planning_for(target):
    with pytest.MonkeyPatch.context() as patch, cross_compiling(target):
        for op in REGISTRY.values():
            patch.setattr(op, "plans", {})
            patch.setattr(op, "plans_into", {})
        yield


@contextlib.contextmanager
def plain_sums():
    with pytest.MonkeyPatch.context() as patch, planning_for(current_target()):
        patch.setenv("BRAIDFLOW_WINOGRAD", "0")
        yield


@plain_sums()
def compare_exactly(function, shapes, seed=0, dtype="bfloat16", spoil=False):
    """Plain float32 sums of small integers are exact, so results and gradients are the true ones, rounded once.

    With `spoil`, one element of each input and of the result's gradient is a NaN.
    """
    generator = np.random.default_rng(seed)

    def draw(shape):
        array = generator.integers(-12, 13, shape).astype(np.float32)
        if spoil:
            array.flat[generator.integers(array.size)] = np.nan
        return array

    arrays, found, weights = [draw(shape) for shape in shapes], [], None
    for library, element in ((flow, getattr(flow, dtype)), (torch, torch.float64)):
        inputs = [library.tensor(array, dtype=element, requires_grad=True) for array in arrays]
        result = function(library, *inputs)
        weights = draw(tuple(result.shape)) if weights is None else weights
        result.backward(library.tensor(weights, dtype=element))
        found.append([result, *(leaf.grad for leaf in inputs)])
    for ours, theirs in zip(*found):
        np.testing.assert_array_equal(to_array(ours), to_array(theirs.to(getattr(torch, dtype))))
