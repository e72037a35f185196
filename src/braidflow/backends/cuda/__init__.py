"""The CUDA back end, and PyTorch's switches of the same name. Nothing touches CUDA before a GPU is asked for."""

import importlib.util

from braidflow.backends.cuda.presence import backend
from braidflow.backends.cuda.presence import load_cupy as load_cupy
from braidflow.backends.cuda.switches import matmul as matmul

contexts, check_process = backend.contexts, backend.check_process
device_count, driver = backend.device_count, backend.driver


def is_built() -> bool:
    """Whether the extra is installed."""
    return importlib.util.find_spec("cupy") is not None
