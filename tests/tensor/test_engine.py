import threading
import weakref

import pytest

import braidflow as flow
from tests.scenarios import both, leaf, like_pytorch, values, without_collector
from tests.support import run_program


@like_pytorch
def test_gradients_accumulate_over_paths_and_passes(m):
    x = leaf(m, 3)
    for _ in range(2):
        hidden = x * x
        m.autograd.backward([(hidden + hidden * x).sum(), hidden], [None, values(m, 3, seed=1)])
    return x.grad


@like_pytorch
def test_grad_leaves_dot_grad_alone(m):
    x, unused = leaf(m, 3), leaf(m, 2)
    hidden = x * x
    hidden.retain_grad()
    y = (hidden * x).sum()
    absent = m.autograd.grad(y, [hidden, x, x, y, unused], allow_unused=True, retain_graph=True)
    return absent, m.autograd.grad(y, unused, materialize_grads=True), x.grad


@like_pytorch
def test_backward_to_chosen_inputs(m):
    x, weight, calls = leaf(m, 3), leaf(m, 3, seed=1), []
    weight.register_hook(calls.append)
    hidden = x * weight
    (hidden * hidden).sum().backward(inputs=[x, hidden])
    return x.grad, hidden.grad, weight.grad, calls


@like_pytorch
def test_a_part_that_grad_does_not_need_is_not_freed(m):
    x = leaf(m, 3)
    hidden = x * x
    first = m.autograd.grad((hidden * hidden).sum(), hidden)
    return first, m.autograd.grad(hidden.sum(), x)


@pytest.mark.filterwarnings("ignore:Using backward")
@like_pytorch
def test_create_graph_to_the_third_order(m):
    x = leaf(m, 3)
    (x.sqrt() * x * x).sum().backward(create_graph=True)
    (second,) = m.autograd.grad(x.grad.sum(), x, create_graph=True)
    return x.grad, x.grad.requires_grad, second, m.autograd.grad(second.sum(), x)


@like_pytorch
def test_hooks_run_in_order_and_replace_gradients(m):
    x, log = leaf(m, 2), []

    def note(name, replace=lambda *arguments: None):
        return lambda *arguments: (
            log.append((name, [each for each in arguments if each is not x])),
            replace(*arguments),
        )[1]

    hidden = x * 3
    hidden.retain_grad()
    hidden.register_hook(note("first", lambda grad: grad * 2))
    hidden.register_hook(note("removed")).remove()
    hidden.register_hook(note("second"))
    hidden.grad_fn.register_prehook(note("before", lambda grads: (grads[0] + 1,)))
    hidden.grad_fn.register_hook(note("after", lambda results, grads: (results[0] * 5, *results[1:])))
    x.register_hook(note("leaf", lambda grad: -grad))
    x.register_post_accumulate_grad_hook(lambda tensor: log.append(tensor.grad.clone()))
    (hidden * hidden).sum().backward()
    return log, hidden.grad, x.grad


@like_pytorch
def test_hooks_stay_with_the_old_value_and_retain_grad_follows_the_new(m):
    x, seen = leaf(m, 2), []
    hidden = x * 1
    hidden.register_hook(seen.append)
    hidden.retain_grad()
    hidden.mul_(3)
    (hidden * hidden).sum().backward()
    return seen, hidden.grad, hidden.retains_grad, x.retains_grad


@like_pytorch
def test_hooks_on_one_of_several_outputs(m):
    x, seen = leaf(m, 3, 2), []
    rows = x.unbind()
    rows[1].register_hook(lambda grad: grad * 7)
    rows[2].register_hook(seen.append)
    (rows[0] * rows[1]).sum().backward()
    return x.grad, [each for each in seen if each is not None]


@like_pytorch
def test_backward_inside_a_hook(m):
    x, other = leaf(m, 2), leaf(m, 2, seed=1)
    inner = other * other
    x.register_hook(inner.backward)
    (x * x).sum().backward()
    return x.grad, other.grad


@like_pytorch
def test_a_leaf_frozen_or_converted_between_steps(m):
    x, frozen = leaf(m, 2), leaf(m, 2)
    y = (x * frozen).sum()
    frozen.requires_grad_(False)
    y.backward()
    del y
    x.data, x.grad = x.data.float().repeat(2), None
    (x * x).sum().backward()
    return x.grad, frozen.grad


@like_pytorch
def test_grad_has_the_strides_of_a_dense_leaf(m):
    leaves = [
        values(m, 2, 3, 4, 5).contiguous(memory_format=m.channels_last),
        values(m, 4, 3).t(),
        values(m, 4, 6).narrow(1, 1, 3).t(),
        values(m, 3, 4),
    ]
    for each in leaves:
        (each.requires_grad_().transpose(0, 1).contiguous() * 2).sum().backward()
    hidden = leaves[1] * 2
    hidden.retain_grad()
    (hidden * hidden).sum().backward()
    return [each.grad for each in (*leaves, hidden)]


@like_pytorch
def test_grad_shares_memory_with_nothing(m):
    x, y, z, seed, seen = leaf(m, 3), leaf(m, 3), leaf(m, 3), values(m, 3), []
    z.register_hook(seen.append)
    (x + y).backward(seed)
    (z * 2).backward(seed)
    x.grad.add_(1)
    z.grad.add_(1)
    first = x.grad
    x.sum().backward()
    return x.grad, y.grad, z.grad, seed, seen, x.grad is first


@like_pytorch
def test_data_and_detach(m):
    x = leaf(m, 3)
    y = x * x
    x.data.mul_(2)
    y.sum().backward()
    unnoticed = x._version
    x.detach().mul_(2)
    return x, x.grad, unnoticed, x._version, x.data.requires_grad, y.detach_().is_leaf


@like_pytorch
def test_an_in_place_op_keeps_the_input_that_its_gradient_needs(m):
    x = leaf(m, 3)
    hidden = (2 * x).sin_()
    hidden.mul_(x).sum().backward()
    return x.grad


def changed_input(m, x):
    hidden = x * 1
    y = hidden * hidden
    hidden[0].zero_()
    y.sum().backward()


def backward_twice(m, x):
    y = (x * x).sum()
    y.backward()
    y.backward()


def changed_view_from_no_grad(m, x):
    hidden = x * 1
    with m.no_grad():
        view = hidden[0]
    view.mul_(x[1])


def bad_hook(m, x):
    x.register_hook(lambda grad: grad.float())
    x.sum().backward()


@both
@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        (changed_input, "modified by an inplace operation"),
        (lambda m, x: x.sqrt().add_(1).sum().backward(), "modified by an inplace operation"),
        (backward_twice, "a second time"),
        (lambda m, x: x.add_(1), "a leaf Variable"),
        (lambda m, x: x[0].zero_(), "a view of a leaf Variable"),
        (changed_view_from_no_grad, "created in no_grad mode"),
        (lambda m, x: (x * 2).backward(), "only for scalar outputs"),
        (lambda m, x: (x * 2).backward(values(m, 2)), "Mismatch in shape"),
        (lambda m, x: x.detach().sum().backward(), "does not require grad"),
        (lambda m, x: m.autograd.grad(x.sum(), x.detach()), "does not require grad"),
        (lambda m, x: m.autograd.grad(x.sum(), leaf(m, 3)), "allow_unused"),
        (lambda m, x: x.sum().backward(inputs=[]), "empty"),
        (lambda m, x: x.long().requires_grad_(), "floating point"),
        (lambda m, x: (x * 2).requires_grad_(False), "leaf variables"),
        (lambda m, x: x.detach().register_hook(print), "hook"),
        (lambda m, x: setattr(x, "grad", values(m, 2)), "grad"),
        (bad_hook, "changed"),
    ],
)
def test_errors(m, scenario, message):
    with pytest.raises(RuntimeError, match=message):
        scenario(m, leaf(m, 3))
    assert m.is_grad_enabled()


@both
def test_arguments_that_are_not_tensors(m):
    x = leaf(m, 3)
    with pytest.raises(TypeError):
        (x * 2).backward([1.0])
    with pytest.raises(TypeError):
        x.sum().backward(1.0)
    x.register_hook(lambda grad: 1.0)
    with pytest.raises(TypeError):
        x.sum().backward()


@both
def test_threads_add_to_one_leaf_without_losing_a_gradient(m):
    leaves = [leaf(m, 2) for _ in range(200)]
    start = threading.Barrier(4)

    def work():
        start.wait()
        for each in leaves:
            each.sum().backward()

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [each.grad.tolist() for each in leaves] == [[4, 4]] * 200


def test_memory_is_freed_without_the_cycle_collector():
    def step(backward, create_graph=False):
        x = leaf(flow, 8, 8)
        hidden = (x * x).sqrt()
        hidden.retain_grad()
        changed = hidden * 1
        changed[2:4].mul_(x[0]).sqrt_()
        loss = changed.sum()
        if backward:
            flow.autograd.grad(loss, x, create_graph=True) if create_graph else loss.backward()

    with without_collector():
        before = flow.memory.allocated()
        for arguments in [(False,), (True,), (True, True)]:
            step(*arguments)
            assert flow.memory.allocated() == before


def test_training_steps_hold_no_more_memory_without_the_cycle_collector():
    nn = flow.nn
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten()]
    network = nn.Sequential(*layers, nn.Linear(36, 5))
    optimizer, held = flow.optim.SGD(network.parameters(), lr=0.1, momentum=0.9), []
    with without_collector():
        for _ in range(3):
            nn.functional.cross_entropy(network(flow.randn(2, 3, 8, 8)), flow.tensor([0, 4])).backward()
            optimizer.step()
            optimizer.zero_grad()
            held.append(flow.memory.allocated())
    assert held == held[:1] * 3


def test_backward_frees_saved_tensors_while_the_graph_lives():
    with without_collector():
        hidden = leaf(flow, 3) * 2
        storage, loss = weakref.ref(hidden._storage), (hidden * hidden).sum()
        del hidden
        assert storage() is not None
        loss.backward()
        assert storage() is None


def test_deep_graphs_run_and_are_freed():
    result = run_program("""
        x, one = flow.ones(1, requires_grad=True), flow.ones(1, requires_grad=True)
        y = x
        for _ in range(100_000):
            y = y * one
        y.backward(retain_graph=True)
        del y
        print(x.grad.item(), one.grad.item(), flow.memory.allocated() < 1000)
    """)
    assert (result.returncode, result.stdout.split()) == (0, ["1.0", "100000.0", "True"]), result.stderr
