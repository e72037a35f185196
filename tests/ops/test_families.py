"""What every elementwise op shares: the in-place and `out=` forms, promotion, edge values and references."""

import itertools
import operator

import numpy as np
import pytest
import torch

import braidflow as flow
from braidflow.core.op import REGISTRY
from braidflow.tensor import execution
from tests.ops.table import family
from tests.ops.test_table import compare_gradients, compare_values, differentiable
from tests.support import assert_matches, dtype_name, to_array

UNARY = (
    "abs neg sign reciprocal sqrt rsqrt square exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh "
    "cosh tanh asinh acosh atanh sigmoid erf erfc erfinv lgamma digamma logit floor ceil trunc round frac nan_to_num"
).split()
BINARY = "add sub mul div pow remainder fmod atan2 hypot xlogy copysign clamp_min clamp_max".split()
TERNARY = "lerp addcmul addcdiv clamp".split()
OPERANDS = {name: count for count, names in enumerate([UNARY, BINARY, TERNARY], 1) for name in names}
TYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()
EDGES = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5]


def agree(function, **options):
    """`function(library)` gives the same results, or raises the same type, in both libraries."""
    try:
        expected = function(torch)
    except (RuntimeError, TypeError) as error:
        with pytest.raises(type(error)):
            function(flow)
    else:
        assert_matches(function(flow), expected, **options)


def operands(m, name, **options):
    values = np.random.default_rng(0).uniform(0.1, 0.9, (OPERANDS[name], 19)) + (name == "acosh")
    return [m.tensor(row, dtype=m.float32, **options) for row in values]


@pytest.mark.parametrize("name", OPERANDS)
def test_in_place_gradients_use_the_old_values(name):
    def run(m, method):
        leaves = operands(m, name, requires_grad=True)
        target = leaves[0] * 1
        result = getattr(target, method)(*leaves[1:])
        assert (result is target) == method.endswith("_")
        return result, m.autograd.grad(result.sum(), leaves)

    assert_matches(run(flow, name + "_"), run(torch, name))


@pytest.mark.parametrize("name", OPERANDS)
def test_out_is_resized_and_returned(name):
    def run(m):
        out = m.empty(0)
        assert getattr(m, name)(*operands(m, name), out=out) is out
        return out

    assert_matches(run(flow), run(torch))


def test_out_keeps_its_type_and_refuses_lossy_ones():
    agree(lambda m: m.add(m.ones(3), 0.5, out=m.empty(3, dtype=m.float64)))
    agree(lambda m: m.gt(m.ones(3), 0.5, out=m.empty(3)))
    agree(lambda m: m.exp(m.ones(3), out=m.empty(3, dtype=m.int64)))
    agree(lambda m: m.exp(m.ones(3, requires_grad=True), out=m.empty(3)))


@pytest.mark.parametrize("name", "iadd isub imul itruediv ifloordiv imod ipow iand ior ixor ilshift irshift".split())
@pytest.mark.parametrize("other", [3, 2.5])
def test_augmented_assignment_writes_in_place(name, other):
    def run(m):
        target = m.tensor([7, -7, 12])
        assert getattr(operator, name)(target, other) is target
        return target

    agree(run)


def test_in_place_ops_on_a_column_change_only_that_column():
    def run(m):
        base = m.tensor(np.arange(111.0).reshape(37, 3))
        base.select(1, 1).add_(5).clamp_(20, 60).masked_fill_(base.select(1, 0) > 90, -1)
        return base

    agree(run)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.add_(x.t()),
        lambda x: x.add_(x),
        lambda x: x.narrow(0, 1, 3).add_(x.narrow(0, 0, 3)),
        lambda x: x.narrow(1, 0, 2).mul_(x.narrow(1, 2, 2)),
        lambda x: x.select(0, 0).expand(4, 4).exp_(),
        lambda x: x.select(0, 0).add_(x),
        lambda x: x.requires_grad_().sin_(),
    ],
)
def test_overlapping_and_forbidden_writes(change):
    def run(m):
        base = m.tensor(np.arange(16.0).reshape(4, 4))
        change(base)
        return base

    agree(run)


def test_changing_a_saved_result_is_an_error():
    result = flow.ones(3, requires_grad=True).exp().add_(1)
    with pytest.raises(RuntimeError, match="modified"):
        result.sum().backward()


def test_result_type_of_every_pair():
    def operand(m, kind):
        return m.ones(kind[1], dtype=getattr(m, kind[0])) if isinstance(kind, tuple) else kind

    kinds = [*itertools.product(TYPES, [(), (2,)]), True, 2, 2.5]
    for pair in itertools.product(kinds, repeat=2):
        ours, theirs = (m.result_type(*(operand(m, kind) for kind in pair)) for m in (flow, torch))
        assert ours.name == str(theirs).removeprefix("torch."), pair


@pytest.mark.parametrize("name", ["add", "div", "lt", "maximum", "atan2"])
def test_promotion_of_every_pair(name):
    for pair, shape in itertools.product(itertools.product(TYPES, repeat=2), [(), (2,)]):
        ours, theirs = (
            getattr(m, name)(
                *(m.ones(size, dtype=getattr(m, own), device=place) for size, own in zip([2, shape], pair))
            )
            for m, place in ((flow, "meta"), (torch, "cpu"))
        )
        assert dtype_name(ours) == dtype_name(theirs), pair


@pytest.mark.parametrize("first", TYPES)
def test_values_of_mixed_types(first):
    def run(m):
        values = m.tensor([0, 1, 3, 100, 127])
        return [values.to(getattr(m, first)) * (values - 2).to(getattr(m, second)) for second in TYPES]

    agree(run)


@pytest.mark.parametrize("name", [*UNARY, "relu", "signbit", *BINARY, "floor_divide", "logaddexp"])
def test_edge_values_and_the_sign_of_zero(name):
    # Repeated, so that each value meets both a whole vector and the tail.
    grids = np.meshgrid(*[EDGES * 3] * (1 if name in (*UNARY, "relu", "signbit") else 2))
    ours, theirs = (getattr(m, name)(*(m.tensor(grid, dtype=m.float32) for grid in grids)) for m in (flow, torch))
    assert_matches(ours, theirs)
    # Which of two equal zeros a clamp picks differs between PyTorch's own vector and scalar code.
    if not name.startswith("clamp"):
        zeros = to_array(theirs) == 0
        np.testing.assert_array_equal(np.signbit(to_array(ours)[zeros]), np.signbit(to_array(theirs)[zeros]))


def test_operators_with_other_objects():
    values = flow.tensor([1.0, 2.0])
    assert operator.eq(values, None) is False and operator.ne(values, "text") is True
    assert (values ** np.float32([2, 3])).tolist() == [1, 8]
    assert (np.float64(1.5) < values).tolist() == [False, True]
    for combine in (operator.lt, operator.pow, operator.floordiv, operator.and_):
        with pytest.raises(TypeError):
            combine(values, "text")


@pytest.mark.parametrize("name", "activations arithmetic comparisons conditionals division functions logic".split())
def test_references_and_decompositions(name, monkeypatch):
    build_program = execution.build_program

    def without_expressions(op, inputs, attributes, outputs, destination=None):
        declined = op.expression is not None and destination is None
        return None if declined else build_program(op, inputs, attributes, outputs, destination)

    monkeypatch.setattr(execution, "build_program", without_expressions)
    for op in REGISTRY.values():
        monkeypatch.setattr(op, "plans", {})
    for row in family(name):
        compare_values(row, row.dtypes[0], "plain")
        if differentiable(row):
            compare_gradients(row, row.dtypes[0], "plain", 1)
