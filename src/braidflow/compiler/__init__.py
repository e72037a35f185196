"""`braidflow.compile`: PyTorch's spelling of the compiler."""

from braidflow.compiler.api import *
from braidflow.runtime import tracebacks as _tracebacks

_tracebacks.guard(globals())
