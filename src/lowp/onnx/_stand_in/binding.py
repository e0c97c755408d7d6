"""Values and bindings. On a CPU they are NumPy arrays by other names."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowp._graph.session import Port
from lowp.onnx._tensors import numpy_dtype


def _check_device(device_type: str) -> None:
    if device_type != "cpu":
        raise ValueError(f"device_type must be 'cpu', where lowp runs models, not {device_type!r}")


def _dtype(element_type: Any) -> np.dtype:
    """From NumPy's type, or ONNX's number for one."""
    return numpy_dtype(element_type, "element_type") if isinstance(element_type, int) else np.dtype(element_type)


def _array_at(address: int, element_type: Any, shape: Sequence[int]) -> np.ndarray:
    dtype = _dtype(element_type)
    if not (nbytes := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype)
    if not address:
        raise ValueError(f"buffer_ptr must be the address of {nbytes} bytes, not {address!r}")
    return np.frombuffer(memoryview((ctypes.c_byte * nbytes).from_address(address)), dtype).reshape(shape)


class OrtValue:
    """It shares its array's memory."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(cls, array: np.ndarray, /, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        _check_device(device_type)
        return cls(np.asarray(array, order="C"))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        _check_device(device_type)
        return cls(np.zeros(shape, _dtype(element_type)))

    def numpy(self) -> np.ndarray:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return Port.of("", None, self._array.dtype).type

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return isinstance(self._array, np.ndarray)

    def update_inplace(self, array: np.ndarray) -> None:
        _check_fit("the new value", array, self._array)
        self._array[...] = array


def _check_fit(name: str, array: np.ndarray, room: np.ndarray) -> None:
    if (array.dtype, array.shape) != (room.dtype, room.shape):
        raise ValueError(f"{name} is {array.dtype} {array.shape}, so it does not fit in {room.dtype} {room.shape}")


class IOBinding:
    """Inputs are read where they lie at each run. An output that has memory of its own is copied into that."""

    def __init__(self, session: Any = None) -> None:
        self._inputs: dict[str, Any] = {}
        self._rooms: dict[str, np.ndarray | None] = {}
        self._results: list[np.ndarray] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue.numpy()

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        _check_device(device_type)
        self._inputs[name] = _array_at(buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._rooms[name] = ortvalue.numpy()

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _check_device(device_type)
        if buffer_ptr is None:
            self._rooms[name] = None
        elif element_type is None or shape is None:
            raise ValueError(f"a buffer_ptr needs an element_type and a shape, not {element_type} and {shape}")
        else:
            self._rooms[name] = _array_at(buffer_ptr, element_type, shape)

    def get_outputs(self) -> list[OrtValue]:
        return list(map(OrtValue, self._results))

    def copy_outputs_to_cpu(self) -> list[np.ndarray]:
        return [result.copy() for result in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._rooms, self._results = {}, []

    def synchronize_inputs(self) -> None:
        """There is no device to wait for."""

    def synchronize_outputs(self) -> None:
        """There is no device to wait for."""

    def _run(self, run: Callable[[list[str], dict[str, Any]], list[Any]]) -> None:
        if not self._rooms:
            raise ValueError("iobinding has no output; call bind_output for each that you want")
        results = dict(zip(self._rooms, run(list(self._rooms), self._inputs), strict=True))
        rooms = {name: room for name, room in self._rooms.items() if room is not None}
        for name, room in rooms.items():
            _check_fit(f"the output {name!r}", results[name], room)
        for name, room in rooms.items():
            room[...] = results[name]
        self._results = list((results | rooms).values())
