"""What each thread decides for itself."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from braidflow.tensor.saved import Packing


class _State(threading.local):
    grad_enabled = True
    # The hooks that tensors saved for the backward pass go through.
    packing: Packing | None = None
    # The running backward pass is limited to the inputs that its caller named.
    partial_backward = False


state = _State()
