"""The door from Python: a CPython builtin that checks its arguments against those planned for, then runs a program.

`call(out, *inputs)` gives the result, allocating it if `out` is None. It gives None, having done nothing, if an
argument is not as planned or `out` is not safe to write. Its `self` is a tuple that begins with an `Interface`'s bytes.
"""

from __future__ import annotations

from lowp._cpu.isa.base import Isa
from lowp._cpu.llvm.ir import BOOL, I8, I32, I64, PTR, Function, Module, Value
from lowp._cpu.llvm.records import WORD, Integer, Pointer, Record, Signature
from lowp._cpu.program import BAD_INDEX, OVERFLOWED
from lowp._cpu.python import objects
from lowp._cpu.runtime.pool import PoolCode
from lowp._cpu.runtime.records import ARENA_SLOT, FORKED, RESULT_SLOT, ROWS_SLOT, Executable, Pool, Run

PYTHON_FUNCTIONS = [
    "Py_DecRef",
    "Py_IncRef",
    "PyBytes_AsString",
    "PyErr_CheckSignals",
    "PyErr_NoMemory",
    "PyErr_Occurred",
    "PyErr_SetObject",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyLong_AsLongLongAndOverflow",
    "PyMem_RawFree",
    "PyMem_RawMalloc",
    "PyThread_acquire_lock",
    "PyThread_allocate_lock",
    "PyThread_free_lock",
    "PyThread_release_lock",
    "PyThread_start_new_thread",
    "PyTuple_GetItem",
]
ARRAY, ROWS, TRUSTED, NUMBER = range(4)  # what an argument is expected to be
_ALIGNMENT = 128


class Expected(Record):
    """One argument. An array's shape and then its strides follow; for `ROWS`, those of a matrix."""

    form: Integer
    type_number: Integer
    element_bytes: Integer
    axes: Integer
    low: Integer  # a number's range, or that of the count of rows
    high: Integer


class Interface(Record):
    """An `Expected` for the result and for each input follows it."""

    arguments: Integer
    settings: Integer  # the pool's `settings` when this was planned
    releases_gil: Integer
    may_allocate: Integer  # whether the result was planned as a new array is laid out
    has_rows: Integer
    own_workspace: Pointer  # null if each call borrows one
    executable_at: Integer
    # Python objects
    overflow_message: Pointer  # null unless the program may fail, and so must not write to an array of the user's
    result_dtype: Pointer
    overflow_error: Pointer
    index_message: Pointer
    index_error: Pointer
    none: Pointer
    array_type: Pointer
    integer_type: Pointer


class Span(Record, mutable=True):
    """What was learnt of an array: the addresses of its first byte and the one past its last, and its rows."""

    first: Integer
    end: Integer
    rows: Integer


class Matches(Signature, returns=BOOL):
    interface: Interface
    expected: Expected
    argument: Pointer
    model: Pointer  # the first input, whose leading axes a result of rows must share
    span: Span


class Call(Signature, returns=PTR):
    """METH_FASTCALL's."""

    state: Pointer
    objects: Pointer
    count: Integer


class _Array:
    """A NumPy array's fields."""

    def __init__(self, pointer: Value) -> None:
        self.pointer = pointer

    @property
    def axes(self) -> Value:
        return (self.pointer + objects.AXES).load(I32).to(I64)

    @property
    def data(self) -> Value:
        return (self.pointer + objects.DATA).load(I64)

    def length(self, axis: Value) -> Value:
        return ((self.pointer + objects.SHAPE).load(PTR) + WORD * axis).load(I64)

    def stride(self, axis: Value) -> Value:
        return ((self.pointer + objects.STRIDES).load(PTR) + WORD * axis).load(I64)


def _shape(expected: Expected) -> Value:
    return expected.pointer + Expected.size


def _next(expected: Expected) -> Value:
    return _shape(expected) + 2 * WORD * expected.axes


def _integer(code: Function, argument: Value) -> tuple[Value, Value]:
    """A Python int's value, and whether it fits 64 bits."""
    overflowed = code.stack(I32.size)
    return code.call("PyLong_AsLongLongAndOverflow", I64, argument, overflowed), overflowed.load(I32) == 0


def _define_matches(module: Module) -> Matches:
    function = Matches.define(module, "matches")
    code, expected, array = function.code, function.expected, _Array(function.argument)

    def refuse_if(condition: Value) -> None:
        with code.when(condition):
            code.leave(0)

    function.span.set(first=0, end=0)
    with code.when(expected.form == TRUSTED):
        code.leave(1)
    kind = (array.pointer + objects.TYPE).load(PTR)
    with code.when(expected.form == NUMBER):
        refuse_if(kind != function.interface.integer_type)
        value, fits = _integer(code, array.pointer)
        code.leave(fits & (value >= expected.low) & (value <= expected.high))

    refuse_if(kind != function.interface.array_type)
    dtype = (array.pointer + objects.DTYPE).load(PTR)
    refuse_if((dtype + objects.TYPE_NUMBER).load(I32).to(I64) != expected.type_number)
    refuse_if((dtype + objects.BYTE_ORDER).load(I8) == objects.SWAPPED)
    is_rows, axes, model = expected.form == ROWS, array.axes, _Array(function.model)
    refuse_if((axes == 0) & is_rows)
    with code.when(is_rows):
        refuse_if(axes != model.axes)
    refuse_if((axes != expected.axes) & ~is_rows)

    # Innermost axis first. Each leading axis of rows must step over all of those within it.
    first, last, rows = code.variable(array.data), code.variable(array.data), code.variable(1)
    is_empty, misplaced = code.variable(0, BOOL), code.variable(0, BOOL)
    with code.loop(0, axes) as back:
        axis, is_leading = axes - 1 - back, is_rows & (back > 0)
        planned = _shape(expected) + WORD * is_leading.select(0, expected.axes - 1 - back)
        length, stride = array.length(axis), array.stride(axis)
        wanted_length, wanted_stride = code.variable(planned.load(I64)), (planned + WORD * expected.axes).load(I64)
        with code.when(is_leading):
            wanted_length.set(model.length(axis))
        refuse_if(length != wanted_length)
        misplaced.set(misplaced | (length > 1) & (stride != wanted_stride * rows))
        is_empty.set(is_empty | (length == 0))
        rows.set(is_leading.select(rows * length, rows))
        first.set(first + ((length - 1) * stride).min(0))
        last.set(last + ((length - 1) * stride).max(0))
    refuse_if(misplaced & ~is_empty)
    with code.when(~is_empty):
        function.span.set(first=first.get(), end=last + expected.element_bytes)
    function.span.rows = rows.get()
    code.leave(~is_rows | (rows >= expected.low) & (rows <= expected.high))
    return function


class _Entry:
    """The steps of `call`."""

    def __init__(self, function: Call) -> None:
        self.code = code = function.code
        self._objects, self._count = function.objects, function.count
        self.interface = Interface.at(
            code.call("PyBytes_AsString", PTR, code.call("PyTuple_GetItem", PTR, function.state, 0))
        )
        self.executable = Executable.at(self.interface.pointer + self.interface.executable_at)
        self.pool, self.out = Pool.at(self.executable.pool), function.objects.load(PTR)
        self._expected_result = Expected.at(self.interface.pointer + Interface.size)

    def _argument(self, index: Value | int) -> Value:
        return (self._objects + WORD * index).load(PTR)

    def _decline_if(self, condition: Value) -> None:
        with self.code.when(condition):
            self.code.call("Py_IncRef", None, self.interface.none)
            self.code.leave(self.interface.none)

    def check_arguments(self, matches: Matches) -> Value:
        """Gives the count of rows."""
        code, interface, out = self.code, self.interface, self.out
        self._decline_if((self._count != interface.arguments) | (interface.settings != self.pool.settings))
        span, out_span = (Span.local(code, first=0, end=0, rows=0) for _ in range(2))
        cursor, rows = code.variable(_next(self._expected_result)), code.variable(0)
        common = {"interface": interface, "model": self._argument((self._count > 1).to(I64, signed=False))}

        def check_out() -> None:
            self._decline_if(~matches(**common, expected=self._expected_result, argument=out, span=out_span))
            read_only = (out + objects.FLAGS).load(I32) & objects.WRITEABLE == 0
            self._decline_if(read_only | (interface.overflow_message != 0))

        self._decline_if((out == interface.none) & (interface.may_allocate == 0))
        with code.loop(1, self._count) as index:
            expected = Expected.at(cursor.get())
            self._decline_if(~matches(**common, expected=expected, argument=self._argument(index), span=span))
            with code.when(index == 1):  # only now is the model known to be an array
                rows.set(span.rows)
                with code.when(out != interface.none):
                    check_out()
            self._decline_if((span.first < out_span.end) & (out_span.first < span.end))
            cursor.set(_next(expected))
        return rows.get()

    def new_result(self) -> Value:
        """A new reference, or null."""
        code, expected = self.code, self._expected_result
        axes, shape = code.variable(expected.axes), code.variable(_shape(expected))
        with code.when(self.interface.has_rows != 0):
            model = _Array(self._argument(1))
            axes.set(model.axes)
            shape.set(code.stack(WORD * objects.MOST_AXES))
            with code.loop(0, axes) as axis:
                (shape + WORD * axis).store(model.length(axis))
            (shape + WORD * (axes - 1)).store((_shape(expected) + WORD).load(I64))
        code.call("Py_IncRef", None, self.interface.result_dtype)  # NumPy takes this reference
        return code.call("PyArray_Empty", PTR, axes.to(I32), shape, self.interface.result_dtype, code.value(0, I32))

    def borrow_memory(self) -> Value:
        """Memory that starts with its own capacity, or null. The last call's is reused if free and large enough."""
        code, size = self.code, self.executable.workspace_bytes
        memory = code.variable(self.pool.address("spare_workspace").atomic("xchg", code.value(0, PTR)))
        with code.when(memory != 0), code.when(memory.load(I64) < size):
            code.call("PyMem_RawFree", None, memory)
            memory.set(0)
        with code.when(memory == 0):
            memory.set(code.call("PyMem_RawMalloc", PTR, size + _ALIGNMENT + WORD))
            with code.when(memory != 0):
                memory.store(size)
        return memory.get()

    def return_memory(self, memory: Value) -> None:
        displaced = self.pool.address("spare_workspace").atomic("xchg", memory)
        with self.code.when(displaced != 0):
            self.code.call("PyMem_RawFree", None, displaced)

    def fill_table(self, table: Value, result: Value, rows: Value) -> None:
        code, cursor = self.code, self.code.variable(self._expected_result.pointer)
        (table + WORD * ARENA_SLOT).store(table + self.executable.arena_at)
        (table + WORD * ROWS_SLOT).store(rows)
        with code.loop(0, self._count) as index:
            expected, slot = Expected.at(cursor.get()), table + WORD * (RESULT_SLOT + index)
            argument = (index == 0).select(result, self._argument(index))
            is_number, is_array = code.either(expected.form == NUMBER)
            with is_number:
                slot.store(_integer(code, argument)[0])
            with is_array:
                slot.store(_Array(argument).data)
            cursor.set(_next(expected))

    def run(self, threads: PoolCode, workspace: Value) -> Value:
        """Gives the reason for stopping early, or 0."""
        code, executable, releases_gil = self.code, self.executable, self.interface.releases_gil != 0
        run = Run.at(code.stack(Run.size))
        run.set(executable=executable.pointer, workspace=workspace)
        with code.repeat() as stop_if:  # again only in a child that a signal handler forked, whose workers are gone
            run.set(stop=0, thread_state=0, forks=self.pool.forks)
            helpers = code.variable(0)
            with code.when((executable.threads > 1) & (executable.team == 0)):
                helpers.set(threads.hire(pool=self.pool, wanted=executable.threads - 1))
            with code.when(releases_gil):
                run.thread_state = code.call("PyEval_SaveThread", PTR)
            threads.execute(run=run, helpers=helpers)
            with code.when(releases_gil):
                code.call("PyEval_RestoreThread", None, run.thread_state)
            stop_if(run.stop != FORKED)
        return run.stop


def entry(module: Module, isa: Isa, architecture: str) -> None:
    matches, threads = _define_matches(module), PoolCode(module, isa, architecture)
    steps = _Entry(Call.define(module))
    code, interface = steps.code, steps.interface
    rows = steps.check_arguments(matches)

    result = code.variable(steps.out)
    allocate, reuse = code.either(result == interface.none)
    with allocate:
        result.set(steps.new_result())
        with code.when(result == 0):
            code.leave(0)
    with reuse:
        code.call("Py_IncRef", None, result)

    memory = steps.borrow_memory()
    with code.when(memory == 0):
        code.call("Py_DecRef", None, result)
        code.leave(code.call("PyErr_NoMemory", PTR))
    aligned = memory + ((memory.to(I64) + WORD).round_up(_ALIGNMENT) - memory.to(I64))
    workspace = (interface.own_workspace != 0).select(interface.own_workspace, aligned)
    steps.fill_table(workspace, result.get(), rows)
    stop = steps.run(threads, workspace)
    steps.return_memory(memory)

    with code.when(stop != 0):
        code.call("Py_DecRef", None, result)
        with code.when((stop == OVERFLOWED) & (code.call("PyErr_Occurred", PTR) == 0)):
            code.call("PyErr_SetObject", None, interface.overflow_error, interface.overflow_message)
        with code.when((stop == BAD_INDEX) & (code.call("PyErr_Occurred", PTR) == 0)):
            code.call("PyErr_SetObject", None, interface.index_error, interface.index_message)
        code.leave(0)
    code.leave(result)
