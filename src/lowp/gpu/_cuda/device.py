"""An NVIDIA GPU, opened in the primary context that torch and CuPy use too. All work goes to the default stream."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from lowp.gpu._adapters import Adapter
from lowp.gpu._cuda.driver import Chip, DriverError, bindings, call
from lowp.gpu._cuda.launch import KernelLaunch, LoadedLaunch
from lowp.gpu._cuda.ptx import PtxKernel, PtxModule
from lowp.gpu._cuda.schedule import LaunchSchedule, arrange
from lowp.gpu._device import Device, DeviceBuffer, buffer_size
from lowp.gpu._plan import BoxedProduct, DeviceProgram

T = TypeVar("T")

LEGACY_STREAM = 1  # the default stream's handle, in the driver and in DLPack
_NO_OVERFLOW = np.zeros(4, np.uint8)
# After one of these, a context fails every call.
_FATAL = (
    "ILLEGAL",
    "MISALIGNED",
    "LAUNCH_FAILED",
    "LAUNCH_TIMEOUT",
    "ASSERT",
    "ECC",
    "HARDWARE",
    "CONTEXT_IS_DESTROYED",
)


class BorrowedBuffer(DeviceBuffer):
    """Another library's memory, which stays valid while `owner` lives."""

    __slots__ = ("owner",)
    device: CudaDevice

    def __init__(self, device: CudaDevice, address: int, size: int, owner: object) -> None:
        super().__init__(device, address, size)
        self.owner = owner

    def __del__(self) -> None:
        self.device._returned.append(self.owner)


class CudaDevice(Device):
    def __init__(self, adapter: Adapter, chip: Chip) -> None:
        cuda = bindings()
        self.chip = chip
        self._context = call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", chip.ordinal))
        self._push, self._pop = cuda.cuCtxPushCurrent, cuda.cuCtxPopCurrent
        self._stream = cuda.CUstream(LEGACY_STREAM)
        self._functions: dict[PtxKernel, tuple[Any, PtxModule]] = {}
        # An owner may hand its memory to another stream as soon as it has it back, so it waits for lowp's work.
        self._returned: deque[object] = deque()
        self._in_use: deque[tuple[Any, list[object]]] = deque()  # an event, and the owners that wait for it
        self._on_other_streams: set[int] = set()  # the addresses of buffers that were exported to one
        super().__init__(adapter, most_spare_bytes=chip.memory_bytes // 32)

    def check_fits(self, name: str, shape: tuple[int, ...], nbytes: int) -> None:
        if nbytes > self.chip.memory_bytes:
            raise ValueError(
                f"{name} of shape {shape} needs {nbytes} bytes, past the device's memory of "
                f"{self.chip.memory_bytes}; work on smaller pieces"
            )

    def arrange(self, b: np.ndarray) -> np.ndarray:
        return arrange(b)

    def program(self, product: BoxedProduct) -> DeviceProgram:
        return CudaProgram(self, product)

    def _guarded(self, function: Callable[..., T], *arguments: Any) -> T:
        # The thread's current context is also torch's and CuPy's current device, so it is put back afterwards.
        (status,) = self._push(self._context)
        try:
            if status:
                raise DriverError("cuCtxPushCurrent", status)
            return function(*arguments)
        except DriverError as error:
            if any(word in error.status for word in _FATAL):
                raise RuntimeError(
                    f"{self.adapter.name} was lost, with all that was on it ({error}); start the process again"
                ) from error
            raise
        finally:
            if not status:
                self._pop()

    def _allocate(self, size: int) -> int | None:
        try:
            return int(call("cuMemAlloc", size))
        except DriverError as error:
            if error.status == "CUDA_ERROR_OUT_OF_MEMORY":
                return None
            raise

    def _free(self, keys: list[int]) -> None:
        self.finish()  # cuMemFree does not promise to wait for the work that uses the memory
        for address in keys:
            call("cuMemFree", address)

    def write(self, buffer: DeviceBuffer, data: np.ndarray) -> None:
        if data.size:
            try:
                call("cuMemcpyHtoDAsync", buffer.key, data.ctypes.data, data.size, self._stream)
            finally:  # even after Ctrl-C, `data` must outlive the copy
                self.finish()

    def read(self, buffer: DeviceBuffer, nbytes: int) -> np.ndarray:
        data = np.empty(nbytes, np.uint8)
        try:
            if nbytes:
                call("cuMemcpyDtoHAsync", data.ctypes.data, buffer.key, nbytes, self._stream)
        finally:
            self.finish()
        return data

    def finish(self) -> None:
        call("cuStreamSynchronize", self._stream)
        self._returned.clear()
        self._let_go()

    def load(self, launch: KernelLaunch) -> LoadedLaunch:
        if launch.kernel not in self._functions:
            module = launch.kernel.write()
            loaded = call("cuModuleLoadData", module.text.encode() + b"\0")  # the driver compiles it, and caches that
            function = call("cuModuleGetFunction", loaded, b"run")
            most_shared = bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call("cuFuncSetAttribute", function, most_shared, module.shared_bytes)
            self._functions[launch.kernel] = function, module
        return LoadedLaunch(launch, *self._functions[launch.kernel], self._stream)

    def duplicate(self, buffer: DeviceBuffer, nbytes: int) -> DeviceBuffer:
        copy = self.empty(buffer_size(nbytes))
        if nbytes:
            call("cuMemcpyDtoDAsync", copy.key, buffer.key, nbytes, self._stream)
        return copy

    def share(self, buffer: DeviceBuffer, stream: int | None) -> None:
        """Lets work that is queued on `stream` from now on use `buffer`. None is a stream that its user will order."""
        if not isinstance(buffer, BorrowedBuffer):
            self._on_other_streams.add(buffer.key)
        if stream is not None:
            event = self._record_event()
            try:
                call("cuStreamWaitEvent", bindings().CUstream(stream), event, 0)
            finally:
                call("cuEventDestroy", event)

    def _record_event(self) -> Any:
        event = call("cuEventCreate", int(bindings().CUevent_flags.CU_EVENT_DISABLE_TIMING))
        call("cuEventRecord", event, self._stream)
        return event

    def _let_go(self) -> None:
        while self._in_use and not bindings().cuEventQuery(self._in_use[0][0])[0]:
            call("cuEventDestroy", self._in_use.popleft()[0])

    def _collect(self) -> None:
        if self._returned:
            event = self._record_event()
            self._in_use.append((event, [self._returned.popleft() for _ in range(len(self._returned))]))
        if self._in_use:
            self._let_go()
        super()._collect()

    def _before_reuse(self, key: int) -> None:
        if key in self._on_other_streams:
            call("cuCtxSynchronize")  # the stream itself may be gone by now
            self._on_other_streams.discard(key)


class CudaProgram(DeviceProgram):
    def __init__(self, device: CudaDevice, product: BoxedProduct) -> None:
        self._device = device
        self._schedule = schedule = LaunchSchedule(product, device.chip)
        self._out_size = buffer_size(product.nbytes)
        self._overflow_message = product.overflow_message
        self._launches: list[LoadedLaunch] | None = None
        self._extras: list[DeviceBuffer | int] = []  # a constant buffer, or the size of a scratch one
        tile = schedule.tile
        super().__init__(device, product, tile.name, (tile.rows, tile.columns), len(schedule.launches))

    def run(self, a: DeviceBuffer, b: DeviceBuffer, c: DeviceBuffer | None) -> DeviceBuffer:
        device, schedule = self._device, self._schedule
        if self._launches is None:
            self._extras = [buffer_size(x) if isinstance(x, int) else device.holding(x) for x in schedule.extras]
            self._launches = [device.load(launch) for launch in schedule.launches]
        out = device.empty(self._out_size)
        buffers = [a, b, c or a, out]
        for extra in self._extras:
            buffers.append(device.empty(extra) if isinstance(extra, int) else extra)
        flag = schedule.overflow_flag and buffers[schedule.overflow_flag.place]
        if flag:
            device.write(flag, _NO_OVERFLOW)
        addresses = [buffer.key for buffer in buffers]
        for launch in self._launches:
            launch(addresses)
        if flag and device.read(flag, 4).any():
            raise OverflowError(self._overflow_message)
        return out
