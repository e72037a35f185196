import numpy as np
import pytest
import torch

import braidflow as flow
from tests.nn.pairs import assert_same_error, assert_same_story


def initialised(library, call, shape):
    library.manual_seed(0)
    parameter = library.nn.Parameter(library.empty(shape))
    assert eval(call, {**vars(library.nn.init), "w": parameter}) is parameter and parameter.is_leaf
    return parameter.detach()


@pytest.mark.parametrize(
    "call",
    """uniform_(w,-1,3) normal_(w,2,0.5) trunc_normal_(w,1,2,0,3) trunc_normal_(w,std=0.02) xavier_uniform_(w,2)
    xavier_normal_(w) kaiming_uniform_(w,a=2) kaiming_normal_(w,mode='fan_out',nonlinearity='relu')
    orthogonal_(w,3)""".split(),
)
def test_random_values_are_distributed_as_in_pytorch(call):
    ours, theirs = (initialised(library, call, (200, 40, 3, 3)).numpy() for library in (flow, torch))
    levels = [0.02, 0.2, 0.5, 0.8, 0.98]
    np.testing.assert_allclose(np.quantile(ours, levels), np.quantile(theirs, levels), atol=0.05 * theirs.std())


@pytest.mark.parametrize(
    "call, shape",
    [
        ("constant_(w,3)", (2,)),
        ("ones_(w)", ()),
        ("zeros_(w)", (2, 2)),
        ("eye_(w)", (2, 3)),
        ("dirac_(w)", (2, 3, 4)),
        ("dirac_(w,2)", (6, 2, 3, 2)),
        ("orthogonal_(w)", (0, 2)),
        ("xavier_normal_(w)", (0, 2)),
    ],
)
def test_fixed_values_match_pytorch(call, shape):
    assert_same_story(lambda library: initialised(library, call, shape))


@pytest.mark.parametrize("shape", [(3, 2, 4), (8, 3)])
def test_orthogonal_vectors(shape):
    matrix = initialised(flow, "orthogonal_(w,2)", shape).numpy().reshape(shape[0], -1)
    np.testing.assert_allclose(np.linalg.svd(matrix, compute_uv=False), 2, rtol=1e-6)


def test_sparse_zeroes_different_rows_of_each_column():
    zeros = initialised(flow, "sparse_(w,0.25)", (10, 30)).numpy() == 0
    assert (zeros.sum(0) == 3).all() and zeros.any(1).all()


def test_a_generator_repeats_values():
    first, second = (flow.nn.init.trunc_normal_(flow.empty(5), generator=flow.Generator().manual_seed(1)) for _ in "ab")
    assert first.tolist() == second.tolist()


@pytest.mark.parametrize("name", ["linear", "conv_transpose2d", "sigmoid", "tanh", "relu", "leaky_relu", "selu"])
def test_gains(name):
    assert_same_story(lambda library: [library.nn.init.calculate_gain(name, slope) for slope in (None, 0.2)])


@pytest.mark.parametrize(
    "call",
    "calculate_gain('gelu') calculate_gain('leaky_relu',True) kaiming_normal_(w,mode='both') xavier_normal_(w[0]) "
    "eye_(w[0]) dirac_(w) dirac_(w[None],2) orthogonal_(w[0]) sparse_(w[0],0.5)".split(),
)
def test_bad_arguments_raise_as_in_pytorch(call):
    assert_same_error(lambda library: initialised(library, call, (3, 3)))
