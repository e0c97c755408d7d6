"""Opening a model by its file's suffix."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lowp._graph.session import BaseSession

READERS = {".onnx": "lowp.onnx", ".tflite": "lowp.tflite"}


def is_model(path: str | Path) -> bool:
    return Path(path).suffix.lower() in READERS


def open_session(path: str | Path) -> BaseSession:
    if not is_model(path):
        raise ValueError(
            f"a model's name must end in {' or '.join(READERS)}, to give its format; {str(path)!r} does not"
        )
    return importlib.import_module(READERS[Path(path).suffix.lower()]).Session(path)
