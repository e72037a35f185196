import threading

import pytest
import torch

import braidflow as flow
from braidflow.nn import functional as F
from braidflow.utils.checkpoint import checkpoint
from tests.support import TOLERANCES, assert_matches, dtype_name


def both(function):
    assert function(flow) == function(torch)


def product_type(m):
    return dtype_name(m.ones(2, 2) @ m.ones(2, 2))


def status(m):
    return m.is_autocast_enabled("cpu"), str(m.get_autocast_dtype("cpu")).split(".")[1], product_type(m)


def test_nesting_and_setters():
    def program(m):
        seen = [status(m)]
        with m.autocast("cpu", m.float16, cache_enabled=False):
            seen += [status(m), m.is_autocast_enabled(), m.is_autocast_cache_enabled()]
            with m.autocast("cpu", enabled=False):
                seen.append(status(m))
                seen.append(m.amp.autocast("cpu")(status)(m))
                m.set_autocast_enabled("cpu", True)
                m.set_autocast_dtype("cpu", m.bfloat16)
                seen.append(status(m))
            with m.autocast("cuda", enabled=False):
                seen.append(status(m))
        with pytest.raises(RuntimeError), m.autocast("cpu"):
            m.ones(2, 3) @ m.ones(2, 3)
        return *seen, status(m), m.is_autocast_cache_enabled(), *map(m.amp.is_autocast_available, ["cpu", "meta"])

    both(program)


@pytest.mark.parametrize("m", [flow, torch])
@pytest.mark.parametrize("arguments", [lambda m: ["cuda"], lambda m: ["cpu", m.float64]])
def test_what_cannot_apply_warns(m, arguments):
    with pytest.warns(UserWarning, match="Disabling"), m.autocast(*arguments(m)):
        assert product_type(m) == "float32"


@pytest.mark.parametrize("m", [flow, torch])
@pytest.mark.parametrize(("device", "error"), [("meta", RuntimeError), ("abacus", RuntimeError), (0, ValueError)])
def test_bad_devices(m, device, error):
    with pytest.raises(error):
        m.autocast(device)


def test_older_spellings():
    with flow.cpu.amp.autocast():
        assert flow.is_autocast_cpu_enabled() and product_type(flow) == "bfloat16"
    with pytest.warns(UserWarning, match="CUDA"), flow.cuda.amp.autocast():
        assert product_type(flow) == "float32"
    assert flow.cpu.amp.GradScaler(8.0).get_scale() == 8


def test_what_is_left_alone():
    def program(m):
        x, meta = m.ones(2, 2), m.ones(2, 2, device="meta")
        with m.autocast("cpu"):
            results = [x.double() @ x.double(), x.long() @ x.long(), meta @ meta, m.mm(input=x, mat2=x)]
            exact = [m.mm(x + 2**-12, x, out=m.empty(2, 2)), x.clone().addmm_(x + 2**-12, x)]
        return [*map(dtype_name, results)], [each.tolist() for each in exact]

    both(program)


def test_each_thread_has_its_own():
    seen = []
    with flow.autocast("cpu", flow.float16):
        thread = threading.Thread(target=lambda: seen.append(status(flow)))
        thread.start()
        thread.join()
    assert seen == [(False, "bfloat16", "float32")]


def test_a_float32_region_of_a_graph():
    class Mixed(flow.nn.Graph):
        def build(self, x):
            with flow.autocast("cpu", enabled=False):
                exact = x @ x
            return exact, x @ x

    graph = Mixed()
    graph.config.enable_amp(dtype=flow.float16)
    assert [*map(dtype_name, graph(flow.ones(2, 2)))] == ["float32", "float16"]
    assert status(flow) == (False, "bfloat16", "float32")


@pytest.mark.parametrize("compiled", [False, True])
def test_attention_takes_mixed_types(compiled):
    """Rotary embeddings leave the query and key in float32, and the value narrow."""
    torch.manual_seed(0)
    arrays = [*torch.randn(3, 2, 2, 5, 8).numpy(), torch.randn(5, 5).numpy()]

    def program(m):
        query, key, value, mask = (m.tensor(each, requires_grad=each.ndim == 4) for each in arrays)
        attend = m.nn.functional.scaled_dot_product_attention
        attend = flow.compile(attend, fullgraph=True) if compiled and m is flow else attend
        with m.autocast("cpu"):
            result = attend(query, key, value.bfloat16(), attn_mask=mask)
        return result, m.autograd.grad(result.sum(), [query, key, value])

    assert_matches(program(flow), program(torch), tolerance=TOLERANCES["bfloat16"])


def test_a_changed_weight_is_cast_again():
    weight, x = flow.ones(1, 1, requires_grad=True), flow.ones(1, 1)
    with flow.autocast("cpu"):
        F.linear(x, weight)
        weight.data.mul_(2)
        assert F.linear(x, weight).item() == 2


def test_backward_ignores_autocast():
    x = flow.full((2, 2), 1 + 2**-12, requires_grad=True)
    loss = x.mm(x).sum()
    with flow.autocast("cpu"):
        loss.backward()
        assert flow.is_autocast_enabled("cpu")
    assert x.grad.tolist() == [[4 + 2**-10] * 2] * 2


def network(m):
    nn = m.nn
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.ConvTranspose2d(8, 4, 2), nn.GroupNorm(2, 4)]
    return nn.Sequential(*layers, nn.AvgPool2d(2), nn.Flatten(), nn.Linear(36, 16), nn.LayerNorm(16), nn.Linear(16, 5))


@pytest.mark.parametrize("narrow", ["bfloat16", "float16"])
def test_a_network_with_float32_weights(narrow):
    torch.manual_seed(0)
    weights, images = network(torch).state_dict(), torch.randn(6, 3, 8, 8).numpy()

    def program(m):
        model = network(m)
        model.load_state_dict({name: m.tensor(value.numpy()) for name, value in weights.items()})
        with m.autocast("cpu", getattr(m, narrow)):
            scores = model(m.tensor(images))
            loss = m.nn.functional.cross_entropy(scores, m.arange(6) % 5, m.ones(5))
        loss.backward()
        with m.autocast("cpu", getattr(m, narrow)), m.no_grad():
            later = model.eval()(m.tensor(images))
        return scores, loss, later, [each.grad for each in model.parameters()], [*model.buffers()]

    assert_matches(program(flow), program(torch), tolerance=TOLERANCES[narrow])


@pytest.mark.parametrize(("cast_inputs", "enabled"), [(None, True), ("float32", True), ("float32", False)])
def test_custom_functions(cast_inputs, enabled):
    def program(m):
        seen = []

        class Double(m.autograd.Function):
            @staticmethod
            @m.amp.custom_fwd(device_type="cpu", cast_inputs=cast_inputs and getattr(m, cast_inputs))
            def forward(ctx, x, others):
                seen.append([status(m), dtype_name(x), *map(dtype_name, others)])
                return x * 2

            @staticmethod
            @m.amp.custom_bwd(device_type="cpu")
            def backward(ctx, grad):
                seen.append(status(m))
                return grad * 2, None

        x = m.ones(2, dtype=m.float16, requires_grad=True)
        with m.autocast("cpu", m.float16, enabled):
            result = Double.apply(x, [x.detach(), x.long()])
        result.sum().backward()
        return seen, dtype_name(result), dtype_name(x.grad), x.grad.tolist()

    both(program)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_runs_again_in_the_same_types(reentrant):
    def gradients(call):
        flow.manual_seed(0)
        model, x = network(flow), flow.randn(6, 3, 8, 8, requires_grad=True)
        with flow.autocast("cpu", flow.float16):
            loss = call(model, x).square().sum()
        loss.backward()
        return [x.grad.tolist(), [each.grad.tolist() for each in model.parameters()]]

    assert gradients(lambda model, x: checkpoint(model, x, use_reentrant=reentrant)) == gradients(lambda f, x: f(x))


@pytest.mark.parametrize("inside", [False, True])
def test_compile_follows_eager(inside):
    def results(wrap):
        flow.manual_seed(0)
        model, x, found = network(flow), flow.randn(6, 3, 8, 8), []
        function = wrap(flow.autocast("cpu")(lambda x: model(x)) if inside else model)
        for enabled in (True, False, True):
            with flow.autocast("cpu", enabled=enabled):
                scores = function(x)
            found += [scores, *flow.autograd.grad(scores.float().square().mean(), [*model.parameters()])]
        return found

    compiled, eager = results(lambda function: flow.compile(function, fullgraph=True)), results(lambda same: same)
    assert {each.dtype for each in eager} == {flow.bfloat16, flow.float32}
    flow.testing.assert_close(compiled, eager, rtol=3e-2, atol=3e-2)
