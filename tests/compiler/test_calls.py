"""What goes into compiled code and what comes out, through nn.Graph and compile alike."""

import collections
import concurrent.futures
import dataclasses
import types
import weakref

import pytest

import braidflow as flow
from braidflow import nn
from tests.graph.support import Wrapped, assert_close, both_compilers, counting_plans, next_line, small_model
from tests.scenarios import without_collector

pytestmark = both_compilers
Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Record:
    tensor: flow.Tensor
    notes: list


def test_nested_arguments_and_results(compiler):
    def function(pair, table, nothing, *, point):
        named = collections.OrderedDict(b=table["k"][0] * 2, a=nothing)
        return [pair[0] + pair[1], (named, [])], Point(point.y, "text"), point.x.max(0), pair[0].shape

    wrapped = compiler(function)
    for _ in range(2):
        a, b, c = flow.randn(3, 4)
        result = wrapped((a, b), {"k": [c]}, None, point=Point(a, 5))
        assert_close(result, function((a, b), {"k": [c]}, None, point=Point(a, 5)))
        assert (type(result[0][1][0]), result[1].y, result[2].indices) == (collections.OrderedDict, "text", a.argmax())


def test_no_arguments_and_no_results(compiler):
    total = flow.zeros(2)

    def count():
        total.add_(1)

    wrapped = compiler(count)
    assert (wrapped(), wrapped(), total.tolist()) == (None, None, [2, 2])
    assert compiler(lambda: None)() is None
    assert compiler(lambda x: x.sum(1))(flow.ones(2, 0)).tolist() == [0, 0]


def test_objects_go_in_and_come_out_afresh(compiler):
    def function(record):
        tensor = record.tensor * len(record.notes)
        return Record(tensor, []), types.SimpleNamespace(count=1), collections.deque([tensor + 1], 3)

    wrapped = compiler(function)
    for value, notes in ((1.0, [0]), (2.0, [0]), (2.0, [0, 0])):
        record, plain, queue = wrapped(Record(flow.tensor(value), notes))
        product = value * len(notes)
        assert (record.tensor, record.notes, plain.count, queue[0], queue.maxlen) == (product, [], 1, product + 1, 3)
        record.notes.append(0)
        plain.count += 1


def test_arguments_are_changed_as_eager_code_changes_them(compiler):
    def function(batch, log):
        batch["out"] = batch.pop("in").mul_(2) + 1
        log.append(batch["out"])

    wrapped = compiler(function)
    for value in (1.0, 5.0):
        batch, log = {"in": (x := flow.tensor(value))}, []
        wrapped(batch, log)
        assert (x, batch, log) == (2 * value, {"out": 2 * value + 1}, [2 * value + 1])


LAYOUTS = [
    lambda: flow.randn(2, 3, 4, 4),
    lambda: flow.randn(4, 4, 3, 2).permute(3, 2, 1, 0),
    lambda: flow.randn(3, 3, 4, 8)[1:, ..., ::2],
    lambda: nn.functional.conv2d(flow.randn(2, 1, 4, 4), flow.randn(3, 1, 1, 1)),
    lambda: flow.randn(4).expand(2, 3, 4, 4),
]


@pytest.mark.parametrize("first", range(len(LAYOUTS)))
def test_other_strides(compiler, first):
    def function(x):
        return x.reshape(2, -1).cumsum(1) + x[:, 1, 2, :1]

    wrapped = compiler(function)
    with counting_plans() as plans:
        for make in LAYOUTS[first:] + LAYOUTS[:first]:
            strides = (x := make()).stride()
            assert_close(wrapped(x), function(x))
            assert x.stride() == strides
    assert len(plans) == 1 + (first == 4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[0].add_(1) * 1,
        lambda x: x.contiguous().mul_(2) + x,
        lambda x: x.as_strided((3,), (2,)) * 1,
        lambda x: x * x.stride(0),
    ],
)
def test_code_that_can_tell_strides_apart(compiler, function):
    wrapped = compiler(function)
    for view in (lambda base: base.view(3, 4), lambda base: base.view(4, 3).t()):
        own, other = flow.arange(12.0), flow.arange(12.0)
        assert_close([wrapped(view(own)), own], [function(view(other)), other])


def test_outputs_keep_their_values_and_can_be_fed_back(compiler):
    def function(x, y):
        return (x * 0.5 + y).sin()

    wrapped = compiler(function)
    own, other = [flow.ones(1 << 16)], [flow.ones(1 << 16)]
    for _ in range(10):
        own.append(wrapped(own[-1], own[0]))
        other.append(function(other[-1], other[0]))
    assert_close(own, other)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0), (2, 0, 1)])
def test_one_tensor_passed_twice(compiler, order):
    def function(x, y):
        return x.add_(1) * y

    wrapped = compiler(function)
    for case in order:
        x = flow.ones(2)
        assert wrapped(x, [flow.ones(2), x, x.view(2)][case]).tolist() == [4 if case else 2] * 2


def test_overlapping_inputs_are_not_written(compiler):
    wrapped, base = compiler(lambda x, y: x.add_(1) * y), flow.ones(3)
    with counting_plans() as plans:
        for _ in range(3):
            with pytest.raises(RuntimeError, match="shares memory.*clone"):
                wrapped(base[:2], base[1:])
    assert (base.tolist(), len(plans)) == ([1, 1, 1], 1)
    assert wrapped(base[:2], base[1:].clone()).tolist() == [2, 2]


def test_changing_an_output_changes_nothing_else(compiler):
    wrapped, x = compiler(lambda x: (x * 1, x + 0, x.clone(), x.clone(), flow.ones(2), flow.ones(2))), flow.ones(2)
    for _ in range(2):
        for each in wrapped(x):
            assert each.tolist() == x.tolist() == [1, 1]
            each.zero_()


def test_returning_an_input_or_a_parameter(compiler):
    x, layer = flow.ones(2), nn.Linear(2, 2)
    same, weight = compiler(lambda x: (x, layer.weight))(x)
    assert_close([same, weight], [x, layer.weight])
    assert (same is x, weight is layer.weight) == (compiler is not Wrapped,) * 2


def test_python_values_that_are_equal_but_not_alike(compiler):
    def function(x, value):
        return x + value, 1 / (x * value)

    wrapped, x = compiler(function), flow.tensor([True])
    for value in (1, 1.0, True, 0.0, -0.0) * 2:
        assert_close(wrapped(x, value), function(x, value))


@pytest.mark.parametrize(
    "function",
    [lambda x: x * 2, lambda x: Record(x, [x + 1]), lambda x: x.add_(1), lambda x: x.item(), lambda x: x.view(7)],
)
@pytest.mark.parametrize("boxed", [False, True])
@pytest.mark.parametrize("kind", [flow.clone, nn.Parameter])
def test_no_input_is_kept(compiler, function, boxed, kind):
    wrapped = compiler((lambda record: function(record.tensor)) if boxed else function)
    with without_collector():
        for _ in range(2):
            reference = weakref.ref(x := kind(flow.ones(1)))
            try:
                with flow.no_grad():
                    wrapped(Record(x, []) if boxed else x)
            except RuntimeError:
                pass
            del x
            flow.synchronize()
            assert reference() is None


def test_masks_differ_by_call_and_site_and_equal_eager_ones(compiler):
    own = flow.Generator()

    def function(x):
        return nn.functional.dropout(x), nn.functional.dropout(x), flow.rand(64, generator=own)

    def run(function):
        flow.manual_seed(3), own.manual_seed(4)
        return [each.tolist() for _ in range(5) for each in (*function(flow.ones(64)), flow.rand(64))]

    wrapped, expected = compiler(function), run(function)
    assert run(wrapped) == run(wrapped) == expected and len(set(map(tuple, expected))) == 20


@pytest.mark.parametrize(
    "draw", [flow.bernoulli, flow.poisson, lambda p: flow.normal(p, p), lambda p: flow.multinomial(p, 2)]
)
def test_random_ops_that_check_their_arguments(compiler, draw):
    wrapped, chances = compiler(draw), flow.rand(20)
    for seed in range(2):
        flow.manual_seed(seed)
        result = wrapped(chances)
        flow.manual_seed(seed)
        assert_close(result, draw(chances))
        with pytest.raises(RuntimeError, match="bernoulli|poisson|normal|multinomial|probability"):
            wrapped(-chances).tolist()


@pytest.mark.parametrize("layer", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_cumulative_statistics(compiler, layer):
    own, other = (layer(3, momentum=None, track_running_stats=True) for _ in range(2))
    wrapped = compiler(own)
    for _ in range(12):
        x = flow.randn(5, 3, 4)
        assert_close(wrapped(x), other(x))
    assert_close(own.state_dict(), other.state_dict())


def test_calls_from_several_threads(compiler, frequent_switches):
    model, inputs = small_model(), flow.randn(200, 8, 4, dtype=flow.float64)
    wrapped = compiler(model)
    with counting_plans() as plans, concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: wrapped(x) + model(x), inputs))
    assert_close(flow.stack(results), model(inputs) * 2)
    assert len(plans) == 1


@pytest.mark.parametrize("read", [bool, float, str, flow.Tensor.tolist, flow.Tensor.numpy, flow.nonzero])
def test_reading_a_value_is_an_error_at_the_users_line(compiler, read):
    def function(x):
        places.append(next_line())
        read(x.add_(1))

    places, x = [], flow.ones(1)
    wrapped = compiler(function)
    function(x)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=places[0] + r".*where\(\)"):
            wrapped(x)
    assert (x.item(), len(places)) == (2, 1)


@pytest.mark.parametrize(
    "function", [lambda x: (each for each in x), lambda x: {0: x + 1}.values(), lambda x: lambda: x, lambda x: x.add]
)
def test_results_that_cannot_be_made_again_are_refused(compiler, function):
    with pytest.raises(RuntimeError, match="returns or stores"):
        compiler(function)(flow.ones(2))
