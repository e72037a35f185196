import pytest

import braidflow as flow
from braidflow.tensor import layouts
from tests.autograd.test_function import cube, define, saving
from tests.scenarios import both, leaf, values


@both
def test_right_gradients_pass_and_inputs_are_kept(m):
    def function(x, y, scale):
        return cube(m)(x) * y.sum() * scale, x.t(), (x * 0).long()

    inputs = (values(m, 3, 2).t().requires_grad_(), leaf(m, 2), 0.5)
    assert m.autograd.gradcheck(function, inputs)
    assert m.autograd.gradgradcheck(function, inputs)
    assert inputs[0].tolist() == values(m, 3, 2).t().tolist()
    assert inputs[0].grad is None


def test_a_parameter_in_a_private_layout_that_the_function_closes_over():
    weight = leaf(flow, 2, 3)
    layouts.rearrange(weight, (1, 0))
    assert flow.autograd.gradcheck(lambda _: weight * weight * values(flow, 2, 3, seed=1), weight)


@both
@pytest.mark.parametrize("backward", [lambda ctx, grad: grad * 2.01, lambda ctx, grad: grad.abs() * 0 + 2])
def test_wrong_gradients_fail(m, backward):
    double = define(m, lambda ctx, x: x * 2, backward)
    assert not m.autograd.gradcheck(double, leaf(m, 1), raise_exception=False)
    with pytest.raises(RuntimeError, match="Jacobian mismatch|not multiplied"):
        m.autograd.gradcheck(double, leaf(m, 1))


@both
def test_a_wrong_second_gradient_fails(m):
    square = define(m, lambda ctx, x: saving(ctx, x) * x, lambda ctx, grad: 2 * grad * ctx.saved_tensors[0].detach())
    assert m.autograd.gradcheck(square, leaf(m, 3))
    assert not m.autograd.gradgradcheck(square, leaf(m, 3), raise_exception=False)


@both
def test_a_lost_history_fails(m):
    assert not m.autograd.gradcheck(lambda x: x.detach() * 2, leaf(m, 3), raise_exception=False)


@both
def test_unsuitable_inputs(m):
    with pytest.raises(ValueError, match="at least one input"):
        m.autograd.gradcheck(m.sqrt, values(m, 3))
    with pytest.warns(UserWarning, match="double precision"):
        m.autograd.gradcheck(m.sqrt, leaf(m, 3).float(), raise_exception=False)
