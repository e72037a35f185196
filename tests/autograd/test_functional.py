import pytest
import torch

import braidflow as flow
from tests.scenarios import both, leaf, values
from tests.support import assert_matches


def pair(x, y):
    return x * x * y.sum(), y.sqrt()


def scalar(x, y):
    return (x * x * y.sum() / x.sum()).sum()


def inputs(m, seed=0):
    return leaf(m, 2, 3, seed=seed), values(m, 2, seed=seed + 1)


CALLS = {
    "jacobian": lambda m: (pair, inputs(m)),
    "hessian": lambda m: (scalar, inputs(m)),
    "vjp": lambda m: (pair, inputs(m), inputs(m, 2)),
    "jvp": lambda m: (pair, inputs(m), inputs(m, 2)),
    "vhp": lambda m: (scalar, inputs(m), inputs(m, 2)),
    "hvp": lambda m: (scalar, inputs(m), inputs(m, 2)),
}


def flat(result):
    return [each for part in result for each in flat(part)] if isinstance(result, tuple) else [result]


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("create_graph", [False, True])
def test_tuples(name, create_graph):
    def scenario(m):
        arguments = CALLS[name](m)
        result = getattr(m.autograd.functional, name)(*arguments, create_graph=create_graph)
        total = sum((each * each).sum() for each in flat(result))
        return result, total.requires_grad and m.autograd.grad(total, arguments[1][0])

    assert_matches(scenario(flow), scenario(torch))


@pytest.mark.parametrize("name", CALLS)
def test_single_tensors_without_grad_mode(name):
    def scenario(m):
        with m.no_grad():
            return getattr(m.autograd.functional, name)(lambda x: x * x * x, values(m, 1))

    assert_matches(scenario(flow), scenario(torch))


@both
def test_errors(m):
    functional = m.autograd.functional
    with pytest.raises(RuntimeError, match="independent"):
        functional.jacobian(pair, inputs(m), strict=True)
    with pytest.raises(RuntimeError, match="single"):
        functional.hessian(lambda x: x * x, values(m, 2))
    with pytest.raises(RuntimeError):
        functional.vjp(lambda x: x * x, values(m, 2))
    with pytest.raises(RuntimeError):
        functional.vjp(lambda x: x * x, values(m, 2), values(m, 3))
    with pytest.raises(TypeError):
        functional.jacobian(lambda x: 1.0, values(m, 2))
