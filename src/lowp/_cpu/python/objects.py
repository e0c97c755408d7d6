"""Where CPython and NumPy keep what generated code reads of their objects."""

from __future__ import annotations

import ctypes
import sys

import numpy as np

# Byte offsets in PyArrayObject and PyArray_Descr, which NumPy's ABI fixes for versions 1 and 2.
_HEAD = object.__basicsize__
TYPE = _HEAD - 8
DATA, AXES, SHAPE, STRIDES, DTYPE, FLAGS = (_HEAD + offset for offset in (0, 8, 16, 24, 40, 48))
BYTE_ORDER, TYPE_NUMBER = _HEAD + 10, _HEAD + 12
C_CONTIGUOUS, WRITEABLE = 0x1, 0x400
SWAPPED = ord(">" if sys.byteorder == "little" else "<")
MOST_AXES = 64
_EMPTY = 184  # the place of PyArray_Empty in NumPy's table of C functions


def check_offsets() -> None:
    """Reads known arrays as generated code will. No pointer is followed until the words around it are seen to fit."""

    def read(address: int, type: type = ctypes.c_ssize_t) -> int:
        return type.from_address(address).value  # type: ignore[attr-defined]

    probe = np.zeros((3, 10), np.dtype(np.int16).newbyteorder())[:, ::2]
    frozen = np.broadcast_to(probe, probe.shape)
    array = id(probe)
    dtype = id(probe.dtype)
    sound = (
        [read(array + offset) for offset in (TYPE, DATA, DTYPE)] == [id(np.ndarray), probe.ctypes.data, dtype]
        and read(array + AXES, ctypes.c_int) == probe.ndim
        and [read(id(x) + FLAGS, ctypes.c_int) & WRITEABLE for x in (probe, frozen)] == [WRITEABLE, 0]
        and read(dtype + BYTE_ORDER, ctypes.c_uint8) == SWAPPED
        and read(dtype + TYPE_NUMBER, ctypes.c_int) == probe.dtype.num
        and [read(read(array + offset) + 8) for offset in (SHAPE, STRIDES)] == [probe.shape[1], probe.strides[1]]
    )
    if not sound:
        raise RuntimeError(
            f"NumPy {np.__version__} on Python {sys.version.split()[0]} lays its arrays out in a way that lowp does "
            "not know; use NumPy 1.26 or 2 on 64-bit CPython, or upgrade lowp"
        )


def empty_function() -> int:
    """The address of PyArray_Empty."""
    open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    core = sys.modules.get("numpy._core._multiarray_umath") or sys.modules["numpy.core._multiarray_umath"]
    table = open_capsule(("PyCapsule_GetPointer", ctypes.pythonapi))(core._ARRAY_API, None)
    return ctypes.c_size_t.from_address(table + 8 * _EMPTY).value
