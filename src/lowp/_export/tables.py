"""Plans as read-only bytes that need no relocation: the weights, the jobs, and the steps that run them.

A job is stored as int32 words. Where a word is an address, or is too large, a *patch* gives it as an offset from one
*slot* of a table that each run fills in. Equal bytes are stored once, so repeated layers share their jobs.
"""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lowp._cpu.llvm.records import WORD, Record
from lowp._cpu.plans import ModelPlan
from lowp._cpu.program import Code
from lowp._cpu.runtime import records
from lowp._cpu.sizes import CACHE_LINE, round_up
from lowp._spec.checks import INT32

MAX_BYTES = 2**31 - 2**24  # code reaches its data by 32-bit offsets
SEAT, ARENA, DATA, FIRST_ARGUMENT = range(4)  # slots; the functions and the large numbers follow the arguments

PATCH = np.dtype([("word", "<u2"), ("slot", "<u2"), ("offset", "<i4")])
# A job's patches are apart from the step's own, which differ between layers. Each `*_at` is an offset in the data.
STEP = np.dtype(
    [
        ("tasks", "<i4"),
        ("job_at", "<i4"),  # the words, and then the job's patches
        ("patches_at", "<i4"),
        ("task_slot", "<u2"),
        ("threads", "<u2"),
        ("words", "<u2"),
        ("job_patches", "<u2"),
        ("patches", "<u4"),
    ]
)


class TableFunction(NamedTuple):
    code: Code
    name: str


class Large(NamedTuple):
    """A job's word that does not fit int32, and so has a slot of its own."""

    number: int


class Course(NamedTuple):
    """Where one plan's steps are, and the memory that they need."""

    steps_at: int
    steps: int
    threads: int
    arena_bytes: int
    seat_bytes: int


class Data:
    """Bytes that only grow."""

    def __init__(self) -> None:
        self.bytes = bytearray()
        self._places: dict[tuple[bytes, int], int] = {}

    def add(self, content: bytes, alignment: int = 4) -> int:
        key = hashlib.sha256(content).digest(), alignment
        if key not in self._places:
            start = round_up(len(self.bytes), alignment)
            if start + len(content) > MAX_BYTES:
                raise ValueError(f"an object file can hold {MAX_BYTES:,} bytes of weights, and this model has more")
            self.bytes += bytes(start - len(self.bytes))
            self.bytes += content
            self._places[key] = start
        return self._places[key]

    def add_array(self, array: np.ndarray) -> int:
        """Where its first element goes. Its strides stay, since jobs hold them."""
        reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
        low = sum(reach for reach in reaches if reach < 0) if array.size else 0
        nbytes = sum(map(abs, reaches)) + array.itemsize if array.size else 0
        content = bytes((ctypes.c_char * nbytes).from_address(array.ctypes.data + low))
        return self.add(content, CACHE_LINE if nbytes >= CACHE_LINE else WORD) - low


def _fields(record: type[Record], words: Sequence[int], first: int) -> dict[str, int]:
    return {name: words[first + record.offset(name) // WORD] for name in record.fields}


def _pairs(words: Sequence[int]) -> Iterator[tuple[int, int]]:
    return zip(words[::2], words[1::2], strict=True)


class Tables:
    """The data and slots of plans that take the same count of `arguments`: their results, and then their inputs."""

    def __init__(self, arguments: int) -> None:
        self.data = Data()
        self.slots: dict[TableFunction | Large, int] = {}
        self._arguments = arguments

    @property
    def slot_count(self) -> int:
        return FIRST_ARGUMENT + self._arguments + len(self.slots)

    def _slot(self, content: TableFunction | Large) -> int:
        return self.slots.setdefault(content, self.slot_count)

    def add(self, plan: ModelPlan) -> Course:
        assert not plan.formulas.steps, "every size must be fixed"
        image, words = plan.image, plan.image.words.tolist()
        slots = {
            word: self._slot(TableFunction(*image.functions[number])) for word, number in _pairs(image.function_words)
        }
        places = [self.data.add_array(constant) for constant in image.constants]
        for word, number in _pairs(image.constant_words):
            words[word] += places[number]
            slots[word] = DATA

        whole, steps = _fields(records.Executable, words, 0), []
        first = records.Executable.size // WORD
        for _ in range(whole["launches"]):
            launch = _fields(records.Launch, words, first)
            job = first + records.Launch.size // WORD
            patches = job + launch["job_bytes"] // WORD
            end = patches + launch["patches"] * records.Patch.size // WORD
            slots |= {job + word_at // WORD: _own_slot(slot) for word_at, slot in _pairs(words[patches:end])}
            task_slot = slots[first + records.Launch.offset("task") // WORD]
            job_words = [(slots.get(word), words[word]) for word in range(job, patches)]
            steps.append(self._step(task_slot, launch["tasks"], launch["threads"], job_words))
            first = end
        steps_at = self.data.add(np.array(steps, STEP).tobytes())
        return Course(
            steps_at, len(steps), whole["threads"], whole["seats_at"] - whole["arena_at"], whole["seat_bytes"]
        )

    def _step(self, task_slot: int, tasks: int, threads: int, job: Sequence[tuple[int | None, int]]) -> tuple[int, ...]:
        words = []
        shared: list[tuple[int, int, int]] = []  # the patches that equal layers have in common
        own: list[tuple[int, int, int]] = []  # those for this step's memory and weights
        for index, (slot, value) in enumerate(job):
            if not INT32[0] <= value <= INT32[1]:
                if slot is not None:
                    raise ValueError(f"an exported model's memory must be under 2 GiB, but needs {value:,} bytes")
                slot, value = self._slot(Large(value)), 0
            words.append(value if slot is None else 0)
            if slot is not None:
                is_own = ARENA <= slot < FIRST_ARGUMENT + self._arguments
                (own if is_own else shared).append((index, slot, value))
        job_at = self.data.add(np.array(words, "<i4").tobytes() + np.array(shared, PATCH).tobytes())
        patches_at = self.data.add(np.array(own, PATCH).tobytes())
        return tasks, job_at, patches_at, task_slot, threads, len(words), len(shared), len(own)


def _own_slot(slot: int) -> int:
    """The slot here of what a session's plan has in `slot`."""
    return {records.SEAT_SLOT: SEAT, records.ARENA_SLOT: ARENA}.get(slot, slot - records.RESULT_SLOT + FIRST_ARGUMENT)
