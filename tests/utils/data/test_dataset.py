"""Datasets against PyTorch's."""

import pytest
import torch

import braidflow as flow
from tests.support import assert_matches


def stream(data, items):
    class Stream(data.IterableDataset[int]):
        def __iter__(self):
            return iter(items)

        def __len__(self):
            return len(items)

    return Stream()


@pytest.mark.parametrize(
    "make",
    [
        lambda data, tensor: data.TensorDataset(tensor([[1.0, 2], [3, 4]]), tensor([5, 6])),
        lambda data, tensor: data.StackDataset([1, 2], data.Subset("abc", [2, 0])),
        lambda data, tensor: data.StackDataset(x=[1, 2], y="ab"),
        lambda data, tensor: data.ConcatDataset([[], [1, 2], [], [3], []]),
        lambda data, tensor: data.Subset(range(10), [7, 1]) + data.Subset(range(5), tensor([4, -2])),
    ],
)
def test_indexing(make):
    ours, theirs = (make(library.utils.data, library.tensor) for library in (flow, torch))
    assert len(ours) == len(theirs)
    assert_matches([ours[-1], *ours], [theirs[-1], *theirs])
    if hasattr(theirs, "__getitems__"):
        assert_matches(ours.__getitems__([1, 0]), theirs.__getitems__([1, 0]))


def test_chain():
    data = flow.utils.data
    chained = stream(data, [1, 2]) + stream(data, []) + stream(data, [3])
    assert (list(chained), list(chained), len(chained)) == ([1, 2, 3], [1, 2, 3], 3)


def test_a_subclass_of_subset_is_not_bypassed():
    class Doubled(flow.utils.data.Subset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)

    assert next(iter(flow.utils.data.DataLoader(Doubled(range(9), [4, 3]), 2))).tolist() == [8, 6]


@pytest.mark.parametrize("lengths", [[3, 0, 8], [0.3, 0.3, 0.4], [0.1] * 10, [1]])
def test_random_split(lengths):
    def split(seed):
        parts = flow.utils.data.random_split(range(11), lengths, flow.Generator().manual_seed(seed))
        return [list(part) for part in parts]

    assert list(map(len, split(0))) == list(map(len, torch.utils.data.random_split(range(11), lengths)))
    assert sorted(sum(split(0), [])) == list(range(11))
    assert split(0) == split(0) != split(1)


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (AssertionError, lambda data, tensor: data.TensorDataset(tensor([1]), tensor([1, 2]))),
        (ValueError, lambda data, tensor: data.StackDataset([1], [1, 2])),
        (ValueError, lambda data, tensor: data.StackDataset([1], y=[1])),
        (AssertionError, lambda data, tensor: data.ConcatDataset([])),
        (AssertionError, lambda data, tensor: data.ConcatDataset([stream(data, [1])])),
        (ValueError, lambda data, tensor: data.ConcatDataset([[1]])[-2]),
        (AssertionError, lambda data, tensor: list(data.ChainDataset([[1]]))),
        (ValueError, lambda data, tensor: data.random_split(range(5), [2, 2])),
        (ValueError, lambda data, tensor: data.random_split(range(5), [1.5, -0.5])),
        (NotImplementedError, lambda data, tensor: data.Dataset()[0]),
    ],
)
def test_bad_arguments(error, call):
    for library in (flow, torch):
        with pytest.raises(error):
            call(library.utils.data, library.tensor)
