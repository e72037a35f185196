"""Ready-made networks."""

from braidflow.models.resnet import *
