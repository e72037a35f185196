"""Object code kept between runs. The cache only saves time, so a damaged or unwritable one is never an error."""

from __future__ import annotations

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

from braidflow.core import settings

_DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return settings.CACHE_DIR.get() or Path(user_cache, "braidflow")


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    try:
        content = (directory() / key).read_bytes()
    except OSError:
        return None
    digest, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return code if digest == _digest(key, code) else None


def write(key: str, code: bytes) -> None:
    folder = directory()
    partial = folder / f".{uuid.uuid4().hex}"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            partial.write_bytes(_digest(key, code) + code)
            partial.replace(folder / key)
        finally:
            partial.unlink(missing_ok=True)
