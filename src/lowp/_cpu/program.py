"""A planned operation as plain data: buffers, and the dispatches that work on them, in order.

Nothing here is an address or loaded code. `python/bind.py` supplies those, so a program can be made, measured and
joined to others on any machine. In a model's program, any integer may be symbolic.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lowp._cpu.layout import Layout
from lowp._cpu.llvm.ir import BOOL, Value
from lowp._cpu.llvm.records import WORD, Integer, Pointer, Record, Signature
from lowp._spec.symbols import Symbolic

if TYPE_CHECKING:
    from lowp._cpu.ops.blocks import Blocks


class Late:
    """An address or integer that is not known while planning. A record's field may hold one, plus an offset."""

    __slots__ = ()

    def __add__(self, offset: int) -> Moved:
        return Moved(self, offset)


class Moved(Late):
    __slots__ = ("base", "offset")

    def __init__(self, base: Late, offset: int) -> None:
        self.base, self.offset = base, offset

    def __add__(self, offset: int) -> Moved:
        return Moved(self.base, self.offset + offset)


class Argument(Late):
    """An array that each call passes. One with no `layout` is lowp's own, and is taken on trust."""

    __slots__ = ("layout",)

    def __init__(self, layout: Layout | None = None) -> None:
        self.layout = layout


class Number(Late):
    """An integer that each call passes, from `low` to `high`."""

    __slots__ = ("high", "low")

    def __init__(self, low: int, high: int) -> None:
        self.low, self.high = low, high


class Constant(Late):
    """An array that the program keeps, and never writes. Two that hold the same object are equal."""

    __slots__ = ("array",)

    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def __eq__(self, other: object) -> bool:
        return type(other) is Constant and other.array is self.array

    def __hash__(self) -> int:
        return id(self.array)


class Temporary(Late):
    """Memory that all threads share, from the first dispatch that names it to the last."""

    __slots__ = ("nbytes",)

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


class Scratch(Late):
    """Memory that each thread has to itself for one dispatch. It has not a byte to spare."""

    __slots__ = ("nbytes",)

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


class Array(NamedTuple):
    """Where an operand's first element is, and how the others lie."""

    start: Late
    layout: Layout

    @classmethod
    def argument(cls, layout: Layout) -> Array:
        return cls(Argument(layout), layout)

    @classmethod
    def constant(cls, values: np.ndarray) -> Array:
        return cls(Constant(values), Layout.of(values))

    def viewed(self, layout: Layout) -> Array:
        return Array(self.start, layout)


class Code(NamedTuple):
    """The module that `generator(module, subject, *variant)` writes. A record's field picks a function from it."""

    generator: Callable[..., None]
    subject: Any  # an instruction set or a microkernel
    variant: tuple[Hashable, ...] = ()


class Chosen(NamedTuple):
    """For a field whose code depends on a symbolic size. All of the options are compiled."""

    which: int
    options: Sequence[Code | None]


def chosen(which: int, options: Sequence[Code | None]) -> Chosen | Code | None:
    return Chosen(which, options) if type(which) is Symbolic else options[which]


class Machine(NamedTuple):
    """What a plan may use."""

    threads: int
    l2_bytes: int


class Poll(Signature, returns=BOOL):
    """Whether to give up, because of Ctrl-C or another thread's overflow."""

    worker: Pointer


class Worker(Record):
    """What a task can ask of the thread that runs it."""

    poll: Poll
    stop: Pointer  # words that all threads share: 0 or why the call must end, then any bad index and its limit


OVERFLOWED, BAD_INDEX = 1, 2  # the reasons to stop that a task can give


class Task(Signature):
    """One of a dispatch's independent pieces. A subclass says which record `job` is; each thread has its own copy."""

    job: Any
    worker: Worker
    index: Integer

    def leave_if_stopped(self) -> None:
        with self.code.when(self.worker.poll(worker=self.worker.pointer)):
            self.code.leave()


def report_overflow(worker: Worker) -> None:
    worker.stop.atomic_replace(0, OVERFLOWED)


def report_bad_index(worker: Worker, index: Value, choices: Value) -> None:
    """The call will raise IndexError."""
    with index.code.when(worker.stop.atomic_replace(0, BAD_INDEX)):
        (worker.stop + WORD).store(index)
        (worker.stop + 2 * WORD).store(choices)


class Dispatch(NamedTuple):
    code: Code
    signature: type[Task]
    job: Record
    tasks: int
    threads: int  # no more than the tasks, or 1
    cycles: int  # a rough estimate of the whole, on one thread
    polls_per_task: int = 1  # the one at its end included
    replacements: Mapping[Late, Late] | None = None  # for some of the job's late values, so that equal layers share one
    blocks: Blocks | None = None  # if each task writes one of these, and the matrices are in the result's C order


class Program(NamedTuple):
    """With `rows`, the result and the first input are planned as matrices of `rows.high` rows.

    A call may then give any number in that range, spread over any leading axes that keep them evenly spaced.
    """

    result: Late  # an Argument
    inputs: Sequence[Late]  # each an Argument or a Number
    dispatches: Sequence[Dispatch]
    rows: Number | None = None
    overflow_message: str | None = None  # if a task may report an overflow
