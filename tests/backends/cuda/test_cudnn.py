"""cuDNN's convolution, batch norm and attention, compared with the CPU.

Each comparison runs on a GPU, and also without one, on OpenCL. There the installed front end takes and validates each
description, but PyTorch's CPU ops compute what it describes. That checks the layouts and the kernels around each call.
It is no evidence that cuDNN runs.
"""

import collections
import concurrent.futures
import subprocess
import sys
import types

import numpy as np
import pytest
import torch

import braidflow as flow
import braidflow.nn.functional as F
from braidflow.backends.common.program import GPU_SCHEDULES
from braidflow.backends.cuda import libraries
from braidflow.backends.cuda.cudnn_loader import load_cudnn
from braidflow.backends.cuda.libraries import attention, batch_norm, convolution, cudnn_graphs
from braidflow.backends.cuda.libraries.cudnn_graphs import NUMBER, Call, Port, Problem, describe
from braidflow.backends.drivers import driver_of
from braidflow.core.convolution import Convolution
from braidflow.core.meta import number_meta
from braidflow.core.op import forget_plans
from braidflow.graph import tracer
from braidflow.graph.inference import patterns
from braidflow.graph.ir import Value
from braidflow.ops.attention import ATTENTION
from braidflow.tensor.execution import composite

CONVOLUTIONS = {"conv_fprop", "conv_dgrad", "conv_wgrad"}
# Of the largest value: some roundings of the type, or for float32 a sum in another order.
TOLERANCES = {flow.float32: 1e-4, flow.float16: 4e-3, flow.bfloat16: 3e-2}


def _convolution(name, form, shape, image=None, weight=None, loss=None, filter=None):
    options = [*form[:3]]
    if name == "conv_fprop":
        return [torch.convolution(image, weight, None, *options, False, [0], image.shape[1] // weight.shape[1])]
    image, filter = (torch.zeros(shape) if each is None else each for each in (image, filter))
    options += [False, [0], image.shape[1] // filter.shape[1], [True, True, False]]
    return [torch.ops.aten.convolution_backward(loss, image, filter, None, *options)[name == "conv_wgrad"]]


def _batchnorm(input, scale, bias, epsilon):
    variance, mean = torch.var_mean(input, (0, 2, 3), correction=0, keepdim=True)
    return (input - mean) * (variance + epsilon).rsqrt() * scale + bias, mean, (variance + epsilon).rsqrt()


def _batchnorm_backward(grad, input, scale, mean, inv_variance):
    vectors = scale.flatten(), None, None, mean.flatten(), inv_variance.flatten()
    return torch.ops.aten.native_batch_norm_backward(
        grad.contiguous(), input.contiguous(), *vectors, True, 0, [True] * 3
    )


def _scores(causal, q, k, attn_scale):
    scores = q @ k.mT * attn_scale
    return scores.masked_fill(torch.ones_like(scores, dtype=bool).triu(1), -torch.inf) if causal else scores


def _sdpa(causal, q, k, v, attn_scale):
    scores = _scores(causal, q, k, attn_scale)
    return scores.softmax(-1) @ v, scores.logsumexp(-1, True)


def _sdpa_backward(causal, deterministic, q, k, v, o, dO, stats, attn_scale):
    weights = (_scores(causal, q, k, attn_scale) - stats).exp()
    slopes = weights * (dO @ v.mT - (dO * o).sum(-1, True)) * attn_scale
    return slopes @ k, slopes.mT @ q, weights.mT @ dO


def _compute_on_the_host(call, **operands):
    """It knows the memory by the ports alone, as cuDNN does."""
    problem, memory, views = call.problem, {}, {}
    for name, port in problem.ports.items():
        if port.is_number:
            views[name] = operands[name]
            continue
        span = 1 + sum((size - 1) * stride for size, stride in zip(port.shape, port.strides))
        memory[name] = np.empty(span * port.dtype.itemsize, np.uint8)
        call.driver.read(operands[name][0], memory[name], operands[name][1])
        element = getattr(torch, str(port.dtype).split(".")[-1])
        views[name] = torch.from_numpy(memory[name]).view(element).as_strided(port.shape, port.strides)
    inputs = {name: views[name] if port.is_number else views[name].float() for name, port in problem.inputs}
    if problem.operation.name in CONVOLUTIONS:
        results = _convolution(problem.operation.name, *problem.attributes, views["result"].shape, **inputs)
    else:
        results = globals()[f"_{problem.operation.name}"](*problem.attributes, **inputs)
    for (name, port), result in zip(problem.outputs, results, strict=True):
        views[name].copy_(result.reshape(port.shape) if result.ndim == 1 else result)
        call.driver.write(staged := call.driver.new_buffer(memory[name].size), memory[name])
        call.driver.copy(operands[name], (staged, 0), memory[name].size)


@pytest.fixture(params=["opencl", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request, monkeypatch):
    """A device, and the calls that cuDNN has been given there."""
    calls, run = [], Call.run
    if request.param == "opencl":
        driver, run = driver_of(flow.empty(0, device="opencl").device), _compute_on_the_host
        products = {name: each for name, each in libraries.PRODUCTS.items() if "convolution" in name}
        monkeypatch.setattr(driver, "products", products)
        monkeypatch.setattr(driver, "schedules", collections.ChainMap(libraries.SCHEDULES, GPU_SCHEDULES))
    monkeypatch.setattr(Call, "run", lambda call, **operands: (calls.append(call), run(call, **operands)))
    monkeypatch.setattr(flow.backends.cudnn, "allow_tf32", False)
    forget_plans()
    yield types.SimpleNamespace(
        device=request.param, calls=calls, used=lambda: {call.problem.operation.name for call in calls}
    )
    forget_plans()


def values(device, function, shapes, element):
    """The result, and the gradient of each input."""
    generator = np.random.default_rng(0)

    def normal(shape):
        return flow.tensor(generator.standard_normal(tuple(shape), np.float32)).to(element).to(device)

    inputs = [normal(shape).requires_grad_() for shape in shapes]
    result = function(*inputs)
    return [result.detach(), *flow.autograd.grad(result, inputs, normal(result.shape))]


def assert_close(found, expected, element):
    for one, other in zip(found, expected, strict=True):
        assert (one.dtype, one.shape) == (other.dtype, other.shape)
        one, other = one.cpu().float().numpy(), other.float().numpy()
        np.testing.assert_allclose(one, other, 0, TOLERANCES[element] * np.abs(other).max(), equal_nan=False)


def compare(place, function, shapes, element=flow.float32):
    assert_close(values(place.device, function, shapes, element), values("cpu", function, shapes, element), element)


@pytest.mark.parametrize(
    "function, shapes, element",
    [
        (lambda x, w: F.conv1d(x, w, None, 2, 1), [(2, 8, 9), (16, 8, 3)], flow.float32),
        (
            lambda x, w, b: F.conv2d(x, w, b, (2, 1), (1, 2), (1, 2), 2),
            [(2, 8, 7, 6), (16, 4, 3, 2), (16,)],
            flow.float32,
        ),
        (lambda x, w: F.conv2d(x, w, padding=1, groups=8), [(2, 8, 5, 6), (8, 1, 3, 3)], flow.float32),
        (F.conv3d, [(2, 8, 4, 5, 3), (8, 8, 2, 3, 1)], flow.float32),
        (lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1, 2), [(2, 8, 4, 3), (8, 8, 3, 3)], flow.float32),
        (F.conv2d, [(2, 8, 5, 5), (16, 8, 1, 1)], flow.float16),
    ],
    ids=["line", "groups", "depthwise", "volume", "transposed", "half"],
)
def test_convolution(place, function, shapes, element):
    compare(place, function, shapes, element)
    assert place.used() == CONVOLUTIONS


def test_a_graph_applies_its_epilogue_after_the_library_at_each_replay(place):
    def function(image, weight):
        return F.conv2d(image, weight, padding=1).relu()

    compiled = flow.compile(function)
    for _ in range(3):
        inputs = [flow.randn(2, 8, 5, 5), flow.randn(8, 8, 3, 3)]
        assert_close([compiled(*(each.to(place.device) for each in inputs))], [function(*inputs)], flow.float32)
    assert place.used() == {"conv_fprop"}


def test_threads_share_a_plan(place):
    shapes = [(2, 8, 9), (16, 8, 3)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda _: values(place.device, F.conv1d, shapes, flow.float32), range(8)):
            assert_close(found, values("cpu", F.conv1d, shapes, flow.float32), flow.float32)
    assert len(place.calls) == 8 * 3


@pytest.mark.parametrize("reason", ["off", "missing", "refused", "float64", "output padding"])
def test_a_declined_convolution_runs_as_a_generated_kernel(place, monkeypatch, reason):
    def refuse(*arguments):
        raise load_cudnn().cudnnGraphNotSupportedError("no engine")

    if reason == "off":
        monkeypatch.setattr(flow.backends.cudnn, "enabled", False)
    elif reason == "missing":
        monkeypatch.setattr(cudnn_graphs, "load_cudnn", lambda: None)
    elif reason == "refused":
        monkeypatch.setattr(cudnn_graphs, "describe", refuse)
    inputs = [
        flow.randn(shape, dtype=flow.float64 if reason == "float64" else None) for shape in [(1, 2, 5), (2, 3, 2)]
    ]
    options = {"dilation": 2, "output_padding": int(reason == "output padding")}
    found = F.conv_transpose1d(*(each.to(place.device) for each in inputs), **options)
    assert_close([found], [F.conv_transpose1d(*inputs, **options)], flow.float32)
    assert not place.calls


@pytest.mark.parametrize(
    "shapes, layout, enabled",
    [
        ([(4, 8, 3, 5), (8,), (8,)], flow.channels_last, True),
        ([(4, 8, 3, 5), (8,), (8,)], flow.contiguous_format, True),
        ([(6, 8)], flow.contiguous_format, True),
        ([(6, 8)], flow.contiguous_format, False),
    ],
)
def test_batch_norm(place, monkeypatch, shapes, layout, enabled):
    monkeypatch.setattr(flow.backends.cudnn, "enabled", enabled)
    running = []

    def function(input, *affine):
        running.append([flow.zeros(8, device=input.device), flow.ones(8, device=input.device)])
        return F.batch_norm(input.contiguous(memory_format=layout), *running[-1], *affine, training=True, eps=0.01)

    compare(place, function, shapes)
    assert_close(*running, flow.float32)
    assert place.used() == ({"batchnorm", "batchnorm_backward"} if enabled else set())


def _split_heads(packed):
    return F.scaled_dot_product_attention(*packed.permute(2, 0, 3, 1, 4).unbind(), is_causal=True)


@pytest.mark.parametrize(
    "function, shapes, element",
    [
        (_split_heads, [(2, 24, 3, 2, 16)], flow.float16),
        (lambda *all: F.scaled_dot_product_attention(*all, scale=-0.2), [(5, 16), (7, 16), (7, 16)], flow.bfloat16),
        (
            lambda *all: F.scaled_dot_product_attention(*all, enable_gqa=True),
            [(2, 4, 5, 16), (2, 2, 7, 16), (2, 2, 7, 16)],
            flow.float16,
        ),
    ],
    ids=["packed", "flat", "shared keys"],
)
def test_attention(place, function, shapes, element):
    compare(place, function, shapes, element)
    assert place.used() == {"sdpa", "sdpa_backward"}


def test_attention_backward_takes_the_statistics_of_a_decomposed_forward(place, monkeypatch):
    def function(*inputs):
        with monkeypatch.context() as patch:
            patch.setattr(flow.backends.cudnn, "enabled", False)
            return F.scaled_dot_product_attention(*inputs)

    compare(place, function, [(2, 8, 16)] * 3, flow.float16)
    assert place.used() == {"sdpa_backward"}


@pytest.mark.parametrize("is_masked", [False, True])
def test_a_graph_keeps_only_the_attention_that_is_taken(place, monkeypatch, is_masked):
    emitted, emit = [], tracer.Tracer.emit
    monkeypatch.setattr(tracer.Tracer, "emit", lambda self, op, *rest: emitted.append(op.name) or emit(self, op, *rest))
    inputs = [*flow.randn(3, 2, 8, 16).half(), *[flow.rand(8, 8) > 0.3] * is_masked]
    compiled = flow.compile(lambda *inputs: F.scaled_dot_product_attention(*inputs))
    for _ in range(3):
        found = compiled(*(each.to(place.device) for each in inputs))
        assert_close([found], [F.scaled_dot_product_attention(*inputs)], flow.float16)
    assert ("scaled_dot_product_attention" in emitted) is not is_masked
    assert place.used() == (set() if is_masked else {"sdpa"})


@pytest.mark.parametrize("element, width, p", [(flow.float32, 16, 0), (flow.float16, 12, 0), (flow.float16, 16, 0.5)])
def test_attention_that_cudnn_cannot_do_is_declined(place, element, width, p):
    layout = flow.empty(2, 8, width, dtype=element, device=place.device)._layout
    dropout = [*map(number_meta, (1, 1, 1, 2.0))] if p else [None] * 4
    found = composite(ATTENTION, [layout] * 3 + [None, number_meta(1.0), *dropout], (False, None))
    assert found is ATTENTION.decomposition


def test_the_predictor_looks_for_only_the_attention_that_is_taken(place):
    def is_wanted(element, is_masked):
        return patterns._has_attention(
            Value(flow.empty(2, 8, 16, dtype=element, device=place.device)._layout), 16, 8, is_masked
        )

    assert is_wanted(flow.float16, False) and not is_wanted(flow.float16, True) and not is_wanted(flow.float32, False)


def test_a_broken_installation_warns_and_declines(place, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("a library is lost")

    monkeypatch.setattr(cudnn_graphs, "describe", fail)
    inputs = flow.randn(1, 2, 6), flow.randn(2, 3, 2)
    with pytest.warns(RuntimeWarning, match="conv_dgrad runs without cuDNN.*a library is lost"):
        found = F.conv_transpose1d(*(each.to(place.device) for each in inputs), dilation=2)
    assert_close([found], [F.conv_transpose1d(*inputs, dilation=2)], flow.float32)


def test_convolution_with_every_switch_on(place, monkeypatch):
    assert flow.backends.cudnn.is_available() or place.device != "cuda"
    for name in ("deterministic", "benchmark", "allow_tf32"):
        monkeypatch.setattr(flow.backends.cudnn, name, True)
    shapes = [(8, 32, 14, 14), (32, 32, 3, 3)]
    first, second = (values(place.device, F.conv2d, shapes, flow.float32) for _ in range(2))
    assert all(flow.equal(one.cpu(), other.cpu()) for one, other in zip(first, second))
    # TF32 has the digits of float16.
    assert_close(first, values("cpu", F.conv2d, shapes, flow.float32), flow.float16)
    assert place.used() == CONVOLUTIONS


def _image(*shape):
    return Port.dense(flow.float16, shape, (0, 2, 3, 1))


def test_the_front_end_infers_the_ports_that_are_given_to_it():
    cudnn = load_cudnn()

    def inferred(operation, *attributes, **ports):
        graph = cudnn.pygraph("inferred", *[cudnn.data_type.FLOAT] * 3)
        inputs = {name: graph.tensor(port.shape, port.strides) for name, port in ports.items()}
        outputs = operation.add(graph, *attributes, **inputs)
        graph.validate()
        return [(tuple(each.get_dim()), tuple(each.get_stride())) for each in outputs]

    form, image, vector = Convolution((2, 1), (1, 2), (1, 2), 2), _image(2, 8, 7, 6), _image(1, 8, 1, 1)
    result = _image(2, 16, *form.output_size((7, 6), (3, 2)))
    assert inferred(convolution.FORWARD, form, image=image, weight=_image(16, 4, 3, 2)) == [result[1:3]]
    expected = [port[1:3] for port in (image, vector, vector)]
    assert inferred(batch_norm.FORWARD, input=image, scale=vector, bias=vector, epsilon=NUMBER) == expected
    ports = dict.fromkeys(("scale", "mean", "inv_variance"), vector)
    assert inferred(batch_norm.BACKWARD, grad=image, input=image, **ports) == expected


@pytest.mark.parametrize("place", ["opencl"], indirect=True)
def test_attention_validates_until_the_front_end_asks_for_a_gpu(place):
    values(place.device, _split_heads, [(2, 24, 3, 2, 16)], flow.float16)
    assert [call.problem.operation for call in place.calls] == [attention.FORWARD, attention.BACKWARD]
    for call in place.calls:
        try:
            describe(call.problem).validate()
        except RuntimeError as error:
            assert "cuda_get_device" in str(error)
        # The heads are read where the projection left them.
        assert call.problem.ports["k"].strides == (24 * 96, 16, 96, 1)


def test_the_calls_that_need_a_gpu_fit_the_front_ends_signatures(monkeypatch):
    """Each is made on a real graph that has no handle. It may fail there, but a wrong argument is a TypeError."""
    cudnn, made = load_cudnn(), {}
    script = ["build_operation_graph", "create_execution_plans", "check_support", "build_plans", "get_workspace_size"]
    assert all(f"{name}(self" in getattr(cudnn.pygraph, name).__doc__ for name in script)

    class Graph:
        def __init__(self, graph):
            self.graph = graph

        def __getattr__(self, name):
            def method(*arguments, **keywords):
                made[name] = arguments, keywords
                if name == "build_operation_graph":
                    return None
                try:
                    return getattr(self.graph, name)(*arguments, **keywords)
                except (RuntimeError, cudnn.cudnnGraphNotSupportedError):
                    return 0

            return method

    queue, streams = types.SimpleNamespace(ptr=7), []
    driver = types.SimpleNamespace(activate=lambda: None, limit=1 << 30, stream=queue, queue=queue)
    assert cudnn.set_stream.__doc__.startswith("set_stream(handle: typing.SupportsInt, stream: typing.SupportsInt)")
    monkeypatch.setattr(cudnn, "set_stream", lambda handle, stream: streams.append((handle, stream)))
    monkeypatch.setattr(cudnn_graphs, "_handles", lambda driver: (0, None))
    monkeypatch.setattr(cudnn_graphs, "describe", lambda *arguments: Graph(describe(*arguments)))
    image, vector = _image(2, 8, 3, 3), Port.dense(flow.float32, (1, 8, 1, 1))
    inputs = (("input", image), ("scale", vector), ("bias", vector), ("epsilon", NUMBER))
    problem = Problem(batch_norm.FORWARD, (), inputs, (("y", image), ("mean", vector), ("deviation", vector)))
    notes = ["DOWN_CONVERT_INPUTS", "NONDETERMINISTIC", "TENSOR_CORE"]
    call = cudnn_graphs._build(driver, problem, notes, ["B", "A", "FALLBACK"])
    buffer = types.SimpleNamespace(address=4096)
    places = {name: (buffer, 16 * index) for index, name in enumerate(problem.ports)} | {"epsilon": 0.5}
    call.run(workspace=(buffer, 64), **places)
    driver.stream = types.SimpleNamespace(ptr=8)
    call.run(workspace=(buffer, 64), **places)
    (addresses, workspace), _ = made["execute"]
    assert addresses.pop(4) and addresses == {index + 1: 4096 + 16 * index for index in (0, 1, 2, 4, 5, 6)}
    assert workspace == 4096 + 256 and streams == [(0, 7), (None, 8)] and set(script) < set(made)


def test_the_switches_bar_engines(monkeypatch):
    assert cudnn_graphs.barred_notes(flow.float32) == ("DOWN_CONVERT_INPUTS",)
    monkeypatch.setattr(flow.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(flow.backends.cudnn, "deterministic", True)
    assert cudnn_graphs.barred_notes(flow.float32) == ("DOWN_CONVERT_INPUTS", "NONDETERMINISTIC", "TENSOR_CORE")
    assert cudnn_graphs.barred_notes(flow.float16) == ("DOWN_CONVERT_INPUTS", "NONDETERMINISTIC")


def test_the_version_is_the_librarys_and_none_without_it():
    assert flow.backends.cudnn.version() == load_cudnn().backend_version() >= 91300
    code = (
        "import sys, braidflow, braidflow.backends.cuda.libraries; assert 'cudnn' not in sys.modules;"
        "sys.modules['cudnn'] = None; cudnn = braidflow.backends.cudnn;"
        "assert cudnn.version() is None and not cudnn.is_available()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
