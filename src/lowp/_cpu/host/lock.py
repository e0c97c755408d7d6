"""The one way into llvmlite: under its lock, and out of reach of signal handlers.

llvmlite takes its lock, and hands objects over to LLVM, in several steps of Python. An exception from a signal handler
between two of them leaks the lock or frees an object twice. Handlers run only on the main thread, so that thread has
another do the work, and waits holding nothing.
"""

from __future__ import annotations

import _thread
import os
import threading
import time
from collections.abc import Callable
from functools import partial, wraps
from typing import ParamSpec, TypeVar

import llvmlite.binding as llvm

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# llvmlite's own RLock, which Numba takes too. A second lock could be taken in the wrong order.
LOCK = llvm.ffi.lib._lock._lock
_STACK_BYTES = 8 << 20  # as a main thread has; a program may have chosen far less for its own threads
_FORK_CHECK_SECONDS = 0.1
_PAUSE_SECONDS, _MOST_PAUSES = 1e-5, 10_000


def exclusive(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Marks a function that uses llvmlite. Ctrl-C stops the wait for it, and leaves it to finish."""

    @wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        work = partial(function, *args, **kwargs)
        if _thread.get_ident() == threading.main_thread().ident and not LOCK._is_owned():
            return _on_another_thread(work)
        return _locked(work)

    return call


def _locked(work: Callable[[], _Result]) -> _Result:
    with LOCK:
        return work()


def _on_another_thread(work: Callable[[], _Result]) -> _Result:
    results: list[_Result] = []
    errors: list[BaseException] = []
    thread_ids: list[int] = []
    process, running = os.getpid(), _thread.allocate_lock()

    def run() -> None:
        thread_ids.append(_thread.get_native_id())
        try:
            results.append(_locked(work))
        except BaseException as error:
            errors.append(error)
        running.release()

    running.acquire()
    if not _start(run):
        return _locked(work)
    while not running.acquire(timeout=_FORK_CHECK_SECONDS):
        if os.getpid() != process:  # a signal handler forked, and the thread stayed with the parent
            return _on_another_thread(work)
    _await_end(*thread_ids)
    if errors:
        raise errors.pop()
    return results[0]


def _await_end(thread_id: int) -> None:
    """Linux lists a thread for a moment after its work is done, and Python warns of a fork while it does."""
    for _ in range(_MOST_PAUSES):
        if thread_id == _thread.get_native_id() or not os.path.exists(f"/proc/self/task/{thread_id}"):
            return  # under gevent it was no thread of its own
        time.sleep(_PAUSE_SECONDS)


def _start(run: Callable[[], None]) -> bool:
    """Whether a thread could be had. `threading.Thread` would take locks in Python, as llvmlite does."""
    chosen_size = _thread.stack_size(_STACK_BYTES)
    try:
        _thread.start_new_thread(run, ())
    except RuntimeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # a signal handler's own
            raise
        return False
    finally:
        _thread.stack_size(chosen_size)
    return True
