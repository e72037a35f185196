"""PyTorch's `torch.distributed`, over MPI."""

from braidflow.distributed.collectives import *
from braidflow.distributed.groups import *
from braidflow.distributed.objects import *
from braidflow.distributed.work import Work
from braidflow.runtime import tracebacks as _tracebacks

_tracebacks.guard(globals())
