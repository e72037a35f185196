import numpy as np
import onnx
import pytest

from braidflow.cli import main
from tests.lite.served_models import parsed

TEXT = "g (float[N, 2] a, float[N, 2] b) => (float[N, 2] file, float[N, 2] y) { file = Neg(a) y = Add(a, b) }"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parsed(TEXT), "model.onnx")
    np.save("a.npy", np.ones((3, 2), np.float32))
    np.save("wide.npy", np.ones((3, 2)))


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_it_runs_times_and_saves(device, capsys):
    main(f"predict model.onnx --input a=a.npy --input b=a.npy --repeat 3 --output out.npz --device {device}".split())
    printed = capsys.readouterr().out
    assert "y: float32[3, 2], from 2 to 2" in printed and "of 3 calls" in printed
    with np.load("out.npz") as saved:
        assert {name: saved[name].sum() for name in saved} == {"file": -6, "y": 12}


@pytest.mark.parametrize(("flags", "size"), [("", 1), ("--shape b=5x2", 5), ("--input a=a.npy --threads 1", 3)])
def test_missing_inputs_are_made_up(flags, size, capsys):
    main(f"predict model.onnx {flags}".split())
    assert f"y: float32[{size}, 2]" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("absent.onnx", "No such file"),
        ("a.npy", "not an ONNX model"),
        ("model.onnx --input a=model.onnx", "not a .npy file"),
        ("model.onnx --input a=wide.npy", "must have the dtype float32"),
        ("model.onnx --input c=a.npy", "'c' is unknown"),
        ("model.onnx --shape c=1", r"one of \['a', 'b'\]"),
        ("model.onnx --shape a=2x3", "cannot have the shape"),
        ("model.onnx --repeat -1", "cannot be negative"),
        ("model.onnx --output out.npy", "name a .npz file"),
        ("model.onnx --device mps", "not available"),
    ],
)
def test_a_mistake_gets_one_line(words, message):
    with pytest.raises(SystemExit, match=f"^braidflow predict: .*{message}"):
        main(["predict", *words.split()])
