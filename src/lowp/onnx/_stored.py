"""A model's file by way of the kernel cache, which keeps a copy of its weights.

Mapped from there, a weight takes memory only where it is read, and processes share it. The user's own file cannot be
mapped in that way, since it may be overwritten while a session lives.
"""

from __future__ import annotations

import hashlib
import os

import onnx

from lowp import _store
from lowp._cpu.models import Journal
from lowp.onnx._reading import ModelContents, ModelSource, read_model

_LEAST_COPIED_BYTES = 1 << 20


def digest_of(contents: ModelContents) -> str:
    """onnx's version counts, since its evaluator folds constants."""
    model, initializers = contents
    return _store.digest(onnx.__version__, model.SerializeToString(), [*initializers], *initializers.values())


def read_with_digest(source: ModelSource) -> tuple[ModelContents, str]:
    if not isinstance(source, str | os.PathLike) or not _is_large_file(source):
        contents = read_model(source)
        return contents, digest_of(contents)
    with open(source, "rb") as file:
        before = _stamp(os.fstat(file.fileno()))
        digest = _store.digest(
            onnx.__version__, os.path.splitext(source)[1], hashlib.file_digest(file, "sha256").digest()
        )
    if not (records := Journal(("contents", digest)).read()):
        external_files: list[str] = []
        contents = read_model(source, external_files)
        if external_files or before != _stamp(os.stat(source)):  # so the file's digest does not cover the model
            return contents, digest_of(contents)
        Journal(("contents", digest)).append((contents.model.SerializeToString(), contents.initializers))
        if not (records := Journal(("contents", digest)).read()):
            return contents, digest
    model, initializers = records[0]
    return ModelContents(onnx.ModelProto.FromString(model), initializers), digest


def _is_large_file(path: str | os.PathLike) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) >= _LEAST_COPIED_BYTES


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns
