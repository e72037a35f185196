"""Python values between ranks. Sending never waits, and what one rank sends to another arrives in order."""

from __future__ import annotations

import collections
import io
import pickle
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from braidflow.runtime import mpi
from braidflow.runtime.mpi import Connection

_LAST_PART, _MORE_PARTS = 0, 1
_LENGTH_BYTES = 4

# A message whose subject is here is answered on arrival, with its sender and value.
handlers: dict[Hashable, Callable[[int, Any], None]] = {}

_lock = threading.RLock()
_sending: list[Any] = []
_arriving: dict[int, collections.deque[tuple[Any, np.ndarray, int]]] = {}
_parts: dict[int, list[np.ndarray]] = collections.defaultdict(list)
_inbox: dict[tuple[int, Hashable], collections.deque[memoryview]] = {}


def send(ranks: Iterable[int], subject: Hashable, value: Any) -> None:
    heading, buffer = pickle.dumps(subject), io.BytesIO()
    buffer.write(len(heading).to_bytes(_LENGTH_BYTES, "little") + heading)
    pickle.dump(value, buffer, pickle.HIGHEST_PROTOCOL)
    data = memoryview(buffer.getvalue())
    with _lock:
        for rank in ranks:
            for start in range(0, len(data), mpi.CHUNK_BYTES):
                stop = start + mpi.CHUNK_BYTES
                # A synchronous send completes once it is received, so at exit we can tell that none is in flight.
                tag = _MORE_PARTS if stop < len(data) else _LAST_PART
                _sending.append(Connection.control.Issend(data[start:stop], rank, tag))


def collect() -> bool:
    """Moves messages along, and tells whether all have arrived, in both directions."""
    with _lock:
        status = Connection.api.Status()
        while (message := Connection.control.Improbe(status=status)) is not None:
            part = np.empty(status.Get_count(), np.uint8)
            _arriving.setdefault(status.source, collections.deque()).append((message.Irecv(part), part, status.tag))
        for rank, queue in list(_arriving.items()):
            while queue and queue[0][0].Test():
                _, part, tag = queue.popleft()
                _parts[rank].append(part)
                if tag == _LAST_PART:
                    _open(rank, _parts.pop(rank))
            if not queue:
                del _arriving[rank]
        if _sending and Connection.api.Request.Testsome(_sending):
            _sending[:] = filter(None, _sending)
        return not _sending and not _arriving


def _open(rank: int, parts: list[np.ndarray]) -> None:
    """Any thread may be here, so a value stays pickled until the one that wants it takes it."""
    data = (parts[0] if len(parts) == 1 else np.concatenate(parts)).data
    start = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
    subject, value = pickle.loads(data[_LENGTH_BYTES:start]), data[start:]
    if subject in handlers:
        handlers[subject](rank, pickle.loads(value))
    else:
        _inbox.setdefault((rank, subject), collections.deque()).append(value)


def waiting(rank: int, subject: Hashable) -> int:
    return len(_inbox.get((rank, subject), ()))


def take(rank: int, subject: Hashable) -> Any:
    with _lock:
        queue = _inbox[rank, subject]
        if len(queue) == 1:
            del _inbox[rank, subject]
        value = queue.popleft()
    return pickle.loads(value)
