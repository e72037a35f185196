import numpy as np
import pytest

import braidflow as flow
from braidflow.tensor import layouts
from tests.scenarios import leaf, values

DATA = np.arange(24.0).reshape(2, 3, 4)


def private():
    tensor = flow.tensor(DATA)
    layouts.rearrange(tensor, (0, 2, 1))
    assert tensor._layout.private
    return tensor


def test_views_that_strides_can_express_cost_no_restore():
    x, before = private(), layouts.counts["restored"]
    assert x.permute(2, 0, 1)[1:, 1].tolist() == DATA.transpose(2, 0, 1)[1:, 1].tolist()
    assert (x.stride(), x.is_contiguous(), layouts.counts["restored"]) == ((12, 4, 1), True, before)


@pytest.mark.parametrize("restore", [lambda x: x.view(-1), lambda x: x.numpy(), lambda x: x[1].numpy()])
def test_aliases_stay_aliases_across_a_restore(restore):
    x, adopted = private(), flow.zeros(1)
    adopted.data = x
    # Enough of them that the list of aliases is pruned on the way.
    aliases = [x.detach(), x.data, adopted, *(x[:].detach()[:] for _ in range(20))]
    column = x[1, :, 2]
    restore(x)
    assert (x._layout.private, x._version, column.storage_offset()) == (False, 0, 14)
    column.mul_(-1)
    expected = DATA.copy()
    expected[1, :, 2] *= -1
    assert all(each.tolist() == expected.tolist() for each in (x, *aliases))


def test_a_view_outlives_its_source():
    row = private().detach()[1].detach()
    assert row.view(-1).tolist() == DATA[1].ravel().tolist()


def test_a_restore_does_not_spoil_saved_tensors():
    x, weight = private(), leaf(flow, 2, 3, 4)
    loss = (x * weight).sum()
    x.view(-1)
    loss.backward()
    assert weight.grad.tolist() == DATA.tolist()


def test_grad_reports_the_logical_strides_of_its_leaf():
    x = private().requires_grad_()
    (x * values(flow, 2, 3, 4)).sum().backward()
    assert x.grad.stride() == x.stride()
    assert x.grad.view(-1).tolist() == values(flow, 24).tolist()


@pytest.mark.parametrize("share", [lambda x: x[0], lambda x: x.numpy()])
def test_memory_that_others_can_see_is_not_rearranged(share):
    x = flow.tensor(DATA)
    other = share(x)
    layouts.rearrange(x, (0, 2, 1))
    x.zero_()
    assert (x._layout.private, float(other.sum())) == (False, 0)


def test_a_long_chain_of_views_changed_in_place():
    x = leaf(flow, 100)
    view = hidden = x * 1
    for _ in range(90):
        view = view[1:]
    view.mul_(3)
    hidden.sum().backward()
    assert x.grad.tolist() == [1] * 90 + [3] * 10
