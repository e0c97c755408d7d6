"""The commands' .npy and .npz files. Any damage is one clear error, and an output appears only once it is whole."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO

import numpy as np

from lowp._storage import reading, replacing


@contextmanager
def _opened(name: str, path: str, form: str) -> Iterator[IO[bytes]]:
    try:
        with reading(path) as file:
            yield file
    except OSError as error:
        raise OSError(f"cannot read {name} from {path!r}: {error.strerror or error}") from error
    except Exception as error:  # NumPy parses the header as Python, so a damaged one can raise almost anything
        raise ValueError(f"{name}, {path!r}, must be a whole {form} ({str(error) or type(error).__name__})") from error


def _array(file: IO[bytes]) -> np.ndarray:
    array = np.lib.format.read_array(file, allow_pickle=False)
    if not array.itemsize:  # a header alone can declare any number of these
        raise ValueError(f"its dtype is {array.dtype}")
    return array


def read_array(name: str, path: str) -> np.ndarray:
    """`name` says what it is for, in errors."""
    with _opened(name, path, ".npy file of numbers, as numpy.save writes it") as file:
        return _array(file)


def read_arrays(name: str, path: str) -> dict[str, np.ndarray]:
    with (
        _opened(name, path, ".npz file of numbers, as numpy.savez writes it") as file,
        zipfile.ZipFile(file) as archive,
    ):
        return {member.removesuffix(".npy"): _array(archive.open(member)) for member in archive.namelist()}


def is_archive(path: str) -> bool:
    return path.lower().endswith(".npz")


def read_feeds(texts: Sequence[str], names: Sequence[str]) -> dict[str, np.ndarray]:
    """Each text is NAME=FILE, a .npz of named arrays, or a .npy for the first of `names` that the others leave."""
    named, unnamed = list[tuple[str, np.ndarray]](), []
    for text in texts:
        # Both a name and a path may hold "=", so only the model's own names count.
        if name := max((name for name in names if text.startswith(f"{name}=")), key=len, default=None):
            named.append((name, read_array(f"input {name!r}", text.removeprefix(f"{name}="))))
        elif is_archive(text):
            named += read_arrays("the inputs", text).items()
        else:
            unnamed.append(text)
    given = [name for name, _ in named]
    if repeated := sorted({name for name in given if given.count(name) > 1}):
        raise ValueError(f"the inputs {repeated} are given more than once; give each one file")
    left = [name for name in names if name not in given]
    if len(unnamed) > len(left):
        raise ValueError(f"no input is left for {unnamed[len(left)]!r}; the model takes {list(names)}")
    return dict(named) | {name: read_array(f"input {name!r}", path) for name, path in zip(left, unnamed, strict=False)}


def write_array(path: str, array: np.ndarray) -> None:
    with replacing(path) as file:
        np.save(file, array, allow_pickle=False)


def write_arrays(path: str, arrays: Mapping[str, np.ndarray]) -> None:
    """`np.savez` takes names as keywords, and so has no room for a tensor called "file"."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
