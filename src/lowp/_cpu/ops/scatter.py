"""Copies a matrix, and then replaces some of its rows. One thread does it, so that the last of equal places wins."""

from __future__ import annotations

from lowp._cpu.isa.base import Isa
from lowp._cpu.kernels.copy import Copy, Runs, copier
from lowp._cpu.llvm.ir import I64, Module
from lowp._cpu.llvm.records import Integer, Pointer, Record
from lowp._cpu.program import Array, Code, Dispatch, Machine, Task, report_bad_index

_CYCLES_PER_ROW = 20  # a guess


class _Rows(Record):
    data: Pointer
    stride: Integer
    count: Integer

    @classmethod
    def of(cls, x: Array) -> _Rows:
        return cls(data=x.start, stride=x.layout.strides[0], count=x.layout.shape[0])


class ScatterJob(Record):
    x: _Rows
    places: _Rows
    updates: _Rows
    out: _Rows
    row_bytes: Integer
    copy: Copy


class ScatterTask(Task):
    job: ScatterJob


def scatter(module: Module, isa: Isa) -> None:
    task = ScatterTask.define(module)
    code = task.code
    job = task.job
    x = job.x
    out = job.out
    with code.when((x.count > 0) & (job.row_bytes > 0)):
        job.copy.runs(Runs(out.data, out.stride), Runs(x.data, x.stride), count=x.count, length=job.row_bytes)
    with code.loop(0, job.places.count) as number:
        place = (job.places.data + number * job.places.stride).load(I64)
        with code.when((place < 0) | (place >= x.count)):
            report_bad_index(task.worker, place, x.count)
            code.leave()
        update = Runs(job.updates.data + number * job.updates.stride, 0)
        with code.when(job.row_bytes > 0):
            job.copy.runs(Runs(out.data + place * out.stride, 0), update, count=1, length=job.row_bytes)


def lower(isa: Isa, machine: Machine, x: Array, places: Array, updates: Array, out: Array) -> list[Dispatch]:
    """Each row of the three matrices is contiguous."""
    job = ScatterJob(
        x=_Rows.of(x),
        places=_Rows.of(places),
        updates=_Rows.of(updates),
        out=_Rows.of(out),
        row_bytes=out.layout.shape[1] * out.layout.dtype.itemsize,
        copy=Code(copier, isa),
    )
    cycles = out.layout.nbytes // isa.vector_bytes + _CYCLES_PER_ROW * places.layout.shape[0]
    return [Dispatch(Code(scatter, isa), ScatterTask, job, tasks=1, threads=1, cycles=cycles)]
