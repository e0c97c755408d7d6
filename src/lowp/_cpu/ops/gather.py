"""`np.take`, as a walk over the result that copies one run of bytes for each index that it meets."""

from __future__ import annotations

import numpy as np

from lowp._cpu.isa.base import Isa
from lowp._cpu.layout import Layout, walk
from lowp._cpu.llvm.ir import I8, I64, Module, Type, Value
from lowp._cpu.llvm.records import Integer, Pointer, Record
from lowp._cpu.ops.blocks import Axis, Cut, Grid, Position, split
from lowp._cpu.ops.pace import Pace, is_long
from lowp._cpu.program import Array, Code, Dispatch, Machine, Task, report_bad_index
from lowp._cpu.sizes import CACHE_LINE
from lowp._spec.symbols import Symbolic, certainly, equal, is_one, larger

# Guesses.
_LONG_RUN_BYTES = 4096  # no more axes join such a run, so that threads can share them
_BYTES_PER_CYCLE = 16
_LOOKUPS_AT_ONCE = 8

_ELEMENT_BYTES = 1, 2, 4, 8


class GatherAxis(Axis):
    data: Integer
    indices: Integer
    out: Integer


class GatherJob(Record):
    grid: Grid  # of runs
    down: GatherAxis
    across: GatherAxis
    data: Pointer
    indices: Pointer
    out: Pointer
    choices: Integer  # the length of the axis that is indexed
    choice_stride: Integer
    run_bytes: Integer


class GatherTask(Task):
    job: GatherJob


class _Line:
    """One row of a task's block."""

    def __init__(self, task: GatherTask, at: Position, row: Value, index_dtype: np.dtype) -> None:
        self._task = task
        self._index_dtype = index_dtype
        job = task.job
        self._choices = job.choices.opaque()  # or it is loaded again for each index
        self.data, self.indices, self.out = (
            getattr(job, name)
            + at.offsets[name]
            + row * getattr(job.down, name)
            + at.column * getattr(job.across, name)
            for name in ("data", "indices", "out")
        )

    def index(self, place: Value) -> Value:
        """Read once, so that what is checked is what is used. The task ends at one that is out of range."""
        task, dtype = self._task, self._index_dtype
        index = place.load(Type("i", 8 * dtype.itemsize)).to(I64, signed=dtype.kind == "i")
        with task.code.when((index < 0) | (index >= self._choices)):
            report_bad_index(task.worker, index, self._choices)
            task.code.leave()
        return index


def _look_up(line: _Line, columns: Value, index_bytes: int, element: Type) -> None:
    """Neighbouring indices into a contiguous table. Gather instructions are no quicker, and have no form for bytes."""
    code, grouped = columns.code, columns & -_LOOKUPS_AT_ONCE
    for start, stop, count in ((0, grouped, _LOOKUPS_AT_ONCE), (grouped, columns, 1)):
        with code.loop(start, stop, count) as first:
            indices, out = line.indices + first * index_bytes, line.out + first * element.size
            for column in range(count):
                index = line.index(indices + column * index_bytes)
                (out + column * element.size).store((line.data + index * element.size).load(element))


def _copy_runs(job: GatherJob, line: _Line, pace: Pace, columns: Value, width: int, is_widest: bool) -> None:
    """Runs of `width` bytes or more. The last move overlaps the one before."""
    code = columns.code
    last = job.run_bytes - width
    piece = I8 * width
    with code.loop(0, columns) as column:
        index = line.index(line.indices + column * job.across.indices)
        source = line.data + column * job.across.data + index * job.choice_stride
        target = line.out + column * job.across.out
        if is_widest:
            with code.loop(0, last, width) as offset:
                (target + offset).store((source + offset).load(piece))
                pace.step()
        elif width > 1:
            target.store(source.load(piece))
        if width:
            (target + last).store((source + last).load(piece))


def gather(module: Module, isa: Isa, index_dtype: str, widths: tuple[int, ...], polls: bool) -> None:
    """A run is moved in the first of `widths` that it fills."""
    task, dtype = GatherTask.define(module), np.dtype(index_dtype)
    code, job = task.code, task.job
    at, pace = Position(job.grid, GatherAxis, task.index), Pace(task, polls)
    is_table = (job.across.data == 0) & (job.across.indices == dtype.itemsize)
    is_table &= (job.across.out == job.run_bytes) & (job.choice_stride == job.run_bytes)
    for size in (size for size in _ELEMENT_BYTES if size in widths):
        with code.when(is_table & (job.run_bytes == size)):
            with code.loop(at.row, at.row + at.rows) as row:
                _look_up(_Line(task, at, row, dtype), at.columns, dtype.itemsize, Type("i", 8 * size))
            code.leave()
    for width in widths:
        with code.when(job.run_bytes >= width):
            with code.loop(at.row, at.row + at.rows) as row:
                _copy_runs(job, _Line(task, at, row, dtype), pace, at.columns, width, width == isa.vector_bytes)
            code.leave()


def _widths(isa: Isa, run_bytes: int) -> tuple[int, ...]:
    """Those that can occur, since each takes time to compile."""
    widths = [isa.vector_bytes >> halvings for halvings in range(isa.vector_bytes.bit_length() + 1)]  # down to 0
    return tuple(widths) if type(run_bytes) is Symbolic else (next(width for width in widths if width <= run_bytes),)


def _runs(axis: int, data: Layout, indices: Layout, out: Layout) -> tuple[int, tuple[int, ...], dict[str, list[int]]]:
    """The bytes in a run, the shape that the runs make, and each array's strides along it."""
    if not out.nbytes:  # the indices must still be checked
        return 0, indices.shape, {"data": [], "indices": [*indices.strides], "out": []}
    inner = len(data.shape) - axis - 1
    strides = {
        "data": [*data.strides[:axis], *[0] * len(indices.shape), *data.strides[axis + 1 :]],
        "indices": [*[0] * axis, *indices.strides, *[0] * inner],
        "out": [*out.strides],
    }
    run_bytes, rank = out.dtype.itemsize, len(out.shape)
    for last in reversed(range(rank - inner, rank)):
        continues = is_one(out.shape[last]) or all(equal(strides[name][last], run_bytes) for name in ("data", "out"))
        if not continues or certainly(run_bytes >= _LONG_RUN_BYTES):
            break
        run_bytes, rank = run_bytes * out.shape[last], last
    return run_bytes, out.shape[:rank], {name: moves[:rank] for name, moves in strides.items()}


def lower(isa: Isa, machine: Machine, axis: int, data: Array, indices: Array, out: Array) -> list[Dispatch]:
    """Any strides will do. An index below 0 or past the end makes the call raise IndexError."""
    run_bytes, shape, strides = _runs(axis, data.layout, indices.layout, out.layout)
    path = walk(shape, strides)
    if not path.m:
        return []
    down, *batch = path.axes or [dict.fromkeys(GatherAxis.fields, 0) | {"length": 1}]
    matrices = path.matrices // down["length"]
    m = down["length"]
    n = path.m
    run_cycles = run_bytes // _BYTES_PER_CYCLE + 1
    cycles = matrices * m * n * run_cycles
    runs_per_line = larger(CACHE_LINE // larger(run_bytes, 1), 1)
    blocks = split(cycles, machine.threads, matrices, Cut(m), Cut(n, unit=runs_per_line))
    job = GatherJob(
        grid=blocks.grid(GatherAxis, batch),
        down=GatherAxis(**down),
        across=GatherAxis(**{**path.row_strides, "length": n}),
        data=data.start,
        indices=indices.start,
        out=out.start,
        choices=data.layout.shape[axis],
        choice_stride=data.layout.strides[axis],
        run_bytes=run_bytes,
    )
    code = Code(gather, isa, (indices.layout.dtype.name, _widths(isa, run_bytes), is_long(run_cycles)))
    return [Dispatch(code, GatherTask, job, blocks.tasks, blocks.threads, cycles)]
