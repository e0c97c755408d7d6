"""An open GPU: its buffers, its cached pipelines and its queue."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Concatenate, NamedTuple, NoReturn

import numpy as np

from lowp._exit import after_exit_handlers
from lowp.gpu._adapters import Adapter, best_adapter, handle_of
from lowp.gpu._driver import P, T, close, exclusive, import_wgpu, keep_forever, when_idle
from lowp.gpu._shaders import Shader

# Buffers and bindings hold whole units of this many bytes: the most that a shader reads as one, a square of float32.
UNIT = 64

_STORAGE = "STORAGE|COPY_SRC|COPY_DST"

# The sizes below are guesses.
# Transfers go through two staging buffers that are kept, since wgpu gives up the device when it cannot make its own.
_PIECE_BYTES = 2**23
# Smaller buffers are neither staged that way nor checked on OpenGL, since both wait for the device.
_LARGE_BYTES = 2**16
# Queued work keeps its buffers, deleted or not, so the host may run only this many bytes ahead of the device.
_MAX_BACKLOG = 2**28


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def buffer_size(nbytes: int) -> int:
    return round_up(max(nbytes, 1), UNIT)


class Limits(NamedTuple):
    buffer_bytes: int
    binding_bytes: int
    binding_alignment: int
    workgroups: int  # along each axis of a dispatch
    threads: int  # in a workgroup
    workgroup_bytes: int

    def check_fits(self, name: str, shape: tuple[int, ...], nbytes: int) -> None:
        if buffer_size(nbytes) > self.buffer_bytes:
            raise ValueError(
                f"{name} of shape {shape} needs {buffer_size(nbytes)} bytes, past the device's max-buffer-size of "
                f"{self.buffer_bytes}; work on smaller pieces"
            )


class Buffer:
    """Memory on a device, freed when this object is."""

    def __init__(self, device: Device, key: int, size: int) -> None:
        self.device, self.key, self.size = device, key, size

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "GPU memory cannot be pickled or deep-copied; use NumPy arrays, and upload or prepare them again"
        )

    def whole(self) -> Binding:
        return Binding(self, 0, self.size)


class Binding(NamedTuple):
    """The bytes of a buffer that one dispatch sees."""

    buffer: Buffer
    offset: int
    size: int


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or "Not enough memory" in str(error)  # mostly given as a validation error


def _device_call(method: Callable[Concatenate[Device, P], T]) -> Callable[Concatenate[Device, P], T]:
    """`exclusive`, with a clear error for a lost device, which wgpu reports only in its text."""

    @functools.wraps(method)
    def explained(device: Device, /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return method(device, *args, **kwargs)
        except (device._wgpu.GPUError, RuntimeError) as error:
            if "device is lost" in str(error) or _is_out_of_memory(error):
                raise RuntimeError(
                    f"{device.adapter.name} was lost, with all that was on it, as happens when its driver is reset "
                    "or runs out of memory; start the process again"
                ) from error
            raise

    return exclusive(explained)


class Device:
    def __init__(self, adapter: Adapter, required_limits: Mapping[str, int] | None = None) -> None:
        """Opens `adapter`, with its own limits wherever `required_limits` does not lower them."""
        self.adapter = adapter
        self._wgpu = import_wgpu()
        self._device = handle_of(adapter).request_device_sync(required_limits=required_limits)
        limits = self._device.limits
        self.limits = Limits(
            buffer_bytes=limits["max-buffer-size"],
            # Shaders index with 32 bits, and the totals of a split depth need a buffer as large as a binding.
            binding_bytes=min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], 2**30),
            binding_alignment=max(limits["min-storage-buffer-offset-alignment"], UNIT),
            workgroups=limits["max-compute-workgroups-per-dimension"],
            threads=min(limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"]),
            workgroup_bytes=limits["max-compute-workgroup-storage-size"],
        )
        # wgpu's buffers never leave this object, so the garbage collector cannot release one outside the lock.
        self._buffers: dict[int, Any] = {}
        self._keys = itertools.count()
        self._pipelines: dict[Shader, tuple[Any, Any]] = {}
        self._promises: list[Any] = []
        self._staging: dict[str, Any] = {}  # by usage
        self._backlog = 0  # bytes allocated since the queue was last empty
        keep_forever(self)

    def _try_allocate(self, size: int, usage: str) -> Any:
        try:
            created = self._device.create_buffer(size=size, usage=usage)
        except self._wgpu.GPUError as error:
            if _is_out_of_memory(error):
                return None
            raise
        if self.adapter.backend == "gles" and usage == _STORAGE and size >= _LARGE_BYTES:
            # wgpu misses OpenGL's failure to allocate. Such a buffer silently drops all writes.
            marker = os.urandom(16)  # a failed read leaves the last one's bytes in the staging buffer
            self._device.queue.write_buffer(created, 0, marker)
            if self._read(created, len(marker)).tobytes() != marker:
                return None
            self._device.queue.write_buffer(created, 0, bytes(len(marker)))
        return created

    def _allocate(self, size: int, usage: str) -> Any:
        if self._backlog + size > _MAX_BACKLOG or (created := self._try_allocate(size, usage)) is None:
            self._wait()
            created = self._try_allocate(size, usage)
        if created is None:
            raise MemoryError(
                f"{self.adapter.name} has no memory left for {size} bytes; "
                "delete device arrays and layers, or work on smaller pieces"
            )
        self._backlog += size
        return created

    def _new_buffer(self, nbytes: int) -> Buffer:
        buffer = Buffer(self, next(self._keys), buffer_size(nbytes))
        self._buffers[buffer.key] = self._allocate(buffer.size, _STORAGE)
        weakref.finalize(buffer, when_idle, functools.partial(self._buffers.pop, buffer.key)).atexit = False
        return buffer

    def _pieces(self, data: np.ndarray, usage: str) -> Iterator[tuple[int, np.ndarray, Any]]:
        """Each piece's start, its bytes, and a staging buffer. A transfer that is cut short loses that buffer."""
        size = min(_PIECE_BYTES, self.limits.buffer_bytes // UNIT * UNIT)
        staging = self._staging.pop(usage, None) or self._allocate(size, usage)
        for start in range(0, data.size, size):
            yield start, data[start : start + size], staging
        self._staging[usage] = staging

    def _copy(self, source: Any, source_start: int, target: Any, target_start: int, size: int) -> None:
        encoder = self._device.create_command_encoder()
        encoder.copy_buffer_to_buffer(source, source_start, target, target_start, size)
        self._device.queue.submit([encoder.finish()])

    def _write(self, target: Any, data: np.ndarray) -> None:
        if data.size < _LARGE_BYTES:
            self._device.queue.write_buffer(target, 0, data.tobytes().ljust(buffer_size(data.size), b"\0"))
            return
        self._wait()  # mapping an idle buffer would settle its promise out of order
        for start, piece, staging in self._pieces(data, "COPY_SRC|MAP_WRITE"):
            size = buffer_size(piece.size)
            self._await(staging.map_async("WRITE", 0, size))
            staging.write_mapped(piece)
            staging.unmap()
            self._copy(staging, 0, target, start, size)
            self._wait()

    def _read(self, source: Any, nbytes: int) -> np.ndarray:
        data = np.empty(buffer_size(nbytes), np.uint8)
        for start, piece, staging in self._pieces(data, "COPY_DST|MAP_READ"):
            self._copy(source, start, staging, 0, piece.size)
            self._await(staging.map_async("READ", 0, piece.size))
            piece[:] = np.frombuffer(staging.read_mapped(copy=False), np.uint8)
            staging.unmap()
        return data[:nbytes]

    def _wait(self) -> None:
        # Uploads start with the next submission. On a lost device an encoder raises, where an empty list aborts.
        self._device.queue.submit([self._device.create_command_encoder().finish()])
        self._await(self._device.queue.on_submitted_work_done_async())

    def _await(self, promise: Any) -> None:
        # A promise owns the callback that the driver will call, so one whose wait Ctrl-C cut short must live on.
        # The queue runs in order: when this one is settled, so are those.
        self._promises.append(promise)
        promise.sync_wait()
        self._promises.clear()
        self._backlog = 0

    def _compile(self, shader: Shader) -> tuple[Any, Any]:
        entries = [
            {"binding": slot, "visibility": "COMPUTE", "buffer": {"type": kind}}
            for slot, kind in enumerate(shader.bindings)
        ]
        layout = self._device.create_bind_group_layout(entries=entries)
        return layout, self._device.create_compute_pipeline(
            layout=self._device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": self._device.create_shader_module(code=shader.source), "entry_point": "main"},
        )

    @_device_call
    def zeros(self, nbytes: int) -> Buffer:
        return self._new_buffer(nbytes)

    @_device_call
    def upload(self, values: np.ndarray) -> Buffer:
        """A copy of `values` in C order and native byte order."""
        data = np.ascontiguousarray(values, values.dtype.newbyteorder("=")).reshape(-1).view(np.uint8)
        buffer = self._new_buffer(data.size)
        self._write(self._buffers[buffer.key], data)
        return buffer

    @_device_call
    def download(self, buffer: Buffer, dtype: np.dtype, count: int) -> np.ndarray:
        """The first `count` elements of `buffer`, once all the work before has finished."""
        return self._read(self._buffers[buffer.key], count * dtype.itemsize).view(dtype)

    @_device_call
    def wait(self) -> None:
        """Returns when every upload and dispatch has finished."""
        self._wait()

    @_device_call
    def dispatch(self, shader: Shader, uniform: bytes, bindings: Sequence[Binding], grid: Sequence[int]) -> None:
        """Starts `shader` on a grid of workgroups. `uniform` is binding 0, and `bindings` follow it."""
        if shader not in self._pipelines:
            self._pipelines[shader] = self._compile(shader)
        layout, pipeline = self._pipelines[shader]
        resources = [
            {"buffer": self._device.create_buffer_with_data(data=uniform, usage="UNIFORM")},
            *({"buffer": self._buffers[buffer.key], "offset": at, "size": size} for buffer, at, size in bindings),
        ]
        entries = [{"binding": slot, "resource": resource} for slot, resource in enumerate(resources)]
        group = self._device.create_bind_group(layout=layout, entries=entries)
        encoder = self._device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, group)
        compute.dispatch_workgroups(*grid)
        compute.end()
        self._device.queue.submit([encoder.finish()])


_open_devices: dict[Adapter, Device] = {}


@exclusive
def _open_once(adapter: Adapter) -> Device:
    if adapter not in _open_devices:
        _open_devices[adapter] = Device(adapter)
    return _open_devices[adapter]


def current_device() -> Device:
    return _open_once(best_adapter())


def _finish_queued_work() -> None:
    for device in list(_open_devices.values()):
        with contextlib.suppress(device._wgpu.GPUError, RuntimeError):  # a lost device has none
            device._wait()


# Mesa crashes if the process ends while any thread, its own included, is compiling a shader.
after_exit_handlers(functools.partial(close, _finish_queued_work))
