"""The caches that pyopencl and PoCL keep beside ours. Unlike ours, they fail the program if they cannot be used."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import shutil
import tempfile
from pathlib import Path

from braidflow.kernel import disk_cache


@functools.cache
def prepare() -> None:
    """Comes before pyopencl is imported. A variable that the user has set stays."""
    # It would hold only a few lines of generated Python, in a database.
    os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
    if "POCL_CACHE_DIR" not in os.environ and not _is_writable(disk_cache.user_cache() / "pocl" / "kcache"):
        # PoCL compiles through files, and shows no device without a place for them.
        with contextlib.suppress(OSError):
            os.environ["POCL_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="braidflow-pocl-")
            atexit.register(_remove, folder, os.getpid())


def _is_writable(folder: Path) -> bool:
    nearest = next(filter(os.path.exists, (folder, *folder.parents)))
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            # A full disk still takes an empty file.
            return file.write(b"?") == 1
    except OSError:
        return False


def _remove(folder: str, process: int) -> None:
    if os.getpid() == process:
        shutil.rmtree(folder, ignore_errors=True)
