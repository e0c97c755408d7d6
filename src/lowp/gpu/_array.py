"""Arrays that stay on the GPU."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lowp._spec.checks import EIGHT_BIT, as_array, check_dtype, either
from lowp._spec.problem import Spec
from lowp.gpu._choice import cuda_device, current_device
from lowp.gpu._cuda import dlpack
from lowp.gpu._cuda.device import CudaDevice
from lowp.gpu._device import Device, DeviceBuffer

_OPERAND_DTYPES = (np.dtype(np.float16), np.dtype(np.float32), *EIGHT_BIT)
_OPERAND_NAMES = {dtype.name: dtype for dtype in _OPERAND_DTYPES}


class DeviceArray:
    """An array in GPU memory, from `array` or from a product, which lowp never changes.

    `np.asarray` copies it back. On CUDA, `torch.from_dlpack` and `cupy.from_dlpack` share its memory.
    """

    def __init__(self, buffer: DeviceBuffer, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._buffer = buffer
        self._shape = shape
        self._dtype = dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype:
        return self._dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("copy=False cannot be met, since a DeviceArray is in GPU memory; leave copy out")
        values = self._buffer.device.download(self._buffer, self.dtype, self.size)
        return np.asarray(values.reshape(self.shape), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        device = self._buffer.device
        return (dlpack.CUDA, device.chip.ordinal) if isinstance(device, CudaDevice) else (dlpack.WEBGPU, 0)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        buffer, device = self._buffer, self._buffer.device
        if dl_device == (dlpack.CPU, 0) and copy is not False:
            return np.asarray(self).__dlpack__()
        if not isinstance(device, CudaDevice):
            raise BufferError(f"only CUDA memory can be shared, but this is on {device.adapter}; use np.asarray")
        if dl_device not in (None, self.__dlpack_device__()):
            raise BufferError(f"this array is on {device.adapter}, and cannot be shared as dl_device={dl_device}")
        if copy:
            buffer = device.call(device.duplicate, buffer, self.nbytes)
        return dlpack.lend(device, buffer, self.shape, self.dtype, stream)

    def __repr__(self) -> str:
        return f"<DeviceArray {self.shape} {self.dtype} on {self._buffer.device.adapter}>"


def check_operand_dtype(name: str, x: np.ndarray | DeviceArray | Spec) -> np.dtype:
    hint = f"; cast it with np.asarray({name}, dtype)"
    if isinstance(x, DeviceArray):  # the result of an 8-bit product, which a cast would wrap
        hint = "; give the product that made it an 8-bit output, such as FixedPoint.from_scale(scale)"
    return check_dtype(name, x.dtype, _OPERAND_DTYPES, hint)


def to_device(device: Device, name: str, values: np.ndarray | DeviceArray) -> DeviceArray:
    if isinstance(values, DeviceArray):
        return values
    device.check_fits(name, values.shape, values.nbytes)
    return DeviceArray(device.upload(values), values.shape, values.dtype.newbyteorder("="))


def as_host_or_device(name: str, value: Any) -> np.ndarray | DeviceArray:
    """A CUDA tensor stays where it is, and anything else but a `DeviceArray` becomes a NumPy array."""
    if isinstance(value, DeviceArray) or type(value) is np.ndarray:
        return value
    ordinal = dlpack.cuda_ordinal(value)
    if ordinal is None:
        return as_array(name, value)
    device, loan = cuda_device(name, ordinal), dlpack.borrow(name, value)
    if loan.type_name not in _OPERAND_NAMES:
        raise TypeError(f"{name} must be {either(_OPERAND_DTYPES)}, not {loan.type_name}; cast it first")
    dtype = _OPERAND_NAMES[loan.type_name]
    return DeviceArray(dlpack.as_buffer(device, loan, dtype.itemsize), loan.shape, dtype)


def array(x: Any) -> DeviceArray:
    """`x` (float16, float32, int8 or uint8) on the GPU, where products of it stay too.

    Host data is copied. A CUDA tensor of torch or CuPy is shared.
    """
    values = as_host_or_device("x", x)
    if isinstance(values, DeviceArray):
        return values
    check_operand_dtype("x", values)
    return to_device(current_device(), "x", values)
