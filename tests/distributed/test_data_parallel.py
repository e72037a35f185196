"""DistributedDataParallel and SyncBatchNorm on real ranks, against one process that sees every rank's data."""

import copy
from unittest import mock

import numpy as np
import pytest

import braidflow as flow
from braidflow import distributed, nn
from braidflow.nn.parallel import DistributedDataParallel, reducer
from braidflow.tensor import layouts
from braidflow.utils.checkpoint import checkpoint
from tests.distributed.ranks import run_ranks

RANK, COUNT = distributed.get_rank(), distributed.get_world_size()


def data(rank, *shape):
    return flow.randn(*shape, generator=flow.Generator().manual_seed(rank))


def close(first, second, tolerance=1e-5):
    assert (first is None) == (second is None)
    if first is not None:
        np.testing.assert_allclose(
            *(each.detach().double().clone().numpy() for each in (first, second)), tolerance, tolerance
        )


def check_gradients(wrapped, reference, loss_of, ranks=range(COUNT)):
    """The gradients are those of the ranks' mean loss, and the same bits on every rank."""
    reference.zero_grad()
    (sum(loss_of(reference, rank) for rank in ranks) / len(ranks)).backward()
    for own, expected in zip(wrapped.parameters(), reference.parameters(), strict=True):
        close(own.grad, expected.grad)
    own, found = [each.grad.tolist() for each in wrapped.parameters() if each.grad is not None], [None] * len(ranks)
    distributed.all_gather_object(found, own, wrapped.process_group)
    assert all(each == own for each in found)


def pair(build, **options):
    flow.manual_seed(RANK)
    wrapped = DistributedDataParallel(build(), **options)
    flow.manual_seed(wrapped.process_group.ranks[0])
    return wrapped, build()


def convolutions():
    def build():
        return nn.Sequential(nn.Conv2d(4, 96, 3), nn.Conv2d(96, 96, 3), nn.Flatten(), nn.Linear(96, 2))

    def loss_of(model, rank):
        return model(data(rank, 2, 4, 5, 5)).square().mean()

    wrapped, reference = pair(build, bucket_cap_mb_list=[0, 0.1])
    for step in range(3):
        wrapped.zero_grad()
        # A rank that exports its weight has it in another physical order than the others.
        exported = wrapped.module[1].weight.detach().numpy() if (step, RANK) == (2, 1) else None
        restores = layouts.counts["restored"]
        loss_of(wrapped, RANK).backward()
        assert layouts.counts["restored"] == restores
        # In the first step the broadcast may still hold the weight, which then cannot be rearranged.
        assert not step or wrapped.module[1].weight.grad._layout.private == (exported is None)
        check_gradients(wrapped, reference, loss_of)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(3, 3) for _ in range(4)])

    def forward(self, input, taken, nested=False):
        for index in taken:
            layer = self.layers[index]
            input = (checkpoint(layer, input, use_reentrant=True) if nested else layer(input)).tanh()
        return {"result": input * 2}


def taking(choice, **keywords):
    return lambda model, rank: model(data(rank, 2, 3).requires_grad_(), choice(rank), **keywords)["result"].sum()


def orders_and_unused():
    wrapped, reference = pair(Branches, bucket_cap_mb=0, find_unused_parameters=True)
    for loss_of in [
        taking(lambda rank: np.roll(range(4), rank)),
        taking(lambda rank: [rank]),
        taking(lambda rank: range(rank)),
        taking(lambda rank: [0, 1, 2, 3, 3 * (rank == 1), 2], nested=True),
    ]:
        wrapped.zero_grad()
        loss_of(wrapped, RANK).backward()
        check_gradients(wrapped, reference, loss_of)

    early, late = taking(lambda rank: [0, 1] if rank else [0]), taking(lambda rank: [0])
    wrapped.zero_grad()
    with wrapped.no_sync(), mock.patch.object(reducer, "Averaging", side_effect=AssertionError):
        early(wrapped, RANK).backward()
    late(wrapped, RANK).backward()
    check_gradients(wrapped, reference, lambda *arguments: early(*arguments) + late(*arguments))

    strict, _ = pair(Branches)
    with pytest.raises(RuntimeError, match=r"layers\.3\.bias.*find_unused_parameters=True"):
        taking(lambda rank: range(3 if rank == 1 else 4))(strict, RANK).backward()


def overlap_and_habits():
    wrapped, reference = pair(Branches, bucket_cap_mb=0)
    loss_of = taking(lambda rank: [3, 2, 1, 0])
    loss_of(wrapped, RANK).backward()
    # The first pass has taught it that the layers run against the order of their declaration.
    with mock.patch.object(reducer, "Averaging", wraps=reducer.Averaging) as averaging:
        seen = []
        with wrapped.layers[3].weight.register_hook(lambda grad: seen.append(averaging.call_count)):
            loss_of(wrapped, RANK).backward()
    assert seen[0] >= 6

    wrapped.zero_grad()
    first, second = loss_of(wrapped, RANK), loss_of(wrapped, RANK)
    flow.autograd.grad(first, wrapped.layers[0].bias, retain_graph=True)
    first.backward(), second.backward()
    check_gradients(wrapped, reference, lambda *arguments: 2 * loss_of(*arguments))

    for model in (wrapped, reference):
        model.layers[1].requires_grad_(False)
    twin = copy.deepcopy(wrapped)
    for thawed in (False, True):
        for model in (twin, reference):
            model.zero_grad(), model.layers[1].requires_grad_(thawed)
        loss_of(twin, RANK).backward()
        check_gradients(twin, reference, loss_of)


def buffers_and_groups():
    model = nn.BatchNorm1d(3)
    model.running_mean.fill_(RANK + 1)
    wrapped = DistributedDataParallel(model)
    assert model.running_mean.tolist() == [1] * 3 and "module.weight" in wrapped.state_dict()
    wrapped(data(RANK, 4, 3)).sum().backward()
    wrapped.eval()(data(RANK, 4, 3))
    close(model.running_mean, 0.9 + 0.1 * data(0, 4, 3).mean(0))

    for option, first in [("forward_sync_buffers", 0), ("broadcast_buffers", RANK)]:
        model.running_mean.fill_(RANK)
        wrapped = DistributedDataParallel(model, **{option: False})
        model.running_mean += RANK
        wrapped(data(RANK, 4, 3))
        assert model.running_mean.tolist() == [first + RANK] * 3

    group = distributed.new_group([1, 2])
    if RANK:
        wrapped, reference = pair(Branches, process_group=group)
        loss_of = taking(lambda rank: range(4))
        loss_of(wrapped, RANK).backward()
        check_gradients(wrapped, reference, loss_of, [1, 2])
    with pytest.raises(RuntimeError, match=r"same model on every rank.*rank 2 has weight"):
        DistributedDataParallel(nn.Linear(3, 2 + (RANK == 2)))


def compiled():
    def loss_of(model, rank):
        return model(data(rank, 2, 3)).square().sum()

    flow.manual_seed(0)
    reference = nn.Linear(3, 2)
    wrapped = DistributedDataParallel(flow.compile(copy.deepcopy(reference)))
    for _ in range(2):
        wrapped.zero_grad()
        loss_of(wrapped, RANK).backward()
        check_gradients(wrapped, reference, loss_of)


def synchronized_norms():
    for sizes, dtype, shift, options in [
        ((3, 0, 1), flow.float32, 2, {}),
        ((1, 2, 2), flow.float64, 1e6, {"momentum": None}),
        ((0, 2, 1), flow.float32, 0, {"affine": False, "track_running_stats": False}),
        ((2, 1, 0), flow.bfloat16, 0, {}),
        ((0, 0, 0), flow.float32, 0, {}),
    ]:
        reference = nn.Sequential(nn.BatchNorm2d(5, dtype=flow.promote_types(dtype, flow.float32), **options))
        for parameter in reference.parameters():
            parameter.data.copy_(data(7, 5))
        model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(reference))
        for step in range(2):
            whole, seed = data(step, sum(sizes), 5, 2, 3).to(dtype) + shift, data(9, sum(sizes), 5, 2, 3).to(dtype)
            own = whole.split(sizes)[RANK].clone().requires_grad_()
            result, expected = model(own), reference(whole.requires_grad_())
            result.backward(seed.split(sizes)[RANK]), expected.backward(seed)
            tolerance = 1e-8 if dtype is flow.float64 else 1e-5
            close(result, expected.split(sizes)[RANK], tolerance)
            close(own.grad, whole.grad.split(sizes)[RANK], tolerance)
        for parameter, expected in zip(model.parameters(), reference.parameters(), strict=True):
            distributed.all_reduce(parameter.grad)
            close(parameter.grad, expected.grad, tolerance)
        for buffer, expected in zip(model.buffers(), reference.buffers(), strict=True):
            close(buffer, expected, tolerance)
    with pytest.raises(ValueError, match="more than 1 value"):
        nn.SyncBatchNorm(2)(flow.ones(int(RANK == 0), 2))


def synchronized_norms_in_a_wrapper():
    def build():
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))

    wrapped, _ = pair(lambda: nn.SyncBatchNorm.convert_sync_batchnorm(build()), bucket_cap_mb=0)
    flow.manual_seed(0)
    whole = data(0, COUNT, 3)
    wrapped(whole[RANK : RANK + 1]).square().mean().backward()
    check_gradients(wrapped, build(), lambda model, rank: model(whole).square().mean())


def on_each_rank():
    convolutions()
    orders_and_unused()
    overlap_and_habits()
    buffers_and_groups()
    compiled()
    synchronized_norms()
    synchronized_norms_in_a_wrapper()


def test_three_ranks():
    run_ranks(3, on_each_rank)


def test_one_process():
    overlap_and_habits()


def test_refusals():
    class Graph(nn.Graph):
        def __init__(self):
            super().__init__()
            self.model = DistributedDataParallel(nn.Linear(2, 2))

        def build(self, input):
            return self.model(input)

    with pytest.raises(flow.TraceError, match="use global tensors"):
        Graph()(flow.ones(2))
    with pytest.raises(ValueError, match="for GPUs"):
        DistributedDataParallel(nn.Linear(2, 2), device_ids=[0])
    with pytest.raises(RuntimeError, match="no parameter that requires"):
        DistributedDataParallel(nn.ReLU())
    with pytest.raises(RuntimeError, match="needs no wrapper"):
        DistributedDataParallel(nn.Linear(2, 2).to_global(flow.placement.all("cpu"), flow.sbp.broadcast))


def test_conversion_keeps_the_tensors_and_the_mode():
    norm = nn.BatchNorm3d(2, bias=False).eval()
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(norm)
    assert type(converted) is nn.SyncBatchNorm and not converted.training and converted.bias is None
    assert converted.weight is norm.weight and converted.running_var is norm.running_var
