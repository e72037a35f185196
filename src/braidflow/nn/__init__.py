"""Layers, and the module that holds their state."""

from braidflow.nn import functional, init, modules, parameter, utils
from braidflow.nn.modules import *
from braidflow.nn.parameter import Buffer, Parameter
