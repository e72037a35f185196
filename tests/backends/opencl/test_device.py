"""What surrounds the ops on OpenCL. The oracle is our CPU."""

import copy
import io
import pickle
import warnings

import numpy as np
import pytest
import torch

import braidflow as flow
from braidflow import nn, odb, profiler
from braidflow.nn import functional as F
from braidflow.opencl import CpuFallbackWarning

DEVICE = flow.device("opencl:0")
pytestmark = pytest.mark.filterwarnings("error::braidflow.core.errors.CpuFallbackWarning")


def same(ours, expected, tolerance=1e-5):
    assert ours.device == DEVICE
    flow.testing.assert_close(ours.cpu(), expected, rtol=tolerance, atol=tolerance)


def network(device):
    flow.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.25), nn.Linear(8, 3)).to(device)


def batch(device):
    random = np.random.default_rng(0)
    return flow.tensor(random.normal(size=(9, 6)).astype("f"), device=device), (flow.arange(9) % 3).to(device)


def train(model, optimizer, device, steps=3):
    x, labels = batch(device)
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        nn.utils.clip_grad_value_(model.parameters(), 0.1)
        optimizer.step()


def same_state(ours, expected, tolerance=1e-5):
    for name, each in expected.state_dict().items():
        same(ours.state_dict()[name], each, tolerance)


def test_factories_and_the_default_device():
    with flow.device("opencl"):
        made = [flow.ones(2), flow.tensor([1.0, 1.0]), flow.full((2,), 1.0), nn.LayerNorm(2).weight.detach()]
    for each in [*made, flow.ones_like(made[0]), made[0].new_ones(2), flow.ones(2).type_as(made[0])]:
        same(each, flow.ones(2))
    assert flow.ones(2).is_cpu and made[0].get_device() == 0 and made[0].type() == "braidflow.opencl.FloatTensor"


def test_reading_and_printing():
    x = flow.tensor([[1.0, 2.0], [3.0, 4.0]], device="opencl")
    assert x.t().tolist() == [[1, 3], [2, 4]] and x[1, 0].item() == 3 and f"{x[0, 1]:.1f}" == "2.0"
    assert repr(x[0]) == "tensor([1., 2.], device='opencl:0')"
    assert repr(x[0].half()) == "tensor([1., 2.], device='opencl:0', dtype=braidflow.float16)"
    assert x.numpy(force=True).tolist() == x.tolist()


def test_indices_and_scalars_may_be_on_the_cpu():
    x = flow.arange(6.0).view(3, 2)
    ours, rows, mask = x.to(DEVICE.type), flow.tensor([2, 0]), flow.tensor([True, False, True])
    for each in (x, ours):
        each[rows] = each[mask] * flow.tensor(2.0)
        each[[1], [0]] = flow.tensor(7.0)
    same(ours, x)
    with pytest.raises(RuntimeError, match=f"same device.*cpu and {DEVICE}"):
        ours + x
    with pytest.raises(RuntimeError, match="same device"):
        x[rows.to(DEVICE.type)]


def test_gradients_cross_devices():
    x = flow.tensor([1.0, 2.0], requires_grad=True)
    scale = flow.tensor(3.0, requires_grad=True)
    y = flow.tensor([5.0, 7.0], device=DEVICE.type, requires_grad=True)
    (x.to(DEVICE.type) * y * scale).cpu().sum().backward()
    assert (x.grad.is_cpu, x.grad.tolist(), scale.grad.is_cpu, scale.grad.item()) == (True, [15, 21], True, 19)
    same(y.grad, flow.tensor([3.0, 6.0]))


def test_gradcheck():
    x = flow.tensor([1.0, 2.0], dtype=flow.float64, device=DEVICE.type, requires_grad=True)
    assert flow.autograd.gradcheck(lambda x: x * x, (x,))


def test_random_numbers_are_the_cpus():
    def draws(device):
        flow.manual_seed(3)
        dropped = F.dropout(flow.ones(50, device=device))
        return (
            flow.rand(50, device=device),
            flow.randint(9, (50,), device=device),
            dropped,
            flow.randn(50, device=device),
        )

    for ours, expected, tolerance in zip(draws(DEVICE.type), draws("cpu"), [0, 0, 0, 1e-6]):
        same(ours, expected, tolerance)


@pytest.mark.parametrize("dim", [0, 1])
def test_running_sums_of_long_lines(dim):
    x = flow.randint(-9, 9, (2500, 3)).movedim(0, dim)
    same(x.to(DEVICE.type).cumsum(dim), x.cumsum(dim), 0)


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_checkpoints(tmp_path, suffix):
    model, path = network(DEVICE.type), tmp_path / f"model{suffix}"
    flow.save(model.state_dict(), path)
    on_cpu = flow.load(path, map_location="cpu")
    for name, each in flow.load(path, map_location=DEVICE.type).items():
        same(each, on_cpu[name], 0)
    other = network("cpu")
    other[0].weight.detach().zero_()
    other.load_state_dict(model.state_dict())
    same_state(model, other, 0)
    model.load_state_dict(on_cpu)
    same_state(model, other, 0)


def test_a_checkpoint_remembers_the_device_and_views():
    x, file = flow.arange(6.0).to("opencl"), io.BytesIO()
    flow.save([x, x[2:]], file)

    def load(library=flow, **options):
        return library.load(io.BytesIO(file.getvalue()), **options)

    for whole, part in (load(), load(map_location=lambda storage, place: None), pickle.loads(pickle.dumps([x, x[2:]]))):
        part.zero_()
        same(whole, flow.tensor([0.0, 1, 0, 0, 0, 0]))
    assert load(map_location={"opencl:0": "cpu"})[0].is_cpu
    assert load(torch, map_location="cpu")[1].tolist() == [2, 3, 4, 5]
    with pytest.raises(RuntimeError, match="no device opencl:99.*map_location='cpu'"):
        load(map_location="opencl:99")


def test_storages():
    x = flow.arange(4.0).to("opencl")
    assert x.untyped_storage().device == DEVICE and x.share_memory_() is x
    x.untyped_storage().resize_(64)
    same(x, flow.arange(4.0))
    same(x.resize_(32)[:4], flow.arange(4.0))


@pytest.mark.parametrize("kind", ["SGD", "AdamW"])
def test_training_follows_the_cpu_through_a_copy_of_its_state(kind):
    models = []
    for device in (DEVICE.type, "cpu"):
        options = {"momentum": 0.9} if kind == "SGD" else {"eps": 1e-3}
        model = network(device)
        first = getattr(flow.optim, kind)(model.parameters(), lr=0.05, **options)
        train(model, first, device)
        models.append(model := copy.deepcopy(model))
        second, file = getattr(flow.optim, kind)(model.parameters(), lr=1), io.BytesIO()
        flow.save(first.state_dict(), file)
        second.load_state_dict(flow.load(io.BytesIO(file.getvalue()), map_location="cpu"))
        train(model, second, device)
    same_state(*models, 1e-4)


@pytest.mark.parametrize("kind", ["Adagrad", "RMSprop", "Adadelta", "Adamax", "NAdam", "RAdam"])
def test_other_optimizers(kind):
    weights = [flow.arange(5.0).to(device).requires_grad_() for device in (DEVICE.type, "cpu")]
    for weight in weights:
        optimizer = getattr(flow.optim, kind)([weight], lr=0.1)
        for _ in range(2):
            weight.grad = weight.detach() * 2
            optimizer.step()
    same(weights[0].detach(), weights[1].detach())


@pytest.mark.parametrize("devices", [("opencl", "cpu"), ("cpu", "opencl")])
def test_one_optimizer_serves_two_devices(devices):
    def stepped(devices):
        weights = [flow.arange(5.0).to(device).requires_grad_() for device in devices]
        optimizer, scaler = flow.optim.SGD(weights, 0.1, 0.9), flow.amp.GradScaler("opencl")
        scaler.scale(sum((each * each).sum().cpu() for each in weights)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(weights, 1)
        scaler.step(optimizer)
        return [each.detach().cpu() for each in weights]

    flow.testing.assert_close(stepped(devices), stepped(["cpu", "cpu"]))


@pytest.mark.parametrize("kind", ["SGD", "LazyAdam", "SparseAdam"])
def test_sparse_gradients(kind):
    tables = []
    for device in (DEVICE.type, "cpu"):
        flow.manual_seed(0)
        tables.append(table := nn.Embedding(10, 4, sparse=True).to(device))
        optimizer = getattr(flow.optim, kind)(table.parameters(), lr=0.1)
        for ids in ([1, 7, 1], [7, 2, 3]):
            optimizer.zero_grad()
            table(flow.tensor(ids, device=device)).square().sum().backward()
            nn.utils.clip_grad_norm_(table.parameters(), 1)
            assert table.weight.grad.is_sparse and table.weight.grad.device == table.weight.device
            optimizer.step()
    same_state(*tables)
    assert f"device='{DEVICE}'" in repr(tables[0].weight.grad)
    same(tables[1].to(DEVICE.type).weight.grad.to_dense(), tables[0].weight.grad.cpu().to_dense())


def test_each_device_has_its_own_autocast():
    here, there = flow.ones(2, 2), flow.ones(2, 2, device="opencl")

    def types():
        return (here @ here).dtype, (there @ there).dtype

    with flow.autocast("cpu"):
        assert types() == (flow.bfloat16, flow.float32) and not flow.is_autocast_enabled("opencl")
        assert F.mse_loss(there.half(), there.half()).dtype is flow.float16
        with flow.autocast("opencl"):
            assert types() == (flow.bfloat16, flow.float16)
            assert F.mse_loss(there.half(), there.half()).dtype is flow.float32
            with flow.autocast("cpu", enabled=False):
                assert types() == (flow.float32, flow.float16)
    assert types() == (flow.float32, flow.float32)


def test_mixed_precision_training_skips_an_overflow():
    model, (x, labels) = nn.Linear(6, 3).to(DEVICE.type), batch(DEVICE.type)
    optimizer, scaler = flow.optim.SGD(model.parameters(), 0.3), flow.amp.GradScaler(DEVICE.type, 2.0**21)
    losses = []
    for _ in range(12):
        optimizer.zero_grad()
        with flow.autocast(DEVICE.type):
            losses.append(F.cross_entropy(model(x), labels))
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert losses[0] == losses[1] > losses[-1] and scaler.get_scale() < 2**21


@pytest.mark.parametrize("dtype", [flow.float16, flow.bfloat16])
def test_narrow_storage_rounds_as_the_cpu(dtype):
    x = flow.tensor([1 / 3, 65520, 1e-7, -0.0, float("inf"), 1 + 2**-11, 1 + 2**-8])
    same(x.to(DEVICE.type).to(dtype), x.to(dtype), 0)


class Step(nn.Graph):
    def __init__(self, model, scaler=None):
        super().__init__()
        self.model = model
        self.add_optimizer(flow.optim.SGD(model.parameters(), 0.1, 0.9))
        if scaler:
            self.set_grad_scaler(scaler)

    def build(self, x, labels):
        loss = F.cross_entropy(self.model(x), labels)
        loss.backward()
        return loss


@pytest.mark.parametrize("scaled", [False, True])
def test_a_graph_trains(scaled):
    models = network(DEVICE.type), network("cpu")
    for model, device in zip(models, (DEVICE.type, "cpu")):
        flow.manual_seed(1)
        step = Step(model, flow.amp.GradScaler(device) if scaled else None)
        for _ in range(3):
            step(*batch(device))
    same_state(*models, 1e-4)


def test_a_graph_refuses_another_device_and_a_bad_label():
    model, (x, labels) = network(DEVICE.type), batch(DEVICE.type)
    step = Step(model)
    step(x, labels)
    before = copy.deepcopy(model).cpu()
    with pytest.raises(Exception, match=f"(?s){DEVICE}.*Convert the input with to"):
        step(x.cpu(), labels)
    with pytest.raises(IndexError, match="test_device.py"):
        step(x, labels + 1)
    same_state(model, before, 0)


def test_compile_crosses_devices_with_gradients():
    def function(x, y):
        return (x.to(DEVICE.type) * y).tanh().sum().cpu() + 1

    results = []
    for each in (function, flow.compile(function)):
        x, y = flow.arange(3.0).requires_grad_(), flow.full((3,), 0.5, device=DEVICE.type, requires_grad=True)
        results.append([each(x, y), *flow.autograd.grad(each(x, y), [x, y])])
    flow.testing.assert_close(*results)


@pytest.mark.parametrize("wrap", [lambda function: function, flow.compile])
def test_a_fallback_warns_at_the_users_line(wrap):
    function, x = wrap(lambda x: (x + x).sort().values + x), flow.tensor([2.0, 1.0], device="opencl")
    for _ in range(2):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            same(function(x), flow.tensor([4.0, 5.0]))
        assert [(each.category, each.filename) for each in caught] == [(CpuFallbackWarning, __file__)]
        assert str(caught[0].message).startswith("sort has no kernel on opencl:0")


def test_the_profiler_has_a_range_for_each_op():
    x = flow.ones(3, device="opencl")
    with profiler.profile() as recorded:
        x.exp().exp()
    assert {each.key: each.count for each in recorded.key_averages()}["exp"] == 2


def test_odb_reports_breakpoints_and_nan():
    x = flow.tensor([-1.0], device="opencl")
    try:
        odb.break_on("exp")
        x.exp()
        assert odb.wait()[:3] == ("breakpoint", "exp", __file__)
        odb.restart_vm_worker()
        odb.stop_on_nan()
        (x + x).log()
        assert odb.wait()[1:3] == ("log", __file__)
    finally:
        odb.stop_on_nan(False)
        odb.clear_breakpoints()
        odb.restart_vm_worker()


@pytest.mark.parametrize(
    "use, error",
    [
        (flow.Tensor.numpy, TypeError),
        (np.asarray, TypeError),
        (flow.Tensor.data_ptr, TypeError),
        (flow.to_dlpack, BufferError),
    ],
)
def test_what_needs_the_cpus_memory_says_so(use, error):
    with pytest.raises(error, match=r"cpu\(\)"):
        use(flow.ones(2, device="opencl"))


def test_the_opencl_module():
    assert flow.opencl.is_available() and flow.opencl.device_count() >= 1
    assert flow.opencl.get_device_name() == flow.opencl.get_device_name("opencl:0") != ""
    x = flow.empty(1 << 20, dtype=flow.uint8, device="opencl")
    held = flow.opencl.memory_allocated()
    del x
    assert held - flow.opencl.memory_allocated(0) >= 1 << 20
    pool = flow.backends.opencl.contexts[DEVICE].pool
    flow.opencl.synchronize()
    flow.opencl.empty_cache()
    assert pool.held_blocks == 0
    with pytest.raises(ValueError, match="expected an OpenCL device"):
        flow.opencl.synchronize("cpu")
