"""NumPy follows its thread's rounding direction and flush-to-zero, which other libraries change. lowp's must not."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_ENVIRONMENT_BYTES = 256  # more than any fenv_t
_WINDOWS_MODE_BITS = 0x03000300  # _MCW_DN and _MCW_RC, whose defaults are 0


def _is_default(least: float = 5e-324, crumb: float = 2.0**-60) -> bool:
    """They are arguments so that Python cannot work these out in advance."""
    return least * 2.0**999 > 0 and least + least > 0 and 1 + crumb == 1 - crumb


def _reset() -> Callable[[], object]:
    """Gives what puts the mode back."""
    if sys.platform == "win32":
        control = ctypes.CDLL("ucrtbase")._controlfp
        before = control(0, 0)
        control(0, _WINDOWS_MODE_BITS)
        return lambda: control(before, _WINDOWS_MODE_BITS)
    library, environment = ctypes.CDLL(None), ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
    library.fegetenv(environment)
    library.fesetenv(library._FE_DFL_ENV if sys.platform == "darwin" else ctypes.c_void_p(-1))
    return lambda: library.fesetenv(environment)


def in_default_float_mode(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if _is_default():
            return function(*args, **kwargs)
        restore = _reset()
        try:
            return function(*args, **kwargs)
        finally:
            restore()

    return call
