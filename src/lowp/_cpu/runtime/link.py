"""Lays a program out: its jobs as words and patches, and its buffers within a workspace."""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lowp._cpu import memory
from lowp._cpu.llvm.ir import I64, PTR
from lowp._cpu.llvm.records import WORD, Record
from lowp._cpu.program import Chosen, Code, Constant, Dispatch, Late, Moved, Number, Program, Scratch, Temporary
from lowp._cpu.runtime.records import ARENA_SLOT, JOB_AT, RESULT_SLOT, ROWS_SLOT, SEAT_SLOT, Executable, Launch
from lowp._cpu.sizes import CACHE_LINE, round_up
from lowp._spec.symbols import Symbolic, larger, smaller

_LAUNCH_WORDS = Launch.size // WORD
_MOST_CYCLES = 2**62


class Relocatable(NamedTuple):
    """An `Executable` and its launches, less their addresses. Each word in `*_words` is followed by whose it takes."""

    words: array
    functions: list[tuple[Code, str]]
    function_words: array
    constants: list[np.ndarray]
    constant_words: array


class _Template:
    """A launch as words, each list naming some of them. Dispatches that differ only in replacements share it."""

    def __init__(self) -> None:
        self.words: list[int] = []
        self.late: list[tuple[int, Late]] = []
        self.sized: list[tuple[int, int]] = []
        self.functions: list[tuple[int, int]] = []
        self.choices: list[tuple[int, int, int]] = []
        self.patches: list[int] = []


class Image:
    """A program, laid out. Where its sizes are symbolic, each call must finish its `words`.

    For each (word, size) in `sized`, the size is added to that word. For each (word, first, index) in `choices`, that
    word becomes a copy of word `first + index`.
    """

    def __init__(self, program: Program) -> None:
        self._policy = memory.policy
        self._slots: dict[Any, int] = {late: slot for slot, late in enumerate((program.result, *program.inputs))}
        self._slots[program.rows] = ROWS_SLOT - RESULT_SLOT
        self._temporaries: dict[Temporary, list[tuple[int, int]]] = {}  # each word that names one, and its dispatch
        self._templates: dict[tuple[int, int], _Template] = {}
        self._functions: dict[tuple[Code, str], int] = {}
        self._constants: dict[Constant, int] = {}
        self._function_words, self._constant_words = array("q"), array("q")
        self._scratch_rooms: list[tuple[int, int]] = []
        self._temporary_rooms: list[tuple[int, int]] = []
        self.words = array("q", bytes(Executable.size))
        self.sized: list[tuple[int, int]] = []
        self.choices: list[tuple[int, int, int]] = []
        self.threads = 1
        self.seat_bytes = round_up(JOB_AT, self._policy.unit)  # a program with no dispatch still has a seat
        for number, dispatch in enumerate(program.dispatches):
            self._add(dispatch, number)
        self.arena_at = round_up(WORD * (RESULT_SLOT + 1 + len(program.inputs)), self._policy.unit)
        self.seats_at = self.arena_at + self._place_temporaries(len(program.dispatches))
        self.workspace_bytes = self.seats_at + self.threads * self.seat_bytes
        executable = Executable(
            pool=0,
            team=0,
            threads=self.threads,
            cycles=smaller(_total_cycles(program), _MOST_CYCLES),
            launches=len(program.dispatches),
            arena_at=self.arena_at,
            seats_at=self.seats_at,
            seat_bytes=self.seat_bytes,
            workspace_bytes=self.workspace_bytes,
        )
        for word, value in enumerate(executable.words):
            self._increase(word, value)

    @property
    def relocatable(self) -> Relocatable:
        constants = [constant.array for constant in self._constants]
        return Relocatable(self.words, list(self._functions), self._function_words, constants, self._constant_words)

    def own_workspace(self) -> np.ndarray | None:
        """Memory for this program alone, if the policy gives any."""
        return self._policy.workspace(self.workspace_bytes, self._rooms())

    def _rooms(self) -> Iterator[range]:
        """Where each buffer is in the workspace."""
        seats = [(self.seats_at + seat * self.seat_bytes, self._scratch_rooms) for seat in range(self.threads)]
        for start, rooms in [(self.arena_at, self._temporary_rooms), *seats]:
            yield from (range(start + first, start + first + size) for first, size in rooms)

    def _increase(self, word: int, amount: int) -> None:
        if type(amount) is Symbolic:
            self.sized.append((word, amount))
        else:
            self.words[word] += amount

    def _add(self, dispatch: Dispatch, number: int) -> None:
        identity = id(dispatch.code), id(dispatch.job)
        template = self._templates.get(identity) or self._templates.setdefault(identity, self._template(dispatch))
        patches, replacements = template.patches.copy(), dispatch.replacements or {}
        start = len(self.words)
        self.words.fromlist(template.words)
        self.sized += [(start + index, size) for index, size in template.sized]
        self.choices += [(start + index, start + first, which) for index, first, which in template.choices]
        for index, function in template.functions:
            self._function_words.extend((start + index, function))
        for index, value in template.late:
            value = replacements.get(value, value)
            word = start + index
            word_at = WORD * (index - _LAUNCH_WORDS)
            if type(value) is Moved:
                self._increase(word, value.offset)
                value = value.base
            if type(value) is Constant:
                self._constant_words.extend((word, self._constants.setdefault(value, len(self._constants))))
            elif type(value) is Temporary:
                self._temporaries.setdefault(value, []).append((word, number))
                patches += word_at, ARENA_SLOT
            elif value in self._slots:
                patches += word_at, RESULT_SLOT + self._slots[value]
            else:
                raise ValueError(f"{type(dispatch.job).__name__} holds an argument that its program does not take")
        self.words[start + Launch.offset("patches") // WORD] = len(patches) // 2
        self.words.fromlist(patches)

    def _template(self, dispatch: Dispatch) -> _Template:
        if not isinstance(dispatch.job, expected := dispatch.signature.parameters["job"]):  # type: ignore[arg-type]
            raise TypeError(f"{dispatch.signature.__name__} takes {expected}, not {type(dispatch.job)}")
        polls = larger(dispatch.tasks * dispatch.polls_per_task, 1)
        launch = Launch(
            task=dispatch.code,
            tasks=dispatch.tasks,
            threads=dispatch.threads,
            cycles_per_poll=smaller(dispatch.cycles // polls + 1, _MOST_CYCLES),
            job_bytes=0,
            patches=0,
        )
        kinds = [dispatch.signature, *launch.kinds[1:], *dispatch.job.kinds]
        template = self._flatten(dispatch.job, [*launch.words, *dispatch.job.words], kinds)
        job_bytes = round_up(WORD * (len(template.words) - _LAUNCH_WORDS), CACHE_LINE)
        template.words += [0] * (_LAUNCH_WORDS + job_bytes // WORD - len(template.words))
        template.words[Launch.offset("job_bytes") // WORD] = job_bytes
        self._place_scratch(template, job_bytes)
        self.threads = larger(self.threads, dispatch.threads)
        return template

    def _flatten(self, job: Record, words: list[Any], kinds: list[Any]) -> _Template:
        """The `words` of a launch and its job, then those of any records that the job points to."""
        template = _Template()
        for index, value in enumerate(words):  # which grows
            kind = kinds[index]
            if kind is I64 and type(value) is int:
                continue
            offset: Any
            base, offset = (value.base, value.offset) if type(value) is Moved else (value, 0)
            if kind is I64 and isinstance(value, Symbolic | bool | np.integer | np.bool_):
                offset = value
            elif isinstance(base, Late) and kind is (I64 if type(base) is Number else PTR):
                template.late.append((index, base))
            elif type(value) in (Code, Dispatch) and isinstance(kind, type):  # a dispatch stands for its task
                code, signature = (value, kind) if type(value) is Code else (value.code, value.signature)
                number = self._functions.setdefault((code, signature.__name__), len(self._functions))
                template.functions.append((index, number))
            elif type(value) is Chosen and isinstance(kind, type):
                template.choices.append((index, len(words), value.which))
                words += value.options
                kinds += [kind] * len(value.options)
            elif kind is PTR and isinstance(value, Record | list):
                offset = JOB_AT + WORD * (len(words) - _LAUNCH_WORDS)
                template.patches += WORD * (index - _LAUNCH_WORDS), SEAT_SLOT
                for record in value if isinstance(value, list) else [value]:
                    words += record.words
                    kinds += record.kinds
            elif kind is I64 or value is not None:
                place = f"word {index - _LAUNCH_WORDS} of {type(job).__name__}"
                raise TypeError(f"{place} is {kind}, and cannot hold {value!r}")
            if type(offset) is Symbolic:
                template.sized.append((index, offset))
            words[index] = 0 if type(offset) is Symbolic else int(offset)
        template.words = words
        return template

    def _place_scratch(self, template: _Template, job_bytes: int) -> None:
        end = round_up(JOB_AT + job_bytes, self._policy.unit)
        end = end if self._policy.reuses_rooms else larger(end, self.seat_bytes)
        uses = [(index, value) for index, value in template.late if type(value) is Scratch]
        starts: dict[Scratch, int] = {}
        # Those of fixed sizes go first, so that their places are fixed too.
        for index, scratch in sorted(uses, key=lambda use: type(use[1].nbytes) is Symbolic):
            if scratch not in starts:
                size, start = self._policy.room(scratch.nbytes)
                self._scratch_rooms.append((end, size))
                starts[scratch], end = end + start, end + size
            if type(starts[scratch]) is Symbolic:
                template.sized.append((index, starts[scratch]))
            else:
                template.words[index] += starts[scratch]
            template.patches += WORD * (index - _LAUNCH_WORDS), SEAT_SLOT
        self.seat_bytes = larger(self.seat_bytes, end)
        template.late = [(index, value) for index, value in template.late if type(value) is not Scratch]

    def _place_temporaries(self, dispatches: int) -> int:
        rooms = {buffer: self._policy.room(buffer.nbytes) for buffer in self._temporaries}
        lifetimes = {
            buffer: range(uses[0][1], uses[-1][1] + 1) if self._policy.reuses_rooms else range(dispatches)
            for buffer, uses in self._temporaries.items()
        }
        offsets, total = memory.share({buffer: size for buffer, (size, _) in rooms.items()}, lifetimes)
        for buffer, (size, start) in rooms.items():
            self._temporary_rooms.append((offsets[buffer], size))
            for word, _ in self._temporaries[buffer]:
                self._increase(word, offsets[buffer] + start)
        return total


def _total_cycles(program: Program) -> int:
    """Only whether it is large matters, so the longest dispatch that is symbolic stands for all such."""
    cycles = {id(dispatch.cycles): dispatch.cycles for dispatch in program.dispatches}
    symbolic = [estimate for estimate in cycles.values() if type(estimate) is Symbolic]
    fixed = sum(dispatch.cycles for dispatch in program.dispatches if type(dispatch.cycles) is not Symbolic)
    return fixed + larger(0, *symbolic)
