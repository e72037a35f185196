"""Reductions, partial sums, random values and gradient utilities on global tensors give one process's results."""

import math

import numpy as np
import pytest

import braidflow as flow
from braidflow import nn
from braidflow.amp.grad_scaler import any_not_finite
from braidflow.core import world
from braidflow.nn import functional as F
from braidflow.sbp import broadcast, partial_sum, split
from tests.distributed.ranks import run_ranks
from tests.distributed.test_traffic import traffic

REDUCTIONS = {
    "mean": lambda x: x.mean(0),
    "var": lambda x: x.var(0),
    "std": lambda x: x.std(),
    "amax": lambda x: x.amax(0),
    "min": lambda x: x.min(),
    "max": lambda x: x.max(0).values,
    "norm": lambda x: x.norm(),
    "largest_size": lambda x: x.norm(math.inf),
    "logsumexp": lambda x: x.logsumexp(0),
    "softmax": lambda x: x.softmax(0),
}
FILLS = [
    nn.init.normal_,
    nn.init.trunc_normal_,
    nn.init.kaiming_uniform_,
    nn.init.dirac_,
    lambda tensor: tensor.bernoulli_(0.3),
    lambda tensor: F.dropout(tensor.fill_(1), inplace=True),
]


def everywhere():
    return flow.placement.all("cpu")


def layouts(ndim):
    """Each split over one to four ranks, and on a square."""
    lines = [flow.placement("cpu", range(count)) for count in (1, 2, 3, 4)]
    square = flow.placement("cpu", [[0, 1], [2, 3]])
    found = [(line, [split(dim)]) for line in lines for dim in range(ndim)]
    return found + [(square, [split(0), split(dim)]) for dim in range(ndim)]


def made_global(tensor, place, sbp):
    return flow.tensor(tensor.detach().numpy(), placement=place, sbp=sbp)


def reduce_uneven_and_empty_shards():
    for rows in (2, 7):
        # All below zero, so that an empty shard that gave zeros would show.
        local = (-1 - flow.rand(rows, 5, dtype=flow.float64)).requires_grad_()
        for place, sbp in layouts(2):
            tensor = made_global(local, place, sbp).requires_grad_()
            for name, function in REDUCTIONS.items():
                with traffic() as found:
                    result = function(tensor)
                assert rows < 4 or all(shape != tensor.shape for _, shape in found), (name, found)
                pairs = [(result, tensor), (function(local), local)]
                np.testing.assert_allclose(*(each.detach().numpy() for each, _ in pairs), err_msg=name)
                grads = [flow.autograd.grad(each.square().sum(), leaf)[0].numpy() for each, leaf in pairs]
                np.testing.assert_allclose(*grads, atol=1e-12, err_msg=name)


def find_the_first_of_equals():
    local = flow.tensor([[1, 5, 0], [7, 5, math.nan], [7, 2, math.nan]])
    for place, sbp in layouts(2):
        tensor = made_global(local, place, sbp)
        assert tensor.argmax(0).tolist() == [1, 0, 1]
        assert tensor.argmin().item() == 5


def add_partial_sums_up_first():
    parts = flow.tensor([(3.0, -5.0, 0.0, 0.0)[world.rank()]]).to_global(everywhere(), partial_sum)
    assert [each.item() for each in (parts + 10, parts.relu(), parts.square(), parts.abs())] == [8, 0, 4, 2]
    assert (parts + flow.ones(1, device=parts.device)).item() == -1
    assert (parts * parts).item() == 4
    assert (parts * 2 + parts).sbp == (partial_sum,)


def draw_the_same_bits():
    def seeded(function, *arguments, **options):
        flow.manual_seed(3)
        return function(*arguments, **options)

    shape = (3, 7, 5)
    for place, sbp in layouts(3):
        where = {"placement": place, "sbp": sbp}
        with traffic() as found:
            pairs = [(seeded(make, shape, **where), seeded(make, shape)) for make in (flow.randn, flow.rand)]
            pairs += [(seeded(fill, flow.empty(shape, **where)), seeded(fill, flow.empty(shape))) for fill in FILLS]
        assert not found
        for own, other in pairs:
            assert own.sbp == tuple(sbp)
            np.testing.assert_array_equal(own.numpy(), other.numpy())
    for place, sbp in layouts(1):
        for make, arguments in [(flow.arange, (0.5, 4, 0.3)), (flow.linspace, (-1, 2, 11))]:
            assert make(*arguments, placement=place, sbp=sbp).tolist() == make(*arguments).tolist()
    weight = flow.empty(4, 3, placement=everywhere(), sbp=split(0))
    for fill in (nn.init.eye_, nn.init.orthogonal_, lambda tensor: nn.init.sparse_(tensor, 0.5)):
        assert seeded(fill, weight).tolist() == seeded(fill, flow.empty(4, 3)).tolist()


def hold_only_a_piece():
    flow.synchronize()
    flow.memory.reset_peak()
    before = flow.memory.allocated()
    weight = nn.init.normal_(flow.randn(1024, 256, placement=everywhere(), sbp=split(0)))
    flow.synchronize()
    assert flow.memory.peak() - before < weight.nbytes * 0.6


def parameters_with(gradients, places):
    parameters = [nn.Parameter(made_global(each, *where)) for each, where in zip(gradients, places)]
    for parameter in parameters:
        parameter.grad = parameter.detach().clone()
    return parameters


def clip_and_check_on_several_placements():
    first, second = flow.placement("cpu", [0, 1]), flow.placement("cpu", [2, 3])
    places = [(first, split(0)), (first, split(1)), (second, broadcast), (second, split(0))]
    gradients = [flow.randn(5, 3) for _ in places]
    for order in (2, 1, 3, math.inf):
        parameters, total = parameters_with(gradients, places), nn.utils.get_total_norm(gradients, order)
        with traffic() as found:
            norm = nn.utils.clip_grad_norm_(parameters, 0.5, order)
        assert all(math.prod(shape) <= 4 for _, shape in found), found
        assert norm.item() == pytest.approx(total.item())
        for parameter, gradient in zip(parameters, gradients):
            np.testing.assert_allclose(parameter.grad.numpy(), (gradient * 0.5 / total).numpy(), rtol=1e-5)
    assert not any_not_finite(each.grad for each in parameters)
    gradients[3][4, 0] = math.inf
    assert any_not_finite(each.grad for each in parameters_with(gradients, places))


def scale_a_global_loss():
    weight = nn.Parameter(flow.ones(4, placement=everywhere(), sbp=split(0)))
    optimizer, scaler = flow.optim.SGD([weight], 0.25), flow.amp.GradScaler(init_scale=8.0)
    for factor in (2, math.inf):
        optimizer.zero_grad()
        scaler.scale((weight * weight.new_tensor([1, 1, 1, factor])).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert weight.tolist() == [0.75, 0.75, 0.75, 0.5] and scaler.get_scale() == 4


def take_lists_and_arrays():
    tensor = flow.arange(6, placement=everywhere(), sbp=split(0))
    assert tensor[[4, -1, 0]].tolist() == [4, 5, 0]
    assert (tensor + np.arange(6)).tolist() == [0, 2, 4, 6, 8, 10]


def refuse_raw_memory():
    tensor = flow.ones(4, placement=everywhere(), sbp=split(0))
    uses = [tensor.data_ptr, tensor.untyped_storage, tensor.storage, tensor.share_memory_, tensor.__dlpack__]
    for use in (*uses, lambda: tensor.resize_(8), lambda: tensor.set_(flow.UntypedStorage(16))):
        with pytest.raises((RuntimeError, BufferError), match=r"global tensor.*to_local\(\)"):
            use()
    assert tensor.tolist() == [1] * 4


def report_a_bad_id():
    table = flow.ones(3, 2, placement=everywhere(), sbp=split(0))
    for bad in (3, -1):
        with pytest.raises(IndexError, match=f"embedding: index {bad} is out of bounds for dimension 0 with size 3"):
            F.embedding(flow.tensor([0, bad], device=table.device), table).to_local().tolist()


def run_all():
    flow.manual_seed(0)
    reduce_uneven_and_empty_shards()
    find_the_first_of_equals()
    add_partial_sums_up_first()
    draw_the_same_bits()
    hold_only_a_piece()
    clip_and_check_on_several_placements()
    scale_a_global_loss()
    take_lists_and_arrays()
    refuse_raw_memory()
    report_a_bad_id()


def test_on_four_ranks():
    run_ranks(4, run_all)
