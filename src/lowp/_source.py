"""Which build of lowp this process runs. `lowp` imports this first, to see the files before any other is loaded."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Iterator
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import cache_from_source
from typing import NamedTuple

PACKAGE = __name__.rpartition(".")[0]
_PREFIX = f"{PACKAGE}."
_FOLDER = os.path.dirname(globals().get("__file__") or "")  # some frozen builds set no __file__


class _Stamp(NamedTuple):
    """What changes when a file is edited or replaced, even by an installer that keeps modification times."""

    inode: int
    size: int
    modified: int
    changed: int


def _stamp(path: str) -> _Stamp:
    status = os.stat(path)
    return _Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _sources(folder: str) -> Iterator[str]:
    for entry in list(os.scandir(folder)):
        if entry.name.removesuffix(".py").isidentifier() and entry.name != "__pycache__":
            if entry.name.endswith(".py"):
                yield entry.path
            elif entry.is_dir():
                yield from _sources(entry.path)


def _stamps() -> dict[str, _Stamp]:
    try:
        return {path: _stamp(path) for path in _sources(_FOLDER)}
    except OSError:
        return {}


_AT_IMPORT = _stamps()
_vouched_for: dict[str, ModuleSpec | None] = {}


def fingerprint() -> str | None:
    """A digest of the whole package, or None unless every module loaded so far is known to have come from it."""
    global _vouched_for
    loaded = {
        name: getattr(module, "__spec__", None)
        for name, module in sys.modules.copy().items()
        if name.startswith(_PREFIX) and module is not None
    }
    # An import or a reload since the last look may have read an upgrade's files. Either makes a new spec.
    if any(spec is None or spec is not _vouched_for.get(name) for name, spec in loaded.items()):
        if not (all(map(_is_from_source, loaded.values())) and _digest() and _stamps() == _AT_IMPORT):
            return None
        _vouched_for = loaded
    return _digest()


def _is_from_source(spec: ModuleSpec | None) -> bool:
    """Not so in a zipped, frozen or bytecode-only build, nor under an import hook that may rewrite code."""
    return spec is not None and type(spec.loader) is SourceFileLoader and spec.origin in _AT_IMPORT


@cache
def _digest() -> str | None:
    digest = hashlib.sha256()
    try:
        for source, stamp in sorted(_AT_IMPORT.items()):
            for path in (source, *_doubtful_bytecode(source, stamp)):
                with open(path, "rb", buffering=0) as file:
                    content = file.read()
                digest.update(f"{source.removeprefix(_FOLDER)!a} {len(content)} ".encode() + content)
    except OSError:
        return None
    return digest.hexdigest()


def _doubtful_bytecode(source: str, stamp: _Stamp) -> list[str]:
    """Python may run bytecode from before the source last changed, since it compares only sizes and whole seconds."""
    bytecode = cache_from_source(source)
    try:
        return [bytecode] if _stamp(bytecode).modified < max(stamp.modified, stamp.changed) else []
    except OSError:
        return []
