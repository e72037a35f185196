import numpy as np
import pytest

import braidflow as flow


def awkward(name):
    limits = np.finfo(name)
    sizes = np.array([0, limits.smallest_subnormal, limits.tiny, 1, 1024, limits.max, np.inf, np.nan], name)
    sizes = np.concatenate([sizes, np.nextafter(sizes, np.zeros_like(sizes))])
    return np.concatenate([sizes, -sizes])


@pytest.mark.parametrize("name", ["float16", "float32", "float64"])
def test_frexp_and_nextafter_are_exact_at_the_edges(name):
    values = awkward(name)
    with np.errstate(all="ignore"):
        for ours, wanted in zip(flow.frexp(flow.tensor(values)), np.frexp(values)):
            np.testing.assert_array_equal(ours.numpy(), wanted)
        found = flow.nextafter(flow.tensor(values[:, None]), flow.tensor(values))
        np.testing.assert_array_equal(found.numpy(), np.nextafter(values[:, None], values))


def test_ldexp_reaches_across_the_whole_range():
    result = flow.ldexp(flow.tensor([2.0**-100, 2.0**100, 3.0]), flow.tensor([151, -201, -1]))
    assert result.tolist() == [2.0**51, 2.0**-101, 1.5]
