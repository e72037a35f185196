import pytest

import braidflow as flow
from tests.support import run_program


def test_rare_submodules_load_on_first_use():
    child = run_program("""
        import sys
        assert not {"braidflow.serialization", "braidflow.linalg", "safetensors", "torch"} & set(sys.modules)
        assert flow.save is flow.serialization.save and flow.linalg.__name__ == "braidflow.linalg"
        assert "testing" in dir(flow) and not hasattr(flow, "nothing")
    """)
    assert child.returncode == 0, child.stderr


def test_scripts_that_look_for_a_gpu_find_none():
    flow.cuda.manual_seed_all(0)
    assert not any(
        each.is_available() for each in (flow.cuda, flow.accelerator, flow.backends.mps, flow.backends.cudnn)
    )
    assert flow.cuda.device_count() == 0 and flow.accelerator.current_accelerator() is None
    for needs_gpu in (flow.ones(1).cuda, flow.cuda.synchronize, flow.cuda.Stream):
        with pytest.raises(RuntimeError, match="CUDA.*(driver|extra)"):
            needs_gpu()
