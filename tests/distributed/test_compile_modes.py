"""The four compile modes give the same plans, and ranks that disagree are told so."""

import os
import threading

import numpy as np
import pytest

import braidflow as flow
from braidflow import nn
from braidflow.core import settings, world
from braidflow.graph import drivers, encoding, pipeline
from braidflow.sbp import broadcast, split
from tests.distributed.ranks import run_ranks
from tests.distributed.test_training import Trainer

MODES = ["rank_per_process", "naive", "rank_per_iter", "rank_per_thread"]
SETTING = "BRAIDFLOW_LAZY_COMPILE_MODE"


class Network(nn.Module):
    """It has constants to fold, random numbers, an uneven split, and a last stage that leaves rank 0 out."""

    def __init__(self):
        super().__init__()
        self.everyone, self.last = flow.placement.all("cpu"), flow.placement("cpu", [2, 1])
        self.first = nn.Linear(6, 10).to_global(self.everyone, broadcast).to_global(sbp=split(0))
        self.second = nn.Linear(10, 3).to_global(self.last, broadcast)

    def forward(self, x):
        scale = flow.tensor([0.5, -0.0, 2.0, 1.0, 3.0] * 2, device=x.device).exp()
        x = nn.functional.dropout(nn.functional.gelu(self.first(x)) * scale, 0.2)
        return self.second(x.to_global(self.last, split(0)))


def train(is_graph):
    flow.manual_seed(0)
    model, losses = Network(), []
    optimizer = flow.optim.Adam(model.parameters(), 0.05)
    trainer = Trainer(model if is_graph else flow.compile(model, fullgraph=True), optimizer)
    inputs = flow.randn(7, 6, placement=model.everyone, sbp=split(0))
    labels = flow.randint(3, (7,), placement=model.last, sbp=split(0))
    for _ in range(3):
        optimizer.zero_grad()
        losses.append((trainer if is_graph else trainer.build)(inputs, labels).item())
        if not is_graph:
            optimizer.step()
    return losses


def compare_modes():
    plans, planned = [], []
    make, localize = drivers.GlobalPlan, pipeline.localize
    drivers.GlobalPlan = lambda name, logical, own: plans.append(encoding.encode(own)) or make(name, logical, own)

    def noting(logical, rank):
        planned.append((rank, threading.current_thread() is threading.main_thread()))
        return localize(logical, rank)

    pipeline.localize = noting
    for is_graph in (True, False):
        results = []
        for mode in MODES:
            os.environ[SETTING] = mode
            plans.clear(), planned.clear()
            results.append((train(is_graph), list(plans)))
            ranks = [world.rank()] if mode == "rank_per_process" else [] if world.rank() else range(3)
            assert set(planned) == {(rank, mode != "rank_per_thread") for rank in ranks}
        losses, encoded = results[0]
        assert len(encoded) == (1 if is_graph else 2) and len(set(losses)) == 3
        assert all(each == results[0] for each in results)


def test_every_mode_gives_the_same_plans_and_losses():
    run_ranks(3, compare_modes)


def call(function):
    ones = flow.ones(4, placement=flow.placement.all("cpu"), sbp=split(0))
    return flow.compile(function, fullgraph=True)(ones).tolist()


def failure(function):
    with pytest.raises((RuntimeError, ValueError, ZeroDivisionError)) as caught:
        call(function)
    assert call(lambda x: x + 1) == [2] * 4
    return str(caught.value)


def branching(x):
    x = x + 1
    if world.rank():
        return x.cos()
    return x.sin()


def with_local_optimizer():
    class Halving(flow.optim.SGD):
        @staticmethod
        def _formula(parameter, gradient, buffers, **options):
            return parameter * 0.5

    everyone = flow.placement.all("cpu")
    model = nn.Linear(2, 2).to_global(everyone, broadcast)
    before = model.weight.detach().numpy().copy()
    data = flow.ones(2, 2, placement=everyone, sbp=split(0))
    Trainer(model, Halving(model.parameters(), 0.1))(data, data)
    np.testing.assert_array_equal(model.weight.detach().numpy(), before / 2)


def disagree():
    rank, start = world.rank(), branching.__code__.co_firstlineno
    for mode in MODES:
        os.environ[SETTING] = mode
        _, first, second, _ = failure(branching).splitlines()
        assert first.startswith("  rank 0: sin(") and first.endswith(f"test_compile_modes.py', line {start + 4}")
        assert second.startswith("  rank 1: cos(") and second.endswith(f"line {start + 3}")
        assert "; 2.5)" in (message := failure(lambda x: x * (rank + 2.5))) and "; 3.5)" in message
        assert "constant [1., 7., 7., 7.]" in failure(lambda x: x * flow.tensor([rank, 7, 7, 7.0], device=x.device))
        assert "rank 0: no further op" in failure(lambda x: x.exp().exp() if rank else x.exp())
        # The same code in another file is the same graph.
        assert call(eval(compile("lambda x: x * 3", f"/home/{rank}/program.py", "eval"))) == [3] * 4

    os.environ[SETTING] = MODES[rank]
    with pytest.raises(RuntimeError, match="rank 0 has rank_per_process, but rank 1 has naive"):
        call(lambda x: -x)
    os.environ[SETTING] = "quick" if rank else "naive"
    with pytest.raises((ValueError, RuntimeError), match="'quick' is not valid: use naive, rank_per_iter"):
        call(lambda x: -x)

    localize = pipeline.localize
    pipeline.localize = lambda logical, rank: localize(logical, rank // (rank - 1 if len(logical.nodes) > 1 else 1))
    for mode in MODES:
        os.environ[SETTING] = mode
        message = failure(lambda x: x.exp().exp())
        assert "by zero" in message
        assert ("for rank 1" in message and "=rank_per_iter" in message) == (mode == "rank_per_thread")
    pipeline.localize = localize

    for mode in MODES[1:]:
        os.environ[SETTING] = mode
        with pytest.raises(RuntimeError, match="fused_update at .* cannot be sent.*Halving.*default, rank_per_process"):
            with_local_optimizer()
    del os.environ[SETTING]
    with_local_optimizer()


def test_a_mismatch_or_a_failure_raises_on_every_rank():
    run_ranks(2, disagree)


def test_oneflows_name_for_the_mode(monkeypatch):
    monkeypatch.setenv("ONEFLOW_LAZY_COMPILE_MODE", "rank_per_iter")
    assert settings.LAZY_COMPILE_MODE.get() == "rank_per_iter"
