"""A GPU opened through wgpu: its buffers, its cached pipelines and bind groups, and its queue."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from lowp.gpu._adapters import Adapter
from lowp.gpu._device import UNIT, Device, DeviceBuffer, buffer_size
from lowp.gpu._plan import BoxedProduct, DeviceProgram
from lowp.gpu._tiles import Capacity
from lowp.gpu._views import round_up
from lowp.gpu._wgpu.adapters import find_adapters, import_wgpu
from lowp.gpu._wgpu.blocks import Limits
from lowp.gpu._wgpu.program import ShaderDispatch, WgpuProgram, arrange
from lowp.gpu._wgpu.source import Shader

T = TypeVar("T")
_Command = tuple[Any, Any, Sequence[int]]  # a pipeline, a bind group and a grid

_STORAGE = "STORAGE|UNIFORM|COPY_SRC|COPY_DST"

# The sizes below are guesses.
# Transfers go through two staging buffers that are kept, since wgpu gives up the device when it cannot make its own.
_PIECE_BYTES = 2**23
# Smaller buffers are neither staged that way nor checked on OpenGL, since both wait for the device.
_LARGE_BYTES = 2**16
# Queued work keeps its buffers, freed or not, so the host may run only this many bytes ahead of the device.
_MAX_BACKLOG = 2**28
_MOST_SPARE_BYTES = 2**28
_MOST_BIND_GROUPS = 4096
# A submission costs the host more than a small product, so dispatches are held until they have this many multiplies,
# or are this many, or something waits for them.
_SUBMIT_WORK = 2**30
_SUBMIT_COUNT = 32
# The host waits after this many submissions, so that a long loop does not queue commands without end.
_MOST_SUBMISSIONS = 256
_NUMBERS = 256  # submissions are numbered modulo this; see `_in_doubt`
_BUSY_WORKGROUPS = {"discrete": 120, "integrated": 16, "unknown": 16, "software": 16}


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or "Not enough memory" in str(error)  # mostly given as a validation error


def _encode(encoder: Any, commands: Sequence[_Command]) -> None:
    compute = encoder.begin_compute_pass()
    last_pipeline = last_group = None
    for pipeline, group, grid in commands:
        if pipeline is not last_pipeline:
            compute.set_pipeline(pipeline)
        if group is not last_group:
            compute.set_bind_group(0, group)
        compute.dispatch_workgroups(*grid)
        last_pipeline, last_group = pipeline, group
    compute.end()


class WgpuDevice(Device):
    def __init__(self, adapter: Adapter, required_limits: Mapping[str, int] | None = None) -> None:
        """Opens `adapter`, with its own limits wherever `required_limits` does not lower them."""
        self._wgpu = import_wgpu()
        self._device = find_adapters()[adapter].request_device_sync(required_limits=required_limits)
        limits = self._device.limits
        self.limits = Limits(
            buffer_bytes=limits["max-buffer-size"],
            # Shaders index with 32 bits, and the totals of a split depth need a buffer as large as a binding.
            binding_bytes=min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], 2**30),
            binding_alignment=max(limits["min-storage-buffer-offset-alignment"], UNIT),
            workgroups=limits["max-compute-workgroups-per-dimension"],
        )
        threads = min(limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"])
        self.capacity = Capacity(
            # On Metal, a shader that needs many registers may get fewer threads than the device's limit.
            threads=min(threads, 256) if adapter.backend == "metal" else threads,
            shared_bytes=limits["max-compute-workgroup-storage-size"],
            busy_workgroups=_BUSY_WORKGROUPS[adapter.kind],
        )
        # wgpu's objects never leave this one, so the garbage collector cannot release them outside the lock.
        self._buffers: dict[int, Any] = {}
        self._keys = itertools.count()
        self._pipelines: dict[Shader, tuple[Any, Any]] = {}
        self._commands: dict[tuple[Any, ...], _Command] = {}
        self._held: list[_Command] = []  # not yet submitted
        self._held_work = 0
        # Ctrl-C can strike just before a submission or just after it. Its dispatches belong to calls that have
        # returned, and must run exactly once. So each one ends by copying its number to where the host can look.
        self._in_doubt: list[_Command] = []
        self._number = 0
        self._numbers = self._device.create_buffer_with_data(
            data=np.arange(_NUMBERS, dtype=np.uint32), usage="COPY_SRC"
        )
        self._last_number = self._device.create_buffer(size=UNIT, usage="COPY_SRC|COPY_DST")
        self._promises: list[Any] = []
        self._staging: dict[str, Any] = {}  # by usage
        # Since the queue was last empty:
        self._backlog = 0  # bytes allocated
        self._submissions = 0
        super().__init__(adapter, _MOST_SPARE_BYTES)

    def check_fits(self, name: str, shape: tuple[int, ...], nbytes: int) -> None:
        if buffer_size(nbytes) > self.limits.buffer_bytes:
            raise ValueError(
                f"{name} of shape {shape} needs {buffer_size(nbytes)} bytes, past the device's max-buffer-size of "
                f"{self.limits.buffer_bytes}; work on smaller pieces"
            )

    def arrange(self, b: np.ndarray) -> np.ndarray:
        return arrange(b)

    def program(self, product: BoxedProduct) -> DeviceProgram:
        return WgpuProgram(self, product)

    def _guarded(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            if self._in_doubt:
                was_submitted = self._read(self._last_number, 4).view(np.uint32)[0] == self._number
                self._held, self._in_doubt = [] if was_submitted else self._in_doubt, []
            return function(*arguments)
        except (self._wgpu.GPUError, RuntimeError) as error:
            if "device is lost" in str(error) or _is_out_of_memory(error):  # wgpu reports a loss only in its text
                raise RuntimeError(
                    f"{self.adapter.name} was lost, with all that was on it, as happens when its driver is reset "
                    "or runs out of memory; start the process again"
                ) from error
            raise

    def _create(self, size: int, usage: str) -> Any:
        """One of wgpu's buffers, or None if there is no memory left."""
        if self._backlog + size > _MAX_BACKLOG:
            self.finish()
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
        self._backlog += size
        return created

    def _allocate(self, size: int) -> int | None:
        created = self._create(size, _STORAGE)
        if created is None:
            return None
        key = next(self._keys)
        self._buffers[key] = created
        return key

    def _free(self, keys: list[int]) -> None:
        self._commands.clear()  # their bind groups would keep the memory
        for key in keys:
            del self._buffers[key]

    def _pieces(self, data: np.ndarray, usage: str) -> Iterator[tuple[int, np.ndarray, Any]]:
        """Each piece's start, its bytes, and a staging buffer. A transfer that is cut short loses that buffer."""
        size = min(_PIECE_BYTES, self.limits.buffer_bytes // UNIT * UNIT)
        staging = self._staging.pop(usage, None) or self._create(size, usage)
        if staging is None:
            self._free_spare()
            self.finish()
            staging = self._create(size, usage)
        if staging is None:
            raise self._out_of_memory(size)
        for start in range(0, data.size, size):
            yield start, data[start : start + size], staging
        self._staging[usage] = staging

    def _submit(self, copy: tuple[Any, int, Any, int, int] | None = None) -> None:
        """Starts the dispatches that are held, and then a copy from one buffer and offset to another."""
        # Even with nothing to do there is an encoder: on a lost device that raises, where an empty list aborts.
        encoder = self._device.create_command_encoder()
        held, number = self._held, (self._number + 1) % _NUMBERS
        if held:
            _encode(encoder, held)
            encoder.copy_buffer_to_buffer(self._numbers, 4 * number, self._last_number, 0, 4)
        if copy:
            encoder.copy_buffer_to_buffer(*copy)
        commands = encoder.finish()
        if held:  # in one statement with no call, so that Ctrl-C finds all four changed or none
            self._in_doubt, self._number, self._held, self._held_work = held, number, [], 0
        self._device.queue.submit([commands])
        if held:
            self._in_doubt = []
            self._submissions += 1

    def write(self, buffer: DeviceBuffer, data: np.ndarray) -> None:
        target = self._buffers[buffer.key]
        if data.size < _LARGE_BYTES:
            if self._held:  # wgpu writes before the next submission, and those may use this buffer's last contents
                self._submit()
            self._device.queue.write_buffer(target, 0, data.tobytes().ljust(round_up(data.size, 4) or 4, b"\0"))
            return
        self.finish()  # mapping an idle buffer would settle its promise out of order
        for start, piece, staging in self._pieces(data, "COPY_SRC|MAP_WRITE"):
            size = buffer_size(piece.size)
            self._await(staging.map_async("WRITE", 0, size))
            staging.write_mapped(piece)
            staging.unmap()
            self._submit((staging, 0, target, start, size))
            self.finish()

    def read(self, buffer: DeviceBuffer, nbytes: int) -> np.ndarray:
        return self._read(self._buffers[buffer.key], nbytes)

    def _read(self, source: Any, nbytes: int) -> np.ndarray:
        data = np.empty(buffer_size(nbytes), np.uint8)
        for start, piece, staging in self._pieces(data, "COPY_DST|MAP_READ"):
            self._submit((source, start, staging, 0, piece.size))
            self._await(staging.map_async("READ", 0, piece.size))
            piece[:] = np.frombuffer(staging.read_mapped(copy=False), np.uint8)
            staging.unmap()
        return data[:nbytes]

    def finish(self) -> None:
        self._submit()  # small uploads start with the next submission too
        self._await(self._device.queue.on_submitted_work_done_async())

    def _await(self, promise: Any) -> None:
        # A promise owns the callback that the driver will call, so one whose wait Ctrl-C cut short must live on.
        # The queue runs in order: when this one is settled, so are those.
        self._promises.append(promise)
        promise.sync_wait()
        self._promises.clear()
        self._backlog = self._submissions = 0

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

    def _bind(self, dispatch: ShaderDispatch, buffers: Sequence[DeviceBuffer]) -> _Command:
        if dispatch.shader not in self._pipelines:
            self._pipelines[dispatch.shader] = self._compile(dispatch.shader)
        layout, pipeline = self._pipelines[dispatch.shader]
        resources = [{"buffer": self._buffers[dispatch.uniform.key]}]
        for place, offset, size, _ in dispatch.windows:
            resources.append({"buffer": self._buffers[buffers[place].key], "offset": offset, "size": size})
        entries = [{"binding": slot, "resource": resource} for slot, resource in enumerate(resources)]
        return pipeline, self._device.create_bind_group(layout=layout, entries=entries), dispatch.grid

    def dispatch(self, dispatch: ShaderDispatch, buffers: Sequence[DeviceBuffer]) -> None:
        """Queues a dispatch. Its uniform is binding 0, and its windows on `buffers` follow."""
        key = (dispatch, *[buffers[window.place].key for window in dispatch.windows])
        command = self._commands.get(key)
        if command is None:
            if len(self._commands) >= _MOST_BIND_GROUPS:
                self._commands.clear()
            command = self._commands[key] = self._bind(dispatch, buffers)
        self._held.append(command)
        self._held_work += dispatch.work
        if self._held_work >= _SUBMIT_WORK or len(self._held) >= _SUBMIT_COUNT:
            self._submit()
            if self._submissions >= _MOST_SUBMISSIONS:
                self.finish()
