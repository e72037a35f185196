import subprocess
from pathlib import Path

import pytest

NATIVE = Path(__file__).parents[2] / "native"


@pytest.mark.parametrize("sanitizers", ["thread", "address,undefined"])
def test_the_runtime_is_clean(sanitizers, tmp_path):
    sources, program = [Path(__file__).with_name("stress.cpp"), *NATIVE.glob("*.cpp")], tmp_path / "stress"
    flags = ["-std=c++17", "-O1", "-g", "-pthread", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    subprocess.run(["g++", *flags, "-I", NATIVE, *sources, "-o", program], check=True)
    # Kernels on the worker, on the scheduler, and on the caller.
    for executor in "012":
        # The sanitizers' shadow memory clashes with the wide address randomisation of recent kernels.
        result = subprocess.run(["setarch", "-R", program, executor], capture_output=True, text=True, timeout=120)
        assert (result.returncode, result.stdout, result.stderr) == (0, "passed\n", ""), result.stderr[:4000]
