import weakref

import pytest
import torch.utils.checkpoint  # noqa: F401

import braidflow as flow
from braidflow.utils.checkpoint import CheckpointError, checkpoint, checkpoint_sequential
from tests.autograd.test_function import cube
from tests.scenarios import both, leaf, like_pytorch, values, without_collector
from tests.support import assert_matches

forms = pytest.mark.parametrize("use_reentrant", [False, True])


def block(x, weight, scale=2):
    return ((x * weight).sqrt() * x * scale).mul_(weight)


@forms
def test_gradients_and_calls(use_reentrant):
    def scenario(m):
        x, weight, calls = leaf(m, 4), leaf(m, 4, seed=1), []

        def function(x, scale):
            calls.append(m.is_grad_enabled())
            return block(x, weight, scale), "text", cube(m)(x), x > 1

        first, text, second, mask = m.utils.checkpoint.checkpoint(function, x * 2, 3, use_reentrant=use_reentrant)
        loss = (first * second).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return loss, text, mask, x.grad, weight.grad, calls

    assert_matches(scenario(flow), scenario(torch))


@like_pytorch
def test_nesting_keywords_and_second_gradients(m):
    def wrap(function):
        return lambda *inputs, **more: m.utils.checkpoint.checkpoint(function, *inputs, use_reentrant=False, **more)

    x, weight = leaf(m, 4), leaf(m, 4, seed=1)
    y = wrap(lambda x: wrap(block)(x * x, weight, scale=3).sqrt())(x)
    grads = m.autograd.grad(y.sum(), [x, weight], create_graph=True)
    return grads, m.autograd.grad((grads[0] * grads[1]).sum(), [x, weight])


@like_pytorch
def test_a_gradient_taken_inside(m):
    def function(x):
        return m.autograd.grad((x * x * x).sum(), x, create_graph=True)[0].sqrt()

    x = leaf(m, 4)
    m.utils.checkpoint.checkpoint(function, x, use_reentrant=False).sum().backward()
    return x.grad


@forms
def test_a_network_gets_the_gradients_that_it_gets_without(use_reentrant):
    def gradients(run):
        flow.manual_seed(0)
        nn = flow.nn
        layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten(2)]
        network = nn.Sequential(*layers, nn.Linear(9, 5), nn.ReLU(inplace=True), nn.Dropout(), nn.LayerNorm(5))
        run(network, flow.randn(2, 3, 8, 8, requires_grad=True)).mul_(2).sin().sum().backward()
        return [each.grad.tolist() for each in network.parameters()]

    plain = gradients(lambda network, x: network(x))
    assert gradients(lambda network, x: checkpoint(network, x, use_reentrant=use_reentrant)) == plain


@forms
def test_random_numbers_repeat_and_later_draws_are_undisturbed(use_reentrant):
    def scenario(run):
        flow.manual_seed(3)
        x = leaf(flow, 50)
        y = run(lambda x: flow.nn.functional.dropout(x * x) * x, x)
        between = flow.rand(2)
        y.sum().backward()
        return x.grad.tolist(), between.tolist(), flow.rand(2).tolist()

    plain = scenario(lambda function, x: function(x))
    assert scenario(lambda function, x: checkpoint(function, x, use_reentrant=use_reentrant)) == plain


@forms
def test_working_values_are_not_kept(use_reentrant):
    storages = []

    def function(x):
        hidden = x.sqrt()
        storages.append(weakref.ref(hidden._storage))
        return hidden * x

    with without_collector():
        x = leaf(flow, 4) * 1
        argument = weakref.ref(x._storage)
        y = checkpoint(function, x, use_reentrant=use_reentrant)
        del x
        assert storages[0]() is None
        y.sum().backward()
        assert (storages[1](), argument()) == (None, None)


@forms
@pytest.mark.parametrize("segments", [1, 2, 5])
def test_sequential(use_reentrant, segments):
    x, weights = leaf(flow, 3), [leaf(flow, 3, seed=seed) for seed in range(5)]
    steps = [lambda x, weight=weight: (x * weight).sqrt() for weight in weights]
    checkpoint_sequential(steps, segments, x, use_reentrant=use_reentrant).sum().backward()
    y = x
    for step in steps:
        y = step(y)
    expected = flow.autograd.grad(y.sum(), [x, *weights])
    assert [each.grad.tolist() for each in (x, *weights)] == [each.tolist() for each in expected]


@both
def test_limits_of_the_reentrant_form(m):
    run, x = m.utils.checkpoint.checkpoint, leaf(m, 3)
    with pytest.raises(RuntimeError, match="use_reentrant"):
        m.autograd.grad(run(m.sqrt, x, use_reentrant=True).sum(), x)
    with pytest.raises(ValueError, match="keyword"):
        run(block, x, x, scale=1, use_reentrant=True)
    with pytest.warns(UserWarning, match="None of the inputs"):
        run(m.sqrt, values(m, 3), use_reentrant=True)
    with pytest.warns(UserWarning, match="use_reentrant"):
        run(m.sqrt, x)


@both
@forms
def test_an_argument_changed_in_place(m, use_reentrant):
    x = leaf(m, 3) * 1
    y = m.utils.checkpoint.checkpoint(m.sqrt, x, use_reentrant=use_reentrant)
    x.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


@pytest.mark.parametrize("second", [lambda x: x[:2].sqrt(), lambda x: x + 1])
def test_a_function_that_changes_between_runs(second):
    runs = iter([flow.sqrt, second])
    y = checkpoint(lambda x: next(runs)(x), leaf(flow, 3), use_reentrant=False)
    with pytest.raises(CheckpointError, match="ran again"):
        y.sum().backward()
