"""What an object file and its header agree on: the names, the error codes, and the workspace.

| `Head` | a streaming model's variables | the arena of temporaries | a seat for each thread |
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from lowp._cpu.llvm.records import Integer, Record
from lowp._cpu.sizes import CACHE_LINE
from lowp._export.tables import Course

ALIGNMENT = CACHE_LINE


class Status(IntEnum):
    OK = 0
    UNSUPPORTED_CPU = 1
    BAD_INDEX = 2
    OVERFLOW = 3
    BAD_WORKSPACE = 4


class Head(Record, mutable=True, padded_to=2 * CACHE_LINE):
    stamp: Integer  # this model's own number, once the CPU has passed its check and the variables are set


class CInterface(NamedTuple):
    name: str
    state_bytes: int
    alone: Course  # for one thread
    together: Course

    @property
    def symbols(self) -> list[str]:
        return [f"{self.name}_{verb}" for verb in ("reset", "run", "run_threads")]

    @property
    def arena_at(self) -> int:
        return Head.size + self.state_bytes

    @property
    def workspace_bytes(self) -> int:
        return self.arena_at + self.alone.arena_bytes + self.alone.seat_bytes
