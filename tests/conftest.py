import os
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

# Tests keep their kernels out of the user's cache.
os.environ.setdefault("BRAIDFLOW_CACHE_DIR", str(Path(__file__).parents[1] / "build" / "kernels"))

# Left to `make test-slow`, so that `make test` stays under ten minutes on two cores.
SLOW = tuple(
    f"tests/{path}"
    for path in """
    backends/opencl/test_oclgrind.py backends/opencl/test_products.py backends/opencl/test_table.py
    backends/test_aarch64.py distributed/test_boxing.py distributed/test_table.py docs/ examples/ fuzzing/
    graph/test_table.py jobs/ libraries/ lite/test_models.py native/ onnx/test_export_table.py onnx/test_node_cases.py
    opinfo/
    """.split()
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(SLOW):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def seeded(request):
    """A test draws the same numbers whichever tests ran before it."""
    seed = zlib.crc32(request.node.nodeid.encode())
    np.random.seed(seed)
    for library in filter(None, map(sys.modules.get, ("braidflow", "torch"))):
        library.default_generator.manual_seed(seed)


@pytest.fixture
def frequent_switches():
    """Threads take turns as often as they can."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)
