"""The samplers' orders, lengths and seeds."""

import collections

import pytest
import torch

import braidflow as flow
from braidflow.utils import data


@pytest.mark.parametrize(
    "make",
    [
        lambda generator: data.RandomSampler(range(30), generator=generator),
        lambda generator: data.RandomSampler(range(5), True, 30, generator),
        lambda generator: data.SubsetRandomSampler(range(10, 40), generator),
        lambda generator: data.WeightedRandomSampler([1, 2, 3], 30, generator=generator),
    ],
)
def test_orders_differ_by_epoch_and_repeat_by_seed(make):
    def epochs(own_seed, global_seed):
        flow.manual_seed(global_seed)
        sampler = make(None if own_seed is None else flow.Generator().manual_seed(own_seed))
        assert len(sampler) == 30
        return list(sampler), list(sampler)

    first, second = epochs(None, 0)
    assert first != second and len(first) == 30 and {type(index) for index in first} == {int}
    assert epochs(None, 0) == (first, second) != epochs(None, 1)
    assert epochs(5, 0) == epochs(5, 1) != epochs(6, 0)


def test_without_replacement_nothing_repeats_early():
    order = list(data.RandomSampler(range(10), num_samples=25))
    assert sorted(order[:10]) == sorted(order[10:20]) == list(range(10)) and len(set(order[20:])) == 5
    assert sorted(data.SubsetRandomSampler([9, 4, 7])) == [4, 7, 9]
    assert sorted(data.WeightedRandomSampler([5, 0, 1, 1], 3, replacement=False)) == [0, 2, 3]


def test_draws_follow_the_weights():
    flow.manual_seed(0)
    counts = collections.Counter(data.WeightedRandomSampler(flow.tensor([1.0, 0, 3]), 4000))
    assert counts[1] == 0 and counts[2] == pytest.approx(3000, abs=120)


def test_a_huge_number_of_samples_is_drawn_lazily():
    assert next(iter(data.RandomSampler(range(3), True, 10**100))) in range(3)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("size", [0, 2, 6, 7])
def test_batches(size, drop_last):
    ours, theirs = (
        each.BatchSampler(each.SequentialSampler(range(size)), 3, drop_last) for each in (data, torch.utils.data)
    )
    assert (list(ours), len(ours)) == (list(theirs), len(theirs))


@pytest.mark.parametrize(
    ("error", "name", "arguments"),
    [
        (ValueError, "RandomSampler", ([],)),
        (TypeError, "RandomSampler", ([1], 1)),
        (ValueError, "WeightedRandomSampler", ([[1.0]], 1)),
        (ValueError, "WeightedRandomSampler", ([1.0], 0)),
        (ValueError, "BatchSampler", ([1], True, False)),
        (ValueError, "BatchSampler", ([1], 2, None)),
    ],
)
def test_bad_arguments(error, name, arguments):
    for module in (data, torch.utils.data):
        with pytest.raises(error):
            getattr(module, name)(*arguments)


def test_drawing_from_nothing_raises():
    with pytest.raises(ValueError, match="empty"):
        list(data.RandomSampler([], num_samples=3))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("length", [0, 1, 3, 8, 10])
def test_distributed_shares_are_pytorchs(length, drop_last):
    for rank in range(4):
        ours, theirs = (
            each.DistributedSampler(range(length), 4, rank, False, 0, drop_last) for each in (data, torch.utils.data)
        )
        assert (list(ours), len(ours)) == (list(theirs), len(theirs))


def test_distributed_shares_cover_the_dataset_and_change_with_the_epoch():
    samplers = [data.distributed.DistributedSampler(range(30), 3, rank) for rank in range(3)]
    first = [list(each) for each in samplers]
    assert sorted(sum(first, [])) == list(range(30)) and list(samplers[0]) == first[0]
    samplers[0].set_epoch(1)
    assert list(samplers[0]) != first[0] and len(data.DistributedSampler(range(30))) == 30
    with pytest.raises(ValueError, match="Invalid rank 3"):
        data.DistributedSampler(range(30), 3, 3)
