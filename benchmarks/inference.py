"""Times predictors against ONNX Runtime and OpenVINO at batch 1, and their loading."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
import openvino
from peak import peak_gflops
from results import Row, against_fastest, record

import braidflow as flow

sys.path.insert(0, str(Path(__file__).parents[1]))
from benchmarks import onnx_models  # noqa: E402

ROUNDS, CALLS = 15, 8
# Two for each multiply-add of one image.
RESNET_OPERATIONS = 8.18e9
LOAD = """
import sys, time, numpy, braidflow as flow
start = time.perf_counter()
flow.lite.Predictor(sys.argv[1]).run({"input": numpy.zeros((1, 3, 224, 224), "float32")})
print(time.perf_counter() - start)
"""


def ours(path):
    return flow.lite.Predictor(path).run


def onnx_runtime(path):
    """With all its graph optimizations and spinning threads, which are its defaults."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = flow.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


def open_vino(path):
    """Left alone, it would compute in bfloat16 where the processor can."""
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    settings["INFERENCE_NUM_THREADS"] = flow.get_num_threads()
    return openvino.Core().compile_model(path, "CPU", settings).create_infer_request().infer


def seconds(inputs, *sides):
    """The sides take turns, with a pause in which the last one's threads stop spinning."""
    times = [[] for _ in sides]
    for _ in range(ROUNDS):
        for run, own in zip(sides, times):
            time.sleep(0.15)
            for call in range(-2, CALLS):
                start = time.perf_counter()
                run(inputs)
                own += [time.perf_counter() - start] * (call >= 0)
    return times


def compare(title, path, inputs, **fields):
    peers = {"ONNX Runtime": onnx_runtime(path), "OpenVINO": open_vino(path)}
    run = ours(path)
    for peer in peers.values():
        np.testing.assert_allclose(run(inputs)[0], peer(inputs)[0], 0, 2e-4)
    own, *others = seconds(inputs, run, *peers.values())
    return against_fastest(f"{title} inference, batch 1", own, dict(zip(peers, others)), **fields)


def integers(path):
    quantized = path.with_name("resnet50-int8.onnx")
    flow.lite.quantize(path, [onnx_models.inputs("resnet50", seed=seed) for seed in range(4)], quantized)
    peers = {"ONNX Runtime": onnx_runtime(quantized), "OpenVINO": open_vino(quantized)}
    sides, inputs = (ours(quantized), ours(path), *peers.values()), onnx_models.inputs("resnet50")
    results = [run(inputs)[0] for run in sides]
    assert all(np.abs(results[0] - other).max() < 0.1 * np.ptp(other) for other in results[1:])
    narrow, wide, *others = seconds(inputs, *sides)
    notes = f"{statistics.median(wide) / statistics.median(narrow):.2f}x our float32"
    return against_fastest("ResNet-50 int8 inference, batch 1", narrow, dict(zip(peers, others)), notes=notes)


def rows():
    resnet, least = onnx_models.path("resnet50", 1), RESNET_OPERATIONS / peak_gflops() / 1e9
    yield compare("ResNet-50", resnet, onnx_models.inputs("resnet50"), target=1.2, seconds_at_peak=least)
    for length in (16, 128, 512):
        yield compare(
            f"MiniLM, {length} tokens,", onnx_models.path("minilm"), onnx_models.inputs("minilm", length=length)
        )
    yield compare("MobileNetV3-Small", onnx_models.path("mobilenet", 1), onnx_models.inputs("mobilenet"))
    yield integers(resnet)
    times = [float(subprocess.check_output([sys.executable, "-c", LOAD, resnet])) for _ in range(6)]
    yield Row("Loading ResNet-50 to its first result, full cache", times[1:])


if __name__ == "__main__":
    record("inference", rows())
