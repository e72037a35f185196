"""The features in pairs: each pair trains as plain eager code does, or is refused clearly."""

import contextlib
import copy
import io
import itertools
import pickle

import numpy as np
import pytest

import braidflow as flow
import braidflow.testing
from braidflow import nn
from braidflow.sbp import broadcast, partial_sum, split
from braidflow.utils.checkpoint import checkpoint
from tests.distributed.ranks import run_ranks
from tests.jobs.switches import FEATURES, NUMERIC, STEPS, Trainer, expected, softsign, train
from tests.opkit.operators import multiply_keeping, scale_each

LOCAL = [each for each in FEATURES if each != "global"]
MANY = ("sparse", "custom", "recompute", "resume", "hooks")
LOCAL_CASES = [*itertools.combinations(LOCAL, 2), (*MANY, "graph"), (*MANY, "compile"), (*MANY, "graph", "autocast")]


def close(ours, theirs, tolerance=1e-5, note=""):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, err_msg=str(note))


def check(features, folder=None):
    features = frozenset(features)
    # A fused kernel skips roundings to bfloat16, and a partial sum adds some.
    rounds_apart = "autocast" in features and features & {"graph", "compile", "global"}
    for ours, theirs in zip(train(features, folder), expected(features & NUMERIC)):
        close(ours, theirs, 4e-3 if rounds_apart else 1e-5, sorted(features))


@pytest.mark.parametrize("features", LOCAL_CASES, ids="+".join)
def test_training(features):
    check(features)


def test_the_hooks_show_in_the_weights():
    assert np.abs(expected(frozenset({"hooks"}))[1] - expected(frozenset())[1]).max() > 0.1


def weights_after(trainer, steps=range(STEPS)):
    for number in steps:
        trainer.step(number)
    return trainer.weights()


def check_resuming(first, second, folder):
    """Half the steps with some features, and the rest with others."""
    before, after = Trainer(first), Trainer(second, seed=1)
    weights_after(before, range(STEPS // 2))
    flow.distributed.checkpoint.save(before.parts(), checkpoint_id=folder)
    flow.distributed.checkpoint.load(after.parts(), checkpoint_id=folder)
    close(weights_after(after, range(STEPS // 2, STEPS)), expected(frozenset())[1], note=(first, second))


def hooks_that_gather(features):
    """Their results are broadcast, whatever the gradient's SBP."""

    def after_up(module, inputs, output):
        output.register_hook(lambda grad: grad.cumsum(0).cumsum(1))

    up = (trainer := Trainer(features)).model.block.up
    up.register_forward_hook(after_up)
    up.weight.register_hook(lambda grad: grad.cumsum(0) - grad.mean(0))
    return weights_after(trainer)


def logged_sparse_gradients(features):
    trainer, log = Trainer({"sparse", *features}), []
    trainer.model.table.weight.register_hook(log.append)
    weights_after(trainer)
    assert len(log) == STEPS and all(each.is_sparse for each in log)
    return [each.to_dense().tolist() for each in log]


def sparse_gradient(table):
    table = table.detach().requires_grad_()
    ids = flow.tensor([1, 3, 1, 0], device=table.device)
    nn.functional.embedding(ids, table, padding_idx=0, sparse=True).sum().backward()
    return table.grad


def check_inspection(tensor, *copiers):
    holder = nn.Module()
    holder.register_buffer("held", tensor)
    wanted = tensor.to_dense().tolist()
    with flow.profiler.profile() as profile:
        doubled = tensor * 2
        flow.synchronize()
    assert "mul" in profile.key_averages().table()
    assert flow.memory.summary().startswith("allocated") and "tensor(" in repr(holder.state_dict())
    holder = copy.deepcopy(holder)
    holder.load_state_dict({"held": doubled})
    close(holder.held.to_dense().tolist(), np.array(wanted) * 2)
    for copier in (copy.copy, copy.deepcopy, *copiers):
        assert copier(tensor).to_dense().tolist() == wanted


def on_two_ranks(folder):
    for features in [*itertools.combinations(LOCAL, 1), (*MANY, "graph"), (*MANY, "compile", "autocast")]:
        check({"global", *features}, folder)
    check_resuming({"opencl", "sparse"}, {"global", "graph", "sparse"}, folder)
    check_resuming({"global", "sparse"}, {"opencl"}, folder)
    for features in ({"global"}, {"global", "graph"}, {"global", "compile"}):
        close(hooks_that_gather(features), hooks_that_gather(set()), note=features)
    close(logged_sparse_gradients({"global", "graph"}), logged_sparse_gradients(set()))
    whole = flow.arange(12.0).reshape(4, 3).to_global(flow.placement.all("cpu"), broadcast)
    rows, elsewhere = whole.to_global(sbp=split(0)), whole.to_global(flow.placement("cpu", [1]))
    for tensor in (rows, whole.to_global(sbp=partial_sum), sparse_gradient(rows), rows.to("opencl")):
        check_inspection(tensor)
    (leaf := rows.detach().requires_grad_()).register_hook(lambda grad: elsewhere)
    with pytest.raises(RuntimeError, match="a hook has changed the gradient"):
        leaf.sum().backward()


def test_global_tensors_with_each_feature(tmp_path):
    run_ranks(2, on_two_ranks, str(tmp_path), timeout=600)


def saved_and_loaded(tensor):
    flow.save(tensor, file := io.BytesIO())
    return flow.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("device", ["cpu", "opencl"])
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.filterwarnings("ignore:nonzero has no kernel")
def test_inspection(device, is_sparse):
    tensor = flow.arange(12.0).reshape(4, 3).to(device)
    tensor = sparse_gradient(tensor) if is_sparse else tensor
    check_inspection(tensor, saved_and_loaded, lambda tensor: pickle.loads(pickle.dumps(tensor)))


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_what_needs_dense_memory_says_so(device, tmp_path):
    gradient = sparse_gradient(flow.ones(4, 3, device=device))
    for use in (
        gradient.tolist,
        lambda: softsign(gradient),
        lambda: flow.save({"gradient": gradient}, tmp_path / "file.safetensors"),
        lambda: flow.distributed.checkpoint.save({"gradient": gradient}, checkpoint_id=tmp_path),
    ):
        with pytest.raises((TypeError, NotImplementedError), match="to_dense"):
            use()


@pytest.mark.parametrize(
    ("use", "device"), [("data_ptr", "cpu"), ("untyped_storage", "cpu"), ("share_memory_", "cpu"), ("tolist", "opencl")]
)
def test_a_tensor_left_over_from_a_trace_says_so(use, device):
    def fail(x):
        raise KeyError(x * 2)

    with pytest.raises(KeyError) as caught:
        flow.compile(fail)(flow.ones(2, device=device))
    with pytest.raises(RuntimeError, match="holds no values"):
        getattr(caught.value.args[0], use)()


def test_a_graph_hands_out_sparse_gradients():
    close(logged_sparse_gradients({"graph"}), logged_sparse_gradients(set()))


def test_a_compiled_sparse_result_shares_nothing():
    @flow.compile(fullgraph=True)
    def listed(rows, values):
        made = flow.sparse_coo_tensor(rows, values, (3, 2)).coalesce()
        return made, made * 2

    rows, values = flow.tensor([[2, 0, 2]]), flow.ones(3, 2)
    first, second = listed(rows, values)
    assert listed(rows, values * 5)[0].values().tolist() == [[5, 5], [10, 10]]
    rows.zero_(), values.zero_(), second._indices().zero_()
    assert first.indices().tolist() == [[0, 2]] and first.values().tolist() == [[1, 1], [2, 2]]


def test_assert_close_compares_sparse_tensors():
    gradient = sparse_gradient(flow.ones(4, 3))
    flow.testing.assert_close(gradient, gradient.coalesce())
    flow.testing.assert_close(gradient, gradient.to_dense(), check_layout=False)
    for other, message in [(gradient * 2, "not close"), (gradient.to_dense(), "layouts differ")]:
        with pytest.raises(AssertionError, match=message):
            flow.testing.assert_close(gradient, other)


def hooked(hidden):
    hidden.register_hook(lambda grad: -grad)


@pytest.mark.parametrize("watch", [hooked, flow.Tensor.retain_grad])
def test_a_compiled_function_that_watches_its_input_runs_eagerly(watch):
    def gradients(wrap):
        hidden = (leaf := flow.ones(2, requires_grad=True)) * 2
        (wrap(lambda x: watch(x) or x * 3)(hidden) + hidden).sum().backward()
        return leaf.grad.tolist(), hidden.retains_grad and hidden.grad.tolist()

    with pytest.warns(UserWarning, match="gradient of an outside tensor"):
        assert gradients(flow.compile) == gradients(lambda function: function)


@pytest.mark.parametrize("watch", [hooked, flow.Tensor.retain_grad, None])
def test_a_compiled_result_never_shows_a_part_of_its_gradient(watch):
    function = flow.compile(lambda x: (hidden := x * 2, hidden * 3, x * 5), fullgraph=True)

    def gradient(used):
        hidden, *others = function(leaf := flow.ones(1, requires_grad=True))
        loss = hidden * 7 + others[used]
        if watch is None:
            return flow.autograd.grad(loss, hidden)[0].item()
        watch(hidden), loss.backward()
        return hidden.grad.item() if hidden.retains_grad else (5 - leaf.grad.item()) / 2

    assert gradient(used=1) == 7
    with pytest.raises(RuntimeError, match="computes one result from another"):
        gradient(used=0)


def test_a_compiled_checkpoint_with_contexts():
    def run(x, **options):
        contexts = contextlib.nullcontext(), contextlib.nullcontext()
        return checkpoint(flow.square, x, use_reentrant=False, context_fn=lambda: contexts, **options)

    compiled, leaf = flow.compile(run, fullgraph=True), flow.tensor(3.0, requires_grad=True)
    with pytest.raises(RuntimeError, match="preserve_rng_state=False"):
        compiled(leaf)
    compiled(leaf, preserve_rng_state=False).backward()
    assert leaf.grad.item() == 6


@pytest.mark.parametrize(
    "wrap",
    [
        lambda function: function,
        flow.compile(fullgraph=True),
        lambda function: lambda x: checkpoint(function, x, use_reentrant=False),
    ],
)
@pytest.mark.parametrize(
    ("function", "gradient"),
    [
        (lambda x: multiply_keeping(x * 1, x)[0], 1),
        (lambda x: multiply_keeping(x * 1, x)[1], 6),
        (lambda x: scale_each([x, x], None, [2, 5])[1], 7),
        (lambda x: scale_each([x, x], x, [2, 5])[0][1], 5),
    ],
)
def test_a_custom_operator_with_an_unused_output(wrap, function, gradient):
    wrap(function)(leaf := flow.full((2,), 3.0, requires_grad=True)).sum().backward()
    assert leaf.grad.tolist() == [gradient] * 2
