"""What a script written for PyTorch's CUDA calls.

Each test runs on a GPU, and also with an OpenCL context under the name "cuda:0". That checks the logic above the
driver, and is no evidence that CUDA runs.
"""

import collections
import io
import types

import numpy as np
import pytest
import torch

import braidflow as flow
from braidflow import nn
from braidflow.backends import cuda, opencl
from braidflow.backends.cuda import presence
from braidflow.core import devices
from braidflow.core.op import forget_plans
from braidflow.runtime import threads
from braidflow.utils.data import DataLoader

GPU = flow.device("cuda:0")


def stand_in(place):
    from braidflow.backends.opencl.context import Context

    class StandIn(Context):
        def pinned_array(self, size):
            return np.empty(size, np.uint8)

    return StandIn(place, opencl.devices()[0])


@pytest.fixture(scope="module", params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def context(request):
    if request.param == "gpu":
        yield presence.context_of(0)
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(cuda.contexts, GPU, made := stand_in(devices.resolve(GPU)))
        patch.setattr(presence, "gpu_count", lambda: 1)
        patch.setattr(cuda.backend, "devices", lambda: range(1))
        patch.setattr(cuda.backend, "describe", lambda hardware: "a stand-in")
        patch.setattr(flow.cuda.streams, "_default_streams", {})
        forget_plans()
        yield made
    forget_plans()
    threads.device_waits.remove(made.synchronize)


pytestmark = [pytest.mark.usefixtures("context"), pytest.mark.filterwarnings("error")]


def test_choosing_a_device():
    assert flow.cuda.is_available() and flow.cuda.is_initialized() and flow.cuda.current_device() == 0
    assert flow.accelerator.current_accelerator() == flow.device("cuda") and not flow.xpu.is_available()
    missing = flow.cuda.device_count()
    with pytest.raises(RuntimeError, match=f"no device cuda:{missing}"):
        flow.cuda.set_device(missing)
    with pytest.raises(RuntimeError, match=f"no device cuda:{missing}"), flow.cuda.device(missing):
        pass
    with pytest.raises(ValueError, match="Expected a cuda device"):
        flow.cuda.set_device("cpu")
    with flow.cuda.device(-1), flow.cuda.device_of(flow.ones(1)), flow.cuda.device("cuda:0"):
        assert flow.empty(1, device="cuda").device == GPU


def test_moving_tensors_and_modules():
    x = flow.arange(4.0).cuda()
    assert x.is_cuda and x.device == GPU and x.cuda(0) is x and not x.cpu().is_cuda and x.tolist() == [0, 1, 2, 3]
    assert nn.Linear(2, 2).cuda().weight.is_cuda and x.untyped_storage().is_cuda
    with pytest.raises(RuntimeError, match="must be cuda device"):
        x.cuda("cpu")


def test_tensor_types():
    x = flow.cuda.FloatTensor([1, 2])
    assert x.device == GPU and x.type() == "braidflow.cuda.FloatTensor" and flow.cuda.FloatTensor.is_cuda
    assert isinstance(x, flow.cuda.FloatTensor) and not isinstance(x, flow.FloatTensor | flow.cuda.LongTensor)
    assert isinstance(flow.ones(2).type("torch.cuda.LongTensor"), flow.cuda.LongTensor)
    assert x.type(x.type()) is x and x.type(flow.FloatTensor).is_cpu


def test_pinning():
    x = flow.arange(6.0).view(2, 3).t()
    pinned = x.pin_memory()
    assert pinned.is_pinned() and pinned[1].is_pinned() and not x.is_pinned() and not pinned.clone().is_pinned()
    assert pinned.pin_memory() is pinned and pinned.stride() == x.stride() and pinned.tolist() == x.tolist()
    for made in (flow.full((2,), 3, pin_memory=True), flow.tensor([3, 3], pin_memory=True)):
        assert made.is_pinned() and made.tolist() == [3, 3]
    assert flow.empty(0, pin_memory=True).is_pinned() and flow.zeros_like(x, pin_memory=True).is_pinned()
    leaf = flow.ones(2, requires_grad=True)
    (3 * leaf.pin_memory()).sum().backward()
    assert leaf.grad.tolist() == [3, 3]
    with pytest.raises(RuntimeError, match="only CPU tensors can be pinned"):
        x.cuda().pin_memory()


def test_only_a_pinned_and_non_blocking_upload_reads_its_source_late(context, monkeypatch):
    late, write = [], context.write
    monkeypatch.setattr(context, "write", lambda *arguments: late.append(arguments[2]) or write(*arguments))
    plain = flow.arange(4.0)
    pinned = plain.pin_memory()
    copies = [
        pinned.cuda(non_blocking=True),
        pinned.to("cuda", flow.float32, True),
        pinned.cuda(),
        plain.cuda(non_blocking=True),
    ]
    assert late == [True, True, False, False]
    assert all(each.tolist() == plain.tolist() for each in copies)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_loader_pins_batches(workers):
    pair = collections.namedtuple("pair", "x name")
    samples = [{"pair": pair(flow.full((2,), index), "a"), "label": index} for index in range(2)]
    samples = samples if not workers else [{"pair": tuple(each["pair"]), "label": each["label"]} for each in samples]
    (batch,) = DataLoader(samples, batch_size=2, pin_memory=True, num_workers=workers)
    assert batch["pair"][0].is_pinned() and batch["label"].is_pinned() and list(batch["pair"][1]) == ["a", "a"]
    assert batch["pair"][0].cuda(non_blocking=True).tolist() == [[0, 0], [1, 1]]
    assert not next(iter(DataLoader(samples)))["label"].is_pinned()


def test_seeds_and_states():
    flow.manual_seed(3)
    expected = flow.rand(5).tolist()
    flow.cuda.manual_seed_all(3)
    states = flow.cuda.get_rng_state_all()
    assert flow.rand(5, device="cuda").tolist() == expected
    flow.cuda.set_rng_state_all(states)
    assert flow.rand(5, device="cuda").tolist() == expected and flow.cuda.initial_seed() == 3
    generator = flow.Generator(device="cuda").manual_seed(3)
    assert generator.device == GPU and flow.rand(5, device="cuda", generator=generator).tolist() == expected


def test_events_and_streams():
    start, end, side = flow.cuda.Event(enable_timing=True), flow.cuda.Event(enable_timing=True), flow.cuda.Stream()
    with pytest.raises(ValueError, match="must be recorded"):
        start.elapsed_time(end)
    start.record()
    side.wait_stream(flow.cuda.current_stream())
    with flow.cuda.stream(side), flow.cuda.stream(None):
        assert flow.cuda.current_stream() is side
        x = flow.ones(3, device="cuda")
    with side:
        assert flow.cuda.current_stream() is side
    assert flow.cuda.current_stream() is flow.cuda.default_stream() is not side
    flow.cuda.current_stream().wait_event(side.record_event(end))
    x.record_stream(side)
    end.synchronize()
    assert start.elapsed_time(end) > 0 and end.device == GPU and x.tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="enable_timing"):
        start.elapsed_time(side.record_event())


@pytest.mark.parametrize("wait", [flow.cuda.synchronize, lambda: flow.cuda.Event().record()])
def test_waits_cover_work_that_odb_holds(wait):
    flow.odb.stop_vm_worker()
    try:
        flow.ones(3, device="cuda")
        with pytest.raises(RuntimeError, match="paused|stopped"):
            wait()
    finally:
        flow.odb.restart_vm_worker()
        flow.synchronize()


@pytest.mark.parametrize("dtype", [flow.float16, flow.bfloat16])
def test_autocast(dtype):
    x = flow.ones(2, 4).cuda()
    with flow.autocast("cuda", dtype):
        assert flow.is_autocast_enabled() and (flow.ones(2, 2) @ flow.ones(2, 2)).dtype is flow.float32
        product = x @ x.t()
    assert product.dtype is dtype and product.tolist() == [[4, 4], [4, 4]]


def test_the_scaler_skips_a_step_that_overflows():
    weight = nn.Parameter(flow.ones(2).cuda())
    optimizer, scaler = flow.optim.SGD([weight], lr=0.5), flow.amp.GradScaler("cuda", init_scale=2.0**16)
    for expected in (1, 0.5):
        optimizer.zero_grad()
        scaler.scale(weight.half().float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert weight.tolist() == [expected] * 2 and scaler.get_scale() == 2.0**15


def test_checkpoints_remember_the_gpu():
    flow.save({"x": flow.arange(3.0).cuda()}, file := io.BytesIO())
    saved, locations = file.getvalue(), []
    theirs = torch.load(io.BytesIO(saved), map_location=lambda storage, at: locations.append(at) or storage)
    assert locations == ["cuda:0"] and theirs["x"].tolist() == [0, 1, 2]
    for mapping in (None, "cuda", {"cuda:1": "cpu"}, lambda storage, location: storage.cuda(0)):
        loaded = flow.load(io.BytesIO(saved), map_location=mapping)["x"]
        assert loaded.device == GPU and loaded.tolist() == [0, 1, 2]
    assert flow.load(io.BytesIO(saved), map_location="cpu")["x"].is_cpu


def test_exports_check_their_arguments():
    x = flow.arange(3.0).cuda()
    assert x.__dlpack_device__() == (2, 0)
    capsule = x.__dlpack__(dl_device=(1, 0))
    on_host = types.SimpleNamespace(__dlpack__=lambda **options: capsule, __dlpack_device__=lambda: (1, 0))
    assert np.from_dlpack(on_host).tolist() == [0, 1, 2]
    for options in ({"stream": 0}, {"stream": "a"}, {"dl_device": (2, 5)}, {"dl_device": (1, 0), "copy": False}):
        with pytest.raises(BufferError):
            x.__dlpack__(**options)
    with pytest.raises(RuntimeError, match="requires grad"):
        x.requires_grad_().__cuda_array_interface__  # noqa: B018
