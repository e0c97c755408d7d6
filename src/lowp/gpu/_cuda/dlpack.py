"""Sharing CUDA memory with torch, CuPy and others, through DLPack's unversioned capsule, which they all take."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lowp.gpu._cuda.device import LEGACY_STREAM, BorrowedBuffer, CudaDevice
from lowp.gpu._cuda.launch import Pointer
from lowp.gpu._cuda.schedule import copy_launch
from lowp.gpu._device import DeviceBuffer, buffer_size

# DLPack's device types.
CPU = 1
CUDA = 2
CUDA_MANAGED = 13
WEBGPU = 15
_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_ALIGNMENT = 16  # of the kernels' widest loads


class _DLTensor(ctypes.Structure):
    """The start of a DLManagedTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),  # in elements; null for C order
        ("byte_offset", ctypes.c_uint64),
    )


# A prototype of our own, since other libraries set the types of the shared `ctypes.pythonapi` function.
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor_in(capsule: object) -> _DLTensor:
    return _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))


def cuda_ordinal(value: Any) -> int | None:
    """The number of the CUDA device that holds `value`, or None if it is no CUDA tensor."""
    if not hasattr(value, "__dlpack_device__"):
        return None
    try:
        kind, ordinal = value.__dlpack_device__()
    except (ValueError, BufferError):  # on a device that DLPack has no number for
        return None
    return ordinal if kind in (CUDA, CUDA_MANAGED) else None


class Loan(NamedTuple):
    """Another library's tensor. The capsule is never marked as used, so dropping it gives the memory back."""

    capsule: object
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    type_name: str


def borrow(name: str, value: Any) -> Loan:
    try:
        capsule = value.__dlpack__(stream=LEGACY_STREAM)  # which makes our stream wait for the work that fills it
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{name} is a CUDA {type(value).__name__} that cannot be shared: {error}") from error
    tensor = _tensor_in(capsule)
    type_name = f"{_TYPE_NAMES.get(tensor.type_code, 'another type of width ')}{tensor.bits}"
    return Loan(
        capsule,
        address=(tensor.data or 0) + tensor.byte_offset,
        shape=tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else (),
        strides=tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None,
        type_name=type_name if tensor.lanes == 1 else f"{type_name}x{tensor.lanes}",
    )


def _fewest_axes(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """Sizes and strides that walk the same elements in the same order."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if axes and axes[-1][1] == size * stride:
            axes[-1] = axes[-1][0] * size, stride
        elif size != 1:
            axes.append((size, stride))
    return axes


def as_buffer(device: CudaDevice, loan: Loan, itemsize: int) -> DeviceBuffer:
    """The tensor's own memory if it is in C order and aligned, and otherwise a copy that is, made on the device."""
    size = math.prod(loan.shape)
    strides = loan.strides or [math.prod(loan.shape[axis + 1 :]) for axis in range(len(loan.shape))]
    axes = _fewest_axes(loan.shape, strides)
    borrowed = BorrowedBuffer(device, loan.address, size * itemsize, loan.capsule)
    if not size:
        return borrowed
    if axes not in ([], [(size, 1)]):
        return device.call(_gather, device, borrowed, axes, itemsize)
    return device.call(device.duplicate, borrowed, borrowed.size) if loan.address % _ALIGNMENT else borrowed


def _gather(device: CudaDevice, source: DeviceBuffer, axes: list[tuple[int, int]], itemsize: int) -> DeviceBuffer:
    sizes, strides = zip(*[(1, 0)] * (3 - len(axes)), *axes, strict=True)
    strides = tuple(stride * itemsize for stride in strides)
    out, stack_bytes = device.empty(buffer_size(source.size)), math.prod(sizes[-3:]) * itemsize
    copy = device.load(copy_launch(Pointer(0), Pointer(1), itemsize, sizes[-3:], strides[-3:], sizes[-3:]))
    for count, index in enumerate(np.ndindex(*sizes[:-3])):
        offset = sum(at * stride for at, stride in zip(index, strides[:-3], strict=True))
        copy([source.key + offset, out.key + count * stack_bytes])
    return out


class _DeviceMemory:
    """Lets NumPy describe device memory, which it is never asked to read."""

    def __init__(self, buffer: DeviceBuffer, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._buffer = buffer
        self.__array_interface__ = {"version": 3, "data": (buffer.key, False), "shape": shape, "typestr": dtype.str}


def lend(
    device: CudaDevice, buffer: DeviceBuffer, shape: tuple[int, ...], dtype: np.dtype, stream: int | None
) -> object:
    """A capsule that keeps `buffer` alive, and that work queued on the consumer's `stream` may use."""
    if stream is not None and (type(stream) is not int or stream == 0 or stream < -1):
        raise ValueError(f"stream must be None, -1, 1 for the default stream, or a stream's handle, not {stream!r}")
    if stream not in (None, LEGACY_STREAM):
        device.call(device.share, buffer, None if stream == -1 else stream)
    # NumPy makes the capsule, because its deleter is C: any thread may call it, even while Python shuts down.
    capsule = np.asarray(_DeviceMemory(buffer, shape, dtype)).__dlpack__()
    tensor = _tensor_in(capsule)
    tensor.device_type, tensor.device_id = CUDA, device.chip.ordinal
    return capsule
