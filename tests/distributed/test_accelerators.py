"""Collectives, DistributedDataParallel and global tensors on an accelerator give what they give on the CPU."""

import itertools
import os
import warnings

import numpy as np
import pytest

import braidflow as flow
import braidflow.distributed as dist
from braidflow import nn
from braidflow.nn.parallel import DistributedDataParallel
from braidflow.sbp import broadcast, partial_sum, split
from braidflow.utils.checkpoint import checkpoint
from tests.distributed.ranks import run_ranks

on_each_accelerator = pytest.mark.parametrize("kind", ["opencl", pytest.param("cuda", marks=pytest.mark.gpu)])


def compare(program, kind, *arguments):
    """The program yields tensors, whose values must not depend on the device."""
    warnings.simplefilter("error", flow.opencl.CpuFallbackWarning)
    runs = []
    for device in ("cpu", kind):
        flow.manual_seed(0)
        runs.append([])
        for tensor in program(device, *arguments):
            assert tensor.device.type == device, f"result {len(runs[-1])} is on {tensor.device}"
            runs[-1].append(tensor.detach().cpu().numpy().copy())
    assert runs[0]
    for at, (expected, found) in enumerate(zip(*runs, strict=True)):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, strict=True, err_msg=f"result {at}")


def collectives(device):
    rank = dist.get_rank()

    def own(*shape):
        return (flow.arange(float(np.prod(shape))).reshape(shape) + 100 * rank + 1).to(device)

    dist.all_reduce(x := own(2, 3))
    yield x
    dist.all_reduce((x := own(4, 3))[1:, 1], dist.ReduceOp.MAX)
    yield x
    dist.all_reduce(x := own(0))
    yield x
    dist.broadcast((x := own(2, 3)).t(), 1)
    yield x
    dist.reduce(x := own(3), 1)
    yield x
    dist.all_gather(parts := [own(3), own(3)], own(3))
    yield from parts
    dist.all_gather_into_tensor(x := own(6), x[3 * rank :][:3])
    yield x
    dist.reduce_scatter_tensor(x := own(3), own(6))
    yield x
    dist.all_to_all_single(x := own(4), own(4))
    yield x
    flow.comm.scatter(x := own(2), [own(2), own(4)[2:]])
    yield x
    flow.comm.send(own(2, 3).t(), 1 - rank)
    yield flow.comm.recv(1 - rank, device=device)
    receipt = dist.irecv(x := own(3), 1 - rank)
    dist.send(own(3), 1 - rank)
    receipt.wait()
    yield x

    # The second call must see the first's result, and the first's handle must not write it again.
    first, second = [dist.all_reduce(x, async_op=True) for _ in range(2)]
    second.wait()
    first.wait()
    yield x
    for finish in (dist.barrier, flow.synchronize):
        dist.all_reduce(x, async_op=True)
        finish()
        yield x
    handle = dist.all_reduce(x, async_op=True)
    while not handle.is_completed():
        pass
    yield x


def check_collectives(kind):
    compare(collectives, kind)
    x = flow.ones(2 + dist.get_rank()).to(kind)
    with pytest.raises(RuntimeError, match="same calls in the same order"):
        dist.all_reduce(x)
    assert x.tolist() == [1] * len(x)


@on_each_accelerator
def test_collectives(kind):
    run_ranks(2, check_collectives, kind)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.sometimes, self.never = (nn.Linear(4, 4, bias=False) for _ in range(3))
        self.register_buffer("offset", flow.randn(3, 4))

    def forward(self, x, nested=False):
        self.offset += x.detach()
        y = self.shared(x + self.offset)
        if nested:
            y = checkpoint(self.shared, y, use_reentrant=True)
        return self.sometimes(y) if dist.get_rank() or nested else y


def replicas(device):
    flow.manual_seed(dist.get_rank())
    model = Branches().to(device)
    ids = None if device == "cpu" else [0]
    wrapped = DistributedDataParallel(model, ids, bucket_cap_mb=1e-6, find_unused_parameters=True)
    for nested in (False, True, True):
        model.zero_grad()
        with wrapped.no_sync():
            wrapped(flow.randn(3, 4)).sum().backward()
        yield model.shared.weight.grad
        wrapped(x=flow.randn(3, 4), nested=nested).sum().backward()
        assert model.never.weight.grad is None
        yield from (model.shared.weight.grad, model.sometimes.weight.grad, model.offset)


def check_replicas(kind):
    compare(replicas, kind)
    with pytest.raises(ValueError, match="only the module's device"):
        DistributedDataParallel(nn.Linear(2, 2).to(kind), device_ids=[0, 1])


@on_each_accelerator
def test_distributed_data_parallel(kind):
    run_ranks(2, check_replicas, kind)


def conversions(device):
    both = flow.placement(device, [0, 1])
    kinds = [split(0), split(1), broadcast, partial_sum]
    places = [both, flow.placement(device, [1]), flow.placement("cpu", [0, 1]), flow.placement("cpu", [0])]
    whole = flow.randn(3, 5)
    for old, new, first, second in itertools.product(kinds, kinds, places, places):
        x = whole.to_global(first, broadcast).to_global(sbp=old).to_global(second, new)
        assert (x.placement, x.sbp, x.to_local().device.type) == (second, (new,), second.type)
        assert np.array_equal(x.numpy(), whole.numpy()), (old, new, first, second)
    for sbp in kinds:
        x = flow.randn(3, 5, placement=both, sbp=sbp)
        yield from (x, x.to_local(), x[1], x.t(), x.cpu().to(device))
        x[1:, 2] = 7
        yield x
        yield x.copy_(flow.ones(5, placement=places[2], sbp=split(0)))
    yield flow.tensor([[1, 2], [3, 4]], placement=both, sbp=split(1))
    yield flow.arange(1, placement=both, sbp=split(0))
    yield flow.arange(5, device=x.device)


def gradients(device):
    both = flow.placement(device, [0, 1])
    local = flow.randn(2, 4, requires_grad=True)
    weight = flow.randn(4, 4, placement=flow.placement("cpu", [0, 1]), sbp=split(1), requires_grad=True)
    y = local.to_global(both, split(0)) @ weight.to(device)
    y.to_global(flow.placement(device, [1]), broadcast).square().sum().backward()
    assert local.grad.is_cpu and weight.grad.placement is weight.placement
    yield from (y, local.grad.to(device), weight.grad.to(device))


def check_global_tensors(kind):
    compare(conversions, kind)
    compare(gradients, kind)
    x = flow.ones(2, placement=flow.placement(kind, [0, 1]), sbp=broadcast)
    assert x.to_local().device.index == dist.get_rank() % getattr(flow, kind).device_count()
    assert x.sum().item() == 2 and x.tolist() == [1, 1] and kind in repr(x)
    with pytest.raises(RuntimeError, match="the placements differ"):
        x + x.cpu()


@on_each_accelerator
def test_global_tensors(kind):
    run_ranks(2, check_global_tensors, kind)


def parallel_model(device, scheme):
    both = flow.placement(device, [0, 1])
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4, bias=False)).to_global(both, broadcast)
    if scheme == "tensor":
        model[0].to_global(sbp=split(0))
        model[2].to_global(sbp=split(1))
    for stage in (0, 1) if scheme == "pipeline" else ():
        place = flow.placement(device, [stage])
        model[2 * stage].to_global(place, broadcast).to(nn.graph.GraphModule).set_stage(stage, place)
    sbp = split(0) if scheme in ("data", "zero") else broadcast
    batch = flow.randn(4, 4, placement=model[0].weight.placement, sbp=sbp)
    return model, flow.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), batch


class Step(nn.Graph):
    def __init__(self, model, optimizer, scheme):
        super().__init__()
        self.model = model
        self.add_optimizer(optimizer)
        if scheme == "pipeline":
            self.config.set_gradient_accumulation_steps(2)
        if scheme == "zero":
            self.config.enable_zero(stage=3)

    def build(self, x):
        y = self.model(x)
        loss = (y - flow.tensor([1.0, 2, 3, 4], device=y.device)).square().mean()
        loss.backward()
        return loss


def graph_training(device, scheme):
    model, optimizer, batch = parallel_model(device, scheme)
    step = Step(model, optimizer, scheme)
    yield from (step(batch) for _ in range(2))
    yield from model.parameters()
    if scheme == "data":
        # No copy, which would wait, lies between the reductions of the gradients.
        backward = [line for line in repr(step).splitlines() if line.endswith("backward")]
        first, _, last = [at for at, line in enumerate(backward) if "= all_reduce(" in line]
        assert not any("= copy(" in line for line in backward[first:last])


def eager_training(device, folder):
    def train(model, optimizer):
        optimizer.zero_grad()
        model(batch).square().sum().backward()
        optimizer.step()

    model, optimizer, batch = parallel_model(device, "tensor")
    train(model, optimizer)
    dist.checkpoint.save({"model": model, "optimizer": optimizer}, checkpoint_id=f"{folder}/{device}")
    flow.save(model.state_dict(), f"{folder}/{device}.pt", global_dst_rank=0)
    resumed, fresh, _ = parallel_model(device, "data")
    resumed.load_state_dict(flow.load(f"{folder}/{device}.pt", global_src_rank=0))
    yield from resumed.parameters()
    resumed, fresh, _ = parallel_model(device, "data")
    dist.checkpoint.load({"model": resumed, "optimizer": fresh}, checkpoint_id=f"{folder}/{device}")
    train(resumed, fresh)
    yield from resumed.parameters()


def check_training(kind, folder):
    compare(eager_training, kind, folder)
    for scheme in ("data", "tensor", "pipeline", "zero"):
        compare(graph_training, kind, scheme)
    # A plan from the first rank must land on the receiver's own device.
    os.environ["BRAIDFLOW_LAZY_COMPILE_MODE"] = "rank_per_iter"
    compare(graph_training, kind, "data")


@on_each_accelerator
def test_training(kind, tmp_path):
    # PoCL then offers two devices, one for each rank.
    run_ranks(2, check_training, kind, str(tmp_path), POCL_DEVICES="pthread pthread")
