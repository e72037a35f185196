import itertools
import weakref

import pytest
import torch

import braidflow as flow
from braidflow.core.meta import Layout, TensorMeta, number_meta, result_type

NAMES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


def test_records_are_interned_but_not_kept():
    layout = Layout(TensorMeta((7, 1009), flow.int16))
    assert layout is Layout(TensorMeta([7, 1009], flow.int16), (1009, 1), (1009, 1))
    assert layout is not Layout(layout.meta, (1009, 1), (1, 7))
    reference = weakref.ref(layout.meta)
    del layout
    assert reference() is None


@pytest.mark.parametrize("shape", [(-1,), (2**64,), (2**40, 2**40), (0, 2**40, 2**40), (1,) * 100])
def test_impossible_shapes(shape):
    with pytest.raises(RuntimeError):
        TensorMeta(shape, flow.float32)


def test_promotion_and_casting_follow_pytorch():
    operands = [(number_meta(number), number) for number in (True, 1, 1.0)]
    for name, shape in itertools.product(NAMES, [(), (2,)]):
        operands.append((TensorMeta(shape, getattr(flow, name)), torch.empty(shape, dtype=getattr(torch, name))))
    for ours, theirs in (zip(*pair) for pair in itertools.product(operands, repeat=2)):
        assert f"torch.{result_type(*ours).name}" == str(torch.result_type(*theirs)), ours
    for pair in itertools.product(NAMES, repeat=2):
        ours, theirs = (m.can_cast(*(getattr(m, name) for name in pair)) for m in (flow, torch))
        assert ours == theirs, pair
