"""Queued elementwise ops that share a pass over memory give the bits that they give one by one."""

import contextlib
import random

import pytest

import braidflow as flow
from braidflow import nn
from tests.runtime.support import LARGE, floats, held_back

SIDE = 420

ACTIONS = [
    lambda x, y: x + y,
    lambda x, y: (x * 0.5).tanh(),
    lambda x, y: x.mul_(0.5),
    lambda x, y: x.add_(y.sin()),
    lambda x, y: x - y[3],
    lambda x, y: x - y[:, -1:],
    lambda x, y: x * y[-1, -1],
    lambda x, y: x.t(),
    lambda x, y: x.flip(0) + y,
    lambda x, y: (x > y).to(flow.float64).float() + x.bfloat16(),
    lambda x, y: (x[5, :9].fill_(0.25), x)[1],
    lambda x, y: x + y[7].cos(),
    lambda x, y: flow.where(x > 0, x, y),
]


def outcome(seed, is_queued):
    choices, start = random.Random(seed), flow.randn(SIDE + 1, SIDE, generator=flow.Generator().manual_seed(seed))
    with held_back(start) if is_queued else contextlib.nullcontext():
        base = start * 1
        # The two windows overlap, a row apart.
        live = [base[:-1], base[1:], base[:-1] * 2]
        for _ in range(60):
            live.append(choices.choice(ACTIONS)(choices.choice(live[-2:]), choices.choice(live)))
            del live[choices.randrange(2, len(live) - 1)]
            if choices.random() < 0.2:
                live.append(choices.choice(live[:2]))
                del live[2]
            if not is_queued:
                flow.synchronize()
    return live


@pytest.mark.parametrize("seed", range(20))
def test_random_chains(seed):
    # The profiler keeps every op apart.
    with flow.profiler.profile():
        expected = outcome(seed, False)
    assert all(map(flow.equal, outcome(seed, True), expected))


@pytest.mark.parametrize("channels", [24, 64])
def test_a_norm_with_its_residual_and_activation(channels):
    x = flow.randn(4, channels, 48, 48).contiguous(memory_format=flow.channels_last)
    norms = [nn.BatchNorm2d(channels) for _ in range(2)]
    with held_back(x):
        queued = norms[0](x).add_(x).relu_()
    with flow.profiler.profile():
        assert flow.equal(queued, norms[1](x).add_(x).relu_())
    assert flow.equal(norms[0].running_var, norms[1].running_var)


def test_a_spoiled_input_stays_out_of_a_chain():
    x, indices = flow.ones(LARGE), flow.full((LARGE,), LARGE)
    with held_back(x):
        spoiled = x[indices]
        doubled = x * 2
        doubled += spoiled
    with pytest.raises(IndexError):
        doubled.sum().item()
    assert doubled.unique().tolist() == [2]


@pytest.mark.parametrize("attempt", range(5))
def test_a_paused_program_has_run_up_to_what_odb_lists(attempt):
    x = flow.zeros(LARGE)
    with held_back(x):
        for _ in range(400):
            x += 1
    while len(flow.odb.pending()) >= 400:
        pass
    flow.odb.stop_vm_worker()
    try:
        assert {*floats(x)[::1000]} == {400 - len(flow.odb.pending())}
    finally:
        flow.odb.restart_vm_worker()
    assert x.unique().tolist() == [400]
