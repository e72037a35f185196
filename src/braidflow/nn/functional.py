"""The layers as plain functions. Each is defined beside its op, in `braidflow.ops`."""

from braidflow.ops.functional_namespace import *  # noqa: F403
