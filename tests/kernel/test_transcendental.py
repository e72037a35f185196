"""The float32 polynomials against float64 results: error bounds, and the values that must be exact."""

import numpy as np
import pytest
import torch

import braidflow as flow

# The bound in units in the last place, and the range that gets dense samples.
FUNCTIONS = {
    "exp": (1.5, -105, 90),
    "expm1": (2, -2, 2),
    "log": (1.5, 0, 3),
    "log1p": (1.5, -1, 3),
    "tanh": (1.5, -3, 3),
    "erf": (1.5, -4.5, 4.5),
    "erfinv": (4, -1, 1),
    "sin": (2, -100, 100),
    "cos": (2, -100, 100),
}
LIMITS = np.finfo(np.float32)
EDGES = np.float32(
    [0, 1, 2, 3, 0.5, 2.5, np.inf, np.nan, LIMITS.max, LIMITS.tiny, LIMITS.smallest_subnormal, 2**24 - 1]
)
EDGES = np.concatenate([EDGES, -EDGES])


def across_all_floats(step):
    return np.arange(0, 2**32, step, dtype=np.uint64).astype(np.uint32).view(np.float32)


def around(centres):
    bits = np.float32(centres).view(np.int32)[:, None] + np.arange(-300, 300, dtype=np.int32)
    return bits.view(np.float32).ravel()


def largest_error(name, *arguments):
    """In units in the last place. NaN, infinities and the sign of zero must be exactly right."""
    ours = getattr(flow, name)(*map(flow.tensor, arguments)).numpy()
    exact = getattr(torch, name)(*(torch.tensor(each).double() for each in arguments))
    exact, rounded = exact.numpy(), exact.float().numpy()
    finite, numbers = np.isfinite(rounded), ~np.isnan(rounded)
    np.testing.assert_array_equal(ours[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(ours[numbers]), np.signbit(rounded[numbers]))
    unit = np.ldexp(1.0, np.frexp(np.maximum(np.abs(exact[finite]), LIMITS.tiny))[1] - 24)
    return np.max(np.abs(ours[finite] - exact[finite]) / unit)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_error_bound(name):
    bound, low, high = FUNCTIONS[name]
    dense = np.random.default_rng(0).uniform(low, high, 300_000).astype(np.float32)
    # Where the formulas change, and where results overflow or become subnormal.
    seams = around([0.3466, 0.625, 0.7071, 0.9966, 1, 1.4142, 4, 88.7228, -87.3365, -103.972, -1, 2**-25, 2**20])
    assert largest_error(name, np.concatenate([EDGES, across_all_floats(9973), dense, seams])) <= bound


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_multiples_of_half_pi_keep_their_digits(name):
    assert largest_error(name, np.float32(np.arange(700_000) * (np.pi / 2))) <= FUNCTIONS[name][0]


def test_a_huge_angle_does_not_change_its_neighbours():
    angles = np.linspace(-9, 9, 4000, dtype=np.float32)
    mixed = angles.copy()
    mixed[::2] = 1e30
    np.testing.assert_array_equal(flow.tensor(mixed).sin().numpy()[1::2], flow.tensor(angles).sin().numpy()[1::2])


def test_pow_error_bound():
    random = np.random.default_rng(0)
    bases = np.concatenate([np.abs(across_all_floats(40009)), around([1])])
    with np.errstate(all="ignore"):
        exponents = np.float32(random.uniform(-110, 95, bases.size) / np.log(np.float64(bases)))
    assert largest_error("pow", bases, exponents) <= 1


def test_pow_of_edge_values():
    assert largest_error("pow", *(each.ravel() for each in np.meshgrid(EDGES, EDGES))) <= 1


def test_pow_is_exact_where_the_result_is_a_float():
    bases, exponents = (np.float32(each) for each in np.meshgrid(np.arange(-10, 11), np.arange(8)))
    np.testing.assert_array_equal(flow.pow(flow.tensor(bases), flow.tensor(exponents)).numpy(), bases**exponents)


def test_float64_erfinv_up_to_the_last_value_below_one():
    values = np.concatenate([np.linspace(-0.99, 0.99, 500), 1 - 2.0 ** -np.arange(1, 54), 10.0 ** -np.arange(1, 300)])
    results = torch.tensor(flow.tensor(values).erfinv().numpy())
    np.testing.assert_allclose(results.erf().numpy(), values, rtol=2e-15)
    np.testing.assert_allclose(results.erfc().numpy(), 1 - values, rtol=1e-13)
