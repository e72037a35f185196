import unittest

import numpy as np
import onnx
import pytest
from onnx.backend.test import BackendTest, runner

from braidflow import cuda
from braidflow.lite import backend
from tests.lite.served_models import assert_close, dense, sample


def test_inputs_go_by_name_or_in_order():
    model, expected = dense()
    prepared, x = backend.prepare(model, "CPU", threads=1), sample(0)
    for outputs in (prepared.run([x]), prepared.run(x), prepared.run({"x": x}), backend.run_model(model, [x])):
        assert_close(outputs["y"], expected(x))
    with pytest.raises(ValueError, match="takes 1 inputs"):
        prepared.run([x, x])


def test_one_node_runs_alone():
    node = onnx.helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert backend.run_node(node, [np.int32([1, 5]), np.int32(3)])[0].tolist() == [1, 3]


def test_devices():
    assert [*map(backend.supports_device, ["CPU", "OpenCL", "CUDA:0"])] == [True, True, cuda.is_available()]


def test_onnx_can_drive_it(monkeypatch):
    # Making the node cases is slow, and another test runs them.
    load = runner.load_model_tests
    monkeypatch.setattr(runner, "load_model_tests", lambda kind: load(kind=kind) if kind == "simple" else [])
    suite = BackendTest(backend).include("test_(expand_shape|sequence|shrink|sign|single_relu).*_cpu").test_suite
    result = suite.run(unittest.TestResult())
    assert result.wasSuccessful(), result.errors + result.failures
    assert result.testsRun - len(result.skipped) >= 7
