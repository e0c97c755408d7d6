"""Arrays that stay on the GPU."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lowp._spec.checks import EIGHT_BIT, as_array, check_dtype
from lowp._spec.problem import Spec
from lowp.gpu._choice import current_device
from lowp.gpu._device import Buffer, Device

_OPERAND_DTYPES = (np.dtype(np.float16), np.dtype(np.float32), *EIGHT_BIT)


class DeviceArray:
    """An immutable array in GPU memory, from `array` or from a product. `np.asarray` copies it back."""

    def __init__(self, buffer: Buffer, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._buffer, self._shape, self._dtype = buffer, shape, dtype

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


def array(x: Any) -> DeviceArray:
    """A copy of `x` (float16, float32, int8 or uint8) on the GPU. Products of it stay there too."""
    if isinstance(x, DeviceArray):
        return x
    values = as_array("x", x)
    check_operand_dtype("x", values)
    return to_device(current_device(), "x", values)
