"""Intel's GPUs, for which braidflow has no back end."""


def is_available() -> bool:
    return False


is_current_stream_capturing = is_available


def device_count() -> int:
    return 0
