"""Streams and events. A GPU has one queue, which runs in order: all its streams stand for that, and never overlap."""

from __future__ import annotations

import threading
from typing import Any

from braidflow.backends.cuda import presence
from braidflow.backends.gpu import ordering
from braidflow.core import devices

__all__ = ["Event", "Stream", "StreamContext", "current_stream", "default_stream", "set_stream", "stream"]


class Stream:
    def __init__(self, device: Any = None, priority: int = 0) -> None:
        self._context = presence.context_of(device)
        self.device, self.priority = self._context.device, priority

    @property
    def cuda_stream(self) -> int:
        """The queue's handle, for other libraries."""
        return self._context.queue.ptr

    def query(self) -> bool:
        return self.record_event().query()

    def synchronize(self) -> None:
        self._context.synchronize()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: Stream) -> None:
        if stream.device != self.device:
            stream.synchronize()

    def __enter__(self) -> Stream:
        _chosen.blocks.append(block := StreamContext(self))
        block.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        _chosen.blocks.pop().__exit__()

    def __repr__(self) -> str:
        return f"<braidflow.cuda.Stream device={self.device}>"


class Event:
    """A moment in a GPU's queue. `blocking` is a hint."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        if interprocess:
            raise NotImplementedError("Event: interprocess=True is not supported; use distributed.barrier()")
        self._context, self._is_timed = presence.context_of(), enable_timing
        self._mark: Any = None

    @property
    def device(self) -> devices.device | None:
        return None if self._mark is None else self._context.device

    def record(self, stream: Stream | None = None) -> None:
        self._context = presence.context_of(stream and stream.device)
        ordering.catch_up()
        self._mark = self._context.mark()

    def query(self) -> bool:
        return self._mark is None or self._mark.done

    def synchronize(self) -> None:
        if self._mark is not None:
            self._context.seconds_between(self._mark, self._mark)

    def wait(self, stream: Stream | None = None) -> None:
        """Later work on the same GPU waits anyway. For another GPU's, the caller does."""
        if presence.context_of(stream and stream.device) is not self._context:
            self.synchronize()

    def elapsed_time(self, end_event: Event) -> float:
        """In milliseconds. It waits for both events."""
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("elapsed_time: Both events must be created with argument 'enable_timing=True'")
        if self._mark is None or end_event._mark is None:
            raise ValueError("elapsed_time: Both events must be recorded before calculating elapsed time")
        if self._context is not end_event._context:
            raise RuntimeError(f"elapsed_time: the events are on {self.device} and {end_event.device}; use one GPU")
        self.synchronize()
        return 1e3 * self._context.seconds_between(self._mark, end_event._mark)


class _Chosen(threading.local):
    def __init__(self) -> None:
        self.streams: dict[devices.device, Stream] = {}
        # Of the open `with Stream():` blocks.
        self.blocks: list[StreamContext] = []


_chosen = _Chosen()
_default_streams: dict[devices.device, Stream] = {}


def default_stream(device: Any = None) -> Stream:
    place = presence.place_of(device)
    return _default_streams.get(place) or _default_streams.setdefault(place, Stream(place))


def current_stream(device: Any = None) -> Stream:
    return _chosen.streams.get(presence.place_of(device)) or default_stream(device)


def set_stream(stream: Stream | None) -> None:
    """The stream's GPU becomes the current one too."""
    if stream is not None:
        _chosen.streams[stream.device], devices.defaults.cuda_index = stream, stream.device.index


class StreamContext:
    """Inside the block, the stream and its GPU are the current ones. None changes nothing."""

    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream
        self._outer: list[tuple[dict[devices.device, Stream], int]] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            self._outer.append((dict(_chosen.streams), devices.defaults.cuda_index))
            set_stream(self.stream)

    def __exit__(self, *exception: object) -> None:
        if self.stream is not None:
            _chosen.streams, devices.defaults.cuda_index = self._outer.pop()


def stream(stream: Stream | None) -> StreamContext:
    return StreamContext(stream)
