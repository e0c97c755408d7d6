"""Running sums down the columns of matrices, in order."""

from __future__ import annotations

from lowp._cpu.isa.base import Isa
from lowp._cpu.llvm.ir import Module
from lowp._cpu.llvm.records import Integer, Pointer, Record
from lowp._cpu.ops.blocks import CYCLES_PER_TASK
from lowp._cpu.ops.rows.primitives import element
from lowp._cpu.program import Array, Code, Dispatch, Machine, Task
from lowp._cpu.sizes import parts
from lowp._spec.symbols import larger

_CYCLES_PER_ELEMENT = 4  # the latency of an addition


class RunningSumJob(Record):
    x: Pointer
    matrix_stride: Integer
    row_stride: Integer
    column_stride: Integer
    out: Pointer
    rows: Integer
    columns: Integer
    chains: Integer  # the columns of all matrices
    task_chains: Integer


class RunningSumTask(Task):
    job: RunningSumJob


def running_sum(module: Module, isa: Isa, dtype: str) -> None:
    task = RunningSumTask.define(module)
    code = task.code
    job = task.job
    kind = element(dtype)
    first = task.index * job.task_chains
    with code.loop(first, job.chains.min(first + job.task_chains)) as chain:
        matrix = chain // job.columns
        column = chain % job.columns
        total = code.variable(0, kind)
        x = job.x + matrix * job.matrix_stride + column * job.column_stride
        with code.loop(0, job.rows) as row:
            total.set(total + (x + row * job.row_stride).load(kind))
            (job.out + kind.size * ((matrix * job.rows + row) * job.columns + column)).store(total.get())


def lower(isa: Isa, machine: Machine, x: Array, out: Array) -> list[Dispatch]:
    """Both have three axes, and `out` is in C order."""
    matrices, rows, columns = x.layout.shape
    matrix_stride, row_stride, column_stride = x.layout.strides
    chains, chain_cycles = matrices * columns, _CYCLES_PER_ELEMENT * (rows + 1)
    task_chains = larger(CYCLES_PER_TASK // chain_cycles, 1)
    job = RunningSumJob(
        x=x.start,
        matrix_stride=matrix_stride,
        row_stride=row_stride,
        column_stride=column_stride,
        out=out.start,
        rows=rows,
        columns=columns,
        chains=chains,
        task_chains=task_chains,
    )
    code = Code(running_sum, isa, (x.layout.dtype.name,))
    return [Dispatch(code, RunningSumTask, job, parts(chains, task_chains), threads=1, cycles=chains * chain_cycles)]
