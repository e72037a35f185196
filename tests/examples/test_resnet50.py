"""ResNet-50 as a whole: its training follows PyTorch's, and published weights classify real photos."""

import numpy as np
import pytest
import skimage
import torch
from huggingface_hub import hf_hub_download

import braidflow as flow
from benchmarks.networks import resnet50
from braidflow.tensor import execution, layouts
from tests.support import to_array


@pytest.fixture(scope="module")
def weights():
    return flow.load(hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors"))


def train(library, model, dtype, state):
    """The losses, every step's gradients, and the running statistics after five steps."""
    model.load_state_dict({name: library.tensor(to_array(value)) for name, value in state.items()})
    model.to(dtype)
    optimizer = library.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    random, losses, gradients = np.random.default_rng(0), [], []
    for _ in range(5):
        images = library.tensor(random.standard_normal((4, 3, 128, 128), np.float32)).to(dtype)
        optimizer.zero_grad()
        loss = library.nn.functional.cross_entropy(model(images), library.tensor(random.integers(0, 1000, 4)))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        # A fixed sample of each gradient keeps three runs of them in memory.
        gradients += [to_array(parameter.grad).ravel()[::7].copy() for parameter in model.parameters()]
    statistics = [to_array(buffer) for name, buffer in model.named_buffers() if "running" in name]
    return {
        "losses": np.array(losses),
        "gradients": np.concatenate(gradients),
        "statistics": np.concatenate(statistics),
    }


def test_training_is_as_close_to_float64_as_pytorch(weights):
    exact = train(torch, resnet50(torch), torch.float64, weights)
    theirs = train(torch, resnet50(torch), torch.float32, weights)
    ours = train(flow, flow.models.resnet50(), flow.float32, weights)
    ratios = {
        name: np.linalg.norm(ours[name] - value) / np.linalg.norm(theirs[name] - value) for name, value in exact.items()
    }
    print("distance from float64, as a multiple of PyTorch's:", ratios)
    assert max(ratios.values()) <= 3


def test_a_step_runs_only_generated_kernels_and_restores_no_layout(monkeypatch):
    model = flow.models.resnet50()
    optimizer = flow.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    images, labels = flow.randn(3, 3, 64, 96), flow.tensor([1, 2, 3])
    monkeypatch.setattr(execution, "run_reference", lambda op, *_: pytest.fail(f"{op.name} ran on NumPy"))
    restored = layouts.counts["restored"]
    for _ in range(2):
        optimizer.zero_grad()
        flow.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    assert layouts.counts["restored"] == restored


@pytest.mark.parametrize(("photo", "expected"), [("chelsea", 285), ("coffee", 967)])
def test_photos_get_their_classes(weights, photo, expected):
    model = flow.models.resnet50().eval()
    model.load_state_dict(weights)
    pixels = getattr(skimage.data, photo)()
    side = min(pixels.shape[:2])
    top, left = ((size - side) // 2 for size in pixels.shape[:2])
    square = skimage.transform.resize(pixels[top : top + side, left : left + side], (236, 236), order=3)[6:-6, 6:-6]
    image = flow.tensor((square - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225], dtype=flow.float32)
    with flow.no_grad():
        assert model(image.permute(2, 0, 1)[None]).argmax().item() == expected
