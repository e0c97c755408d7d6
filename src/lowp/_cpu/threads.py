"""How many threads to use, and the pool's memory. The threads themselves are in `codegen/pool.py`."""

from __future__ import annotations

import ctypes
import os
from functools import cache
from typing import NamedTuple

import numpy as np

from lowp._cpu import host
from lowp._cpu.records import Mailbox, Pool
from lowp._spec.checks import check_integer

MAX_THREADS = 1024


class Team(NamedTuple):
    """Another library's OpenMP threads, to work on instead of competing with them for the cores."""

    parallel: int  # the address of its GOMP_parallel
    threads: int


def _allocate_pool() -> int:
    # Never freed: workers outlive the interpreter.
    calloc = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("PyMem_RawCalloc", ctypes.pythonapi))
    memory = calloc(1, 2 * Pool.size + MAX_THREADS * Mailbox.size)
    address = memory + -memory % Pool.size
    constants = Pool.pack(none=id(None), array_type=id(np.ndarray), overflow_error=id(OverflowError))
    ctypes.memmove(address, constants, Pool.size)
    return address


POOL = _allocate_pool()
_busy, _started, _forks, settings = (
    ctypes.c_int64.from_address(POOL + Pool.offset(name)) for name in ("busy", "started", "forks", "settings")
)
_chosen: int | None = None


def _forget_workers() -> None:
    _busy.value = _started.value = 0
    _forks.value += 1


host.around_fork(after_in_child=_forget_workers)


@cache
def _cores() -> int:
    return min(host.usable_cores(), MAX_THREADS)


@cache
def _default() -> int:
    if text := os.environ.get("LOWP_NUM_THREADS", "").strip():
        if not (text.isdecimal() and 1 <= int(text) <= MAX_THREADS):
            raise ValueError(f"LOWP_NUM_THREADS must be an integer from 1 to {MAX_THREADS}, not {text!r}")
        return int(text)
    # OpenMP's setting is a list, outermost level first. It is not lowp's to refuse.
    text = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(text), MAX_THREADS) if text.isdecimal() and int(text) else _cores()


def set_num_threads(n: int) -> None:
    """Sets the most threads that one call may use. lowp never uses more than there are cores for."""
    global _chosen
    _chosen = check_integer("n, the number of threads,", n, (1, MAX_THREADS))
    _cores.cache_clear()
    settings.value += 1


def get_num_threads() -> int:
    """The most threads that one call may use."""
    return _chosen or _default()


def available(team: Team | None = None) -> int:
    return min(team.threads if team else get_num_threads(), _cores())
