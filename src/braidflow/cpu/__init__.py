"""The CPU's answers to what scripts ask of a device's module."""

from typing import Any

from braidflow.cpu import amp
from braidflow.runtime import threads, tracebacks


def is_available() -> bool:
    return True


def device_count() -> int:
    return 1


def current_device() -> str:
    return "cpu"


def synchronize(device: Any = None) -> None:
    threads.synchronize()


tracebacks.guard(globals())
