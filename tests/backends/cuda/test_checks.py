"""The tools behind `make cuda-compile` and `make gpu-check`."""

import os
import subprocess
import sys
import time

import pytest

from tools import cuda_compile, gpu_check
from tools.gpu_check import ROOT, Part


def without_gpu(*arguments):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)


def test_the_kernel_that_does_not_compile_is_named():
    prelude = "typedef long word;\ntypedef struct { long tasks; } Given;\n"
    texts = [f'{prelude}extern "C" __global__ void run(word* at) {{ *at = {value}; }}' for value in ("1", "lost", "3")]
    (message,) = cuda_compile.failures(list(zip("abc", texts)), "sm_80")
    assert message.startswith("b: NVRTC failed for sm_80") and "lost" in message


def test_finding_no_kernel_fails():
    with pytest.raises(SystemExit, match="at least 1 kernels, but found 0"), pytest.MonkeyPatch.context() as patch:
        patch.setenv("BRAIDFLOW_FULL_TRACEBACKS", "1")
        cuda_compile.main(["--groups", "logic", "--cases", "no such case", "--jobs", "1"])


def test_the_check_fails_without_a_gpu(tmp_path):
    child = without_gpu("tools/gpu_check.py", "--output", tmp_path)
    assert child.returncode == 1 and child.stderr.startswith("gpu-check needs an NVIDIA GPU")
    assert not list(tmp_path.iterdir())


def test_the_check_goes_on_after_a_failure_and_a_hang(tmp_path):
    bad, hanging = Part("bad", ["-c", "exit(3)"], 60), Part("hanging", ["-c", "import time; time.sleep(600)"], 1)
    good, deadline = Part("good", ["-c", "print(6 * 7)"], 60), time.monotonic() + 120
    assert not gpu_check.check([[bad, hanging], [good]], tmp_path, deadline)
    report = (tmp_path / "report.md").read_text()
    for expected in ("bad | FAILED, exit code 3", "hanging | FAILED, not finished in 1 s", "good | passed", "\n42\n"):
        assert expected in report
    assert gpu_check.check([[good]], tmp_path, deadline)


def test_the_operator_test_says_what_is_missing():
    child = without_gpu("-m", "braidflow", "op", "test", "braidflow.lazy_adam", "--mode", "cuda")
    assert child.returncode == 1 and "CUDA" in child.stdout and "Traceback" not in child.stdout + child.stderr
