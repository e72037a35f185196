"""Winograd's convolutions: their error bound, infinities, the setting, and their epilogues."""

import numpy as np
import pytest
import torch

import braidflow as flow
from braidflow.backends.common.program import Program
from braidflow.kernel.targets.processor import current_target
from tests.backends.support import plain_sums, planning_for
from tests.support import to_array

# The transforms magnify a rounding of 2^-24 by at most 14.3 squared. docs/performance.md says what it is a part of.
BOUND = 2.0**-16
# Batch, input channels, output channels, height, width, padding.
CASES = [
    (2, 64, 64, 20, 24, 1),
    (3, 75, 45, 31, 13, 1),
    (1, 130, 200, 7, 8, 1),
    (5, 32, 50, 30, 29, 0),
    (2, 48, 33, 21, 22, 2),
    (9, 33, 32, 56, 52, 1),
    (1, 600, 540, 8, 7, 1),
]


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that are planned."""
    names, launch = [], Program.launch

    def spy(self, kernel, *arguments, **keywords):
        names.append(kernel.symbol.rsplit("_", 1)[0])
        launch(self, kernel, *arguments, **keywords)

    monkeypatch.setattr(Program, "launch", spy)
    with planning_for(current_target()):
        yield names


def operands(case, draw):
    batch, inputs, outputs, height, width, padding = case
    result = batch, outputs, height + 2 * padding - 2, width + 2 * padding - 2
    return [
        draw(shape).astype(np.float32) for shape in ((batch, inputs, height, width), (outputs, inputs, 3, 3), result)
    ]


def all_three(library, arrays, padding, dtype):
    image, weight, grad = (library.tensor(each, dtype=getattr(library, dtype)) for each in arrays)
    result = library.nn.functional.conv2d(image.requires_grad_(), weight.requires_grad_(), padding=padding)
    result.backward(grad)
    return [to_array(each).astype(np.float64) for each in (result, image.grad, weight.grad)]


def nearby_largest(array):
    return torch.nn.functional.max_pool2d(torch.tensor(np.abs(array)), 11, 1, 5).numpy()


DRAWS = {
    "normal": lambda random, shape: random.standard_normal(shape),
    "positive": lambda random, shape: random.random(shape),
    "heavy tails": lambda random, shape: random.standard_cauchy(shape),
}


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("case", CASES)
def test_the_error_stays_within_its_bound(case, draw, launched):
    random, padding = np.random.default_rng(0), case[-1]
    image, weight, grad = arrays = operands(case, lambda shape: DRAWS[draw](random, shape))
    found, exact = all_three(flow, arrays, padding, "float32"), all_three(torch, arrays, padding, "float64")
    assert (launched.count("winograd"), launched.count("winograd_weight_grad")) == (2, 1)
    scales = all_three(torch, [nearby_largest(image), np.abs(weight), nearby_largest(grad)], padding, "float64")
    for ours, theirs, scale in zip(found, exact, scales):
        assert (np.abs(ours - theirs) / nearby_largest(scale)).max() <= BOUND


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("spoiled", range(3), ids=["image", "weight", "gradient"])
@pytest.mark.parametrize("place", [(0, 0), (-1, -1), (1, 2)])
def test_an_infinity_reaches_only_the_sums_that_hold_it(value, spoiled, place, launched):
    arrays = operands((2, 70, 45, 18, 23, 1), np.random.default_rng(0).standard_normal)
    arrays[spoiled][(1, 40, *place)] = value
    found = all_three(flow, arrays, 1, "float32")
    assert launched.count("winograd") == 2 and "winograd_weight_grad" in launched
    with plain_sums():
        expected = all_three(flow, arrays, 1, "float32")
    assert sum(not np.isfinite(each).all() for each in expected) == 2
    for ours, plain in zip(found, expected):
        np.testing.assert_allclose(ours, plain, rtol=0, atol=1e-3)


def test_values_that_only_the_transforms_would_overflow():
    image, weight = flow.full((2, 64, 16, 16), 3e38), flow.full((64, 64, 3, 3), 2.0**-10)
    image[..., ::2] *= -1
    expected = torch.nn.functional.conv2d(*(torch.tensor(each.numpy()).double() for each in (image, weight)), padding=1)
    np.testing.assert_allclose(flow.nn.functional.conv2d(image, weight, padding=1).numpy(), expected, 0, 1e33)


def test_the_setting_turns_it_off(launched, monkeypatch):
    monkeypatch.setenv("BRAIDFLOW_WINOGRAD", "0")
    arrays = operands(CASES[0], lambda shape: np.random.default_rng(0).integers(-9, 10, shape))
    for ours, exact in zip(all_three(flow, arrays, 1, "float32"), all_three(torch, arrays, 1, "float64")):
        np.testing.assert_array_equal(ours, exact)
    assert "product" in launched and not any("winograd" in name for name in launched)


@pytest.mark.parametrize("dtype, step", [("float16", 2.0**-11), ("bfloat16", 2.0**-8)])
def test_narrow_types_are_rounded_once(dtype, step):
    arrays = operands(CASES[1], lambda shape: np.random.default_rng(0).integers(-4, 5, shape))
    for ours, exact in zip(all_three(flow, arrays, 1, dtype), all_three(torch, arrays, 1, "float64")):
        np.testing.assert_allclose(ours, exact, step, 1e-5 * np.abs(exact).max())


def test_a_compiled_step_fuses_epilogues(launched):
    def gradients(library, compiles):
        nn, random = library.nn, np.random.default_rng(0)
        layers = [(nn.Conv2d(*each, 3, padding=1), nn.BatchNorm2d(each[1]), nn.Tanh()) for each in ((40, 52), (52, 36))]
        model = nn.Sequential(*layers[0], *layers[1])
        for parameter in model.parameters():
            parameter.data = library.tensor(random.standard_normal(tuple(parameter.shape), np.float32) / 4)
        image = library.tensor(random.standard_normal((3, 40, 26, 27), np.float32))
        (library.compile(model) if compiles else model)(image).square().sum().backward()
        return [to_array(each.grad) for name, each in model.named_parameters() if name not in ("0.bias", "3.bias")]

    for ours, theirs in zip(gradients(flow, True), gradients(torch, False)):
        np.testing.assert_allclose(ours, theirs, 0, 1e-4 * np.abs(theirs).max())
    assert launched.count("winograd") == 3


def test_a_predictor_reads_packed_weights(launched, tmp_path):
    nn = flow.nn
    model = nn.Sequential(nn.Conv2d(70, 45, 3, padding=1), nn.ReLU(), nn.Conv2d(45, 64, 3)).eval()
    image = flow.randn(2, 70, 25, 30, generator=flow.Generator().manual_seed(0))
    image[1, 50, 7, 7] = np.inf
    flow.onnx.export(model, (image,), tmp_path / "model.onnx", input_names=["image"])
    with plain_sums():
        expected = model(image).detach().numpy()
    launched.clear()
    (found,) = flow.lite.Predictor(tmp_path / "model.onnx").run({"image": image.numpy()})
    assert launched.count("winograd") == 2
    np.testing.assert_allclose(found, expected, 0, 1e-5)
