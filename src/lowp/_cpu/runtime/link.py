"""Lays a program out: its jobs as words and patches, and its buffers within a workspace."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from lowp._cpu.llvm.ir import I64, PTR
from lowp._cpu.llvm.records import WORD, Record
from lowp._cpu.program import Code, Constant, Dispatch, Late, Moved, Number, Program, Scratch, Temporary
from lowp._cpu.runtime import memory
from lowp._cpu.runtime.records import ARENA_SLOT, JOB_AT, RESULT_SLOT, ROWS_SLOT, SEAT_SLOT, Launch
from lowp._cpu.sizes import CACHE_LINE, round_up


class _Template(NamedTuple):
    """A job as words, with its scratch placed. Dispatches that differ only in their replacements share it."""

    task: int
    words: list[int]
    late: list[tuple[int, Late]]
    patches: list[int]


class Image:
    """`words` are the program's launches. `locate(code, name)` gives a function's address."""

    def __init__(self, program: Program, locate: Callable[[Code, str], int] = lambda code, name: 0) -> None:
        self._locate, self._policy = locate, memory.policy
        self._slots: dict[Any, int] = {late: slot for slot, late in enumerate((program.result, *program.inputs))}
        self._slots[program.rows] = ROWS_SLOT - RESULT_SLOT
        self._temporaries: dict[Temporary, list[tuple[int, int]]] = {}  # each word that names one, and its dispatch
        self._templates: dict[tuple[int, int], _Template] = {}
        self._scratch_rooms: list[range] = []
        self._temporary_rooms: list[range] = []
        self.words = array("q")
        self.arrays: list[np.ndarray] = []  # that the words point into
        self.threads = max((dispatch.threads for dispatch in program.dispatches), default=1)
        self.seat_bytes = round_up(JOB_AT, self._policy.unit)  # a program with no dispatch still has a seat
        for number, dispatch in enumerate(program.dispatches):
            self._add(dispatch, number)
        self.arena_at = round_up(WORD * (RESULT_SLOT + 1 + len(program.inputs)), self._policy.unit)
        self.seats_at = self.arena_at + self._place_temporaries(len(program.dispatches))
        self.workspace_bytes = self.seats_at + self.threads * self.seat_bytes

    def rooms(self) -> Iterator[range]:
        """Where each buffer is in the workspace."""
        seats = [(self.seats_at + seat * self.seat_bytes, self._scratch_rooms) for seat in range(self.threads)]
        for start, rooms in [(self.arena_at, self._temporary_rooms), *seats]:
            yield from (range(start + room.start, start + room.stop) for room in rooms)

    def _add(self, dispatch: Dispatch, number: int) -> None:
        identity = id(dispatch.code), id(dispatch.job)
        template = self._templates.get(identity) or self._templates.setdefault(identity, self._template(dispatch))
        words, patches, replacements = template.words.copy(), template.patches.copy(), dispatch.replacements or {}
        first_word = len(self.words) + Launch.size // WORD
        for index, value in template.late:
            value = replacements.get(value, value)
            if type(value) is Moved:
                words[index] += value.offset
                value = value.base
            if type(value) is Constant:
                words[index] += value.array.ctypes.data
                self.arrays.append(value.array)
            elif type(value) is Temporary:
                self._temporaries.setdefault(value, []).append((first_word + index, number))
                patches += WORD * index, ARENA_SLOT
            elif value in self._slots:
                patches += WORD * index, RESULT_SLOT + self._slots[value]
            else:
                raise ValueError(f"{type(dispatch.job).__name__} holds an argument that its program does not take")
        launch = Launch(
            task=template.task,
            tasks=dispatch.tasks,
            threads=dispatch.threads,
            cycles_per_poll=min(dispatch.cycles // max(dispatch.tasks * dispatch.polls_per_task, 1) + 1, 2**62),
            job_bytes=WORD * len(words),
            patches=len(patches) // 2,
        )
        self.words.fromlist(launch.words + words + patches)

    def _template(self, dispatch: Dispatch) -> _Template:
        if not isinstance(dispatch.job, expected := dispatch.signature.parameters["job"]):  # type: ignore[arg-type]
            raise TypeError(f"{dispatch.signature.__name__} takes {expected}, not {type(dispatch.job)}")
        words, late, patches = self._flatten(dispatch.job)
        words += [0] * (-len(words) % (CACHE_LINE // WORD))
        end = round_up(JOB_AT + WORD * len(words), self._policy.unit)
        end = end if self._policy.reuses_rooms else max(end, self.seat_bytes)
        scratch: dict[Scratch, int] = {}
        for index, value in late:
            if type(value) is Scratch:
                if value not in scratch:
                    size, start = self._policy.room(value.nbytes)
                    self._scratch_rooms.append(range(end, end + size))
                    scratch[value], end = end + start, end + size
                words[index] += scratch[value]
                patches += WORD * index, SEAT_SLOT
        self.seat_bytes = max(self.seat_bytes, end)
        others = [(index, value) for index, value in late if type(value) is not Scratch]
        return _Template(self._locate(dispatch.code, dispatch.signature.__name__), words, others, patches)

    def _flatten(self, job: Record) -> tuple[list[int], list[tuple[int, Late]], list[int]]:
        """The job's words, then those of any records that it points to; the late ones; and the inner patches."""
        words, kinds = list(job.words), list(job.kinds)
        late: list[tuple[int, Late]] = []
        patches: list[int] = []
        for index, value in enumerate(words):  # which grows
            kind = kinds[index]
            if kind is I64 and type(value) is int:
                continue
            base, words[index] = (value.base, value.offset) if type(value) is Moved else (value, 0)
            if kind is I64 and isinstance(value, bool | np.integer | np.bool_):
                words[index] = int(value)
            elif isinstance(base, Late) and kind is (I64 if type(base) is Number else PTR):
                late.append((index, base))
            elif type(value) is Code and isinstance(kind, type):
                words[index] = self._locate(value, kind.__name__)
            elif kind is PTR and isinstance(value, Record | list):
                words[index] = JOB_AT + WORD * len(words)
                patches += WORD * index, SEAT_SLOT
                for record in value if isinstance(value, list) else [value]:
                    words += record.words
                    kinds += record.kinds
            elif kind is I64 or value is not None:
                raise TypeError(f"word {index} of {type(job).__name__} is {kind}, and cannot hold {value!r}")
        return words, late, patches

    def _place_temporaries(self, dispatches: int) -> int:
        rooms = {buffer: self._policy.room(buffer.nbytes) for buffer in self._temporaries}
        lifetimes = {
            buffer: range(uses[0][1], uses[-1][1] + 1) if self._policy.reuses_rooms else range(dispatches)
            for buffer, uses in self._temporaries.items()
        }
        offsets, total = memory.share({buffer: size for buffer, (size, _) in rooms.items()}, lifetimes)
        for buffer, (size, start) in rooms.items():
            self._temporary_rooms.append(range(offsets[buffer], offsets[buffer] + size))
            for word, _ in self._temporaries[buffer]:
                self.words[word] += offsets[buffer] + start
        return total
