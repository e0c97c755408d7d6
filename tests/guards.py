"""Memory beside unreadable pages: for a test's arrays, and for lowp's own constants, temporaries and scratch."""

import ctypes
import mmap

import numpy as np

from lowp._cpu.memory import Policy

PAGE = mmap.PAGESIZE
JUNK = 0xA5  # no code may count on what a buffer starts with


def _forbid(page):
    protect = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    assert protect(("mprotect", ctypes.CDLL(None)))(page.ctypes.data, PAGE, 0) == 0


def _pages(size):
    region = np.frombuffer(mmap.mmap(-1, size), np.uint8)
    region[:] = JUNK
    return region


class GuardedPolicy(Policy):
    """Each buffer has its `end`, "first" or "last", beside such a page. One thread at a time may use a layer."""

    unit, reuses_rooms = PAGE, False

    def __init__(self, end):
        self.end = end

    def room(self, nbytes):
        size = nbytes + -nbytes % PAGE + PAGE
        return size, PAGE if self.end == "first" else size - PAGE - nbytes

    def workspace(self, nbytes, rooms):
        region = _pages(nbytes)
        for room in rooms:
            _forbid(region[room.start if self.end == "first" else room.stop - PAGE :])
        return region

    def allocate(self, nbytes):
        size, start = self.room(nbytes)
        return self.workspace(size, [range(size)])[start : start + nbytes].view(np.int8)


def guarded_memory(end):
    """An allocator of bytes."""
    return lambda size: GuardedPolicy(end).allocate(size).view(np.uint8)
