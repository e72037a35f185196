"""The device-neutral questions about accelerators. braidflow runs on the CPU alone."""

from __future__ import annotations

from typing import Any, NoReturn


def is_available() -> bool:
    return False


def device_count() -> int:
    return 0


def current_accelerator(check_available: bool = False) -> None:
    return None


def _needs_accelerator(*arguments: Any, **keywords: Any) -> NoReturn:
    raise RuntimeError("braidflow has no accelerator back end. Check accelerator.is_available(), and stay on the CPU.")


current_device_index = set_device_index = current_stream = synchronize = _needs_accelerator
