"""The functions that a C program calls, and their loop over a plan's steps.

They use only the instructions that every CPU of the architecture has, until the CPU has passed its check.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lowp._cpu.llvm import ir
from lowp._cpu.llvm.ir import BOOL, I8, I32, I64, PTR, Module, Operand, Type, Value
from lowp._cpu.llvm.records import WORD, Integer, Pointer, Record, Signature
from lowp._cpu.program import OVERFLOWED, Poll, Task, Worker
from lowp._cpu.runtime import float_mode
from lowp._cpu.runtime.records import JOB_AT
from lowp._cpu.sizes import CACHE_LINE
from lowp._export.cpu_check import define_cpu_check
from lowp._export.interface import ALIGNMENT, CInterface, Head, Status
from lowp._export.tables import ARENA, DATA, FIRST_ARGUMENT, PATCH, SEAT, STEP, Course
from lowp._export.targets import ExportTarget

DATA_SYMBOL = "lowp.data"
_WORDS_AT_ONCE = CACHE_LINE // WORD  # a job is whole lines


class StateVariable(NamedTuple):
    """One that a streaming model keeps from run to run."""

    offset: int  # from the end of the workspace's head
    nbytes: int
    fill: int | None  # the byte that its first value repeats
    first_at: int  # or else where that value is in the data


class ExportedModel(NamedTuple):
    """What the functions know of the model."""

    inputs: int
    outputs: int
    variables: Sequence[StateVariable]
    slots: Mapping[int, str | int]  # those after the arguments: a function's symbol, or a number
    stamp: int


class ExportedRun(Record, mutable=True):
    """One call in progress, on the caller's stack."""

    stop: Integer  # with the next two, as `Worker.stop` describes
    bad_index: Integer
    choices: Integer
    step: Pointer
    threads: Integer  # on this step
    slots: Pointer
    seats: Pointer
    seat_bytes: Integer


class SeatQueue(Record, mutable=True):
    """One thread's share of a step's tasks, at the start of its seat. Idle threads steal from it."""

    next: Integer
    end: Integer


class OwnWorker(Worker, mutable=True):
    pass


class SeatWork(Signature):
    """What the caller's threads call, once for each seat."""

    run: ExportedRun
    seat: I32  # type: ignore[valid-type]


class Follow(Signature):
    """Runs each step in turn."""

    run: ExportedRun
    first_step: Pointer
    steps: Integer
    threads: Integer
    parallel: Pointer
    context: Pointer


def _field(entry: Value, table: np.dtype, name: str) -> Value:
    assert table.fields
    dtype, offset = table.fields[name][:2]
    return (entry + offset).load(Type("i", 8 * dtype.itemsize)).to(I64, signed=dtype.kind == "i")


def _symbol(code: ir.Function, name: str) -> Value:
    return Value(code, PTR, f"@{name}")


def _queue(run: ExportedRun, seat: Operand) -> SeatQueue:
    return SeatQueue.at(run.seats + run.seat_bytes * seat)


def _copy_job(code: ir.Function, run: ExportedRun, seat: Value) -> Value:
    """This thread's own copy of the step's job, with every address filled in."""
    step = run.step
    slots = run.slots
    data = _symbol(code, DATA_SYMBOL)
    job = seat + JOB_AT
    words, count = data + _field(step, STEP, "job_at"), _field(step, STEP, "words")
    with code.loop(0, count, _WORDS_AT_ONCE) as word:
        (job + WORD * word).store((words + I32.size * word).load(I32 * _WORDS_AT_ONCE).to(I64))
    lists = {"job_patches": words + I32.size * count, "patches": data + _field(step, STEP, "patches_at")}
    for name, patches in lists.items():
        with code.loop(0, _field(step, STEP, name)) as index:
            patch = patches + index * PATCH.itemsize
            slot = _field(patch, PATCH, "slot")
            base = (slot == SEAT).select(seat.to(I64), (slots + WORD * slot).load(I64))
            (job + WORD * _field(patch, PATCH, "word")).store(base + _field(patch, PATCH, "offset"))
    return job


def _define_work(module: Module, architecture: str) -> SeatWork:
    """Empties one seat's queue, then the others'. No thread waits for another, so the calls may come in any order."""
    poll = Poll.define(module, "lowp.poll")
    poll.code.leave(Worker.at(poll.worker).stop.atomic_load() != 0)

    function = SeatWork.define(module, "lowp.work")
    code = function.code
    run = function.run
    seat = function.arguments["seat"].to(I64)
    job, threads = _copy_job(code, run, _queue(run, seat).pointer), run.threads
    worker = OwnWorker.local(code, poll=poll, stop=run.address("stop"))
    task = Task.at((run.slots + WORD * _field(run.step, STEP, "task_slot")).load(PTR))
    mode = float_mode.enter_default(code, architecture)

    def do(index: Value) -> None:
        task(job=job, worker=worker, index=index)
        with code.when(run.address("stop").atomic_load() != 0):
            float_mode.restore(code, architecture, mode)
            code.leave()

    alone, together = code.either(threads == 1)
    with alone, code.loop(0, _field(run.step, STEP, "tasks")) as index:
        do(index)
    with together, code.loop(seat, seat + threads) as turn:
        queue = _queue(run, turn % threads)
        with code.repeat() as stop_if:
            stop_if(queue.address("next").atomic_load() >= queue.end)
            index = queue.address("next").atomic("add", 1)
            stop_if(index >= queue.end)
            do(index)
    float_mode.restore(code, architecture, mode)
    return function


def _define_follow(module: Module, work: SeatWork) -> Follow:
    function = Follow.define(module, "lowp.follow")
    code, run = function.code, function.run
    with code.loop(0, function.steps) as number:
        step = function.first_step + number * STEP.itemsize
        tasks = _field(step, STEP, "tasks")
        threads = _field(step, STEP, "threads").min(function.threads)
        run.set(step=step, threads=threads)
        alone, together = code.either(threads == 1)
        with alone:
            work(run=run, seat=0)
        with together:
            with code.loop(0, threads) as seat:
                _queue(run, seat).set(next=tasks * seat // threads, end=tasks * (seat + 1) // threads)
            code.call(function.parallel, None, function.context, threads.to(I32), work.code, run.pointer)
        with code.when(run.stop != 0):
            code.leave()
    return function


class Driver:
    """Writes the public functions into `module`."""

    def __init__(self, interface: CInterface, contents: ExportedModel, target: ExportTarget) -> None:
        self.module = Module()
        self._interface = interface
        self._contents = contents
        self._check_cpu = define_cpu_check(self.module, target.architecture, target.kernel.for_bytes.features)
        self._follow = _define_follow(self.module, _define_work(self.module, target.architecture))
        for symbol in contents.slots.values():
            if isinstance(symbol, str):
                self.module.declarations[symbol] = f"declare void @{symbol}()"

        reset, run, run_threads = interface.symbols
        arrays = {f"array{number}": PTR for number in range(contents.inputs + contents.outputs)}
        self._write_reset(self._define(reset, {"workspace": PTR}, None))
        parameters = arrays | {"workspace": PTR, "threads": I32, "parallel": PTR, "context": PTR}
        general = self._define("lowp.run", parameters, I32)
        self._write_run(general)
        code = self._define(run_threads, parameters, I32)
        code.leave(code.call(general, I32, *code.arguments.values()))
        code = self._define(run, arrays | {"workspace": PTR}, I32)
        null = code.value(0, PTR)
        code.leave(code.call(general, I32, *code.arguments.values(), code.value(1, I32), null, null))

    def _define(self, name: str, parameters: Mapping[str, Type], result: Type | None) -> ir.Function:
        code = ir.Function(self.module, name, parameters, result)
        self.module.functions.append(code)
        return code

    def _write_reset(self, code: ir.Function) -> None:
        """It also checks the CPU. Each run does not, since a hypervisor or the system may be slow to answer."""
        head, is_volatile = Head.at(code.arguments["workspace"]), code.value(0, BOOL)
        with code.when(head.pointer == 0):
            code.leave()
        for variable in self._contents.variables:
            place = head.pointer + (Head.size + variable.offset)
            if variable.fill is None:
                first = _symbol(code, DATA_SYMBOL) + variable.first_at
                code.call("llvm.memcpy.p0.p0.i64", None, place, first, variable.nbytes, is_volatile)
            else:
                code.call(
                    "llvm.memset.p0.i64", None, place, code.value(variable.fill, I8), variable.nbytes, is_volatile
                )
        head.set(stamp=code.call(self._check_cpu, BOOL).select(self._contents.stamp, 0))

    def _check_workspace(self, code: ir.Function, head: Head) -> None:
        with code.when((head.pointer == 0) | (head.pointer.to(I64) % ALIGNMENT != 0)):
            code.leave(Status.BAD_WORKSPACE)
        with code.when(head.stamp != self._contents.stamp):
            with code.when(~code.call(self._check_cpu, BOOL)):
                code.leave(Status.UNSUPPORTED_CPU)
            if self._contents.variables:
                code.leave(Status.BAD_WORKSPACE)
            head.set(stamp=self._contents.stamp)  # so models with no state can take turns in one workspace

    def _fill_slots(self, code: ir.Function, head: Head, arrays: Sequence[Value]) -> Value:
        interface, contents = self._interface, self._contents
        inputs, outputs = arrays[: contents.inputs], arrays[contents.inputs :]
        variables = [head.pointer + (Head.size + variable.offset) for variable in contents.variables]
        values = {ARENA: head.pointer + interface.arena_at, DATA: _symbol(code, DATA_SYMBOL)}
        values |= enumerate([*outputs, *inputs, *variables], FIRST_ARGUMENT)
        for slot, content in contents.slots.items():
            values[slot] = _symbol(code, content) if isinstance(content, str) else code.value(content)
        slots = code.stack(WORD * (max(values) + 1))
        for slot, value in values.items():
            (slots + WORD * slot).store(value)
        return slots

    def _write_run(self, code: ir.Function) -> None:
        *arrays, workspace, threads, parallel, context = code.arguments.values()
        interface, head = self._interface, Head.at(workspace)
        self._check_workspace(code, head)
        slots = self._fill_slots(code, head, arrays)
        run = ExportedRun.at(code.stack(ExportedRun.size))

        def follow(course: Course, threads: Operand) -> None:
            seats = workspace + (interface.arena_at + course.arena_bytes)
            run.set(stop=0, slots=slots, seats=seats, seat_bytes=course.seat_bytes)
            first = _symbol(code, DATA_SYMBOL) + course.steps_at
            self._follow(
                run=run, first_step=first, steps=course.steps, threads=threads, parallel=parallel, context=context
            )

        alone, together = code.either((threads < 2) | (parallel == 0))
        with alone:
            follow(interface.alone, 1)
        with together:
            follow(interface.together, threads.to(I64))
        with code.when(run.stop != 0):
            code.leave((run.stop == OVERFLOWED).select(Status.OVERFLOW, Status.BAD_INDEX).to(I32))
        code.leave(Status.OK)
