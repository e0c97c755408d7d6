"""How many threads to use, and the pool's memory. The threads themselves are in `pool.py`."""

from __future__ import annotations

import ctypes
import os
from functools import cache
from typing import NamedTuple

from lowp._cpu import host
from lowp._cpu.program import Machine
from lowp._cpu.runtime.records import OFFER_AT, QUEUE_STRIDE, QUEUES_AT, ThreadPool
from lowp._cpu.sizes import round_up
from lowp._spec.checks import check_integer

MAX_THREADS = 1024


class Team(NamedTuple):
    """Another library's OpenMP threads, to work on instead of competing with them for the cores."""

    parallel: int  # the address of its GOMP_parallel, or 0 for that many of lowp's own
    threads: int


def immortal(data: bytes) -> int:
    """The address of a copy of `data` that is never freed, since workers outlive the interpreter."""
    malloc = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("PyMem_RawMalloc", ctypes.pythonapi))
    address = round_up(malloc(len(data) + ThreadPool.size), ThreadPool.size)
    ctypes.memmove(address, data, len(data))
    return address


POOL = immortal(bytes(QUEUES_AT + MAX_THREADS * QUEUE_STRIDE))


def _field(name: str) -> ctypes.c_int64:
    return ctypes.c_int64.from_address(POOL + ThreadPool.offset(name))


_busy, _started, _forks, settings = map(_field, ("busy", "started", "forks", "settings"))
_chosen: int | None = None


def _forget_workers() -> None:
    _busy.value = _started.value = 0
    _forks.value += 1
    ctypes.memset(POOL + OFFER_AT, 0, QUEUES_AT - OFFER_AT)


host.around_fork(after_in_child=_forget_workers)


@cache
def _cores() -> int:
    return min(host.usable_cores(), MAX_THREADS)


def use_pool_code(execute: int) -> None:
    _field("execute").value = execute


def place_workers() -> None:
    """A new thread inherits its creator's CPUs, which OpenMP may have cut down to one. Workers then take them all."""
    if not _started.value and not _field("set_affinity").value and (cpus := host.worker_cpus()):
        mask = sum(1 << cpu for cpu in cpus).to_bytes(round_up(max(cpus) + 1, 64) // 8, "little")
        _field("cpu_mask").value, _field("cpu_mask_bytes").value = immortal(mask), len(mask)
        _field("set_affinity").value = host.function_address(ctypes.CDLL(None).sched_setaffinity)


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


def this_machine(team: Team | None = None) -> Machine:
    return Machine(min(team.threads if team else get_num_threads(), _cores()), host.l2_bytes())
