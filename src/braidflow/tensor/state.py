"""What each thread decides for itself."""

from __future__ import annotations

import threading


class _State(threading.local):
    grad_enabled = True


state = _State()
