"""Collation against PyTorch's."""

import collections
import types

import numpy as np
import pytest
import torch

import braidflow as flow
from tests.support import assert_matches

Point = collections.namedtuple("Point", "x y")

SAMPLES = [
    lambda library, index: library.full((2, 3), index / 2),
    lambda library, index: (index, index / 2, index > 0, str(index), b"x"),
    lambda library, index: [np.float32(index), np.float64(index), np.uint8(index), np.bool_(index)],
    lambda library, index: np.full((3, 2), index, np.int16).T,
    lambda library, index: np.ones(2, np.float64 if index else np.float32),
    lambda library, index: np.array(index),
    lambda library, index: np.zeros((0, 2)),
    lambda library, index: {"point": Point(index, [np.ones(2)]), "range": range(index, index + 2)},
    lambda library, index: collections.defaultdict(list, a=index),
    lambda library, index: collections.OrderedDict(b=index, a=1),
]


@pytest.mark.parametrize("sample", SAMPLES)
def test_collate_and_convert(sample):
    for call in (
        lambda library: library.utils.data.default_collate([sample(library, index) for index in range(3)]),
        lambda library: library.utils.data.default_convert(sample(library, 1)),
    ):
        ours, theirs = call(flow), call(torch)
        assert type(ours).__name__ == type(theirs).__name__
        assert_matches(ours, theirs)


def test_a_read_only_mapping_keeps_its_class():
    batch = flow.utils.data.default_collate([types.MappingProxyType({"a": 1})] * 2)
    assert type(batch) is types.MappingProxyType and batch["a"].tolist() == [1, 1]


def test_flipped_arrays_collate():
    assert flow.utils.data.default_collate([np.arange(3)[::-1]] * 2).tolist() == [[2, 1, 0]] * 2


@pytest.mark.parametrize(
    ("error", "batch"),
    [
        (TypeError, [None, None]),
        (TypeError, [np.array(["a"])]),
        (RuntimeError, [[1], [1, 2]]),
        (RuntimeError, [np.ones(1), np.ones(2)]),
        (KeyError, [{"a": 1}, {"b": 1}]),
    ],
)
def test_bad_batches(error, batch):
    for library in (flow, torch):
        with pytest.raises(error):
            library.utils.data.default_collate(batch)
