"""An open GPU: its buffers, its cached pipelines and its queue."""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from lowp.gpu._adapters import Adapter, best_adapter
from lowp.gpu._driver import exclusive, import_wgpu, keep_forever, when_idle
from lowp.gpu._shaders import Shader

# Buffers and bindings hold whole units of this many bytes: the most that a shader reads as one, a square of float32.
UNIT = 64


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


class Device:
    def __init__(self, adapter: Adapter, required_limits: Mapping[str, int] | None = None) -> None:
        """Opens `adapter`, with its own limits wherever `required_limits` does not lower them."""
        self.adapter = adapter
        self._wgpu = import_wgpu()
        self._device = exclusive(adapter._handle.request_device_sync)(required_limits=required_limits)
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
        keep_forever(self)

    def _new_buffer(self, nbytes: int, usage: str = "STORAGE|COPY_SRC", *, mapped: bool = False) -> Buffer:
        buffer = Buffer(self, next(self._keys), buffer_size(nbytes))
        try:
            created = self._device.create_buffer(size=buffer.size, usage=usage, mapped_at_creation=mapped)
        except self._wgpu.GPUOutOfMemoryError as error:
            raise MemoryError(
                f"{self.adapter.name} has no memory left for {buffer.size} bytes; "
                "delete device arrays and layers, or work on smaller pieces"
            ) from error
        self._buffers[buffer.key] = created
        weakref.finalize(buffer, when_idle, functools.partial(self._buffers.pop, buffer.key)).atexit = False
        return buffer

    @exclusive
    def zeros(self, nbytes: int) -> Buffer:
        return self._new_buffer(nbytes)

    @exclusive
    def upload(self, values: np.ndarray) -> Buffer:
        """A copy of `values` in C order and native byte order."""
        buffer = self._new_buffer(values.nbytes, mapped=values.size > 0)
        if values.size:
            flat = np.ascontiguousarray(values, values.dtype.newbyteorder("=")).reshape(-1)
            self._buffers[buffer.key].write_mapped(flat.view(np.uint8))
            self._buffers[buffer.key].unmap()
        return buffer

    @exclusive
    def download(self, buffer: Buffer, dtype: np.dtype, count: int) -> np.ndarray:
        """The first `count` elements of `buffer`, once all the work before has finished."""
        staging = self._new_buffer(count * dtype.itemsize, "COPY_DST|MAP_READ")
        readable = self._buffers[staging.key]
        encoder = self._device.create_command_encoder()
        encoder.copy_buffer_to_buffer(self._buffers[buffer.key], 0, readable, 0, staging.size)
        self._device.queue.submit([encoder.finish()])
        self._await(readable.map_async("READ"))
        values = np.frombuffer(readable.read_mapped(), dtype, count)
        readable.destroy()  # the promise refers to it from a cycle, which would keep its memory
        return values

    @exclusive
    def wait(self) -> None:
        """Returns when every upload and dispatch has finished."""
        self._device.queue.submit([])  # uploads start with the next submission
        self._await(self._device.queue.on_submitted_work_done_async())

    def _await(self, promise: Any) -> None:
        # A promise owns the callback that the driver will call, so one whose wait Ctrl-C cut short must live on.
        # The queue runs in order: when this one is settled, so are those.
        self._promises.append(promise)
        promise.sync_wait()
        self._promises.clear()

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

    @exclusive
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
_opening = threading.Lock()


def current_device() -> Device:
    adapter = best_adapter()
    with _opening:
        if adapter not in _open_devices:
            _open_devices[adapter] = Device(adapter)
        return _open_devices[adapter]
