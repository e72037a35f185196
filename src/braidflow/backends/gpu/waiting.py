"""Waits for a device in a way that Ctrl-C can end, which its driver's own waits do not allow."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

# A nap is this part of the time waited so far, which bounds the delay that it adds.
_NAP_SHARE, _LONGEST_NAP = 0.01, 0.02


def await_in_naps(is_done: Callable[[], bool]) -> None:
    """The driver's wait must follow: it reports errors, and serves the threads that get no signals."""
    if threading.current_thread() is threading.main_thread():
        start = time.monotonic()
        while not is_done():
            time.sleep(min((time.monotonic() - start) * _NAP_SHARE, _LONGEST_NAP))
