"""Ready-made networks."""

from braidflow.models.resnet import *
from braidflow.runtime import tracebacks

tracebacks.guard(globals())
