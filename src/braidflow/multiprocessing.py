"""Python's `multiprocessing`, and PyTorch's `spawn`, whose processes are the ranks of an MPI job."""

from __future__ import annotations

import io
import multiprocessing as _standard
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from multiprocessing import *  # noqa: F403
from multiprocessing import context, popen_spawn_posix, reduction
from multiprocessing import spawn as _preparation
from pathlib import Path
from typing import Any

from braidflow.core import world
from braidflow.distributed import mpiexec
from braidflow.runtime import job
from braidflow.tensor import Tensor


class ProcessException(Exception):
    def __init__(self, msg: str, error_index: int, pid: int) -> None:
        super().__init__(msg, error_index, pid)
        self.msg, self.error_index, self.pid = msg, error_index, pid

    def __str__(self) -> str:
        return self.msg


class ProcessRaisedException(ProcessException):
    """A rank raised an exception."""


class ProcessExitedException(ProcessException):
    """The job failed without an exception. `error_index` is -1 where only its output names the rank."""

    def __init__(self, msg: str, error_index: int, pid: int, exit_code: int = 1) -> None:
        super().__init__(msg, error_index, pid)
        self.exit_code = exit_code


class _Pickler(reduction.ForkingPickler):
    """It also plays the part of multiprocessing's starter, which queues and pipes ask to pass on their descriptors."""

    DupFd = popen_spawn_posix.Popen.DupFd

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.descriptors: list[int] = []

    def duplicate_for_child(self, descriptor: int) -> int:
        self.descriptors.append(descriptor)
        return descriptor

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor) and not value.is_meta and value.is_local and value.is_shared():
            raise NotImplementedError("spawn: a rank would get a copy of this shared tensor; fork a Process instead")
        return NotImplemented


class ProcessContext:
    def __init__(self, process: subprocess.Popen[bytes], folder: tempfile.TemporaryDirectory[str]) -> None:
        self._process, self._folder = process, folder
        self._failure: ProcessException | None = None

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        """Whether all ranks have finished. It raises if one has failed."""
        try:
            code = self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            return False
        except BaseException:
            self._process.terminate()
            self._process.wait()
            raise
        if code and self._failure is None:
            reports = sorted(Path(self._folder.name).glob("*.failure"), key=lambda path: path.stat().st_mtime_ns)
            lost = ProcessExitedException(f"the job ended with status {code}; its output names the rank", -1, -1, code)
            self._failure = pickle.loads(reports[0].read_bytes()) if reports else lost
        self._folder.cleanup()
        if self._failure is not None:
            raise self._failure
        return True


def spawn(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> ProcessContext | None:
    """Calls `fn(rank, *args)` on each rank of a new job. `fn` must be importable, and `args` are copied."""
    if daemon or start_method != "spawn":
        raise NotImplementedError("spawn: MPI starts the ranks, so daemon must be False and start_method 'spawn'")
    data = io.BytesIO()
    pickler = _Pickler(data)
    context.set_spawning_popen(pickler)  # type: ignore[arg-type]
    try:
        pickler.dump(_preparation.get_preparation_data("rank"))
        pickler.clear_memo()
        pickler.dump((fn, tuple(args)))
    finally:
        context.set_spawning_popen(None)
    folder = tempfile.TemporaryDirectory(prefix="braidflow-spawn-")
    Path(folder.name, "call").write_bytes(data.getvalue())
    program = [sys.executable, "-u", "-c", f"from {__name__} import _run_rank; _run_rank({folder.name!r})"]
    process = subprocess.Popen(mpiexec.command(nprocs, program), stdin=subprocess.DEVNULL, pass_fds=pickler.descriptors)
    started = ProcessContext(process, folder)
    if not join:
        return started
    started.join()
    return None


start_processes = spawn


def _run_rank(folder: str) -> None:
    rank = world.rank()
    failure: ProcessException
    try:
        with open(Path(folder, "call"), "rb") as file:
            # With this set, a script that spawns outside its `__main__` guard raises multiprocessing's usual error.
            vars(_standard.current_process())["_inheriting"] = True
            _preparation.prepare(pickle.load(file))
            function, arguments = pickle.load(file)
            del vars(_standard.current_process())["_inheriting"]
        function(rank, *arguments)
        return
    except SystemExit as stop:
        if not stop.code:
            return
        code = stop.code if isinstance(stop.code, int) else 1
        failure = ProcessExitedException(f"process {rank} terminated with exit code {code}", rank, os.getpid(), code)
        reason = f"rank {rank} exited with {stop.code!r}."
    except Exception as error:
        text = f"\n\n-- Process {rank} terminated with the following error:\n{traceback.format_exc()}"
        failure = ProcessRaisedException(text, rank, os.getpid())
        reason = f"rank {rank} raised {type(error).__name__}: {error}"
    # The job may be ended at any moment, so the report appears whole or not at all.
    draft = Path(folder, f"{rank}.draft")
    draft.write_bytes(pickle.dumps(failure))
    draft.rename(draft.with_suffix(".failure"))
    job.end(reason)
