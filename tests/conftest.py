import os
import sys
from pathlib import Path

import pytest

# Tests keep their kernels out of the user's cache.
os.environ.setdefault("BRAIDFLOW_CACHE_DIR", str(Path(__file__).parents[1] / "build" / "kernels"))


@pytest.fixture
def frequent_switches():
    """Threads take turns as often as they can."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)
