"""Compiled kernels on disk. Any trouble with the cache means only that lowp compiles again."""

from __future__ import annotations

import contextlib
import hashlib
import os
from functools import partial
from pathlib import Path

import platformdirs

from lowp._cpu import host

_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path | None:
    """None for a user with no home, as in many containers."""
    if chosen := os.environ.get("LOWP_CACHE_DIR"):
        return Path(chosen)
    try:
        usual = Path(platformdirs.user_cache_dir("lowp", appauthor=False))
    except (KeyError, OSError, RuntimeError, ValueError):
        return None
    return usual if usual.is_absolute() else None  # older versions of platformdirs leave the "~" in place


def files() -> list[Path]:
    with contextlib.suppress(OSError):
        if parent := folder():
            return sorted(parent.glob("*.kernel"))
    return []


def _path(key: str) -> Path:
    if parent := folder():
        return parent / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.kernel"
    raise FileNotFoundError("this user has no cache folder")


def _seal(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    """The code stored under `key`, if it is whole and nobody else could have written it."""
    with contextlib.suppress(OSError), _path(key).open("rb") as file:
        if host.is_private(file.fileno()):
            seal, code = file.read(_DIGEST_BYTES), file.read()
            if seal == _seal(key, code):
                return code
    return None


def write(key: str, code: bytes) -> None:
    # Not tempfile: it is slow to import, and a signal handler may be calling from the middle of that import.
    with contextlib.suppress(OSError):
        path = _path(key)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.urandom(8).hex()}.draft")
        try:
            with open(draft, "xb", opener=partial(os.open, mode=0o600)) as file:
                file.write(_seal(key, code) + code)
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)
