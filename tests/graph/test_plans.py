"""What the passes and the memory planner make of typical programs."""

import copy
from unittest import mock

import pytest

import braidflow as flow
from braidflow import nn
from braidflow.graph import pipeline
from braidflow.graph.lowering import lower
from braidflow.graph.passes.slopes import keep_slopes
from tests.graph.support import Trainer, assert_close, compiled, eager_step


class Function(nn.Graph):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def build(self, *arguments):
        return self.function(*arguments)


def plan_of(graph, *arguments):
    graph(*arguments)
    return graph._Graph__cache.latest.plan


def kernels(function, *arguments):
    graph = Function(function)
    with flow.no_grad():
        assert_close(graph(*arguments), function(*arguments))
    return [task.node.name for task in lower(plan_of(graph, *arguments).computation).tasks]


def test_a_chain_and_its_reduction_are_one_kernel():
    assert kernels(lambda x: ((x * 2).sin() + x).sum(1), flow.randn(9, 70)) == ["mul+sin+add+sum"]


def test_repeated_and_unused_work_is_dropped():
    assert kernels(lambda x: (x.softmax(0), x @ x + x @ x)[1], flow.randn(9, 9)) == ["matmul+add"]


def test_constants_are_computed_once():
    assert kernels(lambda x: x + flow.arange(9).cumsum(0).sin(), flow.randn(9)) == ["add"]


def test_a_convolution_takes_its_bias_residual_and_activation():
    layer, x = nn.Conv2d(20, 20, 3, padding=1), flow.randn(2, 20, 5, 5).contiguous(memory_format=flow.channels_last)
    assert kernels(lambda x: (layer(x) + x).relu(), x) == ["convolution+add+relu"]


def test_a_training_step_is_one_native_call_that_copies_no_state():
    model = flow.models.resnet18(num_classes=5)
    graph = Trainer(model, flow.optim.Adam(model.parameters()))
    plan = plan_of(graph, flow.randn(2, 3, 32, 32), flow.tensor([0, 1]))
    names = [task.node.name for task in lower(plan.computation).tasks]
    assert plan.segment_count == 1
    assert (names.count("convolution+batch_norm_moments"), names.count("fused_update")) == (20, 1)
    assert names.count("copy") <= 3


@pytest.mark.parametrize(
    ("layer", "name"),
    [(nn.GELU(), "gelu"), (nn.GELU("tanh"), "gelu_tanh"), (nn.SiLU(), "silu"), (nn.Mish(), "mish")],
    ids=str,
)
def test_a_slope_is_computed_beside_its_activation_and_a_bias_is_summed_in_its_product(layer, name):
    model = nn.Sequential(nn.Linear(8, 40), layer, nn.Linear(40, 5))
    twin, inputs, labels = copy.deepcopy(model), flow.randn(30, 8) * 3, flow.randint(5, (30,))
    plan = plan_of(Trainer(model, flow.optim.SGD(model.parameters(), 0.5)), inputs, labels)
    eager_step(twin, flow.optim.SGD(twin.parameters(), 0.5), inputs, labels)
    assert_close(model.state_dict(), twin.state_dict())
    assert {f"linear+{name}_backward+{name}", "linear+mul+sum"} <= {node.name for node in plan.computation.nodes}


def test_an_input_that_the_backward_pass_needs_anyway_keeps_no_slope():
    def function(x):
        y = x * 2
        return nn.functional.gelu(y) * y + nn.functional.silu(x) + nn.functional.mish(x + 1).square()

    x = flow.randn(50, requires_grad=True)
    with mock.patch.dict(pipeline.JOINT, slopes=lambda given: seen.append(keep_slopes(given)) or seen[-1]):
        seen = []
        assert_close(*(flow.autograd.grad(each(x).sum(), x) for each in (compiled(function), function)))
    assert [node.name for node in seen[0].nodes if "_backward" in node.name and not node.backward] == ["mish_backward"]


def test_the_arena_does_not_grow_with_depth():
    def chain(depth):
        def function(x):
            for _ in range(depth):
                x = x.softmax(0)
            return x

        return plan_of(Function(function), flow.randn(64, 64)).arena_bytes

    assert chain(30) == chain(4) > 0


def test_ops_that_check_values_fail_by_their_own_name_and_leave_state_alone():
    count = flow.zeros(3)

    def function(chance, divisor):
        count.add_(1)
        return flow.bernoulli(chance * 1) * count, (divisor * 2) // divisor

    graph, good = Function(function), (flow.ones(3), flow.tensor([1, 2, 3]))
    for bad, message in (((good[0] * 2, good[1]), "bernoulli expects"), ((good[0], good[1] - 1), "ZeroDivision")):
        with pytest.raises(RuntimeError, match=message):
            graph(*bad)[0].tolist()
        assert count.tolist() == [0, 0, 0]
    assert [each.tolist() for each in graph(*good)] == [[1, 1, 1], [2, 2, 2]]


def test_as_strided_follows_the_strides_of_each_input():
    compiled = flow.compile(lambda x: x.as_strided((2, 2), (1, 2)) * 1, fullgraph=True)
    for x in (flow.randn(3, 3), flow.randn(3, 3).t(), flow.randn(4, 3)[1:]):
        assert_close(compiled(x), x.as_strided((2, 2), (1, 2)))
