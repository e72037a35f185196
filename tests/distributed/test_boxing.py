"""Conversions between distributions, views of pieces, and writes through them."""

import itertools
import random

import numpy as np
import pytest

import braidflow as flow
from braidflow.core import world
from braidflow.sbp import broadcast, partial_sum, split
from tests.distributed.ranks import run_ranks

KINDS = [split(0), split(1), broadcast, partial_sum]


def layouts(*meshes):
    for ranks in meshes:
        place = flow.placement("cpu", ranks)
        yield from ((place, sbp) for sbp in itertools.product(KINDS, repeat=len(place.shape)))


def piece(array, place, sbp):
    """This rank's, by NumPy alone. Partial sums get addends that differ from rank to rank."""
    found = np.argwhere(place.ranks == world.rank())
    if not len(found):
        return array.ravel()[:0]
    for each, count, index in zip(sbp, place.shape, found[0]):
        if each is partial_sum:
            array = np.full_like(array, index) if index else array - sum(range(count))
        elif each is not broadcast:
            array = np.array_split(array, count, each.dim)[index]
    return array


def scattered(array, place, sbp):
    return flow.tensor(piece(array, place, sbp)).to_global(place, sbp)


def convert_every_pair(sources, targets, shape):
    array = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    for old in layouts(*sources):
        source = scattered(array, *old)
        for place, sbp in layouts(*targets):
            result = source.to_global(place, sbp)
            assert (result.placement, result.sbp, result.shape) == (place, sbp, shape)
            np.testing.assert_array_equal(result.numpy(), array, err_msg=f"{old} to {place}, {sbp}")
            if partial_sum not in sbp:
                np.testing.assert_array_equal(result.to_local().numpy(), piece(array, place, sbp))


@pytest.mark.parametrize("shape", [(5, 7), (3, 1)])
def test_every_pair_of_layouts_on_a_square_mesh(shape):
    run_ranks(4, convert_every_pair, [[[0, 1], [2, 3]]], [[[0, 1], [2, 3]]], shape)


def test_between_placements():
    meshes = [[0, 1], [2, 3], [3, 1, 0], [2], [[3, 1], [0, 2]]]
    run_ranks(4, convert_every_pair, meshes, meshes, (5, 3))


def differentiate_conversions():
    array, weights = np.arange(15.0).reshape(5, 3), np.arange(15.0).reshape(5, 3) ** 2
    for old, new in itertools.product(layouts([0, 1], [[0, 1], [2, 3]]), layouts([2, 3], [[0, 1], [2, 3]])):
        leaf = scattered(array, *old).requires_grad_()
        (leaf.to_global(*new) * scattered(weights, *new)).sum().backward()
        assert (leaf.grad.placement, leaf.grad.sbp) == old
        np.testing.assert_array_equal(leaf.grad.numpy(), weights)


def test_gradients_come_back_in_the_distribution_of_the_leaf():
    run_ranks(4, differentiate_conversions)


def join_uneven_pieces():
    rank, everyone = world.rank(), flow.placement.all("cpu")
    local = flow.full((rank * rank, 2), float(rank), requires_grad=True)
    joined = local.to_global(everyone, split(0))
    assert joined[:, 0].tolist() == [1, 2, 2, 2, 2] and len(joined.to_local()) == [2, 2, 1][rank]
    (joined * flow.arange(5, device=joined.device).unsqueeze(1)).sum().backward()
    assert local.grad[:, 0].tolist() == [[], [0], [1, 2, 3, 4]][rank]
    assert flow.tensor([rank + 5]).to_global(everyone, broadcast).to_local().tolist() == [5]
    assert flow.tensor([rank + 5]).to_global(everyone, partial_sum).tolist() == [18]
    with pytest.raises(RuntimeError, match=r"rank 1 has float32\[1, 2\], rank 2 has float32\[4, 2\]"):
        local.to_global(everyone, split(1))
    with pytest.raises(RuntimeError, match="local and global tensors cannot be mixed"):
        joined + flow.ones(2)


def test_local_tensors_become_global():
    run_ranks(3, join_uneven_pieces)


def random_view(choose, shape):
    options = ["x.reshape(-1)", f"x.unsqueeze({choose.randint(0, len(shape))})", "x.squeeze()", "x * 2"]
    if shape:
        dim = choose.randrange(len(shape))
        start = choose.randrange(shape[dim])
        options += [f"x.permute({choose.sample(range(len(shape)), len(shape))})", f"x.select({dim}, {start})"]
        options += [f"x[{':, ' * dim}{start}::2]", f"x.flatten({dim})", f"x.flatten(0, {dim})"]
        options += [f"x.unflatten({dim}, (2, -1))"] * 2 * (shape[dim] % 2 == 0)
    if len(shape) > 1:
        options.append("x.diagonal(0, -1, 0)")
    return choose.choice(options)


def follow_random_programs(is_compiled):
    choices = list(layouts([[0, 1], [2, 3]], [1, 3, 0]))
    for seed in range(30 if is_compiled else 120):
        choose = random.Random(seed)
        array = np.random.default_rng(seed).integers(-9, 9, choose.choice([(4, 6, 2), (5, 4, 3), (8, 1, 4)])) * 1.0
        place, sbp = choose.choice(choices)
        lines, tensors = [], [flow.tensor(array) * 1]
        for _ in range(8):
            at = choose.randrange(len(tensors))
            changes = ["x.mul_(-2)", "x.add_(1)", "x.abs_()", "x.copy_(x.sum())", "x.fill_(3)"]
            lines.append((choose.choice([random_view(choose, tensors[at].shape)] * 9 + changes), at))
            tensors.append(eval(lines[-1][0], {"x": tensors[at]}))

        def run(first, lines=lines):
            made = [first * 1]
            for source, at in lines:
                made.append(eval(source, {"x": made[at]}))
            return made

        outcomes = []
        for leaf in (flow.tensor(array), scattered(array, place, sbp)):
            results = (flow.compile(run, fullgraph=True) if is_compiled else run)(leaf.requires_grad_())
            sum((each * each).sum() for each in results).backward()
            outcomes.append([each.tolist() for each in (*results, leaf.grad)])
        assert outcomes[0] == outcomes[1], (seed, sbp, lines)


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_views_and_writes_follow_one_process(is_compiled):
    run_ranks(4, follow_random_programs, is_compiled)


def use_a_row_of_a_large_table():
    table = flow.ones(4001, 256, placement=flow.placement.all("cpu"), sbp=split(0))
    flow.memory.reset_peak()
    table[2000:2003].mul_(3)
    assert table[1999:2004, 5].tolist() == [1, 3, 3, 3, 1]
    assert flow.memory.peak() < 0.51 * table.nbytes


def test_a_few_rows_need_no_copy_of_the_whole():
    run_ranks(2, use_a_row_of_a_large_table)
