"""A pytest plugin that runs the real AMX machine code on a VNNI CPU.

LOWP_AMX_TRAP names a library whose `install` carries out each tile instruction as it traps, and counts them.
"""

import ctypes
import os

from lowp._cpu import host, kernels

_TDPBUSD = 4
_library = ctypes.CDLL(os.environ["LOWP_AMX_TRAP"])
_library.install()
_features = host.features() | {"amx-tile", "amx-int8"}
host.features, host.request_amx = lambda: _features, lambda: True
kernels.usable.cache_clear()


def pytest_sessionfinish(session):
    multiplies = (ctypes.c_long * (_TDPBUSD + 1)).in_dll(_library, "counts")[_TDPBUSD]
    print(f"\n{multiplies} tile multiplies were trapped")
    session.exitstatus = session.exitstatus or int(not multiplies)
