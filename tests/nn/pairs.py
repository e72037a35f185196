"""Builds the same thing in both libraries, and compares what the two do."""

import numpy as np
import pytest
import torch

import braidflow as flow
from tests.support import assert_matches


def values(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def convert(library, value, requires_grad=False):
    if not isinstance(value, np.ndarray):
        return value
    return library.tensor(value, requires_grad=requires_grad and value.dtype.kind == "f")


def build(library, source):
    """Evaluates source text such as "Linear(2, 3)" with the library's layers. `t` makes a tensor."""
    return eval(source, {**vars(library.nn), "t": library.tensor})


def twins(source):
    """Our module and PyTorch's, in float64 and with the same random state."""
    ours, theirs = build(flow, source).double(), build(torch, source).double()
    with torch.no_grad():
        for seed, parameter in enumerate(theirs.parameters()):
            parameter.copy_(torch.tensor(values(*parameter.shape, seed=seed + 100)))
    ours.load_state_dict({key: flow.tensor(value.numpy()) for key, value in theirs.state_dict().items()})
    return ours, theirs


def assert_same_story(story):
    """`story(library)` must return the same from both libraries."""
    assert_matches(story(flow), story(torch))


def assert_same_error(action):
    with pytest.raises(Exception) as expected:
        action(torch)
    with pytest.raises(expected.type):
        action(flow)
