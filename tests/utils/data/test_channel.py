"""What arrives at the other end of a channel."""

import os

import numpy as np
import pytest

import braidflow as flow
from braidflow.tensor import layouts
from braidflow.utils.data import channel


def carried(message):
    first, second = channel.pair()
    with first, second:
        channel.send(first, message)
        return channel.receive(second)


def test_tensors_keep_their_values_dtypes_and_dense_strides():
    matrix, private = flow.rand(6, 5), flow.rand(2, 3, 4, 5)
    layouts.rearrange(private, (0, 2, 3, 1))
    dense = [matrix, matrix.t(), matrix[2:4], matrix[1, 1], matrix[:0], matrix.bfloat16(), matrix > 0.5, private]
    dense += [flow.rand(2, 3, 4, 5).to(memory_format=flow.channels_last), flow.ones(2, requires_grad=True)]
    sent = [*dense, matrix[:, 1], matrix[0].expand(3, 5)]
    expected = [(each.tolist(), each.shape, each.dtype, each.requires_grad) for each in sent]
    received = carried(sent)
    assert [(each.tolist(), each.shape, each.dtype, each.requires_grad) for each in received] == expected
    assert [each.stride() for each in received[: len(dense)]] == [each.stride() for each in dense]
    assert not any(each._storage.shared for each in received)


def test_a_large_message_needs_no_reader_and_holds_no_file():
    large, before = flow.rand(1 << 21), len(os.listdir("/proc/self/fd"))
    first, again, array = carried([large, large, np.arange(1 << 18)])
    assert first is again and np.array_equal(first.numpy(), large.numpy())
    assert array.flags.writeable and np.array_equal(array, np.arange(1 << 18))
    assert len(os.listdir("/proc/self/fd")) <= before


def test_a_python_that_is_built_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert carried(flow.arange(3)).tolist() == [0, 1, 2]


def test_a_closed_channel():
    first, second = channel.pair()
    first.close()
    with second:
        with pytest.raises(channel.Closed):
            channel.receive(second)
        with pytest.raises(channel.Closed):
            channel.send(second, 1)
