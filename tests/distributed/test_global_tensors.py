"""Placements, signatures and arguments. A world that is only imagined needs no ranks."""

import copy
import itertools
import pickle

import numpy as np
import pytest

import braidflow as flow
from braidflow.core import world
from braidflow.sbp import broadcast, partial_sum, split
from braidflow.sharding.bounds import box
from tests.support import run_program

B, P, S = broadcast, partial_sum, split


@pytest.fixture
def make():
    with world.imagined(4):
        yield lambda shape, sbp: flow.empty(shape, placement=flow.placement.all("cpu"), sbp=sbp)


@pytest.mark.parametrize(
    ("left", "right", "result"), [(S(0), B, S(0)), (B, S(1), S(1)), (S(1), S(0), P), (P, B, P), (B, P, P), (B, B, B)]
)
def test_products_that_need_no_communication(make, left, right, result):
    assert (make((4, 5), left) @ make((5, 8), right)).sbp == (result,)


def test_a_partial_sum_passes_only_through_linear_arguments(make):
    partial, whole = make((4, 4), P), make((4, 4), B)
    assert [each.sbp for each in (partial + partial, partial * whole, partial / 2, partial.sum(0))] == [(P,)] * 4
    assert [each.sbp for each in (partial + whole, partial + 1, partial.relu(), 2 / partial)] == [(B,)] * 4


def test_views_follow_the_split(make):
    x = make((8, 6, 12), S(2))
    assert x.view(8, 6, 4, 3).transpose(1, 2).sbp == (S(1),)
    assert (x[1].sbp, x[:, 1:].sbp, x.flatten(0, 1).sbp) == ((S(1),), (S(2),), (S(1),))
    assert (x[..., 1].sbp, x.view(8, 6, 3, 4).sbp, x.flatten().sbp) == ((P,),) * 3


def test_bounds_are_those_of_array_split():
    for length, count in itertools.product(range(9), range(1, 6)):
        with world.imagined(count):
            meta = flow.empty(length, placement=flow.placement.all("cpu"), sbp=S(0))._layout.meta
        pieces = [list(range(*box(meta, rank)[0])) for rank in range(count)]
        assert pieces == [each.tolist() for each in np.array_split(np.arange(length), count)]


def test_placements_and_sbps_keep_their_identity():
    for value in (flow.placement("cpu", [[0]]), S(3), B, P):
        assert pickle.loads(pickle.dumps(value)) is copy.deepcopy(value) is value


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: flow.placement("tpu", [0]), RuntimeError, "'cpu', 'cuda', 'opencl' or 'meta'"),
        (lambda: flow.placement("cpu", [0, 1]), ValueError, "no rank 1 among 1.*launch -n 2"),
        (lambda: flow.placement("cpu", [0, 0]), ValueError, "distinct"),
        (lambda: flow.placement("cpu", [[0], []]), ValueError, "equal lengths"),
        (lambda: flow.placement("cpu", []), TypeError, "list of integers"),
        (lambda: flow.placement("cpu", [0.5]), TypeError, "list of integers"),
        (lambda: S(-1), ValueError, "from 0"),
        (lambda: flow.ones(2, sbp=B), TypeError, "placement must be"),
        (lambda: flow.ones(2, placement=flow.placement.all("cpu")), TypeError, "sbp must be"),
        (lambda: flow.ones(2, placement=flow.placement.all("cpu"), sbp=[B, B]), ValueError, "one sbp for each"),
        (lambda: flow.ones(2, placement=flow.placement.all("cpu"), sbp=S(1)), ValueError, "cannot split dimension 1"),
        (lambda: flow.ones(2).to_global(flow.placement.all("cpu"), S(1)), ValueError, "cannot split dimension 1"),
        (lambda: flow.ones(2).to_global(sbp=B), ValueError, "both a placement and an sbp"),
        (lambda: flow.ones(2).sbp, RuntimeError, "this is a local tensor"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_local_and_global_tensors_do_not_mix():
    spread, local = flow.ones(2, placement=flow.placement.all("cpu"), sbp=B), flow.ones(2)
    for call in (
        lambda: spread + local,
        lambda: spread * local[0],
        lambda: spread.copy_(local),
        lambda: local.copy_(spread),
        lambda: local.add_(spread),
        lambda: local.to(spread.device),
    ):
        with pytest.raises(RuntimeError, match="to_local"):
            call()
    assert spread.tolist() == local.tolist() == [1, 1]


def test_a_piece_shares_memory_and_history():
    spread = flow.ones(3, placement=flow.placement.all("cpu"), sbp=S(0), requires_grad=True)
    (spread.to_local() * flow.arange(3)).sum().backward()
    spread.detach().to_local().add_(1)
    assert (spread.tolist(), spread.grad.tolist(), spread.grad.sbp) == ([2, 2, 2], [0, 1, 2], (S(0),))


def test_a_single_process_never_imports_mpi():
    result = run_program("""
        import sys
        x = flow.randn(4, 4, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
        print((x @ x).sum().item() != 0, flow.ones(2).to_global(x.placement, x.sbp).tolist(), "mpi4py" in sys.modules)
    """)
    assert result.stdout == "True [1.0, 1.0] False\n", result.stderr


def test_grad_sbp_chooses_the_distribution_of_the_gradient(make):
    leaf = make((4, 4), B).requires_grad_()
    source = leaf * 2
    for grad_sbp, expected in ((None, B), (S(1), S(1))):
        result = source.to_global(sbp=S(0), grad_sbp=grad_sbp)
        seen = []
        result.grad_fn.register_hook(lambda grads, _, seen=seen: seen.append(grads[0].sbp))
        result.sum().backward(retain_graph=True)
        assert seen == [(expected,)]


def test_every_rank_in_one_placement():
    assert flow.env.all_device_placement("cpu") is flow.placement.all("cpu") is flow.placement("cpu", [0])
