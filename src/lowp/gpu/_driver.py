"""The rules for calling wgpu: one thread at a time, and never from a forked child or while the process ends."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# wgpu aborts the process when a thread has waited some seconds for the OpenGL context, so threads wait here instead.
_lock = threading.Lock()
_deferred: deque[Callable[[], object]] = deque()
_owner_pid: int | None = None


def import_wgpu() -> Any:
    try:
        import wgpu
    except ImportError as error:
        raise ImportError("lowp.gpu needs the wgpu package; in lowp's checkout, run: pip install '.[gpu]'") from error
    return wgpu


def exclusive(function: Callable[P, T]) -> Callable[P, T]:
    """Marks a function that calls wgpu. It wraps the whole call, so that wgpu's temporaries die under the lock too."""

    @functools.wraps(function)
    def locked(*args: P.args, **kwargs: P.kwargs) -> T:
        global _owner_pid
        _owner_pid = _owner_pid or os.getpid()
        if _owner_pid != os.getpid():
            raise RuntimeError(
                "lowp.gpu cannot run in a process forked from one that has used it, since the driver's threads are "
                "not copied; start workers with multiprocessing.get_context('spawn')"
            )
        if sys.is_finalizing():
            raise RuntimeError(
                "lowp.gpu cannot run while Python shuts down; call it earlier, or from an atexit handler"
            )
        try:
            with _lock:
                return function(*args, **kwargs)
        finally:
            _run_deferred()

    return locked


def close(last_call: Callable[[], object]) -> None:
    """Waits for the call in progress, lets no other start, and runs `last_call`."""
    if _owner_pid in (None, os.getpid()):
        _lock.acquire()
        last_call()


def when_idle(action: Callable[[], object]) -> None:
    """Runs `action` under the lock, now or once its holder is done. It never waits, so a finalizer may call it."""
    if _owner_pid == os.getpid():
        _deferred.append(action)
        _run_deferred()


def _run_deferred() -> None:
    while _deferred and _lock.acquire(blocking=False):
        try:
            while _deferred:
                _deferred.popleft()()
        finally:
            _lock.release()


def keep_forever(value: T) -> T:
    """Keeps `value` alive through interpreter shutdown, where a forked child would hang releasing wgpu's objects."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value
