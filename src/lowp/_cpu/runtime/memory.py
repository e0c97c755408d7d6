"""Where lowp's own buffers go. Tests replace `policy` with one that puts an unreadable page beside each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from lowp._cpu.sizes import CACHE_LINE, round_up

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

Key = TypeVar("Key")


class Policy:
    unit = 2 * CACHE_LINE  # each buffer's room is a multiple of this, from the start of a workspace
    reuses_rooms = True

    def allocate(self, nbytes: int) -> np.ndarray:
        """Bytes that start on a cache line."""
        raw = np.empty(nbytes + CACHE_LINE - 1, np.int8)
        start = -raw.ctypes.data % CACHE_LINE
        return raw[start : start + nbytes]

    def room(self, nbytes: int) -> tuple[int, int]:
        """The room that a buffer takes in a workspace, and where in that room it starts."""
        return round_up(nbytes, self.unit), 0

    def workspace(self, nbytes: int, rooms: Iterable[range]) -> np.ndarray | None:
        """Memory for one program alone, or None if each call is to borrow some."""
        return None


policy = Policy()


def empty(size: int, dtype: DTypeLike = np.int8) -> np.ndarray:
    return policy.allocate(size * np.dtype(dtype).itemsize).view(dtype)


def share(sizes: Mapping[Key, int], lifetimes: Mapping[Key, range]) -> tuple[dict[Key, int], int]:
    """An offset for each buffer such that no two overlap while both live, and the size of the whole."""
    spans: dict[Key, range] = {}
    taken: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # at each moment
    for key in sorted(sizes, key=sizes.__getitem__, reverse=True):
        start, size = 0, sizes[key]
        for first, end in sorted({span for moment in lifetimes[key] for span in taken[moment]}):
            if start + size <= first:
                break
            start = max(start, end)
        spans[key] = range(start, start + size)
        for moment in lifetimes[key]:
            taken[moment].append((start, start + size))
    return {key: span.start for key, span in spans.items()}, max((span.stop for span in spans.values()), default=0)
