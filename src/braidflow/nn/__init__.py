"""Layers, and the module that holds their state."""

from braidflow.nn import functional
