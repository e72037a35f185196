import importlib.metadata
import importlib.util
import io
import os
import pickle
import sys

import pytest
import torch as real
from packaging.version import Version

import braidflow as flow
from braidflow.mock_torch import libraries, missing


@pytest.fixture
def mocked():
    with flow.mock_torch.enable():
        yield


@pytest.mark.parametrize("root", ["torch", "oneflow"])
def test_modules_are_braidflows_own(mocked, root):
    assert importlib.util.find_spec(root) and importlib.util.find_spec(f"{root}.nothing") is None
    for name in ("nn", "nn.functional", "nn.modules.conv", "utils.data", "distributed", "autograd.gradcheck", "tensor"):
        assert importlib.import_module(f"{root}.{name}") is sys.modules[f"braidflow.{name}"]
        assert sys.modules[f"braidflow.{name}"].__spec__.name == f"braidflow.{name}"
    top = sys.modules[root]
    assert top.Tensor is flow.Tensor and top.save is flow.save
    assert callable(top.tensor) and callable(top.autograd.gradcheck)


def test_switching_leaves_nothing_behind():
    before = dict(os.environ), list(sys.meta_path), dir(flow.Tensor), "__getattr__" in vars(flow.nn.functional)
    with flow.mock_torch.enable():
        import torch

        with flow.mock_torch.disable():
            assert importlib.import_module("torch") is real and not flow.mock_torch.is_enabled()
        with flow.mock_torch.enable():
            pass
        assert importlib.import_module("torch") is torch is not real and flow.mock_torch.is_enabled()
    assert before == (dict(os.environ), sys.meta_path, dir(flow.Tensor), "__getattr__" in vars(flow.nn.functional))
    assert sys.modules["torch.nn"] is real.nn and importlib.metadata.version("torch") == real.__version__


def test_versions(mocked):
    import torch.version

    version = torch.__version__
    assert str(version) == torch.version.__version__ == importlib.metadata.version("torch")
    assert (Version(version).public, Version(version).local) == ("2.13.0", f"braidflow.{flow.__version__}")
    assert version > "2.4" and version >= (2, 13) and version < Version("2.100") and torch.version.cuda is None
    assert flow.version.__version__ == flow.__version__ != "2.13.0"


@pytest.mark.parametrize(
    "code, error, text",
    [
        ("import torch.nothing", ModuleNotFoundError, "torch.nothing.*braidflow lacks"),
        ("import oneflow.nn.nothing", ModuleNotFoundError, "braidflow lacks"),
        ("from torch import nothing", ImportError, "nothing.*braidflow lacks"),
        ("from torch.nn import Nothing", ImportError, "Nothing.*braidflow"),
        ("torch.nothing", AttributeError, "braidflow lacks torch.nothing"),
        ("torch.nn.functional.nothing", AttributeError, "braidflow lacks torch.nn.functional.nothing"),
        ("torch.cuda.nothing", AttributeError, "braidflow lacks torch.cuda.nothing"),
        ("torch.ones(1).q_per_channel_axis", AttributeError, "braidflow lacks Tensor.q_per_channel_axis"),
        ("torch.Tensor.q_per_channel_axis", AttributeError, "braidflow lacks"),
    ],
)
def test_a_missing_name_says_so(mocked, code, error, text):
    with pytest.raises(error, match=text):
        exec(f"import torch; {code}", {})


def test_the_tensor_names_are_pytorchs():
    assert missing.TENSOR_NAMES == {name for name in dir(real.Tensor) if not name.startswith("_")}


def test_a_library_is_adapted_as_it_is_imported(mocked, tmp_path, monkeypatch):
    (tmp_path / "adapted.py").write_text("value = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(libraries.AFTER_IMPORT, "adapted", lambda module: setattr(module, "value", module.value + 1))
    import adapted

    del sys.modules["adapted"]
    assert adapted.value == 2


def test_a_plain_pickle_of_pytorchs_tensors_loads():
    pickled = pickle.dumps([real.nn.Parameter(real.tensor([1.0, 2])), real.tensor([3])])
    with flow.mock_torch.enable():
        parameter, plain = pickle.load(io.BytesIO(pickled))
    assert isinstance(parameter, flow.nn.Parameter) and (parameter.tolist(), plain.tolist()) == ([1, 2], [3])


def test_oneflows_spellings(mocked):
    import oneflow
    from oneflow.optim.lr_scheduler import CosineDecayLR

    x = oneflow.arange(6.0).view(2, 3)
    assert oneflow.gelu(x).tolist() == x.gelu().tolist() == flow.nn.functional.gelu(x).tolist()
    assert oneflow.cast(x, oneflow.char).dtype is flow.int8 and oneflow.repeat(x, (2, 1)).shape == (4, 3)
    assert oneflow.gather_nd(x, oneflow.tensor([[0, 2], [1, 0]])).tolist() == [2, 3]
    assert oneflow.slice(x, [[None, None, None], [0, 3, 2]]).tolist() == [[0, 2], [3, 5]]
    losses = oneflow.nn.functional.sparse_softmax_cross_entropy(oneflow.tensor([0, 2], dtype=flow.int32), x)
    assert losses.tolist() == pytest.approx([2.407606, 0.407606], abs=1e-5)
    optimizer = oneflow.optim.SGD([x.requires_grad_()], lr=1.0)
    scheduler, rates = CosineDecayLR(optimizer, 2, alpha=0.2), []
    for _ in range(4):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert rates == pytest.approx([1, 0.6, 0.2, 0.2])
