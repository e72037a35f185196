"""What the sample table cannot show of indexing and joining: faults, many tasks, and private layouts."""

import numpy as np
import pytest
import torch

import braidflow as flow
from braidflow.core.addressing import Addressing
from braidflow.core.op import REGISTRY
from braidflow.tensor import apply, layouts
from tests.support import assert_matches, to_array

F = flow.nn.functional


def test_a_bad_index_surfaces_on_reading_with_its_value_bound_and_line():
    result = flow.zeros(3, 5)[:, flow.tensor([0, -6])] + 1
    with pytest.raises(IndexError, match=r"index -6 is out of bounds for dimension 1 with size 5 .*test_selection.py"):
        result.tolist()


@pytest.mark.parametrize("bad", [7, -8, 2**63 - 1, -(2**63)])
def test_a_bad_index_writes_nothing(bad):
    target, index = flow.zeros(7, 2), flow.arange(100_000) % 7
    index[-1] = bad
    target[index] = 1
    with pytest.raises(IndexError, match=f"index {bad} "):
        target.tolist()
    assert target.tolist() == [[0, 0]] * 7


@pytest.mark.parametrize("offsets", [[1, 2], [0, 3, 2], [0, 5], [0, -1]])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bad_bag_offsets(offsets, mode):
    with pytest.raises(RuntimeError, match="offsets must start at 0"):
        F.embedding_bag(flow.arange(4), flow.ones(4, 3), flow.tensor(offsets), mode=mode).tolist()


@pytest.mark.parametrize(
    "call",
    [
        lambda: flow.arange(2**62),
        lambda: flow.arange(0, 1e300),
        lambda: flow.ones(2).repeat(2**40),
        lambda: flow.repeat_interleave(flow.tensor([2**40, 2**40])),
        lambda: flow.repeat_interleave(flow.full((4,), 2**62)),
        lambda: F.pad(flow.ones(2), (0, 2**62)),
        lambda: flow.ones(2).as_strided((2, 2), (2**62, 2**62)),
    ],
)
def test_absurd_sizes_are_refused(call):
    with pytest.raises(RuntimeError):
        call()


@pytest.mark.parametrize(("shape", "dim"), [((5000, 300), 0), ((300, 5000), 1), ((20, 900, 70), 1), ((90_000,), 0)])
@pytest.mark.parametrize("threads", [1, 3])
def test_sums_run_in_index_order_on_any_number_of_threads(shape, dim, threads):
    random = np.random.default_rng(0)
    values, index = random.standard_normal(shape, np.float32), random.integers(0, 4, shape[dim])
    expected = np.zeros((*shape[:dim], 4, *shape[dim + 1 :]), np.float32)
    np.add.at(expected, (*[slice(None)] * dim, index), values)
    before = flow.get_num_threads()
    flow.set_num_threads(threads)
    try:
        result = flow.zeros(expected.shape).index_add_(dim, flow.tensor(index), flow.tensor(values)).numpy()
    finally:
        flow.set_num_threads(before)
    np.testing.assert_array_equal(result, expected)


def test_inputs_that_take_many_tasks():
    random = np.random.default_rng(1)
    table, index = random.standard_normal((50, 20_011), np.float32), random.integers(0, 50, (9, 20_011))

    def results(library):
        x, i = library.tensor(table), library.tensor(index)
        bags = library.nn.functional.embedding_bag(i.view(-1, 3), x[:, :37], mode="sum")
        stacks = [library.stack(x[:, :900].contiguous().unbind() * 6, dim) for dim in (0, 1)]
        return x[i[:, 0]], x.gather(0, i), x.scatter_add(0, i, x[:9]), x[:, i[0]], bags, stacks, x.triu(9000)

    assert_matches(results(flow), results(torch))


def channels_last_in_private(*shape):
    tensor = flow.arange(float(np.prod(shape))).view(shape).clone()
    layouts.rearrange(tensor, (0, 2, 3, 1))
    return tensor


@pytest.mark.parametrize(
    "function",
    [
        lambda x: flow.cat([x, flow.ones(x.shape)], 1),
        lambda x: flow.cat([x] * 12, 1),
        lambda x: F.pad(x, (1, 1, 2, 0)),
        lambda x: F.pad(x, (1, 1, 2, 0), "reflect"),
        lambda x: F.pixel_shuffle(x, 2),
        lambda x: x[:, 2:6, ::2],
        lambda x: x.chunk(2, 1)[1],
        lambda x: flow.cat(x.chunk(2, 1)[::-1], 1),
        lambda x: x.flip(3),
        lambda x: x.roll(1, 2),
    ],
)
def test_a_private_layout_is_kept_in_both_directions(function):
    source = channels_last_in_private(2, 8, 3, 5).requires_grad_()
    restored = layouts.counts["restored"]
    result = function(source)
    (gradient,) = flow.autograd.grad(result, source, channels_last_in_private(*result.shape))
    assert result._layout.physical[1] == 1
    assert gradient._layout.physical[1] == 1
    assert layouts.counts["restored"] == restored


def test_the_gradient_of_a_view_restores_no_layout():
    source, incoming = flow.ones(2, 120, requires_grad=True), channels_last_in_private(2, 8, 3, 5)
    source.view(2, 8, 3, 5).backward(incoming)
    assert incoming._layout.private
    np.testing.assert_array_equal(to_array(source.grad), np.arange(240).reshape(2, 120))


def test_reshaping_in_place_keeps_the_tensor_and_its_memory():
    leaf = flow.zeros(2, 3, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        leaf.t_()
    with flow.no_grad():
        row = leaf[1]
        assert leaf.t_().unsqueeze_(0) is leaf
        row += 1
    (leaf * 2).sum().backward()
    assert (leaf.tolist(), leaf.grad.tolist()) == ([[[0, 1]] * 3], [[[2, 2]] * 3])


def test_references_agree_with_kernels():
    x, index = flow.arange(60.0).view(3, 4, 5), flow.tensor([[2, 0], [0, 0]])
    apart, middle = Addressing("index", (0, 2), 0), Addressing("index", (1,), 1)
    calls = [
        ("index", (x, index, index[0]), (apart,)),
        ("gather", (x[0], index), (Addressing("gather", (1,), None),)),
        ("index_put", (x, x[0, 0], index), (middle, "sum")),
        ("index_reduce", (x, 20.0, index), (middle, "amax")),
        ("embedding", (x[0], index), (Addressing("embedding", (0,), 0), -1, False)),
        ("embedding_bag", (x[0], index.view(-1), flow.tensor([0, 0, 3, 4]), x[1, 0, :4]), (2, False)),
        ("cat", (x, x + 1), (1, True)),
        ("pad", (x, 0), (((0, 0), (1, 2), (3, 0)), "circular")),
        ("flip", (x,), ((0, 2),)),
        ("triangle", (x, 1), (False,)),
    ]
    for name, inputs, attributes in calls:
        arrays = [to_array(each) if isinstance(each, flow.Tensor) else each for each in inputs]
        expected = REGISTRY[name].reference(*arrays, *attributes)
        np.testing.assert_array_equal(to_array(apply(REGISTRY[name], inputs, attributes)), expected, err_msg=name)
