"""Helpers for comparing compiled code with eager code."""

import contextlib
import os
import sys
from unittest import mock

import numpy as np
import pytest

import braidflow as flow
from braidflow import nn
from braidflow.graph.plan import Plan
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


class Wrapped(nn.Graph):
    """A graph of any function or module, which trains if it has optimizers."""

    def __init__(self, function, *optimizers):
        super().__init__()
        self.function = function
        for optimizer in optimizers:
            self.add_optimizer(optimizer)

    def build(self, *arguments, **keywords):
        return self.function(*arguments, **keywords)


def compiled(function):
    return flow.compile(function, fullgraph=True)


both_compilers = pytest.mark.parametrize("compiler", [Wrapped, compiled], ids=["graph", "compile"])


def small_model(*middle):
    flow.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 3)).double()


def batches(count, size=8):
    generator = flow.Generator().manual_seed(1)
    return [
        (flow.randn(size, 4, dtype=flow.float64, generator=generator), flow.randint(3, (size,), generator=generator))
        for _ in range(count)
    ]


def next_line():
    """A pattern for the caller's next line, as messages name it."""
    frame = sys._getframe(1)
    return rf"{os.path.basename(frame.f_code.co_filename)}', line {frame.f_lineno + 1}\b"


@contextlib.contextmanager
def counting_plans():
    """Gives a list that gains the name of each plan that is built, apart from those that fold constants."""
    names, initialize = [], Plan.__init__

    def counted(self, name, computation):
        names.extend([name] if name != "constants" else [])
        initialize(self, name, computation)

    with mock.patch.object(Plan, "__init__", counted):
        yield names
