"""Programs on a machine that has no GPU, or no `cuda` extra."""

import numpy as np
import pytest
import torch

import braidflow as flow
from braidflow import profiler
from braidflow.ops.dlpack import _device_of
from tests.support import run_program

USES = """
    import io
    flow.save(flow.ones(1), file := io.BytesIO())
    file.seek(0)
    for use in (
        lambda: flow.ones(1).to("cuda"),
        lambda: flow.ones(0).cuda(),
        lambda: flow.zeros(1, device="cuda"),
        lambda: flow.tensor([1], device=0),
        lambda: flow.cuda.FloatTensor(1),
        lambda: flow.nn.ReLU().cuda(),
        lambda: flow.set_default_device("cuda"),
        lambda: flow.Generator("cuda"),
        lambda: flow.load(file, map_location="cuda:0"),
        flow.cuda.init,
        flow.cuda.Event,
        flow.accelerator.synchronize,
    ):
        try:
            use()
        except RuntimeError as error:
            assert wanted in str(error), error
        else:
            raise AssertionError(use)
    assert not flow.cuda.is_available() and flow.ones(1).is_cpu
"""


def test_importing_touches_no_cuda():
    child = run_program("""
        import sys
        import braidflow.cuda, braidflow.accelerator
        assert not {"cupy", "cudnn"} & set(sys.modules)
        assert "libcuda" not in open("/proc/self/maps").read()
    """)
    assert child.returncode == 0, child.stderr


def test_asking_imports_no_cupy_without_a_driver():
    child = run_program("""
        import ctypes, sys
        load = ctypes.CDLL
        ctypes.CDLL = lambda name, **options: load(name and name.replace("libcuda", "libabsent"), **options)
        flow.manual_seed(1)
        flow.cuda.manual_seed_all(2)
        flow.cuda.empty_cache()
        assert not flow.cuda.is_available() and not flow.cuda.is_bf16_supported() and flow.version.cuda is None
        assert flow.initial_seed() == 1 and flow.cuda.get_rng_state_all() == [] and not flow.cuda.max_memory_allocated()
        assert not flow.ones(1, pin_memory=True).pin_memory().is_pinned()
        assert "cupy" not in sys.modules
    """)
    assert child.returncode == 0, child.stderr


@pytest.mark.parametrize(
    "setting",
    ["""import sys; sys.modules["cupy"] = None; wanted = "pip install 'braidflow[cuda]'" """, "wanted = 'driver'"],
    ids=["extra", "driver"],
)
def test_errors_say_what_is_missing(setting):
    child = run_program(f"    {setting}{USES}", CUDA_VISIBLE_DEVICES="")
    assert child.returncode == 0, child.stderr


def test_tf32_switches_stay_in_step():
    def observe(m):
        seen = []
        try:
            for precision in ("medium", "highest", "high"):
                m.set_float32_matmul_precision(precision)
                seen.append((m.get_float32_matmul_precision(), m.backends.cuda.matmul.allow_tf32))
            m.set_float32_matmul_precision("highest")
            for allowed in (True, False):
                m.backends.cuda.matmul.allow_tf32 = allowed
                seen.append((m.get_float32_matmul_precision(), m.backends.cuda.matmul.fp32_precision))
        finally:
            m.set_float32_matmul_precision("highest")
        return seen

    assert observe(flow) == observe(torch)
    with pytest.raises(ValueError, match="'highest', 'high' or 'medium'"):
        flow.set_float32_matmul_precision("low")


def test_capture_points_to_graphs():
    for capture in (flow.cuda.CUDAGraph, flow.cuda.graph):
        with pytest.raises(NotImplementedError, match="nn.Graph"):
            capture()


def test_nvtx_ranges_are_the_profilers():
    with profiler.profile() as profile, flow.cuda.nvtx.range("step {}", 3):
        flow.cuda.nvtx.mark("here")
    assert {"step 3", "here"} <= {each.key for each in profile.key_averages()}


@pytest.mark.parametrize("version", [None, (1, 0)])
def test_a_capsules_device_is_read_without_using_it(version, monkeypatch):
    monkeypatch.setattr("braidflow.ops.dlpack._CPU", None)
    capsule = np.arange(3).__dlpack__(max_version=version)
    assert _device_of(capsule) == (1, 0) and flow.from_dlpack(capsule).tolist() == [0, 1, 2]
    assert not hasattr(flow.ones(1), "__cuda_array_interface__")
