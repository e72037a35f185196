import math

import pytest
import torch
import torch.nn.functional as F

import braidflow as flow
from tests.nn.pairs import values
from tests.support import assert_matches


def reference(state, x):
    """A training-mode ResNet in PyTorch, whose structure comes from the state dict's keys alone."""

    def unit(x, conv, norm, stride=1):
        weight = state[f"{conv}.weight"]
        x = F.conv2d(x, weight, None, stride, weight.shape[-1] // 2, 1, x.shape[1] // weight.shape[1])
        return F.batch_norm(
            x, *(state[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias")), True
        )

    x = F.max_pool2d(unit(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in [key.removesuffix(".conv1.weight") for key in state if key.endswith(".conv1.weight")]:
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        out = x
        for number, step in enumerate((1, stride, 1) if f"{block}.conv3.weight" in state else (stride, 1), 1):
            out = unit(out.relu(), f"{block}.conv{number}", f"{block}.bn{number}", step)
        if f"{block}.downsample.0.weight" in state:
            x = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (out + x).relu()
    return F.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"])


@pytest.fixture(scope="module")
def resnet50():
    flow.manual_seed(0)
    return flow.models.resnet50(zero_init_residual=True)


@pytest.mark.parametrize(
    "name, options, count",
    [
        ("resnet18", {}, 11_689_512),
        ("resnet34", {}, 21_797_672),
        ("resnet50", {}, 25_557_032),
        ("resnet101", {}, 44_549_160),
        ("resnet152", {}, 60_192_808),
        ("resnet50", {"groups": 32, "width_per_group": 4}, 25_028_904),
    ],
)
def test_parameter_counts_are_the_published_ones(name, options, count):
    assert sum(each.numel() for each in getattr(flow.models, name)(**options).parameters()) == count


def test_keys_come_in_torchvisions_order(resnet50):
    weights = [key.removesuffix(".weight") for key in resnet50.state_dict() if key.endswith(".weight")]
    first_block = "conv1 bn1 conv2 bn2 conv3 bn3 downsample.0 downsample.1".split()
    assert weights[:11] == ["conv1", "bn1", *(f"layer1.0.{name}" for name in first_block), "layer1.1.conv1"]
    assert weights[-2:] == ["layer4.2.bn3", "fc"] and len(resnet50.state_dict()) == 320


def test_initial_values(resnet50):
    block = resnet50.layer3[1]
    assert block.conv3.weight.detach().numpy().std() == pytest.approx(math.sqrt(2 / 1024), rel=0.02)
    assert set(block.bn2.weight.tolist()) == {1} and set(block.bn3.weight.tolist()) == {0}


@pytest.mark.parametrize(
    "block, options", [(flow.models.BasicBlock, {}), (flow.models.Bottleneck, {"groups": 2, "width_per_group": 4})]
)
def test_a_training_step_matches_pytorch(block, options):
    flow.manual_seed(0)
    model = flow.models.ResNet(block, (2, 1, 1, 1), num_classes=5, **options).double()
    state = {key: torch.tensor(value.clone().numpy()) for key, value in model.state_dict().items()}
    trained = [state[name].requires_grad_() for name, _ in model.named_parameters()]
    images, labels = values(3, 3, 40, 40), [0, 4, 2]
    ours = flow.nn.CrossEntropyLoss()(model(flow.tensor(images)), flow.tensor(labels))
    theirs = F.cross_entropy(reference(state, torch.tensor(images)), torch.tensor(labels))
    ours.backward(), theirs.backward()
    assert_matches((ours, [each.grad for each in model.parameters()]), (theirs, [each.grad for each in trained]))
    assert_matches(model.layer4[0].bn2.running_var, state["layer4.0.bn2.running_var"])


def test_dilation_keeps_the_resolution():
    model = flow.models.ResNet(flow.models.Bottleneck, (1, 1, 2, 2), replace_stride_with_dilation=[False, True, True])
    assert [block.conv2.dilation[0] for block in (*model.layer3, *model.layer4)] == [1, 2, 2, 4]
    features = flow.nn.Sequential(*list(model.children())[:-2]).to("meta")
    assert features(flow.empty(2, 3, 64, 64, device="meta")).shape == (2, 2048, 8, 8)


@pytest.mark.parametrize("options", [{"weights": "DEFAULT"}, {"groups": 2}, {"replace_stride_with_dilation": [True]}])
def test_unsupported_options_raise(options):
    with pytest.raises(ValueError):
        flow.models.resnet18(**options)
