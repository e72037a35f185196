import weakref

import pytest

import braidflow as flow
from tests.scenarios import both, leaf, like_pytorch, values, without_collector


def define(m, forward, backward, **more):
    methods = {"forward": forward, "backward": backward, **more}
    return type("Custom", (m.autograd.Function,), {name: staticmethod(each) for name, each in methods.items()}).apply


def saving(ctx, *tensors):
    ctx.save_for_backward(*tensors)
    return tensors[0]


def cube(m):
    return define(m, lambda ctx, x: saving(ctx, x) * x * x, lambda ctx, grad: 3 * grad * ctx.saved_tensors[0] ** 2)


def root(m):
    return define(m, lambda ctx, x: saving(ctx, x.sqrt()), lambda ctx, grad: grad / (2 * ctx.saved_tensors[0]))


def reverse_gradient(m):
    return define(m, lambda ctx, x: x, lambda ctx, grad: -grad)


def triple_in_place(m):
    def forward(ctx, x):
        ctx.mark_dirty(x.mul_(3))
        return x

    return define(m, forward, lambda ctx, grad: grad * 5)


@like_pytorch
def test_saved_inputs_and_outputs_can_be_differentiated_twice(m):
    x = leaf(m, 5)
    y = cube(m)(x) + root(m)(x * 2)
    (first,) = m.autograd.grad(y.sum(), x, create_graph=True)
    return y, first, m.autograd.grad((first * first).sum(), x)


@like_pytorch
def test_other_arguments_and_several_outputs(m):
    seen = []

    def forward(ctx, x, scale, y, label):
        seen.append((ctx.needs_input_grad, m.is_grad_enabled()))
        # Names that a graph node has too.
        ctx.edges = ctx.sequence = scale
        ctx.save_for_backward(None, y)
        return x * scale, label, x * y, x.long()

    def backward(ctx, first, label, second, whole):
        seen.append((first, label, second, whole, ctx.saved_tensors))
        return first * ctx.edges + second * ctx.saved_tensors[1], None, None, None, None

    x = leaf(m, 3)
    first, label, second, whole = define(m, forward, backward)(x, 2.0, values(m, 3, seed=1), "text")
    node = second.grad_fn
    described = node.name(), len(node.next_functions), node.saved_tensors
    second.sum().backward()
    return seen, described, label, first.requires_grad, whole.requires_grad, x.grad


@like_pytorch
def test_setup_context_gets_defaults_and_keywords(m):
    def setup_context(ctx, inputs, output):
        ctx.power = inputs[1]
        ctx.save_for_backward(inputs[0], output)

    def backward(ctx, grad):
        x, result = ctx.saved_tensors
        return grad * ctx.power * result / x, None

    power = define(m, lambda x, power=2: x**power, backward, setup_context=setup_context)
    x = leaf(m, 4)
    (power(x) + power(x, power=3)).sum().backward()
    return x.grad


@like_pytorch
def test_non_differentiable_outputs_and_absent_gradients(m):
    seen = []

    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        mask = x * 0
        ctx.mark_non_differentiable(mask)
        return x * 2, x * 3, mask

    outputs = define(m, forward, lambda ctx, *grads: seen.append(grads))(x := leaf(m, 2))
    outputs[1].backward(values(m, 2))
    return [each.requires_grad for each in outputs], seen, x.grad


@like_pytorch
def test_an_input_returned_as_it_is(m):
    x = leaf(m, 3)
    y = reverse_gradient(m)(x)
    (y[1:] * x[:2]).sum().backward()
    with m.no_grad():
        plain = reverse_gradient(m)(x)
    return y is x, x.is_leaf, x.grad, plain.requires_grad, x.requires_grad


@like_pytorch
def test_the_same_output_twice(m):
    x = leaf(m, 3)
    first, second = define(m, lambda ctx, x: (x * 2,) * 2, lambda ctx, one, other: 2 * (one + other))(x)
    (first + 3 * second).sum().backward()
    return x.grad


@both
def test_a_returned_input_may_not_change_in_place(m):
    hidden = leaf(m, 3) * 1
    y = reverse_gradient(m)(hidden)
    with pytest.raises(RuntimeError, match="view"):
        y.mul_(2)
    hidden.mul_(2)
    with pytest.raises(RuntimeError, match="view"):
        y.sum().backward()


def test_a_view_of_a_working_value_may_change_in_place():
    x = leaf(flow, 2, 1)
    define(flow, lambda ctx, x: (x * 2).view(2), lambda ctx, grad: grad.view(2, 1) * 5)(x).mul_(3).sum().backward()
    assert x.grad.tolist() == [[15], [15]]


@like_pytorch
def test_mark_dirty_on_a_tensor_and_on_a_view(m):
    x = leaf(m, 2, 3)
    hidden = x * 1
    same = triple_in_place(m)(hidden) is hidden
    triple_in_place(m)(hidden.select(1, 1))
    (hidden * hidden).sum().backward()
    return same, hidden, hidden._version, x.grad


@both
def test_mark_dirty_refuses_a_leaf(m):
    with pytest.raises(RuntimeError, match="leaf"):
        triple_in_place(m)(leaf(m, 2))


@both
@pytest.mark.parametrize("changed", [0, 1])
def test_a_saved_tensor_changed_in_place(m, changed):
    hidden = leaf(m, 3) * 1
    y = [cube, root][changed](m)(hidden)
    [hidden, y][changed].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@both
def test_a_second_backward_needs_retain_graph(m):
    y = cube(m)(leaf(m))
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()


@both
@pytest.mark.parametrize(
    ("backward", "error"),
    [
        (lambda ctx, grad: grad, RuntimeError),
        (lambda ctx, grad: (grad, None, grad), RuntimeError),
        (lambda ctx, grad: (grad, grad), RuntimeError),
        (lambda ctx, grad: (1.0, None), RuntimeError),
        (lambda ctx, grad: (grad[:2], None), RuntimeError),
        (lambda ctx, grad: 1 / 0, ZeroDivisionError),
    ],
)
def test_bad_gradients(m, backward, error):
    with pytest.raises(error):
        define(m, lambda ctx, x, scale: x * scale, backward)(leaf(m, 3), 2).sum().backward()
    assert m.is_grad_enabled()


@both
def test_only_tensors_can_be_saved(m):
    with pytest.raises(TypeError, match="save_for_backward"):
        define(m, lambda ctx, x: saving(ctx, x * 2, 2), None)(leaf(m, 3))


@like_pytorch
def test_gradients_are_summed_and_converted_to_fit(m):
    x = leaf(m, 3)
    define(m, lambda ctx, x: x * 2, lambda ctx, grad: m.ones(4, 3))(x).sum().backward()
    return x.grad


@both
def test_once_differentiable(m):
    double = define(m, lambda ctx, x: x * 2, m.autograd.function.once_differentiable(lambda ctx, grad: grad * 2))
    x = leaf(m, 3)
    (grad,) = m.autograd.grad((double(x) ** 2).sum(), x, create_graph=True)
    assert grad.tolist() == (8 * x).tolist()
    with pytest.raises(RuntimeError, match="once_differentiable"):
        grad.sum().backward()


@like_pytorch
def test_a_gradient_that_the_function_keeps_is_not_changed(m):
    kept, x = values(m, 3), leaf(m, 3)
    constant = define(m, lambda ctx, x: x * 1, lambda ctx, grad: kept)
    for _ in range(2):
        (constant(x) + constant(x)).sum().backward()
    return kept, x.grad


@pytest.mark.parametrize("function", [cube, root, reverse_gradient, triple_in_place])
def test_no_reference_cycle(function):
    with without_collector():
        y = function(flow)(leaf(flow, 3) * 1)
        references = [weakref.ref(each) for each in (y, y.grad_fn, y._storage)]
        del y
        assert [each() for each in references] == [None] * 3


@like_pytorch
def test_variable(m):
    source = values(m, 3)
    x = m.autograd.Variable(source, requires_grad=True)
    source.add_(1)
    return x, x.requires_grad, source.requires_grad, isinstance(source, m.autograd.Variable), type(x) is m.Tensor
