"""Pipelines, micro-batches, ZeRO and the input check, on real ranks against one process."""

import copy
import re

import numpy as np
import pytest

import braidflow as flow
from braidflow import nn
from braidflow.nn.graph import GraphModule
from braidflow.sbp import broadcast, split
from tests.distributed.ranks import run_ranks


class Trainer(nn.Graph):
    def __init__(self, model, optimizer, parts=1, zero=0):
        super().__init__()
        self.model, self.optimizer = model, optimizer
        self.add_optimizer(optimizer, lr_sch=flow.optim.lr_scheduler.ExponentialLR(optimizer, 0.8))
        self.config.set_gradient_accumulation_steps(parts)
        self.config.enable_zero(bool(zero), stage=zero or 1)

    def build(self, inputs, targets):
        outputs = self.model(inputs)
        if outputs.is_global:
            targets = targets.to_global(outputs.placement)
        loss = (outputs - targets).square().mean()
        loss.backward()
        return loss, outputs


class ClippingTrainer(Trainer):
    def build(self, inputs, targets):
        results = super().build(inputs, targets)
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        return results


class Momentum(flow.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @flow.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                velocity = self.state[parameter].setdefault("exp_avg", flow.zeros_like(parameter))
                parameter.sub_(velocity.mul_(0.9).add_(parameter.grad), alpha=group["lr"])


def close(actual, expected, tolerance=1e-9):
    actual, expected = (each.detach().double().numpy() for each in (actual, expected))
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def spread(tensor, place, sbp):
    return tensor.to_global(place, broadcast).to_global(sbp=sbp)


def follow(graph, reference, place, sbps=(split(0), split(0)), rows=8, steps=3, tolerance=1e-9):  # noqa: B008
    for _ in range(steps):
        data = [flow.randn(rows, 4, dtype=next(reference.model.parameters()).dtype) for _ in range(2)]
        (loss, outputs), expected = graph(*map(spread, data, [place] * 2, sbps)), reference(*data)
        close(loss.mean(), expected[0].mean(), tolerance)
        close(outputs, expected[1], tolerance)
    for name, value in reference.model.state_dict().items():
        close(graph.model.state_dict()[name], value, tolerance)
    return outputs


def network():
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 4)).double()


def pair(model, optimizer=flow.optim.Adam, kind=Trainer, parts=1, zero=0, **group):
    """A graph whose model is broadcast to all ranks, and its twin in one process."""
    twin = copy.deepcopy(model)
    model.to_global(flow.placement.all("cpu"), broadcast)
    return [
        kind(each, optimizer([{"params": each.parameters(), **group}], 0.05), parts, stage)
        for each, stage in ((model, zero), (twin, 0))
    ]


def cut_batches():
    flow.manual_seed(0)
    ranks = flow.placement.all("cpu")
    for rows, sbps in [(8, [split(0)] * 2), (4, [split(0)] * 2), (8, [split(0), broadcast]), (6, [split(0), split(1)])]:
        assert follow(*pair(network(), parts=2), ranks, sbps, rows, steps=2).sbp == (split(0),), (rows, sbps)
    graph, _ = pair(nn.Linear(4, 4, bias=False), parts=2, lr=0.0)
    graph.model.weight.detach().zero_()
    targets = spread(flow.arange(8.0).sqrt()[:, None].expand(8, 4), ranks, split(0))
    close(graph(targets, targets)[0], flow.tensor([np.mean([0, 1, 4, 5]), np.mean([2, 3, 6, 7])]), 1e-6)


class Tangled(nn.Module):
    """It has running statistics, a skip connection, a weight in two stages, and a return to the first stage."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.second, self.third = Merge(), nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def forward(self, inputs):
        return self.third(self.second(self.first(inputs), others={"skip": [inputs], "weight": self.first[0].weight}))


class Merge(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(flow.randn(4))

    def forward(self, inputs, others):
        return (inputs.tanh() * self.scale + others["skip"][0]) @ others["weight"]


def run_pipelines():
    flow.manual_seed(0)
    places = [flow.placement("cpu", [rank]) for rank in range(2)]
    for kind, parts, group in [(Trainer, 4, {"clip_grad_max_norm": 0.1}), (ClippingTrainer, 1, {})]:
        graph, reference = pair(Tangled().double(), flow.optim.SGD, kind, parts, momentum=0.9, **group)
        for stage, module in enumerate(graph.model.children()):
            options = module.to_global(places[stage % 2]).to(GraphModule)
            options.set_stage(stage, places[stage % 2])
            options.activation_checkpointing = stage == 1
        follow(graph, reference, places[0], [broadcast] * 2, rows=16)
    graph.set_grad_scaler(flow.amp.GradScaler())
    follow(graph, reference, places[0], [broadcast] * 2, rows=16, steps=1)
    graph.model.second.to(GraphModule).set_stage(0, places[0])
    with pytest.raises(RuntimeError, match="placements differ"):
        follow(graph, reference, places[0], [broadcast] * 2, rows=16)


def check_inputs():
    flow.manual_seed(0)
    ranks, (graph, reference) = flow.placement.all("cpu"), pair(network(), zero=1)
    follow(graph, reference, ranks, steps=1)
    local = flow.randn(8, 4).double()
    good = spread(local, ranks, split(0))
    for bad, actual, remedy in [
        (good.to_global(sbp=split(1)), "S(1)", f"Convert the input with to_global(sbp={[split(0)]})"),
        (good.to_global(flow.placement("cpu", [1, 0])), "[1, 0]", f"with to_global(placement={ranks}),"),
        (good.to_local(), "device=cpu", f"Make the input global with to_global(placement={ranks}, sbp={[split(0)]})"),
        (good.float(), "float32", "Convert the input with to()"),
        (spread(local[:7], ranks, split(0)), "(7, 4)", "drop_last=True"),
    ]:
        with pytest.raises(RuntimeError, match="argument `targets` differs") as caught:
            graph(good, bad)
        _, expected, found, advice = str(caught.value).splitlines()
        assert "S(0)" in expected and actual in found and remedy in advice, caught.value
    with pytest.raises(RuntimeError, match=re.escape("Make the input local with to_local()")):
        reference(local, good)
    follow(graph, reference, ranks, steps=1)


class Identity(nn.Graph):
    def build(self, inputs):
        return inputs + 1


def check_each_axis():
    mesh, graph = flow.placement("cpu", [[0], [1]]), Identity()
    inputs = flow.ones(4, 4, placement=mesh, sbp=[split(0), broadcast])
    graph(inputs)
    with pytest.raises(RuntimeError, match=re.escape(f"to_global(sbp={[split(0), broadcast]})")):
        graph(inputs.to_global(sbp=[split(0), split(1)]))
    close(graph(inputs), inputs + 1)


def pipelines_and_batches():
    cut_batches()
    run_pipelines()
    check_inputs()
    check_each_axis()


def test_pipelines_batches_and_the_input_check():
    run_ranks(2, pipelines_and_batches)


def state_sbps(graph):
    return [graph.optimizer.state[each]["exp_avg"].sbp[0] for each in graph.model.parameters()]


SCATTERED = [split(1), split(0), split(0), split(0)]


class Evaluator(nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def build(self, inputs):
        return self.model(inputs)


def zero_stages(ranks):
    for stage, order in ((1, 2.0), (2, float("inf")), (3, 1.0)):
        graph, reference = pair(network(), parts=2, zero=stage, clip_grad_max_norm=0.1, clip_grad_norm_type=order)
        parameters = list(graph.model.parameters())
        follow(graph, reference, ranks)
        assert state_sbps(graph) == SCATTERED
        assert all(one is other for one, other in zip(parameters, graph.model.parameters()))
        assert [each.sbp[0] for each in parameters] == (SCATTERED if stage == 3 else [broadcast] * 4)
    inputs = flow.randn(6, 4).double()
    for evaluate in (graph.model, Evaluator(graph.model), flow.compile(graph.model, fullgraph=True)):
        close(evaluate(spread(inputs, ranks, split(0))), reference.model(inputs))


def zero_reshards(ranks):
    graph, reference = pair(network())
    follow(graph, reference, ranks, steps=1)
    assert state_sbps(graph) == [broadcast] * 4
    saved = copy.deepcopy([each.state_dict() for each in (graph, reference)])
    graph.config.enable_zero(stage=3)
    follow(graph, reference, ranks, steps=1)
    assert state_sbps(graph) == SCATTERED
    graph.load_state_dict(saved[0])
    reference.load_state_dict(saved[1])
    follow(graph, reference, ranks, steps=1)
    graph.optimizer.load_state_dict(reference.optimizer.state_dict())
    follow(graph, reference, ranks, steps=1)
    assert state_sbps(graph) == [each.sbp[0] for each in graph.model.parameters()] == SCATTERED
    graph.config.enable_zero(False)
    follow(graph, reference, ranks, steps=1)


class Clamped(nn.Linear):
    def forward(self, inputs):
        with flow.no_grad():
            self.weight.clamp_(-0.2, 0.2)
        return super().forward(inputs)


def zero_with_other_features(ranks):
    for stage in (1, 3):
        graph, reference = pair(network(), Momentum, zero=stage)
        follow(graph, reference, ranks)
        assert state_sbps(graph) == SCATTERED
    follow(*pair(network(), flow.optim.SGD, ClippingTrainer, zero=2), ranks)
    follow(*pair(nn.Sequential(Clamped(4, 4), nn.Tanh(), Clamped(4, 4)).double(), zero=3), ranks)
    layer = nn.Linear(4, 4).double()
    follow(*pair(nn.Sequential(layer, nn.Tanh(), layer), parts=2, zero=3), ranks)
    graphs = pair(network().float(), flow.optim.SGD, parts=2, zero=3, momentum=0.9)
    for each in graphs:
        each.config.enable_amp(dtype=flow.float16)
        each.set_grad_scaler(flow.amp.GradScaler(init_scale=2.0**24, backoff_factor=2.0**-12))
    # The first step overflows, and is skipped.
    assert follow(*graphs, ranks, tolerance=2e-3).dtype is flow.float16
    assert [each.state_dict()["grad_scaler.0"]["scale"] for each in graphs] == [2.0**12] * 2


def zero_frees_whole_gradients(ranks):
    """Half the gradients and half the new weights fit, but not all the whole gradients beside their halves."""
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(32)))
    graph, _ = pair(model, flow.optim.SGD, zero=2)
    inputs = spread(flow.randn(2, 64), ranks, split(0))
    graph(inputs, inputs)
    flow.synchronize()
    flow.memory.reset_peak()
    before = flow.memory.allocated()
    graph(inputs, inputs)
    flow.synchronize()
    assert flow.memory.peak() - before < 1.25 * 32 * 64 * 64 * 4


def zero():
    flow.manual_seed(0)
    for check in (zero_stages, zero_reshards, zero_with_other_features, zero_frees_whole_gradients):
        check(flow.placement.all("cpu"))


def test_zero():
    run_ranks(2, zero)


@pytest.mark.parametrize("stage", [0, 4, True, 2.0, "2", None])
def test_a_bad_zero_stage(stage):
    with pytest.raises(ValueError, match="stage must be 1, 2 or 3"):
        nn.Graph().config.enable_zero(stage=stage)


def test_zero_needs_global_parameters_and_an_optimizer():
    model, inputs = network(), flow.randn(2, 4).double()
    graph, evaluator = Trainer(model, flow.optim.SGD(model.parameters()), zero=2), Evaluator(model)
    with pytest.raises(RuntimeError, match=r"ZeRO needs global parameters.*to_global"):
        graph(inputs, inputs)
    graph.config.enable_zero(False)
    expected = model(inputs)
    close(graph(inputs, inputs)[1], expected)
    evaluator.config.enable_zero()
    with pytest.raises(RuntimeError, match="call add_optimizer"):
        evaluator(inputs)


@pytest.mark.parametrize(
    ("arguments", "error"), [((-1,), ValueError), ((1.5,), TypeError), ((True,), TypeError), ((0, [0]), TypeError)]
)
def test_a_bad_pipeline_stage(arguments, error):
    options = nn.Linear(2, 2).to(GraphModule)
    options.set_stage(3)
    with pytest.raises(error, match="set_stage"):
        options.set_stage(*arguments)
    assert options.stage_id == 3
