"""In-place ops whose operands share memory."""

import pytest

from tests.scenarios import both, like_pytorch, values


@like_pytorch
def test_changes_to_a_column_reach_the_base(m):
    x = values(m, 4, 5)
    x[:, 1].add_(x[:, 2]).clamp_(max=2.5)
    x[0].mul_(x[3])
    return x.add_(x), x._version


@both
@pytest.mark.parametrize(
    "change", [lambda x: x.add_(x.t()), lambda x: x[1:].copy_(x[:-1]), lambda x: x[0].expand(4, 4).add_(1)]
)
def test_overlapping_writes_are_refused_and_change_nothing(m, change):
    x = values(m, 4, 4)
    with pytest.raises(RuntimeError, match="single memory location"):
        change(x)
    assert x.tolist() == values(m, 4, 4).tolist()
