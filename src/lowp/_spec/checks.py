"""Checks of single arguments. Each error names the argument, its value and what would be right."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lowp._float_mode import in_default_float_mode

INT16 = (-(2**15), 2**15 - 1)
INT32 = (-(2**31), 2**31 - 1)
INT48 = (-(2**47), 2**47 - 1)
INT64 = (-(2**63), 2**63 - 1)
EIGHT_BIT = (np.dtype(np.int8), np.dtype(np.uint8))
CODES = (*EIGHT_BIT, np.dtype(np.int16))
FLOATS = (np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64))


class Integers(NamedTuple):
    """Checked integers, and a range that holds them all."""

    values: np.ndarray
    low: int
    high: int

    @property
    def is_zero(self) -> bool:
        return self.low == self.high == 0

    def fits(self, bounds: tuple[int, int]) -> bool:
        return bounds[0] <= self.low and self.high <= bounds[1]


def limits(dtype: np.dtype) -> tuple[int, int]:
    count = 1 << 8 * dtype.itemsize
    return (0, count - 1) if dtype.kind == "u" else (-count // 2, count // 2 - 1)


def either(choices: Sequence[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def as_array(name: str, value: Any) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array, not {reprlib.repr(value)}") from error
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{name} is a {type(value).__name__} that NumPy cannot read: {error}") from error


def as_dtype(name: str, value: Any, examples: Sequence[np.dtype]) -> np.dtype:
    try:
        return np.dtype(value)
    except (TypeError, ValueError, SyntaxError):  # NumPy parses some strings as Python
        raise TypeError(f"{name} must be a dtype such as {either(examples)}, not {value!r}") from None


def check_dtype(name: str, dtype: Any, allowed: Sequence[np.dtype], hint: str = "") -> np.dtype:
    """`dtype` in native byte order, if it is one of `allowed`."""
    found = as_dtype(name, dtype, allowed)
    native = found if found.isnative else found.newbyteorder("=")
    if native not in allowed:
        raise TypeError(f"{name} must be {either(allowed)}, not {found}{hint}")
    return native


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if not (isinstance(value, str) and value in choices):
        raise ValueError(f"{name} must be {either([repr(choice) for choice in choices])}, not {value!r}")


def _is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _describe(value: object, array: np.ndarray) -> str:
    return reprlib.repr(value) if array.ndim == 0 else f"an array of {array.dtype}"


def check_integers(name: str, value: Any, bounds: tuple[int, int], dtype: type = np.int32) -> Integers:
    """A private copy of `value`, whose elements are integers within the inclusive `bounds`."""
    if type(value) is int:
        low = high = value
    else:
        array = as_array(name, value)
        # NumPy turns a list into floats or objects when it is empty or holds a huge integer.
        if array.dtype.kind not in "iu" and not all(map(_is_integer, np.asarray(value, object).flat)):
            raise TypeError(f"{name} must hold integers, not {_describe(value, array)}; round and cast it first")
        low, high = (int(array.min()), int(array.max())) if array.size else (0, 0)
        value = array
    if low < bounds[0] or high > bounds[1]:
        raise ValueError(f"{name} must be from {bounds[0]} to {bounds[1]}, but has {low if low < bounds[0] else high}")
    return Integers(np.array(value, dtype, order="C"), low, high)


def check_integer(name: str, value: Any, bounds: tuple[int, int]) -> int:
    checked = check_integers(name, value, bounds, np.int64)
    if checked.values.size != 1:
        raise ValueError(f"{name} must be one integer, not an array of shape {checked.values.shape}")
    return checked.low


@in_default_float_mode
def check_reals(name: str, value: Any, dtype: type = np.float32) -> np.ndarray:
    """A private copy of `value` as floats; what is too large for `dtype` becomes infinite."""
    array = as_array(name, value)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must hold real numbers, not {_describe(value, array)}")
    with np.errstate(over="ignore", under="ignore"):
        return np.array(array, dtype, order="C")


def check_finite(name: str, value: Any, dtype: type = np.float32) -> np.ndarray:
    """Like `check_reals`, but every element must be finite as float32."""
    array = check_reals(name, value, dtype)
    with np.errstate(over="ignore", under="ignore"):
        finite = np.isfinite(array.astype(np.float32, copy=False))
    if not finite.all():
        found = np.asarray(value)[~finite].flat[0]
        raise ValueError(f"{name} must be finite as float32, with no NaN or infinity, but has {found}")
    return array


@in_default_float_mode
def check_scales(name: str, value: Any, dtype: type = np.float32) -> np.ndarray:
    scales = check_finite(name, value, dtype)
    if scales.size and scales.min() < 0:
        raise ValueError(f"{name} must not be negative, but has {scales.min()}")
    return scales


def check_out(out: Any, shape: tuple[int, ...], dtype: np.dtype) -> None:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array, not {type(out).__name__}; for a tensor, pass its .numpy()")
    check_dtype("out", out.dtype, [dtype], "; the output stage sets the result's dtype")
    if out.shape != shape:
        raise ValueError(f"out must have the result's shape {shape}, not {out.shape}")
    if not out.flags.writeable:
        raise ValueError("out is read-only; pass a writeable array")


def printable(text: str) -> str:
    """Text from a file, with an escape for each character that could break a line or steer a terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
