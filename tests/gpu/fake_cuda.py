"""A stand-in for libcuda.so.1, underneath the real cuda-bindings. Its kernels run on `ptx_model`.

It refuses what NVIDIA's driver API reference says the real driver refuses. Work stays queued on its stream until
something waits for it, so a missing wait gives a wrong result. It has two GPUs of the chosen kind, and an older one.
"""

import ctypes
import functools
import itertools
import os
import subprocess
import tempfile
import threading
import traceback
from collections import deque
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_uint32, c_uint64, c_void_p
from pathlib import Path

import numpy as np
from gpu import ptx_model

# cuda-bindings asks this one function for all the others.
_LIBRARY = """
#include <string.h>
void *(*look_up)(const char *);
int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *found) {
    *function = strcmp(name, "cuGetProcAddress") ? look_up(name) : (void *)cuGetProcAddress_v2;
    if (found) *found = !*function;
    return 0;
}
"""

# From cuda.h.
INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, INVALID_DEVICE, INVALID_CONTEXT = 1, 2, 3, 101, 201
NO_BINARY_FOR_GPU, INVALID_PTX, UNSUPPORTED_PTX_VERSION, INVALID_HANDLE, NOT_FOUND = 209, 218, 222, 400, 500
NOT_READY, ILLEGAL_ADDRESS, NOT_SUPPORTED = 600, 700, 801
_LEGACY_STREAM = 1
_MOST_SHARED_BYTES = {75: 64 * 1024, 80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 120: 99 * 1024}
_DRIVER_FOR_PTX = {(7, 0): 11000, (8, 4): 12040}
_SIGNATURES = {}


class Refusal(Exception):
    pass


def need(condition, status=INVALID_VALUE):
    if not condition:
        raise Refusal(status)


def api(*types, context=True):
    """Marks a driver function, with its C types and whether it needs a current context."""

    def mark(method):
        _SIGNATURES[method.__name__] = types, context
        return method

    return mark


def give(address, kind, value):
    need(address)
    kind.from_address(address).value = value


class Stream:
    def __init__(self, context):
        self.context, self.work, self.done = context, deque(), 0

    @property
    def end(self):
        return self.done + len(self.work)

    def run_until(self, position):
        while self.done < position:
            self.done += 1
            self.work.popleft()()


class Context:
    def __init__(self, ordinal):
        self.ordinal, self.is_lost = ordinal, False
        self.streams = [Stream(self)]  # the first is the default stream


class Function:
    def __init__(self, context, kernel):
        self.context, self.kernel, self.most_shared_bytes = context, kernel, 48 * 1024


class Event:
    def __init__(self, context):
        self.context, self.stream, self.position = context, None, 0


class FakeDriver:
    def __init__(self, capability):
        self.capabilities = [capability, capability, 75]
        self.version, self.multiprocessors, self.memory_bytes = 13000, 132, 2**29
        self.memory = ptx_model.Memory()
        self.edit = str  # applied to the text of each kernel, to plant a fault
        self.faults = []
        self.calls = deque(maxlen=1000)
        self.is_initialized = False
        self._objects, self._handles = {}, itertools.count(0x1000, 16)
        self._contexts, self._thread = {}, threading.local()
        self._callbacks = {name: self._callback(name) for name in _SIGNATURES}

    def _callback(self, name):
        types, needs_context = _SIGNATURES[name]

        def call(*arguments):
            self.calls.append(name)
            try:
                need(self.is_initialized or name in ("cuInit", "cuDriverGetVersion"), NOT_INITIALIZED)
                if needs_context:
                    need(self.stack, INVALID_CONTEXT)
                    need(not self.context.is_lost, ILLEGAL_ADDRESS)
                getattr(self, name)(*arguments)
            except Refusal as refusal:
                return refusal.args[0]
            except BaseException as fault:  # as on a GPU, the context fails from now on
                traceback.print_exc()
                self.faults.append(fault)
                self.context.is_lost = True
                return ILLEGAL_ADDRESS
            return 0

        return ctypes.CFUNCTYPE(c_int, *types)(call)

    def look_up(self, name):
        callback = self._callbacks.get(name.decode())
        return callback and ctypes.cast(callback, c_void_p).value

    @property
    def stack(self):
        return self._thread.__dict__.setdefault("stack", [])

    @property
    def context(self):
        return self._objects[self.stack[-1]]

    def recover(self):
        """Forgets a fault and all queued work, as no real driver can."""
        self.faults.clear()
        for context in map(self._objects.get, self._contexts.values()):
            context.is_lost = False
            for stream in context.streams:
                stream.done = stream.end
                stream.work.clear()

    def _new_handle(self, value):
        handle = next(self._handles)
        self._objects[handle] = value
        return handle

    def _find(self, handle, kind):
        need(isinstance(self._objects.get(handle), kind), INVALID_HANDLE)
        return self._objects[handle]

    def stream(self, handle):
        return self.context.streams[0] if handle in (None, _LEGACY_STREAM) else self._find(handle, Stream)

    def _capability(self, ordinal):
        need(0 <= ordinal < len(self.capabilities), INVALID_DEVICE)
        return self.capabilities[ordinal]

    @api(c_uint, context=False)
    def cuInit(self, flags):
        need(flags == 0)
        self.is_initialized = True

    @api(c_void_p, context=False)
    def cuDriverGetVersion(self, result):
        give(result, c_int, self.version)

    @api(c_void_p, context=False)
    def cuDeviceGetCount(self, result):
        give(result, c_int, len(self.capabilities))

    @api(c_void_p, c_int, context=False)
    def cuDeviceGet(self, result, ordinal):
        self._capability(ordinal)
        give(result, c_int, ordinal)

    @api(c_void_p, c_int, c_int, context=False)
    def cuDeviceGetName(self, result, length, ordinal):
        name = f"Model of sm_{self._capability(ordinal)}".encode()[: length - 1] + b"\0"
        ctypes.memmove(result, name, len(name))

    @api(c_void_p, c_int, context=False)
    def cuDeviceTotalMem(self, result, ordinal):
        self._capability(ordinal)
        give(result, c_size_t, self.memory_bytes)

    @api(c_void_p, c_int, c_int, context=False)
    def cuDeviceGetAttribute(self, result, attribute, ordinal):
        major, minor = divmod(self._capability(ordinal), 10)
        integrated = 0
        values = {16: self.multiprocessors, 18: integrated, 75: major, 76: minor}
        need(attribute in values)
        give(result, c_int, values[attribute])

    @api(c_void_p, c_int, context=False)
    def cuDevicePrimaryCtxRetain(self, result, ordinal):
        self._capability(ordinal)
        if ordinal not in self._contexts:
            self._contexts[ordinal] = self._new_handle(Context(ordinal))
        give(result, c_void_p, self._contexts[ordinal])

    @api(c_void_p, context=False)
    def cuCtxPushCurrent(self, handle):
        need(handle in self._contexts.values(), INVALID_CONTEXT)
        self.stack.append(handle)

    @api(c_void_p, context=False)
    def cuCtxPopCurrent(self, result):
        need(self.stack, INVALID_CONTEXT)
        give(result, c_void_p, self.stack.pop())

    @api()
    def cuCtxSynchronize(self):
        for stream in self.context.streams:
            stream.run_until(stream.end)

    @api(c_void_p, c_uint)
    def cuStreamCreate(self, result, flags):
        need(flags == 1, NOT_SUPPORTED)  # only non-blocking streams, which nothing orders but events
        self.context.streams.append(Stream(self.context))
        give(result, c_void_p, self._new_handle(self.context.streams[-1]))

    @api(c_void_p)
    def cuStreamSynchronize(self, handle):
        self.stream(handle).run_until(self.stream(handle).end)

    @api(c_void_p, c_void_p, c_uint)
    def cuStreamWaitEvent(self, stream, event, flags):
        stream, event = self.stream(stream), self._find(event, Event)
        need(flags == 0)
        if event.stream:
            stream.work.append(functools.partial(event.stream.run_until, event.position))

    @api(c_void_p, c_uint)
    def cuEventCreate(self, result, flags):
        need(flags in (0, 1, 2, 3, 6, 7))
        give(result, c_void_p, self._new_handle(Event(self.context)))

    @api(c_void_p, c_void_p)
    def cuEventRecord(self, event, stream):
        event, stream = self._find(event, Event), self.stream(stream)
        need(event.context is stream.context, INVALID_HANDLE)
        event.stream, event.position = stream, stream.end

    @api(c_void_p)
    def cuEventQuery(self, handle):
        event = self._find(handle, Event)
        need(not event.stream or event.stream.done >= event.position, NOT_READY)

    @api(c_void_p)
    def cuEventDestroy(self, handle):
        self._find(handle, Event)
        del self._objects[handle]

    @api(c_void_p, c_size_t)
    def cuMemAlloc(self, result, size):
        need(size > 0)
        need(sum(self.memory.sizes.values()) + size <= self.memory_bytes, OUT_OF_MEMORY)
        give(result, c_uint64, self.memory.allocate(size))

    @api(c_uint64)
    def cuMemFree(self, address):
        need(address in self.memory.sizes)
        self.memory.free(address)  # at once: queued work that uses it will fault

    def _copy(self, target, source, size, stream, on_device):
        need(all(self.memory.holds(address, size) for address in on_device))

        def copy():
            for address in on_device:
                self.memory.span(address, size)
            ctypes.memmove(target, source, size)

        self.stream(stream).work.append(copy)

    @api(c_uint64, c_void_p, c_size_t, c_void_p)
    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        self._copy(target, source, size, stream, [target])

    @api(c_void_p, c_uint64, c_size_t, c_void_p)
    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        self._copy(target, source, size, stream, [source])

    @api(c_uint64, c_uint64, c_size_t, c_void_p)
    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        self._copy(target, source, size, stream, [target, source])

    @api(c_void_p, c_char_p)
    def cuModuleLoadData(self, result, image):
        need(image.startswith(b".version"), INVALID_PTX)
        kernel, capability = ptx_model.Kernel(self.edit(image.decode())), self.capabilities[self.context.ordinal]
        need(_DRIVER_FOR_PTX[kernel.version] <= self.version, UNSUPPORTED_PTX_VERSION)
        exact = kernel.target.endswith("a")  # such code runs on that one architecture
        need(capability == int(kernel.target[:-1]) if exact else capability >= int(kernel.target), NO_BINARY_FOR_GPU)
        give(result, c_void_p, self._new_handle(kernel))

    @api(c_void_p, c_void_p, c_char_p)
    def cuModuleGetFunction(self, result, module, name):
        kernel = self._find(module, ptx_model.Kernel)
        need(name.decode() == kernel.name, NOT_FOUND)
        give(result, c_void_p, self._new_handle(Function(self.context, kernel)))

    @api(c_void_p, c_int, c_int)
    def cuFuncSetAttribute(self, function, attribute, value):
        need(attribute == 8, NOT_SUPPORTED)  # the most dynamic shared memory
        need(0 <= value <= _MOST_SHARED_BYTES[self.capabilities[self.context.ordinal]])
        self._find(function, Function).most_shared_bytes = value

    @api(c_void_p, c_int, c_uint, *[c_void_p] * 5, c_int, c_int, c_int, c_int)
    def cuTensorMapEncodeTiled(self, result, dtype, rank, address, sizes, strides, box, steps, *modes):
        need(self.capabilities[self.context.ordinal] >= 90, NOT_SUPPORTED)
        interleave, swizzle, promotion, fill = modes
        need((dtype, rank, interleave, swizzle, fill) == (0, 2, 0, 3, 0), NOT_SUPPORTED)  # bytes, swizzled by 128
        sizes, pitch = list((c_uint64 * 2).from_address(sizes)), c_uint64.from_address(strides).value
        box, steps = list((c_uint32 * 2).from_address(box)), list((c_uint32 * 2).from_address(steps))
        need(result % 64 == 0)
        need(address and address % 16 == 0 and 0 <= promotion <= 3)
        need(all(0 < size <= 2**32 for size in sizes))
        need(pitch % 16 == 0 and sizes[0] <= pitch < 2**40)
        need(all(0 < size <= 256 for size in box) and box[0] % 16 == 0 and box[0] <= 128)
        need(all(0 < step <= 8 for step in steps))
        need(steps == [1, 1], NOT_SUPPORTED)
        (c_uint64 * 6).from_address(result)[:] = [address, *sizes, pitch, *box]

    @api(c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p)
    def cuLaunchKernel(self, function, *rest):
        function, grid, block, (shared_bytes, stream, places, extra) = (
            self._find(function, Function),
            rest[:3],
            rest[3:6],
            rest[6:],
        )
        kernel, stream = function.kernel, self.stream(stream)
        need(function.context is stream.context, INVALID_HANDLE)
        need(all(0 < size <= most for size, most in zip(grid, (2**31 - 1, 65535, 65535), strict=True)))
        need(block == (kernel.threads, 1, 1) and kernel.threads <= 1024)
        need(shared_bytes <= function.most_shared_bytes)
        need(places and not extra)
        parameters = {}
        for slot, (name, size) in enumerate(kernel.parameter_sizes.items()):
            data = ctypes.string_at(c_void_p.from_address(places + 8 * slot).value, size)
            is_map = size == 128
            parameters[name] = (
                ptx_model.TensorMap(*np.frombuffer(data, np.uint64, 6).tolist())
                if is_map
                else int.from_bytes(data, "little")
            )
        stream.work.append(functools.partial(kernel.launch, grid, shared_bytes, parameters, self.memory))


@functools.cache
def install_if_asked():
    """Loads the stand-in under the real library's name, where cuda-bindings will find it. Building that needs `cc`."""
    if not os.environ.get("LOWP_CUDA_MODEL"):
        return None
    driver = FakeDriver(int(os.environ["LOWP_CUDA_MODEL"]))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "libcuda.so.1")
        command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", path, "-xc", "-"]
        subprocess.run(command, input=_LIBRARY, text=True, check=True)
        library = ctypes.CDLL(str(path))
    driver.entry = ctypes.CFUNCTYPE(c_void_p, c_char_p)(driver.look_up)
    c_void_p.in_dll(library, "look_up").value = ctypes.cast(driver.entry, c_void_p).value
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(driver))  # lowp calls the driver while Python shuts down
    return driver
