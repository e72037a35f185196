"""Results written past the caches equal those written through them."""

import pytest

import braidflow as flow
from braidflow.backends.common import program
from braidflow.core.op import forget_plans
from tests.runtime.support import LARGE, held_back

F = flow.nn.functional


def both_ways(monkeypatch, compute):
    results = []
    for streams in (False, True):
        monkeypatch.setattr(program, "overflows_caches", lambda size, streams=streams: streams)
        forget_plans()
        results.append(compute())
    forget_plans()
    return results


@pytest.mark.parametrize("dtype", [flow.float32, flow.float64, flow.bfloat16, flow.int8, flow.int64], ids=str)
def test_elementwise_results_at_any_alignment(monkeypatch, dtype):
    x = flow.randint(-9, 9, (37, 1001)).to(dtype)

    def compute():
        shifted = flow.zeros(x.numel() + 4, dtype=dtype)
        flow.mul(x, 3, out=shifted[3:-1].view(x.shape))
        return x + x[0], x > 0, x.clone().neg_(), shifted

    assert all(map(flow.equal, *both_ways(monkeypatch, compute)))


def test_a_chain_of_queued_ops(monkeypatch):
    x = flow.randn(LARGE + 5)

    def compute():
        with held_back(x):
            first = x * 2
            return first, (first + x).relu_() - 1

    assert all(map(flow.equal, *both_ways(monkeypatch, compute)))


@pytest.mark.parametrize(("channels", "groups", "size"), [(32, 1, 1), (40, 1, 1), (64, 1, 3), (48, 48, 3), (21, 21, 3)])
def test_epilogues(monkeypatch, channels, groups, size):
    x = flow.randn(2, channels, 20, 20, requires_grad=True)
    weight = flow.randn(channels, channels // groups, size, size)

    def compute():
        result = flow.compile(lambda x: (F.conv2d(x, weight, padding=size // 2, groups=groups) + x * 2).relu())(x)
        return result, *flow.autograd.grad(result.square().sum(), x)

    assert all(map(flow.equal, *both_ways(monkeypatch, compute)))
