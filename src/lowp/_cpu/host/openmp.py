"""Seeing past OpenMP's binding, on Linux.

A runtime that is told to bind threads narrows the first thread's affinity mask to one place, GNU's as soon as it is
loaded. Every later thread inherits that mask, and the system keeps no record of the one that the process was given.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator

assert sys.platform == "linux"

_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def cpus_before_binding() -> frozenset[int]:
    """The CPUs that the process was given, or none unless it is OpenMP that keeps this thread to fewer."""
    mask = os.sched_getaffinity(0)
    if len(mask) == os.cpu_count() or not any(map(os.environ.get, _BINDING_VARIABLES)):
        return frozenset()
    try:
        for runtime in _runtimes():
            places, count = _places(runtime), runtime.omp_get_num_procs()
            # A mask that is not the first place is the program's own choice.
            if places and set(places[0]) == mask and count > len(mask):
                return _original_mask(mask, places, count)
        return frozenset()
    finally:
        if os.sched_getaffinity(0) != mask:  # LLVM's runtime binds the first thread that asks it anything
            os.sched_setaffinity(0, mask)


def _runtimes() -> Iterator[ctypes.CDLL]:
    """Those that are loaded, with GNU's first, since a question never starts it."""
    from threadpoolctl import ThreadpoolController  # slow to import, and seldom needed

    libraries = ThreadpoolController().select(user_api="openmp").lib_controllers
    for library in sorted(libraries, key=lambda library: library.prefix != "libgomp"):
        runtime = ctypes.CDLL(library.filepath, os.RTLD_NOLOAD)
        if hasattr(runtime, "omp_get_num_places"):  # new in OpenMP 4.5
            yield runtime


def _places(runtime: ctypes.CDLL) -> list[list[int]]:
    places = []
    for place in range(runtime.omp_get_num_places()):
        cpus = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
        runtime.omp_get_place_proc_ids(place, cpus)
        places.append(list(cpus))
    return places


def _original_mask(mask: set[int], places: list[list[int]], count: int) -> frozenset[int]:
    """The runtime remembers only its size, and the places may be a part of it. So look for a copy of that size."""
    # GOMP_CPU_AFFINITY may also list too many CPUs; the runtime's own threads then take the first.
    listed = set(list(dict.fromkeys(cpu for place in places for cpu in place))[:count])
    threads: list[str] = []
    with contextlib.suppress(OSError):
        threads = os.listdir("/proc/self/task")
    copies = [*map(_mask_of, map(int, threads)), listed, _mask_of(os.getppid()), set(range(os.cpu_count() or 0))]
    return frozenset(next((copy for copy in copies if len(copy) == count and copy > mask), listed))


def _mask_of(task: int) -> set[int]:
    try:
        return os.sched_getaffinity(task)
    except OSError:  # it has ended
        return set()
