"""The order of a global graph's nodes, and what it keeps alive. The worlds are imagined, so nothing runs."""

import itertools

import numpy as np
import pytest

import braidflow as flow
from braidflow import nn
from braidflow.core import world
from braidflow.core.meta import TensorMeta
from braidflow.core.placement import Distribution
from braidflow.graph.global_plan import MetaPlan
from braidflow.graph.ir import WINDOW
from braidflow.graph.lowering import lower
from braidflow.graph.passes.schedule import is_conversion
from braidflow.sbp import broadcast, partial_sum, split
from braidflow.sharding.zero import data_axis, scattered

WIDTH = 64


class Trainer(nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.add_optimizer(flow.optim.SGD(model.parameters(), 0.1))

    def build(self, inputs):
        loss = self.model(inputs).square().mean()
        loss.backward()
        return loss


@pytest.fixture
def plan_of(monkeypatch):
    def plan(stages=1, data=1, parts=1, layers=2, rows=256, zero=0, checkpoints=False, amp=False):
        meshes = [flow.placement("cpu", ranks) for ranks in np.arange(stages * data).reshape(stages, data)]
        model = nn.Sequential()
        for stage, mesh in enumerate(meshes):
            block = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(layers)))
            block.to_global(mesh, broadcast).to(nn.graph.GraphModule).set_stage(stage, mesh)
            for layer in block:
                layer.to(nn.graph.GraphModule).activation_checkpointing = checkpoints
            model.append(block)
        graph = Trainer(model)
        graph.config.set_gradient_accumulation_steps(parts)
        graph.config.enable_zero(bool(zero), stage=zero or 1)
        graph.config.enable_amp(amp)
        graph(flow.empty(rows * parts, WIDTH, placement=meshes[0], sbp=split(0)))
        return plans.pop()

    plans = []
    monkeypatch.setattr(MetaPlan, "listeners", [lambda plan, _: plans.append(plan)])
    with world.imagined(8):
        yield plan


def first_rank(value):
    return value.meta.device.placement.flat[0]


def most_alive(computation):
    """The bytes of working values, where a view keeps its base alive."""
    base, last = {}, {}
    for index, node in enumerate(computation.nodes):
        last |= {base.get(each, each): index for each in node.operands}
        if node.op is WINDOW:
            base[node.outputs[0]] = base.get(node.inputs[0], node.inputs[0])
    changes = np.zeros(len(computation.nodes) + 1)
    for index, node in enumerate(computation.nodes):
        for value in set(node.outputs) - base.keys() - set(computation.updates.values()):
            changes[[index, last.get(value, index) + 1]] += (
                np.array([1, -1]) * value.meta.numel * value.meta.dtype.itemsize
            )
    return changes.cumsum().max()


def products(plan):
    return [node for node in plan.logical.nodes if node.op.name in ("linear", "matmul")]


@pytest.mark.parametrize("checkpoints", [False, True])
def test_each_stage_alternates_after_its_warm_up(plan_of, checkpoints):
    nodes = products(plan_of(stages=3, parts=5, checkpoints=checkpoints))
    expected = ["F0 F1 F2 B0 F3 B1 F4 B2 B3 B4", "F0 F1 B0 F2 B1 F3 B2 F4 B3 B4", "F0 B0 F1 B1 F2 B2 F3 B3 F4 B4"]
    for stage, order in enumerate(expected):
        blocks = ["FB"[node.backward] + str(node.part) for node in nodes if first_rank(node.outputs[0]) == stage]
        assert " ".join(name for name, _ in itertools.groupby(blocks)) == order


def test_stages_work_at_the_same_time(plan_of):
    """Each rank takes its nodes in turn, a product takes one tick, and a transfer holds up both its ends."""
    stages, parts, clocks = 4, 8, [0] * 4
    for node in plan_of(stages=stages, parts=parts, layers=1).logical.nodes:
        ranks = {first_rank(each) for each in (*node.operands, *node.outputs) if each.meta.device.sbp}
        now = max(clocks[rank] for rank in ranks) + (node.op.name in ("linear", "matmul"))
        for rank in ranks:
            clocks[rank] = now
    # A block is one product forward and two backward; one after another, they would take 88.
    assert max(clocks) <= 4 * (parts + stages - 1)


@pytest.mark.parametrize("options", [{}, {"checkpoints": True}, {"data": 2, "zero": 3}], ids=str)
def test_live_values_do_not_grow_with_the_micro_batches(plan_of, options):
    few, many = (plan_of(stages=3, parts=parts, **options) for parts in (5, 15))
    for rank in range(0, 3 * options.get("data", 1), options.get("data", 1)):
        # Only the losses add up.
        assert most_alive(many.planner(rank)) <= most_alive(few.planner(rank)) + 100


def reductions(plan):
    return [
        index
        for index, node in enumerate(plan.logical.nodes)
        if is_conversion(node)
        and node.inputs[0].meta.shape == (WIDTH, WIDTH)
        and partial_sum in node.inputs[0].meta.device.sbp
    ]


@pytest.mark.parametrize(("zero", "rounds"), [(0, 1), (1, 1), (2, 3), (3, 3)])
def test_a_gradient_is_reduced_before_the_next_layers_are_computed(plan_of, zero, rounds):
    plan = plan_of(data=2, parts=3, layers=4, zero=zero)
    nodes, places = plan.logical.nodes, reductions(plan)
    assert len(places) == 4 * rounds
    assert {nodes[at].outputs[0].meta.device.sbp for at in places} == {(split(0) if zero else broadcast,)}
    for start, stop in itertools.pairwise(places):
        assert any(node.op.name == "matmul" for node in nodes[start:stop])


def test_cutting_a_split_batch_sends_nothing(plan_of):
    steps = [node.attributes[0] for node in plan_of(data=4, parts=4).planner(1).nodes if node.op.communication]
    assert {step.source.shape for step in steps} <= {(WIDTH, WIDTH), (WIDTH,), ()}


@pytest.mark.parametrize("options", [{}, {"amp": True}, {"checkpoints": True}], ids=str)
def test_stage_three_holds_few_whole_weights(plan_of, options):
    layers, size = 16, WIDTH * WIDTH * 4
    own = plan_of(data=8, parts=2, layers=layers, rows=8, zero=3, **options).planner(0)
    # Beside the rank's part of the gradients, and of the sum of the earlier ones.
    assert most_alive(own) < 2 * layers * size / 8 + 4 * size


def test_each_updated_parameter_is_stored_before_the_next_is_gathered(plan_of):
    tasks = lower(plan_of(data=2, zero=1).computation).tasks[-8:]
    assert [task.node.name for task in tasks] == ["exchange", "copy"] * 4


@pytest.mark.parametrize(
    ("shape", "sbp", "expected"),
    [
        ((8, 8), [broadcast, broadcast], [split(0), broadcast]),
        ((5, 8), [broadcast, broadcast], [split(1), broadcast]),
        ((8, 8), [broadcast, split(0)], [split(1), split(0)]),
        ((8, 3), [broadcast, split(0)], [split(0), split(0)]),
        ((8, 8), [split(1), broadcast], [split(1), broadcast]),
        ((1,), [broadcast, broadcast], [broadcast, broadcast]),
        ((), [broadcast, broadcast], [broadcast, broadcast]),
    ],
)
def test_zero_chooses_the_dimension_with_the_smallest_pieces(shape, sbp, expected):
    with world.imagined(8):
        mesh = flow.placement("cpu", np.arange(8).reshape(4, 2))
    assert list(scattered(TensorMeta(shape, flow.float32, Distribution(mesh, sbp)), 0).sbp) == expected


def test_the_data_axis_is_the_one_that_splits_the_batch():
    with world.imagined(4):
        mesh = flow.placement("cpu", [[0, 1], [2, 3]])
    assert data_axis([TensorMeta((8, 8), flow.float32, Distribution(mesh, [split(1), split(0)]))]) == 1
