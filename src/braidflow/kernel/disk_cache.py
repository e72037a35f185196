"""Object code kept between runs. The cache only saves time, so a damaged or unwritable one is never an error."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import time
import uuid
from pathlib import Path

from braidflow.core import settings
from braidflow.core.shapes import round_up

_DIGEST_BYTES = hashlib.sha256().digest_size
_MOST_BYTES = 1 << 30
_BLOCK_BYTES = 4096
# How often the folder is trimmed, on average, while that many bytes are written.
_TRIMS = 16
# A partial file of this age has lost its writer.
_ABANDONED_SECONDS = 3600
_PARTIAL = re.compile(r"\.[0-9a-f]{32}\.partial")
_ENTRY = re.compile(r".*_[0-9a-f]{32,}")


def user_cache() -> Path:
    home = os.path.expanduser("~")
    # The tilde stays for a user without a home, and must not become a folder wherever the program runs.
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.join("/" if home == "~" else home, ".cache"))


def directory() -> Path:
    return settings.CACHE_DIR.get() or user_cache() / "braidflow"


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    path = directory() / key
    try:
        status = path.stat()
        # Reading a pipe or a device may never end.
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MOST_BYTES:
            return None
        content = path.read_bytes()
    except OSError:
        return None
    digest, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return code if digest == _digest(key, code) else None


def write(key: str, code: bytes) -> None:
    folder, digest = directory(), _digest(key, code)
    partial = folder / f".{uuid.uuid4().hex}.partial"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            partial.write_bytes(digest + code)
            partial.replace(folder / key)
        finally:
            partial.unlink(missing_ok=True)
        # The digest draws lots, so processes need no shared counter, and few of them pay for a listing.
        if int.from_bytes(digest, "big") % (_MOST_BYTES // _TRIMS) < round_up(len(digest + code), _BLOCK_BYTES):
            _trim(folder)


def _trim(folder: Path) -> None:
    """Removes what killed writers left, and the least recently used entries beyond the limit."""
    entries = []
    for path in folder.iterdir():
        # Another process may be trimming too.
        with contextlib.suppress(OSError):
            status = path.lstat()
            if _ENTRY.fullmatch(path.name):
                entries.append((max(status.st_atime, status.st_mtime), round_up(status.st_size, _BLOCK_BYTES), path))
            elif _PARTIAL.fullmatch(path.name) and status.st_mtime < time.time() - _ABANDONED_SECONDS:
                path.unlink()
    kept = 0
    for _, size, path in sorted(entries, reverse=True):
        if kept + size <= _MOST_BYTES:
            kept += size
        # The folder may hold a user's own files, and only a right digest proves that one is ours.
        elif read(path.name) is not None:
            path.unlink(missing_ok=True)
