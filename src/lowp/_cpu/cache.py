"""Compiled kernels on disk. Any trouble with the cache means only that lowp compiles again."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

import platformdirs

from lowp._cpu import host

_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    return Path(os.environ.get("LOWP_CACHE_DIR") or platformdirs.user_cache_dir("lowp", appauthor=False))


def files() -> list[Path]:
    return sorted(folder().glob("*.kernel"))


def _path(key: str) -> Path:
    return folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.kernel"


def _seal(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    """The code stored under `key`, if it is whole and nobody else could have written it."""
    with contextlib.suppress(OSError), _path(key).open("rb") as file:
        if host.is_private(os.fstat(file.fileno())):
            seal, code = file.read(_DIGEST_BYTES), file.read()
            if seal == _seal(key, code):
                return code
    return None


def write(key: str, code: bytes) -> None:
    import tempfile  # slow to import, and a warm start never writes

    with contextlib.suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=folder(), suffix=".draft")
        try:
            with open(descriptor, "wb") as file:
                file.write(_seal(key, code) + code)
            os.replace(draft, _path(key))
        finally:
            Path(draft).unlink(missing_ok=True)
