"""What a graph's compiled steps share. It does not refer to the graph, so dropping that frees them at once."""

from __future__ import annotations

import collections
import threading
from typing import Any

from braidflow import _native
from braidflow.nn.graph.config import GraphConfig


class Setup:
    def __init__(self, name: str) -> None:
        self.name, self.config = name, GraphConfig()
        self.optimizers: list[Any] = []
        self.schedulers: list[Any] = []
        self.scaler: Any = None
        self.debug_level = -1
        # Steps that threads take at once would mix up the optimizers' counts and gradients.
        self.stepping = threading.RLock()
        # The VM's sequence number after each of the latest calls.
        self._in_flight: collections.deque[int] = collections.deque()

    def __reduce__(self) -> tuple[Any, ...]:
        kept = {name: value for name, value in vars(self).items() if name not in ("stepping", "_in_flight")}
        return Setup, (self.name,), kept

    def wait_for_room(self) -> None:
        while len(self._in_flight) >= self.config.outputs_buffer_size:
            try:
                _native.wait_until(self._in_flight[0])
                self._in_flight.popleft()
            except IndexError:
                # Another thread took the last one.
                return

    def end_call(self) -> None:
        self._in_flight.append(_native.submitted())
