"""The op sample table on a GPU: every row in every dtype and layout."""

import pytest

import braidflow as flow
from tests.backends.opencl import test_table as shared
from tests.backends.opencl.test_table import test_row  # noqa: F401

pytestmark = pytest.mark.gpu


@pytest.fixture
def device(monkeypatch):
    # The oracle is a CPU, which keeps all of float32's bits.
    monkeypatch.setattr(flow.backends.cudnn, "allow_tf32", False)
    return "cuda"


@pytest.mark.parametrize("name, dtype, layout, order", shared.EVERY_VARIANT)
def test_variant(name, dtype, layout, order, device):
    shared.test_variant(name, dtype, layout, order, device)
