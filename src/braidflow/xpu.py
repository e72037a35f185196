"""Intel's GPUs, for which braidflow has no back end."""

from braidflow.cuda import device_count, is_available, is_current_stream_capturing

__all__ = ["device_count", "is_available", "is_current_stream_capturing"]
