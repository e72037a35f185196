"""`compile` in ordinary training loops."""

import copy
import gc
import pickle
import re
import warnings
import weakref

import pytest

import braidflow as flow
from braidflow import nn
from braidflow.utils.checkpoint import checkpoint
from tests.graph.support import assert_close, batches, compiled, counting_plans, eager_step, next_line, small_model


class Halved(flow.autograd.Function):
    @staticmethod
    def forward(ctx, input):
        return input.round()

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


def several(x, y):
    hidden = nn.functional.dropout(x.exp() * y)
    if hidden.requires_grad:
        hidden.register_hook(lambda grad: grad * 3)
    return hidden, checkpoint(flow.sin, hidden, use_reentrant=False) + Halved.apply(y), x.t(), y.detach(), y.argmax()


def accumulating(function, x, y):
    for _ in range(2):
        function(x, y)[1].sum().backward()


def interleaved(function, x, y):
    first = function(x * 2, y)
    (function(first[0], y)[1] * first[1]).sum().backward()


def retained(function, x, y):
    results = function(x, y)
    results[0].sum().backward(retain_graph=True)
    results[1].backward(flow.arange(6.0, dtype=flow.float64).view(3, 2).t())


def one_output(function, x, y):
    function(x, y)[2].square().sum().backward()


def changed_output(function, x, y):
    function(x, y)[1].mul_(2).sum().backward()


def one_input(function, x, y):
    (y.grad,) = flow.autograd.grad(function(x, y)[1].sum(), y)


def frozen_later(function, x, y):
    accumulating(function, x, y)
    accumulating(function, x, y.requires_grad_(False))


def other_strides(function, x, y):
    accumulating(function, x, y)
    accumulating(function, x.t().contiguous().t(), y[:1].expand(3))


def hooked(function, x, y):
    x.register_hook(lambda grad: grad + 1)
    function(x, y)[1].sum().backward()


def checkpointed(function, x, y):
    checkpoint(function, x, y, use_reentrant=False)[1].sum().backward()


def passed_twice(function, x, y):
    function(x, x)[1].sum().backward()
    function(x, x.view(2, 3))[1].sum().backward()


USES = [accumulating, interleaved, retained, one_output, changed_output, one_input, frozen_later, other_strides]


@pytest.mark.parametrize("use", [*USES, hooked, checkpointed, passed_twice])
def test_autograd(use):
    def gradients(function):
        flow.manual_seed(0)
        x, y = (flow.rand(shape, dtype=flow.float64, requires_grad=True) for shape in ((2, 3), (3,)))
        use(function, x, y)
        return x.grad, y.grad

    assert_close(gradients(compiled(several)), gradients(several))


def test_grad_mode_decides_what_requires_a_gradient():
    function, x = compiled(several), flow.ones(2, 2, requires_grad=True)
    for mode in (flow.enable_grad, flow.no_grad, flow.inference_mode, flow.enable_grad):
        with mode():
            own, other = ([each.requires_grad for each in call(x * 1, x * 2)] for call in (function, several))
        assert own == other


def test_autograd_mistakes():
    function, x = compiled(lambda x: (x * x).sum()), flow.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="create_graph"):
        flow.autograd.grad(function(x), x, create_graph=True)
    (result := function(x)).backward()
    with pytest.raises(RuntimeError, match="second time"):
        result.backward()
    result = function(y := x * 1)
    y.add_(1)
    with pytest.raises(RuntimeError, match="modified"):
        result.backward()


def test_a_view_of_an_input_stays_a_view():
    function = compiled(lambda x: (x[1], x.detach()))
    for x in (flow.ones(3, 2)[1:], flow.ones(2, 2).t()):
        row, whole = function(x)
        row.zero_(), whole.add_(1)
        assert x.tolist() == [[2, 2], [1, 1]]


def test_derivatives_inside():
    def penalty(x):
        x = x.detach().requires_grad_()
        return flow.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum()

    model, ((x, _),) = small_model(), batches(1)
    assert_close(*(flow.autograd.grad(each(x), model[0].weight) for each in (compiled(penalty), penalty)))


def in_place(model):
    model.compile(fullgraph=True)
    return model


def by_layer(model):
    return nn.Sequential(*map(compiled, model))


@pytest.mark.parametrize("way", [compiled, in_place, by_layer, lambda model: compiled(by_layer(model).forward)])
def test_training(way):
    model = small_model(nn.BatchNorm1d(6), nn.Linear(6, 6), nn.Linear(6, 6))
    twin = copy.deepcopy(model)
    for each in (model, twin):
        each[3].weight = each[2].weight
        each[0].bias.requires_grad_(False)
    fast, (own, other) = way(model), (flow.optim.Adam(each.parameters(), eps=1e-3) for each in (model, twin))
    for batch in batches(3) + batches(1, 5):
        assert_close(eager_step(fast, own, *batch), eager_step(twin, other, *batch))
    assert_close(model.state_dict(), twin.state_dict())


def test_a_compiled_module_acts_as_the_module():
    model, ((x, _),) = small_model(nn.Dropout()), batches(1)
    fast = flow.compile(model).eval()
    fast.note = 1
    assert (model.note, model.training, fast[0], len(fast)) == (1, False, model[0], 4)
    assert list(fast.state_dict()) == [f"_orig_mod.{name}" for name in model.state_dict()]
    assert_close(fast(x), model(x))


@pytest.mark.parametrize("way", [compiled, in_place])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_its_own_parameters(way, duplicate):
    fast, ((x, _),) = way(small_model()), batches(1)
    expected, other = fast(x), duplicate(fast)
    assert_close(other(x), expected)
    for each in other.parameters():
        nn.init.zeros_(each)
    assert_close([other(x), fast(x)], [expected * 0, expected])


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    @flow.compile(fullgraph=True)
    def forward(self, x):
        return x * self.factor


def test_each_module_keeps_its_own_compiled_method():
    layers, x = [Scaled(factor) for factor in range(70)], flow.ones(())
    with counting_plans() as plans:
        assert [layer(x).item() for layer in layers * 2] == [*range(70)] * 2
    assert len(plans) == 70
    shallow = copy.copy(layers[1])
    shallow.factor = 5
    assert (shallow(x), layers[1](x)) == (5, 1)
    reference = weakref.ref(layers.pop())
    gc.collect()
    assert reference() is None


def test_the_cache_is_bounded_and_can_be_reset():
    function = compiled(lambda x: x + 1)
    with counting_plans() as plans:
        for size in (*range(70), 69, 6):
            assert function(flow.ones(size)).sum() == 2 * size
        assert len(plans) == 70
        function(flow.ones(0))
        flow.compiler.reset()
        function(flow.ones(69))
    assert len(plans) == 72


def test_reading_a_value_runs_eagerly_with_one_warning():
    def function(x, log):
        total.add_(1)
        log.append(flow.rand(()))
        places.append(next_line())
        return x * 2 if x.sum() > 0 else x * 3

    total, places, log, fast = flow.zeros(()), [], [], flow.compile(function)
    flow.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [fast(flow.tensor(values), log).tolist() for values in ([1], [-1], [1, 1])]
    assert results == [[2], [-3], [2, 2]] and total == len(places) == 3
    flow.manual_seed(0)
    assert log == [flow.rand(()) for _ in range(3)]
    (warning,) = caught
    assert re.search(places[0] + ".*eagerly", str(warning.message)) and warning.filename == __file__


def swallowing(x):
    try:
        return x * x.sum().item()
    except RuntimeError:
        return x


def new_leaf(x):
    return x.detach().requires_grad_(), x * 2


def retained_output(x):
    (hidden := x * 2).retain_grad()
    return hidden, hidden.square()


@pytest.mark.parametrize(
    "function",
    [
        swallowing,
        lambda x: x[x > 1],
        lambda x: x.sum().backward(),
        lambda x: x.mul_(2),
        lambda x: flow.compiler.disable(flow.sin)(x),
        lambda x: flow.manual_seed(0) and x + flow.rand(2),
        new_leaf,
        retained_output,
    ],
)
def test_what_else_runs_eagerly(function):
    def outcome(function):
        leaf = flow.tensor([1.0, 2.0], requires_grad=True)
        results = function(leaf * 1)
        results = results if isinstance(results, tuple) else [] if results is None else [results]
        if results:
            sum(results).sum().backward()
        return results, leaf.grad, [each.grad for each in results if each.is_leaf or each.retains_grad]

    with pytest.warns(UserWarning, match="runs eagerly"):
        assert_close(outcome(flow.compile(function)), outcome(function))


def test_a_generator_argument_is_used_once():
    fast = flow.compile(lambda tensors: sum(tensors).item())
    with pytest.warns(UserWarning, match="iterator `tensors`"):
        assert [fast(flow.ones(()) for _ in range(count)) for count in (2, 3)] == [2, 3]


def test_a_value_that_keeps_changing_ends_up_eager():
    fast = flow.compile(lambda x, step: x * step)
    with counting_plans() as plans, pytest.warns(UserWarning, match="`step` keeps changing") as caught:
        assert [fast(flow.ones(()), step).item() for step in range(30)] == [*range(30)]
    assert (len(plans), len(caught)) == (8, 1)


def test_a_branch_that_compiles_still_does():
    fast = flow.compile(lambda x, reads: x.item() if reads else flow.compiler.is_compiling())
    with pytest.warns(UserWarning):
        assert [fast(flow.tensor(5), each) for each in (True, False, True)] == [5, True, 5]


def test_options():
    assert flow.compile(mode="max-autotune", dynamic=True)(flow.neg)(flow.ones(())) == -1
    assert flow.compile(flow.neg, disable=True) is flow.neg
    assert compiled(flow.neg)(flow.ones(2, device="meta")).is_meta
    for error, options in [(ValueError, {"backend": "tvm"}), (RuntimeError, {"mode": "x"}), (TypeError, {"model": 3})]:
        with pytest.raises(error, match="compile"):
            flow.compile(**options)
