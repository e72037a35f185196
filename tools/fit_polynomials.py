"""Fits the float32 polynomials of the kernel language, and writes them to kernel/coefficients.py."""

import math
from pathlib import Path
from statistics import NormalDist

import numpy as np

HEADER = '"""Minimax coefficients, lowest power first. Written by tools/fit_polynomials.py, which gives each form."""\n'
erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)


def points(low, high):
    """Denser toward the ends, where a polynomial's error swings fastest."""
    return (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(2000) + 0.5) / 2000)


def minimax(basis, target):
    """Lawson's method: least squares, with weight moved again and again to the points of largest error."""
    weights = np.ones(len(target))
    for _ in range(200):
        root = np.sqrt(weights)
        solution = np.linalg.lstsq(basis * root[:, None], target * root, rcond=None)[0]
        weights *= np.abs(basis @ solution - target) + 1e-30
        weights /= weights.sum()
    return solution


def fit(variable, factor, target, scale, count):
    """The P with `count` coefficients for which `(factor * P(variable) - target) / scale` stays smallest."""
    basis, rest = np.vander(variable, count, increasing=True) * (factor / scale)[:, None], target / scale
    coefficients = []
    # Each coefficient is rounded before the later ones are fitted, so that they make up for its rounding.
    for power in range(count):
        coefficients.append(np.float32(minimax(basis[:, power:], rest)[0]))
        rest = rest - float(coefficients[-1]) * basis[:, power]
    return coefficients


def erfinv_ratio(w):
    """erfinv(x) / x, where w = -log(1 - x^2)."""
    x = np.sqrt(-np.expm1(-w))
    return -np.vectorize(NormalDist().inv_cdf)(np.exp(-w) / (1 + x) / 2) / math.sqrt(2) / x


def polynomials():
    x = points(-0.35, 0.35)
    yield "EXP", fit(x, x**2, np.expm1(x) - x, np.expm1(x), 5)
    x = points(math.sqrt(0.5) - 1, math.sqrt(2) - 1)
    yield "LOG", fit(x, x**2, np.log1p(x) - x, np.log1p(x), 9)
    x = points(0, 0.625)
    yield "TANH", fit(x**2, x**3, np.tanh(x) - x, np.tanh(x), 5)
    x = points(0, 1)
    yield "ERF_NEAR", fit(x**2, x, erf(x) - x, erf(x), 7)
    x = points(1, 4)
    yield "ERF_FAR", fit(x - 1, erfc(x), np.log(erfc(x)) * erfc(x), erf(x), 7)
    x = points(0, 6)
    tail, ratio = erfc(x / math.sqrt(2)) / 2, 1 / (1 + x / 4)
    # GELU multiplies the error by x. Far out, the tail keeps a few digits of its own.
    yield "NORMAL_TAIL", fit(ratio, ratio * np.exp(-(x**2) / 2), tail, np.minimum(1 / (1 + x), 1e5 * tail), 7)
    x = points(0, 0.79)
    yield "SIN", fit(x**2, x**3, np.sin(x) - x, np.sin(x), 3)
    yield "COS", fit(x**2, x**2, np.cos(x) - 1, np.cos(x), 4)
    w = points(0, 5)
    yield "ERFINV_NEAR", fit(w - 2.5, np.ones_like(w), erfinv_ratio(w), erfinv_ratio(w), 10)
    # The range reaches the last float64 below one, whose result starts from this polynomial too.
    root = points(math.sqrt(5), 6.01)
    yield "ERFINV_FAR", fit(root - 3.5, np.ones_like(w), erfinv_ratio(root**2), erfinv_ratio(root**2), 14)


if __name__ == "__main__":
    tables = [f"{name} = (\n" + "".join(f"    {each!s},\n" for each in row) + ")\n" for name, row in polynomials()]
    (Path(__file__).parents[1] / "src/braidflow/kernel/coefficients.py").write_text("\n".join([HEADER, *tables]))
