import os
import subprocess
import sys

import pytest

import braidflow as flow
from braidflow.cli import doctor
from braidflow.core.settings import SETTINGS
from braidflow.runtime.sites import PACKAGE
from tests.support import run_program
from tools import write_settings


def test_the_report(tmp_path):
    (tmp_path / "file").touch()
    given = {
        "BRAIDFLOW_MEMORY_LIMIT": "2GiB",
        "BRAIDFLOW_BFLOAT16_PAIRS": "1",
        "BRAIDFLOW_NUM_THREADS": "3",
        "CUDA_VISIBLE_DEVICES": "",
        "BRAIDFLOW_CACHE_DIR": f"{tmp_path}/file/x",
    }
    output = subprocess.check_output([sys.executable, "-m", "braidflow", "doctor"], env=os.environ | given, text=True)
    for expected in (
        flow.__version__,
        "LLVM",
        "through mpi4py",
        "products multiply pairs",
        "threads        3 ",
        "memory budget  2 GiB",
        "is not usable",
        "cpu, meta, opencl",
        "opencl:0       ",
        "CUDA back end  compiled, not yet run on a GPU",
        "CUDA           not usable: CUDA",
    ):
        assert expected in output
    assert output.count("self-test      ok") == 2


def test_a_wrong_result_fails_the_self_test(monkeypatch):
    monkeypatch.setattr(flow.Tensor, "__matmul__", lambda left, right: left + right)
    with pytest.raises(SystemExit, match="FAILED"):
        doctor.run()


def test_the_settings_page_is_current():
    assert write_settings.PAGE.read_text() == write_settings.page(), "run `make stubs`"


@pytest.mark.parametrize(
    "setting", [each for each in SETTINGS if "folder" not in each.accepted], ids=lambda each: each.name
)
def test_a_bad_value_lists_the_good_ones(setting):
    errors = run_program("", **{setting.names[-1]: "-3x"}).stderr
    assert errors.endswith(f"ValueError: {setting.names[-1]}='-3x' is not valid: use {setting.accepted}\n")
    assert errors.count(PACKAGE) <= 2
