"""Seeded programs of views, in-place ops and gradients, run in step on both libraries."""

import random

import numpy as np
import pytest
import torch

import braidflow as flow
from braidflow.tensor import layouts
from tests.support import assert_matches


def random_view(choose, shape):
    """Source text that takes a view of `x`."""
    options = ["x.view(-1)", f"x.unsqueeze({choose.randint(0, len(shape))})", "x.squeeze()", "x.view(x.shape)"]
    if len(shape) < 4:
        options.append("x.expand(2, *x.shape)")
    if shape:
        dim = choose.randrange(len(shape))
        start = choose.randrange(shape[dim])
        options += 2 * [
            f"x.permute({choose.sample(range(len(shape)), len(shape))})",
            f"x.select({dim}, {start})",
            f"x.narrow({dim}, {start}, {choose.randint(1, shape[dim] - start)})",
            f"x[{':, ' * dim}{start}::2]",
            f"x.flatten({dim})",
        ]
        options.append(f"x.unfold({dim}, {start + 1}, {start + 1})")
    if len(shape) > 1:
        options.append("x.diagonal(0, -1, 0)")
    return choose.choice(options)


CHANGES = ["x.mul_(1.5)", "x.add_(y.sum())", "x.mul_(y.mean())", "x.copy_(y.mean())", "x.zero_()", "x.sin_()"]
PAIRED_CHANGES = ["x.add_(y * 1)", "x.copy_(y * 2)", "x.mul_(y.clone())", "x.masked_fill_(y > 0.1, 0.5)"]
RESULTS = ["x * 2", "x.clone()", "x.contiguous()", "x + y.sum()", "x.detach().clone()"]


def overlaps_itself(tensor):
    return any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride()))


def next_step(choose, tensors):
    """The source text, and the positions of `x` and `y`."""
    first, second = choose.randrange(len(tensors)), choose.randrange(len(tensors))
    x, kind = tensors[first], choose.random()
    if kind < 0.5 or overlaps_itself(x):
        return random_view(choose, tuple(x.shape)), first, second
    if kind < 0.6:
        return choose.choice(RESULTS), first, second
    alike = [index for index, each in enumerate(tensors) if each.shape == x.shape]
    if kind < 0.75:
        return choose.choice(PAIRED_CHANGES), first, choose.choice(alike)
    return choose.choice(CHANGES), first, second


def start(m, seed, private):
    """Two leaves, and the tensors to work on: their copies, and one without history."""
    generator = np.random.default_rng(seed)
    data = [m.tensor(generator.uniform(-1, 1, (2, 3, 4))) for _ in range(3)]
    leaves = [each.requires_grad_() for each in data[:2]]
    tensors = [each.clone() for each in data]
    for each in (*leaves, *tensors) if private else ():
        layouts.rearrange(each, [(0, 2, 1), (2, 1, 0), (1, 2, 0)][generator.integers(3)])
        assert each._layout.private
    return leaves, tensors


def gradients(m, leaves, tensors, seed):
    generator = np.random.default_rng(seed)
    tensors = [*tensors, leaves[0] * leaves[1]]
    loss = sum((each * each * m.tensor(generator.uniform(-1, 1, tuple(each.shape)))).sum() for each in tensors)
    first = m.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
    second = m.autograd.grad(sum((each * each).sum() for each in first), leaves, None, True, materialize_grads=True)
    loss.backward()
    return first, second, [each.grad for each in leaves]


@pytest.mark.parametrize("private", [False, True], ids=["plain", "private"])
@pytest.mark.parametrize("seed", range(30))
def test_random_program(seed, private):
    choose = random.Random(seed)
    (our_leaves, ours), (their_leaves, theirs) = start(flow, seed, private), start(torch, seed, False)
    for _ in range(16):
        source, first, second = next_step(choose, theirs)
        print(f"t{len(theirs)} = {source}  # x = t{first}, y = t{second}")
        # Until its grad_fn is read, PyTorch mistakes a view for a leaf if its base has gained a history since.
        assert (theirs[first].grad_fn is not None) == theirs[first].requires_grad
        try:
            theirs.append(eval(source, {"x": theirs[first], "y": theirs[second]}))
        except RuntimeError:
            with pytest.raises(RuntimeError):
                eval(source, {"x": ours[first], "y": ours[second]})
            continue
        ours.append(eval(source, {"x": ours[first], "y": ours[second]}))
        if private and choose.random() < 0.05:
            layouts.restore(ours[first])
    assert_matches(ours, theirs, strides=True)
    for one, other in zip(ours, theirs):
        assert (one.storage_offset(), one.requires_grad) == (other.storage_offset(), other.requires_grad)
        assert (one._version, one.is_contiguous()) == (other._version, other.is_contiguous())
    assert_matches(gradients(flow, our_leaves, ours, seed), gradients(torch, their_leaves, theirs, seed))
