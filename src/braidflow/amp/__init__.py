"""Automatic mixed precision."""

from braidflow.amp.autocast_mode import autocast, custom_bwd, custom_fwd, is_autocast_available
from braidflow.amp.grad_scaler import GradScaler, StaticGradScaler
from braidflow.runtime import tracebacks

__all__ = ["GradScaler", "StaticGradScaler", "autocast", "custom_bwd", "custom_fwd", "is_autocast_available"]

tracebacks.guard(globals())
