"""What check_install.py runs in each new environment: `python installed_features.py FEATURE...`, in an empty folder.

Each function is one feature, used as a user would. It needs nothing but braidflow and the extra of the same name.
"""

import importlib.util
import json
import multiprocessing
import shlex
import subprocess
import sys
import types
from pathlib import Path

import numpy as np

import braidflow as flow
from braidflow import nn
from braidflow.utils.data import DataLoader, TensorDataset

SCALE = 2.0


def _command(*arguments, status=0, folder=None):
    done = subprocess.run(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=folder)
    assert done.returncode == status, f"{shlex.join(arguments)} ended with {done.returncode}:\n{done.stdout}"
    return done.stdout


def _error_of(action):
    try:
        action()
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


def _task():
    flow.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 2))
    images = flow.randn(32, 1, 4, 4)
    return model, flow.optim.SGD(model.parameters(), lr=0.3), images, (images.mean((1, 2, 3)) > 0).long()


def _losses(model, optimizer, images, labels):
    losses = []
    for _ in range(30):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def train():
    assert Path(flow.__file__).is_relative_to(sys.prefix) and importlib.util.find_spec("torch") is None
    losses = _losses(*_task())
    assert losses[-1] < losses[0] / 3, losses


def graph():
    class Train(nn.Graph):
        def __init__(self, model, optimizer):
            super().__init__()
            self.model = model
            self.add_optimizer(optimizer)

        def build(self, images, labels):
            loss = nn.functional.cross_entropy(self.model(images), labels)
            loss.backward()
            return loss

    model, optimizer, images, labels = _task()
    step = Train(model, optimizer)
    np.testing.assert_allclose([step(images, labels).item() for _ in range(30)], _losses(*_task()), rtol=1e-3)


def guards():
    """They are read from bytecode, which every release of Python changes."""
    global SCALE
    state, shift = types.SimpleNamespace(calls=0, log=[], bias=0.0, unread=0), 1.0
    name = "bias"

    def function(x):
        state.calls += 1
        state.log.append(name)
        return x * SCALE + shift + getattr(state, name)

    compiled, x = flow.compile(function, fullgraph=True), flow.ones(2)
    results = [compiled(x)[0].item()]
    SCALE = 3.0
    results.append(compiled(x)[0].item())
    shift = 10.0
    results.append(compiled(x)[0].item())
    state.bias = 100.0
    results += [compiled(x)[0].item(), compiled(x)[0].item()]
    assert results == [3, 4, 13, 113, 113] and state.calls == len(state.log) == 5, (results, state)


def workers():
    rows = TensorDataset(flow.arange(12))
    for method in [None, *multiprocessing.get_all_start_methods()]:
        batches = [batch.tolist() for (batch,) in DataLoader(rows, 4, num_workers=1, multiprocessing_context=method)]
        assert batches == np.arange(12).reshape(3, 4).tolist(), (method, batches)


def checkpoints():
    model, optimizer, *data = _task()
    _losses(model, optimizer, *data)
    for path in ["model.pt", "model.safetensors"]:
        flow.save(model.state_dict(), path)
        fresh = _task()[0]
        fresh.load_state_dict(flow.load(path))
        assert fresh(data[0]).tolist() == model(data[0]).tolist()


def run():
    Path("program.py").write_text("import torch.nn.functional as F, torch\nprint(F.relu(torch.tensor([-1.0, 2.0])))")
    assert _command("braidflow", "run", "program.py") == "tensor([0., 2.])\n"
    _command("braidflow", "check", "program.py")


def doctor():
    assert _command("braidflow", "doctor").count("self-test      ok") == 2


def odb():
    flow.odb.stop_on_nan()
    logs, line = flow.tensor([-1.0]).log(), sys._getframe().f_lineno
    message = str(_error_of(lambda: logs.sum().item()))
    flow.odb.restart_vm_worker()
    assert "log produced NaN" in message and f"line {line}" in message, message
    assert Path(_command("braidflow", "odb", "--script").strip()).is_file()


def opkit():
    port = {"param_type": "required", "format": ["ND"], "type": ["float"]}
    prototype = {"op": "Twice", "input_desc": [{"name": "x", **port}], "output_desc": [{"name": "y", **port}]}
    Path("twice.json").write_text(json.dumps([prototype]))
    _command("braidflow", "op", "new", "twice.json", "-o", "twice")
    Path("twice/customize_twice/twice.py").write_text(_OPERATOR)
    _command("braidflow", "op", "test", "--mode", "sim", folder="twice")
    _command("braidflow", "op", "build", folder="twice")
    _command("pip", "install", "--no-deps", *map(str, Path("twice/dist").iterdir()))
    call = "import braidflow as flow; print(flow.ops.customize.twice(flow.ones(2)).tolist())"
    assert _command("python", "-c", call) == "[2.0, 2.0]\n"


_OPERATOR = """
from braidflow.opkit import Input, Operator, Output, float32


def kernel(block, x, y, tiling):
    for start, stop in block.passes():
        for at, mask in block.vectors(start, stop):
            y.store(at, x.load(at, mask) * 2, mask)


twice = Operator(
    "twice",
    inputs=[Input("x", [float32])],
    outputs=[Output("y", [float32])],
    infer=lambda x: x.shape,
    tiling=lambda hardware, x: hardware.cut(x.numel, 8),
    kernel=kernel,
    reference=lambda x: 2 * x,
    cases=lambda random: [{"x": random.standard_normal(37)}],
)
"""


def missing_extras():
    Path("model.onnx").write_bytes(b"")
    Path("ranks.py").write_text("")
    calls = [
        ("onnx", lambda: flow.onnx.export(nn.ReLU(), (flow.ones(1),), "exported.onnx")),
        ("onnx", lambda: flow.lite.Predictor("model.onnx")),
        ("onnx", lambda: flow.lite.optimize),
        ("onnx", lambda: flow.lite.quantize),
        ("onnx", lambda: importlib.import_module("braidflow.lite.backend")),
        ("tensorboard", lambda: flow.utils.tensorboard.SummaryWriter("runs")),
        ("opencl", lambda: flow.ones(1).to("opencl")),
        ("cuda", lambda: flow.ones(1).cuda()),
        ("dist", lambda: flow.multiprocessing.spawn(print, nprocs=2)),
    ]
    said = [(extra, repr(_error_of(call).args)) for extra, call in calls]
    for extra, line in [
        ("onnx", "predict model.onnx"),
        ("onnx", "opt model.onnx -o out.onnx"),
        ("dist", "launch -n 2 ranks.py"),
    ]:
        done = subprocess.run(["braidflow", *line.split()], capture_output=True, text=True)
        assert done.returncode and "Traceback" not in done.stderr, (line, done.stderr)
        said.append((extra, done.stderr))
    silent = [
        (extra, text) for extra, text in said if f"pip install 'braidflow[{extra}]'" not in text.replace("\\", "")
    ]
    assert not silent, silent


def onnx():
    model, _, images, _ = _task()
    flow.onnx.export(model, (images,), "model.onnx", input_names=["images"])
    _command("braidflow", "opt", "model.onnx", "-o", "optimized.onnx")
    (scores,) = flow.lite.Predictor("optimized.onnx").run({"images": images.numpy()})
    np.testing.assert_allclose(scores, model(images).detach().numpy(), atol=1e-5)


def tensorboard():
    with flow.utils.tensorboard.SummaryWriter("runs") as writer:
        writer.add_scalar("final_loss", flow.tensor(0.5), 1)
        writer.add_histogram("weights", flow.arange(10.0), 1)
    (events,) = Path("runs").iterdir()
    assert b"final_loss" in events.read_bytes() and b"weights" in events.read_bytes()


def opencl():
    assert (flow.arange(3.0).to("opencl") * 2).tolist() == [0, 2, 4]


def cuda():
    assert flow.backends.cuda.is_built()
    if flow.cuda.is_available():
        assert (flow.arange(3.0).cuda() * 2).tolist() == [0, 2, 4]
    else:
        assert "driver" in str(_error_of(flow.ones(1).cuda))


def dist():
    Path("ranks.py").write_text(
        "import braidflow as flow\n"
        "x = flow.ones(6, placement=flow.placement('cpu', [0, 1]), sbp=flow.sbp.split(0))\n"
        "assert len(x.to_local()) == 3 and x.sum().item() == 6\n"
    )
    _command("braidflow", "launch", "-n", "2", "ranks.py")


def demo():
    _command("python", str(Path(__file__).parents[1] / "examples" / "digits.py"))


if __name__ == "__main__":
    for feature in sys.argv[1:]:
        globals()[feature]()
