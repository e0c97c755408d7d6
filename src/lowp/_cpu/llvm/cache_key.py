"""Names all that a module's machine code depends on, so that the cache never serves another build's."""

from __future__ import annotations

import io
import pickle
import sys
from functools import cache
from types import FunctionType, NotImplementedType

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from lowp import _source
from lowp._cpu import host

_VERSIONED_PACKAGES = {_source.PACKAGE.partition(".")[0], "numpy", *sys.stdlib_module_names}


class _Describer(pickle.Pickler):
    """Pickle records an object's whole state, where `repr` may not, and refuses a function that has no stable name."""

    def reducer_override(self, value: object) -> NotImplementedType:
        if isinstance(value, type | FunctionType) and value.__module__.partition(".")[0] not in _VERSIONED_PACKAGES:
            raise pickle.PicklingError(f"the key does not cover the source of {value!r}")
        return NotImplemented


def key(*recipe: object) -> str | None:
    """The key of the code that a generator and its arguments give, or None if that cannot be known."""
    build, description = _source.fingerprint(), io.BytesIO()
    if build is None:
        return None
    describer = _Describer(description)
    describer.fast = True  # equal values must give equal bytes, whether or not they are one object
    try:
        describer.dump(recipe)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError, RecursionError):
        return None
    return repr((build, _platform(), description.getvalue()))


@cache
def _platform() -> tuple[object, ...]:
    python = sys.version, getattr(sys, "abiflags", ""), object.__basicsize__, sys.byteorder
    libraries = np.__version__, llvmlite.__version__, llvm.llvm_version_info
    return python, libraries, host.triple(), host.cpu_name(), sorted(host.features())
