"""Tensors that a model keeps in files beside it.

onnx's own loader refuses every link, and so the Hugging Face cache. Here a link is followed if it ends among the
model's own files. Anything else is refused, or a model could give a user's private file as its output.
"""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
import onnx


class ExternalData:
    """`model_path` is None for a model that did not come from a file."""

    def __init__(self, model_path: str | None) -> None:
        self._folders: list[Path] = []
        self._files: dict[str, Path] = {}
        if model_path is not None:
            # The second differs if the model itself is a link.
            self._folders = [_real(Path(model_path).parent), _real(Path(model_path)).parent]

    @property
    def locations(self) -> list[str]:
        """The locations of the files that have been read."""
        return list(self._files)

    def read(self, tensor: onnx.TensorProto, most_bytes: int) -> np.ndarray:
        """Its bytes. If it states no length, they go on to the file's end, or to `most_bytes`."""
        if not self._folders:
            raise ValueError(
                f"path_or_model keeps {tensor.name!r} in an external file that is not loaded; pass the model's path"
            )
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = str(entries.get("location", ""))
        described = f"path_or_model keeps {tensor.name!r} in {location!r}"
        if location not in self._files:
            self._files[location] = self._find(location, described)
        offset, length = entries.get("offset") or "0", entries.get("length") or "0"
        if not offset.isdecimal() or not length.isdecimal():
            raise ValueError(f"{described}, but its offset {offset!r} or length {length!r} is not a count of bytes")
        with self._files[location].open("rb") as file:
            size, start = file.seek(0, os.SEEK_END), int(offset)
            stop = start + (int(length) or max(min(size - start, most_bytes), 0))
            if stop <= size:
                file.seek(start)
                raw = np.empty(stop - start, np.uint8)
                if file.readinto(raw.data) == len(raw):
                    return raw
        raise ValueError(f"{described} up to byte {stop}, but that file has {size}; download or copy it again")

    def _find(self, location: str, described: str) -> Path:
        relative = Path(os.path.normpath(location))
        if relative.anchor or relative.parts[:1] in ((), (os.pardir,)) or "\0" in location:
            raise ValueError(f"{described}, but external data must be a file inside the model's folder")
        places = [folder / relative for folder in self._folders]
        path = _real(next(filter(os.path.lexists, places), places[0]))
        if not any(path.is_relative_to(folder) for folder in (*self._folders, *_hub_stores(self._folders[0]))):
            raise ValueError(
                f"{described}, which links to {str(path)!r}, outside the model's folder; "
                "if you trust that file, put a copy or a hard link in the link's place"
            )
        if not path.exists():
            raise FileNotFoundError(f"{described}, but {str(places[0])!r} is missing; download or copy that file too")
        if not path.is_file():
            raise ValueError(f"{described}, which is not a regular file")
        return path


def _real(path: Path) -> Path:
    """`Path.resolve` raises a RuntimeError for a loop of links."""
    return Path(os.path.realpath(path))


def _hub_stores(folder: Path) -> list[Path]:
    """Where the links in a snapshot of the Hugging Face cache end: its repository's blobs, or the whole cache's."""
    repositories = [parent.parent for parent in folder.parents if parent.name == "snapshots"]
    return [owner / "blobs" for repository in repositories[:1] for owner in (repository, repository.parent)]
