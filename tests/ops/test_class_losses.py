import math

import pytest

import braidflow as flow
from braidflow.nn import functional as F
from braidflow.tensor import memory


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "loss, options", [(F.nll_loss, {}), (F.cross_entropy, {}), (F.cross_entropy, {"label_smoothing": 0.3})]
)
def test_an_ignored_sample_changes_nothing_whatever_its_scores(loss, options, weighted, reduction):
    flow.manual_seed(0)
    options = {"weight": flow.rand(5) if weighted else None, "reduction": reduction, **options}
    kept = flow.randn(3, 5, requires_grad=True)
    padded = flow.cat([kept.detach(), flow.full((1, 5), -math.inf), flow.full((1, 5), math.nan)]).requires_grad_()
    expected = loss(kept, flow.tensor([4, 0, 2]), **options)
    actual = loss(padded, flow.tensor([4, 0, 2, -100, -100]), **options)
    (expected + actual).backward()
    assert actual.item() == expected.item()
    assert padded.grad.tolist() == kept.grad.tolist() + [[0] * 5] * 2


@pytest.mark.parametrize("label", [5, -1, 2**62])
@pytest.mark.parametrize("place", [0, 36])
def test_a_bad_label_is_named(label, place):
    labels = flow.zeros(37, dtype=flow.int64)
    labels[place] = label
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds for 5 classes"):
        F.cross_entropy(flow.zeros(37, 5), labels, flow.ones(5)).item()


def test_training_reads_no_values_on_the_calling_thread(monkeypatch):
    scores, labels = flow.zeros(16, 1000, requires_grad=True), flow.zeros(16, dtype=flow.int64)
    with monkeypatch.context() as patch:
        patch.delattr(memory, "array_view")
        F.cross_entropy(scores, labels, label_smoothing=0.1).backward()
    assert scores.grad[0, 0].item() == pytest.approx((1e-3 - 0.9 - 1e-4) / 16)


def test_the_loss_may_be_scaled_in_place():
    scores = flow.zeros(1, 2, requires_grad=True)
    loss = F.cross_entropy(scores, flow.tensor([0]))
    loss /= 4
    loss.backward()
    assert scores.grad.tolist() == [[-0.125, 0.125]]
