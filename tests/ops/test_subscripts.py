"""Random index expressions against PyTorch, read and written, with gradients."""

import contextlib
import random

import numpy as np
import pytest
import torch

import braidflow as flow
from braidflow.tensor import layouts
from tests.support import assert_matches

# PyTorch warns about byte masks and about lists that stand for tuples.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class AsTensor:
    def __init__(self, array):
        self.array = array

    def __repr__(self):
        return f"tensor({self.array!r})"


def random_key(chance, shape):
    numbers = np.random.default_rng(chance.randrange(2**32))
    key, dim, length = [], 0, chance.choice([1, 2, 3, 18])
    while dim < len(shape) and chance.random() < 0.9:
        size = shape[dim]
        kind = chance.choice(["integer", "slice", "slice", "new", "ellipsis", "array", "array", "mask", "flag"])
        wrap = chance.choice([AsTensor, AsTensor, np.asarray, np.ndarray.tolist])
        if kind == "integer":
            key.append(
                chance.choice([int, np.int64, lambda value: AsTensor(np.asarray(value))])(chance.randint(-size, size))
            )
        elif kind == "slice":
            start, stop = (chance.choice([None, chance.randint(-size - 1, size + 1)]) for _ in range(2))
            key.append(slice(start, stop, chance.choice([None, 1, 2, 7])))
        elif kind == "array":
            key.append(wrap(numbers.integers(-size, size, chance.choice([(length,), (length,), (2, 1), (1,)]))))
        elif kind == "mask":
            covered = shape[dim : dim + chance.randint(1, 2)]
            # Beside an ellipsis, PyTorch miscounts the dimensions of a mask that is not a tensor.
            key.append((wrap if len(covered) == 1 else AsTensor)(numbers.random(covered) < 0.6))
            dim += len(covered) - 1
        elif kind == "ellipsis" and not any(each is ... for each in key):
            key.append(...)
            dim = chance.randint(dim, len(shape)) - 1
        else:
            key.append(True if kind == "flag" else None)
            dim -= 1
        dim += 1
    return key


def key_for(library, key):
    return tuple(library.tensor(each.array) if isinstance(each, AsTensor) else each for each in key)


def cases(seed, count=60):
    chance = random.Random(seed)
    for _ in range(count):
        shape = tuple(chance.choice([1, 2, 3, 5, 17]) for _ in range(chance.randint(1, 4)))
        orders = [chance.sample(range(len(shape)), len(shape)) if chance.random() < 0.3 else None for _ in range(2)]
        yield shape, random_key(chance, shape), orders


def source(library, shape, orders):
    logical, physical = orders
    tensor = library.tensor(np.arange(np.prod(shape), dtype=np.float32).reshape(shape))
    if logical is not None:
        tensor = tensor.permute(logical).contiguous().permute(np.argsort(logical).tolist()).detach()
    if physical is not None and library is flow:
        layouts.rearrange(tensor, physical)
    return tensor.requires_grad_()


def numbered(library, shape):
    return library.arange(float(np.prod(shape))).view(tuple(shape)) % 7 + 1


def read(library, shape, key, orders):
    tensor = source(library, shape, orders)
    result = tensor[key_for(library, key)]
    result.backward(numbered(library, result.shape))
    return result, result._base is tensor, tensor.grad


def write(library, shape, key, orders):
    tensor, key = source(library, shape, orders), key_for(library, key)
    # Equal places get equal values, since PyTorch leaves open which write wins.
    value = (tensor.detach()[key] * -2).requires_grad_()
    recorded, plain, filled = tensor.clone(), tensor.detach().clone(), tensor.detach().clone()
    recorded[key], plain[key], filled[key] = value, value.detach(), 0.5
    recorded.backward(numbered(library, shape))
    return recorded, plain, filled, tensor.grad, value.grad


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("action", [read, write])
def test_random_keys(action, seed):
    valid = 0
    for case in cases(seed):
        print(case)
        try:
            theirs = action(torch, *case)
        except IndexError:
            with pytest.raises(IndexError):
                flow.zeros(case[0])[key_for(flow, case[1])].tolist()
            continue
        assert_matches(action(flow, *case), theirs, strides=True)
        valid += 1
    assert valid > 30


@pytest.mark.parametrize("key", [[[0, 1], [1, 2]], [slice(1), 0], [None, ...], [[0]] * 32, (..., 0, ...), range(2)])
def test_lists_that_stand_for_tuples(key):
    assert_matches(numbered(flow, (3, 4))[key], numbered(torch, (3, 4))[key])


def test_a_tensor_may_index_and_fill_itself():
    order = flow.tensor([2, 0, 1])
    order[order] = order * 1000
    rows = flow.arange(4)
    rows[[1, 2, 3]] = rows[:3]
    assert (order.tolist(), rows.tolist()) == ([0, 1000, 2000], [0, 0, 1, 2])


def test_a_write_counts_as_a_change_of_a_saved_tensor():
    factor = flow.ones(3)
    product = flow.ones(3, requires_grad=True) * factor
    factor[[0]] = 2
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        product.sum().backward()


@pytest.mark.parametrize("key", [0, [0], flow.tensor([True, False])])
@pytest.mark.parametrize("recording", [True, False])
def test_a_leaf_can_be_written_only_without_grad_mode(key, recording):
    leaf = flow.zeros(2, requires_grad=True)
    refusal = pytest.raises(RuntimeError, match="leaf Variable") if recording else contextlib.nullcontext()
    with flow.set_grad_enabled(recording), refusal:
        leaf[key] = 1
    assert leaf.tolist() == [0 if recording else 1, 0]


def test_membership():
    tensor = flow.arange(6).view(2, 3)
    assert (4 in tensor, 4.5 in tensor, flow.tensor(5) in tensor) == (True, False, True)
    with pytest.raises(RuntimeError, match="Tensor or a number"):
        assert "4" in tensor


@pytest.mark.parametrize("sizes", [np.array([1, 3]), flow.tensor([1, 3])])
def test_an_array_of_sizes_splits_like_a_list(sizes):
    assert [each.tolist() for each in flow.arange(4).split(sizes)] == [[0], [1, 2, 3]]
