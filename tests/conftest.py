import os
from pathlib import Path

# Tests keep their kernels out of the user's cache.
os.environ.setdefault("BRAIDFLOW_CACHE_DIR", str(Path(__file__).parents[1] / "build" / "kernels"))
