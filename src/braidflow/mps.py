"""Apple's GPUs, for which braidflow has no back end."""

from braidflow.accelerator import device_count, is_available

__all__ = ["device_count", "is_available"]
