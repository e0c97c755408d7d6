"""A model's plans in the kernel cache, with their machine code and packed weights.

A *journal* is a chain of numbered files. Each holds one pickled record, and those of its arrays that neither the model
nor an earlier file has. Large files are mapped, so processes share their memory. Any trouble ends the chain there, and
means only that lowp plans again.

    | seal | size of the pickle | pickle | arrays, from a page's start |
"""

from __future__ import annotations

import hashlib
import io
import mmap
import os
import pickle
from bisect import bisect
from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from lowp._cpu import host, memory
from lowp._cpu.llvm import cache as disk
from lowp._cpu.llvm import cache_key, jit
from lowp._cpu.program import Code
from lowp._cpu.sizes import CACHE_LINE, round_up

MOST_FILES = 64
_SEAL_BYTES = hashlib.sha256().digest_size
_SIZE_BYTES = 8
_PAGE = 4096
_LEAST_MAPPED_BYTES = 1 << 20  # a mapping holds a file descriptor
_CHUNK_BYTES = 1 << 17


class _Region(NamedTuple):
    """Memory that a record can point into. `source` counts the model's arrays and then the files."""

    address: int
    array: np.ndarray  # of bytes
    source: int
    offset: int


class _Chain(NamedTuple):
    """It is replaced whole, so threads that append at once can lose a record but not corrupt one."""

    files: int
    seal: bytes
    regions: tuple[_Region, ...]  # by address


class Journal:
    """`recipe` is all that the records depend on. They may hold views of the model's `arrays` at no cost."""

    def __init__(self, recipe: Sequence[object], arrays: Sequence[np.ndarray] = ()) -> None:
        self._recipe, self._key = recipe, cache_key.key(*recipe) if memory.policy.reuses_rooms else None
        self._sources = [_bytes_of(array) for array in arrays if array.flags.c_contiguous and not array.dtype.hasobject]
        regions = [_Region(array.ctypes.data, array, number, 0) for number, array in enumerate(self._sources)]
        self._chain = _Chain(0, b"", _by_address(regions))

    def read(self) -> list[Any]:
        """The records, oldest first."""
        records = []
        sources = list(self._sources)
        chain = self._chain
        while self._key and chain.files < MOST_FILES:
            try:
                seal, pickled, arrays = self._read_file(chain)
                records.append(_PlanUnpickler(io.BytesIO(pickled), [*sources, arrays]).load())
            except (OSError, ValueError):
                break
            region = _Region(arrays.ctypes.data, arrays, len(sources), 0)
            sources.append(arrays)
            self._chain = chain = _Chain(chain.files + 1, seal, _by_address([*chain.regions, region]))
        return records

    def append(self, record: Any) -> None:
        chain = self._chain
        if not self._key or chain.files >= MOST_FILES or self._key != cache_key.key(*self._recipe):
            return
        writer = _PlanPickler(pickled := io.BytesIO(), chain.regions, len(self._sources) + chain.files)
        try:
            writer.dump(record)
        except (pickle.PicklingError, AttributeError, TypeError):  # such as a constant that is a user's object
            return
        head = pickled.tell().to_bytes(_SIZE_BYTES, "little") + pickled.getvalue()
        head += bytes(-(_SEAL_BYTES + len(head)) % _PAGE)

        def fill(file: BinaryIO) -> None:
            file.write(bytes(_SEAL_BYTES) + head)
            for region in writer.regions:
                file.seek(_SEAL_BYTES + len(head) + region.offset)
                file.write(region.array.data)
            file.truncate(_SEAL_BYTES + len(head) + round_up(writer.nbytes, _PAGE))
            file.seek(_SEAL_BYTES + len(head))
            seal = self._seal(chain, head, file)
            file.seek(0)
            file.write(seal)
            grown.append(_Chain(chain.files + 1, seal, _by_address([*chain.regions, *writer.regions])))

        grown: list[_Chain] = []
        if disk.publish(self._key, f".{chain.files}.plan", len(head) + writer.nbytes, fill):
            self._chain = grown[0]

    def _read_file(self, chain: _Chain) -> tuple[bytes, bytes, np.ndarray]:
        assert self._key
        with disk.opened(self._key, f".{chain.files}.plan") as file:
            file_bytes = os.fstat(file.fileno()).st_size
            seal = file.read(_SEAL_BYTES)
            size = file.read(_SIZE_BYTES)
            start = round_up(_SEAL_BYTES + _SIZE_BYTES + int.from_bytes(size, "little"), _PAGE)
            if start > file_bytes or file_bytes % _PAGE:
                raise ValueError("the file was cut short")
            pickled = file.read(start - _SEAL_BYTES - _SIZE_BYTES)
            if seal != self._seal(chain, size + pickled, file):
                raise ValueError("the file is damaged, or follows another")
            if file_bytes - start >= _LEAST_MAPPED_BYTES:
                mapping = mmap.mmap(file.fileno(), file_bytes, access=mmap.ACCESS_READ)
                return seal, pickled, np.frombuffer(mapping, np.uint8, offset=start)
            arrays = memory.empty(file_bytes - start, np.uint8)
            file.seek(start)
            file.readinto(arrays.data)  # type: ignore[attr-defined]
            return seal, pickled, arrays

    def _seal(self, chain: _Chain, head: bytes, arrays: BinaryIO) -> bytes:
        """The arrays count by each page's weighted sum, which finds damage several times faster than hashing them."""
        seal, chunk = (
            hashlib.sha256(f"{self._key}".encode() + chain.seal + head),
            np.empty(_CHUNK_BYTES // 8, np.uint64),
        )
        weights = np.arange(1, 2 * _PAGE // 8, 2, dtype=np.uint64)
        while count := arrays.readinto(chunk.data):  # type: ignore[attr-defined]
            seal.update((chunk[: count // 8].reshape(-1, len(weights)) @ weights).data)
        return seal.digest()


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _by_address(regions: Sequence[_Region]) -> tuple[_Region, ...]:
    return tuple(sorted(regions, key=lambda region: (region.address, region.array.size)))


class _PlanPickler(pickle.Pickler):
    """Puts places in the stead of arrays, and machine code in that of generators. `regions` are the arrays to write."""

    def __init__(self, file: BinaryIO, known: Sequence[_Region], source: int) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._known = known
        self._addresses = [region.address for region in known]
        self._source = source
        self.regions: list[_Region] = []
        self.nbytes = 0

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Code:
            return _runnable, tuple(jit.compiled(value.generator, value.subject, *value.variant))
        if type(value) is not np.ndarray or value.dtype.hasobject or not value.size:
            return NotImplemented
        reaches = [(length - 1) * stride for length, stride in zip(value.shape, value.strides, strict=True)]
        first = value.ctypes.data + sum(reach for reach in reaches if reach < 0)
        nbytes = sum(map(abs, reaches)) + value.itemsize
        region = next(iter(self._known[: bisect(self._addresses, first)][-1:]), None)
        if region is None or first + nbytes > region.address + region.array.size:
            region = self._add(value, first, nbytes)
        offset = region.offset + value.ctypes.data - region.address
        return _view, (region.source, offset, value.shape, value.strides, value.dtype)

    def _add(self, value: np.ndarray, first: int, nbytes: int) -> _Region:
        """All the memory that `value` spans, since launches hold its strides."""
        corner = value[(*(slice(-1, None) if stride < 0 else slice(1) for stride in value.strides), ...)]
        span = np.lib.stride_tricks.as_strided(_bytes_of(corner), (nbytes,), (1,))
        self.regions.append(_Region(first, span, self._source, round_up(self.nbytes, CACHE_LINE)))
        self.nbytes = self.regions[-1].offset + nbytes
        return self.regions[-1]


def _runnable(stored: bytes, features: tuple[str, ...]) -> jit.Compiled:
    if "amx-tile" in features and not host.request_amx():
        raise ValueError("this process may not use AMX")
    return jit.Compiled(stored, features)


def _view(*place: Any) -> np.ndarray:
    raise NotImplementedError("a `_PlanUnpickler` stands in for this")


class _PlanUnpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, sources: Sequence[np.ndarray]) -> None:
        super().__init__(file)
        self._sources = sources

    def find_class(self, module: str, name: str) -> Any:
        sources = self._sources

        def view(source: int, offset: int, shape: Any, strides: Any, dtype: np.dtype) -> np.ndarray:
            return np.ndarray(shape, dtype, sources[source], offset, strides)

        return view if (module, name) == (__name__, _view.__name__) else super().find_class(module, name)
