"""Attention at sizes that cross the kernels' blocks and spans, and what the sample table cannot compare."""

import math

import numpy as np
import pytest
import torch

import braidflow as flow
from braidflow.backends.cpu.attention import launch
from braidflow.ops.attention import ATTENTION, ATTENTION_BACKWARD
from tests.graph.support import assert_close
from tests.support import TOLERANCES, assert_matches, to_array

attend = flow.nn.functional.scaled_dot_product_attention


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def operands(batch, queries, keys, width, value_width):
    shapes = [(queries, width), (keys, width), (keys, value_width), (queries, value_width)]
    return [normal(*batch, *shape, seed=seed) for seed, shape in enumerate(shapes)]


def run(library, arrays, dtype="float32", mask=None, function=None, **options):
    """The result and the three gradients. The last array is the result's gradient."""
    *inputs, grad = (library.tensor(each).to(getattr(library, dtype)) for each in arrays)
    if mask is not None:
        options["attn_mask"] = library.tensor(mask) if mask.dtype == bool else library.tensor(mask).to(grad.dtype)
    function = function or library.nn.functional.scaled_dot_product_attention
    result = function(*(each.requires_grad_() for each in inputs), **options)
    return [result, *library.autograd.grad(result, inputs, grad)]


def compare(arrays, dtype="float32", **options):
    rounded = [to_array(torch.tensor(each).to(getattr(torch, dtype))) for each in arrays]
    ours, theirs = run(flow, rounded, dtype, **options), run(torch, rounded, "float64", **options)
    assert_matches([each.double() for each in ours], theirs, tolerance=TOLERANCES[dtype])


@pytest.fixture(params=[1, 64], ids=["whole_heads", "split_heads"])
def cores(request, monkeypatch):
    monkeypatch.setattr(launch, "_cores", lambda: request.param)
    monkeypatch.setattr(launch, "_TASKS_PER_CORE", 1)
    monkeypatch.setattr(launch, "_LONGEST_SPAN", 128)
    monkeypatch.setattr(launch, "_MOST_PARTS", 2)
    for op in (ATTENTION, ATTENTION_BACKWARD):
        monkeypatch.setattr(op, "plans", {})


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [(256, 256, 64, 64), (65, 63, 64, 50), (131, 401, 33, 60), (401, 70, 128, 120), (1, 200, 64, 64), (70, 1, 1, 64)],
)
def test_blocks_spans_and_tails(cores, sizes, causal):
    compare(operands((2,), *sizes), is_causal=causal)


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "float16"])
def test_other_types(cores, dtype):
    compare(operands((2,), 150, 150, 64, 64), dtype, is_causal=True)


@pytest.mark.parametrize("shape", [(70, 131), (2, 1, 1, 131), (2, 3, 70, 131), (1, 3, 70, 1)])
@pytest.mark.parametrize("boolean", [False, True])
def test_masks(shape, boolean):
    compare(operands((2, 3), 70, 131, 64, 64), mask=normal(*shape) > 0 if boolean else normal(*shape))


@pytest.mark.parametrize("boolean", [False, True])
def test_a_query_with_every_key_masked_gives_zeros_and_adds_nothing_to_gradients(boolean):
    arrays, allowed = operands((1, 2), 70, 131, 64, 64), np.ones((70, 131), bool)
    allowed[3] = allowed[69] = allowed[5, :128] = False
    mask = allowed if boolean else np.where(allowed, 0, -math.inf)
    compare(arrays, mask=mask)
    result, of_query, *others = run(flow, arrays, mask=mask)
    assert not result[..., [3, 69], :].any() and not of_query[..., [3, 69], :].any()
    assert all(each.isfinite().all() for each in others)


def test_a_row_of_huge_negative_numbers_attends_evenly_in_both_directions():
    arrays, mask = operands((), 70, 131, 64, 64), np.full((70, 131), np.finfo(np.float32).min)
    result, _, _, of_value = run(flow, arrays, mask=mask)
    np.testing.assert_allclose(to_array(result), np.tile(arrays[2].mean(0), (70, 1)), atol=1e-5)
    np.testing.assert_allclose(to_array(of_value), np.tile(arrays[3].sum(0) / 131, (131, 1)), atol=1e-5)


@pytest.mark.parametrize("boolean", [False, True])
def test_blocks_that_a_mask_hides_or_leaves_alone(cores, boolean):
    distance = np.arange(330)[:, None] - np.arange(300)
    band = (distance >= 0) & (distance < 150)
    band[0, 299] = True
    compare(operands((2,), 330, 300, 64, 64), mask=band if boolean else np.where(band, 0, -math.inf))


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16"])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (7, 5, 3), (64, 64, 64), (131, 33, 70), (401, 128, 200)])
def test_one_query_over_a_cache(sizes, dtype):
    compare(operands((2, 3), 1, *sizes), dtype)


@pytest.mark.parametrize("boolean", [False, True])
def test_one_query_over_a_cache_that_is_partly_hidden(boolean):
    allowed = np.zeros((4, 1, 1, 300), bool)
    allowed[0, ..., :70] = allowed[1, ..., 200:] = allowed[2, ..., [3, 299]] = True
    mask = allowed if boolean else np.where(allowed, normal(4, 1, 1, 300), -math.inf)
    compare(operands((4, 2), 1, 300, 40, 24), mask=mask)


def test_one_query_with_shared_heads_large_scores_and_a_nan():
    query, (_, key, value, _) = normal(2, 6, 1, 16).round() * 8, operands((2, 2), 1, 200, 16, 16)
    key = key.round()
    key[1, 0, 130, 2] = math.nan
    ours, theirs = (
        library.nn.functional.scaled_dot_product_attention(
            *(library.tensor(each).float() for each in (query, key, value)), scale=4.0, enable_gqa=True
        )
        for library in (flow, torch)
    )
    assert ours.isnan().all(-1).flatten().tolist() == [False] * 6 + [True] * 3 + [False] * 3
    assert_matches(ours, theirs)


def test_a_mask_and_is_causal_both_apply():
    compare(operands((2, 3), 70, 131, 64, 64), mask=normal(70, 131), is_causal=True)


def test_scores_far_from_zero():
    query, key, value, grad = operands((2,), 70, 131, 64, 64)
    arrays = [query.round() * 8, key.round(), value, grad]
    assert_matches(run(flow, arrays, scale=4.0)[0], run(torch, arrays, scale=4.0)[0])


@pytest.mark.parametrize("causal", [False, True])
def test_dropout_is_one_mask_in_both_directions(cores, causal):
    arrays = operands((2,), 70, 131, 64, 64)
    flow.manual_seed(3)
    shown = run(flow, [*arrays[:2], np.stack([np.eye(131)] * 2), np.ones((2, 70, 131))], dropout_p=0.25)[0]
    kept = torch.tensor(to_array(shown) != 0)
    assert abs(kept.float().mean() - 0.75) < 0.02
    for dim in range(3):
        assert abs((kept == kept.roll(1, dim)).float().mean() - (0.75**2 + 0.25**2)) < 0.02

    def with_that_mask(query, key, value):
        hidden = torch.full((70, 131), -math.inf).triu(1) if causal else 0
        return ((query @ key.mT / 8 + hidden).softmax(-1) * kept / 0.75) @ value

    flow.manual_seed(3)
    assert_matches(run(flow, arrays, dropout_p=0.25, is_causal=causal), run(torch, arrays, function=with_that_mask))


def test_dropout_draws_the_same_when_decomposed():
    def gradients(learned_mask, create_graph):
        flow.manual_seed(4)
        *inputs, grad = (flow.tensor(each, dtype=flow.float32) for each in operands((2,), 70, 67, 64, 64))
        mask = flow.zeros(70, 67, requires_grad=learned_mask)
        result = attend(*(each.requires_grad_() for each in inputs), mask, 0.5)
        return result, *flow.autograd.grad(result, inputs, grad, create_graph=create_graph)

    assert_close(gradients(True, False), gradients(False, False))
    assert_close(gradients(False, True), gradients(False, False))


def test_dropout_of_everything_gives_zeros():
    assert not any(each.any() for each in run(flow, operands((2,), 70, 67, 64, 64), dropout_p=1.0))


@pytest.mark.parametrize("heads", [4, 2])
def test_heads_join_again_without_a_copy(heads):
    query = flow.randn(2, 70, 4, 64).transpose(1, 2).requires_grad_()
    key = flow.randn(2, 33, heads, 64).transpose(1, 2).requires_grad_()
    result = attend(query, key, key, enable_gqa=True)
    gradients = flow.autograd.grad(result, (query, key), flow.ones_like(result))
    assert all(each.transpose(1, 2).is_contiguous() for each in (result, *gradients[: 1 + (heads == 4)]))


def test_the_scores_are_never_stored():
    inputs = [flow.randn(1, 2048, 64, requires_grad=True) for _ in range(3)]
    flow.synchronize()
    flow.memory.reset_peak()
    before = flow.memory.allocated()
    attend(*inputs, is_causal=True).sum().backward()
    assert flow.memory.peak() - before < 2048 * 2048 * 4


def test_results_do_not_depend_on_the_threads():
    arrays, threads, found = operands((1,), 300, 300, 64, 64), flow.get_num_threads(), []
    try:
        for count in (1, 3):
            flow.set_num_threads(count)
            found.append(run(flow, arrays, is_causal=True))
    finally:
        flow.set_num_threads(threads)
    assert all(flow.equal(*pair) for pair in zip(*found))


@pytest.mark.parametrize("options", [{"is_causal": True}, {"dropout_p": 0.3}, {"mask": normal(70, 67) > 0}])
def test_compiled_equals_eager(options):
    arrays, compiled = (
        operands((2, 3), 70, 67, 64, 64),
        flow.compile(lambda *given, **named: attend(*given, **named), fullgraph=True),
    )
    found = []
    for function in (compiled, attend):
        flow.manual_seed(5)
        found.append([run(flow, arrays, function=function, **options) for _ in range(2)])
    assert_close(*found)
