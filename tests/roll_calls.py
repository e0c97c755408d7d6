"""Programs whose tasks only note who ran them, for tests of the pool."""

from __future__ import annotations

import numpy as np

from lowp._cpu import kernels
from lowp._cpu.layout import Layout
from lowp._cpu.llvm.ir import I64
from lowp._cpu.llvm.records import WORD, Integer, Pointer, Record
from lowp._cpu.program import Argument, Code, Dispatch, Program, Task
from lowp._cpu.python.bind import bind

MOST_TASKS = 300


class Roll(Record):
    notes: Pointer  # for each task: how often it ran, where its thread's seat is, and the tasks that had begun before
    begun: Pointer
    quorum: Integer  # a task ends only when this many have begun


class RollTask(Task):
    job: Roll


def _write_task(module, isa):
    task = RollTask.define(module)
    job, notes = task.job, task.job.notes + 3 * WORD * task.index
    notes.atomic("add", 1)
    (notes + WORD).store(task.worker.pointer.to(I64))
    (notes + 2 * WORD).store(job.begun.atomic("add", 1))
    with task.code.repeat() as stop_if:
        stop_if(job.begun.atomic_load() >= job.quorum)
        task.code.call("lowp_yield", None)


def roll_call(launches, quorum=0):
    """A function that runs a dispatch for each (tasks, threads), and gives the notes of each one's tasks."""
    shape = len(launches) + 1, MOST_TASKS, 3
    out, code = Argument(Layout.contiguous(shape, np.dtype(np.int64))), Code(_write_task, kernels.best().isa)
    jobs = [Roll(notes=out + 3 * WORD * MOST_TASKS * (1 + i), begun=out, quorum=quorum) for i in range(len(launches))]
    dispatches = [Dispatch(code, RollTask, job, *launch, 10**6) for job, launch in zip(jobs, launches, strict=True)]
    unused = np.zeros(1, np.int8)  # a program needs an input
    call = bind(Program(out, [Argument(Layout.of(unused))], dispatches))
    return lambda: call(np.zeros(shape, np.int64), unused)[1:]
