import copy
import pickle

import pytest
import torch

import braidflow as flow
from tests.ops.exchange_support import DTYPE_NAMES, assert_undisturbed, counting, privately_ordered
from tests.support import assert_matches


class Image(flow.Tensor):
    pass


@pytest.fixture(params=[copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))], ids=["deepcopy", "pickle"])
def duplicate(request):
    return request.param


@pytest.mark.parametrize("name", DTYPE_NAMES)
def test_every_dtype_and_odd_shapes(duplicate, name):
    for shape in [(), (0, 2), (2, 3)]:
        assert_matches(
            duplicate(flow.ones(shape, dtype=getattr(flow, name))), torch.ones(shape, dtype=getattr(torch, name))
        )


def test_views_of_a_private_layout_share_one_new_storage(duplicate):
    tensor, expected = privately_ordered(), counting(torch, 2, 3, 4, 5)
    whole, part = duplicate([tensor, tensor.select(1, 2).transpose(0, 1)])
    assert_undisturbed(tensor)
    part.zero_()
    assert tensor.tolist() == expected.tolist()
    expected.select(1, 2).zero_()
    assert_matches([whole, part], [expected, expected.select(1, 2).transpose(0, 1)], strides=True)


def test_class_attributes_and_device_are_kept(duplicate):
    image = Image([1, 2]).requires_grad_()
    image.label, image.itself = ["cat"], image
    result, parameter, meta = duplicate([image, flow.nn.Parameter(flow.ones(1)), flow.ones(2, 3, device="meta").t()])
    assert type(result) is Image and result.requires_grad and result.itself is result
    assert result.label == ["cat"] and result.label is not image.label
    assert type(parameter) is flow.nn.Parameter and parameter.requires_grad
    assert meta.is_meta and meta.stride() == (1, 3)


def test_deepcopy_takes_the_gradient_and_refuses_a_history():
    leaf = flow.ones(2, requires_grad=True)
    (leaf * 3).sum().backward()
    result = copy.deepcopy(leaf)
    (result * 1).sum().backward()
    assert (leaf.grad.tolist(), result.grad.tolist()) == ([3, 3], [4, 4])
    with pytest.raises(RuntimeError, match="leaves"):
        copy.deepcopy(leaf * 2)


def test_a_shallow_copy_shares_memory():
    tensor = privately_ordered()
    copy.copy(tensor).zero_()
    assert not tensor.numpy().any()
