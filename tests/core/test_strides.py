"""The stride rules against PyTorch, on seeded random layouts."""

import random

import torch

from braidflow.core import strides


def random_tensor(choose, shape):
    """Permuted, and in some dimensions spaced out or expanded."""
    order = choose.sample(range(len(shape)), len(shape))
    steps, step = [0] * len(shape), 1
    for dim in order:
        step *= choose.choice([1, 1, 1, 2])
        steps[dim] = step * (choose.random() > 0.1)
        step *= shape[dim]
    return torch.empty(step).as_strided(shape, steps)


def cases(count=500):
    choose = random.Random(0)
    for _ in range(count):
        shape = tuple(choose.choice([1, 2, 3, 4]) for _ in range(choose.randint(1, 4)))
        yield choose, shape, random_tensor(choose, shape)


def test_views():
    for choose, shape, tensor in cases():
        cut = choose.randint(0, len(shape))
        sizes = [torch.Size(part).numel() for part in (shape[:cut], shape[cut:])]
        size = choose.choice([tuple(sizes), (*shape[:cut], sizes[1]), tuple(reversed(shape))])
        ours = strides.for_view(shape, tensor.stride(), size)
        try:
            theirs = tensor.view(size).stride()
        except RuntimeError:
            assert ours is None, (shape, tensor.stride(), size)
        else:
            assert strides.equivalent(size, ours, theirs), (shape, tensor.stride(), size)


def test_elementwise_results():
    for choose, shape, first in cases():
        second = random_tensor(choose, tuple(choose.choice([1, size, size]) for size in shape)[choose.randint(0, 1) :])
        operands = [(tuple(each.shape), each.stride()) for each in (first, second)]
        assert strides.equivalent(shape, strides.for_elementwise(shape, operands), (first + second).stride()), operands


def test_density_and_span():
    for _, shape, tensor in cases():
        places = torch.arange(tensor.untyped_storage().nbytes() // 4).as_strided(shape, tensor.stride()).flatten()
        assert strides.span(shape, tensor.stride()) == places.max() + 1
        assert strides.is_dense(shape, tensor.stride()) == (sorted(places.tolist()) == list(range(len(places))))
