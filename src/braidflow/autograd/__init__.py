"""Automatic differentiation."""

from braidflow.autograd import function, functional, graph, profiler
from braidflow.autograd.anomaly_mode import *
from braidflow.autograd.function import Function
from braidflow.autograd.gradcheck import gradcheck, gradgradcheck
from braidflow.autograd.variable import Variable
from braidflow.tensor.engine import backward, grad
from braidflow.tensor.grad_mode import *
