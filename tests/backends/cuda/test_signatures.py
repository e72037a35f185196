"""Our calls of CuPy and cuBLAS match the installed versions.

A call that fails for want of a driver has had its arguments converted. That is no evidence that it runs.
"""

import ctypes
import re
import struct
import types
from pathlib import Path

import cupy
import numpy as np
import pytest
from cuda import pathfinder
from cupy.cuda import runtime

import braidflow as flow
from braidflow.backends.cuda import context, cublas, nvrtc
from braidflow.backends.gpu.driver import threads

without_driver = pytest.mark.skipif(runtime.driverGetVersion() > 0, reason="a driver would use the made-up addresses")
# CuPy's finaliser trips over a stream that could not be created.
pytestmark = pytest.mark.filterwarnings("ignore:.*Stream.__del__:pytest.PytestUnraisableExceptionWarning")
SOURCE = 'extern "C" __global__ void run(int* place) { *place = 1; }'


def unopened(kind):
    """An object of one of CuPy's classes, with no resource behind it."""
    members = dict(__init__=lambda self: None, __del__=lambda self: None, ptr=8, _graph_host_funcargs=None)
    return type(kind.__name__, (kind,), members)()


# What the driver would have answered.
ANSWERS = {
    "getDeviceProperties": lambda: dict(
        major=9, minor=0, multiProcessorCount=4, totalGlobalMem=1 << 30, maxThreadsPerBlock=1024
    ),
    "Stream": lambda: Driverless(unopened(cupy.cuda.Stream)),
    "Event": lambda: Driverless(unopened(cupy.cuda.Event)),
    "_BaseStream.record": lambda: ANSWERS["Event"](),
    "_BaseStream.end_capture": lambda: Driverless(cupy.cuda.Graph.__new__(cupy.cuda.Graph)),
    "MemoryPool.malloc": lambda: cupy.cuda.MemoryPointer.__new__(cupy.cuda.MemoryPointer),
    "PinnedMemoryPool.malloc": lambda: bytearray(512),
    "get_elapsed_time": lambda: 2.0,
}


class Driverless:
    """Passes everything on to CuPy, and carries on where it asks for the driver."""

    reached = set()

    def __init__(self, real):
        self.real = real

    def __getattr__(self, name):
        if name == "done":
            return isinstance(type(self.real).done, property)
        if name == "get_function":
            # It calls the driver's library without checking that there is one.
            assert self.real.get_function.__doc__.startswith("Module.get_function(self, name)")
            return lambda name: Driverless(cupy.cuda.Function.__new__(cupy.cuda.Function))
        found = getattr(self.real, name)
        is_error = isinstance(found, type) and issubclass(found, Exception)
        return found if is_error or isinstance(found, int) else Driverless(found)

    def __call__(self, *arguments, **options):
        name = getattr(self.real, "__qualname__", type(self.real).__name__)
        self.reached.add(name)
        try:
            return Driverless(self.real(*(getattr(each, "real", each) for each in arguments), **options))
        except runtime.CUDARuntimeError as error:
            assert "InsufficientDriver" in str(error)
            return ANSWERS.get(name, lambda: None)()


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setattr(context, "cupy", Driverless(cupy))
    monkeypatch.setattr(context, "runtime", Driverless(runtime))
    monkeypatch.setattr(threads, "device_waits", [])
    Driverless.reached.clear()
    return context.Context(flow.device("cuda:0"), 0)


@without_driver
def test_memory_copies_and_events(driver):
    buffer, host = driver.new_buffer(24), np.zeros(3, np.int64)
    driver.copy((buffer, 0), (driver.constant_buffer(host), 8), 8)
    driver.write(buffer, host, is_pinned=True)
    driver.read(buffer, host, 0)
    assert driver.read_later((buffer, 0), 24)().shape == (24,)
    assert driver.seconds_between(driver.mark(), driver.mark()) == 0.002
    driver.free_cached()
    assert {"memcpyAsync", "MemoryPool.free_all_blocks", "PinnedMemoryPool.free_all_blocks"} <= Driverless.reached
    assert np.frombuffer(cupy.cuda.PinnedMemoryPool().malloc(0), np.uint8, 0).flags.writeable


@without_driver
def test_launches_and_recordings(driver):
    compiled = driver.compiled(types.SimpleNamespace(symbol="run", text=SOURCE, group_size=0))
    arguments = [bytes(24), None, np.int64(0), context.Buffer(1 << 47, None)]
    driver.record(lambda: driver.launch(compiled, 1000, arguments))()
    assert {"Module.load", "Function", "_BaseStream.begin_capture", "Graph.launch"} <= Driverless.reached
    with pytest.raises(TypeError):
        driver.launch(compiled, 1, [np.zeros(2)])


@without_driver
def test_a_failed_recording_is_ended(driver):
    with pytest.raises(ZeroDivisionError):
        driver.record(lambda: 1 / 0)
    assert "_BaseStream.end_capture" in Driverless.reached and driver.stream is driver.queue


def test_the_errors_that_are_told_apart_by_name():
    assert "MemoryAllocation" in str(runtime.CUDARuntimeError(2)) and "NoDevice" in str(runtime.CUDARuntimeError(100))
    assert issubclass(cupy.cuda.memory.OutOfMemoryError, MemoryError)


def test_nvrtc_gives_a_whole_file_or_a_clear_error():
    code = nvrtc.compile_source(SOURCE, "sm_90")
    (start,), (size, count) = struct.unpack_from("q", code, 32), struct.unpack_from("HH", code, 54)
    assert code.startswith(b"\x7fELF") and len(code) >= start + size * count
    with pytest.raises(RuntimeError, match="missing"):
        nvrtc.compile_source(SOURCE.replace("1", "missing"), "sm_90")
    nvrtc.check_capability(8, 0)
    with pytest.raises(RuntimeError, match="compute capability 6.1"):
        nvrtc.check_capability(6, 1)


@pytest.fixture(scope="module")
def header():
    return (Path(pathfinder.find_nvidia_header_directory("cublas")) / "cublas_api.h").read_text()


@pytest.mark.parametrize("name", cublas.PARAMETERS)
def test_cublas_parameters_are_the_headers(name, header):
    def kind(parameter):
        if re.search(r"\*|Handle_t|Stream_t", parameter):
            return ctypes.c_void_p
        return ctypes.c_longlong if "long" in parameter else ctypes.c_size_t if "size_t" in parameter else ctypes.c_int

    declared = re.search(rf"CUBLASWINAPI\s+{name}\((.*?)\)", header, re.DOTALL)[1]
    assert [*map(kind, declared.split(","))] == cublas.PARAMETERS[name]


def test_cublas_constants_are_the_headers(header):
    names = [name for name in vars(cublas) if name.startswith(("COMPUTE_", "GEMM_", "MATH_", "STATUS_"))]
    assert len(names) == 6
    for name in names:
        assert re.search(rf"CUBLAS_{name} = {getattr(cublas, name)}\b", header), name
    kinds = {flow.float16: "16F", flow.bfloat16: "16BF", flow.float32: "32F", flow.float64: "64F"}
    assert cublas.TYPES == {element: getattr(runtime, f"CUDA_R_{name}") for element, name in kinds.items()}


@without_driver
@pytest.mark.parametrize("batch", [1, 3])
def test_every_call_reaches_cublas_and_a_recording_has_its_own_workspace(batch, driver, monkeypatch):
    made, addresses, call = [], iter([256, 512]), cublas.call

    def refused(name, *arguments):
        with pytest.raises(RuntimeError, match=f"{name} failed with CUBLAS_STATUS_NOT_INITIALIZED"):
            call(name, *arguments)
        assert len(arguments) == len(cublas.PARAMETERS[name])
        made.append((name, *arguments[1:2]))

    monkeypatch.setattr(cublas, "call", refused)
    monkeypatch.setattr(driver, "own_buffer", lambda size: context.Buffer(next(addresses), None))
    handle, matrix = cublas.Handle(driver), cublas.Matrix(True, 4, 1 << 33)

    def multiply():
        kinds = cublas.Types(flow.float16, flow.float32, False)
        handle.multiply(cublas.Gemm(4, 4, 4, batch, matrix, matrix), kinds, *[(context.Buffer(1 << 47, None), 16)] * 3)

    multiply()
    driver.record(multiply)
    assert len({name for name, *_ in made}) == len(cublas.PARAMETERS) - 1
    assert [each[1] for each in made if "Workspace" in each[0]] == [256, 512]
