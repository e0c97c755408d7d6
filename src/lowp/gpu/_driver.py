"""The rules for calling a GPU driver: one thread at a time, and never from a forked child or while the process ends."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class _ThreadState(threading.local):
    wants_lock = False  # it holds the lock, or is waiting for it


# wgpu aborts the process when a thread has waited some seconds for the OpenGL context, so threads wait here instead.
_lock = threading.RLock()  # never re-entered; unlike a Lock, it refuses a release from a thread that does not hold it
_this_thread = _ThreadState()
_deferred: deque[Callable[[], object]] = deque()
_owner_pid: int | None = None


def _under_lock(action: Callable[[], Any], *, wait: bool) -> Any:
    """The result of `action`, or None if the lock is taken and `wait` is false."""
    try:
        _this_thread.wants_lock = True
        return action() if _lock.acquire(blocking=wait) else None
    finally:
        _this_thread.wants_lock = False
        # Ctrl-C can strike after any call, `acquire` included, so only the lock knows whether it was taken.
        try:  # noqa: SIM105 (Ctrl-C could strike inside `suppress` too)
            _lock.release()
        except RuntimeError:
            pass


def exclusive(function: Callable[P, T]) -> Callable[P, T]:
    """Marks a function that calls a driver. It wraps the whole call, so that wgpu's temporaries die under the lock."""

    @functools.wraps(function)
    def locked(*args: P.args, **kwargs: P.kwargs) -> T:
        global _owner_pid
        pid = os.getpid()
        _owner_pid = _owner_pid or pid
        if _owner_pid != pid:
            raise RuntimeError(
                "lowp.gpu cannot run in a process forked from one that has used it, since the driver's threads are "
                "not copied; start workers with multiprocessing.get_context('spawn')"
            )
        if sys.is_finalizing():
            raise RuntimeError(
                "lowp.gpu cannot run while Python shuts down; call it earlier, or from an atexit handler"
            )
        if _this_thread.wants_lock:
            raise RuntimeError(
                "lowp.gpu cannot run in a signal handler or finalizer that interrupted another of its calls; "
                "set a flag there, and use the GPU once that call has returned"
            )
        try:
            return _under_lock(functools.partial(function, *args, **kwargs), wait=True)
        finally:
            if _deferred:
                _run_deferred()

    return locked


def close(last_call: Callable[[], object]) -> None:
    """Waits for the call in progress, lets no other start, and runs `last_call`."""
    if _owner_pid in (None, os.getpid()):
        _this_thread.wants_lock = True
        _lock.acquire()
        last_call()


def when_idle(action: Callable[[], object]) -> None:
    """Runs `action` under the lock, now or once its holder is done. It never waits, so a finalizer may call it."""
    if _owner_pid == os.getpid():
        _deferred.append(action)
        _run_deferred()


def _run_deferred() -> None:
    def run_all() -> bool:
        while _deferred:
            _deferred.popleft()()
        return True

    while _deferred and not _this_thread.wants_lock and _under_lock(run_all, wait=False):
        pass  # another thread may have added one just before the release


def keep_forever(value: T) -> T:
    """Keeps `value` alive through interpreter shutdown, where a forked child would hang releasing wgpu's objects."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


@functools.cache
def skip_exit_handlers_in_children() -> None:
    """Makes a forked child end without the C exit handlers that it inherits. Only glibc has the means.

    A driver's handlers tear down state that the child shares with its parent. Mesa's can crash the child, and with
    NVIDIA's Vulkan driver a process that forked has hung.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    on_exit, at_exit, leave, flush = (libc[name] for name in ("on_exit", "__cxa_atexit", "_exit", "fflush"))

    def register() -> None:  # the last handler to be registered runs first
        on_exit(leave, None)  # which is given the exit status
        at_exit(flush, None, None)

    os.register_at_fork(after_in_child=register)
