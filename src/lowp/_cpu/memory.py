"""Where lowp's own buffers go. Tests replace `policy` with one that puts an unreadable page beside each."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from lowp._cpu.sizes import CACHE_LINE, round_up
from lowp._spec.symbols import form_of, larger, traced

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

Key = TypeVar("Key")
_ROOMS_TRIED = 16  # of the largest and of the smallest, so that the time grows only with the count of buffers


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
    """An offset for each buffer such that no two overlap while both live, and the size of the whole.

    Buffers take turns in *rooms*, each as large as its largest. That is right whatever the sizes turn out to be.
    """
    rooms: list[_Room] = []
    homes: dict[Key, _Room] = {}
    for key in sorted(sizes, key=lambda key: -traced(sizes[key])):
        candidates = rooms if len(rooms) <= 2 * _ROOMS_TRIED else rooms[:_ROOMS_TRIED] + rooms[-_ROOMS_TRIED:]
        room = next((room for room in candidates if room.is_free(lifetimes[key])), None)
        if room is None:
            rooms.append(room := _Room())
        room.take(lifetimes[key], sizes[key])
        homes[key] = room
    starts, total = {}, 0
    for room in rooms:
        starts[room], total = total, total + larger(*room.sizes.values())
    return {key: starts[room] for key, room in homes.items()}, total


class _Room:
    def __init__(self) -> None:
        self._edges: list[int] = []  # in order: where each tenant's life starts, and where it stops
        self.sizes: dict[object, int] = {}

    def is_free(self, life: range) -> bool:
        place = bisect(self._edges, life.start)
        return place % 2 == 0 and (place == len(self._edges) or life.stop <= self._edges[place])

    def take(self, life: range, size: int) -> None:
        place = bisect(self._edges, life.start)
        self._edges[place:place] = life.start, life.stop
        self.sizes[form_of(size)] = size
