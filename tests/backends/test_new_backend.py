"""A back end is one folder: the package is mirrored with links, and `backends/toy` is added to the mirror."""

import os
import textwrap
from pathlib import Path

import pytest

import braidflow as flow
from braidflow import _native
from tests.support import run_program

FOLDER = {
    "__init__.py": """
        from braidflow.backends import opencl
        from braidflow.backends.drivers import Backend

        class Toy(Backend):
            title = "Toy"

            def find(self):
                return opencl.devices()[:1]

            def describe(self, hardware):
                return "a toy"

        backend = Toy("toy")
    """,
    "context.py": """
        from braidflow.backends.opencl import context

        class Context(context.Context):
            launches = 0

            def launch(self, *arguments):
                self.launches += 1
                super().launch(*arguments)
    """,
}

PREAMBLE = """
    import contextlib, copy, sys
    from braidflow import nn
    from braidflow.backends import opencl, toy

    @contextlib.contextmanager
    def on_toy():
        driver = toy.backend.driver(flow.device("toy:0"))
        before = driver.launches
        yield
        assert driver.launches > before and not opencl.contexts
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root, package = tmp_path_factory.mktemp("mirror"), Path(flow.__file__).parent
    added = root / "braidflow" / "backends" / "toy"
    added.mkdir(parents=True)
    # An editable install keeps the compiled runtime apart from the sources.
    links = [(added.parents[1], each) for each in (*package.iterdir(), Path(_native.__file__))]
    for folder, each in links + [(added.parent, each) for each in (package / "backends").iterdir()]:
        if not (folder / each.name).exists():
            (folder / each.name).symlink_to(each)
    for name, source in FOLDER.items():
        (added / name).write_text(textwrap.dedent(source))
    # An editable install's finder comes before the search path.
    (root / "sitecustomize.py").write_text(
        "import sys\nsys.meta_path[:] = [each for each in sys.meta_path if 'editable' not in each.__module__]\n"
    )

    def run(source):
        path = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
        child = run_program(textwrap.dedent(PREAMBLE) + textwrap.dedent(source), timeout=600, PYTHONPATH=path)
        assert (child.returncode, child.stderr) == (0, "")
        return child.stdout

    return run


def test_it_trains_autocasts_compiles_and_serves(run):
    run("""
        import io
        from braidflow.lite import Predictor, backend
        from braidflow.testing import assert_close

        flow.manual_seed(0)
        model, x, y = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), flow.randn(4, 4), flow.randn(4, 4)
        moved = copy.deepcopy(model).to("toy")
        with on_toy():
            for each, place in [(model, "cpu"), (moved, "toy")]:
                optimizer = flow.optim.SGD(each.parameters(), 0.1)
                for _ in range(2):
                    optimizer.zero_grad()
                    nn.functional.mse_loss(each(x.to(place)), y.to(place)).backward()
                    optimizer.step()
        assert moved[0].weight.device == flow.device("toy:0")
        assert_close(moved[0].weight.cpu(), model[0].weight)

        flow.set_grad_enabled(False)
        wanted = model(x)
        with on_toy(), flow.autocast("toy"):
            narrow = moved(x.to("toy"))
            assert narrow.dtype is flow.float16 and model(x).dtype is flow.float32
        assert_close(narrow.cpu().float(), wanted, atol=4e-3, rtol=4e-3)
        with on_toy():
            assert_close(flow.compile(moved, fullgraph=True)(x.to("toy")).cpu(), wanted)
        with on_toy():
            spread = x.to_global(flow.placement("toy", [0]), flow.sbp.split(0))
            assert_close(spread.tanh().to_local().cpu(), x.tanh())

        flow.save(moved.state_dict(), file := io.BytesIO())
        file.seek(0)
        assert flow.load(file)["0.bias"].device.type == "toy"
        flow.onnx.export(model.eval(), (x,), file := io.BytesIO(), input_names=["x"])
        assert backend.supports_device("TOY")
        with on_toy():
            assert_close(flow.tensor(Predictor(file.getvalue(), "toy").run({"x": x.numpy()})[0]), wanted)
    """)


def test_the_tools_know_it_before_its_driver_is_imported(run):
    output = run("""
        from braidflow.cli import doctor
        from braidflow.opkit.testing.modes import MODES

        with flow.device("toy"), flow.autocast("toy"):
            print(MODES["toy"].summary)
        assert not {"pyopencl", "braidflow.backends.toy.context"} & set(sys.modules)
        print(dict(doctor._facts()))
        for name in ("toy:1", "xpu"):
            try:
                flow.ones(1, device=name)
            except RuntimeError as error:
                print(error)
    """)
    for expected in (
        "the first Toy device",
        "opencl, toy'",
        "'toy:0': 'a toy'",
        "there is no device toy:1: toy:0 is a toy",
        "'opencl', 'toy' or 'meta'",
    ):
        assert expected in output
