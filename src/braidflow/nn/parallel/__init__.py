"""Data parallelism on local tensors."""

from braidflow.nn.parallel.distributed import DistributedDataParallel
from braidflow.runtime import tracebacks

__all__ = ["DistributedDataParallel"]

tracebacks.guard(globals())
