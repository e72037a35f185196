import math

import numpy as np
import pytest

import braidflow as flow
from tests.ops.exchange_support import assert_same_outcome


@pytest.mark.parametrize(
    "options",
    [{}, {"rtol": 0, "atol": 1}, {"rtol": 1}, {"equal_nan": True}, {"check_dtype": False}, {"check_stride": True}],
)
@pytest.mark.parametrize(
    "make",
    [
        lambda m: (m.ones(2), m.ones(2) + 5e-6),
        lambda m: (m.ones(2), m.ones(2) + 5e-5),
        lambda m: (m.ones(2), m.ones(2, dtype=m.float64) + 5e-6),
        lambda m: (m.ones(2), m.ones(1)),
        lambda m: (m.ones(2, 2), m.ones(2, 2).t()),
        lambda m: (m.tensor([math.nan, math.inf]), m.tensor([math.nan, math.inf])),
        lambda m: (m.tensor(3), m.tensor(4)),
        lambda m: ({"a": [m.ones(1), None]}, {"a": (m.ones(1), None)}),
        lambda m: ({"a": 1}, {"b": 1}),
        lambda m: ([1.0], [1.0, 2.0]),
        lambda m: (1, 1 + 1e-9),
        lambda m: (np.ones(2), np.zeros(2)),
        lambda m: (m.ones(2), np.ones(2)),
    ],
)
def test_verdicts_match_pytorch(make, options):
    assert_same_outcome(lambda m: m.testing.assert_close(*make(m), **options))


def test_the_message_locates_the_difference():
    with pytest.raises(AssertionError, match=r"(?s)1 of 2 elements.*2\.0 at \(1,\).*\['w'\]"):
        flow.testing.assert_close({"w": flow.tensor([1.0, 3.0])}, {"w": flow.ones(2)})


@pytest.mark.parametrize("check_layout", [True, False])
@pytest.mark.parametrize("other", [lambda x: x, lambda x: x.to_sparse(), lambda x: (x * 2).to_sparse()])
def test_sparse_tensors_are_compared_by_value(other, check_layout):
    assert_same_outcome(
        lambda m: m.testing.assert_close(m.ones(2).to_sparse(), other(m.ones(2)), check_layout=check_layout)
    )
