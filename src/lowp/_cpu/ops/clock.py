"""A dispatch that notes the time, to go between those that are being timed."""

from __future__ import annotations

from lowp._cpu.isa.base import Isa
from lowp._cpu.llvm.ir import I64, Module
from lowp._cpu.llvm.records import Pointer, Record
from lowp._cpu.program import Code, Dispatch, Late, Task


class Clock(Record):
    ticks: Pointer  # an int64, in steady units that depend on the machine


class ClockTask(Task):
    job: Clock


def read_clock(module: Module, isa: Isa) -> None:
    task = ClockTask.define(module)
    task.job.ticks.store(task.code.call("llvm.readcyclecounter", I64))


def lower(isa: Isa, ticks: Late) -> Dispatch:
    return Dispatch(Code(read_clock, isa), ClockTask, Clock(ticks=ticks), tasks=1, threads=1, cycles=1)
