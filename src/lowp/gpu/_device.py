"""What every open GPU does, whatever its back end: it owns memory, and keeps freed memory for the next result."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np

from lowp.gpu._adapters import Adapter
from lowp.gpu._driver import exclusive, keep_forever, when_idle
from lowp.gpu._views import round_up

if TYPE_CHECKING:
    from lowp.gpu._plan import BoxedProduct, DeviceProgram

T = TypeVar("T")

# Buffers, and wgpu's bindings, hold whole units of this many bytes.
UNIT = 64

# A dropped buffer is collected by the next allocation, or at once if it is this large or this many are waiting.
_PROMPT_BYTES = 2**22
_PROMPT_COUNT = 64


def buffer_size(nbytes: int) -> int:
    return round_up(max(nbytes, 1), UNIT)


class DeviceBuffer:
    """Memory on a device, given back when this object is dropped. On CUDA, `key` is its address."""

    __slots__ = ("device", "key", "size")

    def __init__(self, device: Device, key: int, size: int) -> None:
        self.device = device
        self.key = key
        self.size = size

    def __del__(self) -> None:
        # This may run at any moment, in any thread, so it leaves the work to whoever holds the lock.
        dropped = self.device._dropped
        dropped.append((self.key, self.size))
        if self.size >= _PROMPT_BYTES or len(dropped) > _PROMPT_COUNT:
            when_idle(self.device._tidy)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "GPU memory cannot be pickled or deep-copied; use NumPy arrays, and upload or prepare them again"
        )


class Device(ABC):
    """A device works in order, so a buffer can serve a new product while earlier ones that use it are still queued.

    Only `upload`, `download`, `wait` and `call` take the lock. The other methods that touch the driver run inside them.
    """

    def __init__(self, adapter: Adapter, most_spare_bytes: int) -> None:
        self.adapter = adapter
        self._most_spare_bytes = most_spare_bytes
        self._dropped: deque[tuple[int, int]] = deque()  # keys and sizes
        self._spare: dict[int, list[int]] = {}  # keys, by size
        self._spare_bytes = 0
        keep_forever(self)

    @abstractmethod
    def check_fits(self, name: str, shape: tuple[int, ...], nbytes: int) -> None:
        """Refuses an array that is past this device's limits."""

    @abstractmethod
    def arrange(self, b: np.ndarray) -> np.ndarray:
        """A matrix of floats or int8, in the layout that this device's kernels read fastest."""

    @abstractmethod
    def program(self, product: BoxedProduct) -> DeviceProgram: ...

    @abstractmethod
    def _guarded(self, function: Callable[..., T], *arguments: Any) -> T:
        """Runs a function that uses the driver. The caller holds the lock."""

    @abstractmethod
    def _allocate(self, size: int) -> int | None:
        """The key of new memory, or None if there is none left."""

    @abstractmethod
    def _free(self, keys: list[int]) -> None: ...

    @abstractmethod
    def write(self, buffer: DeviceBuffer, data: np.ndarray) -> None:
        """Copies bytes to the start of `buffer`, after the work that is queued."""

    @abstractmethod
    def read(self, buffer: DeviceBuffer, nbytes: int) -> np.ndarray:
        """The first bytes of `buffer`, once the work that is queued has finished."""

    @abstractmethod
    def finish(self) -> None:
        """Returns when all the work that is queued has finished."""

    @exclusive
    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        return self._guarded(function, *arguments)

    def upload(self, values: np.ndarray) -> DeviceBuffer:
        return self.call(self.holding, values)

    def download(self, buffer: DeviceBuffer, dtype: np.dtype, count: int) -> np.ndarray:
        return self.call(self.read, buffer, count * dtype.itemsize).view(dtype)

    def wait(self) -> None:
        self.call(self.finish)

    def holding(self, values: np.ndarray) -> DeviceBuffer:
        """A copy of `values` in C order and native byte order."""
        data = np.ascontiguousarray(values, values.dtype.newbyteorder("=")).reshape(-1).view(np.uint8)
        buffer = self.empty(buffer_size(data.size))
        self.write(buffer, data)
        return buffer

    def empty(self, size: int) -> DeviceBuffer:
        """A buffer with any contents. `size` comes from `buffer_size`."""
        self._collect()
        if spare := self._spare.get(size):
            self._spare_bytes -= size
            return DeviceBuffer(self, spare.pop(), size)
        key = self._allocate(size)
        if key is None:
            self._free_spare()
            self.finish()
            key = self._allocate(size)
        if key is None:
            raise self._out_of_memory(size)
        return DeviceBuffer(self, key, size)

    def _out_of_memory(self, size: int) -> MemoryError:
        return MemoryError(
            f"{self.adapter.name} has no memory left for {size} bytes; "
            "delete device arrays and layers, or work on smaller pieces"
        )

    def _collect(self) -> None:
        while self._dropped:
            key, size = self._dropped.popleft()
            self._before_reuse(key)
            if size > self._most_spare_bytes:
                self._free([key])
                continue
            if self._spare_bytes + size > self._most_spare_bytes:
                self._free_spare()
            self._spare.setdefault(size, []).append(key)
            self._spare_bytes += size

    def _before_reuse(self, key: int) -> None:  # noqa: B027 (only a device that shares its memory has work to do)
        """Waits until nothing but this device's own queue uses a buffer that was dropped."""

    def _free_spare(self) -> None:
        keys = [key for spare in self._spare.values() for key in spare]
        self._spare, self._spare_bytes = {}, 0
        self._free(keys)

    def _tidy(self) -> None:
        try:  # noqa: SIM105 (a finalizer calls this, when modules may be gone)
            self._guarded(self._collect)
        except RuntimeError:  # a lost device, which the next call reports
            pass
