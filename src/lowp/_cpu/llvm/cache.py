"""Compiled kernels and models' plans on disk. Any trouble with the cache means only that lowp compiles again."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

import platformdirs

from lowp._cpu import host

_DIGEST_BYTES = hashlib.sha256().digest_size
_OWN_NAME = re.compile(r"[0-9a-f]{32}\.([0-9a-f.]+\.)?(kernel|plan|draft)")
DEFAULT_MEGABYTES = 4096
_TRIMS_PER_LIMIT = 16  # listing the folder takes time, so a process does it again only once it has added this fraction
_written_since_trim: dict[Path, int] = {}


def folder() -> Path | None:
    """None for a user with no home, as in many containers."""
    if chosen := os.environ.get("LOWP_CACHE_DIR"):
        return Path(chosen)
    try:
        usual = Path(platformdirs.user_cache_dir("lowp", appauthor=False))
    except (KeyError, OSError, RuntimeError, ValueError):
        return None
    return usual if usual.is_absolute() else None  # older versions of platformdirs leave the "~" in place


def limit_bytes() -> int:
    text = os.environ.get("LOWP_CACHE_MB", "").strip() or str(DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise ValueError(
            f"LOWP_CACHE_MB must be a whole number of megabytes, such as {DEFAULT_MEGABYTES}, not {text!r}"
        )
    return int(text) << 20


def files(suffix: str = ".kernel") -> list[Path]:
    with contextlib.suppress(OSError):
        if parent := folder():
            return sorted(parent.glob(f"*{suffix}"))
    return []


def total_bytes(suffix: str) -> int:
    total = 0
    for path in files(suffix):
        with contextlib.suppress(OSError):  # another process may have just removed it
            total += path.stat().st_size
    return total


def _path(key: str, suffix: str) -> Path:
    if parent := folder():
        return parent / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}{suffix}"
    raise FileNotFoundError("this user has no cache folder")


def _seal(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    """The code stored under `key`, if it is whole."""
    with contextlib.suppress(OSError), opened(key, ".kernel") as file:
        seal, code = file.read(_DIGEST_BYTES), file.read()
        if seal == _seal(key, code):
            return code
    return None


def write(key: str, code: bytes) -> None:
    publish(key, ".kernel", len(code), lambda file: file.write(_seal(key, code) + code))


@contextlib.contextmanager
def opened(key: str, suffix: str) -> Iterator[BinaryIO]:
    """A file that nobody else could have written, or else an OSError."""
    path = _path(key, suffix)
    with path.open("rb") as file:
        if not host.is_private(file.fileno()):
            raise PermissionError(f"others can write to {path}")
        with contextlib.suppress(OSError):
            os.utime(path)  # so that it is among the last to be trimmed
        yield file


def publish(key: str, suffix: str, nbytes: int, fill: Callable[[BinaryIO], object]) -> bool:
    """Whether the file that `fill` writes, of about `nbytes`, is now there. It appears whole or not at all."""
    if 2 * nbytes > limit_bytes():
        return False
    # Not tempfile: it is slow to import, and a signal handler may be calling from the middle of that import.
    with contextlib.suppress(OSError):
        path = _path(key, suffix)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _make_room(path.parent, nbytes)
        draft = path.with_suffix(f".{os.urandom(8).hex()}.draft")
        try:
            with open(draft, "x+b", opener=partial(os.open, mode=0o600)) as file:
                fill(file)
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)
        return True
    return False


def _make_room(parent: Path, nbytes: int) -> None:
    """Removes the files of lowp's that were used longest ago."""
    limit = limit_bytes()
    written = _written_since_trim[parent] = _written_since_trim.get(parent, limit) + nbytes
    if written <= limit // _TRIMS_PER_LIMIT:
        return
    _written_since_trim[parent], found = 0, []
    for entry in list(os.scandir(parent)):
        with contextlib.suppress(OSError):
            if _OWN_NAME.fullmatch(entry.name):
                found.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    excess = sum(size for _, size, _ in found) + nbytes + limit // _TRIMS_PER_LIMIT - limit
    for _, size, path in sorted(found):
        if excess <= 0:
            break
        with contextlib.suppress(OSError):
            os.remove(path)
            excess -= size
