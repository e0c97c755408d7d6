"""Writes consecutive int64, which is how a symbolic size becomes a tensor."""

from __future__ import annotations

from lowp._cpu.isa.base import Isa
from lowp._cpu.llvm.ir import I64, Module
from lowp._cpu.llvm.records import Integer, Pointer, Record
from lowp._cpu.ops.blocks import CYCLES_PER_TASK
from lowp._cpu.program import Array, Code, Dispatch, Machine, Task
from lowp._cpu.sizes import parts


class CountJob(Record):
    start: Integer
    length: Integer
    out: Pointer


class CountTask(Task):
    job: CountJob


def counter(module: Module, isa: Isa) -> None:
    task = CountTask.define(module)
    job, first = task.job, task.index * CYCLES_PER_TASK
    with task.code.loop(first, job.length.min(first + CYCLES_PER_TASK)) as index:
        (job.out + I64.size * index).store(job.start + index)


def lower(isa: Isa, start: int, machine: Machine, out: Array) -> list[Dispatch]:
    (length,) = out.layout.shape
    job = CountJob(start=start, length=length, out=out.start)
    return [Dispatch(Code(counter, isa), CountTask, job, parts(length, CYCLES_PER_TASK), threads=1, cycles=length)]
