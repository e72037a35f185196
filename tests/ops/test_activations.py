import numpy as np
import pytest
import torch

import braidflow as flow
from braidflow.nn import functional
from tests.support import assert_matches

# A multiple of every vector width, since PyTorch's scalar tails treat NaN differently from its vector code.
KINKS = np.resize(np.float32([0, -0.0, 0.5, -0.5, 1, -1, 3, -3, 6, 20, 2.2, -4.1, np.nan]), 64)
IN_PLACE = "relu relu6 leaky_relu rrelu hardtanh hardsigmoid hardswish elu selu celu silu mish".split()


def with_gradient(m, name, **options):
    leaf = m.tensor(KINKS, requires_grad=True)
    target = leaf * 1
    result = getattr(m.nn.functional, name)(target, **options)
    assert (result is target) == options.get("inplace", False)
    return result, m.autograd.grad(result.sum(), leaf)


@pytest.mark.parametrize("name", [*IN_PLACE, "hardshrink", "softshrink", "softplus", "logsigmoid", "gelu"])
def test_gradients_at_kinks(name):
    assert_matches(with_gradient(flow, name), with_gradient(torch, name))


@pytest.mark.parametrize("name", IN_PLACE)
def test_inplace(name):
    assert_matches(with_gradient(flow, name, inplace=True), with_gradient(torch, name))


def test_inplace_leaky_relu_with_a_negative_slope_keeps_its_input():
    ours = with_gradient(flow, "leaky_relu", negative_slope=-2, inplace=True)
    assert_matches(ours, with_gradient(torch, "leaky_relu", negative_slope=-2))


def test_underscore_forms_work_in_place():
    values = flow.tensor([-3.0, 0.5, 3.0])
    assert functional.threshold_(functional.hardtanh_(values, -2, 2), 0, 9) is values
    assert values.tolist() == [9, 0.5, 2]


@pytest.mark.parametrize("function", [functional.relu, functional.leaky_relu])
def test_inplace_rectifiers_copy_nothing(function):
    target = flow.ones(100_000, requires_grad=True) * 2
    flow.synchronize()
    before = flow.memory.allocated()
    function(target, inplace=True)
    assert flow.memory.allocated() <= before


def test_training_rrelu_draws_slopes_and_differentiates_with_them():
    values = flow.full((1000,), -1.0, requires_grad=True)
    result = functional.rrelu(values, 0.1, 0.3, training=True)
    result.sum().backward()
    slopes = values.grad.numpy()
    np.testing.assert_array_equal(slopes, -result.detach().numpy())
    assert 0.1 <= slopes.min() < 0.12 and 0.28 < slopes.max() <= 0.3


def test_gelu_is_accurate_everywhere():
    huge = np.logspace(0, 38, 400)
    points = np.concatenate([np.linspace(-15, 15, 300_001), huge, -huge, 1 / huge]).astype(np.float32)
    found = []
    for leaf, library in ((flow.tensor(points), flow), (torch.tensor(points).double(), torch)):
        result = library.nn.functional.gelu(leaf.requires_grad_())
        found.append([result.double(), library.autograd.grad(result.sum(), leaf)[0].double()])
    assert_matches(*found, tolerance=(2e-7, 1.5e-7))


@pytest.mark.parametrize("limits", [(float("nan"), 1), (0, float("nan"))])
@pytest.mark.parametrize("inplace", [False, True])
def test_a_limit_of_hardtanh_that_is_nan_spreads(limits, inplace):
    x = flow.tensor([-1, 0.5, 7])
    result = flow.nn.functional.hardtanh(x, *limits, inplace=inplace)
    assert result.isnan().all() and (result is x) == inplace
