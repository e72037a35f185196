"""What runs in a loader's worker process: it answers each task with one reply, in order."""

from __future__ import annotations

import contextlib
import enum
import multiprocessing
import os
import pickle
import random
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

import numpy as np

from braidflow.ops.generator import manual_seed
from braidflow.runtime.threads import set_num_threads
from braidflow.utils.data import channel, worker_info
from braidflow.utils.data.dataset import IterableDataset
from braidflow.utils.data.fetching import Source

_PARENT_CHECK_SECONDS = 0.25


class Notice(enum.Enum):
    # To a worker, which does not reply.
    NEW_EPOCH = enum.auto()
    # From a worker whose iterable dataset has ended.
    EXHAUSTED = enum.auto()


class _Text(str):
    """KeyError shows its argument's repr, which would put a traceback on one line."""

    def __repr__(self) -> str:
        return str(self)


class Failure:
    """An exception as text and a class, since exceptions themselves often do not survive pickling."""

    def __init__(self, error: Exception, worker: int, fatal: bool = False) -> None:
        trace = "".join(traceback.format_exception(error))
        self.message = f"Caught {type(error).__name__} in DataLoader worker process {worker}.\nOriginal {trace}"
        self.fatal = fatal
        try:
            self.kind = pickle.loads(pickle.dumps(type(error)))
        except Exception:
            self.kind = RuntimeError

    def _rebuilt(self) -> Exception:
        try:
            return self.kind(_Text(self.message))
        except Exception:
            return RuntimeError(self.message)

    def reraise(self) -> NoReturn:
        # No local holds the exception: that would be a cycle, which keeps the workers until the next collection.
        raise self._rebuilt()


def main(
    end: socket.socket,
    source: Source,
    index: int,
    count: int,
    base_seed: int,
    initialize: Callable[[int], object] | None,
) -> None:
    # Ctrl-C reaches the whole process group, and is the parent's to handle.
    signal.signal(signal.SIGINT, lambda number, frame: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    end.setblocking(True)
    set_num_threads(1)
    seed = base_seed + index
    random.seed(seed)
    manual_seed(seed)
    # NumPy and Python share an algorithm, so the same key would give both the same stream.
    np.random.seed(np.random.SeedSequence(seed).generate_state(4))
    worker_info.current = worker_info.WorkerInfo(index, count, seed, source.dataset)
    with contextlib.suppress(channel.Closed):
        try:
            if initialize is not None:
                initialize(index)
            _serve(end, source, index)
        except channel.Closed:
            raise
        except Exception as error:
            channel.send(end, Failure(error, index, fatal=True))
            # Leaving now could be reported as a death, ahead of its cause.
            while True:
                channel.receive(end, discard=True)


def _serve(end: socket.socket, source: Source, index: int) -> NoReturn:
    while True:
        keys = channel.receive(end)
        if keys is Notice.NEW_EPOCH:
            fetch = source.start_epoch()
            continue
        try:
            channel.send(end, fetch(keys))
        except channel.Closed:
            raise
        except Exception as error:
            ended = isinstance(error, StopIteration) and isinstance(source.dataset, IterableDataset)
            channel.send(end, Notice.EXHAUSTED if ended else Failure(error, index))


def _exit_with_parent(parent_id: int) -> None:
    """A parent that is killed cannot stop its workers, which may be stuck in a dataset."""
    # The loader's process is not the system's idea of the parent under a fork server.
    loader = multiprocessing.parent_process()
    while os.getppid() == parent_id and loader is not None and loader.is_alive():
        time.sleep(_PARENT_CHECK_SECONDS)
    os._exit(1)
