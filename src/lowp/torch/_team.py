"""The threads that a converted layer runs on.

After each operator, torch's OpenMP threads spin for milliseconds. lowp's own workers would have to fight
them for the cores, so its tasks run on those same threads instead.
"""

from __future__ import annotations

import ctypes
import os
from functools import cache

import torch

from lowp._cpu import Team, host

_LOWP_POOL = 0


def find_gomp_parallel() -> int | None:
    """The address of `GOMP_parallel` in torch's OpenMP runtime, if it has one."""
    if os.name == "posix" and torch.backends.openmp.is_available():  # type: ignore[no-untyped-call]
        # The dynamic linker's own order: a preloaded runtime wins over the one that torch ships.
        for scope in (None, torch._C.__file__):
            if function := getattr(ctypes.CDLL(scope), "GOMP_parallel", None):
                return host.function_address(function)
    return None


_parallel = find_gomp_parallel() or _LOWP_POOL


@cache
def team_of(threads: int) -> Team:
    return Team(_parallel, threads)


def _leave_openmp() -> None:
    """In a forked child, GNU OpenMP waits forever for the parent's threads."""
    global _parallel
    _parallel = _LOWP_POOL
    team_of.cache_clear()


host.around_fork(after_in_child=_leave_openmp)
